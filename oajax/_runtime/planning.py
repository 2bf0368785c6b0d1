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

Cuts = Sequence[tuple[SplitAxis, int]]
"""The axes that XLA may cut, each with its number of pieces."""


def obstacle(call: Call, operands: Sequence[Any]) -> str | None:
    for x in operands:
        if x.dtype.name not in C_TYPES:
            return f"the kernels take float32, bfloat16 and float16, not {x.dtype.name}"
        if not all(isinstance(size, int) for size in x.shape):
            return f"the kernels need concrete shapes, not {x.shape}"
    return call.pass_.obstacle(*call.operands.unflatten(_buffers(call, operands))) or call.target.obstacle()


def plan_call(call: Call, operands: Sequence[Any], results: Sequence[Any], devices: int = 1) -> LaunchPlan:
    """For a call that XLA may still split over `devices`."""
    axes = call.split_axes(operands)
    pieces = partitioning.choose_pieces(axes, (*operands, *results), len(operands), devices)
    cuts = [(axis, count) for axis, count in zip(axes, pieces, strict=True) if count > 1]
    buffers = _buffers(call, operands, results, cuts)
    read, written = buffers[: len(operands)], buffers[len(operands) :]

    plan = LaunchPlan(call.target, list(filter(None, buffers)), tuple(count for _, count in cuts))
    for result in filter(None, written):
        if partitioning.View.of(result, plan.pieces).copies:  # Kernels write only the first, and all are summed.
            plan.zero(result)
    structure = jax.tree.structure(call.results(operands))
    call.pass_.plan(plan, jax.tree.unflatten(structure, written), *call.operands.unflatten(read))
    return plan


def _buffers(call: Call, operands: Sequence[Any], results: Sequence[Any] = (), cuts: Cuts = ()) -> list[Buffer | None]:
    """An empty array gets no buffer."""
    indices = itertools.count()

    def buffer(position: int, x: Any) -> Buffer:
        dims = list(x.shape)
        for cut, (axis, pieces) in enumerate(cuts):
            if (place := axis.places[position]) is not None:
                dims[place] = Extent.of(dims[place], cut, pieces)
        return Buffer(next(indices), tuple(dims), np.dtype(x.dtype), call.nbatch, writable=position >= len(operands))

    return [buffer(position, x) if x.size else None for position, x in enumerate((*operands, *results))]
