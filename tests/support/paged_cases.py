"""Paged caches for tests."""

import functools
from typing import NamedTuple

import numpy as np
from accuracy import assert_output_accurate, normal

import oajax
from oajax import reference

paged_attention = functools.partial(oajax.paged_attention, implementation="cuda")


class PagedCall(NamedTuple):
    query: np.ndarray
    key_pages: np.ndarray
    value_pages: np.ndarray | None
    page_table: np.ndarray
    lengths: np.ndarray


def random_call(lengths, queries=1, page=16, heads=4, key_heads=2, dim=64, value_dim=None, dtype="bfloat16", spare=1):
    """Shuffled pages, where `value_dim=0` is a latent cache. Unused slots hold NaN, and unused entries nonsense."""
    lengths = np.asarray(lengths, "i4")
    entries = -(-int(lengths.max()) // page) + spare
    table = np.random.default_rng(0).permutation(lengths.size * entries).reshape(*lengths.shape, entries).astype("i4")
    is_unused = np.arange(entries * page).reshape(entries, page) >= lengths[..., None, None]

    def pool(seed, width):
        pages = normal(seed, (table.size, page, key_heads, width), dtype)
        pages[table] = np.where(is_unused[..., None, None], np.full((), np.nan, pages.dtype), pages[table])
        return pages

    key_pages, value_pages = pool(1, dim), None if value_dim == 0 else pool(2, value_dim or dim)
    table = np.where(is_unused[..., 0], np.resize(np.int32([-(2**31), 2**31 - 1, -1]), table.shape), table)
    return PagedCall(normal(0, (*lengths.shape, queries, heads, dim), dtype), key_pages, value_pages, table, lengths)


def check_paged(call, **options):
    tf32 = call.query.dtype == np.float32 and options.get("precision") != "highest"
    ours, theirs = (functools.partial(function, **options) for function in (paged_attention, reference.paged_attention))
    out = assert_output_accurate(ours, theirs, call, tf32=tf32)
    assert np.isfinite(out.astype("f4")).all()
    return out
