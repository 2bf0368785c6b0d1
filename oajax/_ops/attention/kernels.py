"""The records of attention's three passes."""

import dataclasses
import types
from typing import Any

from jax import Array

from oajax._ops.attention import hopper, portable, twins
from oajax._ops.attention.arguments import Inputs, Options
from oajax._ops.attention.problem import Problem
from oajax._runtime import Buffer, Kernel, Plan

MAX_HEAD_DIM = 256
MAX_LENGTH = 2**30 - 1024  # Kernels add two positions and a tile in 32 bits.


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
        of_inputs = Inputs(first + 1, first + 1, first + 1, first, first, None, first, *[None] * 5)
        return [((of_inputs, *others), results)] if inputs.key.shape[-2] != 1 else []


class Forward(_Pass):
    name = "dot_product_attention"

    def twin(self, inputs: Inputs) -> tuple[Array, Array]:
        return twins.forward(self.options, inputs)

    def split_axes(self, inputs: Inputs) -> list[tuple[Any, Any]]:
        return self._heads(inputs, (), (1, 0))

    def plan(self, plan: Plan, results: tuple[Buffer, Buffer], inputs: Inputs) -> None:
        problem = Problem(plan, self.options, inputs, results[0])
        _tier(problem).plan_forward(problem, *results)


@dataclasses.dataclass(frozen=True)
class Backward(_Pass):
    """Without `has_all_keys`, `out` and `statistics` cover more keys than `inputs`, and this gives their share."""

    name = "dot_product_attention's gradient"
    has_all_keys: bool = True

    def split_axes(self, inputs: Inputs, *_: Any) -> list[tuple[Any, Any]]:
        return self._heads(inputs, (1, 0, 1, 0), (1, 1, 1, 0))

    def twin(self, inputs: Inputs, out: Array, statistics: Array, dout: Array, dlse: Array | None) -> Any:
        if not self.has_all_keys:
            dout, dlse = twins.cotangents_of_part(self.options, inputs, out, statistics, dout)
        return twins.backward(self.options, inputs, out, statistics, dout, dlse)

    def plan(self, plan: Plan, results: tuple[Buffer, ...], inputs: Inputs, *saved: Buffer | None) -> None:
        buffers = dict(zip(("out", "statistics", "dout", "dlse"), saved, strict=True))
        buffers |= zip(("dquery", "dkey", "dvalue", "row_terms"), results, strict=True)
        problem = Problem(plan, self.options, inputs, results[0])
        _tier(problem).plan_backward(problem, buffers)


class BiasGradient(_Pass):
    """Its core axes may start with batch axes of the attention, along which the bias is shared."""

    name = "dot_product_attention's bias gradient"

    def twin(self, inputs: Inputs, terms: Array, dout: Array, dlse: Array | None) -> Array:
        return twins.bias_gradient(self.options, inputs, dout, dlse)

    def split_axes(self, inputs: Inputs, *_: Any) -> list[tuple[Any, Any]]:
        first = inputs.query.ndim - 3
        return [(axis, axis) for axis in range(first)] + self._heads(inputs, (first, first + 1, first), first)

    def plan(self, plan: Plan, dbias: Buffer, inputs: Inputs, terms: Buffer, dout: Buffer, _: Buffer | None) -> None:
        portable.plan_bias_gradient(Problem(plan, self.options, inputs, terms, core_rank=4), dbias, terms, dout)


def _tier(problem: Problem) -> types.ModuleType:
    return hopper if hopper.serves(problem) else portable
