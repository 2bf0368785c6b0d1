"""Attention on a paged cache, by gathering each sequence's pages."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from oajax._values import as_number
from oajax.reference._arrays import clip_to_int32, with_rank
from oajax.reference._signatures import with_signature_of
from oajax.reference.attention import Window, dot_product_attention
from oajax.reference.pair_functions import MaskFn, ScoreFn

_AS_IN_ATTENTION = ("scale", "local_window_size", "softcap", "sinks", "mask_fn", "score_fn", "precision")


@dataclasses.dataclass(frozen=True, eq=False)
class PagedArguments:
    """The signature of `paged_attention`. `oajax.paged_attention` describes each argument."""

    query: ArrayLike
    key_pages: ArrayLike
    value_pages: ArrayLike | None
    page_table: ArrayLike
    lengths: ArrayLike
    _: dataclasses.KW_ONLY
    query_lengths: ArrayLike | None = None
    value_dim: int | None = None
    scale: ArrayLike | None = None
    local_window_size: Window = None
    softcap: float | None = None
    sinks: ArrayLike | None = None
    mask_fn: MaskFn | None = None
    score_fn: ScoreFn | None = None
    precision: PrecisionLike = None


@with_signature_of(PagedArguments)
def paged_attention(given: PagedArguments) -> Array:
    """The definition of `oajax.paged_attention`."""
    *batch, queries, _, _ = jnp.shape(given.query)
    value_dim = as_number(given.value_dim)
    key, value = gather_cache(given.key_pages, given.value_pages, given.page_table, value_dim, tuple(batch))
    options = attention_options(given, given.lengths, given.query_lengths, queries, capacity=key.shape[-3])
    return dot_product_attention(given.query, key, value, **options)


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


def attention_options(
    given: PagedArguments, lengths: ArrayLike, query_lengths: ArrayLike | None, queries: int, capacity: int
) -> dict[str, Any]:
    """The keywords with which `dot_product_attention` gives the result on the gathered cache."""
    lengths = jnp.clip(clip_to_int32(lengths), 0, capacity)
    if query_lengths is None:
        first_position = lengths - queries
    else:
        query_lengths = jnp.clip(clip_to_int32(query_lengths), 0, queries)
        rank = max(lengths.ndim, query_lengths.ndim)
        first_position = with_rank(lengths, rank) - with_rank(query_lengths, rank)
    positions = {"query_seq_lengths": query_lengths, "key_value_seq_lengths": lengths, "query_offset": first_position}
    return {"is_causal": True, **positions, **{name: getattr(given, name) for name in _AS_IN_ATTENTION}}
