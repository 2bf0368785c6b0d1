"""`mask_fn` and `score_fn`, evaluated on every pair of a query and a key."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from oajax.reference._arrays import clip_to_int32, with_rank

MaskFn = Callable[[Array, Array, Array, Array], ArrayLike]
ScoreFn = Callable[[Array, Array, Array, Array, Array], ArrayLike]


def mask_from(mask_fn: MaskFn, shape: tuple[int, ...], query_offset: ArrayLike) -> Array:
    """Bools of `shape`, which is `[..., N, T, S]`."""
    return _elementwise(mask_fn, *_coordinates(jnp.zeros(shape, jnp.int32), query_offset))


def scores_from(score_fn: ScoreFn, query_offset: ArrayLike, logits: Array, visible: Array | None) -> Array:
    """`score_fn` of each visible logit of `[..., N, T, S]`, and -inf elsewhere.

    A derivative may be NaN on a hidden pair, and 0 times that would reach the arrays that the function closes over.
    So a first evaluation finds the hidden pairs, and a second gives them the arguments of one that is not.
    """
    if logits.size == 0:
        return logits

    def scores(*arguments: Array) -> Array:
        # The zeros give the result of a collective the type of the logits.
        return _elementwise(score_fn, *arguments).astype(logits.dtype) + jnp.zeros_like(arguments[0])

    coordinates = _coordinates(jnp.zeros_like(logits, jnp.int32), query_offset)
    is_live = (jax.lax.stop_gradient(scores(jax.lax.stop_gradient(logits), *coordinates)) != -jnp.inf) & (
        logits != -jnp.inf
    )
    is_live = is_live if visible is None else is_live & visible
    is_stand_in = is_live
    for coordinate in coordinates:
        is_stand_in &= coordinate == coordinate.min(where=is_stand_in, initial=jnp.iinfo(jnp.int32).max)
    arguments = [
        jnp.where(is_live, x, jax.lax.stop_gradient(x).sum(where=is_stand_in, dtype=x.dtype))
        for x in (logits, *coordinates)
    ]
    return jnp.where(is_live, jax.lax.cond(is_live.any(), scores, lambda logits, *_: logits, *arguments), -jnp.inf)


def batch_indices(batch: tuple[int, ...]) -> Array:
    return jnp.arange(math.prod(batch), dtype=jnp.int32).reshape(batch)


def _coordinates(zeros: Array, query_offset: ArrayLike) -> list[Array]:
    """b, n, i and j, each shaped and sharded like `zeros`."""
    *batch, heads, queries, keys = zeros.shape
    offset = clip_to_int32(query_offset)
    offset = with_rank(offset.reshape(*offset.shape[: len(batch)], 1, 1, 1), zeros.ndim)
    n, i, j = (jnp.arange(size, dtype=jnp.int32) for size in (heads, queries, keys))
    parts = (batch_indices(tuple(batch))[..., None, None, None], n[:, None, None], i[:, None], j)
    b, n, i, j = (zeros + with_rank(part, zeros.ndim) for part in parts)
    return [b, n, i + offset, j]


def _elementwise(function: Callable[..., ArrayLike], *arguments: Array) -> Array:
    for _ in range(arguments[0].ndim):
        function = jax.vmap(function)
    return jnp.asarray(function(*arguments))
