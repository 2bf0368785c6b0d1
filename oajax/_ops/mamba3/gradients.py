"""The `custom_vjp` rules of a sequence and of a step. Below them, weights have batch axes of size 1."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from oajax._ops.mamba3 import states
from oajax._ops.mamba3.documents import with_documents
from oajax._ops.mamba3.operands import Inputs, Options, Outputs
from oajax._ops.mamba3.passes import Backward, Forward, Step
from oajax._ops.residuals import Residual
from oajax._ops.sums import gradients_like
from oajax._runtime import Target, align, call, call_fallback, differentiable
from oajax._runtime.primitive import tangents_in_jnp
from oajax.reference import Mamba3State
from oajax.reference.mamba3 import real_tokens


def run_sequence(
    options: Options, target: Target, inputs: Inputs, starts: Array | None, initial: Mamba3State | None
) -> tuple[Array, Any]:
    if starts is not None:
        if inputs.lengths is not None:
            starts &= real_tokens(inputs.lengths, inputs.v.shape[-3])
        inputs = with_documents(inputs, starts)
    return _with_states(options, target, _share_weights(inputs, inputs.v.ndim - 3), initial)


def run_step(options: Options, target: Target, inputs: Inputs, state: Mamba3State) -> tuple[Array, Mamba3State]:
    nbatch = inputs.v.ndim - 2
    return _step(options, target, *align(nbatch, (_share_weights(inputs, nbatch), state), Step(options)))


def _share_weights(inputs: Inputs, nbatch: int) -> Inputs:
    return inputs._replace(
        weights=jax.tree.map(lambda weight: jax.lax.broadcast_to_rank(weight, nbatch + weight.ndim), inputs.weights)
    )


def _with_states(options: Options, target: Target, inputs: Inputs, initial: Mamba3State | None) -> tuple[Array, Any]:
    if initial is not None:
        inputs = inputs._replace(initial_ssm=states.enter(options, inputs.without_padding(), initial))
    if target.implementation == "xla":
        y, ssm = call_fallback(Forward(options), inputs.v.ndim - 3, inputs)
    else:
        y, ssm = _scan_in_halves(options, target, inputs)
    return y, None if ssm is None else states.leave(options, inputs.without_padding(), initial, ssm)


def _scan_in_halves(options: Options, target: Target, inputs: Inputs) -> Outputs:
    """No product depends on the order of the state's channels, so interleaved pairs can be sorted into two halves."""
    size = inputs.q.shape[-1]
    if options.rotary == "half" or size % 2:
        return _scan(options, target, *align(inputs.v.ndim - 3, (inputs,), Forward(options)))

    def transposed(arrays: Any, *shape: int) -> Any:
        return jax.tree.map(lambda x: x.reshape(*x.shape[:-1], *shape).mT.reshape(x.shape), arrays)

    weights = inputs.weights
    q, k, q_bias, k_bias, ssm = transposed(
        (inputs.q, inputs.k, weights.q_bias, weights.k_bias, inputs.initial_ssm), size // 2, 2
    )
    inputs = inputs._replace(q=q, k=k, weights=weights._replace(q_bias=q_bias, k_bias=k_bias), initial_ssm=ssm)
    y, ssm = _scan_in_halves(dataclasses.replace(options, rotary="half"), target, inputs)
    return Outputs(y, transposed(ssm, 2, size // 2))


def _scan_forward(options: Options, target: Target, inputs: Inputs) -> tuple[Any, Inputs]:
    return Residual.MAMBA3.tag(call(Forward(options), target, inputs.v.ndim - 3, inputs)), inputs


def _scan_backward(options: Options, target: Target, inputs: Inputs, cotangents: Any) -> tuple[Inputs]:
    return (gradients_like(inputs, call(Backward(options), target, inputs.v.ndim - 3, inputs, cotangents)),)


def _scan_tangent(options: Options, _target: Target, inputs: Inputs, tangents: Inputs) -> Outputs:
    return tangents_in_jnp(Forward(options), inputs.v.ndim - 3, (inputs,), (tangents,))


_scan = differentiable(_scan_forward, _scan_backward, static=2, tangent=_scan_tangent)


def _step_forward(options: Options, target: Target, inputs: Inputs, state: Any) -> tuple[Any, Any]:
    outputs, after = Residual.MAMBA3.tag(call(Step(options), target, inputs.v.ndim - 2, inputs, state))
    return (outputs.y, after), (inputs, state)


def _step_backward(options: Options, target: Target, saved: Any, cotangents: Any) -> Any:
    """That of a sequence of one token, in float32 like the step itself."""
    axis = saved[0].v.ndim - 2

    def as_sequence(inputs: Inputs, state: Mamba3State) -> tuple[Array, Mamba3State]:
        tokens = jax.tree.map(lambda x: jnp.expand_dims(x, axis).astype(state.ssm.dtype), inputs._replace(weights=None))
        with_state = dataclasses.replace(options, return_state=True)
        y, after = _with_states(with_state, target, tokens._replace(weights=inputs.weights), state)
        return y.squeeze(axis).astype(inputs.v.dtype), after

    return jax.vjp(as_sequence, *saved)[1](cotangents)


def _step_tangent(options: Options, _target: Target, saved: Any, *tangents: Any) -> Any:
    outputs, after = tangents_in_jnp(Step(options), saved[0].v.ndim - 2, saved, tangents)
    return outputs.y, after


_step = differentiable(_step_forward, _step_backward, static=2, tangent=_step_tangent)
