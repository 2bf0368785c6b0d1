"""Attention over a sequence that is sharded along a mesh axis. Keys and values go round the ring of devices."""

import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from oajax import reference
from oajax._ops import checks
from oajax._ops.attention import remainders
from oajax._ops.attention.api import dot_product_attention
from oajax._ops.attention.arguments import Arguments, check_arguments, with_rounded_factors
from oajax._ops.attention.fallbacks import EMPTY, exp2_rate, unpack_rows
from oajax._ops.attention.float16 import dlogit_bounds, largest_value, scales_within
from oajax._ops.attention.gradients import scale_gradient
from oajax._ops.attention.masking.segments import with_id_ranges
from oajax._ops.attention.operands import Cotangents, Inputs, Options, Outputs
from oajax._ops.attention.passes import Backward, Forward
from oajax._ops.attention.planning.narrowed import narrowed_if_faster
from oajax._ops.residuals import Residual
from oajax._ops.sums import gradients_like
from oajax._runtime import Implementation, Target, align, call, differentiable, push_through
from oajax._runtime.notes import without_promise
from oajax._values import brief
from oajax.reference._arrays import accumulator
from oajax.reference.attention import SegmentIds, on_all_keys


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
        axis_name: The mesh axis along which the sequence is sharded. It may also name the axis of a `vmap`, whose
            shards then all read the keys in place.
        scale: As for `dot_product_attention`, like `is_causal` and `precision`.
        segment_ids: This device's `[..., T]`, or a pair for queries and keys.
        implementation: As for `softmax`. "xla" gathers all keys and values.

    Returns:
        This device's `[..., T, N, Hv]`.
    """
    target = checks.target("ring_attention", implementation)
    try:
        index = jax.lax.axis_index(axis_name)
    except (NameError, TypeError):
        raise ValueError(
            f"axis_name must be an axis of an enclosing shard_map or vmap, got {brief(axis_name)}"
        ) from None
    keywords: dict[str, Any] = {
        "scale": scale,
        "is_causal": is_causal,
        "segment_ids": segment_ids,
        "precision": precision,
    }
    inputs, options, _ = check_arguments(Arguments(query, key, value, query_offset=index, **keywords))
    if implementation == "xla":
        return reference.ring_attention(query, key, value, axis_name=axis_name, **keywords)
    if not _is_on_the_mesh(axis_name):
        # The shards of a `vmap` share a device, so gathering moves nothing. A ring could not run there: JAX may trace
        # its backward pass after the `vmap` has ended, when the axis has no name any more.
        return on_all_keys(
            dot_product_attention, query, key, value, axis_name, **keywords, implementation=implementation
        )
    inputs = inputs._replace(highest_offset=jax.lax.broadcast_to_rank(index, inputs.nbatch))
    (factors,) = align(inputs.nbatch, (with_rounded_factors(inputs, precision),), Forward(options))
    with without_promise("ring_attention", "Gather the keys, and use oajax.dot_product_attention"):
        out = _ring(narrowed_if_faster(options, target, factors), target, axis_name, factors)
    return out.astype(inputs.query.dtype)


def _is_on_the_mesh(axis_name: Hashable) -> bool:
    names = axis_name if isinstance(axis_name, tuple | list) else (axis_name,)
    return set(names) <= set(jax.sharding.get_abstract_mesh().manual_axes)


def _forward(options: Options, target: Target, axis_name: Hashable, inputs: Inputs) -> tuple[Array, Any]:
    """`inputs.highest_offset` is this device's index."""
    inputs = with_id_ranges(inputs)
    dtype = inputs.query.dtype

    def attend(shard: Inputs) -> Outputs:
        partial = call(Forward(options, with_anchors=True, with_remainders=True), target, inputs.nbatch, shard)
        out = partial.out if partial.remainders is None else remainders.restore(partial.out, partial.remainders)
        return Outputs(out, partial.statistics, centres=_anchor_keys(shard.key, partial.anchors))

    whole = _go_round(axis_name, inputs, attend, functools.partial(_merge, exp2_rate(options, inputs)))
    if dtype.itemsize == 2:
        whole = whole._replace(out=whole.out.astype(dtype), remainders=remainders.encode(whole.out, dtype))
    whole = Residual.ATTENTION.tag(whole)
    return whole.out, (inputs, whole)


def _backward(options: Options, target: Target, axis_name: Hashable, saved: Any, dout: Array) -> tuple[Inputs]:
    inputs, outputs = saved
    cotangents = Cotangents(dout)
    if dout.dtype == jnp.float16:
        largest = jax.lax.pmax(largest_value(inputs.value), axis_name)
        inputs = inputs._replace(loss_scales=scales_within(dlogit_bounds(options, inputs, cotangents, largest)))

    def differentiate(shard: Inputs) -> tuple[Any, Any]:
        found = call(Backward(options), target, inputs.nbatch, shard, outputs, cotangents)
        dquery, dkey, dvalue = (x.astype(accumulator(x.dtype)) for x in (found.dquery, found.dkey, found.dvalue))
        return (dquery, None if inputs.scale is None else scale_gradient(found)), (dkey, dvalue)

    def add(totals: Any, partials: Any) -> Any:
        """The gradients of keys and values follow their shard, one step behind."""
        return jax.tree.map(jnp.add, (totals[0], _pass_on(axis_name, totals[1])), partials)

    (dquery, dscale), travelled = _go_round(axis_name, inputs, differentiate, add)
    dkey, dvalue = _pass_on(axis_name, travelled)
    return (gradients_like(inputs, Inputs(query=dquery, key=dkey, value=dvalue, scale=dscale)),)


def _tangent(options: Options, target: Target, axis_name: Hashable, saved: Any, tangents: Inputs) -> Array:
    """It goes round the ring again, with the tangent of each shard's forward pass."""
    return push_through(lambda inputs: _forward(options, target, axis_name, inputs)[0], saved[:1], (tangents,))


_ring = differentiable(_forward, _backward, static=3, tangent=_tangent)


def _go_round(axis_name: Hashable, inputs: Inputs, visit: Any, join: Any) -> Any:
    """Joins `visit(inputs with one device's keys)` over all devices."""
    devices, queries, keys = jax.lax.axis_size(axis_name), inputs.query.shape[-3], inputs.key.shape[-3]

    def at(step: Any, shard: Any) -> Any:
        offset = inputs.highest_offset * queries - (inputs.highest_offset - step) % devices * keys
        return visit(inputs._replace(**shard, highest_offset=offset))

    def advance(carry: Any, step: Array) -> tuple[Any, None]:
        total, shard = carry
        upcoming = _pass_on(axis_name, shard)  # Nothing in this step waits for it.
        return (join(total, at(step, shard)), upcoming), None

    own = {"key": inputs.key, "value": inputs.value, "key_ids": inputs.key_ids, "key_ranges": inputs.key_ranges}
    start = (at(0, own), _pass_on(axis_name, own))
    return jax.lax.scan(advance, start, jnp.arange(1, devices, dtype=jnp.int32))[0][0]


def _pass_on(axis_name: Hashable, arrays: Any) -> Any:
    devices = jax.lax.axis_size(axis_name)
    return jax.lax.ppermute(arrays, axis_name, [(device, (device + 1) % devices) for device in range(devices)])


def _anchor_keys(key: Array, anchors: Array) -> Array:
    """`[..., T, N, H]` from anchors `[..., K, T, G]`, and 0 for a row that has none."""
    *batch, key_heads, queries, group = anchors.shape
    by_key_head = jnp.moveaxis(anchors, -3, -1).reshape(*batch, queries * group, key_heads, 1)
    found = jnp.where(by_key_head < 0, 0, jnp.take_along_axis(jax.lax.stop_gradient(key), by_key_head, -3, "clip"))
    found = jnp.swapaxes(found.reshape(*batch, queries, group, key_heads, key.shape[-1]), -3, -2)
    return found.reshape(*batch, queries, key_heads * group, key.shape[-1])


def _merge(rate: Array, first: Outputs, second: Outputs) -> Outputs:
    """Keeps each row's shift and log2 total apart, as the kernels do: their sum would lose the total's digits."""
    outs, statistics = jnp.stack([first.out, second.out]), jnp.stack([first.statistics, second.statistics])
    shifts, log_totals = jnp.unstack(statistics, axis=-1)
    has_keys = log_totals != EMPTY
    shift = jnp.where(has_keys.any(0), jnp.where(has_keys, shifts, -jnp.inf).max(0), 0)
    weights = jnp.exp2(
        jnp.where(
            has_keys, (shifts - shift[None]) * jax.lax.broadcast_to_rank(rate, shifts.ndim) + log_totals, -jnp.inf
        )
    )
    total = jnp.where(has_keys.any(0), weights.sum(0), 1)
    out = (outs * unpack_rows(weights / total[None])[..., None]).sum(0)
    centres = jnp.where(unpack_rows(weights[1] > weights[0])[..., None], second.centres, first.centres)
    return Outputs(out, jnp.stack([shift, jnp.where(has_keys.any(0), jnp.log2(total), EMPTY)], -1), centres=centres)
