"""Attention, with the whole matrix of logits in memory."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from oajax._values import as_number
from oajax.reference import dropout
from oajax.reference._arrays import accumulator, clip_to_int32, with_rank, without_bfloat16
from oajax.reference._signatures import with_signature_of
from oajax.reference.pair_functions import MaskFn, ScoreFn, mask_from, scores_from
from oajax.reference.softmaxes import shifted_exponentials

_INT32_MAX = 2**31 - 1

Window = ArrayLike | tuple[ArrayLike | None, ArrayLike | None] | None
SegmentIds = ArrayLike | tuple[ArrayLike, ArrayLike] | None
Lengths = tuple[ArrayLike | None, ArrayLike | None]
Rescore = Callable[[Array, Array | None], Array]
"""From logits, and which of them are visible, to scores that are -inf where hidden."""
Drops = tuple[Array | None, int, ArrayLike]
"""Dropout's seeds or None, its threshold, and the index of the first query."""
Diagonal = tuple[int | None, Array | None]
"""A bound on `key - query`, as a static part and an array to add to it. Without the static part there is no bound."""


@dataclasses.dataclass(frozen=True, eq=False)
class AttentionArguments:
    """The signature of `dot_product_attention`. `oajax.dot_product_attention` describes each argument."""

    query: ArrayLike
    key: ArrayLike
    value: ArrayLike
    bias: ArrayLike | None = None
    mask: ArrayLike | None = None
    _: dataclasses.KW_ONLY
    scale: ArrayLike | None = None
    is_causal: bool = False
    query_seq_lengths: ArrayLike | None = None
    key_value_seq_lengths: ArrayLike | None = None
    local_window_size: Window = None
    return_residual: bool = False
    segment_ids: SegmentIds = None
    query_offset: ArrayLike = 0
    softcap: float | None = None
    sinks: ArrayLike | None = None
    precision: PrecisionLike = None
    mask_fn: MaskFn | None = None
    score_fn: ScoreFn | None = None
    dropout_rate: float = 0.0
    dropout_rng: Array | None = None
    broadcast_dropout: bool = False


@with_signature_of(AttentionArguments)
def dot_product_attention(given: AttentionArguments) -> Any:
    """The definition of `oajax.dot_product_attention`."""
    out, lse = _attention(given)
    return (out, jax.lax.stop_gradient(lse).astype(out.dtype)) if given.return_residual else out


@with_signature_of(AttentionArguments, without="return_residual")
def attention_with_lse(given: AttentionArguments) -> tuple[Array, Array]:
    """The definition of `oajax.attention_with_lse`."""
    return _attention(given)


def _attention(given: AttentionArguments) -> tuple[Array, Array]:
    query, key, value = map(jnp.asarray, (given.query, given.key, given.value))
    queries, keys = query.shape[-3], key.shape[-3]
    lengths = given.query_seq_lengths, given.key_value_seq_lengths
    band = diagonals(given.is_causal, given.local_window_size, given.query_offset)
    batch, heads = query.shape[:-3], query.shape[-2]
    offset = 0 if given.query_offset is None else given.query_offset
    masks = [given.mask, given.mask_fn and mask_from(given.mask_fn, (*batch, heads, queries, keys), offset)]
    visible = visibility(batch, queries, keys, masks, lengths, id_pair(given.segment_ids), band)
    query = clear_padding(query, given.query_seq_lengths)
    key, value = (clear_unused_keys(x, queries, lengths, band) for x in (key, value))
    scale = default_scale(query.shape[-1]) if given.scale is None else given.scale
    rescore = given.score_fn and functools.partial(scores_from, given.score_fn, offset)
    logits = masked_logits(query, key, scale, given.softcap, given.bias, rescore, visible, given.precision)
    threshold, seeds = dropout.threshold_of(as_number(given.dropout_rate)), None
    if threshold:
        seeds = dropout.head_seeds(given.dropout_rng, batch, heads, broadcast=bool(given.broadcast_dropout))
    out, shift, total = attend(logits, value, given.sinks, (seeds, threshold, 0), given.precision)
    return clear_padding(out, given.query_seq_lengths), jnp.swapaxes(log_sum(shift, total), -1, -2)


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
) -> Array:
    """The definition of `oajax.ring_attention`. It gathers all keys and values."""
    options: dict[str, Any] = {"scale": scale, "is_causal": is_causal, "precision": precision, "softcap": softcap}
    options |= {"local_window_size": local_window_size, "sinks": sinks, "mask_fn": mask_fn, "score_fn": score_fn}
    return on_all_keys(dot_product_attention, query, key, value, axis_name, segment_ids, **options)


def on_all_keys(
    attention: Callable[..., Array],
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    axis_name: Hashable,
    segment_ids: SegmentIds,
    **options: Any,
) -> Array:
    """Calls `attention` on this shard's queries, and on the keys and values of all shards."""

    def gather(x: ArrayLike, axis: int) -> Array:
        return jax.lax.all_gather(x, axis_name, axis=jnp.ndim(x) + axis, tiled=True)

    ids = id_pair(segment_ids)
    return attention(
        query,
        gather(key, -3),
        gather(value, -3),
        segment_ids=None if ids is None else (ids[0], gather(ids[1], -1)),
        query_offset=jax.lax.axis_index(axis_name) * jnp.shape(query)[-3],
        **options,
    )


def merge_attention(outs: Sequence[ArrayLike], lses: Sequence[ArrayLike]) -> tuple[Array, Array]:
    """The definition of `oajax.merge_attention`."""
    parts, logs = jnp.stack([jnp.asarray(x) for x in outs], -1), jnp.stack([jnp.asarray(x) for x in lses], -1)
    weights, shift, total = shifted_exponentials(logs.astype(accumulator(parts.dtype)))
    shares = weights / jnp.where(total == 0, 1, total)
    out = (parts.astype(shares.dtype) * shares[..., None, :]).sum(-1)
    return out.astype(parts.dtype), log_sum(shift, total)[..., 0]


def default_scale(head_dim: int) -> float:
    return 1 / math.sqrt(max(head_dim, 1))


def id_pair(segment_ids: SegmentIds) -> tuple[Array, Array] | None:
    if segment_ids is None:
        return None
    query_ids, key_ids = segment_ids if isinstance(segment_ids, tuple | list) else (segment_ids, segment_ids)
    return jnp.asarray(query_ids), jnp.asarray(key_ids)


def diagonals(is_causal: bool, window: Window, query_offset: ArrayLike) -> tuple[Diagonal, Diagonal]:
    """The lowest and the highest visible `key - query`."""
    right: Any
    left, right = window if isinstance(window, tuple | list) else (window, window)
    if is_causal and (right is None or isinstance(right, numbers.Integral)):
        right = min(int(right or 0), 0)
    elif is_causal:
        right = jnp.minimum(clip_to_int32(right), 0)

    def diagonal(sign: int, side: Any) -> Diagonal:
        if side is None:
            return None, None
        terms: list[tuple[int, Any]] = [(sign, side), (1, query_offset)]
        static = sum(factor * int(x) for factor, x in terms if isinstance(x, numbers.Integral))
        arrays = [
            factor * jnp.maximum(clip_to_int32(x), -_INT32_MAX)
            for factor, x in terms
            if not isinstance(x, numbers.Integral)
        ]
        return static, functools.reduce(add_saturating, arrays) if arrays else None

    return diagonal(-1, left), diagonal(1, right)


def visibility(
    batch: tuple[int, ...],
    queries: int,
    keys: int,
    masks: Sequence[ArrayLike | None],
    lengths: Lengths,
    ids: tuple[Array, Array] | None,
    band: tuple[Diagonal, Diagonal],
) -> Array | None:
    """Which query sees which key, broadcastable to `[..., N, T, S]`. None if all do."""
    rank = len(batch) + 3
    row = with_rank(jnp.arange(queries, dtype=jnp.int32)[:, None], rank)
    column = with_rank(jnp.arange(keys, dtype=jnp.int32), rank)
    conditions = [with_rank(mask, rank) for mask in masks if mask is not None]
    for position, length in zip((row, column), lengths, strict=True):
        if length is not None:
            conditions.append(position < _per_sequence(length, rank))
    for compare, (bound, offset) in zip((jnp.greater_equal, jnp.less_equal), band, strict=True):
        if bound is not None:
            conditions.append(compare(column - row, _per_sequence(add_within(offset, bound, queries + keys), rank)))
    if ids is not None:
        conditions.append(
            with_rank(ids[0][..., :, None], rank - 1)[..., None, :, :]
            == with_rank(ids[1][..., None, :], rank - 1)[..., None, :, :]
        )
    return functools.reduce(jnp.logical_and, conditions) if conditions else None


def clear_padding(x: Array, lengths: ArrayLike | None) -> Array:
    """Zeroes `x [..., T, N, H]` past each length, because a weight of 0 does not hide a NaN."""
    if lengths is None:
        return x
    position = with_rank(jnp.arange(x.shape[-3], dtype=jnp.int32)[:, None, None], x.ndim)
    return jnp.where(position < _per_sequence(lengths, x.ndim), x, 0)


def clear_unused_keys(x: Array, queries: int, lengths: Lengths, band: tuple[Diagonal, Diagonal]) -> Array:
    """Zeroes the keys of `x [..., S, K, H]` that the lengths and the band hide from every query."""
    if not has_padding(queries, x.shape[-3], lengths, band):
        return x
    reach = queries + x.shape[-3]
    lowest, highest = (
        _per_sequence(unbounded if bound is None else add_within(offset, bound, reach), x.ndim)
        for (bound, offset), unbounded in zip(band, (-reach, reach), strict=True)
    )
    rows = queries if lengths[0] is None else jnp.clip(_per_sequence(lengths[0], x.ndim), 0, queries)
    position = with_rank(jnp.arange(x.shape[-3], dtype=jnp.int32)[:, None, None], x.ndim)
    is_seen = (position >= lowest) & (position - rows < highest) & (lowest <= highest) & (rows > 0)
    return clear_padding(jnp.where(is_seen, x, 0), lengths[1])


def has_padding(queries: int, keys: int, lengths: Lengths, band: tuple[Diagonal, Diagonal]) -> bool:
    """Whether a query may be past its length, or a key hidden from every query."""
    (lowest, _), (highest, _) = band
    if any(length is not None for length in lengths) or any(a is not None and b is not None for a, b in band):
        return True
    if not (isinstance(queries, int) and isinstance(keys, int)):  # symbolic sizes
        return lowest is not None or highest is not None
    first, last = -queries if lowest is None else lowest, keys if highest is None else highest
    return first > min(last, 0) or queries + last < keys


def masked_logits(
    query: Array,
    key: Array,
    scale: ArrayLike,
    softcap: float | None,
    bias: ArrayLike | None,
    rescore: Rescore | None,
    visible: Array | None,
    precision: PrecisionLike,
) -> Array:
    """`[..., N, T, S]`, -inf where hidden."""
    *batch, queries, heads, dim = query.shape
    keys, key_heads = key.shape[-3:-1]
    dtype = accumulator(query.dtype)
    grouped = query.reshape(*batch, queries, key_heads, heads // max(key_heads, 1), dim)
    precision = without_bfloat16(precision)
    logits = jnp.einsum("...tkgh,...skh->...kgts", grouped, key, precision=precision, preferred_element_type=dtype)
    logits = logits.reshape(*batch, heads, queries, keys) * with_rank(jnp.asarray(scale, dtype), query.ndim)
    if softcap is not None:
        logits = float(softcap) * jnp.tanh(logits / float(softcap))
    if bias is not None:
        logits += with_rank(bias, logits.ndim).astype(dtype)
    if rescore is not None:
        return rescore(logits, visible)
    return logits if visible is None else jnp.where(visible, logits, -jnp.inf)


def attend(
    logits: Array, value: Array, sinks: ArrayLike | None, drops: Drops, precision: PrecisionLike
) -> tuple[Array, Array, Array]:
    """The output, and each row's shift and sum of exponentials `[..., N, T]`."""
    *batch, heads, queries, keys = logits.shape
    key_heads, dim = value.shape[-2:]
    if sinks is None:
        weights, shift, total = shifted_exponentials(logits)
    else:
        sink = with_rank(jnp.asarray(sinks, logits.dtype)[..., None, None], logits.ndim)
        weights, shift, total = shifted_exponentials(logits, floor=sink)
        total += jnp.exp(sink - shift)
    seeds, threshold, first_query = drops
    if seeds is not None:
        is_kept = dropout.kept_weights(seeds, queries, keys, threshold, first_query)
        weights = jnp.where(is_kept, weights * dropout.scale_of(threshold), 0)
    probabilities = (weights / jnp.where(total == 0, 1, total)).astype(value.dtype)
    grouped = probabilities.reshape(*batch, key_heads, heads // max(key_heads, 1), queries, keys)
    out = jnp.einsum("...kgts,...skh->...tkgh", grouped, value, precision=without_bfloat16(precision))
    return out.reshape(*batch, queries, heads, dim), shift[..., 0], total[..., 0]


def log_sum(shift: Array, total: Array) -> Array:
    return jnp.where(total == 0, -jnp.inf, shift + jnp.log(jnp.where(total == 0, 1, total)))


def _per_sequence(values: ArrayLike, rank: int) -> Array:
    values = clip_to_int32(values)
    batch = values.shape if rank > 3 else ()  # Without batch axes, JAX's lengths have shape (1,).
    return with_rank(values.reshape(*batch, 1, 1, 1), rank)


def add_saturating(a: Array, b: Array) -> Array:
    return a + jnp.clip(b, -_INT32_MAX - jnp.minimum(a, 0), _INT32_MAX - jnp.maximum(a, 0))


def add_within(offset: Array | None, bound: int, limit: int) -> ArrayLike:
    """`offset + bound` clipped to ±limit, without overflow for any offset or bound."""
    if offset is None:
        return min(max(bound, -limit), limit)
    int32 = jnp.iinfo(jnp.int32)
    low, high = (min(max(edge - bound, int32.min), int32.max) for edge in (-limit, limit))
    return jnp.clip(clip_to_int32(offset), low, high) - low + min(max(low + bound, -limit), limit)
