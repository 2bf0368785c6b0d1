"""Finds the tiles that a mask hides. kernels/attention/masking/tile_map.cuh describes the result.

Each map is a call of its own, along only the axes that its mask varies with. XLA then shares it between passes, and
between layers that have the same mask.
"""

import dataclasses
from typing import Annotated, Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from oajax._ops.attention.masking.functions import run_on_pairs
from oajax._ops.attention.masking.generated import mask_struct
from oajax._ops.attention.operands import PAIRS, Inputs, Options, PairFunction, TileMap
from oajax._ops.attention.planning.members import array_members
from oajax._runtime import LaunchPlan, Pass, Target, call, ceil_div

_BLOCK, _CELL = 128, 32


class MaskOperands(NamedTuple):
    mask: Annotated[Any, PAIRS]  # a single True beside a function, since a call needs an operand
    mask_fn: Any = None  # a `Captured`


def find_tile_maps(
    options: Options, target: Target, inputs: Inputs, keys: int, *, for_gradient: bool = False
) -> tuple[TileMap | None, TileMap | None]:
    """Those of the dense mask and of `mask_fn`."""
    dense = computed = None
    if inputs.mask is not None:
        find_tiles = FindTiles(None, inputs.mask.shape[-2], inputs.mask.shape[-1], by_key=for_gradient)
        dense = call(find_tiles, target, inputs.nbatch, MaskOperands(inputs.mask))
    if options.mask_fn is not None:
        sides, program = inputs.mask_fn.sides, options.mask_fn.program
        queries = inputs.query.shape[-3]
        queries = queries if program.reads("i", "distance") or any(x.shape[-2] != 1 for x in sides) else 1
        keys = keys if program.reads("j", "distance") or any(x.shape[-1] != 1 for x in sides) else 1
        source = MaskOperands(jnp.ones((1,) * (inputs.nbatch + 3), bool), inputs.mask_fn)
        computed = call(FindTiles(options.mask_fn, queries, keys), target, inputs.nbatch, source)
    return dense, computed


@dataclasses.dataclass(frozen=True)
class FindTiles(Pass):
    """Of a dense mask, or of `function`. A side of 1 stands for all queries or keys."""

    name = "dot_product_attention's tile map"
    function: PairFunction | None
    queries: int
    keys: int
    by_key: bool = False  # Only backward passes read those bits, which take most of the time.

    def fallback(self, source: MaskOperands) -> TileMap:
        visible = source.mask
        if self.function is not None:
            visible &= run_on_pairs(self.function, source.mask_fn, (1, self.queries, self.keys))[0]
        visible = jnp.broadcast_to(visible, (len(visible), self.queries, self.keys))
        by_query = None if self.function else _bits(visible)
        return TileMap(_blocks(visible), by_query, _bits(visible.mT) if self.by_key else None)

    def extents(self, source: MaskOperands) -> tuple[int, ...]:
        return self.queries, self.keys

    def obstacle(self, _source: MaskOperands) -> str | None:
        is_concrete = isinstance(self.queries, int) and isinstance(self.keys, int)
        return None if is_concrete else f"the kernels need concrete shapes, not {(self.queries, self.keys)}"

    def split_axes(self, _source: MaskOperands) -> list[Any]:
        return [("N",)]

    def plan(self, plan: LaunchPlan, tiles: TileMap, source: MaskOperands) -> None:
        heads = tiles.blocks.dims[-3]
        plan.launch(
            "attention/masking/find_tiles.cu:AttentionFindTiles",
            {
                "MaskFn": mask_struct(self.function, source.mask_fn),
                "kHasVectors": self.keys % 16 == 0,
                "kWarps": 1 if self.queries == 1 else _BLOCK // 32,
            },
            {
                **array_members(source._replace(mask=None) if self.function else source, plan.batched),
                **tiles._asdict(),
                "heads": heads,
                "queries": self.queries,
                "keys": self.keys,
            },
            blocks=plan.batch * (heads * (ceil_div(self.queries, _BLOCK) * ceil_div(self.keys, _BLOCK))),
        )


def _padded(visible: Array, axis: int) -> Array:
    """To whole blocks, with copies of the last row or column."""
    size = visible.shape[axis]
    places = jnp.minimum(jnp.arange(ceil_div(size, _BLOCK) * _BLOCK), size - 1)
    return visible.take(places, axis, mode="clip") if size else visible


def _pack(bits: Array) -> Array:
    places = jnp.arange(bits.shape[-1], dtype=np.uint32).reshape(*[1] * (bits.ndim - 1), bits.shape[-1])
    return (bits.astype(np.uint32) << places).sum(-1, dtype=np.uint32)


def _blocks(visible: Array) -> Array:
    heads, down, across = len(visible), *(ceil_div(size, _BLOCK) for size in visible.shape[1:])
    side = _BLOCK // _CELL
    cells = _padded(_padded(visible, 1), 2).reshape(heads, down, side, _CELL, across, side, _CELL)
    flags = jnp.stack([cells.any((3, 6)), ~cells.all((3, 6))])
    return _pack(flags.transpose(1, 2, 4, 0, 3, 5).reshape(heads, down, across, 2 * side * side))


def _bits(visible: Array) -> Array:
    heads, rows, columns = visible.shape
    blocks = ceil_div(columns, _BLOCK)
    by_lane = _padded(visible, 2).reshape(heads, rows, blocks, 16, 4, 2).swapaxes(-3, -2)
    words = _pack(by_lane.reshape(heads, rows, 4 * blocks, 32))
    return words[..., :1] if columns == 1 else words
