"""The records of Mamba-3's passes."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from oajax import reference
from oajax._ops.mamba3.chunked import chunked_mamba3
from oajax._ops.mamba3.operands import Inputs, Options, Outputs
from oajax._ops.mamba3.plans import plan_backward, plan_forward, plan_step
from oajax._runtime import LaunchPlan, Pass
from oajax.reference import Mamba3State

MAX_RANK, MAX_STATE, MAX_DIM, MAX_LENGTH = 8, 256, 128, 2**30


@dataclasses.dataclass(frozen=True)
class _Pass(Pass):
    options: Options

    def extents(self, inputs: Inputs, *_: Any) -> tuple[int, ...]:
        return *inputs.q.shape, *inputs.v.shape

    def split_axes(self, *_: Any) -> list[Any]:
        return [("H", "G")]

    def obstacle(self, inputs: Inputs, *_: Any) -> str | None:
        (rank, _groups, state), dim, length = inputs.q.core[-3:], inputs.v.core[-1], math.prod(inputs.q.core[:-3])
        if rank > MAX_RANK or state > MAX_STATE or dim > MAX_DIM or length > MAX_LENGTH:
            return (
                f"the kernels serve R ≤ {MAX_RANK}, N ≤ {MAX_STATE}, P ≤ {MAX_DIM} and L ≤ {MAX_LENGTH}, "
                f"got R = {rank}, N = {state}, P = {dim} and L = {length}"
            )
        return None


class Forward(_Pass):
    name = "mamba3_mimo"

    def fallback(self, inputs: Inputs) -> Outputs:
        return chunked_mamba3(self.options, inputs)

    def plan(self, plan: LaunchPlan, outputs: Outputs, inputs: Inputs) -> None:
        plan_forward(plan, self.options, inputs, outputs)


class Backward(_Pass):
    """Gives the gradient of `angle_rate` for every head, and those of the weights for every sequence."""

    name = "mamba3_mimo's gradient"

    def fallback(self, inputs: Inputs, cotangents: Outputs) -> Inputs:
        inputs = inputs._replace(angle_rate=jnp.broadcast_to(inputs.angle_rate, (*inputs.dt.shape, inputs.angles)))
        integers = {"lengths": inputs.lengths, "document_starts": inputs.document_starts}

        def forward(floats: Inputs) -> Outputs:
            return chunked_mamba3(self.options, floats._replace(**integers))

        return jax.vjp(forward, inputs._replace(**dict.fromkeys(integers)))[1](cotangents)[0]

    def plan(self, plan: LaunchPlan, gradients: Inputs, inputs: Inputs, cotangents: Outputs) -> None:
        plan_backward(plan, self.options, inputs, gradients, cotangents)


class Step(_Pass):
    name = "mamba3_step"

    def fallback(self, inputs: Inputs, state: Mamba3State) -> tuple[Outputs, Mamba3State]:
        token = inputs._asdict()
        del token["initial_ssm"], token["lengths"], token["document_starts"]
        y, after = reference.mamba3_step(state, **token, rotary=self.options.rotary, eps=self.options.eps)
        return Outputs(y), after

    def plan(self, plan: LaunchPlan, results: tuple[Outputs, Any], inputs: Inputs, state: Any) -> None:
        outputs, after = results
        plan_step(plan, self.options, inputs, state, outputs.y, after)
