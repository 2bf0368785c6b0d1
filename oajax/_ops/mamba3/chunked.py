"""Mamba-3 in chunks, in jnp: matrix products within a chunk, and a short scan over the chunks' states."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from oajax._ops.mamba3.documents import isolated
from oajax._ops.mamba3.operands import Inputs, Options, Outputs
from oajax._runtime import ceil_div
from oajax.reference._arrays import accumulator
from oajax.reference.mamba3 import output_stage, real_tokens, rotate, spread_groups, without_padding, wrap_angle

# Rows are tokens times rank. More of them mean fewer states, and a larger matrix of scores.
_CHUNK_ROWS = 128
_LOWEST_LOG_DECAY = -100.0


def chunked_mamba3(options: Options, inputs: Inputs) -> Outputs:
    """One sequence's output, and its last `ssm` if that is asked for."""
    scan, real = functools.partial(_scan, options), inputs.without_padding()
    outputs = scan(real) if inputs.document_starts is None or inputs.v.size == 0 else isolated(scan, real)
    if inputs.lengths is None:
        return outputs
    return outputs._replace(y=without_padding(outputs.y, real_tokens(inputs.lengths, len(outputs.y))))


def _scan(options: Options, inputs: Inputs) -> Outputs:
    """Axes: t token, c chunk, i and j token in it, h head, r and s rank, n state, p head channel."""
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

    def by_token(x: Array) -> Array:
        return x.reshape(chunks * tokens, *x.shape[2:])[:length]

    def product(subscripts: str, left: Array, right: Array) -> Array:
        factors = left.astype(operand), right.astype(operand)
        return jnp.einsum(subscripts, *factors, precision=options.precision, preferred_element_type=wide)

    def wide_product(subscripts: str, left: Array, right: Array) -> Array:
        """Of factors that are rounded already. Unlike `product`, it does not round their gradients."""
        return jnp.einsum(subscripts, left, right, precision=options.precision)

    def rounded(x: Array) -> Array:
        """XLA may drop a cast to bfloat16 and back."""
        return x if operand == wide else jax.lax.reduce_precision(x, 8, 7)

    def turned(x: Array, theta: Array) -> Array:
        return rotate(x, theta[..., None, :], options.rotary) if inputs.angles else x

    def biased() -> list[Array]:
        pairs = (inputs.q, weights.q_bias), (inputs.k, weights.k_bias)
        return [spread_groups(in_chunks(x), heads) + bias[None, None] for x, bias in pairs]

    # The gradient of a turn is a sum over the later tokens, in which the terms of a query and a key cancel. They do so
    # only for the factors as they were rounded. So the gradient goes to `drift`, an angle of 0 that turns them after
    # the rounding. It starts again in each chunk, so that no error gathers along the sequence.
    turns = in_chunks(inputs.dt[..., None] * inputs.angle_rate)
    theta = _running_angle(jax.lax.stop_gradient(turns))
    zeros = turns - jax.lax.stop_gradient(turns)
    drift = jnp.cumsum(zeros, axis=1)
    drifted = jax.checkpoint(lambda x, drift: turned(x.astype(wide), drift))
    queries, keys = (drifted(rounded(turned(x, theta)).astype(operand), drift) for x in biased())
    values = rounded(in_chunks(inputs.v)[..., None, :] * weights.mimo_v[None, None])

    gamma, delta = (inputs.dt * jax.nn.sigmoid(logit) for logit in (inputs.trap_logit, -inputs.trap_logit))
    onward = in_chunks(gamma + jnp.pad(delta[1:], [(0, 1), (0, 0)]))
    log_decay = in_chunks(jnp.maximum(inputs.log_decay, _LOWEST_LOG_DECAY))
    # Each pair's decay is summed on its own: a difference of running sums loses its digits after a strong decay.
    later = jnp.tri(tokens, k=-1, dtype=bool)[None, :, :, None]
    decay = jnp.exp(jnp.cumsum(jnp.where(later, log_decay[:, :, None], 0), axis=1))
    # Where products round, a token's own pairs stay apart. Their terms cancel in the gradient of the angles, and under
    # the norm in those of q and k. Under a strong decay, what rounding left of them would swamp the true gradients.
    rounds = operand != wide or options.precision != jax.lax.Precision.HIGHEST
    same = jnp.eye(tokens, dtype=bool)[None, :, :, None]
    own = 0 if rounds else jnp.where(same, in_chunks(gamma)[:, None], 0)
    pair_weights = jnp.where(later, decay * onward[:, None], own)
    since = jnp.exp(jnp.cumsum(log_decay, axis=1))

    def carry(state: Array, chunk: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        decay, update, drift = chunk
        return turned(decay * state + update, -drift), state

    written = rounded(values * (decay[:, -1] * onward)[..., None, None])
    updates = wide_product("cjhsp,cjhsn->chpn", written, keys)
    initial += jnp.zeros_like(updates[0])
    final, states = jax.lax.scan(carry, initial, (since[:, -1, :, None, None], updates, drift[:, -1]))
    if (starts := inputs.document_starts) is not None:  # states.py says why the earlier turns count as constants.
        zeros = without_padding(zeros, in_chunks(starts == starts[-1]) > 0)
    final = turned(final, zeros.sum((0, 1)))

    scores = wide_product("cihrn,cjhsn->chirjs", queries, keys)
    scores *= jnp.moveaxis(pair_weights, 3, 1)[:, :, :, None, :, None]
    mixed = product("chirjs,cjhsp->cihrp", scores, values)
    mixed += product("cihrn,chpn->cihrp", queries, states) * since[..., None, None]
    mixed, values = by_token(mixed), by_token(values)
    if rounds:
        own_scores = jax.checkpoint(lambda: product("thrn,thsn->thrs", *map(by_token, biased())))()
        own_scores *= gamma[..., None, None]
        mixed += sum(own_scores[..., other, None] * values[:, :, None, other] for other in range(rank))

    z = None if inputs.z is None else inputs.z.astype(wide)
    finish = functools.partial(output_stage, weights=weights, eps=options.eps)
    y = jax.vmap(finish)(mixed, values, z).astype(inputs.v.dtype)
    return Outputs(y, final if options.return_state else None)


def _running_angle(turns: Array) -> Array:
    within = jnp.cumsum(turns, axis=1)
    totals = within[:, -1:]
    _, before = jax.lax.scan(lambda theta, total: (wrap_angle(theta + total), theta), jnp.zeros_like(totals[0]), totals)
    return before + within
