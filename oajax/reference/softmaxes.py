"""Softmax, its logarithm, masked softmax and cross-entropy."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from oajax._values import as_number
from oajax.reference._arrays import accumulator, as_inexact, clip_to_int32, rounded_like, with_rank

Axis = int | tuple[int, ...] | None


def softmax(x: ArrayLike, axis: Axis = -1, where: ArrayLike | None = None) -> Array:
    """The definition of `oajax.softmax`."""
    x, axis = as_inexact(x), as_axes(axis)
    weights = jnp.exp(_below_peak(x, axis, where))
    return _hide(weights / weights.sum(axis, keepdims=True), where, 0).astype(x.dtype)


def log_softmax(x: ArrayLike, axis: Axis = -1, where: ArrayLike | None = None) -> Array:
    """The definition of `oajax.log_softmax`."""
    x, axis = as_inexact(x), as_axes(axis)
    shifted = _below_peak(x, axis, where)
    return _hide(shifted - jnp.log(jnp.exp(shifted).sum(axis, keepdims=True)), where, -jnp.inf).astype(x.dtype)


def softmax_cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    softcap: float | None = None,
    z_loss: float = 0.0,
    label_smoothing: float = 0.0,
    temperature: ArrayLike = 1.0,
    return_entropy: bool = False,
) -> Any:
    """The definition of `oajax.softmax_cross_entropy`."""
    logits, labels = jnp.asarray(logits), clip_to_int32(labels)[..., None]
    softcap, z_loss = as_number(softcap), as_number(z_loss)
    label_smoothing = rounded_like(label_smoothing, logits.dtype)
    classes = logits.shape[-1]
    counts = is_class(labels, classes)
    logits = capped(jnp.where(counts, logits, 0), softcap)
    if not is_one(temperature):
        temperature = with_rank(jnp.asarray(as_number(temperature), logits.dtype)[..., None], logits.ndim)
        logits = tempered(logits, jnp.where(counts, temperature, 1))
    peak = jax.lax.stop_gradient(jnp.max(logits, -1, initial=-jnp.inf))
    shifted = without_residue(logits, peak[..., None])
    is_label = labels == with_rank(jnp.arange(classes, dtype=jnp.int32), logits.ndim)
    total = jnp.exp(shifted).sum(-1)
    loss = log_total = jnp.log(total)
    # A term of weight 0 is left out, because it may be infinite.
    if label_smoothing < 1:
        loss -= (1 - label_smoothing) * jnp.where(is_label, shifted, 0).sum(-1)
    if label_smoothing > 0:
        loss -= label_smoothing * (shifted / max(classes, 1)).sum(-1)
    if z_loss:
        loss += z_loss * jnp.square(peak + log_total)
    loss = jnp.where(counts[..., 0], loss, 0)
    if not return_entropy:
        return loss
    expected = (jnp.exp(shifted) * jnp.where(shifted == -jnp.inf, 0, shifted)).sum(-1) / total
    return loss, jnp.where(counts[..., 0], log_total - expected, 0)


def is_one(temperature: Any) -> bool:
    """Whether it is known to be, so that it can be left out."""
    return isinstance(as_number(temperature), int | float) and as_number(temperature) == 1


def tempered(logits: Array, temperature: Array | None) -> Array:
    """A temperature that is not positive gives NaN."""
    if temperature is None:
        return logits
    temperature = jnp.where(temperature > 0, temperature, jnp.nan)
    # A mask such as -inf or the dtype's minimum has no weight, but its slope in the temperature would overflow.
    is_masked = logits < -(2.0**100)
    return jnp.where(
        is_masked, logits / jax.lax.stop_gradient(temperature), jnp.where(is_masked, 0, logits) / temperature
    )


def without_residue(logits: Array, shift: Array) -> Array:
    """`logits - shift`. XLA may fuse a scale's product into that, and a huge peak would then not cancel itself."""
    difference = logits - shift
    return difference - jax.lax.stop_gradient(jnp.where(logits == shift, difference, 0))


def as_axes(axis: Any) -> Any:
    return tuple(map(as_number, axis)) if isinstance(axis, tuple | list) else as_number(axis)


def is_class(labels: Array, classes: int) -> Array:
    return (labels >= 0) & (labels < classes)


def capped(logits: Array, softcap: float | None) -> Array:
    """In at least float32."""
    logits = logits.astype(accumulator(logits.dtype))
    return logits if softcap is None else softcap * jnp.tanh(logits / softcap)


def _below_peak(x: Array, axis: Axis, where: ArrayLike | None) -> Array:
    wide = _hide(x.astype(accumulator(x.dtype)), where, -jnp.inf)
    return wide - jax.lax.stop_gradient(jnp.max(wide, axis, keepdims=True, initial=-jnp.inf))


def _hide(x: Array, where: ArrayLike | None, value: float) -> Array:
    return x if where is None else jnp.where(with_rank(where, x.ndim), x, value)


def masked_softmax(
    scores: ArrayLike, mask: ArrayLike | None = None, *, scale: ArrayLike = 1.0, is_causal: bool = False
) -> Array:
    """The definition of `oajax.masked_softmax`."""
    scores = as_inexact(scores)
    logits = scores.astype(accumulator(scores.dtype))
    logits *= jnp.asarray(as_number(scale), logits.dtype)
    if mask is not None:
        mask = with_rank(mask, scores.ndim)
        if mask.dtype == jnp.bool_:
            logits = jnp.where(mask, logits, -jnp.inf)
        else:
            logits += mask.astype(logits.dtype)
    if is_causal:
        logits = jnp.where(
            with_rank(jnp.tri(scores.shape[-2], scores.shape[-1], dtype=bool), scores.ndim), logits, -jnp.inf
        )
    weights, _, total = shifted_exponentials(logits)
    return (weights / jnp.where(total == 0, 1, total)).astype(scores.dtype)


def shifted_exponentials(logits: Array, floor: Array | float = -jnp.inf) -> tuple[Array, Array, Array]:
    """`exp(logits - shift)`, the shift and the sum along the last axis. A row of -inf has shift and sum 0."""
    peak = jnp.maximum(jnp.max(logits, -1, keepdims=True, initial=-jnp.inf), floor)
    shift = jax.lax.stop_gradient(jnp.where(peak == -jnp.inf, 0, peak))
    weights = jnp.exp(without_residue(logits, shift))
    return weights, shift, weights.sum(-1, keepdims=True)
