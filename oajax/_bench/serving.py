"""Rows of few queries on a cache, beside cuDNN and jnp."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import oajax
from oajax._bench.case import Case, Function, beside_jnp, normals, with_implementations
from oajax._bench.peers import cudnn_paged_attention, has_private_cudnn, jax_nn_cudnn
from oajax._bench.row import row_named
from oajax._models.arrays import normal

_HEADS, _KEY_HEADS, _DIM = 32, 8, 128
_SMALL_MODEL_HEADS = 16
_PAGE, _LATENT_PAGE = 16, 64
_paged = functools.partial(oajax.paged_attention, implementation="cuda")


@dataclasses.dataclass(frozen=True)
class Decoding:
    batch: int
    capacity: int
    uneven: bool = False  # The cache is filled to lengths that are uniform in [256, 4096).
    queries: int = 1
    as_mask: bool = False  # We get the lengths as a mask, which is what Flax passes. cuDNN still gets lengths.
    page: int | None = None

    @property
    def name(self) -> str:
        words = {
            "uneven": self.uneven,
            "as a mask": self.as_mask,
            f"pages of {self.page}": self.page,
            f"{self.queries} queries": self.queries > 1,
        }
        sizes = f"attention {self.batch}x{self.capacity}x{_HEADS}/{_KEY_HEADS}x{_DIM} bfloat16 decoding"
        return " ".join([sizes, *(word for word, applies in words.items() if applies)])

    def build(self) -> Case:
        random = np.random.default_rng(0)
        lengths = random.integers(256, 4096, self.batch) if self.uneven else np.full(self.batch, self.capacity)
        page = self.page or self.capacity
        pages = self.batch * self.capacity // page
        shapes = [(self.batch, self.queries, _HEADS, _DIM), *[(pages, page, _KEY_HEADS, _DIM)] * 2]
        constants = {
            "lengths": lengths,
            "query_lengths": np.full(self.batch, self.queries),
            "mask": np.arange(self.capacity) < lengths[:, None, None, None],
            "table": random.permutation(pages).reshape(self.batch, -1),
        }
        ours, in_jnp = with_implementations(self._ours)
        peers: dict[str, Function] = {}
        if not self.page:
            peers["cuDNN"] = self._cudnn
        elif has_private_cudnn():
            peers["cuDNN paged"] = lambda q, k, v, x: cudnn_paged_attention(
                q, k, v, x["query_lengths"], x["lengths"], x["table"]
            )
        peers["xla"] = in_jnp
        case = Case(ours, peers, normals(shapes, "bfloat16"), (jax.device_put(constants),), backward=False)
        if self.queries > 1:
            keys = int(lengths.sum()) - bool(self.page) * self.batch * self.queries // 2  # On pages it is causal.
            return dataclasses.replace(case, flops=(4.0 * self.queries * _HEADS * _DIM * keys, 0))
        return dataclasses.replace(case, bytes=(4.0 * _KEY_HEADS * _DIM * int(lengths.sum()), 0))

    def _ours(self, q: Array, k: Array, v: Array, constants: dict[str, Array], implementation: Any) -> Array:
        if self.page:
            table, lengths = constants["table"], constants["lengths"]
            return oajax.paged_attention(q, k, v, table, lengths, implementation=implementation)
        attend = functools.partial(oajax.dot_product_attention, q, k, v, implementation=implementation)
        return attend(mask=constants["mask"]) if self.as_mask else attend(key_value_seq_lengths=constants["lengths"])

    def _cudnn(self, q: Array, k: Array, v: Array, constants: dict[str, Array]) -> Array:
        lengths = constants["lengths"] if self.uneven else None  # It is faster without them.
        return jax_nn_cudnn(q, k, v, key_value_seq_lengths=lengths)


@row_named("attention {batch}x{length}x{heads}/1x{dim}/{value_dim} bfloat16 decoding latent")
def latent(heads: int, batch: int = 128, length: int = 4096, dim: int = 576, value_dim: int = 512) -> Case:
    """DeepSeek's absorbed decoding. JAX has no other kernel for it."""
    pages = batch * length // _LATENT_PAGE
    query, pool = normals([(batch, 1, heads, dim), (pages, _LATENT_PAGE, 1, dim)], "bfloat16")
    table = jnp.asarray(np.random.default_rng(0).permutation(pages).reshape(batch, -1))

    def attend(query: Array, pool: Array, table: Array, lengths: Array, **options: Any) -> Array:
        return oajax.paged_attention(query, pool, None, table, lengths, value_dim=value_dim, **options)

    case = beside_jnp(attend, (query, pool), (table, jnp.full(batch, length)), backward=False)
    if heads <= 32:  # The loads then take longer than the products.
        return dataclasses.replace(case, bytes=(pool.nbytes, 0))
    return dataclasses.replace(case, flops=(2.0 * batch * heads * length * (dim + value_dim), 0))


def _pools_and_pages(pages: int) -> tuple[tuple[Array, ...], np.ndarray]:
    return normals([(pages, _PAGE, _KEY_HEADS, _DIM)] * 2, "bfloat16"), np.random.default_rng(0).permutation(pages)


@row_named("attention {decodes} decodes and a prefill of {prefill} on {keys} keys bfloat16 flat")
def mixed(decodes: int, prefill: int, keys: int) -> Case:
    """The peer knows at compile time where the prefill starts, which a server does not."""
    pools, pages = _pools_and_pages((decodes + 1) * keys // _PAGE)
    query = normal(2, (decodes + prefill, _SMALL_MODEL_HEADS, _DIM), "bfloat16")
    starts = np.append(np.arange(decodes + 1), decodes + prefill)

    def flat(query: Array, k: Array, v: Array, table: Array, lengths: Array, starts: Array) -> Array:
        return _paged(query, k, v, table, lengths, query_starts=starts)

    def two_calls(query: Array, k: Array, v: Array, table: Array, lengths: Array, _starts: Array) -> Array:
        decoded = _paged(query[:decodes, None], k, v, table[:-1], lengths[:-1])
        return jnp.concatenate([decoded[:, 0], _paged(query[decodes:], k, v, table[-1], lengths[-1])])

    constants = jax.device_put((pages.reshape(decodes + 1, -1), np.full(decodes + 1, keys), starts))
    return Case(flat, {"two calls": two_calls}, (query, *pools), constants, backward=False)


@row_named("attention {groups}x{members} decodes on {shared} shared and {own} own keys bfloat16")
def shared_prompt(groups: int, members: int, shared: int, own: int) -> Case:
    """The recipe of docs/serving.md."""
    batch, prompt_pages = groups * members, groups * shared // _PAGE
    pools, pages = _pools_and_pages(prompt_pages + batch * own // _PAGE)
    query = normal(2, (batch, 1, _SMALL_MODEL_HEADS, _DIM), "bfloat16")
    prompts, owns = pages[:prompt_pages].reshape(groups, -1), pages[prompt_pages:].reshape(batch, -1)
    caches = {
        "prompts": (prompts, np.full(groups, shared)),
        "own": (owns, np.full(batch, own)),
        "whole": (np.hstack([prompts.repeat(members, 0), owns]), np.full(batch, shared + own)),
    }

    def recipe(query: Array, k: Array, v: Array, caches: Any) -> Array:
        grouped = query.reshape(groups, members, *query.shape[2:])
        out, lse = _paged(grouped, k, v, *caches["prompts"], is_causal=False, return_lse=True)
        own_out, own_lse = _paged(query, k, v, *caches["own"], return_lse=True)
        return oajax.merge_attention([out.reshape(own_out.shape), own_out], [lse.reshape(own_lse.shape), own_lse])[0]

    def one_call(query: Array, k: Array, v: Array, caches: Any) -> Array:
        return _paged(query, k, v, *caches["whole"])

    return Case(recipe, {"one call": one_call}, (query, *pools), (jax.device_put(caches),), backward=False)


ROWS = [
    Decoding(32, 8192),
    Decoding(64, 8192),
    Decoding(1, 131072),
    Decoding(1, 2048),
    Decoding(8, 8192, uneven=True),
    Decoding(64, 8192, uneven=True),
    Decoding(64, 8192, uneven=True, as_mask=True),
    Decoding(64, 8192, uneven=True, page=16),
    Decoding(64, 8192, uneven=True, page=64),
    Decoding(1, 32768, queries=128),
    latent(16),
    latent(128),
    mixed(63, 1024, 4096),
    shared_prompt(4, 16, 4096, 256),
]
