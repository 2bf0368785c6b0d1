"""Attention with masks, score functions and dropout, beside cuDNN with the same feature.

cuDNN gets a mask or a score function as a dense array, which is built before the timing.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import oajax
from oajax._bench.case import Case, Function, beside_jnp, normals, with_implementations
from oajax._bench.peers import cudnn_attention, has_private_cudnn, jax_nn_cudnn
from oajax._bench.row import row_named
from oajax._models.arrays import normal

_GRID, _REACH, _DISTANCES = 64, 6, 128
_ours = functools.partial(oajax.dot_product_attention, implementation="cuda")


def _prefix_lm(b: Array, n: Array, i: Array, j: Array) -> Array:
    return (j <= i) | (j < 1024)


def _neighbours(b: Array, n: Array, i: Array, j: Array) -> Array:
    return (abs(i // _GRID - j // _GRID) <= _REACH) & (abs(i % _GRID - j % _GRID) <= _REACH)


@row_named("attention {batch}x{length}x{heads}/{heads}x{dim} bfloat16 {feature}")
def attention_with(feature: str, batch: int = 4, length: int = 4096, heads: int = 16, dim: int = 128) -> Case:
    qkv = normals([(batch, length, heads, dim)] * 3, "bfloat16")
    i, j = jnp.ogrid[:length, :length]
    square = (1, 1, length, length)
    filled = length - jnp.arange(batch) * (length // 16)
    builders: dict[str, Callable[[], Case]] = {
        "causal as a dense mask": lambda: _with_mask(qkv, (j <= i).reshape(square)),
        "causal and a padding mask": lambda: _with_mask(qkv, (j < filled[:, None])[:, None, None], is_causal=True),
        "random mask": lambda: _with_mask(qkv, normal(3, (batch, *square[1:])) > 0),
        "prefix-LM": lambda: _with_mask(qkv, _prefix_lm(i, i, i, j).reshape(square), _prefix_lm),
        "13x13 neighbours": lambda: _with_mask(qkv, _neighbours(i, i, i, j).reshape(square), _neighbours),
        "causal ALiBi": lambda: _with_alibi(qkv, j - i),
        "causal learned distances": lambda: _with_learned_distances(qkv),
        "causal soft cap": lambda: _with_soft_cap(qkv),
        "causal dropout": lambda: _with_dropout(qkv, is_causal=True, dropout_rate=0.1),
        "full dropout": lambda: _with_dropout(qkv, is_causal=False, dropout_rate=0.1),
    }
    return builders[feature]()


def _with_mask(qkv: tuple[Array, ...], mask: Array, mask_fn: Any = None, **options: Any) -> Case:
    def masked(q: Array, k: Array, v: Array, mask: Array, _dense: Array) -> Array:
        return _ours(q, k, v, mask=None if mask_fn else mask, mask_fn=mask_fn, **options)

    def peer(q: Array, k: Array, v: Array, _mask: Array, dense: Array) -> Array:
        return jax_nn_cudnn(q, k, v, mask=dense, **options)

    length = mask.shape[-1]
    return Case(masked, {"cuDNN": peer}, qkv, (mask, jnp.broadcast_to(mask, (len(mask), 1, length, length))))


def _with_dropout(qkv: tuple[Array, ...], **options: Any) -> Case:
    def dropped(q: Array, k: Array, v: Array, key: Array, implementation: Any) -> Array:
        return oajax.dot_product_attention(q, k, v, dropout_rng=key, implementation=implementation, **options)

    peers: dict[str, Function] = {"cuDNN": lambda q, k, v, _: cudnn_attention(q, k, v, **options)}
    # cuDNN drops other weights, so only our own definition can judge the result.
    on_kernels, judge = with_implementations(dropped)
    return Case(on_kernels, peers if has_private_cudnn() else {"xla": judge}, qkv, (jax.random.key(0),), judge)


def _with_soft_cap(qkv: tuple[Array, ...]) -> Case:
    """Gemma 2's. `jax.nn` has no cap, so our own time without one stands beside it."""
    uncapped = Case(functools.partial(_ours, is_causal=True), {}, qkv)
    capped = functools.partial(oajax.dot_product_attention, is_causal=True, softcap=50.0)
    return beside_jnp(capped, qkv, others={"no cap": uncapped})


def _with_alibi(qkv: tuple[Array, ...], distances: Array) -> Case:
    def scored(q: Array, k: Array, v: Array, slopes: Array, _bias: Array) -> Array:
        return _ours(q, k, v, is_causal=True, score_fn=lambda x, b, n, i, j: x + slopes[n] * (j - i))

    heads = qkv[0].shape[2]
    slopes = 2 ** (-8 * jnp.arange(1, heads + 1) / heads)
    peers: dict[str, Function] = {"cuDNN": lambda q, k, v, _, bias: jax_nn_cudnn(q, k, v, bias, is_causal=True)}
    return Case(scored, peers, qkv, (slopes, (slopes[None, :, None, None] * distances).astype(jnp.bfloat16)))


def _with_learned_distances(qkv: tuple[Array, ...]) -> Case:
    _, length, heads, _ = qkv[0].shape

    def scored(q: Array, k: Array, v: Array, table: Array) -> Array:
        def score_fn(x: Array, b: Array, n: Array, i: Array, j: Array) -> Array:
            return x + table[n, jnp.clip(i - j, 0, _DISTANCES - 1)]

        return _ours(q, k, v, is_causal=True, score_fn=score_fn)

    def peer(q: Array, k: Array, v: Array, table: Array) -> Array:
        """A Toeplitz matrix by reshaping, whose gradient is far faster than a gather's."""
        diagonals = table[:, jnp.clip(jnp.arange(length - 1, -length - 1, -1), 0, _DISTANCES - 1)]
        sheared = jnp.tile(diagonals, length)[:, : length * (2 * length - 1)].reshape(heads, length, 2 * length - 1)
        return jax_nn_cudnn(q, k, v, sheared[None, :, :, length - 1 :].astype(q.dtype), is_causal=True)

    return Case(scored, {"cuDNN": peer}, (*qkv, normal(3, (heads, _DISTANCES))))


ROWS = [
    attention_with("causal as a dense mask"),
    attention_with("causal and a padding mask"),
    attention_with("random mask", length=2048),
    attention_with("prefix-LM"),
    attention_with("13x13 neighbours"),
    attention_with("causal ALiBi"),
    attention_with("causal learned distances"),
    attention_with("causal soft cap"),
    attention_with("causal dropout"),
    attention_with("full dropout", 64, 512, 12, 64),
]
