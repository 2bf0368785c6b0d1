"""Cuts the flat rows of many sequences into tiles that each lie within one of them.

The list is made in jnp, so that XLA makes it once for all the layers of a model.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from oajax.reference._arrays import clip_to_int32

_TILE_ROWS = 128  # pairs of a query and a head that share their keys in a kernel
_SEQUENCES_PER_EXTRA_TILE = 4


class QueryTiles(NamedTuple):
    """There are W tiles, enough for any starts. The last is always empty."""

    sequences: Array  # [W], and B for an empty tile
    rows: Array  # [W, size]: the flat row in each place, and any row in the padding
    counts: Array  # [W]: the places that are no padding
    rows_after: Array  # [W]: those of its sequence that later tiles hold
    places: Array  # [Q]: where each flat row lies in the tiles. A row of no sequence points at padding.

    def gather(self, flat: Array) -> Array:
        return take_rows(flat, self.rows)

    def flatten(self, tiled: Array, axis_name: Any) -> Array:
        """The inverse. The rows are sharded along that mesh axis."""
        return take_rows(jax.lax.collapse(tiled, 0, 2), self.places, axis_name)

    def of_sequences(self, values: Array) -> Array:
        """From `[B, ...]` to `[W, ...]`, with zeros for the empty tiles."""
        whole = take_rows(values, jnp.arange(len(values)))
        return take_rows(jnp.pad(whole, [(0, 1)] + [(0, 0)] * (values.ndim - 1)), self.sequences)


def tile_size(rows: int, sequences: int, group: int) -> int:
    """Each tile reads its sequence's keys, and each sequence pads its last tile.

    This size keeps the tiles few beside the sequences, and the padding within a small multiple of the rows.
    """
    wanted = -(-_SEQUENCES_PER_EXTRA_TILE * rows // max(sequences, 1))
    return max(min(wanted, rows, _TILE_ROWS // max(group, 1)), 1)


@functools.partial(jax.jit, static_argnums=(1, 2), inline=True)
def query_tiles(starts: Array, rows: int, size: int) -> QueryTiles:
    """Sequence b has the rows from `starts[b]` to `starts[b + 1]`."""
    starts = jax.lax.cummax(jnp.clip(clip_to_int32(starts), 0, rows))
    ends = jnp.append(starts[1:], starts[-1])  # Sequence B has no rows.
    first_tiles = jnp.cumulative_sum(-((starts - ends) // size), dtype=jnp.int32, include_initial=True)[:-1]

    def last_up_to(sorted_values: Array, values: Array) -> Array:
        return jnp.searchsorted(sorted_values, values, side="right", method="scan_unrolled") - 1

    most = min((rows + (len(starts) - 1) * (size - 1)) // size, rows)
    tiles = jnp.arange(most + 1 if rows else 0, dtype=jnp.int32)
    sequences = last_up_to(first_tiles, tiles)
    first_rows = starts[sequences] + (tiles - first_tiles[sequences]) * size
    remaining = jnp.maximum(ends[sequences] - first_rows, 0)
    counts = jnp.minimum(remaining, size)

    flat = jnp.arange(rows, dtype=jnp.int32)
    owners = last_up_to(starts, flat)
    places = first_tiles[owners] * size + flat - starts[owners]
    found = QueryTiles(
        sequences,
        rows=jnp.minimum(first_rows[:, None] + jnp.arange(size, dtype=jnp.int32)[None], rows - 1),
        counts=counts,
        rows_after=remaining - counts,
        places=jnp.where((flat >= starts[0]) & (flat < starts[-1]), places, most * size),
    )
    return jax.lax.optimization_barrier(found)  # XLA would repeat the searches for every value that it copies.


def take_rows(x: Array, rows: Array, axis_name: Any = None) -> Array:
    """`x[rows]`, whose other axes stay sharded as they are."""
    sharding = jax.typeof(x).sharding
    spec = jax.P(axis_name, *[None] * (rows.ndim - 1), *sharding.spec[1:])
    return x.at[rows].get(mode="clip", out_sharding=sharding.update(spec=spec) if sharding.mesh.explicit_axes else None)
