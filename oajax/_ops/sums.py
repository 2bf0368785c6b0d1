"""Sums whose order is fixed."""

import math

from jax import Array

from oajax._ops.sizes import vector_width
from oajax._runtime import Buffer, Plan, ceil_div


def sum_to(gradient: Array, operand: Array) -> Array:
    """The gradient of an operand that was shared along its axes of size 1."""
    shared = [axis for axis, size in enumerate(operand.shape) if size != gradient.shape[axis]]
    return (gradient.sum(shared, keepdims=True) if shared else gradient).astype(operand.dtype)


def plan_sum(plan: Plan, parts: Buffer, out: Buffer, inner: int) -> None:
    """Views `parts` as [outer, count, inner] and `out` as [outer, inner], and sums over the count."""
    size = math.prod(out.core)
    vector = vector_width(inner, parts.dtype.itemsize)
    plan.launch(
        "common/sum.cu:SumParts",
        {"Part": parts.dtype, "Out": out.dtype, "kVector": vector},
        {
            "parts": parts,
            "out": out,
            "outer": plan.batch * (size // inner),
            "count": math.prod(parts.core) // size,
            "inner": inner,
        },
        blocks=ceil_div(plan.batch * (size // vector), 256),
    )
