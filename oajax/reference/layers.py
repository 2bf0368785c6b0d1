"""The product and the norm that a model needs for batch invariance."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from oajax.reference._arrays import accumulator, with_rank
from oajax.reference.experts import promote_factors


def linear(
    x: ArrayLike, weight: ArrayLike, precision: PrecisionLike = None, preferred_element_type: DTypeLike | None = None
) -> Array:
    """The definition of `oajax.linear`."""
    x, weight = promote_factors(jnp.asarray(x), jnp.asarray(weight))
    sums = jnp.einsum("...d,df->...f", x, weight, precision=precision, preferred_element_type=accumulator(x.dtype))
    return sums.astype(preferred_element_type or x.dtype)


def rms_norm(x: ArrayLike, weight: ArrayLike | None = None, *, eps: float = 1e-6) -> Array:
    """The definition of `oajax.rms_norm`."""
    x = jnp.asarray(x)
    wide = x.astype(accumulator(x.dtype))
    return times_weight(wide * inverse_rms(wide, eps), weight).astype(x.dtype)


def inverse_rms(x: Array, eps: float) -> Array:
    return jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) / max(x.shape[-1], 1) + eps)


def times_weight(x: Array, weight: ArrayLike | None) -> Array:
    return x if weight is None else x * with_rank(weight, x.ndim).astype(x.dtype)
