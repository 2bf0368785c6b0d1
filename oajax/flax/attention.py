"""Attention for Flax's own modules."""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import linen, nnx
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

import oajax
from oajax._ops.unserved import Unserved
from oajax._runtime import call, current_target, is_batch_invariant
from oajax._runtime.notes import note_jnp
from oajax.reference.attention import Window
from oajax.reference.pair_functions import MaskFn, ScoreFn


def attention_fn(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    # Linen passes only the keywords that this signature names, so each is spelled out.
    broadcast_dropout: bool = True,
    dropout_rng: Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: PrecisionLike = None,
    module: Any = None,
    *,
    is_causal: bool = False,
    force_fp32_for_softmax: bool = False,
    einsum_dot_general: Callable[..., Array] | None = None,
    qk_attn_weights_einsum: Callable[..., Array] | None = None,
    attn_weights_value_einsum: Callable[..., Array] | None = None,
    local_window_size: Window = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    segment_ids: Any = None,
    query_offset: ArrayLike | None = None,
    mask_fn: MaskFn | None = None,
    score_fn: ScoreFn | None = None,
    implementation: Literal["cuda", "cudnn", "xla"] | None = None,
) -> Array:
    """The `attention_fn` of Linen's `MultiHeadDotProductAttention` and NNX's `MultiHeadAttention`.

    Set options with `make_attention_fn`. Flax passes its own `is_causal` and `precision` over those of a
    `functools.partial`. The keywords from `local_window_size` on mean what they do in `oajax.dot_product_attention`.
    The kernels' softmax is float32 with or without `force_fp32_for_softmax`.

    One query with a mask over several keys is taken as a decoding step, whose position is that of its last
    visible key. Several queries start at position 0, as in Flax, unless you give a `query_offset`.

    Dropout runs in the kernels, and drops other weights than Flax's own function does for the same key.

    `sow_weights` and custom einsums need the whole matrix of weights. Flax's own function then
    runs, with a `FallbackWarning`, or there is a `ValueError` if that would drop one of those keywords.

    Args:
        query: `[..., T, N, H]`.
        key: `[..., S, K, H]`.
        value: `[..., S, K, Hv]`.
        bias: Broadcasts to `[..., N, T, S]`.
        mask: Broadcasts to `[..., N, T, S]`. Any dtype; nonzero is visible.
    """
    dtype = dtype or jnp.result_type(query, key, value)
    query, key, value = (jnp.asarray(x, dtype) for x in (query, key, value))
    queries, keys, offset = query.shape[-3], key.shape[-3], 0 if query_offset is None else query_offset
    if mask is not None:
        mask = jax.lax.broadcast_to_rank(jnp.asarray(mask).astype(bool), query.ndim)
        if query_offset is None and queries == 1 < keys == mask.shape[-1]:
            is_causal = False  # The cache's mask is the causal one.
            if any(reads_positions is not None for reads_positions in (local_window_size, mask_fn, score_fn)):
                offset = keys - 1 - jnp.argmax(mask.any((-3, -2))[..., ::-1], -1)

    options: dict[str, Any] = {
        "local_window_size": local_window_size,
        "softcap": softcap,
        "sinks": sinks,
        "scale": scale,
        "segment_ids": segment_ids,
        "mask_fn": mask_fn,
        "score_fn": score_fn,
        "implementation": implementation,
    }
    einsums: dict[str, Any] = {
        "einsum_dot_general": einsum_dot_general,
        "qk_attn_weights_einsum": qk_attn_weights_einsum,
        "attn_weights_value_einsum": attn_weights_value_einsum,
    }
    needs = {"sow_weights": module is not None, **einsums}
    cause = next((name for name, needed in needs.items() if needed), None)
    if cause is None:
        return oajax.dot_product_attention(
            query,
            key,
            value,
            bias,
            mask,
            is_causal=is_causal,
            query_offset=offset,
            precision=precision,
            dropout_rate=0.0 if deterministic else dropout_rate,
            dropout_rng=dropout_rng,
            broadcast_dropout=broadcast_dropout,
            **options,
        )

    reason = f"{cause} needs Flax's own attention"
    if implementation == "xla":  # Flax's function is XLA's too.
        del options["implementation"]
    if dropped := [name for name, given in (options | {"query_offset": query_offset}).items() if given is not None]:
        raise ValueError(f"{reason}, which would drop {', '.join(dropped)}")
    if is_batch_invariant():  # an error if the program turns out to be for a GPU
        query = call(Unserved("attention_fn", reason), current_target(None), query.ndim - 3, query)
    warnings.warn(f"attention_fn runs Flax's own attention, because of {cause}", oajax.FallbackWarning, stacklevel=2)
    note_jnp("attention_fn", reason)
    if is_causal:
        causal = jax.lax.broadcast_to_rank(jnp.tri(queries, keys, dtype=bool), query.ndim)
        mask = causal if mask is None else mask & causal
    key, value = (jnp.repeat(x, query.shape[-2] // x.shape[-2], -2) for x in (key, value))
    dropout = (broadcast_dropout, dropout_rng, dropout_rate, deterministic)
    arguments: Any = (query, key, value, bias, mask, *dropout, dtype, precision, module)
    only_linen = {"force_fp32_for_softmax": force_fp32_for_softmax, **einsums}
    if not isinstance(module, nnx.Module):
        return linen.dot_product_attention(*arguments, **only_linen)
    if dropped := [name for name, given in only_linen.items() if given]:
        raise ValueError(f"{cause} needs NNX's own attention, which would drop {', '.join(dropped)}")
    return nnx.dot_product_attention(*arguments)


def make_attention_fn(**options: Any) -> Callable[..., Array]:
    """An `attention_fn` with options that no Flax module overrides, such as `make_attention_fn(is_causal=True)`.

    Args:
        options: Keywords of `attention_fn`. A `mask` is combined with the module's, and a `bias` added to its bias.
    """
    if unknown := options.keys() - list(inspect.signature(attention_fn).parameters)[3:]:
        raise TypeError(f"make_attention_fn got options that attention_fn does not have: {', '.join(sorted(unknown))}")
    # Linen reads the wrapped signature to choose keywords. A partial can be pickled, which a closure cannot.
    return functools.update_wrapper(functools.partial(_with_options, options), attention_fn, assigned=())


def _with_options(options: dict[str, Any], *arguments: Any, **keywords: Any) -> Array:
    given = inspect.signature(attention_fn).bind(*arguments, **keywords).arguments
    chosen = given | options
    for name, combine in {"mask": jnp.logical_and, "bias": jnp.add}.items():
        arrays = [side[name] for side in (given, options) if side.get(name) is not None]
        if arrays:
            chosen[name] = functools.reduce(combine, jnp.broadcast_arrays(*arrays))
    return attention_fn(**chosen)
