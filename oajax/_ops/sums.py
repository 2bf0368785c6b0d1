"""Sums whose order is fixed."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from oajax._ops.sizes import vector_width
from oajax._runtime import Buffer, LaunchPlan, ceil_div
from oajax._runtime.differentiable import with_forward_mode
from oajax._runtime.expression import product
from oajax.reference._arrays import accumulator


def sum_to(gradient: Array, operand: Array) -> Array:
    """The gradient of an operand that was shared along its axes of size 1."""
    shared = tuple(axis for axis, size in enumerate(operand.shape) if size != gradient.shape[axis])
    return (gradient.sum(shared, keepdims=True) if shared else gradient).astype(operand.dtype)


def gradients_like(operands: Any, gradients: Any) -> Any:
    """`sum_to` on each field of a group. A gradient of None is zero, and stays None."""
    return jax.tree.map(
        lambda x, like: x if x is None else sum_to(x, like), gradients, operands, is_leaf=lambda x: x is None
    )


@jax.custom_vjp
def _take(x: Array, places: Array) -> Array:
    return x.at[places].get(mode="promise_in_bounds")


def _sum_by_place(saved: tuple[Array, Array], terms: Array) -> tuple[Array, None]:
    x, places = saved
    places, terms = jax.lax.sort_key_val(places.ravel(), terms.ravel().astype(accumulator(x.dtype)))

    def add_within_a_run(earlier: tuple[Array, Array], later: tuple[Array, Array]) -> tuple[Array, Array]:
        return later[0], later[1] + jnp.where(earlier[0] == later[0], earlier[1], 0)

    _, sums = jax.lax.associative_scan(add_within_a_run, (places, terms))
    ends_run = jnp.diff(places, append=-1) != 0
    gradient = jnp.zeros_like(x, sums.dtype).at[jnp.where(ends_run, places, x.size)].add(sums, mode="drop")
    return gradient.astype(x.dtype), None


_take.defvjp(lambda x, places: (take_reproducibly(x, places), (x, places)), _sum_by_place)
take_reproducibly: Callable[[Array, Array], Array] = with_forward_mode(
    _take, lambda saved, tangent, _: take_reproducibly(tangent, saved[1])
)
"""`x[places]` for a vector. The gradient adds the terms of a repeated place in a fixed order."""


def add_tangents(*terms: Any) -> Any:
    """Of pytrees in which None is zero."""

    def add(*leaves: Array | None) -> Array | None:
        present = [x for x in leaves if x is not None]
        return functools.reduce(jnp.add, present) if present else None

    present = [term for term in terms if term is not None]
    return jax.tree.map(add, *present, is_leaf=lambda x: x is None) if present else None


def plan_sum(
    plan: LaunchPlan,
    parts: Buffer,
    out: Buffer,
    inner_axes: int,
    kernel: str = "common/sum.cu:SumParts",
    **members: Any,
) -> None:
    """Views `parts` as [outer, count, inner] and `out` as [outer, inner], and sums over the count.

    The inner part is the last `inner_axes` axes of both. A `kernel` that extends the plain one gets its own `members`.
    """
    size, inner = product(out.dims), product(out.dims[-inner_axes:])
    known = math.prod(extent for extent in out.dims[-inner_axes:] if isinstance(extent, int))
    vector = vector_width(known, parts.dtype.itemsize)
    plan.launch(
        kernel,
        {"Part": parts.dtype, "Out": out.dtype, "kVector": vector},
        {
            "parts": parts,
            "out": out,
            "outer": size // inner,
            "count": product(parts.dims) // size,
            "inner": inner,
            **members,
        },
        blocks=ceil_div(size // vector, 256),
    )
