"""Between a `Mamba3State` and the one matrix that a scan carries.

Only differences of angles affect the output. So a scan starts θ at 0 and never resets it, and states are turned
into and out of that frame here. These arrays do not grow with the length, and ordinary autodiff serves them.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array

from oajax._ops.mamba3.documents import with_stand_ins
from oajax._ops.mamba3.operands import Inputs, Options
from oajax.reference._arrays import ANY_ORDER
from oajax.reference.mamba3 import Mamba3State, rotate, spread_groups, without_padding, wrap_angle

_PHASE_PER_RADIAN = 2**32 / math.tau


def enter(options: Options, inputs: Inputs, state: Mamba3State) -> Array:
    """The state with the last token's trapezoid term, which waits for the next token's dt."""
    delta = inputs.dt[..., 0, :] * jax.nn.sigmoid(-inputs.trap_logit[..., 0, :])
    values = (delta[..., None] * state.v)[..., None, :] * inputs.weights.mimo_v
    ssm = state.ssm + (values[..., None] * state.k[..., None, :]).sum(-3)
    return rotate(ssm, -state.theta[..., None, :], options.rotary)


def leave(options: Options, inputs: Inputs, initial: Mamba3State | None, ssm: Array) -> Mamba3State:
    lengths = inputs.lengths
    # From the scan's frame to that of the last segment, which starts at 0 or from the initial state.
    offset = theta = jnp.zeros((*ssm.shape[:-2], 0), ssm.dtype)
    if inputs.angles:
        if inputs.document_starts is None:
            theta = _total_angle(inputs.dt[..., None] * inputs.angle_rate)
            offset = jnp.zeros_like(theta) if initial is None else initial.theta
            theta += offset
        else:
            theta, offset = _angles_of_last_document(inputs, 0 if initial is None else initial.theta)
        theta = wrap_angle(theta)
    k, v = (_last_token(x, ssm.ndim - 3, lengths).astype(ssm.dtype) for x in (inputs.k, inputs.v))
    keys = spread_groups(k, ssm.shape[-3]) + inputs.weights.k_bias
    state = Mamba3State(
        theta,
        rotate(ssm, offset[..., None, :], options.rotary),
        rotate(keys, theta[..., None, :], options.rotary),
        v,
    )
    if lengths is None:
        return state

    def unless_empty(new: Array, old: Array | int = 0) -> Array:
        return jnp.where(lengths[(..., *[None] * (new.ndim - lengths.ndim))] > 0, new, old)

    return jax.tree.map(unless_empty, state) if initial is None else jax.tree.map(unless_empty, state, initial)


def _angles_of_last_document(inputs: Inputs, initial: Array | int) -> tuple[Array, Array]:
    """Its final θ, and its offset from the scan's frame.

    The turns of earlier documents move that frame, and the offset moves it back. Both count them as constants, so that
    no cotangent of the final state reaches them.
    """
    starts = inputs.document_starts
    is_last = starts == starts[..., -1:]
    is_only = starts[..., -1:, None] == 0

    def total(inputs: Inputs, counts: Array) -> Array:
        dt, angle_rate = without_padding((inputs.dt, inputs.angle_rate), counts)
        return _total_angle(dt[..., None] * angle_rate)

    earlier = jax.lax.stop_gradient(total(with_stand_ins(inputs), ~is_last))
    return total(inputs, is_last) + jnp.where(is_only, initial, 0), jnp.where(is_only, initial, -earlier)


def _last_token(x: Array, axis: int, lengths: Array | None) -> Array:
    if lengths is None:
        return jax.lax.index_in_dim(x, -1, axis, keepdims=False)
    last = jnp.maximum(lengths - 1, 0)[(..., *[None] * (x.ndim - axis))]
    return jnp.take_along_axis(x, last, axis, mode="promise_in_bounds").squeeze(axis)


def _total_angle(turns: Array) -> Array:
    """The sum of `[..., L, H, A]` over L, modulo 2π. In float32 it wraps in fixed point, as the kernels' does."""
    if turns.dtype != jnp.float32:
        return wrap_angle(turns.sum(-3))
    with jax.named_scope(ANY_ORDER):  # It gives only the derivative.
        plain = turns.sum(-3)
    phases = jax.lax.stop_gradient(turns) * _PHASE_PER_RADIAN
    phases -= 2.0**32 * jnp.round(phases / 2.0**32)
    exact = jnp.round(phases).astype(jnp.int32).sum(-3, dtype=jnp.int32).astype(jnp.float32) / _PHASE_PER_RADIAN
    return exact + (plain - jax.lax.stop_gradient(plain))
