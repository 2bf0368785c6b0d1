"""Meshes whose shardings are part of an array's type: Explicit axes, and the manual ones of `shard_map`."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array

from oajax._runtime.axes import SplitAxis, split_axes
from oajax._runtime.passes import Pass
from oajax._runtime.unstable import is_traced, varying_axes


def align(nbatch: int, operands: Any, op_pass: Pass | None = None) -> Any:
    """Gives all operands one sharding and one set of varying mesh axes. What the pass needs whole is gathered.

    Call it outside a `custom_vjp` too: its transpose is what sums a shared weight's gradient over devices.
    """
    leaves, structure = jax.tree.flatten(operands)
    varying = frozenset().union(*map(varying_axes, leaves))
    missing = [tuple(varying - varying_axes(x)) for x in leaves]
    leaves = [jax.lax.pcast(x, axes, to="varying") if axes else x for x, axes in zip(leaves, missing, strict=True)]
    types = list(map(jax.typeof, leaves))
    if (mesh := mesh_of(types)) is not None:
        specs = choose_specs(split_axes(op_pass, nbatch, operands), types, [x.ndim for x in types])
        # In an eager call, an operand that is on no mesh yet needs the devices, which only the others can name.
        placed = (x.sharding.mesh for x, t in zip(leaves, types, strict=True) if mesh_of([t]) and not is_traced(x))
        devices = next(placed, None)
        leaves = [
            jax.device_put(x, jax.NamedSharding(devices, spec))
            if devices and not is_traced(x)
            else jax.reshard(x, jax.NamedSharding(mesh, spec))
            for x, spec in zip(leaves, specs, strict=True)
        ]
    return jax.tree.unflatten(structure, leaves)


def mesh_of(types: Sequence[Any]) -> Any:
    """The mesh, if it has Explicit axes."""
    return next((t.sharding.mesh for t in types if t.sharding.mesh.explicit_axes), None)


def devices_along(like: Any, *kinds: jax.sharding.AxisType) -> int:
    """Of the mesh that this type shows."""
    mesh = like.sharding.mesh
    return math.prod(size for size, kind in zip(mesh.axis_sizes, mesh.axis_types or (), strict=True) if kind in kinds)


def choose_specs(axes: Sequence[SplitAxis], operands: Sequence[Any], ranks: Sequence[int]) -> list[jax.P]:
    """Each split axis takes the first sharding that an operand has there, if that is free and divides it.

    Operands that must stay in place choose first, and alone, on the axes that they have.
    """
    specs: list[list[Any]] = [[None] * rank for rank in ranks]
    taken: set[str] = set()
    for axis in sorted(axes, key=lambda axis: not axis.shards_fixed):
        for operand, place in zip(operands[: axis.fixed] if axis.shards_fixed else operands, axis.places, strict=False):
            entry = None if place is None else operand.sharding.spec[place]
            names = _names([entry])
            if names and not names & taken and axis.size % math.prod(map(operand.sharding.mesh.shape.get, names)) == 0:
                taken |= names
                for spec, own in zip(specs, axis.places, strict=True):
                    if own is not None:
                        spec[own] = entry
                break
    return [jax.P(*spec) for spec in specs]


def on_each_shard(
    function: Callable[..., Any], operands: Sequence[Array], result_specs: Sequence[jax.P]
) -> list[Array]:
    """Runs `function` on the shards of aligned operands, and sums a result over the mesh axes that it lacks."""
    mesh = mesh_of(list(map(jax.typeof, operands)))
    specs = tuple(jax.typeof(x).sharding.spec for x in operands)
    used = set().union(*map(_names, specs))

    def local(*shards: Array) -> list[Array]:
        results = zip(function(*align(0, shards)), (used - _names(spec) for spec in result_specs), strict=True)
        return [jax.lax.psum(x, tuple(sorted(lacked))) if lacked else x for x, lacked in results]

    names = frozenset(mesh.explicit_axes)
    return jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=list(result_specs), axis_names=names)(*operands)


def over_tokens(function: Callable[[Any, Any], Array], rank: int, tokens: Any, weights: Any) -> Array:
    """`function(tokens, weights)` on each device's own tokens, which are the first `rank` axes of those arrays.

    The weights are gathered. The result has the axes of the tokens.
    """
    tokens, weights = align(rank, tokens), align(0, weights)
    sharding = jax.typeof(jax.tree.leaves(tokens)[0]).sharding
    spec = jax.P(*sharding.spec[:rank])
    if not (names := frozenset(_names(spec))):
        return function(tokens, weights)
    specs: dict[str, Any] = {"in_specs": (spec, jax.P()), "out_specs": spec}
    return jax.shard_map(function, mesh=sharding.mesh, axis_names=names, **specs)(tokens, weights)


def vmap_over_tokens(function: Callable[[Any, Any], tuple[Any, Any]], rank: int, tokens: Any, weights: Any) -> Any:
    """The same as a `vmap` over the shards. Unlike `shard_map`, that lets a user's function close over arrays.

    `function` gives a pair: results with the axes of the tokens, and sums over the tokens.
    """
    tokens, weights = align(rank, tokens), align(0, weights)
    sharding = jax.typeof(jax.tree.leaves(tokens)[0]).sharding
    for axis, entry in enumerate(sharding.spec[:rank]):
        if names := _names([entry]):
            shards = math.prod(sharding.mesh.shape[name] for name in names)
            function = functools.partial(_vmap_over_shards, function, axis, shards)
    return function(tokens, weights)


def _vmap_over_shards(function: Callable[..., Any], axis: int, shards: int, tokens: Any, weights: Any) -> Any:
    def reshape(x: Array, axes: int, *sizes: int) -> Array:
        """The first of the new sizes keeps the sharding."""
        sharding = jax.typeof(x).sharding
        spec = jax.P(*sharding.spec[: axis + 1], *[None] * (len(sizes) - 1), *sharding.spec[axis + axes :])
        with jax.sharding.use_abstract_mesh(sharding.mesh):
            return jax.lax.reshape(x, (*x.shape[:axis], *sizes, *x.shape[axis + axes :]), out_sharding=spec)

    length = jax.tree.leaves(tokens)[0].shape[axis]
    tokens = jax.tree.map(lambda x: reshape(x, 1, shards, length // shards), tokens)
    of_tokens, sums = jax.vmap(function, (axis, None), (axis, 0))(tokens, weights)
    return jax.tree.map(lambda x: reshape(x, 2, length), of_tokens), jax.tree.map(lambda x: x.sum(0), sums)


def _names(spec: Any) -> set[str]:
    return set(jax.tree.leaves(list(spec)))
