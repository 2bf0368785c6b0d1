"""Draws tokens, with a sort for the filters. kernels/softmax/sample.cu explains the race that draws them."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from oajax._values import as_number
from oajax.reference._arrays import accumulator, clip_to_int32, with_rank
from oajax.reference.dropout import head_seeds
from oajax.reference.softmaxes import capped, softmax_cross_entropy


@functools.partial(jax.export.register_namedtuple_serialization, serialized_name="oajax.Sample")
class Sample(NamedTuple):
    """A drawn token for each row, and its log-probability.

    Attributes:
        token: int32 `[...]`.
        log_prob: float32 `[...]`, under the softmax with the cap and the temperature, and without the filters.
    """

    token: Array
    log_prob: Array


class RowOptions(NamedTuple):
    """Arrays that broadcast to the rows. None is off, and for the temperature it is 1."""

    temperature: Any
    top_k: Any
    top_p: Any
    min_p: Any


def sample(
    key: Array,
    logits: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    softcap: float | None = None,
) -> Sample:
    """The definition of `oajax.sample`."""
    logits, softcap = jax.lax.stop_gradient(jnp.asarray(logits)), as_number(softcap)
    temperature, top_p, min_p = jax.tree.map(
        lambda x: jax.lax.stop_gradient(jnp.asarray(x, accumulator(logits.dtype))), (temperature, top_p, min_p)
    )
    options = RowOptions(temperature, None if top_k is None else clip_to_int32(top_k), top_p, min_p)
    token = draw(logits, row_seeds(key, logits.shape[:-1]), options, softcap)
    return with_log_prob(softmax_cross_entropy, token, logits, temperature, softcap)


def row_seeds(key: Array, rows: tuple[int, ...]) -> Array:
    """uint32 `[..., 2]`, from one key or from one for each row."""
    own_axes = key.ndim - (not jnp.issubdtype(key.dtype, jax.dtypes.prng_key))
    seeds_of: Any = functools.partial(head_seeds, batch=() if own_axes else rows, heads=1, broadcast=False)
    for _ in range(own_axes):
        seeds_of = jax.vmap(seeds_of)
    return seeds_of(key)[..., 0, :]


def with_log_prob(cross_entropy: Any, token: Array, logits: Array, temperature: Any, softcap: float | None) -> Sample:
    temperature = 1 if temperature is None else jnp.where(temperature == 0, 1, temperature)
    log_prob = -cross_entropy(logits, token, temperature=temperature, softcap=softcap)
    if softcap is not None:  # The cap makes an infinite logit finite.
        log_prob = jnp.where(jnp.isfinite(logits).any(-1), log_prob, jnp.nan)
    return Sample(token, log_prob)


@functools.partial(jax.jit, static_argnums=3)
def draw(logits: Array, seeds: Array, options: RowOptions, softcap: float | None) -> Array:
    """The filters compare the logits as they come, since neither the cap nor the temperature changes their order."""
    logits = jnp.where(jnp.isnan(logits), -jnp.inf, logits)
    peak = logits.max(-1, keepdims=True)
    # The zeros shard an option like the rows.
    temperature, top_k, top_p, min_p = jax.tree.map(
        lambda x: with_rank(x[..., None], peak.ndim) + jnp.zeros_like(peak, x.dtype), options
    )
    temperature = 1.0 if temperature is None else temperature

    def weights_of(values: Array) -> Array:
        weights = jnp.exp((capped(values, softcap) - capped(peak, softcap)) / temperature)
        weights = jnp.where(values == peak, 1, jnp.where((weights > 0) & (temperature > 0), weights, 0))
        return jnp.where(values > -jnp.inf, weights, 0)

    lowest = jnp.full_like(peak, -jnp.inf)
    if top_k is not None or top_p is not None:
        rising = jnp.sort(logits, stable=False)
    if top_k is not None:
        rank = with_rank(jnp.arange(logits.shape[-1], dtype=jnp.int32)[::-1], logits.ndim)
        lowest = jnp.where((rank < top_k) | (top_k <= 0), rising, jnp.inf).min(-1, keepdims=True)
    if top_p is not None:
        # A token is needed if the mass from it downwards is more than may be left out. Small terms come first.
        tail = jnp.where(rising >= lowest, weights_of(rising), 0).cumsum(-1)
        least_needed = jnp.where(tail > (1 - top_p) * tail[..., -1:], rising, peak).min(-1, keepdims=True)
        lowest = jnp.where(top_p < 1, least_needed, lowest)

    weights = weights_of(logits)
    is_dropped = logits < lowest if min_p is None else (logits < lowest) | (weights < min_p) & (logits != peak)
    times = jnp.where(temperature > 0, exponentials(seeds, logits.shape[-1]).astype(weights.dtype), 1)
    return jnp.where(is_dropped, 0, weights / times).argmax(-1).astype(jnp.int32)


def exponentials(seeds: Array, count: int) -> Array:
    """`[..., count]` draws with mean 1. They are finest near 0, where a token wins among very many."""
    u = np.uint32
    x = seeds[..., :1] + with_rank(jnp.arange(count, dtype=u), seeds.ndim) * u(0x9E3779B1)
    x = (x ^ x >> 16) * u(0x7FEB352D)
    x = (x ^ x >> 15 ^ seeds[..., 1:]) * u(0x846CA68B)
    x = (x ^ x >> 16) * u(0x85EBCA77)
    return -jnp.log1p(-jnp.minimum((x.astype(jnp.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24))
