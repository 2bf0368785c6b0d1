"""The head's three products on one chunk of tokens: XLA's, or those of kernels/gemm."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import Precision

from oajax._ops.gemm.algorithms import choose_gemm, plan_gemm
from oajax._ops.gemm.problem import Epilogue, Gemm
from oajax._ops.head.problem import Head
from oajax._ops.linear import Factors, linear_on
from oajax._ops.rounding import rounded_if
from oajax._ops.softmax.cross_entropy_passes import MOMENTS, Backward, Forward, LossPass, Measured
from oajax._runtime import HOPPER, Buffer, LaunchPlan, Pass, Target, call, ceil_div
from oajax._runtime.expression import product
from oajax.reference._arrays import accumulator

NAME = "the output head"
_VECTOR = 8
_ALIGNMENT = 64  # XLA would pad a width that is no multiple of 8 for each chunk, and cut the logits out again.


class XlaProducts:
    """Inside `batch_invariant` the logits are `linear`'s and have no padding, as in the two plain calls."""

    skips_ignored = False

    def __init__(self, head: Head, target: Target, weight: Array, objection: str | None = None) -> None:
        """`objection` is why the kernels do not multiply."""
        self.objection = objection
        self.head, self.target, self.classes = head, target, head.classes(weight)
        self.axes = "vd" if head.is_transposed else "dv"
        is_aligned = not isinstance(self.classes, int) or self.classes % _VECTOR == 0
        self.padding = 0 if is_aligned or target.is_invariant else -self.classes % _ALIGNMENT
        widths = [(0, self.padding * (axis == "v")) for axis in self.axes]
        self.matrix = jnp.pad(self._factor(weight), widths)
        self.backward = Backward(head.options, self.padding, overwrites_logits=True, skips_ignored=self.skips_ignored)

    def measure(self, x: Array, labels: Array, temperature: Array | None) -> tuple[Array, Measured]:
        head, rows = self.head, self._factor(x)
        if self.target.is_invariant:
            given = Factors(x=rows, **{"transposed" if head.is_transposed else "weight": self.matrix})
            logits = linear_on(self.target, given, head.precision, head.logit_dtype)
        else:
            logits = self._contract(f"...d,{self.axes}->...v", rows, self.matrix, head.logit_dtype)
            logits = logits.at[..., self.classes :].set(-jnp.inf) if self.padding else logits
        return logits, call(
            Measure(head.options, self.padding, self.objection), self.target, labels.ndim, logits, labels, temperature
        )

    def dlogits(self, logits: Array, labels: Array, *of_lines: Array | None) -> Array:
        return call(self.backward, self.target, labels.ndim, logits, labels, *of_lines)

    def dx(self, dlogits: Array, labels: Array) -> Array:
        return self._contract(f"...v,{self.axes}->...d", dlogits, self.matrix)

    def add_dweight(self, total: Array | None, x: Array, dlogits: Array, labels: Array, scale: Array | None) -> Array:
        term = self._contract(f"...d,...v->{self.axes}", x, dlogits)
        term = term if scale is None else term * scale
        return term if total is None else total + term

    def without_padding(self, dweight: Array) -> Array:
        return jax.lax.slice_in_dim(dweight, 0, self.classes, axis=self.head.class_axis)

    def _factor(self, x: Array) -> Array:
        return rounded_if(self.head.rounds, x.astype(self.head.dtype))

    def _contract(self, spec: str, left: Array, right: Array, dtype: Any = None) -> Array:
        """A GEMM rounds its sums to the dtype of its factors, or else gives them as they are."""
        left, right, wide = self._factor(left), self._factor(right), accumulator(self.head.dtype)
        given = dtype if dtype == left.dtype else wide
        return jnp.einsum(spec, left, right, precision=self.head.precision, preferred_element_type=given).astype(
            dtype or wide
        )


class KernelProducts(XlaProducts):
    """For chunks `[M, D]` whose valid tokens come first. Those are the GEMMs' one group, so the others cost nothing."""

    skips_ignored = True  # It never reads their rows, and its results may hold anything there.

    @staticmethod
    def unsupported(head: Head, target: Target, weight: Array) -> str | None:
        """XLA's products are faster than those of the portable tier."""
        classes = head.classes(weight)
        if obstacle := target.obstacle() or target.planned.obstacle_to(HOPPER):
            return obstacle
        if head.dtype.itemsize != 2 or head.dtype != head.logit_dtype:
            return "XLA multiplies, unless x is bfloat16 or float16 and the logits have its dtype"
        if weight.shape[1 - head.class_axis] % _VECTOR or (classes % _VECTOR and target.is_invariant):
            return f"XLA multiplies, unless D is a multiple of {_VECTOR}, and inside batch_invariant V too"
        return None

    def measure(self, x: Array, labels: Array, temperature: Array | None) -> tuple[Array, Measured]:
        head, operands = self.head, (x, self.matrix, _count(labels))
        if not self.target.is_invariant:
            return call(
                Logits(head.options, self.padding, head.is_transposed), self.target, 0, *operands, labels, temperature
            )
        logits = call(Rows(NAME, x.dtype, head.is_transposed), self.target, 0, *operands)
        return logits, call(Measure(head.options), self.target, 1, logits, labels, temperature)

    def dx(self, dlogits: Array, labels: Array) -> Array:
        rows = Rows(f"{NAME}'s gradient", jnp.float32, not self.head.is_transposed, may_split_k=True)
        return call(rows, self.target, 0, dlogits, self.matrix, _count(labels))

    def add_dweight(self, total: Array | None, x: Array, dlogits: Array, labels: Array, scale: Array | None) -> Array:
        factors = (dlogits, x) if self.head.is_transposed else (x, dlogits)
        return call(AddWeightGradient(), self.target, 0, *factors, _count(labels), total, scale)


def _count(labels: Array) -> Array:
    return (labels >= 0).sum(keepdims=True, dtype=jnp.int32)


def _dot(left: Array, right: Array) -> Array:
    return jnp.dot(left, right, precision=Precision.DEFAULT, preferred_element_type=jnp.float32)


@dataclasses.dataclass(frozen=True)
class Measure(Forward):
    """On logits that are in memory. It tells `explain` why the first GEMM did not do this."""

    name = NAME
    objection: str | None = None

    def plan(self, plan: LaunchPlan, *operands: Any) -> None:  # type: ignore[override]
        if self.objection:
            plan.try_tier(HOPPER, self.objection)
        super().plan(plan, *operands)


@dataclasses.dataclass(frozen=True)
class Logits(LossPass):
    """Gives the logits, and what `Forward` would make of them."""

    name = NAME
    is_transposed: bool = False

    def fallback(self, x: Array, matrix: Array, _count: Array, labels: Array, temperature: Array | None) -> Any:
        logits = _dot(x, matrix.T if self.is_transposed else matrix).astype(x.dtype)
        logits = logits.at[:, logits.shape[1] - self.padding :].set(-jnp.inf)
        return logits, jax.vmap(Forward(self.options, self.padding).fallback)(logits, labels, temperature)

    def plan(self, plan: LaunchPlan, results: Any, x: Buffer, matrix: Buffer, count: Buffer, *of_rows: Any) -> None:
        (logits, measured), (labels, temperature) = results, of_rows
        gemm = Gemm(plan, Precision.DEFAULT, logits, x, matrix, count, transposes_b=self.is_transposed)
        epilogue = Epilogue("Logits", {}, {})  # It limits the tile, which its members depend on.
        gemm = dataclasses.replace(gemm, may_skip_if_empty=True, epilogue=epilogue)
        algorithm, options = choose_gemm(gemm), {"options": self.members(temperature)}
        rows, width = logits.core
        parts = plan.scratch((rows, ceil_div(width, algorithm.tile.columns), MOMENTS), jnp.float32)
        members = options | plan.each_batched(temperature=temperature, parts=parts)
        algorithm.emit(dataclasses.replace(gemm, epilogue=dataclasses.replace(epilogue, members=members)))

        loss, arrays = measured.loss, {"x": logits, "labels": labels, "temperature": temperature}
        by_line = {name: plan.batched(array, loss, loss.nbatch + 1) for name, array in arrays.items()}
        Forward.plan_join(plan, measured, logits, by_line | options | {"parts": parts}, product(loss.dims))


@dataclasses.dataclass(frozen=True)
class Rows(Pass):
    """The valid rows times the matrix, or its transpose."""

    name: str  # type: ignore[misc]
    dtype: Any
    transposes: bool
    may_split_k: bool = False

    def fallback(self, rows: Array, matrix: Array, _count: Array) -> Array:
        return _dot(rows, matrix.T if self.transposes else matrix).astype(self.dtype)

    def plan(self, plan: LaunchPlan, out: Buffer, rows: Buffer, matrix: Buffer, count: Buffer) -> None:
        gemm = Gemm(plan, Precision.DEFAULT, out, rows, matrix, count, transposes_b=self.transposes)
        plan_gemm(dataclasses.replace(gemm, may_split_k=self.may_split_k, may_skip_if_empty=True))


@dataclasses.dataclass(frozen=True)
class AddWeightGradient(Pass):
    """`total + scale aᵀ b`, in the place of the total."""

    name = f"{NAME}'s gradient"

    def fallback(self, a: Array, b: Array, _count: Array, total: Array | None, scale: Array | None) -> Array:
        term = _dot(a.T, b) * (1 if scale is None else scale)
        return term if total is None else total + term

    def plan(self, plan: LaunchPlan, out: Buffer, a: Buffer, b: Buffer, count: Buffer, total: Any, scale: Any) -> None:
        if total:
            assert total.shape == out.shape
            plan.overwrite(total, out)
        epilogue = Epilogue("Accumulate", {"kAdds": total is not None}, plan.each_batched(scale=scale))
        gemm = Gemm(plan, Precision.DEFAULT, out, a, b, count, is_weight_gradient=True, epilogue=epilogue)
        plan_gemm(dataclasses.replace(gemm, may_skip_if_empty=total is not None))
