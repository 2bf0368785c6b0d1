"""Attention with masks, score functions and dropout, beside cuDNN with the same feature.

cuDNN gets a mask or a score function as a dense array, which is built before the timing.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import oajax
from oajax._bench.case import Case, Function, normals, with_implementations
from oajax._bench.peers import cudnn_attention, has_private_cudnn, jax_nn_cudnn
from oajax._models.arrays import normal

_GRID, _REACH, _DISTANCES = 64, 6, 128


def _prefix_lm(b: Array, n: Array, i: Array, j: Array) -> Array:
    return (j <= i) | (j < 1024)


def _neighbours(b: Array, n: Array, i: Array, j: Array) -> Array:
    return (abs(i // _GRID - j // _GRID) <= _REACH) & (abs(i % _GRID - j % _GRID) <= _REACH)


@dataclasses.dataclass(frozen=True)
class Programmable:
    feature: str
    batch: int = 4
    length: int = 4096
    heads: int = 16
    dim: int = 128

    @property
    def name(self) -> str:
        return f"attention {self.batch}x{self.length}x{self.heads}/{self.heads}x{self.dim} bfloat16 {self.feature}"

    def build(self) -> Case:
        qkv = normals([(self.batch, self.length, self.heads, self.dim)] * 3, "bfloat16")
        i, j = jnp.ogrid[: self.length, : self.length]
        square = (1, 1, self.length, self.length)
        ours = functools.partial(oajax.dot_product_attention, implementation="cuda")

        def with_mask(mask: Array, mask_fn: Any = None, **options: Any) -> Case:
            def masked(q: Array, k: Array, v: Array, mask: Array, _dense: Array) -> Array:
                return ours(q, k, v, mask=None if mask_fn else mask, mask_fn=mask_fn, **options)

            def peer(q: Array, k: Array, v: Array, _mask: Array, dense: Array) -> Array:
                return jax_nn_cudnn(q, k, v, mask=dense, **options)

            return Case(masked, {"cuDNN": peer}, qkv, (mask, jnp.broadcast_to(mask, (len(mask), *square[1:]))))

        def with_dropout(is_causal: bool) -> Case:
            options: dict[str, Any] = {"is_causal": is_causal, "dropout_rate": 0.1}

            def dropped(q: Array, k: Array, v: Array, key: Array, implementation: Any) -> Array:
                return oajax.dot_product_attention(q, k, v, dropout_rng=key, implementation=implementation, **options)

            peers: dict[str, Function] = {"cuDNN": lambda q, k, v, _: cudnn_attention(q, k, v, **options)}
            # cuDNN drops other weights, so only our own definition can judge the result.
            on_kernels, judge = with_implementations(dropped)
            return Case(on_kernels, peers if has_private_cudnn() else {"xla": judge}, qkv, (jax.random.key(0),), judge)

        def alibi() -> Case:
            slopes = 2 ** (-8 * jnp.arange(1, self.heads + 1) / self.heads)

            def scored(q: Array, k: Array, v: Array, slopes: Array, _bias: Array) -> Array:
                return ours(q, k, v, is_causal=True, score_fn=lambda x, b, n, i, j: x + slopes[n] * (j - i))

            bias = (slopes[None, :, None, None] * (j - i)).astype(jnp.bfloat16)
            peers: dict[str, Function] = {"cuDNN": lambda q, k, v, _, bias: jax_nn_cudnn(q, k, v, bias, is_causal=True)}
            return Case(scored, peers, qkv, (slopes, bias))

        def learned() -> Case:
            def scored(q: Array, k: Array, v: Array, table: Array) -> Array:
                def score_fn(x: Array, b: Array, n: Array, i: Array, j: Array) -> Array:
                    return x + table[n, jnp.clip(i - j, 0, _DISTANCES - 1)]

                return ours(q, k, v, is_causal=True, score_fn=score_fn)

            def peer(q: Array, k: Array, v: Array, table: Array) -> Array:
                """A Toeplitz matrix by reshaping, whose gradient is far faster than a gather's."""
                size = self.length
                diagonals = table[:, jnp.clip(jnp.arange(size - 1, -size - 1, -1), 0, _DISTANCES - 1)]
                sheared = jnp.tile(diagonals, size)[:, : size * (2 * size - 1)].reshape(self.heads, size, 2 * size - 1)
                return jax_nn_cudnn(q, k, v, sheared[None, :, :, size - 1 :].astype(q.dtype), is_causal=True)

            return Case(scored, {"cuDNN": peer}, (*qkv, normal(3, (self.heads, _DISTANCES))))

        filled = self.length - jnp.arange(self.batch) * (self.length // 16)
        builders: dict[str, Callable[[], Case]] = {
            "causal as a dense mask": lambda: with_mask((j <= i).reshape(square)),
            "causal and a padding mask": lambda: with_mask((j < filled[:, None])[:, None, None], is_causal=True),
            "random mask": lambda: with_mask(normal(3, (self.batch, *square[1:])) > 0),
            "prefix-LM": lambda: with_mask(_prefix_lm(i, i, i, j).reshape(square), _prefix_lm),
            "13x13 neighbours": lambda: with_mask(_neighbours(i, i, i, j).reshape(square), _neighbours),
            "causal ALiBi": alibi,
            "causal learned distances": learned,
            "causal dropout": lambda: with_dropout(True),
            "full dropout": lambda: with_dropout(False),
        }
        return builders[self.feature]()


ROWS = [
    Programmable("causal as a dense mask"),
    Programmable("causal and a padding mask"),
    Programmable("random mask", length=2048),
    Programmable("prefix-LM"),
    Programmable("13x13 neighbours"),
    Programmable("causal ALiBi"),
    Programmable("causal learned distances"),
    Programmable("causal dropout"),
    Programmable("full dropout", 64, 512, 12, 64),
]
