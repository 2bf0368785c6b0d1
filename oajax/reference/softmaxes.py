"""Softmax, plain and masked."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from oajax.reference._arrays import accumulator, as_inexact, with_rank


def softmax(x: ArrayLike, axis: int = -1) -> Array:
    """The definition of `oajax.softmax`."""
    x = as_inexact(x)
    wide = x.astype(accumulator(x.dtype))
    peak = jnp.max(wide, axis, keepdims=True, initial=-jnp.inf)
    weights = jnp.exp(wide - jax.lax.stop_gradient(peak))
    return (weights / weights.sum(axis, keepdims=True)).astype(x.dtype)


def masked_softmax(
    scores: ArrayLike, mask: ArrayLike | None = None, *, scale: ArrayLike = 1.0, is_causal: bool = False
) -> Array:
    """The definition of `oajax.masked_softmax`."""
    scores = as_inexact(scores)
    logits = scores.astype(accumulator(scores.dtype))
    logits *= jnp.asarray(scale, logits.dtype)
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
    # XLA may fuse a scale's product into this difference, and a huge peak would then not cancel itself.
    difference = logits - shift
    weights = jnp.exp(difference - jax.lax.stop_gradient(jnp.where(logits == shift, difference, 0)))
    return weights, shift, weights.sum(-1, keepdims=True)
