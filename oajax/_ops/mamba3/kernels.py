"""The records of Mamba-3's passes."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from oajax import reference
from oajax._ops.mamba3.arguments import Inputs, Options
from oajax._ops.mamba3.chunked import chunked_mamba3
from oajax._ops.mamba3.plans import plan_backward, plan_forward, plan_step
from oajax._runtime import Buffer, Kernel, LaunchPlan
from oajax.reference import Mamba3State

MAX_RANK, MAX_STATE, MAX_DIM, MAX_LENGTH = 8, 256, 128, 2**30
# Where each input has its heads or groups, in a sequence and in a step.
_HEADS, _STEP_HEADS = Inputs(2, 2, 1, 1, 1, 1, 1, 1, 0, 0), Inputs(1, 1, 0, 0, 0, 0, 0, 0, 0, 0)


@dataclasses.dataclass(frozen=True)
class _Pass(Kernel):
    options: Options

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

    def twin(self, inputs: Inputs) -> tuple[Array, Array | None]:
        return chunked_mamba3(self.options, inputs)

    def split_axes(self, *_: Any) -> list[tuple[Any, Any]]:
        return [((_HEADS,), (1, 0))]

    def plan(self, plan: LaunchPlan, results: tuple[Buffer, Buffer | None], inputs: Inputs) -> None:
        plan_forward(plan, self.options, inputs, *results)


class Backward(_Pass):
    """Gives the gradient of `angle_rate` for every head, and those of the weights for every sequence."""

    name = "mamba3_mimo's gradient"

    def twin(self, inputs: Inputs, cotangents: tuple[Array, Array | None]) -> Inputs:
        if inputs.angle_rate is not None:
            shape = (*inputs.dt.shape, inputs.angle_rate.shape[-1])
            inputs = inputs._replace(angle_rate=jnp.broadcast_to(inputs.angle_rate, shape))
        return jax.vjp(functools.partial(chunked_mamba3, self.options), inputs)[1](cotangents)[0]

    def split_axes(self, *_: Any) -> list[tuple[Any, Any]]:
        return [((_HEADS, (1, 0)), _HEADS)]

    def plan(
        self, plan: LaunchPlan, gradients: Inputs, inputs: Inputs, cotangents: tuple[Buffer, Buffer | None]
    ) -> None:
        plan_backward(plan, self.options, inputs, gradients, *cotangents)


class Step(_Pass):
    """The state's `theta` is None if there are no angles."""

    name = "mamba3_step"

    def twin(self, inputs: Inputs, state: Mamba3State) -> tuple[Array, Mamba3State]:
        nothing = jnp.zeros((len(inputs.v), 0), inputs.dt.dtype)
        theta, angle_rate = (nothing, nothing) if inputs.angle_rate is None else (state.theta, inputs.angle_rate)
        token = (inputs.q, inputs.k, inputs.v, inputs.log_decay, inputs.dt, inputs.trap_logit, angle_rate)
        y, after = reference.mamba3_step(
            state._replace(theta=theta),
            *token,
            inputs.weights,
            z=inputs.z,
            rotary=self.options.rotary,
            eps=self.options.eps,
        )
        return y, after._replace(theta=state.theta) if inputs.angle_rate is None else after

    def split_axes(self, *_: Any) -> list[tuple[Any, Any]]:
        return [((_STEP_HEADS, 0), 0)]

    def plan(self, plan: LaunchPlan, results: tuple[Buffer, Any], inputs: Inputs, state: Any) -> None:
        plan_step(plan, self.options, inputs, state, *results)
