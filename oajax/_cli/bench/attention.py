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
from oajax._cli.bench.case import Case, Function, normal
from oajax._cli.bench.peers import cudnn_packed_attention, has_private_cudnn

_MOST_LOGITS_FOR_JNP = 2**30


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

    @property
    def name(self) -> str:
        sizes = f"{self.batch}x{self.length}x{self.heads}/{self.key_heads}x{self.dim}"
        words = {
            "full": not self.causal,
            f"window {self.window}": self.window,
            f"documents of {self.documents}": self.documents,
            "bias": self.bias,
            f"{self.precision}": self.precision,
            f"as {self.plan_for}": self.plan_for,
        }
        return " ".join(["attention", sizes, self.dtype, *(word for word, applies in words.items() if applies)])

    def build(self) -> Case:
        shapes = [(self.batch, self.length, heads, self.dim) for heads in (self.heads, self.key_heads, self.key_heads)]
        shapes += [(1, self.heads, self.length, self.length)] * self.bias
        inputs = tuple(normal(seed, shape, self.dtype) for seed, shape in enumerate(shapes))
        constants: dict[str, Array] = {}
        if self.documents:
            ids = jnp.tile(jnp.arange(self.length) // self.documents, (self.batch, 1))
            constants = {"segment_ids": ids, "mask": (ids[:, :, None] == ids[:, None])[:, None]}
            starts = np.arange(0, self.length, self.documents)
            packing = {"lengths": np.diff(starts, append=self.length), "offsets": np.append(starts, -1)}
            constants |= {name: jnp.tile(x, (self.batch, 1)) for name, x in packing.items()}

        peers: dict[str, Function] = {}
        if self.documents and has_private_cudnn():
            peers["cuDNN packed"] = lambda q, k, v, x: cudnn_packed_attention(q, k, v, x["lengths"], x["offsets"])
        if self.dtype == "float32":
            peers["jax.nn"] = functools.partial(self._stock, "xla")
        else:
            peers["cuDNN"] = functools.partial(self._stock, "cudnn")
        if self.dim == 128 and self.causal and not constants and importlib.util.find_spec("flash_attn3_jax"):
            peers["FA3"] = self._flash_attention_3
        if self.batch * self.heads * self.length**2 <= _MOST_LOGITS_FOR_JNP:
            peers["xla"] = functools.partial(self._ours, "xla")

        ours = functools.partial(self._ours, "cuda")
        flops = 4.0 * self.batch * self.heads * self.dim * self._visible_pairs()
        return Case(ours, peers, inputs, (constants,), flops=(flops, 3.5 * flops))

    def _visible_pairs(self) -> int:
        seen = np.arange(self.length) % (self.documents or self.length) + 1
        return int(np.minimum(seen, self.window or self.length).sum()) if self.causal else self.length**2

    @property
    def _options(self) -> dict[str, Any]:
        window = self.window and (self.window - 1, 0)
        return {"is_causal": self.causal, "local_window_size": window}

    def _ours(self, implementation: Any, *arguments: Any) -> Array:
        *inputs, constants = arguments
        options = self._options | {"segment_ids": constants.get("segment_ids")}
        with oajax.plan_for(self.plan_for) if self.plan_for else contextlib.nullcontext():
            return oajax.dot_product_attention(
                *inputs, **options, precision=self.precision, implementation=implementation
            )

    def _stock(self, implementation: Any, *arguments: Any) -> Array:
        *inputs, constants = arguments
        options = self._options | {"mask": constants.get("mask")}
        with jax.default_matmul_precision(self.precision):
            return jax.nn.dot_product_attention(*inputs, **options, implementation=implementation)

    def _flash_attention_3(self, q: Array, k: Array, v: Array, _: Any) -> Array:
        from flash_attn3_jax import flash_mha

        return flash_mha(q, k, v, is_causal=self.causal, window_size=self._options["local_window_size"] or (-1, -1))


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
    Attention(2, 8192, 16, 16, 128, documents=1000),
    Attention(384, 384, 4, 4, 32, causal=False, bias=True),
    Attention(8, 2048, 16, 16, 64, causal=False, bias=True),
    Attention(4096, 32, 8, 8, 64),
    Attention(16, 1024, 16, 16, 64, "float32"),
    Attention(16, 1024, 16, 16, 64, "float32", precision="highest"),
    Attention(4, 4096, 16, 16, 128, plan_for="sm_80"),
]
