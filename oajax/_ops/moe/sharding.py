"""Runs the layer of experts on each device's tokens and experts.

Where experts are sharded, a device gathers the tokens of the devices that hold the other experts. It shifts their
routes, so that those to other experts fall out of range and cost no product. So no token is dropped, and all shapes are
static. The partial outputs are added in the order of the shards, which a collective would not promise for every row.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AxisType

from oajax._runtime import align, ceil_div
from oajax._runtime.explicit import devices_along, mesh_axes
from oajax.reference._arrays import accumulator

Tokens = tuple[Array, ...]
"""x, the weights and the expert indices."""


def over_shards(layer: Callable[..., Array], tokens: Tokens, experts: Any) -> Array:
    """`layer(x, weights, indices, experts)` gets one axis of tokens."""
    rank = tokens[0].ndim - 1
    has_whole_blocks = len({len(x) for x in jax.tree.leaves(experts)}) == 1  # An eight-bit block may span experts.
    if any(0 in x.shape for x in tokens):  # A collective takes no empty array, and a shard_map may crash on one.
        y = _on_auto_shards(layer, _as_rows(align(0, tokens)), experts).reshape(tokens[0].shape)
        return align(rank, (tokens[0], y))[1]
    tokens, experts = align(rank, tokens), align(int(has_whole_blocks), experts)
    types = jax.typeof(tokens[0]), jax.typeof(jax.tree.leaves(experts)[0])
    specs = jax.P(*types[0].sharding.spec[:rank]), jax.P(*types[1].sharding.spec[:1])
    of_tokens, of_experts = (mesh_axes(*spec) for spec in specs)

    def on_a_device(tokens: Tokens, experts: Any) -> Array:
        rows = _as_rows(tokens)
        own = functools.partial(_on_auto_shards, layer, experts=experts)
        y = _across(own, rows, experts.up.shape[0], of_tokens, of_experts) if of_experts else own(rows)
        return y.reshape(tokens[0].shape)

    if not (names := frozenset(of_tokens + of_experts)):
        return on_a_device(tokens, experts)
    mesh = types[0 if of_tokens else 1].sharding.mesh
    return jax.shard_map(on_a_device, mesh=mesh, axis_names=names, in_specs=specs, out_specs=specs[0])(tokens, experts)


def _as_rows(tokens: Tokens) -> Tokens:
    return tuple(x.reshape(math.prod(x.shape[:-1]), x.shape[-1]) for x in tokens)


def _on_auto_shards(layer: Callable[..., Array], tokens: Tokens, experts: Any) -> Array:
    """XLA can shard only a batch of calls. The tokens are taken to be spread over all devices."""
    x, count = tokens[0], len(tokens[0])
    is_routed = experts.up.shape[0] > 1 and isinstance(count, int)
    shards = math.gcd(count, devices_along(jax.typeof(x), AxisType.Auto)) if is_routed else 1

    def run(*tokens: Array) -> Array:
        return layer(*align(0, (*tokens, experts)))

    if shards == 1:
        return run(*tokens)
    return jax.vmap(run)(*(x.reshape(shards, count // shards, x.shape[1]) for x in tokens)).reshape(x.shape)


def _across(
    own: Callable[[Tokens], Array], tokens: Tokens, count: int, of_tokens: tuple[str, ...], of_experts: tuple[str, ...]
) -> Array:
    """`own` runs this device's `count` experts. The last two are the mesh axes that shard tokens and experts."""
    rows, width = tokens[0].shape
    apart = tuple(name for name in of_experts if name in of_tokens)
    alike = tuple(name for name in of_experts if name not in of_tokens)  # Along these, devices have the same tokens.
    x, weights, indices = _gather(tokens, apart) if apart else tokens
    y = own((x, weights, indices - count * jax.lax.axis_index(of_experts)))

    owners, helpers = jax.lax.axis_size(apart), jax.lax.axis_size(alike)
    share = ceil_div(rows, helpers)
    y = jnp.pad(y.reshape(owners, rows, width), [(0, 0), (0, share * helpers - rows), (0, 0)])
    partials = jax.lax.all_to_all(y.reshape(owners * helpers, share, width), apart + alike, 0, 0, tiled=True)
    y = functools.reduce(jnp.add, partials.astype(accumulator(y.dtype))).astype(y.dtype)
    return jax.lax.all_gather(y, alike, tiled=True, to="invarying")[:rows] if alike else y


def _gather(tokens: Tokens, names: tuple[str, ...]) -> Tokens:
    if not jax.typeof(tokens[0]).sharding.mesh.explicit_axes:
        return jax.lax.all_gather(tokens, names, tiled=True)
    # Beside an Explicit axis, JAX may fail to lower a reduce-scatter, so this gather transposes to a sum instead.
    return jax.lax.pcast(jax.lax.all_gather(tokens, names, tiled=True, to="invarying"), names, to="varying")
