"""From a call to its launch plan, or to the reason why no kernel can serve it. Nothing here compiles."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from oajax._runtime import partitioning
from oajax._runtime.axes import SplitAxis
from oajax._runtime.expression import Extent
from oajax._runtime.plan import Buffer, LaunchPlan
from oajax._runtime.primitive import Call
from oajax._runtime.source import C_TYPES
from oajax.reference.quantization import FLOAT8, is_quantized

Sharded = Sequence[tuple[SplitAxis, int]]
"""The axes that XLA may shard, each with its number of shards."""


def obstacle(call: Call, operands: Sequence[Any]) -> str | None:
    for x in jax.tree.leaves(call.operands.unflatten(operands), is_quantized):
        if not is_quantized(x) and (x.dtype.name not in C_TYPES or x.dtype == FLOAT8):
            return f"the kernels take float32, bfloat16 and float16, not {x.dtype.name}"
        if not all(isinstance(size, int) for size in x.shape):
            return f"the kernels need concrete shapes, not {x.shape}"
    buffers = _buffers(call, operands, results=(), sharded=())
    return call.op_pass.obstacle(*call.operands.unflatten(buffers)) or call.target.obstacle()


def plan_call(call: Call, operands: Sequence[Any], results: Sequence[Any], devices: int = 1) -> LaunchPlan:
    """For a call that XLA may still split over `devices`."""
    axes = call.split_axes(operands)
    shards = partitioning.choose_shards(axes, (*operands, *results), len(operands), devices)
    sharded = [(axis, count) for axis, count in zip(axes, shards, strict=True) if count > 1]
    buffers = _buffers(call, operands, results, sharded)
    read, written = buffers[: len(operands)], buffers[len(operands) :]

    plan = LaunchPlan(call.target, list(filter(None, buffers)), tuple(count for _, count in sharded))
    for result in filter(None, written):
        if partitioning.View.of(result, plan.shards).copies:  # Kernels write only the first, and all are summed.
            plan.zero(result)
    structure = jax.tree.structure(call.results(operands))
    call.op_pass.plan(plan, jax.tree.unflatten(structure, written), *call.operands.unflatten(read))
    return plan


def _buffers(call: Call, operands: Sequence[Any], results: Sequence[Any], sharded: Sharded) -> list[Buffer | None]:
    """An empty array gets no buffer."""
    indices = itertools.count()

    def buffer(position: int, x: Any) -> Buffer:
        dims = list(x.shape)
        for index, (axis, shards) in enumerate(sharded):
            if (place := axis.places[position]) is not None:
                dims[place] = Extent.of(dims[place], index, shards)
        return Buffer(next(indices), tuple(dims), np.dtype(x.dtype), call.nbatch, writable=position >= len(operands))

    return [buffer(position, x) if x.size else None for position, x in enumerate((*operands, *results))]
