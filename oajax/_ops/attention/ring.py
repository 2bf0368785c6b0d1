"""Attention over a sequence that is sharded along a mesh axis. Keys and values go round the ring of devices."""

import functools
import math
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from oajax import reference
from oajax._ops.attention.arguments import Inputs, Options, check_arguments
from oajax._ops.attention.gradients import RESIDUAL_NAME
from oajax._ops.attention.kernels import Backward, Forward
from oajax._ops.attention.twins import unpack_rows
from oajax._ops.sums import sum_to
from oajax._runtime import Implementation, Target, align, call, current_target
from oajax.reference._arrays import accumulator
from oajax.reference.attention import SegmentIds


def ring_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    axis_name: Hashable,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    segment_ids: SegmentIds = None,
    precision: PrecisionLike = None,
    implementation: Implementation = None,
) -> Array:
    """`dot_product_attention` inside `shard_map`, on contiguous shards of the sequence.

    A device holds two shards of keys and values at a time, in both passes: the next travels while it works on this one.

    Args:
        query: This device's `[..., T, N, H]`.
        key: This device's `[..., S, K, H]`.
        value: This device's `[..., S, K, Hv]`.
        axis_name: The mesh axis along which the sequence is sharded.
        scale: As for `dot_product_attention`, like `is_causal` and `precision`.
        segment_ids: This device's `[..., T]`, or a pair for queries and keys.
        implementation: As for `softmax`. "xla" gathers all keys and values.

    Returns:
        This device's `[..., T, N, Hv]`.
    """
    target = current_target(implementation)
    try:
        index = jax.lax.axis_index(axis_name)
    except NameError:
        raise ValueError(f"axis_name must be an axis of an enclosing shard_map, got {axis_name!r}") from None
    inputs, options = check_arguments(
        (query, key, value), None, None, scale, is_causal, (None, None), None, segment_ids, index, None, None, precision
    )
    if implementation == "xla":
        others: dict[str, Any] = {
            "scale": scale,
            "is_causal": is_causal,
            "segment_ids": segment_ids,
            "precision": precision,
        }
        return reference.ring_attention(query, key, value, axis_name=axis_name, **others)
    return _ring(options, target, axis_name, *align(inputs.query.ndim - 3, (inputs,), Forward(options)))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _ring(options: Options, target: Target, axis_name: Hashable, inputs: Inputs) -> Array:
    """`inputs.query_offset` is this device's index."""
    return _forward(options, target, axis_name, inputs)[0]


def _forward(options: Options, target: Target, axis_name: Hashable, inputs: Inputs) -> tuple[Array, Any]:
    def attend(shard: Inputs) -> tuple[Array, Array]:
        out, statistics = call(Forward(options), target, inputs.query.ndim - 3, shard)
        return out.astype(statistics.dtype), statistics

    rate = (options.logit_unit(inputs) or 1) * math.log2(math.e)
    out, statistics = _go_round(axis_name, inputs, attend, functools.partial(_merge, rate))
    out, statistics = (checkpoint_name(x, RESIDUAL_NAME) for x in (out.astype(inputs.query.dtype), statistics))
    return out, (inputs, out, statistics)


def _backward(options: Options, target: Target, axis_name: Hashable, saved: Any, dout: Array) -> tuple[Inputs]:
    inputs, out, statistics = saved

    def differentiate(shard: Inputs) -> tuple[Any, Any]:
        kernel = Backward(options, has_all_keys=False)
        *gradients, terms = call(kernel, target, out.ndim - 3, shard, out, statistics, dout, None)
        dquery, dkey, dvalue = (x.astype(accumulator(x.dtype)) for x in gradients)
        return (dquery, None if inputs.scale is None else terms[..., 3].sum((-3, -2, -1))), (dkey, dvalue)

    def add(sums: Any, parts: Any) -> Any:
        """The gradients of keys and values follow their shard, one step behind."""
        return jax.tree.map(jnp.add, (sums[0], _pass_on(axis_name, sums[1])), parts)

    (dquery, dscale), travelled = _go_round(axis_name, inputs, differentiate, add)
    nothing = Inputs._make([None] * len(inputs))
    dkey, dvalue = _pass_on(axis_name, travelled)
    gradients = nothing._replace(query=dquery, key=dkey, value=dvalue, scale=dscale)
    return (Inputs._make(None if x is None else sum_to(x, like) for x, like in zip(gradients, inputs, strict=True)),)


_ring.defvjp(_forward, _backward)


def _go_round(axis_name: Hashable, inputs: Inputs, visit: Any, join: Any) -> Any:
    """Joins `visit(inputs with one device's keys)` over all devices."""
    devices, queries, keys = jax.lax.axis_size(axis_name), inputs.query.shape[-3], inputs.key.shape[-3]

    def at(step: Any, shard: Any) -> Any:
        offset = inputs.query_offset * queries - (inputs.query_offset - step) % devices * keys
        return visit(inputs._replace(key=shard[0], value=shard[1], key_ids=shard[2], query_offset=offset))

    def advance(carry: Any, step: Array) -> tuple[Any, None]:
        total, shard = carry
        upcoming = _pass_on(axis_name, shard)  # Nothing in this step waits for it.
        return (join(total, at(step, shard)), upcoming), None

    own = (inputs.key, inputs.value, inputs.key_ids)
    start = (at(0, own), _pass_on(axis_name, own))
    return jax.lax.scan(advance, start, jnp.arange(1, devices, dtype=jnp.int32))[0][0]


def _pass_on(axis_name: Hashable, arrays: Any) -> Any:
    devices = jax.lax.axis_size(axis_name)
    return jax.lax.ppermute(arrays, axis_name, [(device, (device + 1) % devices) for device in range(devices)])


def _merge(rate: float, *parts: tuple[Array, Array]) -> tuple[Array, Array]:
    """Keeps each row's shift and log2 total apart, as the kernels do: their sum would lose the total's digits."""
    outs, statistics = (jnp.stack(column) for column in zip(*parts, strict=True))
    shifts, log_totals = jnp.unstack(statistics, axis=-1)
    has_keys = log_totals != jnp.inf
    shift = jnp.where(has_keys.any(0), jnp.where(has_keys, shifts, -jnp.inf).max(0), 0)
    weights = jnp.exp2(jnp.where(has_keys, (shifts - shift[None]) * rate + log_totals, -jnp.inf))
    total = jnp.where(has_keys.any(0), weights.sum(0), 1)
    out = (outs * unpack_rows(weights / total[None])[..., None]).sum(0)
    return out, jnp.stack([shift, jnp.where(has_keys.any(0), jnp.log2(total), jnp.inf)], -1)
