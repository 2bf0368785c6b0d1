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
from oajax._ops.quantized import check_operand, for_rows, has_whole_blocks_across
from oajax._ops.residuals import Residual
from oajax._ops.rounding import may_round, rounded_if
from oajax._ops.sums import add_tangents, sum_to
from oajax._ops.tensor_cores import resolve_precision
from oajax._runtime import Implementation, LaunchPlan, Pass, Target, align, call, differentiable
from oajax._runtime.unstable import was_transposed
from oajax.reference._arrays import accumulator
from oajax.reference.quantization import Quantized, dequantized, is_quantized, values_of


def linear(
    x: ArrayLike,
    weight: ArrayLike | Quantized,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    bias: ArrayLike | None = None,
    implementation: Implementation = None,
) -> Array:
    """`x @ weight + bias`. Unlike XLA's, a row's bits never depend on the other rows, even outside `batch_invariant`.

    Args:
        x: `[..., D]`.
        weight: `[D, F]`. If its dtype is not that of `x`, both are promoted as `jax.lax.dot` promotes them.
            `embedding.T` is read in place, if the same jitted function transposes it. It may be `Quantized`.
        precision: For float32, "highest" gives float32 accuracy; otherwise products use TF32.
            "BF16_BF16_F32" allows bfloat16, as docs/precision.md describes.
        preferred_element_type: The float dtype of the result; by default the promoted one.
        bias: `[F]`, of any float dtype. It is added in float32, before the result is rounded.
        implementation: As for `softmax`.

    Returns:
        `[..., F]`.
    """
    target = checks.target("linear", implementation)
    x = checks.array("x", x, "float", "integer")
    weight = check_operand("weight", weight, ("x", x), "float", "integer")
    checks.weight(x, values_of(weight), "F")
    if bias is not None:
        bias = checks.array("bias", bias, "float")
        checks.shape("bias", bias, "F", weight.shape[1:])
    rounds = may_round(precision, x, weight)  # even for few rows, whose bits must be those of many
    x, weight, dtype = check_factors(x, weight, preferred_element_type, names=("x", "weight"))
    precision = resolve_precision(precision)
    if implementation == "xla":
        x, weight = rounded_if(rounds, (x, weight))
        return reference.linear(x, dequantized(weight, x.dtype), precision, dtype, bias=bias)
    # XLA cancels the two transposes.
    matrix = {"transposed": weight.T} if not is_quantized(weight) and was_transposed(weight) else {"weight": weight}
    bias = None if bias is None else bias.astype(accumulator(x.dtype))
    return linear_on(target, Factors(x=x, bias=bias, **matrix), precision, dtype, rounds=rounds)


class Factors(NamedTuple):
    """The three sides of the GEMM. All have the leading axes of x, on which the weight and the bias have size 1."""

    x: Annotated[Any, "D"] = None
    out: Annotated[Any, "F"] = None
    weight: Annotated[Any, "D, F"] = None
    transposed: Annotated[Any, "F, D"] = None  # in place of the weight
    bias: Annotated[Any, "F"] = None

    @property
    def matrix(self) -> Any:
        return self.weight if self.transposed is None else self.transposed

    def rounded_if(self, rounds: bool) -> "Factors":
        return rounded_if(rounds, self._replace(bias=None))._replace(bias=self.bias)


def linear_on(target: Target, given: Factors, precision: Precision, dtype: np.dtype, *, rounds: bool = False) -> Array:
    """For checked factors of one dtype, which get their leading axes here.

    With `rounds`, each pass rounds its own, so that the gradients stay float32.
    """
    shared = jax.tree.map(lambda x: x.reshape((1,) * (given.x.ndim - 1) + x.shape), given._replace(x=None))
    return _linear(target, dtype, precision, rounds, *align(0, (shared._replace(x=given.x),), Linear(dtype, precision)))


@dataclasses.dataclass(frozen=True)
class Linear(Pass):
    """From two sides it gives the third. With a cotangent as `out`, that is the gradient of the missing factor."""

    name = "linear"
    dtype: np.dtype
    precision: Precision
    gives_transposed: bool = False  # in place of the weight

    def fallback(self, given: Factors) -> Factors:
        x, out, wide = given.x, given.out, accumulator(jax.tree.leaves(given)[0].dtype)

        def contract(spec: str, left: Array, right: Array) -> Array:
            acc = jnp.einsum(spec, left, right, precision=self.precision, preferred_element_type=wide)
            return (acc if given.bias is None else acc + given.bias).astype(self.dtype)

        if given.matrix is None:
            rows = math.prod(x.shape[:-1])
            summed = contract("md,mf->df", x.reshape(rows, x.shape[-1]), out.reshape(rows, out.shape[-1]))
            summed = jax.lax.broadcast_to_rank(summed, x.ndim + 1)
            return Factors(transposed=summed.mT) if self.gives_transposed else Factors(weight=summed)
        matrix = dequantized(given.matrix, (out if x is None else x).dtype).reshape(given.matrix.shape[-2:])
        axes = "df" if given.transposed is None else "fd"
        if out is None:
            return Factors(out=contract(f"...d,{axes}->...f", x, matrix))
        return Factors(x=contract(f"...f,{axes}->...d", out, matrix))

    def extents(self, given: Factors) -> tuple[int, ...]:
        return tuple(size for side in jax.tree.leaves(given) for size in side.shape)

    def obstacle(self, given: Factors) -> str | None:
        rows = math.prod((given.x or given.out).shape[:-1])
        return size_obstacle(rows, *self.extents(given))

    def split_axes(self, given: Factors) -> list[Any]:
        rows = given.out if given.x is None else given.x
        return [*range(rows.ndim - 1), *[("F",)] * has_whole_blocks_across(given.matrix)]

    def plan(self, plan: LaunchPlan, found: Factors, given: Factors) -> None:
        if given.matrix is None:
            a, b = (given.out, given.x) if self.gives_transposed else (given.x, given.out)
            plan_gemm(Gemm(plan, self.precision, found.matrix, a, b, is_weight_gradient=True))
            return
        buffers: list[Any] = [found.out or found.x, given.x or given.out, given.matrix, given.bias]
        # Unless it maps over the weight or the bias, `vmap` only adds rows.
        if all(math.prod(x.shape[: x.nbatch]) == 1 for x in jax.tree.leaves(buffers[2:])):
            buffers = jax.tree.map(lambda x: dataclasses.replace(x, nbatch=0), buffers)
        out, rows, matrix, bias = buffers
        transposes = (given.x is None) == (given.transposed is None)
        plan_gemm(Gemm(plan, self.precision, out, rows, matrix, transposes_b=transposes, bias=bias))


def _forward(
    target: Target, dtype: np.dtype, precision: Precision, rounds: bool, given: Factors
) -> tuple[Array, Factors]:
    factors = given.rounded_if(rounds)
    factors = factors._replace(weight=for_rows(target, factors.weight, factors.x))
    return Residual.LINEAR.tag(call(Linear(dtype, precision), target, 0, factors).out), given


def _backward(
    target: Target, _dtype: np.dtype, precision: Precision, rounds: bool, given: Factors, dout: Array
) -> tuple[Factors]:
    name = "weight" if given.transposed is None else "transposed"
    gradient = Linear(given.x.dtype, precision, gives_transposed=name == "transposed")
    dbias = None if given.bias is None else sum_to(dout.astype(given.bias.dtype), given.bias)
    x, matrix, dout = rounded_if(rounds, for_gradients(given.x, given.matrix, dout))
    dx = call(gradient, target, 0, Factors(out=dout, **{name: for_rows(target, matrix, dout)})).x
    of_matrix = Factors() if is_quantized(matrix) else call(gradient, target, 0, Factors(x=x, out=dout))
    return (of_matrix._replace(x=dx, bias=dbias),)


def _tangent(
    target: Target, dtype: np.dtype, precision: Precision, rounds: bool, given: Factors, tangents: Factors
) -> Array:
    varied = {name: x for name, x in tangents._replace(bias=None)._asdict().items() if jax.tree.leaves(x)}
    terms = (given._replace(bias=None, **{name: x}) for name, x in varied.items())
    of_bias = None if tangents.bias is None else tangents.bias.astype(dtype)
    return add_tangents(of_bias, *(_linear(target, dtype, precision, rounds, term) for term in terms))


_linear = differentiable(_forward, _backward, static=4, tangent=_tangent)
