"""The shards of an Explicit axis as a leading axis, over which `vmap` gives each device its own part of the work.

Unlike `shard_map`, that lets a user's function close over arrays. Stacking and unstacking move no data.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from oajax._runtime.explicit import align, mesh_axes, reshard


def shard_count(x: Any, axis: int) -> int:
    sharding = jax.typeof(x).sharding
    return math.prod(sharding.mesh.shape[name] for name in mesh_axes(sharding.spec[axis]))


def stack_shards(x: Array, axis: int) -> Array:
    axis, count = axis % x.ndim, shard_count(x, axis)
    return jnp.moveaxis(_reshape(x, axis, 1, count, x.shape[axis] // count), axis, 0)


def unstack_shards(x: Array, axis: int) -> Array:
    """`axis` counts from the first of the result's."""
    return _reshape(jnp.moveaxis(x, 0, axis), axis, 2, len(x) * x.shape[axis + 1])


def shard_starts(x: Array, axis: int) -> Array:
    """The index at which each shard starts, sharded like their stack."""
    count = shard_count(x, axis)
    starts = jnp.arange(count, dtype=jnp.int32) * (x.shape[axis] // count)
    return reshard([starts], [jax.P(jax.typeof(x).sharding.spec[axis])], like=[x])[0]


def vmap_over_shards(
    function: Callable[[Any], tuple[Any, Any]], rank: int, tokens: Any, gathered: Sequence[str]
) -> Any:
    """`function` on each device's own tokens, which are the first `rank` axes of those arrays.

    It gives a pair: results with the axes of the tokens, and sums over the tokens. It also gets the tokens of the other
    devices along the `gathered` mesh axes.
    """
    tokens = align(rank, tokens)
    like = jax.tree.leaves(tokens)[:1]
    given = jax.typeof(like[0]).sharding.spec[:rank]
    kept = [tuple(name for name in mesh_axes(entry) if name not in gathered) or None for entry in given]
    for axis, entry in enumerate(kept):
        function = functools.partial(_vmap_along, function, axis) if entry else function
    if mesh_axes(*kept) == mesh_axes(*given):
        return function(tokens)

    def placed(arrays: Any, entries: Sequence[Any]) -> Any:
        return jax.tree.map(lambda x: reshard([x], [jax.P(*entries)], like=like)[0], arrays)

    of_tokens, sums = function(placed(tokens, kept))
    return placed(of_tokens, given), sums


def _vmap_along(function: Callable[[Any], tuple[Any, Any]], axis: int, tokens: Any) -> Any:
    of_tokens, sums = jax.vmap(function)(jax.tree.map(lambda x: stack_shards(x, axis), tokens))
    return jax.tree.map(lambda x: unstack_shards(x, axis), of_tokens), jax.tree.map(lambda x: x.sum(0), sums)


def _reshape(x: Array, axis: int, axes: int, *sizes: int) -> Array:
    """Replaces that many axes. The first of the new sizes keeps the sharding."""
    sharding = jax.typeof(x).sharding
    spec = jax.P(*sharding.spec[: axis + 1], *[None] * (len(sizes) - 1), *sharding.spec[axis + axes :])
    with jax.sharding.use_abstract_mesh(sharding.mesh):
        return jax.lax.reshape(x, (*x.shape[:axis], *sizes, *x.shape[axis + axes :]), out_sharding=spec)
