"""Attention's passes."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from oajax._ops.attention import fallbacks, remainders
from oajax._ops.attention.operands import Cotangents, Directions, Gradients, Inputs, Options, Outputs, Tangents
from oajax._ops.attention.planning import narrowed, preferences
from oajax._ops.attention.planning.bias_gradient import plan_bias_gradient
from oajax._ops.attention.planning.derivatives import DerivativeProblem
from oajax._ops.attention.planning.problem import Problem
from oajax._runtime import LaunchPlan, Pass
from oajax._runtime.algorithm import choose
from oajax.reference._arrays import accumulator

MAX_HEAD_DIM = 256
MAX_LENGTH = 2**30 - 1024  # Kernels add two positions and a tile in 32 bits.


@dataclasses.dataclass(frozen=True)
class AttentionPass(Pass):
    options: Options

    def extents(self, inputs: Inputs, *_: Any) -> tuple[int, ...]:
        return *inputs.query.shape, *inputs.value.shape

    def obstacle(self, inputs: Inputs, *_: Any) -> str | None:
        (queries, heads, dim), (keys, key_heads, value_dim) = inputs.query.shape[-3:], inputs.value.shape[-3:]
        if max(dim, value_dim) > MAX_HEAD_DIM:
            return f"the kernels serve head dims up to {MAX_HEAD_DIM}, got H = {dim} and Hv = {value_dim}"
        if max(queries * heads // key_heads, keys, heads * MAX_HEAD_DIM) > MAX_LENGTH:
            return f"the kernels serve T N / K, S and 256 N below 2^30, got T = {queries}, S = {keys}, N = {heads}"
        return None

    def split_axes(self, inputs: Inputs, *_: Any) -> list[Any]:
        """The heads, where a key head keeps its query heads. Before them come any batch axes that are core axes."""
        heads = [("N", "K")] if inputs.key.shape[-2] != 1 else []
        return [*range(inputs.nbatch), *heads]


@dataclasses.dataclass(frozen=True)
class Forward(AttentionPass):
    """The anchors and the remainders are for the backward pass. Asking for them changes no bit of the other outputs."""

    name = "dot_product_attention"
    with_anchors: bool = False
    with_remainders: bool = False

    def fallback(self, inputs: Inputs) -> Outputs:
        return fallbacks.forward(self.options, inputs, self.with_anchors, self.with_remainders)

    def result_types(self, inputs: Inputs) -> Outputs:
        out = _output_type(inputs)
        return Outputs(
            out,
            statistics=_type_of_rows(inputs, 2),
            remainders=remainders.type_beside(out) if self.with_remainders else None,
            anchors=_type_of_rows(inputs).update(dtype=jnp.int32) if self.with_anchors else None,
        )

    def plan(self, plan: LaunchPlan, outputs: Outputs, inputs: Inputs) -> None:
        planner = narrowed if self.options.is_narrowed else preferences
        planner.plan_forward(Problem(plan, self.options, inputs, outputs.out, outputs))


class Backward(AttentionPass):
    """With `outputs.centres`, the outputs cover more keys than `inputs`, and this gives the partials of these.

    The kernels then move a multiple of the centres between the partials of dq, which leaves their sum as it is.
    """

    name = "dot_product_attention's gradient"

    def fallback(self, inputs: Inputs, outputs: Outputs, cotangents: Cotangents) -> Gradients:
        return fallbacks.backward(self.options, inputs, outputs, cotangents)

    def result_types(self, inputs: Inputs, *_: Any) -> Gradients:
        dscale = None if inputs.scale is None else _type_of_rows(inputs)
        return Gradients(*inputs[:3], row_terms=_type_of_rows(inputs, 4), dscale=dscale)

    def plan(
        self, plan: LaunchPlan, gradients: Gradients, inputs: Inputs, outputs: Outputs, cotangents: Cotangents
    ) -> None:
        problem = Problem(plan, self.options, inputs, gradients.dquery, outputs)
        if self.options.is_narrowed:
            narrowed.plan_backward(problem, gradients, cotangents)
        else:
            choose(plan, problem, preferences.BACKWARD).emit(problem, gradients, cotangents)


class BiasGradient(AttentionPass):
    """It reads the row terms of `Backward`. Its core axes may start with batch axes along which the bias is shared."""

    name = "dot_product_attention's bias gradient"

    def fallback(self, inputs: Inputs, _earlier: Gradients, cotangents: Cotangents) -> Gradients:
        (dbias,) = fallbacks.pull_back(self.options, lambda x: inputs._replace(bias=x), (inputs.bias,), cotangents)
        return Gradients(dbias=dbias)

    def plan(
        self, plan: LaunchPlan, gradients: Gradients, inputs: Inputs, earlier: Gradients, cotangents: Cotangents
    ) -> None:
        problem = Problem(plan, self.options, inputs, earlier.row_terms)
        plan_bias_gradient(problem, gradients.dbias, earlier.row_terms, cotangents.dout)


class Tangent(AttentionPass):
    """It needs the anchors and the remainders of the forward pass."""

    name = "dot_product_attention's tangent"

    def fallback(self, inputs: Inputs, _outputs: Outputs, directions: Directions) -> Tangents:
        return fallbacks.tangent(self.options, inputs, directions)

    def result_types(self, inputs: Inputs, *_: Any) -> Tangents:
        out = _output_type(inputs)
        return Tangents(out, _type_of_rows(inputs), remainders.type_beside(out))

    def plan(self, plan: LaunchPlan, tangents: Tangents, inputs: Inputs, outputs: Outputs, directions: Any) -> None:
        problem = DerivativeProblem(plan, self.options, inputs, tangents.out, outputs, directions=directions)
        if self.options.is_narrowed:
            narrowed.plan_tangent(problem, tangents)
        else:
            choose(plan, problem, preferences.DERIVATIVES).emit_tangent(problem, tangents)


class SecondDerivative(AttentionPass):
    """The tangents of `Backward`'s dq, dk and dv. It is linear in the directions, and its own transpose."""

    name = "dot_product_attention's second derivative"

    def fallback(
        self, inputs: Inputs, _outputs: Outputs, directions: Directions, _tangents: Tangents, cotangents: Cotangents
    ) -> Gradients:
        return fallbacks.second_derivative(self.options, inputs, cotangents, directions)

    def result_types(self, inputs: Inputs, *_: Any) -> Gradients:
        return Gradients(*inputs[:3])

    def plan(
        self,
        plan: LaunchPlan,
        gradients: Gradients,
        inputs: Inputs,
        outputs: Outputs,
        directions: Directions,
        tangents: Tangents,
        cotangents: Cotangents,
    ) -> None:
        problem = DerivativeProblem(plan, self.options, inputs, gradients.dquery, outputs, directions=directions)
        choose(plan, problem, preferences.DERIVATIVES).emit_second(problem, gradients, tangents, cotangents)


def _output_type(inputs: Inputs) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((*inputs.query.shape[:-1], inputs.value.shape[-1]), inputs.value.dtype)


def _type_of_rows(inputs: Inputs, *terms: int) -> jax.ShapeDtypeStruct:
    (queries, heads, _), key_heads = inputs.query.shape, inputs.key.shape[1]
    return jax.ShapeDtypeStruct(
        (key_heads, queries, heads // max(key_heads, 1), *terms), accumulator(inputs.query.dtype)
    )
