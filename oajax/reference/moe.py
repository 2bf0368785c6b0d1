"""Routing for a mixture of experts."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from oajax.reference._arrays import accumulator, clip_to_int32, with_rank

Score = Literal["softmax", "sigmoid"]


class Routing(NamedTuple):
    """Each token's chosen experts, the best first."""

    weights: Array
    """`[..., K]`, at least float32."""
    expert_indices: Array
    """`[..., K]`, int32."""


def moe_route_weights(probabilities: ArrayLike, expert_indices: ArrayLike) -> Array:
    """The definition of `oajax.moe_route_weights`."""
    probabilities = jnp.asarray(probabilities)
    wide = probabilities.astype(accumulator(probabilities.dtype))
    return renormalize(chosen_probabilities(wide, clip_to_int32(expert_indices))).astype(probabilities.dtype)


def chosen_probabilities(probabilities: Array, indices: Array) -> Array:
    """0 for an index outside `[0, E)`."""
    experts = probabilities.shape[-1]
    if experts == 0:
        return jnp.zeros(indices.shape, probabilities.dtype)
    valid = (indices >= 0) & (indices < experts)
    return jnp.where(valid, jnp.take_along_axis(probabilities, indices, -1, mode="clip"), 0)


def renormalize(chosen: Array) -> Array:
    wide = chosen.astype(accumulator(chosen.dtype))
    total = wide.sum(-1, keepdims=True)
    return (jnp.where(total > 0, wide, 0) / jnp.where(total > 0, total, 1)).astype(chosen.dtype)


def moe_route(
    logits: ArrayLike,
    k: int,
    *,
    score: Score = "softmax",
    selection_bias: ArrayLike | None = None,
    groups: int = 1,
    top_groups: int = 1,
    normalize: bool = True,
    scale: float = 1.0,
) -> Routing:
    """The definition of `oajax.moe_route`."""
    logits = jnp.asarray(logits)
    logits = logits.astype(accumulator(logits.dtype))
    indices = choose_experts(logits, k, score, selection_bias, groups, top_groups)
    if normalize:  # A row whose weights are 0 may hold NaN, which must not reach its gradient.
        logits = jnp.where(
            chosen_scores(logits, indices, score).sum(-1, keepdims=True) > 0, logits, jax.lax.stop_gradient(logits)
        )
    chosen = chosen_scores(logits, indices, score)
    return Routing((renormalize(chosen) if normalize else chosen) * scale, indices)


def choose_experts(logits: Array, k: int, score: Score, bias: ArrayLike | None, groups: int, top_groups: int) -> Array:
    ranks = jax.lax.stop_gradient(scores_of(logits, score))
    if bias is not None:
        ranks += with_rank(jax.lax.stop_gradient(jnp.asarray(bias)), ranks.ndim).astype(ranks.dtype)
    keys = _sort_keys(ranks)
    if top_groups < groups:
        shape = (*ranks.shape[:-1], groups, ranks.shape[-1] // groups)
        two_best = jax.lax.top_k(keys.reshape(shape), min(shape[-1], 2))[0]
        best_groups = jax.lax.top_k(_sort_keys(_flip_negative(two_best).view(ranks.dtype).sum(-1)), top_groups)[1]
        is_chosen = _matches(best_groups, groups).any(-2)
        keys = jnp.where(is_chosen[..., None], keys.reshape(shape), jnp.iinfo(keys.dtype).min).reshape(keys.shape)
    return jax.lax.top_k(keys, k)[1]


def scores_of(logits: Array, score: Score) -> Array:
    return jax.nn.softmax(logits) if score == "softmax" else jax.nn.sigmoid(logits)


def chosen_scores(logits: Array, indices: Array, score: Score) -> Array:
    if score == "sigmoid":  # Choosing first keeps the NaN of another expert out of the gradient.
        return jax.nn.sigmoid(chosen_probabilities(logits, indices))
    return chosen_probabilities(jax.nn.softmax(logits), indices)


def moe_balance_loss(logits: ArrayLike, expert_indices: ArrayLike, *, score: Score = "softmax") -> Array:
    """The definition of `oajax.moe_balance_loss`."""
    logits = jnp.asarray(logits)
    wide, experts, tokens = accumulator(logits.dtype), logits.shape[-1], tuple(range(logits.ndim - 1))
    counts = _matches(clip_to_int32(expert_indices), experts).sum((*tokens, -2), dtype=jnp.int32).astype(wide)
    logits = logits.astype(wide)
    # The softmax of log-scores scales them to sum to 1, even where every sigmoid underflows.
    shares = jax.nn.softmax(logits if score == "softmax" else jax.nn.log_sigmoid(logits))
    mean_shares = shares.sum(tokens) / max(logits.size // max(experts, 1), 1)
    return experts * (counts / jnp.maximum(counts.sum(), 1) * mean_shares).sum()


def _matches(indices: Array, count: int) -> Array:
    """One-hot: `[..., K]` to bool `[..., K, count]`."""
    return indices[..., None] == with_rank(jnp.arange(count, dtype=indices.dtype), indices.ndim + 1)


def _sort_keys(x: Array) -> Array:
    """Integers that order like `x`, with -0 equal to 0, and NaN below -inf but above the lowest integer."""
    bits = jnp.where(x == 0, 0, x).view(f"int{8 * x.dtype.itemsize}")
    return jnp.where(jnp.isnan(x), jnp.iinfo(bits.dtype).min + 1, _flip_negative(bits))


def _flip_negative(bits: Array) -> Array:
    return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)
