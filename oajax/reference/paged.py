"""Attention on a paged cache, by gathering each sequence's pages."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from oajax._values import as_number
from oajax.reference._arrays import clip_to_int32, with_rank
from oajax.reference.attention import Window, dot_product_attention
from oajax.reference.pair_functions import MaskFn, ScoreFn


def paged_attention(
    query: ArrayLike,
    key_pages: ArrayLike,
    value_pages: ArrayLike | None,
    page_table: ArrayLike,
    lengths: ArrayLike,
    *,
    query_lengths: ArrayLike | None = None,
    value_dim: int | None = None,
    scale: ArrayLike | None = None,
    local_window_size: Window = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    mask_fn: MaskFn | None = None,
    score_fn: ScoreFn | None = None,
    precision: PrecisionLike = None,
) -> Array:
    """The definition of `oajax.paged_attention`."""
    *batch, queries, _, _ = jnp.shape(query)
    key, value = gather_cache(key_pages, value_pages, page_table, as_number(value_dim), tuple(batch))
    lengths, query_lengths, first_position = clamp_lengths(lengths, query_lengths, queries, key.shape[-3])
    return dot_product_attention(
        query,
        key,
        value,
        scale=scale,
        is_causal=True,
        query_seq_lengths=query_lengths,
        key_value_seq_lengths=lengths,
        local_window_size=local_window_size,
        query_offset=first_position,
        softcap=softcap,
        sinks=sinks,
        precision=precision,
        mask_fn=mask_fn,
        score_fn=score_fn,
    )


def gather_cache(
    key_pages: ArrayLike, value_pages: ArrayLike | None, table: ArrayLike, value_dim: int | None, batch: tuple[int, ...]
) -> tuple[Array, Array]:
    """Each sequence's keys and values, `[..., M * page, K, H or Hv]`."""
    entries = jnp.broadcast_to(clip_to_int32(table), (*batch, jnp.shape(table)[-1]))

    def gather(pages: Array) -> Array:
        count, page_size, *row = pages.shape
        shardings = [jax.typeof(x).sharding for x in (entries, pages)]
        mesh = next((sharding.mesh for sharding in shardings if sharding.mesh.explicit_axes), None)
        sharding = mesh and jax.NamedSharding(mesh, jax.P(*shardings[0].spec, *shardings[1].spec[1:]))
        gathered = pages.at[jnp.clip(entries, 0, count - 1)].get(out_sharding=sharding)
        return gathered.reshape(*batch, entries.shape[-1] * page_size, *row)

    key = gather(jnp.asarray(key_pages))
    return key, key[..., :value_dim] if value_pages is None else gather(jnp.asarray(value_pages))


def clamp_lengths(
    lengths: ArrayLike, query_lengths: ArrayLike | None, queries: int, capacity: int
) -> tuple[Array, Array | None, Array]:
    """Both within their bounds, and the position of each sequence's first query."""
    lengths = jnp.clip(clip_to_int32(lengths), 0, capacity)
    if query_lengths is None:
        return lengths, None, lengths - queries
    query_lengths = jnp.clip(clip_to_int32(query_lengths), 0, queries)
    rank = max(lengths.ndim, query_lengths.ndim)
    return lengths, query_lengths, with_rank(lengths, rank) - with_rank(query_lengths, rank)
