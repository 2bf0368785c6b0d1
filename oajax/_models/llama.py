"""A Llama-style transformer, dense or with experts, on any set of operations."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import oajax
from oajax._models.arrays import normal

_EPS = 1e-5


@dataclasses.dataclass(frozen=True)
class Sizes:
    layers: int
    key_heads: int
    dim: int
    hidden: int
    experts: int = 0
    slots: int = 8
    heads: int = 32
    width: int = 2048
    vocabulary: int = 128256
    batch: int = 4
    length: int = 4096
    documents: int = 0  # their length, if sequences are packed; attention then runs in Flax's own module
    like_qwen3: bool = False  # It has norms on q and k, a tied readout, and no weights that lie side by side.


def swiglu(x: Array) -> Array:
    return oajax.reference.experts.swiglu(*jnp.split(x, 2, -1))


def _our_experts(x: Array, logits: Array, up: Array, down: Array, slots: int) -> Array:
    return oajax.moe_experts(x, *oajax.moe_route(logits, slots), up, down)


class Operations(NamedTuple):
    """All in which the contenders differ. The defaults are oajax's kernels with XLA's GEMMs and norms."""

    attend: Callable[..., Array] = oajax.dot_product_attention
    head: Callable[..., Array] = functools.partial(oajax.linear_cross_entropy, reduction="mean")
    experts: Callable[..., Array] = _our_experts
    dot: Callable[..., Array] = jnp.dot
    rms_norm: Callable[..., Array] = oajax.reference.rms_norm
    attend_to_pages: Callable[..., Array] = oajax.paged_attention


INVARIANT = Operations(dot=oajax.linear, rms_norm=oajax.rms_norm)
Attend = Callable[[int, Array, Array, Array], Array]
"""From a layer's number, and its queries, keys and values."""
Mix = Callable[[int, dict[str, Array], Array], Array]
"""An attention block, from a layer's number, its parameters and its normed input."""


def initialize(sizes: Sizes, dtype: Any = jnp.bfloat16) -> dict[str, Any]:
    experts = (sizes.experts,) if sizes.experts else ()
    layer = {
        "qkv": (sizes.width, (sizes.heads + 2 * sizes.key_heads) * sizes.dim),
        "out": (sizes.heads * sizes.dim, sizes.width),
        "up": (*experts, sizes.width, 2 * sizes.hidden),
        "down": (*experts, sizes.hidden, sizes.width),
        **({"router": (sizes.width, sizes.experts)} if experts else {}),
    }
    if sizes.like_qwen3:
        widths = {"q": sizes.heads * sizes.dim, "k": sizes.key_heads * sizes.dim, "v": sizes.key_heads * sizes.dim}
        widths |= {"gate": sizes.hidden, "up": sizes.hidden}
        layer |= {name: (sizes.width, width) for name, width in widths.items()}
        del layer["qkv"]
    seeds = iter(range(2**16))

    def matrix(shape: tuple[int, ...]) -> Array:
        return normal(next(seeds), shape, dtype) * shape[-2] ** -0.5

    return {
        "embedding": normal(next(seeds), (sizes.vocabulary, sizes.width), dtype),
        "layers": [{name: matrix(shape) for name, shape in layer.items()} for _ in range(sizes.layers)],
        **({} if sizes.like_qwen3 else {"readout": matrix((sizes.width, sizes.vocabulary))}),
    }


def rotate(heads: Array, positions: Array | None, sizes: Sizes) -> Array:
    """`heads [B, T, N, H]` start at position 0 unless they have `positions`."""
    angles = np.outer(np.arange(sizes.length), 1e4 ** -np.arange(0, 1, 2 / sizes.dim))[:, None]
    tables = (jnp.asarray(table(angles), heads.dtype) for table in (np.cos, np.sin))
    cos, sin = (table[None, : heads.shape[1]] if positions is None else table[positions] for table in tables)
    first, second = jnp.split(heads, 2, -1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def split_heads(x: Array, sizes: Sizes) -> list[Array]:
    """Of the queries, keys and values, which lie side by side in the last axis."""
    return jnp.split(x.reshape(*x.shape[:-1], -1, sizes.dim), [sizes.heads, sizes.heads + sizes.key_heads], -2)


def attention_block(attend: Attend, positions: Array | None, sizes: Sizes, operations: Operations) -> Mix:
    def mix(index: int, layer: dict[str, Array], x: Array) -> Array:
        if sizes.like_qwen3:
            q, k, v = (operations.dot(x, layer[name]).reshape(*x.shape[:2], -1, sizes.dim) for name in "qkv")
            q, k = operations.rms_norm(q, eps=_EPS), operations.rms_norm(k, eps=_EPS)
        else:
            q, k, v = split_heads(operations.dot(x, layer["qkv"]), sizes)
        heads = attend(index, rotate(q, positions, sizes), rotate(k, positions, sizes), v)
        return operations.dot(jax.lax.collapse(heads, 2), layer["out"])

    return mix


def causal_block(sizes: Sizes, operations: Operations) -> Mix:
    return attention_block(lambda _, *qkv: operations.attend(*qkv, is_causal=True), None, sizes, operations)


def features_of(parameters: Any, tokens: Array, mix: Mix, sizes: Sizes, operations: Operations) -> Array:
    """What the readout gets for `tokens [B, T]`."""
    x = parameters["embedding"][tokens]
    for index, layer in enumerate(parameters["layers"]):
        x = through_layer(x, layer, functools.partial(mix, index), sizes, operations)
    return operations.rms_norm(x, eps=_EPS)


def scanned_features_of(parameters: Any, tokens: Array, mix: Mix, sizes: Sizes, operations: Operations) -> Array:
    """The same for stacked layers, which run under `scan` and `checkpoint`."""

    @jax.checkpoint
    def step(x: Array, layer: dict[str, Array]) -> tuple[Array, None]:
        return through_layer(x, layer, functools.partial(mix, 0), sizes, operations), None

    x, _ = jax.lax.scan(step, parameters["embedding"][tokens], parameters["layers"])
    return operations.rms_norm(x, eps=_EPS)


def through_layer(
    x: Array, layer: dict[str, Array], mix: Callable[..., Array], sizes: Sizes, operations: Operations
) -> Array:
    x += mix(layer, operations.rms_norm(x, eps=_EPS))
    dot, rows = operations.dot, operations.rms_norm(x, eps=_EPS).reshape(-1, sizes.width)
    if sizes.experts:
        scores = dot(rows, layer["router"], preferred_element_type=jnp.float32)
        update = operations.experts(rows, scores, layer["up"], layer["down"], sizes.slots)
    elif sizes.like_qwen3:
        update = dot(jax.nn.silu(dot(rows, layer["gate"])) * dot(rows, layer["up"]), layer["down"])
    else:
        update = dot(swiglu(dot(rows, layer["up"])), layer["down"])
    return x + update.reshape(x.shape)
