"""The RMS norm and the layer norm. They reduce lines as softmax does, and share its kernels' division of the work."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from oajax import reference
from oajax._ops import checks
from oajax._ops.residuals import Residual
from oajax._ops.sizes import next_power_of_two
from oajax._ops.softmax.plans import WHOLE, LinePlan
from oajax._ops.sums import add_tangents, plan_sum, sum_to
from oajax._runtime import Buffer, Implementation, LaunchPlan, Pass, Target, align, call, differentiable
from oajax.reference._arrays import accumulator
from oajax.reference.layers import inverse_rms, row_mean, times_weight

_LONGEST_SUMMED = 8192  # A block has the registers for such a row's sums.
_MOST_PARTS, _SUMMED_AT_ONCE = 1024, 64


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
    return _normalize(RmsNorm(checks.non_negative("eps", eps)), x, weight, None, implementation)


def layer_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    eps: float = 1e-5,
    implementation: Implementation = None,
) -> Array:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias` over the last axis, computed in float32 and rounded once.

    It stays accurate where the mean is far larger than the spread. Like those of `rms_norm`, a row's bits do not
    depend on the other axes.

    Args:
        x: `[..., D]`.
        weight: `[D]`, of any float dtype.
        bias: The same.
        eps: A number that is not negative.
        implementation: As for `softmax`.

    Returns:
        An array like `x`.
    """
    return _normalize(LayerNorm(checks.non_negative("eps", eps)), x, weight, bias, implementation)


def _normalize(norm: "RmsNorm", x: Any, weight: Any, bias: Any, implementation: Implementation) -> Array:
    target = checks.target(norm.name, implementation)
    x = checks.array("x", x, "float")
    checks.rank("x", x, "D")

    def of_channels(name: str, values: Any) -> Array | None:
        if values is None:
            return None
        values = checks.array(name, values, "float")
        checks.shape(name, values, "D", x.shape[-1:])
        return jax.lax.broadcast_to_rank(values, x.ndim)

    weight, bias = of_channels("weight", weight), of_channels("bias", bias)
    if weight is not None and bias is not None and weight.dtype != bias.dtype:  # The kernel reads them alike.
        weight, bias = weight.astype(accumulator(x.dtype)), bias.astype(accumulator(x.dtype))
    if implementation == "xla":
        return norm.in_jnp(x, weight, bias)
    return _norm(norm, target, *align(x.ndim - 1, (x, weight, bias)))


@dataclasses.dataclass(frozen=True)
class RmsNorm(Pass):
    """It also gives each row's statistics, as in kernels/softmax/norm.cu."""

    name = "rms_norm"
    eps: float

    def in_jnp(self, x: Array, weight: Array | None, _bias: Array | None) -> Array:
        return reference.rms_norm(x, weight, eps=self.eps)

    def fallback(self, x: Array, weight: Array | None, bias: Array | None) -> tuple[Array, Array]:
        return self.in_jnp(x, weight, bias), inverse_rms(x.astype(accumulator(x.dtype)), self.eps)

    def plan(self, plan: LaunchPlan, results: Any, x: Buffer, weight: Buffer | None, bias: Buffer | None) -> None:
        y, statistics = results
        lines = LinePlan(plan, [x], x.core[0], inner=False, is_invariant=True)
        if _is_centred(statistics):  # The compiler would keep three forms of each value, and halve the blocks on an SM.
            lines.threads_per_sm = 1024
        arguments = plan.each_batched(x=x, y=y, statistics=statistics) | {"eps": self.eps}
        _run(lines, "NormForward", statistics, arguments, weight=weight, bias=bias)

    def backward(self) -> "RmsNormBackward":
        return RmsNormBackward()


class LayerNorm(RmsNorm):
    name = "layer_norm"

    def in_jnp(self, x: Array, weight: Array | None, bias: Array | None) -> Array:
        return reference.layer_norm(x, weight, bias, eps=self.eps)

    def fallback(self, x: Array, weight: Array | None, bias: Array | None) -> tuple[Array, Array]:
        shifted = _less_first(x)
        rest = row_mean(shifted)
        statistics = jnp.concatenate([inverse_rms(shifted - rest, self.eps), rest], -1)
        return self.in_jnp(x, weight, bias), statistics

    def backward(self) -> "RmsNormBackward":
        return LayerNormBackward()


@dataclasses.dataclass(frozen=True)
class RmsNormBackward(Pass):
    name = "rms_norm's gradient"

    def fallback(self, x: Array, weight: Array | None, statistics: Array, dy: Array) -> Array:
        normalized, weighted = _normalized(x, statistics), times_weight(dy.astype(statistics.dtype), weight)
        own_mean = row_mean(weighted) if _is_centred(statistics) else 0
        return (statistics[..., :1] * (weighted - own_mean - normalized * row_mean(weighted * normalized))).astype(
            x.dtype
        )

    def result_types(self, x: Any, *_: Any) -> Any:
        return x

    def plan(self, plan: LaunchPlan, dx: Buffer, x: Buffer, weight: Any, statistics: Buffer, dy: Buffer) -> None:
        lines = LinePlan(plan, [x, dy], x.core[0], inner=False)
        _run(
            lines,
            "NormBackward",
            statistics,
            plan.each_batched(x=x, statistics=statistics, dy=dy, dx=dx),
            weight=weight,
        )


class LayerNormBackward(RmsNormBackward):
    name = "layer_norm's gradient"


@dataclasses.dataclass(frozen=True)
class BackwardWithSums(Pass):
    """Its core is all the rows. It also gives the weight's gradient, and for the layer norm the bias's after it."""

    of_row: RmsNormBackward

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.of_row.name

    def fallback(self, x: Array, weight: Array | None, statistics: Array, dy: Array) -> tuple[Array, Array]:
        wide = dy.astype(statistics.dtype)
        terms = [_normalized(x, statistics) * wide, wide][: statistics.shape[-1]]
        sums = jnp.stack([term.sum(range(x.ndim - 1), keepdims=True) for term in terms], -2)
        return self.of_row.fallback(x, weight, statistics, dy), sums

    def split_axes(self, x: Any, *_: Any) -> list[Any]:
        return list(range(x.ndim - 1))

    def plan(self, plan: LaunchPlan, results: Any, x: Buffer, weight: Any, statistics: Buffer, dy: Buffer) -> None:
        dx, sums = results
        lines = LinePlan(plan, [x, dy], x.core[-1], inner=False, can_stage=False)
        lines.size_class = lines.size_class.with_spare_registers()
        across, of_partial = lines.size_class.across, sums.core[-2:]
        parts = next_power_of_two(min(math.prod(x.core[:-1]) // across, _MOST_PARTS // plan.global_batch) or 1)
        count = parts * across
        partials = plan.scratch((count, *of_partial), jnp.float32)
        arguments = plan.each_batched(x=x, statistics=statistics, dy=dy, dx=dx) | {"partials": partials, "parts": parts}
        config = _config(lines, statistics, arguments, weight=weight)
        lines.launch("softmax/norm.cu:NormBackwardWithSums", WHOLE, config, arguments, blocks=plan.batch * parts)
        while count > _SUMMED_AT_ONCE:
            count //= _SUMMED_AT_ONCE
            fewer = plan.scratch((count, *of_partial), jnp.float32)
            plan_sum(plan, partials, fewer, inner_axes=3)
            partials = fewer
        plan_sum(plan, partials, sums, inner_axes=2)


def _is_centred(statistics: Array | Buffer) -> bool:
    return statistics.shape[-1] == 2


def _less_first(x: Array) -> Array:
    wide = x.astype(accumulator(x.dtype))
    return wide - wide[..., :1]


def _normalized(x: Array, statistics: Array) -> Array:
    centred = _less_first(x) - statistics[..., 1:] if _is_centred(statistics) else x.astype(statistics.dtype)
    return centred * statistics[..., :1]


def _config(lines: LinePlan, statistics: Buffer, arguments: dict[str, Any], **of_channels: Any) -> dict[str, Any]:
    """It adds the arrays of the channels to `arguments`."""
    config = {"Mask": "float", "kCentres": _is_centred(statistics), "kSum": 0}
    for name, buffer in of_channels.items():
        if buffer is not None:
            arguments[name] = {"array": lines.plan.batched(buffer), "position_stride": 1, "has_vectors": True}
            config["Mask"] = buffer.dtype
    return config


def _run(lines: LinePlan, kernel: str, statistics: Buffer, arguments: dict[str, Any], **of_channels: Any) -> None:
    config = _config(lines, statistics, arguments, **of_channels)
    sums = ("first_summaries", "summaries") if config["kCentres"] else ("summaries",)
    lines.run(f"softmax/norm.cu:{kernel}", config, arguments, sums)


def _forward(norm: RmsNorm, target: Target, x: Array, weight: Array | None, bias: Array | None) -> tuple[Array, Any]:
    residual = Residual.LAYER_NORM if isinstance(norm, LayerNorm) else Residual.RMS_NORM
    y, statistics = residual.tag(call(norm, target, x.ndim - 1, x, weight, bias))
    return y, (x, weight, bias, statistics)


def _backward(norm: RmsNorm, target: Target, saved: Any, dy: Array) -> tuple[Array, Array | None, Array | None]:
    x, weight, bias, statistics = saved
    if (weight is not None or bias is not None) and _has_many_short_rows(x, target):
        dx, sums = call(BackwardWithSums(norm.backward()), target, 0, x, weight, statistics, dy)
        pairs = zip((weight, bias), (sums[..., 0, :], sums[..., -1, :]), strict=True)
        dweight, dbias = (None if like is None else gradient.astype(like.dtype) for like, gradient in pairs)
        return dx, dweight, dbias
    dx, wide = call(norm.backward(), target, x.ndim - 1, x, weight, statistics, dy), dy.astype(statistics.dtype)
    dweight = None if weight is None else sum_to(_normalized(x, statistics) * wide, weight)
    return dx, dweight, None if bias is None else sum_to(wide, bias)


def _has_many_short_rows(x: Array, target: Target) -> bool:
    if not all(isinstance(size, int) for size in x.shape):
        return False
    return 0 < x.shape[-1] <= _LONGEST_SUMMED and math.prod(x.shape[:-1]) >= target.tuning.norm_sum_rows


def _tangent(norm: RmsNorm, target: Target, saved: Any, of_x: Any, of_weight: Any, of_bias: Any) -> Array:
    """Without the weight, the Jacobian is symmetric."""
    (x, weight, _, statistics), terms = saved, []
    if of_x is not None:
        normalized = call(norm.backward(), target, x.ndim - 1, x, None, statistics, of_x)
        terms.append(times_weight(normalized.astype(statistics.dtype), weight))
    if of_weight is not None:
        terms.append(times_weight(_normalized(x, statistics), of_weight))
    if of_bias is not None:
        terms.append(of_bias.astype(statistics.dtype) + jnp.zeros_like(x, statistics.dtype))
    return add_tangents(*terms).astype(x.dtype)


_norm = differentiable(_forward, _backward, static=2, tangent=_tangent)
