"""Attention's passes in jnp, with the results that the kernels give."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from oajax._ops.attention import remainders
from oajax._ops.attention.masking.functions import run_on_pairs, scores_of
from oajax._ops.attention.operands import Cotangents, Gradients, Inputs, Options, Outputs
from oajax.reference import attention as definition
from oajax.reference._arrays import accumulator

EMPTY = 2.0**100
"""The log total of a row that sees no key."""


def plain_attention(options: Options, inputs: Inputs, rescore: definition.Rescore | None = None) -> tuple[Array, Array]:
    """The output and the log-sum-exp, for any batch axes. `rescore` stands for a `score_fn` that is not translated."""
    return _from_logits(options, inputs, _logits(options, inputs, _scale(options, inputs), rescore))


def forward(options: Options, inputs: Inputs, with_anchors: bool = False, with_remainders: bool = False) -> Outputs:
    logits = _logits(options, inputs, _scale(options, inputs))
    out, shift, total = _attend(options, inputs, logits)
    log_total = jnp.where(total == 0, EMPTY, jnp.log2(jnp.where(total == 0, 1, total)))
    columns = (shift / (options.logit_unit(inputs) or 1), log_total)
    outputs = Outputs(out, jnp.stack([pack_rows(column.T, inputs) for column in columns], -1))
    if with_anchors:
        is_peak = (logits == logits.max(-1, keepdims=True, initial=-jnp.inf)) & (logits > -jnp.inf)
        anchors = jnp.where(is_peak, jax.lax.broadcasted_iota(jnp.int32, logits.shape, 2), -1).max(-1, initial=-1)
        outputs = outputs._replace(anchors=pack_rows(anchors.T, inputs))
    if with_remainders and out.dtype.itemsize == 2:
        outputs = outputs._replace(remainders=remainders.encode(out.astype(jnp.float32), out.dtype))
    return outputs


def backward(options: Options, inputs: Inputs, outputs: Outputs, cotangents: Cotangents) -> Gradients:
    out, statistics = outputs.out, outputs.statistics
    dout, dlse = cotangents
    queries, heads, _ = inputs.query.shape
    wide = accumulator(out.dtype)
    scales = jnp.full((heads, queries, 1), _scale(options, inputs), wide)

    def attention(query: Array, key: Array, value: Array, scales: Array) -> tuple[Array, Array]:
        varied = inputs._replace(query=query, key=key, value=value)
        return _from_logits(options, varied, _logits(options, varied, scales))

    zeros = jnp.zeros_like(statistics[..., 0])
    dlse = zeros if dlse is None else jnp.where(statistics[..., 1] == EMPTY, 0, dlse)
    pull = jax.vjp(attention, inputs.query, inputs.key, inputs.value, scales + unpack_rows(zeros).T[..., None])[1]
    dquery, dkey, dvalue, dscales = pull((dout, unpack_rows(dlse)))
    products = definition.clear_padding(dout, inputs.query_length).astype(wide) * out.astype(wide)
    delta = pack_rows(products.sum(-1), inputs) - dlse
    dscale = zeros if inputs.scale is None else pack_rows(dscales[..., 0].T, inputs)
    row_terms = jnp.concatenate([statistics, delta[..., None], dscale[..., None]], -1)
    return Gradients(dquery=dquery, dkey=dkey, dvalue=dvalue, row_terms=row_terms)


def cotangents_of_shard(options: Options, shard: Inputs, whole: Outputs, dout: Array) -> Cotangents:
    """Those of the output and the log-sum-exp on some of the keys, from the results on all of them."""
    own = forward(options, shard)
    own_shift, own_log_total = jnp.unstack(own.statistics, axis=-1)
    shift, log_total = jnp.unstack(whole.statistics, axis=-1)
    log_weight = (own_shift - shift) * options.exp2_rate(shard) + own_log_total - log_total
    weight = unpack_rows(jnp.exp2(jnp.where(own_log_total == EMPTY, -jnp.inf, log_weight)))
    weighted = weight[..., None] * dout.astype(weight.dtype)
    excess = own.out.astype(weight.dtype) - whole.out.astype(weight.dtype)
    return Cotangents(dout=weighted.astype(dout.dtype), dlse=pack_rows((weighted * excess).sum(-1), shard))


def pull_back(
    options: Options, inputs_from: Callable[..., Inputs], varied: tuple[Any, ...], cotangents: Cotangents
) -> Any:
    """The gradients of `varied`, where the attention's inputs are `inputs_from(*varied)`."""
    (_, lse), pull = jax.vjp(lambda *arrays: plain_attention(options, inputs_from(*arrays)), *varied)
    return pull((cotangents.dout, jnp.zeros_like(lse) if cotangents.dlse is None else unpack_rows(cotangents.dlse)))


def log_sum_exp(options: Options, inputs: Inputs, statistics: Array) -> Array:
    shift, log_total = statistics[..., 0], statistics[..., 1]
    lse = shift * (options.logit_unit(inputs) or 1) + log_total * math.log(2)
    return unpack_rows(jnp.where(log_total == EMPTY, -jnp.inf, lse))


def keys_in_use(options: Options, inputs: Inputs, keys_or_values: Array) -> Array:
    return definition.clear_unused_keys(keys_or_values, inputs.query.shape[-3], inputs.lengths, options.band(inputs))


def pack_rows(x: Array, inputs: Inputs) -> Array:
    """`[..., T, N]` to the kernels' order, `[..., K, T, G]`."""
    key_heads = inputs.key.shape[-2]
    return jnp.swapaxes(x.reshape(*x.shape[:-1], key_heads, x.shape[-1] // max(key_heads, 1)), -2, -3)


def unpack_rows(x: Array) -> Array:
    *batch, key_heads, queries, group = x.shape
    return jnp.swapaxes(x, -2, -3).reshape(*batch, queries, key_heads * group)


def _scale(options: Options, inputs: Inputs) -> Array | float:
    return inputs.scale[..., None, None, None] if options.scale is None else options.scale


def _logits(options: Options, inputs: Inputs, scale: Array | float, rescore: definition.Rescore | None = None) -> Array:
    *batch, queries, heads, _ = inputs.query.shape
    keys = inputs.key.shape[-3]
    masks = [inputs.mask]
    if options.mask_fn is not None:
        masks += run_on_pairs(options.mask_fn, inputs.mask_fn, (*batch, heads, queries, keys))
    if options.score_fn is not None:
        rescore = functools.partial(scores_of, options.score_fn, inputs.score_fn)
    ids = None if inputs.query_ids is None else (inputs.query_ids, inputs.key_ids)
    visible = definition.visibility(tuple(batch), queries, keys, masks, inputs.lengths, ids, options.band(inputs))
    query = definition.clear_padding(inputs.query, inputs.query_length)
    key = keys_in_use(options, inputs, inputs.key)
    return definition.masked_logits(
        query, key, scale, options.softcap, inputs.bias, rescore, visible, options.precision
    )


def _attend(options: Options, inputs: Inputs, logits: Array) -> tuple[Array, Array, Array]:
    value = keys_in_use(options, inputs, inputs.value)
    if value.dtype == jnp.float16:  # A scaled loss can take `dout · value` past float16's range.
        value = value.astype(jnp.float32)
    out, shift, total = definition.attend(
        logits, value, inputs.sinks, (inputs.dropout_seeds, options.dropout_threshold), options.precision
    )
    return definition.clear_padding(out.astype(inputs.value.dtype), inputs.query_length), shift, total


def _from_logits(options: Options, inputs: Inputs, logits: Array) -> tuple[Array, Array]:
    out, shift, total = _attend(options, inputs, logits)
    return out, jnp.swapaxes(definition.log_sum(shift, total), -1, -2)
