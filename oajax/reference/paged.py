"""Attention on a paged cache, by gathering each sequence's pages."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from oajax._values import as_number
from oajax.reference._arrays import clip_to_int32, with_rank
from oajax.reference._signatures import with_signature_of
from oajax.reference.attention import Window, attention_with_lse
from oajax.reference.pair_functions import MaskFn, ScoreFn
from oajax.reference.quantization import Quantized, as_array, dequantized, is_quantized, values_of
from oajax.reference.query_tiles import query_tiles, tile_size

_OF_POSITIONS = ("local_window_size", "mask_fn", "score_fn")
_AS_IN_ATTENTION = ("scale", "softcap", "sinks", "precision", *_OF_POSITIONS)


@dataclasses.dataclass(frozen=True, eq=False)
class PagedArguments:
    """The signature of `paged_attention`. `oajax.paged_attention` describes each argument."""

    query: ArrayLike
    key_pages: ArrayLike | Quantized
    value_pages: ArrayLike | Quantized | None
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
    query_starts: ArrayLike | None = None
    is_causal: bool = True
    return_lse: bool = False


_Given = TypeVar("_Given", bound=PagedArguments)


@with_signature_of(PagedArguments)
def paged_attention(given: PagedArguments) -> Any:
    """The definition of `oajax.paged_attention`."""
    out, lse = _padded(given) if given.query_starts is None else on_query_tiles(_padded, given)
    return (out, lse) if given.return_lse else out


def _padded(given: PagedArguments) -> tuple[Array, Array]:
    queries = jnp.shape(given.query)[-3]
    value_dim = as_number(given.value_dim)
    query = jnp.asarray(given.query)
    key_pages, value_pages = (x if x is None else as_array(x, query) for x in (given.key_pages, given.value_pages))
    key, value = gather_cache(key_pages, value_pages, given.page_table, value_dim, query)
    options = attention_options(given, given.lengths, given.query_lengths, queries, capacity=key.shape[-3])
    return attention_with_lse(given.query, key, value, **options)


def on_query_tiles(attend: Callable[[_Given], Any], given: Any) -> Any:
    """Runs a call on flat queries as a padded one, in which each tile of queries is a sequence of its own."""
    query, starts = jnp.asarray(given.query), jnp.asarray(given.query_starts)
    (rows, heads, _), (_, page_size, key_heads, _) = query.shape, jnp.shape(values_of(given.key_pages))
    sequences, entries = len(starts) - 1, jnp.shape(given.page_table)[-1]
    tiles = query_tiles(starts, rows, tile_size(rows, sequences, heads // max(key_heads, 1)))
    lengths = jnp.broadcast_to(jnp.clip(clip_to_int32(given.lengths), 0, entries * page_size), (sequences,))

    def for_tiles(function: Any) -> Any:
        @functools.wraps(function)
        def of_sequence(*arguments: Array) -> Any:
            *logit, tile, n, i, j = arguments
            return function(*logit, jnp.minimum(tiles.sequences[tile], max(sequences - 1, 0)), n, i, j)

        return of_sequence if callable(function) else function

    padded = dataclasses.replace(
        given,
        query=tiles.gather(query),
        page_table=tiles.of_sequences(jnp.broadcast_to(given.page_table, (sequences, entries))),
        lengths=tiles.of_sequences(lengths) - (tiles.rows_after if given.is_causal else 0),
        query_lengths=tiles.counts,
        query_starts=None,
        mask_fn=for_tiles(given.mask_fn),
        score_fn=for_tiles(given.score_fn),
    )
    return jax.tree.map(lambda x: tiles.flatten(x, jax.typeof(query).sharding.spec[0]), attend(padded))


def gather_cache(
    key_pages: Any, value_pages: Any, table: ArrayLike, value_dim: int | None, query: Array
) -> tuple[Array, Array]:
    """Each sequence's keys and values, `[..., M * page, K, H or Hv]`, with the query's batch axes and dtype."""
    batch = query.shape[:-3]
    entries = jnp.broadcast_to(clip_to_int32(table), (*batch, jnp.shape(table)[-1]))

    def gather(pages: Array) -> Array:
        count, page_size, *row = pages.shape
        shardings = [jax.typeof(x).sharding for x in (entries, pages)]
        mesh = next((sharding.mesh for sharding in shardings if sharding.mesh.explicit_axes), None)
        sharding = mesh and jax.NamedSharding(mesh, jax.P(*shardings[0].spec, *shardings[1].spec[1:]))
        gathered = pages.at[jnp.clip(entries, 0, count - 1)].get(out_sharding=sharding)
        return gathered.reshape(*batch, entries.shape[-1] * page_size, *row)

    def read(pages: Any) -> Array:
        if is_quantized(pages) and any(size != 1 for size in pages.block[:-1]):  # Such a block may span pages.
            pages = dequantized(pages, query.dtype)
        return dequantized(jax.tree.map(gather, pages), query.dtype)

    key = read(key_pages)
    return key, key[..., :value_dim] if value_pages is None else read(value_pages)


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
    keywords = {name: getattr(given, name) for name in _AS_IN_ATTENTION}
    keywords |= {"query_seq_lengths": query_lengths, "key_value_seq_lengths": lengths}
    if given.is_causal:
        return keywords | {"is_causal": True, "query_offset": first_position}
    if names := [name for name in _OF_POSITIONS if keywords[name] is not None]:
        raise ValueError(f"{names[0]} must be None with is_causal=False, because the queries then have no positions")
    return keywords
