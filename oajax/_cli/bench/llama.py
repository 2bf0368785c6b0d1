"""A Llama-style transformer, dense or with experts, on any set of operations."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

import oajax
from oajax._cli.bench.case import normal
from oajax._cli.bench.layers import five_steps, swiglu

_EPS = 1e-5


def _our_experts(x: Array, logits: Array, up: Array, down: Array, slots: int) -> Array:
    return five_steps(x, *oajax.moe_route(logits, slots), up, down)


class Operations(NamedTuple):
    """All in which the contenders differ. The defaults are oajax's kernels with XLA's products and norms."""

    attend: Callable[..., Array] = oajax.dot_product_attention
    cross_entropy: Callable[..., Array] = oajax.softmax_cross_entropy
    experts: Callable[..., Array] = _our_experts
    dot: Callable[..., Array] = jnp.dot
    rms_norm: Callable[..., Array] = oajax.reference.rms_norm


INVARIANT = Operations(dot=oajax.linear, rms_norm=oajax.rms_norm)
Attend = Callable[[int, Array, Array, Array], Array]
"""From a layer's number, and its queries, keys and values."""


def initialize(sizes: Any, dtype: Any = jnp.bfloat16) -> dict[str, Any]:
    experts = (sizes.experts,) if sizes.experts else ()
    layer = {
        "qkv": (sizes.width, (sizes.heads + 2 * sizes.key_heads) * sizes.dim),
        "out": (sizes.heads * sizes.dim, sizes.width),
        "up": (*experts, sizes.width, 2 * sizes.hidden),
        "down": (*experts, sizes.hidden, sizes.width),
        **({"router": (sizes.width, sizes.experts)} if experts else {}),
    }
    seeds = iter(range(2**16))

    def matrix(shape: tuple[int, ...]) -> Array:
        return normal(next(seeds), shape, dtype) * shape[-2] ** -0.5

    return {
        "embedding": normal(next(seeds), (sizes.vocabulary, sizes.width), dtype),
        "layers": [{name: matrix(shape) for name, shape in layer.items()} for _ in range(sizes.layers)],
        "readout": matrix((sizes.width, sizes.vocabulary)),
    }


def logits_of(
    parameters: Any, tokens: Array, positions: Array | None, attend: Attend, sizes: Any, operations: Operations
) -> Array:
    """Of `tokens [B, T]`, which start at position 0 unless they have `positions`."""
    dot, x = operations.dot, parameters["embedding"][tokens]
    angles = np.outer(np.arange(sizes.length), 1e4 ** -np.arange(0, 1, 2 / sizes.dim))[:, None]
    tables = (jnp.asarray(table(angles), x.dtype) for table in (np.cos, np.sin))
    cos, sin = (table[None, : tokens.shape[1]] if positions is None else table[positions] for table in tables)

    def rotate(heads: Array) -> Array:
        first, second = jnp.split(heads, 2, -1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)

    for index, layer in enumerate(parameters["layers"]):
        heads = dot(operations.rms_norm(x, eps=_EPS), layer["qkv"]).reshape(*tokens.shape, -1, sizes.dim)
        q, k, v = jnp.split(heads, [sizes.heads, sizes.heads + sizes.key_heads], 2)
        x += dot(attend(index, rotate(q), rotate(k), v).reshape(*tokens.shape, -1), layer["out"])
        rows = operations.rms_norm(x, eps=_EPS).reshape(-1, sizes.width)
        if sizes.experts:
            scores = dot(rows, layer["router"], preferred_element_type=jnp.float32)
            x += operations.experts(rows, scores, layer["up"], layer["down"], sizes.slots).reshape(x.shape)
        else:
            x += dot(swiglu(dot(rows, layer["up"])), layer["down"]).reshape(x.shape)
    return dot(operations.rms_norm(x, eps=_EPS), parameters["readout"])


def losses(parameters: Any, windows: Array, sizes: Any, operations: Operations) -> Array:
    """Of each token of `windows [B, T + 1]` but the first, in a training pass."""

    def attend(_layer: int, *qkv: Array) -> Array:
        return operations.attend(*qkv, is_causal=True)

    logits = logits_of(parameters, windows[:, :-1], None, attend, sizes, operations)
    return operations.cross_entropy(logits, windows[:, 1:])
