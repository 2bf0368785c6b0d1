"""Rows that draw a token and its log-probability, beside what a user would write in jnp."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import oajax
from oajax._bench.case import Case, Function
from oajax._bench.row import row_named
from oajax._models.arrays import normal

TEMPERATURE, TOP_P, TOP_K = 0.7, 0.9, 50


def ours(logits: Array, key: Array, implementation: Any = "cuda", **filters: Any) -> tuple[Array, Array]:
    return oajax.sample(key, logits, temperature=TEMPERATURE, **filters, implementation=implementation)


def stock_top_p(logits: Array, key: Array) -> tuple[Array, Array]:
    """It sorts the values alone and in their own dtype, which is the least that a sort can do."""
    rising = jnp.sort(logits, stable=False)
    is_needed = jax.nn.softmax(_tempered(rising)).cumsum(-1) > 1 - TOP_P
    lowest = jnp.where(is_needed, rising, jnp.inf).min(-1, keepdims=True)
    return _with_log_prob(logits, jax.random.categorical(key, jnp.where(logits < lowest, -jnp.inf, _tempered(logits))))


def stock_top_k(logits: Array, key: Array) -> tuple[Array, Array]:
    largest, tokens = jax.lax.top_k(logits, TOP_K)
    return _with_log_prob(logits, _at(tokens, jax.random.categorical(key, _tempered(largest))))


def _tempered(logits: Array) -> Array:
    return logits.astype(jnp.float32) / TEMPERATURE


def _at(rows: Array, columns: Array) -> Array:
    return jnp.take_along_axis(rows, columns[:, None], 1)[:, 0]


def _with_log_prob(logits: Array, tokens: Array) -> tuple[Array, Array]:
    return tokens, _tempered(_at(logits, tokens)) - jax.nn.logsumexp(_tempered(logits), -1)


@row_named("sample {rows}x{vocabulary} bfloat16 {kind}")
def sample(rows: int, vocabulary: int, kind: str) -> Case:
    """Our own jnp comes first among the peers, since only it draws the same tokens."""
    filters, stock = ({"top_p": TOP_P}, stock_top_p) if kind == "top-p" else ({"top_k": TOP_K}, stock_top_k)
    peers: dict[str, Function] = {"xla": functools.partial(ours, implementation="xla", **filters), "stock": stock}
    logits = normal(0, (rows, vocabulary), "bfloat16")
    return Case(functools.partial(ours, **filters), peers, (logits,), (jax.random.key(0),), backward=False)


ROWS = [sample(rows, 151936, kind) for kind in ("top-p", "top-k") for rows in (32, 256)]
