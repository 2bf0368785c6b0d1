"""The public attention functions. `reference.attention.AttentionArguments` spells out their signature."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.typing import ArrayLike

from oajax import reference
from oajax._ops import checks
from oajax._ops.attention.arguments import Arguments, check_arguments, warn_about_offset, with_rounded_factors
from oajax._ops.attention.dispatch import dispatch, with_users_functions
from oajax._ops.attention.gradients import LseUse, attend
from oajax._ops.attention.masking.functions import PairDomain
from oajax._ops.attention.operands import Inputs, Options
from oajax._ops.attention.passes import Forward
from oajax._ops.attention.planning.narrowed import narrowed_if_faster
from oajax._ops.attention.query_shards import over_query_shards
from oajax._runtime import Target, align
from oajax._runtime.notes import without_promise
from oajax.reference._signatures import with_signature_of


@with_signature_of(Arguments)
def dot_product_attention(given: Arguments) -> Any:
    """Flash attention: a drop-in for `jax.nn.dot_product_attention`, with memory linear in length.

    Logits are `scale * q·k`, then soft-capped, then biased, then passed through `score_fn`, then masked. A row that
    sees no key returns 0 and adds nothing to any gradient, where `jax.nn` returns the mean of all values.

    Args:
        query: `[..., T, N, H]`.
        key: `[..., S, K, H]`. Query head n reads key head `n // (N / K)`.
        value: `[..., S, K, Hv]`. The kernels serve H and Hv up to 256.
        bias: Broadcasts to `[..., N, T, S]`, and is differentiable. Neither it nor its gradient is expanded.
            It may be float32 beside 16-bit inputs. A bias of -inf hides its key.
        mask: Bool, broadcasts to `[..., N, T, S]`; true is visible.
        scale: Defaults to `H ** -0.5`. It is rounded to float32, unless the inputs are float64. It is a
            scalar of either sign. It may be traced, and is differentiable.
        is_causal: A query sees the keys up to its own position.
        query_seq_lengths: Integers `[...]`. Later rows see no key.
        key_value_seq_lengths: Integers `[...]`. What lies past either length never matters, even NaN.
        local_window_size: `(left, right)`, or one int for both. A side may be negative, traced, or None for no
            bound. Keys and values that the window and `is_causal` hide from every query never matter, even NaN.
        return_residual: Also return the log-sum-exp `[..., T, N]` as JAX does: in the input's dtype, with no
            gradient. `attention_with_lse` gives a differentiable one.
        segment_ids: Integers or bools `[..., T]` when T = S, or a pair for queries and keys. Equal ids see each other.
        query_offset: Query i has position `i + query_offset`; key j has position j. 0 is JAX's alignment,
            `S - T` is FlashAttention's, and a cache length is decoding. An int, or integers `[...]`.
        softcap: Logits become `softcap * tanh(logits / softcap)`. It must not be traced: learn a cap in `score_fn`.
        sinks: `[N]`, one more logit per head that has no value. It is not scaled, capped or masked.
        precision: For float32, "highest" gives float32 accuracy; otherwise GEMMs have that of TF32.
            "BF16_BF16_F32" allows bfloat16, as docs/precision.md describes.
        mask_fn: `mask_fn(b, n, i, j)` says whether a pair is visible. It is a jnp function of int32 scalars: the
            index in the flattened batch, the query head, and the positions of the query and the key. It may close
            over arrays and index them. It is compiled into the kernels, which skip the tiles that it hides.
        score_fn: `score_fn(logit, b, n, i, j)` gives a new logit, in the same way. The float arrays that it closes
            over get gradients. A score of -inf hides its key.
        dropout_rate: The share of the weights to drop after the softmax, to the nearest 1/256 and at most
            255/256. The others are scaled to keep the mean. No mask is stored.
        dropout_rng: A JAX key, needed if the rate is above 0. It drops the same weights on every platform.
        broadcast_dropout: Drop the same weights in every sequence and head.
        implementation: As for `softmax`. "cudnn" is another name for "cuda".

    Returns:
        `[..., T, N, Hv]`, or that and the residual.
    """
    if not checks.flag("return_residual", given.return_residual):
        return _attention(given, lse_use=None)[0]
    out, lse = _attention(given, lse_use="constant")
    return out, jax.lax.stop_gradient(lse).astype(out.dtype)


@with_signature_of(Arguments, without="return_residual")
def attention_with_lse(given: Arguments) -> tuple[Array, Array]:
    """`dot_product_attention`, and each row's differentiable log-sum-exp.

    Returns:
        The output `[..., T, N, Hv]` and the float32 log-sum-exp `[..., T, N]`, which includes the sink.
        For a row that sees no key it is the sink, or -inf without one.
    """
    return _attention(given, lse_use="differentiable")


def merge_attention(outs: Sequence[ArrayLike], lses: Sequence[ArrayLike]) -> tuple[Array, Array]:
    """Joins results of `attention_with_lse` on disjoint sets of keys into the result on all of them.

    Give sinks to one part only. A row that is empty in every part is 0, with zero gradient.

    Args:
        outs: One `[..., T, N, Hv]` per set of keys.
        lses: One `[..., T, N]` per set of keys.
    """
    if len(outs) != len(lses) or len(outs) == 0:
        raise ValueError(f"outs and lses must have one entry per set of keys, got {len(outs)} and {len(lses)}")
    parts = [checks.array(f"outs[{i}]", out, "float") for i, out in enumerate(outs)]
    logs = [checks.array(f"lses[{i}]", lse, "float") for i, lse in enumerate(lses)]
    checks.rank("outs[0]", parts[0], "T, N, Hv")
    for i, (out, lse) in enumerate(zip(parts, logs, strict=True)):
        checks.shape(f"outs[{i}]", out, "..., T, N, Hv", parts[0].shape)
        checks.same_dtype(f"outs[{i}]", out, "outs[0]", parts[0])
        checks.shape(f"lses[{i}]", lse, "..., T, N", parts[0].shape[:-1])
    with without_promise("merge_attention", "Attend to all the keys in one call"):
        return reference.merge_attention(parts, logs)


def _attention(given: Arguments, *, lse_use: LseUse) -> tuple[Array, Any]:
    inputs, options, pairs = check_arguments(given)
    if given.is_causal:
        warn_about_offset(pairs.query_offset, inputs.query.shape[-3], pairs.keys)

    def in_kernels(options: Options, target: Target, inputs: Inputs) -> tuple[Array, Any]:
        options = narrowed_if_faster(options, target, inputs)
        return attend(options, target, lse_use, *align(inputs.nbatch, (inputs,), Forward(options)))

    def on_a_shard(inputs: Inputs, pairs: PairDomain) -> tuple[Array, Any]:
        in_jnp = functools.partial(with_users_functions, given, options, pairs)
        return dispatch("dot_product_attention", given, (inputs, options, pairs), in_kernels, in_jnp)

    with without_promise("attention with dropout", "Turn dropout off", applies=options.dropout_threshold > 0):
        out, lse = over_query_shards(on_a_shard, options, with_rounded_factors(inputs, given.precision), pairs)
    return out.astype(inputs.query.dtype), lse
