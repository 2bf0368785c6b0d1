"""The records of attention's three passes."""

import dataclasses
import types
from typing import Any

from jax import Array

from oajax._ops.attention import hopper, portable, twins
from oajax._ops.attention.arguments import Cotangents, Inputs, Options, Outputs
from oajax._ops.attention.problem import Problem
from oajax._runtime import HOPPER, Buffer, Kernel, LaunchPlan

MAX_HEAD_DIM = 256
MAX_LENGTH = 2**30 - 1024  # Kernels add two positions and a tile in 32 bits.
_HEADS_OF_OUTPUTS = Outputs(out=1, statistics=0, remainders=1, anchors=0, centres=1)


@dataclasses.dataclass(frozen=True)
class _Pass(Kernel):
    options: Options

    def obstacle(self, inputs: Inputs, *_: Any) -> str | None:
        (queries, heads, dim), (keys, key_heads, value_dim) = inputs.query.shape[-3:], inputs.value.shape[-3:]
        if max(dim, value_dim) > MAX_HEAD_DIM:
            return f"the kernels serve head dims up to {MAX_HEAD_DIM}, got H = {dim} and Hv = {value_dim}"
        if max(queries * heads // key_heads, keys, heads * MAX_HEAD_DIM) > MAX_LENGTH:
            return f"the kernels serve T N / K, S and 256 N below 2^30, got T = {queries}, S = {keys}, N = {heads}"
        return None

    def _heads(self, inputs: Inputs, others: tuple[Any, ...], results: Any) -> list[tuple[Any, Any]]:
        """The heads as a split axis, given its place in the other arrays. A key head keeps its query heads."""
        first = inputs.query.ndim - 3
        of_inputs = Inputs(first + 1, first + 1, first + 1, bias=first, mask=first, sinks=first)
        return [((of_inputs, *others), results)] if inputs.key.shape[-2] != 1 else []


@dataclasses.dataclass(frozen=True)
class Forward(_Pass):
    """The anchors and the remainders are for the backward pass. Asking for them changes no bit of the other outputs."""

    name = "dot_product_attention"
    with_anchors: bool = False
    with_remainders: bool = False

    def twin(self, inputs: Inputs) -> Outputs:
        return twins.forward(self.options, inputs, self.with_anchors, self.with_remainders)

    def split_axes(self, inputs: Inputs) -> list[tuple[Any, Any]]:
        return self._heads(inputs, (), _HEADS_OF_OUTPUTS)

    def plan(self, plan: LaunchPlan, outputs: Outputs, inputs: Inputs) -> None:
        problem = Problem(plan, self.options, inputs, outputs.out)
        _tier(problem).plan_forward(problem, outputs)


class Backward(_Pass):
    """With `outputs.centres`, the outputs cover more keys than `inputs`, and this gives the share of these.

    The kernels then move a multiple of the centres between the shares of dq, which leaves their sum as it is.
    """

    name = "dot_product_attention's gradient"

    def split_axes(self, inputs: Inputs, *_: Any) -> list[tuple[Any, Any]]:
        return self._heads(inputs, (_HEADS_OF_OUTPUTS, Cotangents(out=1, lse=0, gains=0)), (1, 1, 1, 0))

    def twin(self, inputs: Inputs, outputs: Outputs, cotangents: Cotangents) -> Any:
        if outputs.centres is not None:
            cotangents = twins.cotangents_of_part(self.options, inputs, outputs, cotangents.out)
        return twins.backward(self.options, inputs, outputs, cotangents)

    def plan(
        self, plan: LaunchPlan, results: tuple[Buffer, ...], inputs: Inputs, outputs: Outputs, cotangents: Cotangents
    ) -> None:
        buffers = outputs._asdict() | {"dout": cotangents.out, "dlse": cotangents.lse}
        buffers |= zip(("dquery", "dkey", "dvalue", "row_terms"), results, strict=True)
        problem = Problem(plan, self.options, inputs, results[0])
        problem.arguments["gains"] = problem.batched(cotangents.gains)
        _tier(problem).plan_backward(problem, buffers)


class BiasGradient(_Pass):
    """Its core axes may start with batch axes of the attention, along which the bias is shared."""

    name = "dot_product_attention's bias gradient"

    def twin(self, inputs: Inputs, terms: Array, dout: Array, dlse: Array | None) -> Array:
        return twins.bias_gradient(self.options, inputs, dout, dlse)

    def split_axes(self, inputs: Inputs, *_: Any) -> list[tuple[Any, Any]]:
        first = inputs.query.ndim - 3
        return [(axis, axis) for axis in range(first)] + self._heads(inputs, (first, first + 1, first), first)

    def plan(
        self, plan: LaunchPlan, dbias: Buffer, inputs: Inputs, terms: Buffer, dout: Buffer, _: Buffer | None
    ) -> None:
        portable.plan_bias_gradient(Problem(plan, self.options, inputs, terms, core_rank=4), dbias, terms, dout)


def _tier(problem: Problem) -> types.ModuleType:
    return hopper if problem.plan.choose_tier({HOPPER: hopper.obstacle(problem)}) is HOPPER else portable
