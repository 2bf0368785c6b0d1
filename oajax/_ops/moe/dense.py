"""`moe_experts` with one expert, which needs no routing: a dense MLP on the same GEMMs and epilogues."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import Precision

from oajax._ops.gemm.algorithms import plan_gemm
from oajax._ops.gemm.factors import factors_obstacle
from oajax._ops.gemm.problem import Gemm
from oajax._ops.linear import Factors, Linear
from oajax._ops.moe.activation import Activation
from oajax._ops.residuals import Residual
from oajax._ops.sums import sum_to
from oajax._runtime import Buffer, LaunchPlan, Pass, Target, align, call, differentiable
from oajax.reference._arrays import accumulator
from oajax.reference.quantization import is_quantized


def dense_layer(
    activation: Activation, precision: Precision, target: Target, x: Array, weights: Array, indices: Array, experts: Any
) -> Array:
    """If the routes are constants that choose the expert with a weight of 1, XLA removes all but the MLP."""
    is_chosen = (indices == 0).any(1, keepdims=True)
    weight = jnp.where(indices == 0, weights, 0).sum(1, keepdims=True)
    y = _mlp(
        activation, precision, target, *align(0, (jnp.where(is_chosen, x, 0), experts), _Up(precision, activation))
    )
    return (jnp.where(is_chosen, y, 0).astype(weight.dtype) * weight).astype(x.dtype)


@dataclasses.dataclass(frozen=True)
class _DensePass(Pass):
    """The matrix keeps its axis of one expert, in the place of the tokens' axis."""

    precision: Precision
    activation: Activation

    def extents(self, rows: Any, matrix: Any, *_: Any) -> tuple[int, ...]:
        return *rows.shape, *matrix.shape

    def obstacle(self, rows: Buffer, matrix: Buffer, *_: Any) -> str | None:
        return factors_obstacle(rows, matrix)

    def split_axes(self, *_: Any) -> list[Any]:
        return [0]


@dataclasses.dataclass(frozen=True)
class _Up(_DensePass):
    """Gives the activations `[T, F]`, and with `saves` the pre-activations `[T, inputs, F]`."""

    name = "moe_experts"
    saves: bool = False

    def fallback(self, x: Array, up: Array, bias: Array | None) -> tuple[Array, Array | None]:
        wide, inputs = accumulator(x.dtype), self.activation.inputs
        pre = Linear(wide, self.precision).fallback(Factors(x=x, weight=up, bias=bias)).out
        pre = jax.lax.reduce_precision(pre, jnp.finfo(wide).nexp, jnp.finfo(x.dtype).nmant)  # XLA may skip a cast.
        pre = pre.astype(x.dtype).reshape(len(x), inputs, up.shape[-1] // inputs)
        return self.activation(*jnp.unstack(pre.astype(wide), axis=1)).astype(x.dtype), pre if self.saves else None

    def plan(self, plan: LaunchPlan, results: Any, x: Buffer, up: Buffer, bias: Buffer | None) -> None:
        epilogue = self.activation.forward_epilogue(x.dtype, plan.each_batched(pre=results[1]))
        plan_gemm(Gemm(plan, self.precision, results[0], x, up, bias=bias, epilogue=epilogue))


class _ActivationGradient(_DensePass):
    """Gives the gradient of the pre-activations, and the activations."""

    name = "moe_experts's gradient"

    def fallback(self, dout: Array, down: Array, pre: Array) -> tuple[Array, Array]:
        wide = accumulator(dout.dtype)
        dhidden = Linear(wide, self.precision).fallback(Factors(out=dout, weight=down)).x
        hidden, *slopes = self.activation.run(self.activation.with_slopes, jnp.unstack(pre.astype(wide), axis=1))
        return jnp.stack([dhidden * slope for slope in slopes], 1).astype(dout.dtype), hidden.astype(dout.dtype)

    def plan(self, plan: LaunchPlan, results: Any, dout: Buffer, down: Buffer, pre: Buffer) -> None:
        epilogue = self.activation.backward_epilogue(dout.dtype, plan.each_batched(pre=pre, dpre=results[0]))
        plan_gemm(Gemm(plan, self.precision, results[1], dout, down, transposes_b=True, epilogue=epilogue))


def _forward(
    activation: Activation, precision: Precision, target: Target, x: Array, experts: Any, saves: bool = True
) -> Any:
    up, down, up_bias, down_bias = experts.for_products_with(target, x, len(x))
    hidden, pre = call(_Up(precision, activation, saves), target, 0, x, up, up_bias)
    y = call(Linear(x.dtype, precision), target, 0, Factors(x=hidden, weight=down, bias=down_bias)).out
    y, pre = Residual.MOE.tag((y, pre))
    return y, (x, experts, pre)


def _backward(activation: Activation, precision: Precision, target: Target, saved: Any, dout: Array) -> Any:
    x, experts, pre = saved
    up, down, up_bias, down_bias = experts.for_products_with(target, dout, len(x))
    dpre, hidden = call(_ActivationGradient(precision, activation), target, 0, dout, down, pre)
    dpre = jax.lax.collapse(dpre, 1)

    def of_matrix(matrix: Any, rows: Array, cotangent: Array) -> Array | None:
        if is_quantized(matrix):
            return None
        return call(Linear(matrix.dtype, precision), target, 0, Factors(x=rows, out=cotangent)).weight

    def of_bias(bias: Array | None, cotangent: Array) -> Array | None:
        return None if bias is None else sum_to(cotangent.astype(bias.dtype), bias)

    dx = call(Linear(x.dtype, precision), target, 0, Factors(out=dpre, weight=up)).x
    of_matrices = of_matrix(experts.up, x, dpre), of_matrix(experts.down, hidden, dout)
    return dx, experts._make((*of_matrices, of_bias(up_bias, dpre), of_bias(down_bias, dout)))


_mlp = differentiable(_forward, _backward, static=3, primal=lambda *arguments: _forward(*arguments, saves=False)[0])  # type: ignore[misc]
