"""Mamba-3 MIMO (arXiv 2603.15569) as a recurrence over tokens."""

import math
from typing import Annotated, Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from oajax._values import as_number
from oajax.reference._arrays import accumulator, clip_to_int32, with_rank, without_bfloat16

Rotary = Literal["half", "interleaved"]


class Mamba3Weights(NamedTuple):
    """The learned weights of `mamba3_mimo`, for H heads of rank R, state size N and head dim P.

    Attributes:
        q_bias: `[H, R, N]`, added to q before the rotation.
        k_bias: `[H, R, N]`, added to k before the rotation.
        mimo_v: `[H, R, P]`, expands v to R ranks.
        mimo_o: `[H, R, P]`, sums the ranks into the output.
        mimo_z: `[H, R, P]`, expands the gate; needed with `z`.
        skip: `[H]`, the direct path from v to the output.
        norm: `[H, P]`; giving it turns the RMS norm on.
    """

    q_bias: Annotated[Array, "H, R, N"]
    k_bias: Annotated[Array, "H, R, N"]
    mimo_v: Annotated[Array, "H, R, P"]
    mimo_o: Annotated[Array, "H, R, P"]
    mimo_z: Annotated[Array | None, "H, R, P"] = None
    skip: Annotated[Array | None, "H"] = None
    norm: Annotated[Array | None, "H, P"] = None


class Mamba3State(NamedTuple):
    """What Mamba-3 carries from one token to the next, in float32.

    Attributes:
        theta: `[..., H, A]`, the angles. They are meaningful modulo 2π.
        ssm: `[..., H, P, N]`.
        k: `[..., H, R, N]`, the last token's key, biased and rotated.
        v: `[..., H, P]`, the last token's value.
    """

    theta: Annotated[Array, "H, A"]
    ssm: Annotated[Array, "H, P, N"]
    k: Annotated[Array, "H, R, N"]
    v: Annotated[Array, "H, P"]


def mamba3_mimo(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    log_decay: ArrayLike,
    dt: ArrayLike,
    trap_logit: ArrayLike,
    angle_rate: ArrayLike,
    weights: Mamba3Weights,
    *,
    z: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    initial_state: Mamba3State | None = None,
    return_state: bool = False,
    rotary: Rotary = "half",
    eps: float = 1e-5,
    precision: PrecisionLike = None,
    lengths: ArrayLike | None = None,
) -> Any:
    """The definition of `oajax.mamba3_mimo`. Its gradient stores a state per token, so keep inputs small."""
    v = jnp.asarray(v)
    tokens, weights, state = _widen(v, ((q, k, v, log_decay, dt, trap_logit, angle_rate, z), weights, initial_state))
    is_real = jnp.ones_like(v, bool).all((-2, -1)) if lengths is None else real_tokens(lengths, v.shape[-3])
    tokens = without_padding(tokens, is_real)
    state = zero_state(v.sum(-3), tokens[6].shape[-1], weights) if state is None else state
    starts = jnp.broadcast_to(False if segment_ids is None else segment_starts(segment_ids), v.shape[:-2])

    def step(state: Mamba3State, scanned: tuple[Any, Array, Array]) -> tuple[Mamba3State, Array]:
        token, is_start, is_real = scanned
        before = jax.tree.map(lambda x: jnp.where(is_start, 0, x), state)
        y, after = advance(before, token, weights, rotary, eps, precision)
        return jax.tree.map(lambda new, old: jnp.where(is_real, new, old), (after, y), (state, 0))

    def sequence(state: Mamba3State, tokens: Any, starts: Array, is_real: Array) -> tuple[Mamba3State, Array]:
        # Under shard_map, the carry must vary over the devices as the inputs do.
        zero = sum(x.ravel()[:0].sum() for x in jax.tree.leaves((tokens, weights, starts.astype(state.v.dtype))))
        return jax.lax.scan(step, jax.tree.map(lambda x: x + zero, state), (tokens, starts, is_real))

    for _ in v.shape[:-3]:
        sequence = jax.vmap(sequence)
    state, y = sequence(state, tokens, starts, is_real)
    return (y.astype(v.dtype), state) if return_state else y.astype(v.dtype)


def mamba3_step(
    state: Mamba3State | None,
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    log_decay: ArrayLike,
    dt: ArrayLike,
    trap_logit: ArrayLike,
    angle_rate: ArrayLike,
    weights: Mamba3Weights,
    *,
    z: ArrayLike | None = None,
    rotary: Rotary = "half",
    eps: float = 1e-5,
) -> tuple[Array, Mamba3State]:
    """The definition of `oajax.mamba3_step`."""
    v = jnp.asarray(v)
    token, weights, state = _widen(v, ((q, k, v, log_decay, dt, trap_logit, angle_rate, z), weights, state))

    def step(state: Mamba3State, token: Any) -> tuple[Array, Mamba3State]:
        return advance(state, token, weights, rotary, eps, jax.lax.Precision.HIGHEST)

    for _ in v.shape[:-2]:
        step = jax.vmap(step)
    y, state = step(zero_state(v, token[6].shape[-1], weights) if state is None else state, token)
    return y.astype(v.dtype), state


def advance(
    state: Mamba3State, token: Any, weights: Mamba3Weights, rotary: Rotary, eps: float, precision: PrecisionLike
) -> tuple[Array, Mamba3State]:
    """One token of one sequence."""
    q, k, v, log_decay, dt, trap_logit, angle_rate, z = token
    theta = wrap_angle(state.theta + dt[:, None] * angle_rate)
    queries = rotate(spread_groups(q, len(v)) + weights.q_bias, theta[:, None], rotary)
    keys = rotate(spread_groups(k, len(v)) + weights.k_bias, theta[:, None], rotary)

    def update(v: Array, keys: Array, share: Array) -> Array:
        values = ((dt * share)[:, None] * v)[:, None] * weights.mimo_v
        return jnp.einsum("hrp,hrn->hpn", values, keys, precision=without_bfloat16(precision))

    ssm = jnp.exp(log_decay)[:, None, None] * (state.ssm + update(state.v, state.k, jax.nn.sigmoid(-trap_logit)))
    ssm += update(v, keys, jax.nn.sigmoid(trap_logit))
    mixed = jnp.einsum("hrn,hpn->hrp", queries, ssm, precision=without_bfloat16(precision))
    return output_stage(mixed, v[:, None] * weights.mimo_v, z, weights, eps), Mamba3State(theta, ssm, keys, v)


def zero_state(v: Array, angles: int, weights: Mamba3Weights) -> Mamba3State:
    """For one token's `v [..., H, P]`, and sharded like it."""
    (_, rank, size), zeros = weights.k_bias.shape, jnp.zeros_like(v, weights.k_bias.dtype)

    def per_head(*core: int) -> Array:
        return zeros.sum(-1)[(..., *[None] * len(core))] + with_rank(
            jnp.zeros(core, zeros.dtype), v.ndim - 1 + len(core)
        )

    return Mamba3State(per_head(angles), per_head(v.shape[-1], size), per_head(rank, size), zeros)


def segment_starts(segment_ids: ArrayLike) -> Array:
    """Where an id differs from the one before it. The first token continues the initial state."""
    ids = jnp.asarray(segment_ids)
    return ids != jnp.concatenate([ids[..., :1], ids[..., :-1]], -1)


def real_tokens(lengths: ArrayLike, length: int) -> Array:
    """From `[...]` to bools `[..., length]`."""
    lengths = clip_to_int32(lengths)[..., None]
    return with_rank(jnp.arange(length, dtype=jnp.int32), lengths.ndim) < lengths


def without_padding(tokens: Any, is_real: Array) -> Any:
    """Arrays `[..., L, *]` with 0 for the other tokens."""
    return jax.tree.map(lambda x: jnp.where(is_real[(..., *[None] * (x.ndim - is_real.ndim))], x, 0), tokens)


def _widen(like: Array, arrays: Any) -> Any:
    return jax.tree.map(lambda x: jnp.asarray(x, accumulator(like.dtype)), arrays)


def wrap_angle(theta: Array) -> Array:
    """Keeps a running angle near zero, where float32 has its digits."""
    return theta - math.tau * jnp.round(theta / math.tau)


def spread_groups(x: Array, heads: int) -> Array:
    """`[..., R, G, N]` to `[..., H, R, N]`, or for one group to `[..., 1, R, N]`."""
    *batch, rank, groups, size = x.shape
    heads = heads if groups > 1 else 1
    copies = jnp.broadcast_to(jnp.swapaxes(x, -2, -3)[..., None, :, :], (*batch, groups, heads // groups, rank, size))
    return copies.reshape(*batch, heads, rank, size)


def rotate(x: Array, theta: Array, rotary: Rotary) -> Array:
    """Turns the first A pairs of channels of `x [..., N]` by `theta [..., A]`."""
    angles, half = theta.shape[-1], x.shape[-1] // 2
    cos, sin = jnp.cos(theta), jnp.sin(theta)
    if rotary == "half":
        first, second = x[..., :angles], x[..., half : half + angles]
    else:
        first, second = x[..., 0 : 2 * angles : 2], x[..., 1 : 2 * angles : 2]
    first, second = first * cos - second * sin, first * sin + second * cos
    if rotary == "half":
        return jnp.concatenate([first, x[..., angles:half], second, x[..., half + angles :]], -1)
    pairs = jnp.stack([first, second], -1).reshape(*first.shape[:-1], 2 * angles)
    return jnp.concatenate([pairs, x[..., 2 * angles :]], -1)


def output_stage(mixed: Array, values: Array, z: Array | None, weights: Mamba3Weights, eps: float) -> Array:
    """Skip, RMS norm, gate and projection of one token: `[H, R, P]` to `[H, P]`."""
    if weights.skip is not None:
        mixed += weights.skip[:, None, None] * values
    if weights.norm is not None:
        mixed *= jax.lax.rsqrt(jnp.mean(mixed**2, -1, keepdims=True) + as_number(eps)) * weights.norm[:, None]
    if z is not None:
        if weights.mimo_z is None:
            raise ValueError("weights.mimo_z is needed with z")
        mixed *= jax.nn.silu(z[:, None] * weights.mimo_z)
    return (weights.mimo_o * mixed).sum(-2)
