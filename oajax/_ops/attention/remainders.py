"""The byte beside each value of a 16-bit output, in jnp. kernels/attention/softmax/remainders.cuh explains it."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from oajax._runtime import ceil_div


def encode(precise: Array, dtype: DTypeLike) -> Array:
    """From float32 `[..., Hv]`, which is to be rounded to `dtype`, to words."""
    *rows, width = precise.shape
    fragments, run = _layout(width)
    codes = jnp.pad(_code(precise, dtype).astype(jnp.uint8), [(0, 0)] * len(rows) + [(0, 16 * fragments - width)])
    by_lane = jnp.moveaxis(_reshape_rows(codes, rows, fragments // run, run, 2, 4, 2), -2, -4)
    return jax.lax.bitcast_convert_type(_reshape_rows(by_lane, rows, 4 * fragments, 4), jnp.uint32)


def restore(out: Array, words: Array) -> Array:
    """`out` in float32, with the bits that its rounding dropped."""
    *rows, width = out.shape
    fragments, run = _layout(width)
    by_lane = _reshape_rows(jax.lax.bitcast_convert_type(words, jnp.uint8), rows, fragments // run, 4, run, 2, 2)
    codes = jnp.moveaxis(by_lane, -4, -2).reshape(*rows, 16 * fragments)[..., :width]
    wide = out.astype(jnp.float32)
    rounded = jax.lax.stop_gradient(wide)
    difference = (codes.astype(jnp.int32) - _code(rounded, out.dtype) + 128) % 256 - 128
    precise = (rounded.view(jnp.int32) + (difference << _shift(out.dtype))).view(jnp.float32)
    is_normal = (rounded != 0) & jnp.isfinite(rounded)
    return wide + jnp.where(is_normal, precise - rounded, 0)


def type_beside(out: Any) -> jax.ShapeDtypeStruct | None:
    *rows, width = out.shape
    return jax.ShapeDtypeStruct((*rows, 4 * _layout(width)[0]), jnp.uint32) if out.dtype.itemsize == 2 else None


def _reshape_rows(x: Array, rows: list[int], *sizes: int) -> Array:
    """In two steps, because on an Explicit mesh JAX takes no reshape that both joins and splits axes."""
    return x.reshape(*rows, math.prod(sizes)).reshape(*rows, *sizes)


def _layout(width: int) -> tuple[int, int]:
    fragments = ceil_div(width, 16)
    return fragments, math.gcd(fragments, 4)


def _shift(dtype: DTypeLike) -> int:
    return 16 - jnp.finfo(dtype).nmant


def _code(x: Array, dtype: DTypeLike) -> Array:
    return (jax.lax.stop_gradient(x).view(jnp.int32) >> _shift(dtype)) & 255
