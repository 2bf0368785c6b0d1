"""Tells XLA's partitioner that a call splits along its batch axes."""

import math
from collections.abc import Sequence
from typing import Any

from jax.extend.mlir import ir
from jax.interpreters import mlir


def is_partitioned(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether XLA may still split this call over devices."""
    context: Any = ctx.module_context.axis_context
    if hasattr(context, "manual_axes"):
        return any(size > 1 for axis, size in context.mesh.shape.items() if axis not in context.manual_axes)
    return context.num_devices > 1


def splittable_shapes(shapes: Sequence[tuple[int, ...]], nbatch: int) -> tuple[int, list[tuple[int, ...]]]:
    """How many leading axes may be split, and the shapes that the operands need for that.

    XLA splits those axes of every operand, and on one of size 1 all devices but the first would get
    padding. So a shared operand is broadcast while that leaves it no larger than the largest operand.
    From the first axis where it would, the call stays whole.
    """
    batch = tuple(max(sizes) for sizes in zip(*(shape[:nbatch] for shape in shapes), strict=True))
    largest = max(map(math.prod, shapes))

    def broadcast(count: int) -> list[tuple[int, ...]]:
        return [batch[:count] + shape[count:] for shape in shapes]

    count = max(count for count in range(nbatch + 1) if max(map(math.prod, broadcast(count))) <= largest)
    return count, broadcast(count)


def attributes(operands: Sequence[Any], results: Sequence[Any], count: int) -> dict[str, Any]:
    """The first `count` axes are common to all buffers, and every other axis stays whole."""
    sizes = list(results[0].shape[:count])
    whole: list[int] = []

    def factors(shape: tuple[int, ...]) -> str:
        own = range(len(sizes), len(sizes) + len(shape) - count)
        sizes.extend(shape[count:])
        whole.extend(own)
        return f"[{', '.join(map(_factor, [*range(count), *own]))}]"

    inputs, outputs = (", ".join(factors(x.shape) for x in side) for side in (operands, results))
    table = ", ".join(f"{_factor(index)}={size}" for index, size in enumerate(sizes))
    replicated = f" need_replication={{{', '.join(map(_factor, whole))}}}" if whole else ""
    rule = f"#sdy.op_sharding_rule<({inputs})->({outputs}) {{{table}}}{replicated}, custom>"
    return {
        "mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": str(count)}),
        "sdy.sharding_rule": ir.Attribute.parse(rule),
    }


def _factor(index: int) -> str:
    """Shardy names factors i to z, then z_1, z_2 and so on."""
    return chr(ord("i") + index) if index < 18 else f"z_{index - 17}"
