"""Routing for a mixture of experts."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from oajax._values import as_number
from oajax.reference._arrays import accumulator, clip_to_int32, with_rank

Score = Literal["softmax", "sigmoid"]
GroupScore = Literal["top2", "max"]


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
    group_score: GroupScore = "top2",
) -> Routing:
    """The definition of `oajax.moe_route`."""
    k, groups, top_groups, scale = map(as_number, (k, groups, top_groups, scale))
    logits = jnp.asarray(logits)
    logits = logits.astype(accumulator(logits.dtype))
    indices = choose_experts(logits, k, score, selection_bias, groups, top_groups, group_score)
    if normalize:  # A row whose weights are 0 may hold NaN, which must not reach its gradient.
        logits = jnp.where(
            chosen_scores(logits, indices, score).sum(-1, keepdims=True) > 0, logits, jax.lax.stop_gradient(logits)
        )
    chosen = chosen_scores(logits, indices, score)
    return Routing((renormalize(chosen) if normalize else chosen) * scale, indices)


def choose_experts(
    logits: Array, k: int, score: Score, bias: ArrayLike | None, groups: int, top_groups: int, group_score: GroupScore
) -> Array:
    ranks = jax.lax.stop_gradient(scores_of(logits, score))
    if bias is not None:
        ranks += with_rank(jax.lax.stop_gradient(jnp.asarray(bias)), ranks.ndim).astype(ranks.dtype)
    keys = _sort_keys(ranks)
    if top_groups < groups:
        shape = (*ranks.shape[:-1], groups, ranks.shape[-1] // groups)
        best = jax.lax.top_k(keys.reshape(shape), min(shape[-1], 2 if group_score == "top2" else 1))[0]
        best_groups = jax.lax.top_k(_sort_keys(_flip_negative(best).view(ranks.dtype).sum(-1)), top_groups)[1]
        is_chosen = _matches(best_groups, groups).any(-2)
        keys = jnp.where(is_chosen[..., None], keys.reshape(shape), jnp.iinfo(keys.dtype).min).reshape(keys.shape)
    return jax.lax.top_k(keys, k)[1]


def scores_of(logits: Array, score: Score) -> Array:
    return jax.nn.softmax(logits) if score == "softmax" else jax.nn.sigmoid(logits)


def chosen_scores(logits: Array, indices: Array, score: Score) -> Array:
    if score == "sigmoid":  # Choosing first keeps the NaN of another expert out of the gradient.
        return jax.nn.sigmoid(chosen_probabilities(logits, indices))
    return chosen_probabilities(jax.nn.softmax(logits), indices)


def moe_balance_loss(
    logits: ArrayLike, expert_indices: ArrayLike, *, score: Score = "softmax", where: ArrayLike | None = None
) -> Array:
    """The definition of `oajax.moe_balance_loss`."""
    logits, indices = jnp.asarray(logits), clip_to_int32(expert_indices)
    wide, experts, tokens = accumulator(logits.dtype), logits.shape[-1], tuple(range(logits.ndim - 1))
    is_token = jnp.broadcast_to(True if where is None else where, logits.shape[:-1])[..., None]
    counts = _matches(jnp.where(is_token, indices, -1), experts).sum((*tokens, -2), dtype=jnp.int32).astype(wide)
    logits = jnp.where(is_token, logits.astype(wide), 0)
    # The softmax of log-scores scales them to sum to 1, even where every sigmoid underflows.
    shares = jax.nn.softmax(logits if score == "softmax" else jax.nn.log_sigmoid(logits))
    mean_shares = jnp.where(is_token, shares, 0).sum(tokens) / jnp.maximum(is_token.sum(), 1).astype(wide)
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
