"""Checks attention's arguments, and sorts them into arrays and static options."""

import dataclasses
import numbers
import warnings
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import PrecisionLike

from oajax._ops import checks
from oajax._ops.attention.masking.functions import PairDomain
from oajax._ops.attention.operands import Inputs, Options
from oajax._ops.rounding import may_round, repays_rounding, rounded_if
from oajax._ops.tensor_cores import resolve_precision
from oajax._runtime import Implementation, is_batch_invariant
from oajax._runtime.declarations import axes_of, letter, may_be_shared
from oajax._runtime.unstable import is_traced
from oajax._values import as_number, brief
from oajax.reference import dropout
from oajax.reference._arrays import accumulator, clip_to_int32, rounded_like
from oajax.reference.attention import AttentionArguments, default_scale, diagonals


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Arguments(AttentionArguments):
    implementation: Implementation | Literal["cudnn"] = None

    @property
    def functions(self) -> dict[str, Any]:
        """Those of `mask_fn` and `score_fn` that are given."""
        return {name: x for name in ("mask_fn", "score_fn") if (x := getattr(self, name)) is not None}


def check_arguments(given: Arguments) -> tuple[Inputs, Options, PairDomain]:
    """`mask_fn` and `score_fn` are left to the `PairDomain`."""
    query, key, value = _check_qkv(given.query, given.key, given.value)
    inputs, options, pairs = check_options(given, query, *key.shape[-3:-1])
    return inputs._replace(key=key, value=value), options, pairs


def check_options(given: Arguments, query: Array, keys: int, key_heads: int) -> tuple[Inputs, Options, PairDomain]:
    """The same without the key and the value."""
    batch, wide = query.shape[:-3], accumulator(query.dtype)
    sizes = {"T": query.shape[-3], "N": query.shape[-2], "S": keys, "K": key_heads}

    def operand(field: str, kind: str) -> Array | None:
        """The argument of that name, checked against its field's axes and given all batch axes."""
        if getattr(given, field) is None:
            return None
        x = checks.array(field, getattr(given, field), kind)
        axes = axes_of(Inputs)[field]
        if not any(map(may_be_shared, axes)):
            checks.declared(field, x, axes, sizes)
        letters = list(map(letter, axes))
        return checks.broadcastable(field, x, ", ".join(["...", *letters]), (*batch, *(sizes[x] for x in letters)))

    softcap = checks.softcap(given.softcap)
    scale = default_scale(query.shape[-1]) if given.scale is None else checks.scalar("scale", given.scale)
    offset: Any = 0 if given.query_offset is None else _static_if_free(given.query_offset)
    if not isinstance(offset, int):
        offset = check_per_sequence("query_offset", offset, batch)
    is_causal = checks.flag("is_causal", given.is_causal)
    window = _check_window(given.local_window_size, batch)
    _warn_about_window(window, is_causal)
    (lowest, lowest_offset), (highest, highest_offset) = diagonals(is_causal, window, offset)
    query_ids, key_ids = _check_segment_ids(given.segment_ids, batch, sizes["T"], sizes["S"])
    sinks = operand("sinks", "float")
    seeds, threshold = _check_dropout(given, batch, sizes["N"])

    inputs = Inputs(
        query=query,
        key=None,
        value=None,
        bias=operand("bias", "float"),
        mask=operand("mask", "bool"),
        scale=None if isinstance(scale, float) else scale.astype(wide).reshape((1,) * len(batch)),
        dropout_seeds=seeds,
        sinks=None if sinks is None else sinks.astype(wide),
        query_length=check_per_sequence("query_seq_lengths", given.query_seq_lengths, batch),
        key_length=check_per_sequence("key_value_seq_lengths", given.key_value_seq_lengths, batch),
        lowest_offset=lowest_offset,
        highest_offset=highest_offset,
        query_ids=query_ids,
        key_ids=key_ids,
    )
    options = Options(
        scale=rounded_like(scale, wide) if isinstance(scale, float) else None,
        diagonals=(lowest, highest),
        softcap=softcap,
        precision=resolve_precision(given.precision),
        dropout_threshold=threshold,
    )
    return inputs, options, PairDomain(query, sizes["S"], offset)


def with_rounded_factors(inputs: Inputs, precision: PrecisionLike) -> Inputs:
    """With the query, key and value in bfloat16, if the precision allows that and it saves time.

    A paged cache is never rounded, so inside `batch_invariant` no call is: they must have the same bits.
    """
    factors = inputs.query, inputs.key, inputs.value
    if not may_round(precision, *factors) or is_batch_invariant():
        return inputs
    (queries, heads), (keys, key_heads) = inputs.query.shape[-3:-1], inputs.key.shape[-3:-1]
    query, key, value = rounded_if(queries == keys or repays_rounding(queries * heads, key_heads), factors)
    return inputs._replace(query=query, key=key, value=value)


def _check_dropout(given: Arguments, batch: tuple[int, ...], heads: int) -> tuple[Array | None, int]:
    rate, rng = checks.number("dropout_rate", given.dropout_rate), given.dropout_rng
    broadcast = checks.flag("broadcast_dropout", given.broadcast_dropout)
    if not 0 <= rate < 1:
        raise ValueError(f"dropout_rate must be at least 0 and below 1, got {rate}")
    if rate == 0:
        return None, 0
    if rng is None:
        raise ValueError(f"dropout_rng is needed with a dropout_rate of {rate}, got None")
    checks.key("dropout_rng", rng)
    threshold = dropout.threshold_of(rate)
    return dropout.head_seeds(rng, batch, heads, broadcast=broadcast) if threshold else None, threshold


def _check_qkv(query: Any, key: Any, value: Any) -> tuple[Array, Array, Array]:
    query = checks.array("query", query, "float")
    key, value = checks.array("key", key, "float"), checks.array("value", value, "float")
    checks.rank("query", query, "T, N, H")
    checks.rank("key", key, "S, K, H")
    checks.rank("value", value, "S, K, Hv")
    checks.shape("key", key, "..., S, K, H", (*query.shape[:-3], *key.shape[-3:-1], query.shape[-1]))
    checks.shape("value", value, "..., S, K, Hv", (*key.shape[:-1], value.shape[-1]))
    checks.same_dtype("key", key, "query", query)
    checks.same_dtype("value", value, "query", query)
    checks.indexable("T + S", query.shape[-3] + key.shape[-3])
    check_heads(query.shape[-2], key.shape[-2])
    return query, key, value


def check_heads(heads: int, key_heads: int) -> None:
    if heads % key_heads if key_heads else heads:
        raise ValueError(f"query's heads must be a multiple of key's, got N = {heads} and K = {key_heads}")


def _static_if_free(position: Any) -> Any:
    """An offset or a window's side, as an int unless it is an array in an eager call.

    A decoding loop passes a new one at each step. Reading it would wait for the device, and then compile.
    """
    if isinstance(position, numbers.Integral):
        return int(position)
    is_integer = getattr(position, "shape", None) == () and jnp.issubdtype(position.dtype, jnp.integer)
    return as_number(position) if is_integer and not is_traced(position) and _is_building_a_program() else position


def _is_building_a_program() -> bool:
    """Inside `jit` or a loop, even an operation without operands is traced."""
    return is_traced(jax.lax.iota(jnp.int32, 1))


def _check_window(window: Any, batch: tuple[int, ...]) -> tuple[Any, Any]:
    def check_side(side: Any) -> Any:
        side = _static_if_free(side)
        if side is None or isinstance(side, int):
            return side
        if getattr(side, "shape", None) != () or not jnp.issubdtype(side.dtype, jnp.integer):
            raise TypeError(f"local_window_size must be an int or a pair, each an int or None, got {brief(window)}")
        return check_per_sequence("local_window_size", side, batch)

    left, right = map(check_side, window if isinstance(window, tuple | list) and len(window) == 2 else (window, window))
    return left, right


def _warn_about_window(window: tuple[Any, Any], is_causal: bool) -> None:
    left, right = (side if isinstance(side, int) else None for side in window)
    reaches = [reach for reach in (right, 0 if is_causal else None) if reach is not None]
    if left is not None and any(left + reach < 0 for reach in reaches):
        effect = "hides every key, so the result is 0"
    elif -1 in (left, right):
        effect = "has a side of -1, which hides the query's own key and all keys on that side"
    else:
        return
    message = f"local_window_size={brief(window)} {effect}. None is an unbounded side."
    warnings.warn(message, stacklevel=checks.callers_level())


def warn_about_offset(offset: Any, queries: Any, keys: Any) -> None:
    """For a causal call. An offset in an array and a symbolic size draw no warning."""
    if all(isinstance(x, int) for x in (offset, queries, keys)) and offset == 0 and queries == 1 < keys:
        warnings.warn(
            f"is_causal=True with query_offset=0 lets the one query see only the first of {keys} keys. "
            "To decode, pass the query's position as query_offset.",
            stacklevel=checks.callers_level(),
        )


def check_per_sequence(name: str, values: Any, batch: tuple[int, ...]) -> Array | None:
    return None if values is None else per_sequence(name, values, batch)


def per_sequence(name: str, values: Any, batch: tuple[int, ...]) -> Array:
    values = checks.array(name, values, "integer")
    if not batch and values.shape == (1,):  # JAX's form for a single sequence
        values = values[0]
    return checks.broadcastable(name, clip_to_int32(values), "...", batch)


def _check_segment_ids(ids: Any, batch: tuple[int, ...], queries: int, keys: int) -> tuple[Array | None, ...]:
    if ids is None:
        return None, None
    if not isinstance(ids, tuple | list):
        if queries != keys:
            raise ValueError(
                f"segment_ids must be a pair for queries and keys when T ≠ S, got T = {queries} and S = {keys}"
            )
        ids = (ids, ids)
    if len(ids) != 2:
        raise TypeError(f"segment_ids must be an array or a pair of arrays, got a sequence of {len(ids)}")
    sides = [checks.array("segment_ids", side, "integer", "bool") for side in ids]
    for given, side in zip(ids, sides, strict=True):
        if isinstance(given, np.ndarray) and (given != given.astype(side.dtype)).any():  # Documents could merge.
            raise ValueError(
                f"segment_ids must fit in {side.dtype} without jax_enable_x64, got up to {abs(given).max()}"
            )
    checks.same_dtype("segment_ids[1]", sides[1], "segment_ids[0]", sides[0])
    for side, axis, length in zip(sides, "TS", (queries, keys), strict=True):
        if side.shape[-1:] != (length,):
            checks.shape("segment_ids", side, f"..., {axis}", (*batch, length))
    # Only equality matters, and a cast of unsigned ids keeps it.
    signed = jnp.int64 if sides[0].dtype.itemsize == 8 else jnp.int32
    return tuple(
        checks.broadcastable("segment_ids", side.astype(signed), "..., length", (*batch, side.shape[-1]))
        for side in sides
    )
