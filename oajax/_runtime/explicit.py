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
    if mesh_of(types) is not None:
        specs = choose_specs(split_axes(op_pass, nbatch, operands), types, [x.ndim for x in types])
        leaves = reshard(leaves, specs, like=leaves)
    return jax.tree.unflatten(structure, leaves)


def reshard(arrays: Sequence[Array], specs: Sequence[jax.P], *, like: Sequence[Array]) -> list[Array]:
    """On the Explicit mesh of `like`. In an eager call, an array that is on no mesh yet needs their devices."""
    mesh = mesh_of(list(map(jax.typeof, like)))
    placed: list[Any] = [x.sharding for x in like if not is_traced(x) and mesh_of([jax.typeof(x)])]
    devices = placed[0].mesh if placed else None
    return [
        jax.device_put(x, jax.NamedSharding(devices, spec))
        if devices and not is_traced(x)
        else jax.reshard(x, jax.NamedSharding(mesh, spec))
        for x, spec in zip(arrays, specs, strict=True)
    ]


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
            names = set(mesh_axes(entry))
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
    used = {name for spec in specs for name in mesh_axes(*spec)}

    def local(*shards: Array) -> list[Array]:
        results = zip(
            function(*align(0, shards)), (used.difference(mesh_axes(*spec)) for spec in result_specs), strict=True
        )
        return [jax.lax.psum(x, tuple(sorted(lacked))) if lacked else x for x, lacked in results]

    names = frozenset(mesh.explicit_axes)
    return jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=list(result_specs), axis_names=names)(*operands)


def mesh_axes(*entries: Any) -> tuple[str, ...]:
    """Those that these entries of a spec name, in their order."""
    return tuple(jax.tree.leaves(entries))
