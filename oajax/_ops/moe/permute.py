"""Moves tokens to the rows of their routes, and back."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from oajax import reference
from oajax._ops import checks
from oajax._ops.residuals import Residual
from oajax._ops.sizes import next_power_of_two, vector_width
from oajax._runtime import Buffer, Implementation, LaunchPlan, Pass, Target, align, call, ceil_div, differentiable
from oajax.reference._arrays import accumulator, clip_to_int32
from oajax.reference.experts import to_routes, to_rows

_THREADS, _FEW_TOKENS = 128, 1024


def moe_dispatch(x: ArrayLike, plan: reference.Plan, *, implementation: Implementation = None) -> Array:
    """Copies each token to the rows of its routes, which are sorted by expert. Rows in no group are 0.

    Args:
        x: `[T, D]`.
        plan: From `moe_plan`.
        implementation: As for `softmax`.

    Returns:
        `[T * K, D]`.
    """
    target = checks.target("moe_dispatch", implementation)
    routes = _check_plan(plan)
    x = _check_rows("x", x, "T, D", len(routes.rows))
    return reference.moe_dispatch(x, routes) if implementation == "xla" else _dispatch(target, *align(0, (x, routes)))


def moe_combine(
    y: ArrayLike, weights: ArrayLike, plan: reference.Plan, *, implementation: Implementation = None
) -> Array:
    """Sums each token's weighted rows, in float32 and in the order of its slots. Rows in no group never matter.

    Args:
        y: `[T * K, D]`.
        weights: `[T, K]`, of any float dtype.
        plan: From `moe_plan`.
        implementation: As for `softmax`.

    Returns:
        `[T, D]`, in the dtype of `y`.
    """
    target = checks.target("moe_combine", implementation)
    routes = _check_plan(plan)
    y, weights = _check_rows("y", y, "T * K, D", routes.rows.size), checks.array("weights", weights, "float")
    checks.shape("weights", weights, "T, K", routes.rows.shape)
    if implementation == "xla":
        return reference.moe_combine(y, weights, routes)
    return _combine(target, *align(0, (y, weights.astype(accumulator(y.dtype)), routes)))


def _check_plan(plan: Any) -> Any:
    """The plan without its group sizes, which these operations do not read."""
    if not isinstance(plan, reference.Plan):
        raise TypeError(f"plan must be an oajax.Plan, got {type(plan).__name__}")
    rows = checks.array("plan.rows", plan.rows, "integer")
    is_valid = checks.array("plan.is_valid", plan.is_valid, "bool")
    checks.exact_rank("plan.rows", rows, "T, K")
    checks.shape("plan.is_valid", is_valid, "T, K", rows.shape)
    nothing: Any = None
    return reference.Plan(nothing, clip_to_int32(rows), is_valid)


def _check_rows(name: str, value: ArrayLike, axes: str, rows: int) -> Array:
    x = checks.array(name, value, "float")
    checks.exact_rank(name, x, axes)
    checks.shape(name, x, axes, (rows, x.shape[1]))
    return x


@dataclasses.dataclass(frozen=True)
class Dispatch(Pass):
    """With weights and `y`, this is the gradient of `Combine`, and also gives that of its weights."""

    name = "moe_dispatch"

    def fallback(self, x: Array, routes: Any, weights: Array | None, y: Array | None) -> tuple[Array, Array | None]:
        if weights is None or y is None:
            return reference.moe_dispatch(x, routes), None
        wide = x.astype(weights.dtype)[:, None]
        dots = jnp.where(routes.is_valid, (wide * to_routes(y, routes).astype(wide.dtype)).sum(-1), 0)
        return to_rows(wide * weights[..., None], routes).astype(x.dtype), dots

    def extents(self, x: Any, routes: Any, *_: Any) -> tuple[int, ...]:
        return *x.shape, *routes.rows.shape

    def plan(self, plan: LaunchPlan, results: tuple[Buffer, Any], x: Buffer, routes: Any, weights: Any, y: Any) -> None:
        _launch(plan, "Dispatch", routes, x=x, y=y, weights=weights, out=results[0], dots=results[1])


@dataclasses.dataclass(frozen=True)
class Combine(Pass):
    """Without weights, this is the gradient of `Dispatch`."""

    name = "moe_combine"

    def fallback(self, y: Array, routes: Any, weights: Array | None) -> Array:
        return reference.moe_combine(y, jnp.ones(routes.rows.shape) if weights is None else weights, routes)

    def plan(self, plan: LaunchPlan, out: Buffer, y: Buffer, routes: Any, weights: Buffer | None) -> None:
        _launch(plan, "Combine", routes, y=y, weights=weights, out=out)


def _launch(plan: LaunchPlan, struct: str, routes: Any, out: Buffer, **buffers: Buffer | None) -> None:
    (tokens, slots), width = routes.rows.core, out.core[1]
    vector = vector_width(width, out.dtype.itemsize)
    # A warp takes a token's columns one after another, which is too slow if few are at work. Only `dots` needs a warp.
    most_lanes = _THREADS if plan.global_batch * tokens <= _FEW_TOKENS and buffers.get("dots") is None else 32
    lanes = min(next_power_of_two(width // vector), most_lanes)
    plan.launch(
        f"moe/permute.cu:{struct}",
        {"T": out.dtype, "kThreads": _THREADS, "kLanes": lanes, "kVector": vector, "kSlots": slots},
        plan.each_batched(out=out, rows=routes.rows, is_valid=routes.is_valid, **buffers)
        | {"batches": plan.batch, "tokens": tokens, "width": width},
        blocks=ceil_div(plan.batch * tokens, _THREADS // lanes),
    )


def _dispatch_forward(target: Target, x: Array, routes: Any) -> tuple[Array, Any]:
    return Residual.MOE.tag(call(Dispatch(), target, 0, x, routes, None, None)[0]), routes


def _dispatch_backward(target: Target, routes: Any, drows: Array) -> tuple[Array, None]:
    return call(Combine(), target, 0, drows, routes, None), None


def _combine_forward(target: Target, y: Array, weights: Array, routes: Any) -> tuple[Array, Any]:
    return Residual.MOE.tag(call(Combine(), target, 0, y, routes, weights)), (routes, weights, y)


def _combine_backward(target: Target, saved: Any, dout: Array) -> Any:
    return *call(Dispatch(), target, 0, dout, *saved), None


_dispatch = differentiable(_dispatch_forward, _dispatch_backward, static=1)
_combine = differentiable(_combine_forward, _combine_backward, static=1)
