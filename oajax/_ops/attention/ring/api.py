"""The ring's public function."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from oajax._ops import checks
from oajax._ops.attention.api import dot_product_attention
from oajax._ops.attention.arguments import Arguments, check_arguments, with_rounded_factors
from oajax._ops.attention.masking.functions import PairDomain
from oajax._ops.attention.operands import Inputs, Options
from oajax._ops.attention.passes import Forward
from oajax._ops.attention.planning.narrowed import narrowed_if_faster
from oajax._ops.attention.ring.rules import RingAttention, Shard, on_ring
from oajax._ops.attention.ring.schedule import BalancedRing, Block, Ring, Run, choose_ring, position
from oajax._ops.scalar.program import UntranslatableError
from oajax._runtime import Implementation, Target, align, unstable
from oajax._runtime.explicit import mesh_axes
from oajax._runtime.notes import without_promise
from oajax._values import brief
from oajax.reference.attention import SegmentIds, Window, add_within, clear_unused_keys, on_all_keys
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
            return attend_on_ring(functools.partial(choose_ring, axis_name, devices), target, given)
        except UntranslatableError:
            pass  # The plain call reports it.
    check_arguments(given)
    return on_all_keys(dot_product_attention, query, key, value, axis_name, **options, implementation=implementation)


def attend_on_ring(ring_of: Callable[..., Ring], target: Target, given: Arguments) -> Array:
    """`ring_of` takes the sizes of a shard and the band, as `choose_ring` does."""
    inputs, options, pairs = check_arguments(given)
    dtype = inputs.query.dtype
    lowest, highest = (bound if offset is None else None for bound, offset in options.band(inputs))
    ring = ring_of(inputs.query.shape[-3], pairs.keys, (lowest, 0 if given.is_causal and highest is None else highest))

    functions = given.functions
    for name, function in functions.items():  # Errors then name the user's own function.
        pairs.check(name, function)
    if isinstance(ring, BalancedRing) and given.local_window_size is not None:
        functions["mask_fn"], options, inputs = _window_as_mask_fn(given.mask_fn, options, inputs, ring)
    programs, capture, closed = _translate(functions, pairs, ring.own_blocks()[0])

    inputs = with_rounded_factors(inputs, given.precision)
    # Beside the device's index, a shared operand gets a varying type too, and so its gradient is summed over the ring.
    device = Inputs(None, None, None, query_length=jax.lax.broadcast_to_rank(ring.device, inputs.nbatch))
    inputs, _ = align(inputs.nbatch, (inputs, device), Forward(options))
    for name, axis in _TOKEN_AXES.items():
        if (x := getattr(inputs, name)) is not None:
            inputs = inputs._replace(**{name: ring.arrange(x, axis, is_query=name.startswith("query"))})  # type: ignore[arg-type]

    options = narrowed_if_faster(dataclasses.replace(options, **programs), target, inputs)
    with without_promise("ring_attention", "Gather the keys, and use oajax.dot_product_attention"):
        out = on_ring(RingAttention(options, target, ring, capture), Shard(inputs, closed))
    return ring.restore(out).astype(dtype)


def _is_on_the_mesh(axis_name: Hashable) -> bool:
    return set(mesh_axes(axis_name)) <= set(jax.sharding.get_abstract_mesh().manual_axes)


def _window_as_mask_fn(
    mask_fn: MaskFn | None, options: Options, inputs: Inputs, ring: Ring
) -> tuple[MaskFn, Options, Inputs]:
    """The kernels' own window needs tokens whose positions follow each other. They keep only the causal mask."""
    length = ring.devices * ring.keys
    lowest, highest = (
        unbounded if bound is None else jnp.reshape(add_within(offset, bound, length), ())
        for (bound, offset), unbounded in zip(options.band(inputs), (-length, length), strict=True)
    )

    def in_window(b: Array, n: Array, i: Array, j: Array) -> Array:
        return (j - i >= lowest) & (j - i <= highest) & (mask_fn is None or mask_fn(b, n, i, j))

    # What a window hides from every query may hold NaN, which a `mask_fn` would let through.
    band = options.band(options.moved(inputs, -ring.device * ring.keys))
    key, value = (clear_unused_keys(x, length, (None, None), band) for x in (inputs.key, inputs.value))
    inputs = inputs._replace(key=key, value=value, lowest_offset=None, highest_offset=None)
    return in_window, dataclasses.replace(options, diagonals=(None, 0)), inputs


def _translate(functions: dict[str, Any], pairs: PairDomain, block: Block) -> tuple[dict[str, Any], Any, list[Any]]:
    """The programs of the functions, a function that gives what they read in any block, and its closure."""
    programs: dict[str, Any] = {}

    def capture(queries: tuple[Run, ...], keys: tuple[Run, ...]) -> dict[str, Any]:
        def in_memory(function: Any, *arguments: Array) -> Any:
            *others, i, j = arguments
            return function(*others, position(queries, i), position(keys, j))

        captured = {}
        for name, function in functions.items():
            programs[name], captured[name] = pairs.translate(pairs.check(name, functools.partial(in_memory, function)))
        return captured

    if not functions:
        return programs, None, []
    return programs, *unstable.without_closure(capture, block.queries, block.keys)
