"""Softmax over the last axis with a scale, a mask and causality."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from oajax import reference
from oajax._ops import checks
from oajax._ops.residuals import Residual
from oajax._ops.softmax.plain import logit_gradient
from oajax._ops.softmax.plans import BACKWARD, FORWARD, LinePlan
from oajax._ops.sums import add_tangents, sum_to
from oajax._runtime import Buffer, Implementation, LaunchPlan, Pass, Target, align, call, differentiable
from oajax._runtime.primitive import jnp_scope
from oajax.reference._arrays import accumulator, as_inexact


def masked_softmax(
    scores: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike = 1.0,
    is_causal: bool = False,
    implementation: Implementation = None,
) -> Array:
    """`softmax(scale * scores + mask)` over the last axis.

    Hidden columns get exactly 0. A row with nothing visible is all 0, and has zero gradient.

    Args:
        scores: `[..., T, S]`.
        mask: Broadcasts to the scores without being expanded. A float mask is added, and is
            differentiable. A bool mask keeps where it is true.
        scale: A number is fused into the kernel. A traced one costs one more pass, and is differentiable.
        is_causal: Column j is visible to row i when j ≤ i.
        implementation: As for `softmax`.
    """
    target = checks.target("masked_softmax", implementation)
    scores = as_inexact(checks.array("scores", scores, "float", "integer"))
    checks.rank("scores", scores, "T, S")
    if mask is not None:
        mask = checks.array("mask", mask, "float", "bool")
        mask = checks.broadcastable("mask", mask, "..., T, S", scores.shape)
    factor, is_causal = checks.scalar("scale", scale), checks.flag("is_causal", is_causal)
    if implementation == "xla":
        return reference.masked_softmax(scores, mask, scale=factor, is_causal=is_causal)
    dtype = scores.dtype
    if not isinstance(factor, float):
        scores, factor = scores.astype(accumulator(dtype)) * factor.astype(accumulator(dtype)), 1.0
    forward = Forward(factor, is_causal)
    return _masked_softmax(forward, target, *align(scores.ndim - 2, (scores, mask), forward)).astype(dtype)


@dataclasses.dataclass(frozen=True)
class _Pass(Pass):
    """Along the last of two core axes."""

    scale: float
    is_causal: bool

    def split_axes(self, *_: Any) -> list[Any]:
        return [] if self.is_causal else [0]  # A causal row has to know its index.


class Forward(_Pass):
    name = "masked_softmax"

    def fallback(self, scores: Array, mask: Array | None) -> Array:
        return reference.masked_softmax(scores, mask, scale=self.scale, is_causal=self.is_causal)

    def plan(self, plan: LaunchPlan, y: Buffer, scores: Buffer, mask: Buffer | None) -> None:
        arguments = {
            "x": plan.batched(scores),
            "y": plan.batched(y),
            "scale": self.scale,
            "shape.causal": self.is_causal,
            "is_masked_softmax": True,
        }
        if mask is not None:
            rows, columns = mask.core
            arguments["mask"] = {
                "array": plan.batched(mask),
                "line_stride": columns if rows > 1 else 0,
                "position_stride": 1 if columns > 1 else None,
                "has_vectors": columns > 1,
            }
        lines = LinePlan(plan, [scores], y.core[1], inner=False, can_stage=False)
        lines.run(FORWARD, {} if mask is None else {"Mask": mask.dtype}, arguments)


@dataclasses.dataclass(frozen=True)
class Backward(_Pass):
    name = "masked_softmax's gradient"
    with_dots: bool

    def fallback(self, y: Array, dy: Array) -> tuple[Array, Array | None]:
        dlogits, dots = logit_gradient(y, dy, (1,), zero_is_hidden=True)
        return (self.scale * dlogits).astype(y.dtype), dots if self.with_dots else None

    def plan(self, plan: LaunchPlan, results: tuple[Buffer, Buffer | None], y: Buffer, dy: Buffer) -> None:
        dscores, dots = results
        arguments = plan.each_batched(y=y, dy=dy, dx=dscores, dots=dots)
        arguments |= {"scale": self.scale, "shape.causal": self.is_causal, "zero_is_hidden": True}
        LinePlan(plan, [y, dy], y.core[1], inner=False, can_stage=not self.is_causal).run(BACKWARD, {}, arguments)


def _forward(forward: Forward, target: Target, scores: Array, mask: Array | None) -> tuple[Array, Any]:
    y = Residual.SOFTMAX.tag(call(forward, target, scores.ndim - 2, scores, mask))
    if mask is None or mask.dtype == jnp.bool_:
        return y, (y, None, None)
    # The rounded output would spoil the gradient of a mask that has more bits.
    return y, (y, mask, scores if jnp.finfo(mask.dtype).eps < jnp.finfo(y.dtype).eps else None)


def _backward(forward: Forward, target: Target, saved: Any, dy: Array) -> tuple[Array, Array | None]:
    y, mask, scores = saved
    backward = Backward(forward.scale, forward.is_causal, with_dots=mask is not None and scores is None)
    dscores, dots = call(backward, target, y.ndim - 2, y, dy)
    if mask is None:
        return dscores, None
    # XLA fuses these into the sum, so the gradient of a broadcast mask is never expanded either.
    if scores is None:
        dlogits = jnp.where(y == 0, 0, y.astype(dots.dtype) * (dy.astype(dots.dtype) - dots))
    else:
        dlogits = logit_gradient(_precise(forward, saved), dy, (y.ndim - 1,), zero_is_hidden=True)[0]
    return dscores, sum_to(dlogits, mask)


def _tangent(forward: Forward, target: Target, saved: Any, of_scores: Array | None, of_mask: Array | None) -> Array:
    """The Jacobian in the logits is symmetric."""
    y, terms = saved[0], []
    if of_scores is not None:
        backward = Backward(forward.scale, forward.is_causal, with_dots=False)
        terms.append(call(backward, target, y.ndim - 2, y, of_scores)[0])
    if of_mask is not None:
        with jnp_scope("masked_softmax's tangent in its mask", "XLA does not expand a broadcast mask"):
            terms.append(logit_gradient(_precise(forward, saved), of_mask, (y.ndim - 1,), zero_is_hidden=True)[0])
    return add_tangents(*(x.astype(accumulator(y.dtype)) for x in terms)).astype(y.dtype)


def _precise(forward: Forward, saved: Any) -> Array:
    """The output, with at least the bits of the mask."""
    y, mask, scores = saved
    return y if scores is None else forward.fallback(scores.astype(accumulator(scores.dtype)), mask)


_masked_softmax = differentiable(_forward, _backward, static=2, tangent=_tangent)
