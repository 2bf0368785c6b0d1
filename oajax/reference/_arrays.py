"""Conversions that the definitions share. They hold under JAX's strict dtype and rank promotion."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import DotAlgorithmPreset, Precision, PrecisionLike
from jax.typing import ArrayLike, DTypeLike

ANY_ORDER = "oajax_any_order"
"""The `jax.named_scope` of a float sum whose order changes no result. `check_invariant` passes it."""


def accumulator(dtype: DTypeLike) -> jnp.dtype:
    """The dtype in which values of `dtype` are summed: at least float32."""
    return jnp.dtype(jnp.float64 if dtype == jnp.float64 else jnp.float32)


def allows_bfloat16(precision: PrecisionLike) -> bool:
    """Whether it is the preset BF16_BF16_F32, or is None where `jax.default_matmul_precision` is that."""
    precision = _or_default(precision)
    return precision is DotAlgorithmPreset.BF16_BF16_F32 or (
        isinstance(precision, str) and precision == "BF16_BF16_F32"
    )


def without_bfloat16(precision: PrecisionLike) -> PrecisionLike:
    """For a product of XLA's that the preset must not round, as it would round even float64.

    It is never None, for which a backward pass would read the context again.
    """
    return Precision.DEFAULT if allows_bfloat16(precision) else _or_default(precision)


def _or_default(precision: PrecisionLike) -> PrecisionLike:
    return (jax.default_matmul_precision.value or Precision.DEFAULT) if precision is None else precision


def rounded_like(number: float, dtype: DTypeLike) -> float:
    """As sums of `dtype` see it. What is derived from 0.1 and from `float32(0.1)` then has the same bits."""
    return float(accumulator(dtype).type(number))


def as_inexact(x: ArrayLike) -> Array:
    """Integers and bools become the float that `jax.nn.softmax` makes of them."""
    x = jnp.asarray(x)
    if jnp.issubdtype(x.dtype, jnp.inexact):
        return x
    return x.astype(jnp.float64 if x.dtype.itemsize == 8 else jnp.float32)


def with_rank(x: ArrayLike, rank: int) -> Array:
    return jax.lax.broadcast_to_rank(jnp.asarray(x), rank)


def clip_to_int32(x: ArrayLike) -> Array:
    """Saturates, where a cast would wrap a huge index into a valid one."""
    x = jnp.asarray(x)
    own, limit = jnp.iinfo(x.dtype), jnp.iinfo(jnp.int32)
    if own.max > limit.max:
        x = jnp.clip(x, max(own.min, limit.min), limit.max)
    return x.astype(jnp.int32)
