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

_HEADS, _KEY_HEADS, _DIM = 32, 8, 128
_LATENT_PAGE = 64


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
            return dataclasses.replace(case, flops=(4.0 * self.queries * _HEADS * _DIM * int(lengths.sum()), 0))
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
]
