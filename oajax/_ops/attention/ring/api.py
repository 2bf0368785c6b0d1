"""The ring's public function."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from oajax._ops import checks
from oajax._ops.attention.api import dot_product_attention
from oajax._ops.attention.arguments import Arguments, check_arguments, with_rounded_factors
from oajax._ops.attention.masking.functions import PairDomain
from oajax._ops.attention.operands import Inputs
from oajax._ops.attention.passes import Forward
from oajax._ops.attention.planning.narrowed import narrowed_if_faster
from oajax._ops.attention.ring.rules import RingAttention, Shard, on_ring
from oajax._ops.attention.ring.schedule import Ring
from oajax._ops.scalar.program import UntranslatableError
from oajax._runtime import Implementation, Target, align, unstable
from oajax._runtime.explicit import mesh_axes
from oajax._runtime.notes import without_promise
from oajax._values import brief
from oajax.reference.attention import SegmentIds, Window, on_all_keys
from oajax.reference.pair_functions import MaskFn, ScoreFn

_TOKEN_AXES = {"query": -3, "key": -3, "value": -3, "query_ids": -1, "key_ids": -1}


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
    local_window_size: Window = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    mask_fn: MaskFn | None = None,
    score_fn: ScoreFn | None = None,
    implementation: Implementation = None,
) -> Array:
    """`dot_product_attention` inside `shard_map`, on contiguous shards of the sequence.

    Beside its own keys and values, a device holds two shards of them: the next travels while it works on this one.
    With `is_causal` and T = S, all devices do the same work. Keys go only as far as a static window reaches.

    Args:
        query: This device's `[..., T, N, H]`.
        key: This device's `[..., S, K, H]`.
        value: This device's `[..., S, K, Hv]`.
        axis_name: The mesh axis along which the sequence is sharded, or a tuple of those in the order of its spec.
            It may also name the axis of a `vmap`. Each shard then attends to all keys in one call.
        scale: As for `dot_product_attention`, like the other options. They are the same on every device, and their
            positions count from the start of the whole sequence.
        segment_ids: This device's `[..., T]`, or a pair for queries and keys.
        implementation: As for `softmax`. "xla" gathers all keys and values.

    Returns:
        This device's `[..., T, N, Hv]`.
    """
    target = checks.target("ring_attention", implementation)
    try:
        devices = jax.lax.axis_size(axis_name)
    except (NameError, TypeError):
        raise ValueError(
            f"axis_name must be an axis of an enclosing shard_map or vmap, got {brief(axis_name)}"
        ) from None
    options: dict[str, Any] = {"scale": scale, "is_causal": is_causal, "segment_ids": segment_ids, "softcap": softcap}
    options |= {"precision": precision, "local_window_size": local_window_size, "sinks": sinks}
    options |= {"mask_fn": mask_fn, "score_fn": score_fn}
    given = Arguments(query, key, value, **options, implementation=implementation)
    # The shards of a `vmap` share a device, so gathering moves nothing. A ring could not run there: JAX may trace
    # its backward pass after the `vmap` has ended, when the axis has no name any more.
    if implementation != "xla" and _is_on_the_mesh(axis_name):
        try:
            return attend_on_ring(functools.partial(Ring.of, axis_name, devices), target, given)
        except UntranslatableError:
            pass  # The plain call reports it.
    check_arguments(given)
    return on_all_keys(dot_product_attention, query, key, value, axis_name, **options, implementation=implementation)


def attend_on_ring(ring_of: Callable[..., Ring], target: Target, given: Arguments) -> Array:
    """`ring_of` takes the sizes of a shard and the band, as `Ring.of` does."""
    inputs, options, pairs = check_arguments(given)
    dtype = inputs.query.dtype
    lowest, highest = (bound if offset is None else None for bound, offset in options.band(inputs))
    ring = ring_of(inputs.query.shape[-3], pairs.keys, (lowest, 0 if given.is_causal and highest is None else highest))

    inputs = with_rounded_factors(inputs, given.precision)
    # Beside the device's index, a shared operand gets a varying type too, and so its gradient is summed over the ring.
    device = Inputs(None, None, None, query_length=jax.lax.broadcast_to_rank(ring.device, inputs.nbatch))
    inputs, _ = align(inputs.nbatch, (inputs, device), Forward(options))

    stacks = {
        name: ring.divide(x, axis) for name, axis in _TOKEN_AXES.items() if (x := getattr(inputs, name)) is not None
    }
    queries = Inputs(stacks["query"], None, None, query_ids=stacks.get("query_ids"))
    keys = Inputs(None, stacks["key"], stacks["value"], key_ids=stacks.get("key_ids"))
    block = Inputs(queries.query[0], keys.key[0], keys.value[0])

    programs, capture, closed = _translate(given, block, ring.device)
    options = narrowed_if_faster(dataclasses.replace(options, **programs), target, block)
    shard = Shard(queries, keys, inputs._replace(**dict.fromkeys(stacks)), closed)
    with without_promise("ring_attention", "Gather the keys, and use oajax.dot_product_attention"):
        return ring.join(on_ring(RingAttention(options, target, ring, capture), shard)).astype(dtype)


def _is_on_the_mesh(axis_name: Hashable) -> bool:
    return set(mesh_axes(axis_name)) <= set(jax.sharding.get_abstract_mesh().manual_axes)


def _translate(given: Arguments, block: Inputs, position: Array) -> tuple[dict[str, Any], Any, list[Any]]:
    """The programs of the user's functions, a function that gives what they read in a block, and its closure."""
    programs: dict[str, Any] = {}

    def capture(first_query: Array, first_key: Array) -> dict[str, Any]:
        pairs, captured = PairDomain(block.query, block.key.shape[-3], first_query, first_key), {}
        for name, function in given.functions.items():
            programs[name], captured[name] = pairs.translate(pairs.check(name, function))
        return captured

    if not given.functions:
        return programs, None, []
    return programs, *unstable.without_closure(capture, position, position)
