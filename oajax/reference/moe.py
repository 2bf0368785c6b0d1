"""Routing for a mixture of experts."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from oajax.reference._arrays import accumulator, clip_to_int32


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
