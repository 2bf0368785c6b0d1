"""The grouped product in jnp, as one batched product over groups padded to whole tiles."""

import jax.numpy as jnp
from jax import Array
from jax.lax import Precision

from oajax._runtime import ceil_div
from oajax.reference._arrays import accumulator
from oajax.reference.experts import group_bounds


def padded_product(lhs: Array, rhs: Array, sizes: Array, precision: Precision) -> Array:
    """In at least float32. A tile holds a mean group, so work and memory at most double, whatever the sizes."""
    rows, groups, wide = len(lhs), len(rhs), accumulator(lhs.dtype)
    if rows == 0 or groups == 0:
        return jnp.zeros_like(lhs, wide, (rows, rhs.shape[2]))
    length = ceil_div(rows, groups)
    starts, ends = group_bounds(sizes, rows)
    tile_counts = (ends - starts + length - 1) // length
    tile_ends = jnp.cumsum(tile_counts)
    tile_starts = tile_ends - tile_counts

    def group_at(bounds: Array, positions: Array) -> Array:
        return jnp.minimum(jnp.searchsorted(bounds, positions, side="right"), groups - 1)

    tile = jnp.arange(rows // length + groups, dtype=jnp.int32)
    group = group_at(tile_ends, tile)
    source = (starts[group] + (tile - tile_starts[group]) * length)[:, None] + jnp.arange(length, dtype=jnp.int32)[None]
    is_row = (source < ends[group][:, None])[..., None]
    padded = jnp.where(is_row, lhs.at[source].get(mode="clip"), 0)
    products = jnp.einsum("tmd,tdf->tmf", padded, rhs[group], precision=precision, preferred_element_type=wide)

    row = jnp.arange(rows, dtype=jnp.int32)
    group = group_at(ends, row)
    place = tile_starts[group] * length + row - starts[group]
    out = products.reshape(len(tile) * length, rhs.shape[2]).at[place].get(mode="clip")
    return jnp.where((row < ends[-1])[:, None], out, 0)
