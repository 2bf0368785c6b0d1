"""The dense GEMM: the grouped one with a single group."""

import dataclasses
import math
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import Precision, PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from oajax import reference
from oajax._ops import checks
from oajax._ops.gemm.algorithms import plan_gemm
from oajax._ops.gemm.factors import check_factors, for_gradients, size_obstacle
from oajax._ops.gemm.problem import Gemm
from oajax._ops.residuals import Residual
from oajax._ops.rounding import may_round, rounded_if
from oajax._ops.sums import add_tangents
from oajax._ops.tensor_cores import resolve_precision
from oajax._runtime import Buffer, Implementation, LaunchPlan, Pass, Target, align, call, differentiable
from oajax.reference._arrays import accumulator


def linear(
    x: ArrayLike,
    weight: ArrayLike,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    implementation: Implementation = None,
) -> Array:
    """`x @ weight`. Unlike XLA's, a row's bits do not depend on the other rows, inside `batch_invariant` or outside it.

    Args:
        x: `[..., D]`.
        weight: `[D, F]`. If its dtype is not that of `x`, both are promoted as `jax.lax.dot` promotes them.
        precision: For float32, "highest" gives float32 accuracy; otherwise products use TF32.
            "BF16_BF16_F32" allows bfloat16, as docs/precision.md describes.
        preferred_element_type: The float dtype of the result; by default the promoted one.
        implementation: As for `softmax`.

    Returns:
        `[..., F]`.
    """
    target = checks.target("linear", implementation)
    x, weight = checks.array("x", x, "float", "integer"), checks.array("weight", weight, "float", "integer")
    checks.rank("x", x, "D")
    checks.exact_rank("weight", weight, "D, F")
    checks.shape("weight", weight, "D, F", (x.shape[-1], weight.shape[1]))
    rounds = may_round(precision, x, weight)  # even for few rows, whose bits must be those of many
    x, weight, dtype = check_factors(x, weight, preferred_element_type, names=("x", "weight"))
    precision = resolve_precision(precision)
    if implementation == "xla":
        x, weight = rounded_if(rounds, (x, weight))
        return reference.linear(x, weight, precision, dtype)
    return linear_on(target, x, weight, precision, dtype, rounds=rounds)


def linear_on(
    target: Target, x: Array, weight: Array, precision: Precision, dtype: np.dtype, *, rounds: bool = False
) -> Array:
    """For checked factors of one dtype. With `rounds`, each pass rounds its own, so that the gradients stay float32."""
    given = Factors(x=x, weight=jax.lax.broadcast_to_rank(weight, x.ndim + 1))
    return _linear(target, dtype, precision, rounds, *align(0, (given,), Linear(dtype, precision)))


class Factors(NamedTuple):
    """The three sides of the GEMM. All have the leading axes of x, on which the weight has size 1."""

    x: Annotated[Any, "D"] = None
    out: Annotated[Any, "F"] = None
    weight: Annotated[Any, "D, F"] = None


@dataclasses.dataclass(frozen=True)
class Linear(Pass):
    """From two sides it gives the third. With a cotangent as `out`, that is the gradient of the missing factor."""

    name = "linear"
    dtype: np.dtype
    precision: Precision

    def fallback(self, given: Factors) -> Factors:
        x, out, weight = given

        def contract(spec: str, left: Array, right: Array) -> Array:
            wide = accumulator(left.dtype)
            acc = jnp.einsum(spec, left, right, precision=self.precision, preferred_element_type=wide)
            return acc.astype(self.dtype)

        if weight is None:
            rows = math.prod(x.shape[:-1])
            summed = contract("md,mf->df", x.reshape(rows, x.shape[-1]), out.reshape(rows, out.shape[-1]))
            return Factors(weight=jax.lax.broadcast_to_rank(summed, x.ndim + 1))
        matrix = weight.reshape(weight.shape[-2:])
        if out is None:
            return Factors(out=contract("...d,df->...f", x, matrix))
        return Factors(x=contract("...f,df->...d", out, matrix))

    def extents(self, given: Factors) -> tuple[int, ...]:
        return tuple(size for side in jax.tree.leaves(given) for size in side.shape)

    def obstacle(self, given: Factors) -> str | None:
        rows = math.prod((given.x or given.out).shape[:-1])
        return size_obstacle(rows, *self.extents(given))

    def split_axes(self, given: Factors) -> list[Any]:
        rows = given.out if given.x is None else given.x
        return [*range(rows.ndim - 1), ("F",)]

    def plan(self, plan: LaunchPlan, found: Factors, given: Factors) -> None:
        if given.weight is None:
            plan_gemm(Gemm(plan, self.precision, found.weight, given.x, given.out, is_weight_gradient=True))
            return
        buffers: list[Buffer] = [found.out or found.x, given.x or given.out, given.weight]
        if math.prod(given.weight.shape[:-2]) == 1:  # What `vmap` adds is only more rows.
            buffers = [dataclasses.replace(buffer, nbatch=0) for buffer in buffers]
        out, rows, weight = buffers
        plan_gemm(Gemm(plan, self.precision, out, rows, weight, transposes_b=given.x is None))


def _forward(
    target: Target, dtype: np.dtype, precision: Precision, rounds: bool, given: Factors
) -> tuple[Array, Factors]:
    return Residual.LINEAR.tag(call(Linear(dtype, precision), target, 0, rounded_if(rounds, given)).out), given


def _backward(
    target: Target, _dtype: np.dtype, precision: Precision, rounds: bool, given: Factors, dout: Array
) -> tuple[Factors]:
    gradient = Linear(given.x.dtype, precision)
    x, weight, dout = rounded_if(rounds, for_gradients(given.x, given.weight, dout))
    dx = call(gradient, target, 0, Factors(weight=weight, out=dout)).x
    return (Factors(x=dx, weight=call(gradient, target, 0, Factors(x=x, out=dout)).weight),)


def _tangent(
    target: Target, dtype: np.dtype, precision: Precision, rounds: bool, given: Factors, tangents: Factors
) -> Array:
    terms = (given._replace(**{name: x}) for name, x in tangents._asdict().items() if x is not None)
    return add_tangents(*(_linear(target, dtype, precision, rounds, term) for term in terms))


_linear = differentiable(_forward, _backward, static=4, tangent=_tangent)
