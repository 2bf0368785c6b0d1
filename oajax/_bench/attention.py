"""Attention rows, beside cuDNN, FlashAttention-3 if it is installed, and jnp."""

import contextlib
import dataclasses
import functools
import importlib.util
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import oajax
from oajax._bench.case import Case, Function, normals
from oajax._bench.peers import cudnn_attention, cudnn_packed_attention, has_private_cudnn
from oajax._models.arrays import normal

MOST_LOGITS_FOR_JNP = 2**30
_CUDNN_TILE = 128


@dataclasses.dataclass(frozen=True)
class Attention:
    batch: int
    length: int
    heads: int
    key_heads: int
    dim: int
    dtype: str = "bfloat16"
    causal: bool = True
    window: int | None = None
    documents: int | None = None  # their length
    bias: bool = False
    precision: str | None = None
    plan_for: str | None = None
    keys: int | None = None  # if not `length`
    value_dim: int | None = None  # if not `dim`
    filled: int | None = None  # the keys before the padding
    random_mask: bool = False
    learns_scale: bool = False
    beside_float16: bool = False
    tiny_values: bool = False  # too small for float16, so that all of a float32 call is redone

    @property
    def name(self) -> str:
        sizes = f"{self.batch}x{self.length}x{self.heads}/{self.key_heads}x{self.dim}"
        words = {
            f"values of {self.value_dim}": self.value_dim,
            f"on {self.keys} keys": self.keys,
            "full": not self.causal,
            f"window {self.window}": self.window,
            f"documents of {self.documents}": self.documents,
            f"filled to {self.filled}": self.filled,
            "random mask": self.random_mask,
            "bias": self.bias,
            "learned scale": self.learns_scale,
            "tiny values": self.tiny_values,
            f"{self.precision}": self.precision,
            f"as {self.plan_for}": self.plan_for,
        }
        return " ".join(["attention", sizes, self.dtype, *(word for word, applies in words.items() if applies)])

    @property
    def logits(self) -> int:
        return self.batch * self.heads * self.length * (self.keys or self.length)

    @property
    def has_cudnn_gradient(self) -> bool:
        return self.dtype != "float32" and self.length % 2 == (self.keys or 0) % 2 == 0

    @property
    def fits_cudnn_packed(self) -> bool:
        """Its workspace has a whole row of float32 for each document."""
        row_bytes = 4 * self.length * self.heads * self.dim
        return self.documents is not None and self.batch * self.length / self.documents * row_bytes <= 32 * 2**30

    @property
    def may_be_fastest_in_xla(self) -> bool:
        """With over 2^24 logits in whole tiles, XLA takes several times as long as cuDNN, and long to compile."""
        suits_cudnn = self.has_cudnn_gradient and min(self.length, self.keys or self.length) >= _CUDNN_TILE
        return self.logits <= (2**24 if suits_cudnn else MOST_LOGITS_FOR_JNP)

    def build(self) -> Case:
        keys, value_dim = self.keys or self.length, self.value_dim or self.dim
        shapes = [
            (self.batch, self.length, self.heads, self.dim),
            (self.batch, keys, self.key_heads, self.dim),
            (self.batch, keys, self.key_heads, value_dim),
            *[(1, self.heads, self.length, keys)] * self.bias,
        ]
        query, key, value, *bias = normals(shapes, self.dtype)
        scale = [jnp.float32(self.dim**-0.5)] * self.learns_scale
        inputs = (query, key, value * 2.0**-16 if self.tiny_values else value, *bias, *scale)
        flops = 2.0 * self.batch * self.heads * (self.dim + value_dim) * self._visible_pairs()
        ours = functools.partial(self._ours, "cuda")
        case = Case(
            ours, self._peers(), inputs, (self._constants(),), others=self._others(), flops=(flops, 3.5 * flops)
        )
        return dataclasses.replace(case, peers_may_refuse=self.dtype != "float32" and not self.has_cudnn_gradient)

    def _others(self) -> dict[str, Case]:
        """Our own kernels on the call that this one should be nearly as fast as."""
        if self.learns_scale:
            return {"static scale": dataclasses.replace(self, learns_scale=False).build()}
        if self.beside_float16:
            return {"float16": dataclasses.replace(self, dtype="float16", precision=None, beside_float16=False).build()}
        return {}

    def _constants(self) -> dict[str, Array]:
        constants: dict[str, Any] = {}
        if self.documents:
            starts = np.arange(0, self.length, self.documents)
            constants = {
                "segment_ids": np.arange(self.length) // self.documents,
                "lengths": np.diff(starts, append=self.length),
                "offsets": np.append(starts, -1),
            }
        if self.filled:
            constants["filled"] = self.filled
        constants = {name: jnp.broadcast_to(x, (self.batch, *np.shape(x))) for name, x in constants.items()}
        if self.documents:
            ids = constants["segment_ids"]
            constants["mask"] = (ids[:, :, None] == ids[:, None])[:, None]
        if self.random_mask:  # Every row sees key 0, since libraries differ on a row that sees nothing.
            is_visible = normal(9, (self.batch, 1, self.length, self.keys or self.length)) > 0
            constants["mask"] = is_visible.at[..., 0].set(True)
        return constants

    def _peers(self) -> dict[str, Function]:
        if self.learns_scale:  # cuDNN takes only a static scale.
            return {"xla": functools.partial(self._ours, "xla")}
        peers: dict[str, Function] = {}
        if self.fits_cudnn_packed and self.dtype != "float32" and has_private_cudnn():
            peers["cuDNN packed"] = lambda q, k, v, x: cudnn_packed_attention(q, k, v, x["lengths"], x["offsets"])
        if self.dtype != "float32" and not self.value_dim:
            peers["cuDNN"] = functools.partial(self._stock, "cudnn")
        elif self.dtype != "float32" and has_private_cudnn():  # `jax.nn` takes only values as wide as the keys.
            peers["cuDNN"] = lambda q, k, v, _: cudnn_attention(q, k, v, self.causal)
        is_plain = not (self.documents or self.filled or self.random_mask or self.bias or self.keys)
        suits_fa3 = self.dim == 128 and self.causal and is_plain and self.dtype != "float32"
        if suits_fa3 and importlib.util.find_spec("flash_attn3_jax"):
            peers["FA3"] = self._flash_attention_3
        if self.may_be_fastest_in_xla and not self.value_dim:
            peers = {"jax.nn": functools.partial(self._stock, "xla")} | peers
        if self.may_be_fastest_in_xla or not peers:
            peers["xla"] = functools.partial(self._ours, "xla")
        return peers

    def _visible_pairs(self) -> int:
        if not self.causal:
            return self.length * (self.filled or self.keys or self.length) // (1 + self.random_mask)
        seen = np.arange(self.length) % (self.documents or self.length) + 1
        return int(np.minimum(seen, self.window or self.length).sum())

    @property
    def _window(self) -> tuple[int, int] | None:
        return (self.window - 1, 0) if self.window else None

    def _options(self, constants: dict[str, Array]) -> dict[str, Any]:
        return {
            "mask": constants.get("mask"),
            "is_causal": self.causal,
            "local_window_size": self._window,
            "key_value_seq_lengths": constants.get("filled"),
        }

    def _ours(self, implementation: Any, *arguments: Any) -> Array:
        *inputs, constants = arguments
        options = self._options(constants)
        if self.learns_scale:
            options["scale"] = inputs.pop()
        if self.documents:
            options |= {"mask": None, "segment_ids": constants["segment_ids"]}
        with oajax.plan_for(self.plan_for) if self.plan_for else contextlib.nullcontext():
            return oajax.dot_product_attention(
                *inputs, **options, precision=self.precision, implementation=implementation
            )

    def _stock(self, implementation: Any, *arguments: Any) -> Array:
        *inputs, constants = arguments
        with jax.default_matmul_precision(self.precision):
            return jax.nn.dot_product_attention(*inputs, **self._options(constants), implementation=implementation)

    def _flash_attention_3(self, q: Array, k: Array, v: Array, _: Any) -> Array:
        from flash_attn3_jax import flash_mha

        return flash_mha(q, k, v, is_causal=self.causal, window_size=self._window or (-1, -1))


PACKED = [Attention(2, 8192, 16, 16, 128, documents=length) for length in (1000, 16)]
ROWS = [
    Attention(16, 1024, 16, 16, 128),
    Attention(4, 4096, 16, 16, 128),
    Attention(1, 16384, 16, 16, 128),
    Attention(2, 8192, 32, 8, 128),
    Attention(2, 8192, 32, 8, 128, window=1024),
    Attention(16, 1024, 32, 32, 64),
    Attention(4, 4096, 32, 32, 64),
    Attention(4, 4096, 8, 8, 256),
    Attention(4, 4096, 16, 16, 128, causal=False),
    *PACKED,
    Attention(64, 512, 12, 12, 64, causal=False, filled=400),
    Attention(8, 64, 8, 8, 64, causal=False, keys=16384),
    Attention(8, 1, 32, 32, 40, causal=False, keys=8192),
    Attention(1, 4096, 1, 1, 256, causal=False),
    Attention(4, 4096, 16, 16, 32, causal=False),
    Attention(2, 4096, 16, 16, 192, value_dim=128),
    Attention(384, 384, 4, 4, 32, causal=False, bias=True),
    Attention(8, 2048, 16, 16, 64, causal=False, bias=True),
    Attention(4096, 32, 8, 8, 64),
    Attention(16, 1024, 16, 16, 64, "float32", beside_float16=True),
    Attention(16, 1024, 16, 16, 64, "float32", precision="highest"),
    Attention(16, 1024, 16, 16, 64, "float32", precision="BF16_BF16_F32"),
    Attention(4, 4096, 16, 16, 128, "float32", beside_float16=True),
    Attention(4, 4096, 16, 16, 128, "float32", tiny_values=True),
    Attention(4, 4096, 16, 16, 128, "float32", precision="highest", beside_float16=True),
    Attention(4, 4096, 16, 16, 128, "float32", plan_for="sm_80", beside_float16=True),
    Attention(8, 2048, 8, 8, 256, "float32", causal=False, beside_float16=True),
    Attention(4, 4096, 16, 16, 128, plan_for="sm_80"),
    Attention(4, 4096, 16, 16, 128, learns_scale=True),
]
