"""The RMS norm. It reduces lines as softmax does, and shares its kernels' division of the work."""

import dataclasses
from typing import Any

import jax
from jax import Array
from jax.typing import ArrayLike

from oajax import reference
from oajax._ops import checks
from oajax._ops.residuals import Residual
from oajax._ops.softmax.plans import LinePlan
from oajax._ops.sums import add_tangents, sum_to
from oajax._runtime import Buffer, Implementation, LaunchPlan, Pass, Target, align, call, differentiable
from oajax.reference._arrays import accumulator
from oajax.reference.layers import inverse_rms, times_weight


def rms_norm(
    x: ArrayLike, weight: ArrayLike | None = None, *, eps: float = 1e-6, implementation: Implementation = None
) -> Array:
    """`x / sqrt(mean(x²) + eps) * weight` over the last axis, computed in float32 and rounded once.

    Unlike XLA's sums, a row's bits do not depend on the other axes, inside `batch_invariant` or outside it.

    Args:
        x: `[..., D]`.
        weight: `[D]`, of any float dtype.
        eps: A number that is not negative.
        implementation: As for `softmax`.

    Returns:
        An array like `x`.
    """
    target = checks.target("rms_norm", implementation)
    x, eps = checks.array("x", x, "float"), checks.non_negative("eps", eps)
    checks.rank("x", x, "D")
    if weight is not None:
        weight = checks.array("weight", weight, "float")
        checks.shape("weight", weight, "D", x.shape[-1:])
        weight = jax.lax.broadcast_to_rank(weight, x.ndim)
    if implementation == "xla":
        return reference.rms_norm(x, weight, eps=eps)
    return _rms_norm(eps, target, *align(x.ndim - 1, (x, weight)))


@dataclasses.dataclass(frozen=True)
class Forward(Pass):
    """It also gives the factor that the row was multiplied by."""

    name = "rms_norm"
    eps: float

    def fallback(self, x: Array, weight: Array | None) -> tuple[Array, Array]:
        return reference.rms_norm(x, weight, eps=self.eps), inverse_rms(x.astype(accumulator(x.dtype)), self.eps)

    def plan(self, plan: LaunchPlan, results: tuple[Buffer, Buffer], x: Buffer, weight: Buffer | None) -> None:
        lines = LinePlan(plan, [x], x.core[0], inner=False, is_invariant=True)
        arguments = plan.each_batched(x=x, y=results[0], factors=results[1]) | {"eps": self.eps}
        _run(lines, "RmsNormForward", weight, arguments)


@dataclasses.dataclass(frozen=True)
class Backward(Pass):
    name = "rms_norm's gradient"

    def fallback(self, x: Array, weight: Array | None, factor: Array, dy: Array) -> Array:
        normalized, weighted = x.astype(factor.dtype) * factor, times_weight(dy.astype(factor.dtype), weight)
        return (factor * (weighted - normalized * (weighted * normalized).mean())).astype(x.dtype)

    def result_types(self, x: Any, *_: Any) -> Any:
        return x

    def plan(self, plan: LaunchPlan, dx: Buffer, x: Buffer, weight: Buffer | None, factors: Buffer, dy: Buffer) -> None:
        lines = LinePlan(plan, [x, dy], x.core[0], inner=False)
        _run(lines, "RmsNormBackward", weight, plan.each_batched(x=x, factors=factors, dy=dy, dx=dx))


def _run(lines: LinePlan, kernel: str, weight: Buffer | None, arguments: dict[str, Any]) -> None:
    if weight is not None:
        arguments["weight"] = {"array": lines.plan.batched(weight), "position_stride": 1, "has_vectors": True}
    lines.run(f"softmax/rms_norm.cu:{kernel}", {"Mask": "float" if weight is None else weight.dtype}, arguments)


def _forward(eps: float, target: Target, x: Array, weight: Array | None) -> tuple[Array, Any]:
    y, factors = Residual.RMS_NORM.tag(call(Forward(eps), target, x.ndim - 1, x, weight))
    return y, (x, weight, factors)


def _backward(_eps: float, target: Target, saved: Any, dy: Array) -> tuple[Array, Array | None]:
    x, weight, factors = saved
    dx = call(Backward(), target, x.ndim - 1, *saved, dy)
    if weight is None:
        return dx, None
    return dx, sum_to(x.astype(factors.dtype) * factors * dy.astype(factors.dtype), weight)


def _tangent(_eps: float, target: Target, saved: Any, of_x: Array | None, of_weight: Array | None) -> Array:
    """Without the weight, the Jacobian is symmetric."""
    (x, weight, factors), terms = saved, []
    if of_x is not None:
        normalized = call(Backward(), target, x.ndim - 1, x, None, factors, of_x)
        terms.append(times_weight(normalized.astype(factors.dtype), weight))
    if of_weight is not None:
        terms.append(times_weight(x.astype(factors.dtype) * factors, of_weight))
    return add_tangents(*terms).astype(x.dtype)


_rms_norm = differentiable(_forward, _backward, static=2, tangent=_tangent)
