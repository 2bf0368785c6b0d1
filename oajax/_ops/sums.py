"""Sums whose order is fixed."""

import math
from typing import Any

import jax
from jax import Array

from oajax._ops.sizes import vector_width
from oajax._runtime import Buffer, LaunchPlan, ceil_div
from oajax._runtime.expression import product


def sum_to(gradient: Array, operand: Array) -> Array:
    """The gradient of an operand that was shared along its axes of size 1."""
    shared = [axis for axis, size in enumerate(operand.shape) if size != gradient.shape[axis]]
    return (gradient.sum(shared, keepdims=True) if shared else gradient).astype(operand.dtype)


def gradients_like(operands: Any, gradients: Any) -> Any:
    """`sum_to` on each field of a group. A gradient of None is zero, and stays None."""
    return jax.tree.map(
        lambda x, like: x if x is None else sum_to(x, like), gradients, operands, is_leaf=lambda x: x is None
    )


def plan_sum(plan: LaunchPlan, parts: Buffer, out: Buffer, inner_axes: int) -> None:
    """Views `parts` as [outer, count, inner] and `out` as [outer, inner], and sums over the count.

    The inner part is the last `inner_axes` axes of both.
    """
    size, inner = product(out.dims), product(out.dims[-inner_axes:])
    known = math.prod(extent for extent in out.dims[-inner_axes:] if isinstance(extent, int))
    vector = vector_width(known, parts.dtype.itemsize)
    plan.launch(
        "common/sum.cu:SumParts",
        {"Part": parts.dtype, "Out": out.dtype, "kVector": vector},
        {"parts": parts, "out": out, "outer": size // inner, "count": product(parts.dims) // size, "inner": inner},
        blocks=ceil_div(size // vector, 256),
    )
