"""The grouped GEMM in jnp, as one batched GEMM over groups padded to whole tiles."""

import jax.numpy as jnp
from jax import Array
from jax.lax import Precision

from oajax._runtime import ceil_div
from oajax.reference._arrays import accumulator
from oajax.reference.experts import group_bounds


def padded_gemm(lhs: Array, rhs: Array, sizes: Array, precision: Precision) -> Array:
    """In at least float32. A tile holds a mean group, so work and memory at most double, whatever the sizes."""
    rows, groups, wide = len(lhs), len(rhs), accumulator(lhs.dtype)
    if rows == 0 or groups == 0:
        return jnp.zeros_like(lhs, wide, (rows, rhs.shape[2]))
    length = ceil_div(rows, groups)
    starts, ends = group_bounds(sizes, rows)
    tile_counts = (ends - starts + length - 1) // length
    tile_ends = jnp.cumsum(tile_counts)
    tile_starts = tile_ends - tile_counts

    tile = jnp.arange(rows // length + groups, dtype=jnp.int32)
    group = group_of_each(len(tile), tile_ends)
    source = (starts[group] + (tile - tile_starts[group]) * length)[:, None] + jnp.arange(length, dtype=jnp.int32)[None]
    is_row = (source < ends[group][:, None])[..., None]
    padded = jnp.where(is_row, lhs.at[source].get(mode="clip"), 0)
    products = jnp.einsum("tmd,tdf->tmf", padded, rhs[group], precision=precision, preferred_element_type=wide)

    row = jnp.arange(rows, dtype=jnp.int32)
    group = group_of_each(rows, ends)
    place = tile_starts[group] * length + row - starts[group]
    out = products.reshape(len(tile) * length, rhs.shape[2]).at[place].get(mode="clip")
    return jnp.where((row < ends[-1])[:, None], out, 0)


def group_of_each(count: int, ends: Array) -> Array:
    """For the positions below `count`, given each group's end. Those past the groups get the last one.

    `jnp.searchsorted` would fail on a mesh with both manual and automatic axes.
    """
    starts_a_group = jnp.broadcast_to(0 * ends[0], (count,)).at[ends[:-1]].add(1, mode="drop")
    return jnp.cumsum(starts_a_group)
