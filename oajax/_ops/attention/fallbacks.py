"""Attention's passes in jnp, with the results that the kernels give."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from oajax._ops.attention import remainders
from oajax._ops.attention.blockwise import by_blocks
from oajax._ops.attention.masking.functions import run_on_pairs, scores_of
from oajax._ops.attention.operands import (
    EXTREME_SCALE,
    Cotangents,
    Directions,
    Gradients,
    Inputs,
    Options,
    Outputs,
    Tangents,
)
from oajax._runtime import align, push_through
from oajax.reference import attention as definition
from oajax.reference._arrays import accumulator

EMPTY = 2.0**100
"""The log total of a row that sees no key."""


def plain_attention(options: Options, inputs: Inputs) -> tuple[Array, Array]:
    """The output and the log-sum-exp, for any batch axes."""
    return by_blocks(attention_on_block, options, inputs)


def attention_on_block(
    options: Options, inputs: Inputs, first_query: Any, rescore: definition.Rescore | None = None
) -> tuple[Array, Array]:
    """`rescore` stands for a `score_fn` that is not translated."""
    out, shift, total = _attend(options, inputs, first_query, _logits(options, inputs, first_query, rescore))
    return out, definition.log_sum(shift, total)


def forward(options: Options, inputs: Inputs, with_anchors: bool = False, with_remainders: bool = False) -> Outputs:
    def on_block(options: Options, block: Inputs, first_query: Any) -> tuple[Any, ...]:
        logits = _logits(options, block, first_query)
        return *_attend(options, block, first_query, logits), _anchors(logits).T if with_anchors else None

    out, shift, total, anchors = by_blocks(on_block, options, inputs)
    log_total = jnp.where(total == 0, EMPTY, jnp.log2(jnp.where(total == 0, 1, total)))
    columns = pack_rows(shift, inputs) / logit_unit(options, inputs), pack_rows(log_total, inputs)
    return Outputs(
        out,
        statistics=jnp.stack(columns, -1),
        remainders=_remainders(out) if with_remainders else None,
        anchors=pack_rows(anchors, inputs) if with_anchors else None,
    )


def backward(options: Options, inputs: Inputs, outputs: Outputs, cotangents: Cotangents) -> Gradients:
    """Only the sum of the rows' terms of the scale's gradient is used, so the first row gets all of it."""
    terms = row_terms(inputs, outputs, cotangents)
    if outputs.centres is not None:
        cotangents = cotangents_of_block(options, inputs, forward(options, inputs), outputs, cotangents.dout)
    dquery, dkey, dvalue, dscale = pull_back(options, _replacing(inputs), (*inputs[:3], inputs.scale), cotangents)
    if dscale is not None:
        dscale = jnp.zeros_like(terms[..., 0]).at[:1, :1, :1].set(dscale)
    return Gradients(dquery, dkey, dvalue, terms, dscale=dscale)


def row_terms(inputs: Inputs, outputs: Outputs, cotangents: Cotangents) -> Array:
    """For any batch axes."""
    (dout, dlse), statistics = cotangents, outputs.statistics
    products = definition.clear_padding(dout, inputs.query_length).astype(statistics.dtype)
    delta = pack_rows((products * outputs.out.astype(statistics.dtype)).sum(-1), inputs)
    delta -= 0 if dlse is None else jnp.where(statistics[..., 1] == EMPTY, 0, dlse)
    return jnp.stack(jnp.broadcast_arrays(statistics[..., 0], statistics[..., 1], delta, jnp.zeros_like(delta)), -1)


def tangent(options: Options, inputs: Inputs, directions: Directions) -> Tangents:
    out, lse = push_through(functools.partial(plain_attention, options), (inputs,), (Inputs(*directions),))
    return Tangents(out, pack_rows(lse, inputs), _remainders(out))


def second_derivative(options: Options, inputs: Inputs, cotangents: Cotangents, directions: Directions) -> Gradients:
    def gradients(*varied: Array) -> Any:
        return pull_back(options, _replacing(inputs), (*varied, inputs.scale), cotangents)[:3]

    return Gradients(*push_through(gradients, inputs[:3], directions))


def cotangents_of_block(options: Options, block: Inputs, own: Outputs, whole: Outputs, dout: Array) -> Cotangents:
    """Those of the output and the log-sum-exp on some of the keys, from the results on those and on all."""
    own_shift, own_log_total = jnp.unstack(own.statistics, axis=-1)
    shift, log_total = jnp.unstack(whole.statistics, axis=-1)
    log_weight = (own_shift - shift) * exp2_rate(options, block) + own_log_total - log_total
    weight = unpack_rows(jnp.exp2(jnp.where(own_log_total == EMPTY, -jnp.inf, log_weight)))
    weighted = weight[..., None] * dout.astype(weight.dtype)
    excess = own.out.astype(weight.dtype) - whole.out.astype(weight.dtype)
    return Cotangents(dout=weighted.astype(dout.dtype), dlse=pack_rows((weighted * excess).sum(-1), block))


def pull_back(
    options: Options, inputs_from: Callable[..., Inputs], varied: tuple[Any, ...], cotangents: Cotangents
) -> Any:
    """The gradients of `varied`, where the attention's inputs are `inputs_from(*varied)`."""
    (_, lse), pull = jax.vjp(lambda *arrays: align(0, plain_attention(options, inputs_from(*arrays))), *varied)
    dlse = jnp.zeros_like(lse) if cotangents.dlse is None else unpack_rows(cotangents.dlse)
    return pull((cotangents.dout, dlse))


def log_sum_exp(options: Options, inputs: Inputs, statistics: Array) -> Array:
    shift, log_total = statistics[..., 0], statistics[..., 1]
    lse = shift * logit_unit(options, inputs) + log_total * math.log(2)
    return unpack_rows(jnp.where(log_total == EMPTY, -jnp.inf, lse))


def logit_unit(options: Options, inputs: Inputs) -> Any:
    """As `KeyHead::logit_unit`. It broadcasts to `[..., K, T, G]`."""
    if not options.has_raw_logits(inputs):
        return 1
    if options.scale is not None:
        return abs(options.scale) if 1 / EXTREME_SCALE < abs(options.scale) < EXTREME_SCALE else 1
    size = abs(jax.lax.stop_gradient(inputs.scale))[..., None, None, None]
    return jnp.where((size > 1 / EXTREME_SCALE) & (size < EXTREME_SCALE), size, 1)


def exp2_rate(options: Options, inputs: Inputs) -> Array:
    """From the kernels' logits to powers of two."""
    return jnp.asarray(logit_unit(options, inputs), accumulator(inputs.query.dtype)) * math.log2(math.e)


def keys_in_use(options: Options, inputs: Inputs, keys_or_values: Array) -> Array:
    return definition.clear_unused_keys(keys_or_values, inputs.query.shape[-3], inputs.lengths, options.band(inputs))


def pack_rows(x: Array, inputs: Inputs) -> Array:
    """`[..., T, N]` to the kernels' order, `[..., K, T, G]`."""
    key_heads = inputs.key.shape[-2]
    return jnp.swapaxes(x.reshape(*x.shape[:-1], key_heads, x.shape[-1] // max(key_heads, 1)), -2, -3)


def unpack_rows(x: Array) -> Array:
    *batch, key_heads, queries, group = x.shape
    return jnp.swapaxes(x, -2, -3).reshape(*batch, queries, key_heads * group)


def _replacing(inputs: Inputs) -> Callable[..., Inputs]:
    return lambda query, key, value, scale: inputs._replace(query=query, key=key, value=value, scale=scale)


def _logits(options: Options, inputs: Inputs, first_query: Any, rescore: definition.Rescore | None = None) -> Array:
    *batch, queries, heads, _ = inputs.query.shape
    keys = inputs.key.shape[-3]
    masks = [inputs.mask]
    if options.mask_fn is not None:
        masks += run_on_pairs(options.mask_fn, inputs.mask_fn, (*batch, heads, queries, keys), first_query)
    if options.score_fn is not None:
        rescore = functools.partial(scores_of, options.score_fn, inputs.score_fn, first_query)
    ids = None if inputs.query_ids is None else (inputs.query_ids, inputs.key_ids)
    visible = definition.visibility(tuple(batch), queries, keys, masks, inputs.lengths, ids, options.band(inputs))
    query = definition.clear_padding(inputs.query, inputs.query_length)
    key = keys_in_use(options, inputs, inputs.key)
    scale = inputs.scale[..., None, None, None] if options.scale is None else options.scale
    return definition.masked_logits(
        query, key, scale, options.softcap, inputs.bias, rescore, visible, options.precision
    )


def _attend(options: Options, inputs: Inputs, first_query: Any, logits: Array) -> tuple[Array, Array, Array]:
    """The output, and each row's shift and total `[..., T, N]`."""
    value = keys_in_use(options, inputs, inputs.value)
    if value.dtype == jnp.float16:  # A scaled loss can take `dout · value` past float16's range.
        value = value.astype(jnp.float32)
    drops = inputs.dropout_seeds, options.dropout_threshold, first_query
    out, shift, total = definition.attend(logits, value, inputs.sinks, drops, options.precision)
    return definition.clear_padding(out.astype(inputs.value.dtype), inputs.query_length), shift.mT, total.mT


def _anchors(logits: Array) -> Array:
    is_peak = (logits == logits.max(-1, keepdims=True, initial=-jnp.inf)) & (logits > -jnp.inf)
    return jnp.where(is_peak, jax.lax.broadcasted_iota(jnp.int32, logits.shape, 2), -1).max(-1, initial=-1)


def _remainders(out: Array) -> Array | None:
    return remainders.encode(out.astype(jnp.float32), out.dtype) if out.dtype.itemsize == 2 else None
