"""The dense GEMM, the norm and the output head."""

from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from oajax._values import as_number
from oajax.reference._arrays import accumulator, clip_to_int32, with_rank, without_bfloat16
from oajax.reference.experts import promote_factors
from oajax.reference.softmaxes import is_class, softmax_cross_entropy

Reduction = Literal["none", "sum", "mean"]


def linear(
    x: ArrayLike, weight: ArrayLike, precision: PrecisionLike = None, preferred_element_type: DTypeLike | None = None
) -> Array:
    """The definition of `oajax.linear`."""
    x, weight = promote_factors(jnp.asarray(x), jnp.asarray(weight))
    precision = without_bfloat16(precision)
    sums = jnp.einsum("...d,df->...f", x, weight, precision=precision, preferred_element_type=accumulator(x.dtype))
    return sums.astype(preferred_element_type or x.dtype)


def linear_cross_entropy(
    x: ArrayLike,
    weight: ArrayLike,
    labels: ArrayLike,
    *,
    reduction: Reduction = "none",
    softcap: float | None = None,
    z_loss: float = 0.0,
    label_smoothing: float = 0.0,
    precision: PrecisionLike = None,
) -> Array:
    """The definition of `oajax.linear_cross_entropy`. It holds all the logits."""
    x, weight, labels = jnp.asarray(x), jnp.asarray(weight), clip_to_int32(labels)
    counts = is_class(labels, weight.shape[1])
    logits = linear(jnp.where(counts[..., None], x, 0), weight.astype(x.dtype), precision)
    losses = softmax_cross_entropy(logits, labels, softcap=softcap, z_loss=z_loss, label_smoothing=label_smoothing)
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else mean_over(losses.sum(), counts)


def mean_over(total: Array, counts: Array) -> Array:
    return total / jnp.maximum(counts.sum(), 1).astype(total.dtype)


def rms_norm(x: ArrayLike, weight: ArrayLike | None = None, *, eps: float = 1e-6) -> Array:
    """The definition of `oajax.rms_norm`."""
    x = jnp.asarray(x)
    wide = x.astype(accumulator(x.dtype))
    return times_weight(wide * inverse_rms(wide, as_number(eps)), weight).astype(x.dtype)


def inverse_rms(x: Array, eps: float) -> Array:
    return jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) / max(x.shape[-1], 1) + eps)


def times_weight(x: Array, weight: ArrayLike | None) -> Array:
    return x if weight is None else x * with_rank(weight, x.ndim).astype(x.dtype)
