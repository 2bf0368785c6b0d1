"""Softmax and its logarithm along any axes, as in `jax.nn`."""

import dataclasses
import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from oajax import reference
from oajax._ops import checks
from oajax._ops.residuals import Residual
from oajax._ops.softmax.plans import BACKWARD, FORWARD, LinePlan
from oajax._runtime import Buffer, Implementation, LaunchPlan, Pass, Target, align, call, differentiable
from oajax._values import brief
from oajax.reference._arrays import accumulator, as_inexact
from oajax.reference.softmaxes import Axis, as_axes, shifted_exponentials


def softmax(
    x: ArrayLike, axis: Axis = -1, where: ArrayLike | None = None, *, implementation: Implementation = None
) -> Array:
    """`exp(x) / Σ exp(x)`, like `jax.nn.softmax`.

    The backward pass keeps only the output. Sums are float32 for 16-bit inputs too. A row of -inf gives NaN, as in
    JAX; `masked_softmax` gives 0.

    Args:
        x: Any shape. Integers become floats.
        axis: The axis or axes that sum to 1; None for all. Only axes that are not adjacent need a transpose.
        where: Bools that broadcast to `x`. Entries outside them never matter, even NaN: they are 0, with zero gradient.
        implementation: None for the kernels where there is an NVIDIA GPU, "cuda" to insist on them,
            or "xla" for jnp, which also allows forward-mode derivatives.

    Returns:
        An array like `x`.
    """
    return _along_axes(False, x, axis, where, implementation)


def log_softmax(
    x: ArrayLike, axis: Axis = -1, where: ArrayLike | None = None, *, implementation: Implementation = None
) -> Array:
    """`x - log Σ exp(x)`, like `jax.nn.log_softmax`, in the shape of `x`.

    The arguments are those of `softmax`. Entries outside `where` are -inf. The backward pass keeps `x`, and two
    numbers for each row.
    """
    return _along_axes(True, x, axis, where, implementation)


def _along_axes(log: bool, x: ArrayLike, axis: Axis, where: ArrayLike | None, implementation: Implementation) -> Array:
    target = checks.target("log_softmax" if log else "softmax", implementation)
    x = as_inexact(checks.array("x", x, "float", "integer", "bool"))
    axes = _check_axes(axis, x)
    if where is not None:
        where = checks.broadcastable("where", checks.array("where", where, "bool"), "...", x.shape)
    if implementation == "xla":
        return (reference.log_softmax if log else reference.softmax)(x, axes, where)

    # The sizes of later axes choose how threads share a line, so an invariant call has none.
    first = (axes[-1] + 1 if axes and not target.is_invariant else x.ndim) - len(axes)
    adjacent = tuple(range(first, first + len(axes)))
    x = jnp.moveaxis(x, axes, adjacent)
    if where is not None:
        where = _whole_or_shared(jnp.moveaxis(where, axes, adjacent), x.shape, first, first + len(axes))
    y = (_log_softmax if log else _softmax)(len(axes), target, first, *align(first, (x, where)))
    return jnp.moveaxis(y, adjacent, axes)


def _check_axes(axis: Any, x: Array) -> tuple[int, ...]:
    axis = as_axes(axis)
    given = range(x.ndim) if axis is None else axis if isinstance(axis, tuple) else [axis]
    for one in given:
        if not isinstance(one, numbers.Integral):
            raise TypeError(f"axis must be an int, a tuple of ints or None, got {brief(axis)}")
        if not -x.ndim <= int(one) < x.ndim:
            raise ValueError(f"axis must be in [{-x.ndim}, {x.ndim}) for x of shape {x.shape}, got {axis}")
    axes = sorted({int(one) % x.ndim for one in given})
    if len(axes) < len(given):
        raise ValueError(f"axis must not repeat an axis, got {axis}")
    return tuple(axes)


def _whole_or_shared(where: Array, shape: tuple[int, ...], first: int, end: int) -> Array:
    """The kernels have one stride for the summed axes, and one for the axes after them."""
    sizes = list(where.shape)
    for run in (slice(first, end), slice(end, None)):
        if any(size != 1 for size in sizes[run]):
            sizes[run] = shape[run]
    return jnp.broadcast_to(where, sizes)


@dataclasses.dataclass(frozen=True)
class _AlongAxes(Pass):
    """Along the first `axes` core axes."""

    axes: int
    log: bool

    def _run(
        self, plan: LaunchPlan, kernel: str, arrays: list[Buffer], where: Buffer | None, arguments: dict[str, Any]
    ) -> None:
        length, is_invariant = math.prod(arrays[0].core[: self.axes]), plan.is_invariant and kernel == FORWARD
        allowed = {"can_pack": where is None, "can_fold": where is None and arguments.get("saved") is None}
        lines = LinePlan(plan, arrays, length, inner=True, is_invariant=is_invariant, **allowed)
        if where is not None:
            positions, inner = math.prod(where.core[: self.axes]), math.prod(where.core[self.axes :])
            arguments["mask"] = {
                "array": plan.batched(where),
                "line_stride": 1 if inner > 1 else None,
                "position_stride": inner if positions > 1 else None,
                "has_vectors": (inner if lines.lines != 1 else positions) > 1,
            }
        lines.run(kernel, {"kLog": self.log}, arguments)


@dataclasses.dataclass(frozen=True)
class Forward(_AlongAxes):
    """With `saves`, it also gives each line's `Summary` of kernels/softmax/summary.cuh."""

    name = "softmax"
    saves: bool = False

    def fallback(self, x: Array, where: Array | None) -> tuple[Array, Array | None]:
        y = (reference.log_softmax if self.log else reference.softmax)(x, tuple(range(self.axes)), where)
        if not self.saves:
            return y, None
        logits = (x if where is None else jnp.where(where, x, -jnp.inf)).astype(accumulator(x.dtype))
        lines = logits.reshape(math.prod(x.shape[: self.axes]), *x.shape[self.axes :])
        return y, jnp.concatenate(shifted_exponentials(jnp.moveaxis(lines, 0, -1))[1:], -1)

    def plan(self, plan: LaunchPlan, results: tuple[Buffer, Buffer | None], x: Buffer, where: Buffer | None) -> None:
        arguments = plan.each_batched(x=x, y=results[0], saved=results[1])
        self._run(plan, FORWARD, [x], where, arguments)


@dataclasses.dataclass(frozen=True)
class Backward(_AlongAxes):
    name = "softmax's gradient"
    zero_is_hidden: bool

    def fallback(self, y: Array, dy: Array) -> Array:
        return logit_gradient(y, dy, tuple(range(self.axes)), self.zero_is_hidden)[0].astype(y.dtype)

    def result_types(self, y: Any, _dy: Any) -> Any:
        return y

    def plan(self, plan: LaunchPlan, dx: Buffer, y: Buffer, dy: Buffer) -> None:
        arguments = plan.each_batched(y=y, dy=dy, dx=dx)
        self._run(plan, BACKWARD, [y, dy], None, {**arguments, "zero_is_hidden": self.zero_is_hidden})


@dataclasses.dataclass(frozen=True)
class LogBackward(_AlongAxes):
    """With `transposed` it takes the tangent of x for dy, and gives that of y."""

    transposed: bool = False

    @property
    def name(self) -> str:  # type: ignore[override]
        return "log_softmax's tangent" if self.transposed else "log_softmax's gradient"

    def fallback(self, x: Array, where: Array | None, saved: Array, dy: Array) -> Array:
        shift, total = (jax.lax.broadcast_to_rank(column, x.ndim) for column in jnp.unstack(saved, axis=-1))
        logits, cotangents, axes = x.astype(saved.dtype), dy.astype(saved.dtype), tuple(range(self.axes))
        if where is not None:
            logits, cotangents = jnp.where(where, logits, -jnp.inf), jnp.where(where, cotangents, 0)
            total = jnp.where(where, total, 1)
        weights = jnp.exp(logits - shift)
        if self.transposed:
            dx = cotangents - (weights * cotangents).sum(axes, keepdims=True) / total
        else:
            dx = cotangents - weights * (cotangents.sum(axes, keepdims=True) / total)
        return (dx if where is None else jnp.where(where, dx, 0)).astype(x.dtype)

    def plan(self, plan: LaunchPlan, dx: Buffer, x: Buffer, where: Buffer | None, saved: Buffer, dy: Buffer) -> None:
        arguments = plan.each_batched(x=x, saved=saved, dy=dy, dx=dx) | {"transposed": self.transposed or None}
        self._run(plan, "softmax/log_backward.cu:LogSoftmaxBackward", [x, dy], where, arguments)


def logit_gradient(y: Array, dy: Array, axes: tuple[int, ...], zero_is_hidden: bool) -> tuple[Array, Array]:
    """`y (dy - Σ dy y)` and that sum, in at least float32."""
    y, dy = (x.astype(accumulator(y.dtype)) for x in (y, dy))
    dots = _times(y, dy, zero_is_hidden).sum(axes, keepdims=True)
    return _times(y, dy - dots, zero_is_hidden), dots


def _times(y: Array, factor: Array, zero_is_hidden: bool) -> Array:
    # The outer `where` does for a second derivative what the inner does for the first.
    return jnp.where(y == 0, 0, y * jnp.where(y == 0, 0, factor)) if zero_is_hidden else y * factor


def _forward(axes: int, target: Target, nbatch: int, x: Array, where: Array | None) -> tuple[Array, Any]:
    y = Residual.SOFTMAX.tag(call(Forward(axes, log=False), target, nbatch, x, where)[0])
    return y, (y, where)


def _backward(axes: int, target: Target, nbatch: int, saved: Any, dy: Array) -> tuple[Array, None]:
    y, where = saved
    return call(Backward(axes, log=False, zero_is_hidden=where is not None), target, nbatch, y, dy), None


def _log_primal(axes: int, target: Target, nbatch: int, x: Array, where: Array | None) -> Array:
    return call(Forward(axes, log=True), target, nbatch, x, where)[0]


def _log_forward(axes: int, target: Target, nbatch: int, x: Array, where: Array | None) -> tuple[Array, Any]:
    y, summaries = Residual.SOFTMAX.tag(call(Forward(axes, log=True, saves=True), target, nbatch, x, where))
    return y, (x, where, summaries)


def _log_backward(axes: int, target: Target, nbatch: int, saved: Any, dy: Array) -> tuple[Array, None]:
    return call(LogBackward(axes, log=True), target, nbatch, *saved, dy), None


def _tangent(axes: int, target: Target, nbatch: int, saved: Any, of_x: Array, _of_where: None) -> Array:
    """The Jacobian is symmetric."""
    return _backward(axes, target, nbatch, saved, of_x)[0]


def _log_tangent(axes: int, target: Target, nbatch: int, saved: Any, of_x: Array, _of_where: None) -> Array:
    return call(LogBackward(axes, log=True, transposed=True), target, nbatch, *saved, of_x)


_softmax = differentiable(_forward, _backward, static=3, tangent=_tangent)
_log_softmax = differentiable(_log_forward, _log_backward, static=3, primal=_log_primal, tangent=_log_tangent)
