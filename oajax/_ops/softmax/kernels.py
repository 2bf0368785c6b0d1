"""The passes of softmax and masked softmax: their twins and launch plans."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from oajax import reference
from oajax._ops.softmax.size_classes import size_class
from oajax._runtime import Buffer, Kernel, Plan, ceil_div
from oajax.reference._arrays import accumulator

_FORWARD, _BACKWARD = "softmax/forward.cu:SoftmaxForward", "softmax/backward.cu:SoftmaxBackward"
_WHOLE, _MEASURE, _FINISH = range(3)
_MERGE_WARPS = 8


@dataclasses.dataclass(frozen=True)
class Forward(Kernel):
    """Along the first core axis."""

    name = "softmax"

    def twin(self, x: Array) -> Array:
        return reference.softmax(x, 0)

    def plan(self, plan: Plan, y: Buffer, x: Buffer) -> None:
        arguments = {"x": plan.batched(x), "y": plan.batched(y)}
        _plan_lines(plan, _FORWARD, y, {"Mask": "bool"}, arguments, last_axis=False)


@dataclasses.dataclass(frozen=True)
class Backward(Kernel):
    name = "softmax's gradient"

    def twin(self, y: Array, dy: Array) -> Array:
        return _input_gradient(y, dy, 0, 1.0)[0]

    def plan(self, plan: Plan, dx: Buffer, y: Buffer, dy: Buffer) -> None:
        arguments = {"y": plan.batched(y), "dy": plan.batched(dy), "dx": plan.batched(dx)}
        _plan_lines(plan, _BACKWARD, dx, {}, arguments, last_axis=False)


@dataclasses.dataclass(frozen=True)
class MaskedForward(Kernel):
    """Along the last of two core axes."""

    name = "masked_softmax"
    scale: float
    is_causal: bool

    def twin(self, scores: Array, mask: Array | None) -> Array:
        return reference.masked_softmax(scores, mask, scale=self.scale, is_causal=self.is_causal)

    def plan(self, plan: Plan, y: Buffer, scores: Buffer, mask: Buffer | None) -> None:
        arguments = {
            "x": plan.batched(scores),
            "y": plan.batched(y),
            "scale": self.scale,
            "shape.causal": self.is_causal,
            "empty_is_zero": True,
        }
        if mask is not None:
            rows, columns = mask.core
            arguments |= {
                "mask": plan.batched(mask),
                "mask_line_stride": columns if rows > 1 else 0,
                "mask_is_per_line": columns == 1,
            }
        _plan_lines(plan, _FORWARD, y, {"Mask": "bool" if mask is None else mask.dtype}, arguments, last_axis=True)


@dataclasses.dataclass(frozen=True)
class MaskedBackward(Kernel):
    name = "masked_softmax's gradient"
    scale: float
    is_causal: bool
    with_dots: bool

    def twin(self, y: Array, dy: Array) -> tuple[Array, Array | None]:
        dscores, dots = _input_gradient(y, dy, 1, self.scale)
        return dscores, dots if self.with_dots else None

    def plan(self, plan: Plan, results: tuple[Buffer, Buffer | None], y: Buffer, dy: Buffer) -> None:
        dscores, dots = results
        buffers = {"y": y, "dy": dy, "dx": dscores, "dots": dots}
        arguments: dict[str, Any] = {name: plan.batched(buffer) for name, buffer in buffers.items()}
        arguments |= {"scale": self.scale, "shape.causal": self.is_causal}
        _plan_lines(plan, _BACKWARD, dscores, {}, arguments, last_axis=True)


def _input_gradient(y: Array, dy: Array, axis: int, scale: float) -> tuple[Array, Array]:
    wide_y, wide_dy = (x.astype(accumulator(y.dtype)) for x in (y, dy))
    dots = (wide_y * wide_dy).sum(axis, keepdims=True)
    return (scale * wide_y * (wide_dy - dots)).astype(y.dtype), dots


def _plan_lines(
    plan: Plan, kernel: str, out: Buffer, config: dict[str, Any], arguments: dict[str, Any], *, last_axis: bool
) -> None:
    length = out.core[-1 if last_axis else 0]
    lines = math.prod(out.core) // length
    chosen = size_class(length, 1 if last_axis else lines, out.dtype.itemsize)
    parts = ceil_div(length, chosen.span)
    config = {"T": out.dtype, **chosen.config, **config}
    shape = {"batches": plan.batch, "lines": lines if lines > 1 else None, "length": length}

    def launch(phase: int, summaries: Buffer | None = None) -> None:
        plan.launch(
            kernel,
            config | {"kPhase": phase},
            {**arguments, "shape": shape | {"parts": parts if parts > 1 else None}, "summaries": summaries},
            blocks=ceil_div(plan.batch * lines, chosen.lines_per_block) * parts,
        )

    if parts == 1:
        return launch(_WHOLE)
    of_parts, of_lines = plan.scratch((lines, parts, 2), jnp.float32), plan.scratch((lines, 2), jnp.float32)
    launch(_MEASURE, of_parts)
    plan.launch(
        "softmax/merge.cu:SoftmaxMergeParts",
        {"kWarps": _MERGE_WARPS},
        {"of_parts": of_parts, "of_lines": of_lines, "lines": plan.batch * lines, "parts": parts},
        blocks=ceil_div(plan.batch * lines, _MERGE_WARPS),
    )
    launch(_FINISH, of_lines)
