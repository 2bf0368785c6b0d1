"""The `custom_vjp` rules of a sequence and of a step. Below them, weights have batch axes of size 1."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from oajax._ops.mamba3 import states
from oajax._ops.mamba3.kernels import Backward, Forward, Step
from oajax._ops.mamba3.operands import Inputs, Options
from oajax._ops.sums import gradients_like
from oajax._runtime import Target, align, call, call_twin, differentiable
from oajax.reference import Mamba3State
from oajax.reference.mamba3 import real_tokens, without_padding

RESIDUAL_NAME = "oajax_mamba3"


def run_sequence(
    options: Options,
    target: Target,
    inputs: Inputs,
    starts: Array | None,
    initial: Mamba3State | None,
    lengths: Array | None,
) -> tuple[Array, Any]:
    inputs = _share_weights(inputs, inputs.v.ndim - 3)
    if lengths is None:
        return _with_states(options, target, inputs, starts, initial)
    # A token with no step and no decay leaves the angles and the matrix as they are.
    is_real = real_tokens(lengths, inputs.v.shape[-3])
    inputs = without_padding(inputs._replace(weights=None), is_real)._replace(weights=inputs.weights)
    starts = None if starts is None else starts & is_real
    y, state = _with_states(options, target, inputs, starts, initial, is_real.sum(-1, dtype=jnp.int32))
    return without_padding(y, is_real), state


def run_step(options: Options, target: Target, inputs: Inputs, state: Mamba3State) -> tuple[Array, Mamba3State]:
    nbatch = inputs.v.ndim - 2
    return _step(options, target, *align(nbatch, (_share_weights(inputs, nbatch), state), Step(options)))


def _share_weights(inputs: Inputs, nbatch: int) -> Inputs:
    return inputs._replace(
        weights=jax.tree.map(lambda weight: jax.lax.broadcast_to_rank(weight, nbatch + weight.ndim), inputs.weights)
    )


def _with_states(
    options: Options,
    target: Target,
    inputs: Inputs,
    starts: Array | None,
    initial: Mamba3State | None,
    lengths: Array | None = None,
) -> tuple[Array, Any]:
    nbatch = inputs.v.ndim - 3
    if starts is not None:
        inputs = inputs._replace(log_decay=jnp.where(starts[..., None], -jnp.inf, inputs.log_decay))
    if initial is not None:
        inputs = inputs._replace(initial_ssm=states.enter(options, inputs, initial))
    if target.implementation == "xla":
        y, ssm = call_twin(Forward(options), nbatch, inputs)
    else:
        y, ssm = _scan(options, target, *align(nbatch, (inputs,), Forward(options)))
    return y, None if ssm is None else states.leave(options, inputs, starts, initial, ssm, lengths)


def _scan_forward(options: Options, target: Target, inputs: Inputs) -> tuple[Any, Inputs]:
    return _named(call(Forward(options), target, inputs.v.ndim - 3, inputs)), inputs


def _scan_backward(options: Options, target: Target, inputs: Inputs, cotangents: Any) -> tuple[Inputs]:
    return (gradients_like(inputs, call(Backward(options), target, inputs.v.ndim - 3, inputs, cotangents)),)


_scan = differentiable(_scan_forward, _scan_backward, static=2)


def _step_forward(options: Options, target: Target, inputs: Inputs, state: Any) -> tuple[Any, Any]:
    outputs, after = _named(call(Step(options), target, inputs.v.ndim - 2, inputs, state))
    return (outputs.y, after), (inputs, state)


def _step_backward(options: Options, target: Target, saved: Any, cotangents: Any) -> Any:
    """That of a sequence of one token, in float32 like the step itself."""
    axis = saved[0].v.ndim - 2

    def as_sequence(inputs: Inputs, state: Mamba3State) -> tuple[Array, Mamba3State]:
        tokens = jax.tree.map(lambda x: jnp.expand_dims(x, axis).astype(state.ssm.dtype), inputs._replace(weights=None))
        with_state = dataclasses.replace(options, return_state=True)
        y, after = _with_states(with_state, target, tokens._replace(weights=inputs.weights), None, state)
        return y.squeeze(axis).astype(inputs.v.dtype), after

    return jax.vjp(as_sequence, *saved)[1](cotangents)


_step = differentiable(_step_forward, _step_backward, static=2)


def _named(results: Any) -> Any:
    return jax.tree.map(lambda x: checkpoint_name(x, RESIDUAL_NAME), results)
