"""Mamba-3 in chunks, in jnp: matrix products within a chunk, and a short scan over the chunks' states."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from oajax._ops.mamba3.operands import Inputs, Options, Outputs
from oajax._runtime import ceil_div
from oajax.reference._arrays import accumulator
from oajax.reference.mamba3 import output_stage, real_tokens, rotate, spread_groups, without_padding, wrap_angle

# Rows are tokens times rank. More of them mean fewer states, and a larger matrix of scores.
_CHUNK_ROWS = 128
_LOWEST_LOG_DECAY = -100.0


def chunked_mamba3(options: Options, inputs: Inputs) -> Outputs:
    """One sequence's output, and its last `ssm` if that is asked for."""
    outputs = _scan(options, inputs.without_padding())
    if inputs.lengths is None:
        return outputs
    return outputs._replace(y=without_padding(outputs.y, real_tokens(inputs.lengths, len(outputs.y))))


def _scan(options: Options, inputs: Inputs) -> Outputs:
    """Axes: c chunk, i and j token, h head, r and s rank, n state, p head channel."""
    weights, (length, heads, dim), rank = inputs.weights, inputs.v.shape, inputs.q.shape[1]
    wide = accumulator(inputs.v.dtype)
    initial = jnp.zeros((heads, dim, inputs.q.shape[-1]), wide) if inputs.initial_ssm is None else inputs.initial_ssm
    if inputs.v.size == 0:
        return Outputs(inputs.v, initial if options.return_state else None)
    operand = wide if inputs.v.dtype == jnp.float16 else inputs.v.dtype  # A state can pass float16's range.
    tokens = min(max(_CHUNK_ROWS // max(rank, 1), 1), length)
    chunks = ceil_div(length, tokens)

    def in_chunks(x: Array) -> Array:
        padding = [(0, chunks * tokens - length)] + [(0, 0)] * (x.ndim - 1)
        return jnp.pad(x.astype(wide), padding).reshape(chunks, tokens, *x.shape[1:])

    def product(subscripts: str, left: Array, right: Array) -> Array:
        factors = left.astype(operand), right.astype(operand)
        return jnp.einsum(subscripts, *factors, precision=options.precision, preferred_element_type=wide)

    def biased() -> list[Array]:
        pairs = (inputs.q, weights.q_bias), (inputs.k, weights.k_bias)
        return [spread_groups(in_chunks(x), heads) + bias[None, None] for x, bias in pairs]

    queries, keys = biased()
    values = in_chunks(inputs.v)[..., None, :] * weights.mimo_v[None, None]
    # No angle changes a token's scores with itself. Their gradients would cancel only up to the rounding of the
    # factors, and under a strong decay that remainder would swamp the angles' true gradient.
    rounds = operand != wide or options.precision != jax.lax.Precision.HIGHEST
    unturned = jax.checkpoint(lambda: product("cihrn,cihsn->chirs", *biased()))() if rounds and inputs.angles else None
    if inputs.angles:
        theta = _running_angle(in_chunks(inputs.dt[..., None] * inputs.angle_rate))[..., None, :]
        queries, keys = (rotate(x, theta, options.rotary) for x in (queries, keys))

    gamma, delta = (inputs.dt * jax.nn.sigmoid(logit) for logit in (inputs.trap_logit, -inputs.trap_logit))
    own, onward = in_chunks(gamma), in_chunks(gamma + jnp.pad(delta[1:], [(0, 1), (0, 0)]))
    log_decay = in_chunks(jnp.maximum(inputs.log_decay, _LOWEST_LOG_DECAY))
    # Each pair's decay is summed on its own: a difference of running sums loses its digits after a strong decay.
    later = jnp.tri(tokens, k=-1, dtype=bool)[None, :, :, None]
    decay = jnp.exp(jnp.cumsum(jnp.where(later, log_decay[:, :, None], 0), axis=1))
    same = jnp.eye(tokens, dtype=bool)[None, :, :, None]
    pair_weights = jnp.where(later, decay * onward[:, None], jnp.where(same, own[:, None], 0))
    since = jnp.exp(jnp.cumsum(log_decay, axis=1))

    scores = product("cihrn,cjhsn->chirjs", queries, keys)
    if unturned is not None:
        scores = jnp.where(same[:, None, :, None], unturned[..., None, :], scores)
    scores *= jnp.moveaxis(pair_weights, 3, 1)[:, :, :, None, :, None]
    updates = product("cjhsp,cjhsn->chpn", values * (decay[:, -1] * onward)[..., None, None], keys)
    final, states = _states_before(initial, since[:, -1, :, None, None], updates)
    mixed = product("chirjs,cjhsp->cihrp", scores, values)
    mixed += product("cihrn,chpn->cihrp", queries, states) * since[..., None, None]

    mixed, values = (x.reshape(chunks * tokens, heads, rank, dim)[:length] for x in (mixed, values))
    z = None if inputs.z is None else inputs.z.astype(wide)
    finish = functools.partial(output_stage, weights=weights, eps=options.eps)
    y = jax.vmap(finish)(mixed, values, z).astype(inputs.v.dtype)
    return Outputs(y, final if options.return_state else None)


def _running_angle(turns: Array) -> Array:
    within = jnp.cumsum(turns, axis=1)
    totals = within[:, -1:]
    _, before = jax.lax.scan(lambda theta, total: (wrap_angle(theta + total), theta), jnp.zeros_like(totals[0]), totals)
    return before + within


def _states_before(initial: Array, decays: Array, updates: Array) -> tuple[Array, Array]:
    def step(state: Array, chunk: tuple[Array, Array]) -> tuple[Array, Array]:
        return chunk[0] * state + chunk[1], state

    return jax.lax.scan(step, initial + jnp.zeros_like(updates[0]), (decays, updates))
