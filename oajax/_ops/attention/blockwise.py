"""Runs attention's jnp form on a block of queries at a time, so that no derivative holds all the logits."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from oajax._ops.attention.operands import Inputs, Options
from oajax._ops.sizes import round_up
from oajax._runtime import ceil_div
from oajax._runtime.declarations import find_axis
from oajax._runtime.recomputed import recomputed
from oajax.reference.attention import add_within

BLOCK_QUERIES = 128

OnBlock = Callable[[Options, Inputs, Any], Any]
"""Takes a call whose queries start at the given index, and gives arrays that have the queries after the batch axes."""


def by_blocks(function: OnBlock, options: Options, inputs: Inputs) -> Any:
    queries, keys, nbatch = inputs.query.shape[-3], inputs.key.shape[-3], inputs.nbatch
    if not (isinstance(queries, int) and isinstance(keys, int)) or queries <= BLOCK_QUERIES:
        return function(options, inputs, 0)
    count = ceil_div(queries, BLOCK_QUERIES)
    size = round_up(ceil_div(queries, count), 8)
    length = queries if inputs.query_length is None else jnp.clip(inputs.query_length, 0, queries)
    lowest, highest = (
        None if x is None else add_within(offset, x, queries + keys) for x, offset in options.band(inputs)
    )
    options = dataclasses.replace(options, diagonals=(None if lowest is None else 0, None if highest is None else 0))

    leaves, structure = jax.tree.flatten(inputs)
    blocks = {i: _divide(leaves[i], axis, count, size) for i, axis in query_axes(inputs).items()}

    def on_block(step: tuple[Array, dict[int, Array]]) -> Any:
        first, own = step
        block = jax.tree.unflatten(structure, [own.get(index, x) for index, x in enumerate(leaves)])._replace(
            query_length=length - first,
            lowest_offset=None if lowest is None else lowest + first,
            highest_offset=None if highest is None else highest + first,
        )
        return function(options, block, first)

    def join(x: Array) -> Array:
        whole = jax.lax.collapse(jnp.moveaxis(x, 0, nbatch), nbatch, nbatch + 2)
        return jax.lax.slice_in_dim(whole, 0, queries, axis=nbatch)

    firsts = size * jnp.arange(count, dtype=jnp.int32)
    step = jax.checkpoint(on_block, prevent_cse=False)
    return jax.tree.map(join, recomputed(lambda: jax.lax.map(step, (firsts, blocks))))


def query_axes(inputs: Inputs) -> dict[int, int]:
    """For the index of each leaf that varies with the query, that axis."""
    pairs = enumerate(zip(jax.tree.leaves(inputs), find_axis(("T",), (inputs,)), strict=True))
    return {index: axis for index, (x, axis) in pairs if axis is not None and x.shape[axis] > 1}


def _divide(x: Array, axis: int, count: int, size: int) -> Array:
    x = jnp.pad(x, [(0, (count * size - x.shape[axis]) * (each == axis)) for each in range(x.ndim)])
    return jnp.moveaxis(x.reshape(*x.shape[:axis], count, size, *x.shape[axis + 1 :]), axis, 0)
