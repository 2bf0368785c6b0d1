"""Which attention weights dropout keeps. kernels/attention/masking/dropout.cuh computes the same.

One 32-bit hash of a head's seed and two indices gives a byte to each of four weights: those of queries i and i + 8
with keys j and j + 8. A thread of a tensor-core product holds such a square whether its rows are queries or keys.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

LEVELS = 256
"""A weight is dropped if its byte is below the threshold."""
SQUARE = 16
_ROW_FACTORS = 0x9E3779B1, 0xC2B2AE3D  # for the two words of a seed


def threshold_of(rate: float) -> int:
    """Some weight must be kept, or no scale could restore the mean."""
    return min(round(rate * LEVELS), LEVELS - 1)


def scale_of(threshold: int) -> float:
    """Of the kept weights."""
    return LEVELS / (LEVELS - threshold)


@functools.partial(jax.jit, static_argnames=("batch", "heads", "broadcast"))
def head_seeds(rng: Array, batch: tuple[int, ...], heads: int, *, broadcast: bool) -> Array:
    """uint32 `[..., N, 2]`, with batch axes of size 1 if `broadcast`. They do not depend on the platform."""
    words = jax.random.key_data(rng) if jnp.issubdtype(rng.dtype, jax.dtypes.prng_key) else jnp.asarray(rng)
    key = jax.random.key(0, impl="threefry2x32")
    for word in words:
        key = jax.random.fold_in(key, word)

    def seed(b: Array, n: Array) -> Array:
        return jax.random.key_data(jax.random.fold_in(jax.random.fold_in(key, b), n))

    batch = (1,) * len(batch) if broadcast else batch
    of_heads = jnp.arange(heads, dtype=jnp.uint32) * np.uint32(not broadcast)
    seeds = jax.vmap(jax.vmap(seed, (None, 0)), (0, None))(jnp.arange(math.prod(batch), dtype=jnp.uint32), of_heads)
    return seeds.reshape(*batch, heads, 2)


def seeds_from(seeds: Array, first_query: Array) -> Array:
    """Those of a call whose queries start there, at a multiple of `SQUARE`."""
    steps = first_query.astype(np.uint32) * np.array(_ROW_FACTORS, np.uint32)
    return seeds + jax.lax.broadcast_to_rank(steps, seeds.ndim)


def kept_weights(seeds: Array, queries: int, keys: int, threshold: int, first_query: Any = 0) -> Array:
    """Bools `[..., N, T, S]`."""
    u = np.uint32
    first, second = seeds[..., 0, None, None], seeds[..., 1, None, None]
    i = jax.lax.broadcast_to_rank(jnp.arange(queries, dtype=u)[:, None] + jnp.asarray(first_query, u), first.ndim)
    j = jax.lax.broadcast_to_rank(jnp.arange(keys, dtype=u), first.ndim)
    row, column = i & ~u(8), j & ~u(8)
    x = first + row * u(_ROW_FACTORS[0]) + column * u(0x85EBCA77)
    x = (x ^ x >> 16) * u(0x7FEB352D)
    x = (x ^ x >> 15 ^ (second + row * u(_ROW_FACTORS[1]))) * u(0x846CA68B)
    x ^= x >> 16
    return (x >> (2 * (i & 8) + (j & 8))) & 255 >= threshold
