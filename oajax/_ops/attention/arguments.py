"""Checks attention's arguments, and sorts them into arrays and static options."""

import dataclasses
import numbers
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import Precision, PrecisionLike

from oajax._ops import checks
from oajax._ops.tensor_cores import resolve_precision
from oajax.reference._arrays import accumulator, clip_to_int32
from oajax.reference.attention import Diagonal, default_scale, diagonals


class Inputs(NamedTuple):
    """Arrays, or a plan's buffers. All have the query's batch axes, or size 1 on some of them."""

    query: Any  # [T, N, H]
    key: Any  # [S, K, H]
    value: Any  # [S, K, Hv]
    bias: Any = None  # [N, T, S], each may be 1
    mask: Any = None  # the same
    scale: Any = None  # []
    sinks: Any = None  # [N]
    query_length: Any = None  # []
    key_length: Any = None  # []
    lowest_offset: Any = None  # [], added to the first of `Options.diagonals`
    highest_offset: Any = None  # [], and to the second
    query_ids: Any = None  # [T]
    key_ids: Any = None  # [S]

    @property
    def lengths(self) -> tuple[Any, Any]:
        return self.query_length, self.key_length


class Outputs(NamedTuple):
    """What the forward pass gives, and the backward pass takes."""

    out: Any  # [T, N, Hv]
    statistics: Any  # [K, T, G, 2]: `RowStatistics` of kernels/attention/online_softmax.cuh
    remainders: Any = None  # [T, N, words] beside a 16-bit `out`: see remainders.py
    anchors: Any = None  # [K, T, G]: see kernels/attention/centring.cuh
    centres: Any = None  # [T, N, H], in place of the anchors if the outputs cover more keys than the inputs


class Cotangents(NamedTuple):
    out: Any  # [T, N, Hv]
    lse: Any = None  # [K, T, G]
    gains: Any = None  # [K], for float16: see gradients.py


@dataclasses.dataclass(frozen=True)
class Options:
    scale: float | None  # None if it is an input
    diagonals: tuple[int | None, int | None]  # the lowest and highest visible key - query, before the offset inputs
    softcap: float | None
    precision: Precision

    def band(self, inputs: Inputs) -> tuple[Diagonal, Diagonal]:
        return (self.diagonals[0], inputs.lowest_offset), (self.diagonals[1], inputs.highest_offset)

    def logit_unit(self, inputs: Inputs) -> float | None:
        """The scale, if the kernels can leave logits as dot products and apply it in the exponent."""
        untouched = inputs.bias is None and inputs.sinks is None and self.softcap is None
        return self.scale if untouched and self.scale is not None and 1e-20 < self.scale < 1e20 else None


def check_arguments(
    qkv: tuple[Any, Any, Any],
    bias: Any,
    mask: Any,
    scale: Any,
    is_causal: bool,
    lengths: tuple[Any, Any],
    window: Any,
    segment_ids: Any,
    query_offset: Any,
    softcap: float | None,
    sinks: Any,
    precision: PrecisionLike,
) -> tuple[Inputs, Options]:
    query, key, value = _check_qkv(*qkv)
    batch, (queries, heads, dim), keys = query.shape[:-3], query.shape[-3:], key.shape[-3]
    pairs, wide = (*batch, heads, queries, keys), accumulator(query.dtype)
    if bias is not None:
        bias = checks.broadcastable("bias", checks.array("bias", bias, "float"), "..., N, T, S", pairs)
    if mask is not None:
        mask = checks.broadcastable("mask", checks.array("mask", mask, "bool"), "..., N, T, S", pairs)
    if sinks is not None:
        sinks = checks.array("sinks", sinks, "float")
        checks.shape("sinks", sinks, "N", (heads,))
        sinks = jax.lax.broadcast_to_rank(sinks.astype(wide), len(batch) + 1)
    if softcap is not None and (softcap := checks.number("softcap", softcap)) <= 0:
        raise ValueError(f"softcap must be positive or None, got {softcap}")

    scale = default_scale(dim) if scale is None else checks.scalar("scale", scale)
    scale_input = None if isinstance(scale, float) else scale.astype(wide).reshape((1,) * len(batch))
    if not isinstance(query_offset, numbers.Integral):
        query_offset = _check_per_sequence("query_offset", 0 if query_offset is None else query_offset, batch)
    sides = _check_window(window, checks.flag("is_causal", is_causal), batch)
    (lowest, lowest_offset), (highest, highest_offset) = diagonals(is_causal, sides, query_offset)

    inputs = Inputs(
        query,
        key,
        value,
        bias,
        mask,
        scale_input,
        sinks,
        _check_per_sequence("query_seq_lengths", lengths[0], batch),
        _check_per_sequence("key_value_seq_lengths", lengths[1], batch),
        lowest_offset,
        highest_offset,
        *_check_segment_ids(segment_ids, batch, queries, keys),
    )
    return inputs, Options(
        scale if scale_input is None else None, (lowest, highest), softcap, resolve_precision(precision)
    )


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
    heads, key_heads = query.shape[-2], key.shape[-2]
    if heads % key_heads if key_heads else heads:
        raise ValueError(f"query's heads must be a multiple of key's, got N = {heads} and K = {key_heads}")
    return query, key, value


def _check_window(window: Any, is_causal: bool, batch: tuple[int, ...]) -> tuple[Any, Any]:
    def check_side(side: Any) -> Any:
        if side is None or isinstance(side, numbers.Integral):
            return side
        if getattr(side, "shape", None) != () or not jnp.issubdtype(side.dtype, jnp.integer):
            raise TypeError(f"local_window_size must be an int or a pair, each an int or None, got {window!r}")
        return _check_per_sequence("local_window_size", side, batch)

    left, right = map(check_side, window if isinstance(window, tuple | list) and len(window) == 2 else (window, window))
    reaches = [int(right)] if isinstance(right, numbers.Integral) else []
    if isinstance(left, numbers.Integral) and any(int(left) + reach < 0 for reach in reaches + [0] * is_causal):
        warnings.warn(
            f"local_window_size={window!r} hides every key, so the result is 0. None is an unbounded side.",
            stacklevel=4,
        )
    return left, right


def _check_per_sequence(name: str, values: Any, batch: tuple[int, ...]) -> Array | None:
    if values is None:
        return None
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
    sides = [checks.array("segment_ids", side, "integer") for side in ids]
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
