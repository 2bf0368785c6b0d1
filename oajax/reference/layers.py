"""The dense GEMM, the norm and the output head."""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from oajax._values import as_number
from oajax.reference._arrays import ANY_ORDER, accumulator, clip_to_int32, with_rank, without_bfloat16
from oajax.reference.experts import promote_factors
from oajax.reference.quantization import Quantized, as_array
from oajax.reference.softmaxes import is_class, softmax_cross_entropy

Reduction = Literal["none", "sum", "mean"]


def linear(
    x: ArrayLike,
    weight: ArrayLike | Quantized,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    bias: ArrayLike | None = None,
) -> Array:
    """The definition of `oajax.linear`."""
    x, weight = promote_factors(jnp.asarray(x), as_array(weight, jnp.asarray(x)))
    precision = without_bfloat16(precision)
    sums = jnp.einsum("...d,df->...f", x, weight, precision=precision, preferred_element_type=accumulator(x.dtype))
    if bias is not None:
        sums += with_rank(bias, sums.ndim).astype(sums.dtype)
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
    temperature: ArrayLike = 1.0,
    return_entropy: bool = False,
    preferred_element_type: DTypeLike | None = None,
) -> Any:
    """The definition of `oajax.linear_cross_entropy`. It holds all the logits."""
    x, weight, labels = jnp.asarray(x), jnp.asarray(weight), clip_to_int32(labels)
    counts = is_class(labels, weight.shape[1])
    logits = linear(jnp.where(counts[..., None], x, 0), weight.astype(x.dtype), precision, preferred_element_type)
    results = softmax_cross_entropy(
        logits,
        labels,
        softcap=softcap,
        z_loss=z_loss,
        label_smoothing=label_smoothing,
        temperature=temperature,
        return_entropy=return_entropy,
    )
    if reduction == "none":
        return results
    return jax.tree.map(lambda each: each.sum() if reduction == "sum" else mean_over(each.sum(), counts), results)


def linear_token_loss(
    f: Callable[[Array, Array, Any], Any],
    x: ArrayLike,
    weight: ArrayLike,
    labels: ArrayLike,
    data: Any = None,
    *,
    has_aux: bool = False,
    softcap: float | None = None,
    temperature: ArrayLike = 1.0,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
) -> Any:
    """The definition of `oajax.linear_token_loss`. It holds all the logits."""
    losses, entropies = linear_cross_entropy(
        x,
        weight,
        labels,
        softcap=softcap,
        precision=precision,
        temperature=temperature,
        return_entropy=True,
        preferred_element_type=preferred_element_type,
    )
    counts = is_class(clip_to_int32(labels), jnp.shape(weight)[1])
    results = on_valid_tokens(f, counts, -losses, entropies, data)
    total = (results[0] if has_aux else results).astype(losses.dtype).sum()
    return (total, jax.lax.stop_gradient(results[1])) if has_aux else total


def on_valid_tokens(f: Callable[..., Any], counts: Array, *arguments: Any) -> Any:
    """`f` on each token, with 0 where `counts` is false.

    Those tokens may hold NaN, which a derivative would multiply by 0. So `f` sees the first valid token in their place.
    """
    places = jnp.arange(counts.size, dtype=jnp.int32).reshape(counts.shape)
    is_first = places == jnp.where(counts, places, counts.size).min(initial=counts.size)

    def with_stand_ins(x: ArrayLike) -> Array:
        x = jnp.asarray(x)
        first = jax.lax.stop_gradient(jnp.where(is_first, x, jnp.zeros((), x.dtype)))
        with jax.named_scope(ANY_ORDER):
            return jnp.where(counts, x, first.any() if x.dtype == jnp.bool_ else first.sum(dtype=x.dtype))

    def unless_ignored(x: Array) -> Array:
        return jnp.where(counts.reshape(counts.shape + (1,) * (x.ndim - counts.ndim)), x, jnp.zeros((), x.dtype))

    for _ in range(counts.ndim):
        f = jax.vmap(f)
    return jax.tree.map(unless_ignored, f(*jax.tree.map(with_stand_ins, arguments)))


def mean_over(total: Array, counts: Array) -> Array:
    return total / jnp.maximum(counts.sum(), 1).astype(total.dtype)


def rms_norm(x: ArrayLike, weight: ArrayLike | None = None, *, eps: float = 1e-6) -> Array:
    """The definition of `oajax.rms_norm`."""
    x = jnp.asarray(x)
    wide = x.astype(accumulator(x.dtype))
    return times_weight(wide * inverse_rms(wide, as_number(eps)), weight).astype(x.dtype)


def layer_norm(
    x: ArrayLike, weight: ArrayLike | None = None, bias: ArrayLike | None = None, *, eps: float = 1e-5
) -> Array:
    """The definition of `oajax.layer_norm`."""
    x = jnp.asarray(x)
    centred = x.astype(accumulator(x.dtype))
    for _ in range(2):  # The second mean is the rounding error of the first, which may be as large as the spread.
        centred -= row_mean(centred)
    y = times_weight(centred * inverse_rms(centred, as_number(eps)), weight)
    return (y if bias is None else y + with_rank(bias, y.ndim).astype(y.dtype)).astype(x.dtype)


def row_mean(x: Array) -> Array:
    return x.sum(-1, keepdims=True) / max(x.shape[-1], 1)


def inverse_rms(x: Array, eps: float) -> Array:
    return jax.lax.rsqrt(row_mean(jnp.square(x)) + eps)


def times_weight(x: Array, weight: ArrayLike | None) -> Array:
    return x if weight is None else x * with_rank(weight, x.ndim).astype(x.dtype)
