"""Meshes whose shardings are part of an array's type: Explicit axes, and the manual ones of `shard_map`."""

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


def over_tokens(
    function: Callable[[Any, Any], Array], rank: int, tokens: Any, weights: Any, is_summed: bool = False
) -> Array:
    """`function(tokens, weights)` on each device's own tokens, which are the first `rank` axes of those arrays.

    The weights are gathered. The result has the axes of the tokens, or with `is_summed` is a sum over them.
    """
    tokens, weights = align(rank, tokens), align(0, weights)
    sharding = jax.typeof(jax.tree.leaves(tokens)[0]).sharding
    spec = jax.P(*sharding.spec[:rank])
    names = frozenset(_names(spec))
    if not names:
        return function(tokens, weights)

    def local(tokens: Any, weights: Any) -> Array:
        result = function(tokens, weights)
        return jax.lax.psum(result, tuple(sorted(names))) if is_summed else result

    specs: dict[str, Any] = {"in_specs": (spec, jax.P()), "out_specs": jax.P() if is_summed else spec}
    return jax.shard_map(local, mesh=sharding.mesh, axis_names=names, **specs)(tokens, weights)


def _names(spec: Any) -> set[str]:
    return set(jax.tree.leaves(list(spec)))
