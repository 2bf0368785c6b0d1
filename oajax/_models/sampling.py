"""Samples from the model of llama.py with a paged cache, and compares the log-probabilities with its training pass."""

import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import oajax
from oajax._models import llama
from oajax._runtime import ceil_div

PAGE = 16
COMPILER_OPTIONS: dict[str, Any] = {"xla_allow_excess_precision": False}
"""XLA otherwise skips a rounding wherever it fuses two operations, and it fuses differently for each shape."""


class Request(NamedTuple):
    """New tokens for some sequences."""

    tokens: Any  # [B, T], of which the first `counts` are real
    counts: Any
    lengths: Any  # with the new tokens
    table: Any


def empty_pools(sizes: llama.Sizes, pages: int, dtype: Any) -> list[list[Array]]:
    shape = (pages, PAGE, sizes.key_heads, sizes.dim)
    return [[jnp.zeros(shape, dtype) for _ in "kv"] for _ in range(sizes.layers)]


def extend(
    parameters: Any, pools: Any, request: Request, sizes: llama.Sizes, operations: llama.Operations
) -> tuple[Array, Any]:
    """The logits after each sequence's last token, and the pools with the new keys and values."""
    tokens, counts, lengths, table = request
    pools, steps = list(pools), jnp.arange(tokens.shape[1], dtype=jnp.int32)[None]
    positions = (lengths - counts)[:, None] + steps
    pages = jnp.take_along_axis(table, positions // PAGE, 1, mode="clip")
    pages = jnp.where(steps < counts[:, None], pages, pools[0][0].shape[0])  # Padding goes nowhere.

    def write(pool: Any, rows: Any) -> Any:
        rows = oajax.quantize(rows, pool.block) if isinstance(pool, oajax.Quantized) else rows
        return jax.tree.map(lambda old, new: old.at[pages, positions % PAGE].set(new, mode="drop"), pool, rows)

    def attend(layer: int, query: Array, *new: Array) -> Array:
        pools[layer] = [write(pool, x) for pool, x in zip(pools[layer], new, strict=True)]
        return operations.attend_to_pages(query, *pools[layer], table, lengths, query_lengths=counts)

    block = llama.attention_block(attend, positions, sizes, operations)
    features = llama.features_of(parameters, tokens, block, sizes, operations)
    last = jnp.take_along_axis(features, counts[:, None, None] - 1, 1)[:, 0]
    return operations.dot(last, parameters["embedding"].T if sizes.like_qwen3 else parameters["readout"]), pools


def sample_and_train(
    parameters: Any, sizes: llama.Sizes, operations: llama.Operations, new_tokens: int, batches: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """Each sampled token's log-probability `[B, new_tokens]`, from the sampler and from the training pass.

    The steps take `batches` sequences in turn, of those that are not finished.
    """
    random, count = np.random.default_rng(0), max(batches)
    prompts = random.integers(1, sizes.length - new_tokens, count, np.int32)
    windows = random.integers(0, sizes.vocabulary, (count, sizes.length + 1), np.int32)
    table = random.permutation(count * ceil_div(sizes.length, PAGE)).reshape(count, -1).astype(np.int32)
    pools = empty_pools(sizes, table.size, parameters["embedding"].dtype)
    lengths, sampled = prompts.copy(), np.zeros((count, new_tokens), np.float32)

    @functools.partial(jax.jit, donate_argnums=1, compiler_options=COMPILER_OPTIONS)
    def step(parameters: Any, pools: Any, request: Request, seed: int) -> Any:
        logits, pools = extend(parameters, pools, request, sizes, operations)
        chosen = jax.random.categorical(jax.random.key(seed), logits.astype(jnp.float32))
        return chosen, -oajax.softmax_cross_entropy(logits, chosen), pools

    rows, tokens, counts = np.arange(count), windows[:, : prompts.max()], prompts
    for seed, batch in enumerate(itertools.cycle(batches)):
        chosen, log_probabilities, pools = step(
            parameters, pools, Request(tokens, counts, lengths[rows], table[rows]), seed
        )
        windows[rows, lengths[rows]] = chosen
        sampled[rows, lengths[rows] - prompts[rows]] = log_probabilities
        lengths[rows] += 1
        unfinished = np.flatnonzero(lengths < prompts + new_tokens)
        if not len(unfinished):
            break
        rows = random.permutation(unfinished)[: batch if batch <= len(unfinished) else 1]
        tokens, counts = windows[rows, lengths[rows] - 1][:, None], np.ones(len(rows), np.int32)

    def objective(parameters: Any, windows: Array) -> tuple[Array, Array]:
        block = llama.causal_block(sizes, operations)
        features = llama.features_of(parameters, windows[:, :-1], block, sizes, operations)
        losses = oajax.linear_cross_entropy(features, parameters["readout"], windows[:, 1:])
        return losses.mean(), -losses

    _, trained = jax.jit(jax.grad(objective, has_aux=True), compiler_options=COMPILER_OPTIONS)(parameters, windows)
    return sampled, np.take_along_axis(np.asarray(trained), prompts[:, None] - 1 + np.arange(new_tokens), 1)
