"""The axes along which a call can be sharded: its batch axes, and the core axes that its pass names."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax

from oajax._runtime.declarations import find_axis
from oajax._runtime.passes import Pass


@dataclasses.dataclass(frozen=True)
class SplitAxis:
    """`places` has an entry for each operand and then each result. It is None where one lacks the axis or has size 1.

    Such an operand is shared by all shards, and such a result is their sum.
    """

    places: tuple[int | None, ...]
    size: int  # the most shards into which every array divides
    fixed: int = 0  # the number of leading arrays that must stay in place

    @property
    def shards_fixed(self) -> bool:
        return any(place is not None for place in self.places[: self.fixed])


def split_axes(op_pass: Pass | None, nbatch: int, operands: Any, results: Any = None) -> list[SplitAxis]:
    """`operands` and `results` are pytrees of anything with a shape."""
    shapes = [x.shape for x in jax.tree.leaves((operands, results))]
    candidates: list[Sequence[int | None]] = [[axis] * len(shapes) for axis in range(nbatch)]
    if op_pass is not None:
        cores = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[nbatch:], x.dtype), operands)
        for axis in op_pass.split_axes(*cores):
            candidates.append(
                [nbatch + axis] * len(shapes) if isinstance(axis, int) else find_axis(axis, (operands, results))
            )

    fixed = len(jax.tree.leaves(operands[0])) if op_pass is not None and op_pass.first_stays_in_place else 0
    axes = []
    for candidate in candidates:
        sizes = [1 if place is None else shape[place] for place, shape in zip(candidate, shapes, strict=True)]
        if own := [size for size in sizes if size != 1]:
            kept = tuple(None if size == 1 else place for place, size in zip(candidate, sizes, strict=True))
            axes.append(SplitAxis(kept, math.gcd(*own) if all(isinstance(size, int) for size in own) else 1, fixed))
    return axes
