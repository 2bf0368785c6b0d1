"""Tile sizes of the portable tier. They depend on shapes and the card, never on timing."""

import dataclasses
import functools
from typing import Any

from oajax._ops.attention.planning.problem import WIDEST_ACCUMULATOR, Problem
from oajax._ops.sizes import next_power_of_two, round_up
from oajax._ops.tensor_cores import tile_bytes
from oajax._runtime.expression import Integer, ceil_div

WIDENING_WARPS = 12
"""On an SM, in decoding from an eight-bit cache. Fewer would leave its arithmetic idle."""


@dataclasses.dataclass(frozen=True)
class Tiles:
    """A block owns `warps * per_warp` rows or keys, and streams over the other side `streamed` at a time."""

    warps: int
    per_warp: int
    streamed: int
    blocks_per_sm: int = 1  # caps the registers, so that this many blocks are resident
    stages: int = 1  # of the streamed rows, where a block owns keys
    owns_keys: bool = False

    @property
    def owned(self) -> int:
        return self.warps * self.per_warp

    @property
    def rows(self) -> int:
        return self.streamed if self.owns_keys else self.owned

    @property
    def keys(self) -> int:
        return self.owned if self.owns_keys else self.streamed

    def launch(
        self, problem: Problem, kernel: str, config: dict[str, Any], arguments: dict[str, Any], *, blocks: Integer
    ) -> None:
        config = {"kWarps": self.warps, "kRows": self.rows, "kKeys": self.keys} | config
        problem.launch(kernel, config, arguments, blocks=blocks, blocks_per_sm=self.blocks_per_sm)

    def launch_by_rows(
        self, problem: Problem, kernel: str, config: dict[str, Any], arguments: dict[str, Any], key_arrays: int = 1
    ) -> None:
        """With a block for each tile of rows, which streams `key_arrays` times the keys and values."""
        count = ceil_div(problem.rows, self.rows)
        arguments = arguments | {"raster": problem.raster(count, key_arrays * problem.keys)}
        self.launch(problem, kernel, config, arguments, blocks=problem.plan.batch * (problem.key_heads * count))

    def smaller(self, keeps_streamed: bool) -> "Tiles":
        steps = (("stages", 1), ("per_warp", 16), ("streamed", 32), ("warps", 2), ("streamed", 16), ("warps", 1))
        for name, floor in steps:
            if getattr(self, name) > floor and not (keeps_streamed and name == "streamed"):
                return dataclasses.replace(self, **{name: getattr(self, name) // 2})
        raise AssertionError("the smallest tiles fit every card")


# By the arithmetic and the widest head dim, which set the registers that a warp needs.
# A warp with 32 rows uses each operand from shared memory twice; with 16, shared memory limits the speed.
Table = dict[str, dict[int, Tiles]]
FORWARD: Table = {
    "16-bit": {64: Tiles(4, 32, 64, 3), 128: Tiles(4, 32, 64), 256: Tiles(4, 16, 64), 576: Tiles(4, 16, 32)},
    "tf32": {64: Tiles(4, 32, 64), 576: Tiles(4, 16, 32)},
    "tf32x3": {64: Tiles(4, 32, 32), 576: Tiles(4, 16, 32)},
    "split_f16": {64: Tiles(4, 16, 32, 3), 256: Tiles(4, 16, 32)},
}
REPAIR: Table = {"tf32": {256: Tiles(4, 16, 32)}, "tf32x3": {256: Tiles(4, 16, 32)}}
QUERY: Table = {
    "16-bit": {64: Tiles(4, 32, 32, 3), 128: Tiles(4, 32, 32), 256: Tiles(4, 16, 32)},
    "tf32": {64: Tiles(4, 32, 32), 256: Tiles(4, 16, 32)},
    "tf32x3": {256: Tiles(4, 16, 32)},
}
KEY_VALUE: Table = {
    "16-bit": {
        32: Tiles(4, 32, 32, 3, stages=2),
        64: Tiles(4, 32, 32, stages=2),
        128: Tiles(4, 16, 64, stages=2),
        256: Tiles(4, 16, 32),
    },
    "tf32": {64: Tiles(4, 32, 32), 256: Tiles(4, 16, 32)},
    "tf32x3": {256: Tiles(4, 16, 32)},
    "split_f16": {256: Tiles(4, 16, 32)},
}
# The more keys a block owns, the less often it sends a tile of dq through memory.
ALL_THREE: Table = {
    "16-bit": {
        32: Tiles(4, 32, 32, stages=2),
        64: Tiles(4, 32, 64),
        128: Tiles(8, 16, 64, stages=2),
        256: Tiles(8, 16, 32, stages=2),
    },
    "tf32": {64: Tiles(8, 16, 64, stages=2), 128: Tiles(8, 16, 32), 160: Tiles(8, 16, 16), 256: Tiles(4, 16, 32)},
    "tf32x3": {256: Tiles(4, 16, 32)},
    "split_f16": {64: Tiles(4, 16, 32), 128: Tiles(8, 16, 32, stages=2), 256: Tiles(4, 16, 32)},
}
BIAS: Table = {
    "16-bit": {32: Tiles(4, 16, 64, 4), 256: Tiles(4, 16, 64)},
    "tf32": {256: Tiles(4, 16, 32)},
    "tf32x3": {256: Tiles(4, 16, 32)},
}
CAPTURED: Table = {
    "16-bit": {128: Tiles(4, 16, 64, 3), 256: Tiles(4, 16, 32)},
    "tf32": {256: Tiles(4, 16, 32)},
    "tf32x3": {256: Tiles(4, 16, 32)},
}
# The sums of a single array leave registers for twice the rows.
CAPTURED_ONE: Table = CAPTURED | {"16-bit": CAPTURED["16-bit"] | {128: Tiles(4, 32, 64, 2)}}


def choose_tiles(
    problem: Problem,
    table: Table,
    *,
    owns_keys: bool = False,
    with_dout: bool = True,
    swapped: int = 0,
    streamed: int | None = None,
) -> Tiles:
    """`streamed` fixes that side of the tiles. The warps pass `swapped` tiles of scores through shared memory."""
    to_own, to_stream = (problem.keys, problem.rows) if owns_keys else (problem.rows, problem.keys)
    usual = _usual(problem, table, owns_keys)
    warps, per_warp, blocks = usual.warps, usual.per_warp, usual.blocks_per_sm
    if to_own <= usual.owned // 2:  # A short side gets a smaller tile, so that many tiny problems fill the GPU.
        warps, per_warp, blocks = min(next_power_of_two(ceil_div(to_own, 16)), warps), 16, 1
    if problem.is_quantized and warps == 1 and problem.widest_dim <= 128 and not streamed:
        blocks = WIDENING_WARPS
    step = streamed or _step(problem, usual, warps, to_stream)
    if step > usual.streamed:  # It takes the registers of half the rows.
        per_warp, blocks = 16, 1
    tiles = Tiles(warps, per_warp, step, blocks, usual.stages if to_stream > step else 1, owns_keys)
    return _fit(problem, tiles, bool(streamed), with_dout, swapped)


def forward_step(problem: Problem) -> int:
    """The keys that a long forward pass takes at a time."""
    as_dequantized = dataclasses.replace(problem.inputs.key, dtype=problem.dtype)  # which must give the same bits
    problem = dataclasses.replace(problem, inputs=problem.inputs._replace(key=as_dequantized))
    return _fit(problem, _from_table(problem, FORWARD), keeps_streamed=False).streamed


def fits_in_pairs(problem: Problem, tiles: Tiles) -> bool:
    """Whether kernels/attention/portable/warp_pair.cuh serves these tiles of `ALL_THREE`."""
    dim, value_dim = _padded_dims(problem)
    if problem.dtype.itemsize != 2 or dim != value_dim or tiles != Tiles(8, 16, 64, stages=2, owns_keys=True):
        return False
    if problem.narrowing:  # Its dq and dk each have their own rounding of the dlogits.
        return False
    more_bytes = tiles.keys * (tiles.rows - 32)  # the weights of half the rows, less the padding of two tiles
    needed = shared_bytes(problem, tiles, with_dout=True, swapped=1) + more_bytes
    return needed <= problem.plan.architecture.shared_bytes


def _usual(problem: Problem, table: Table, owns_keys: bool) -> Tiles:
    tiles = _from_table(problem, table)
    if problem.is_small:  # Ids leave more of a narrow tile of keys to skip.
        return Tiles(2, 16, 32 if problem.inputs.query_ids is not None and not owns_keys else 64, stages=tiles.stages)
    if owns_keys and problem.rows <= 16 and problem.dtype.itemsize == 2:
        # After its one step a block only writes. Its neighbours on the SM keep the memory busy meanwhile.
        return Tiles(4, 16, 16, blocks_per_sm=3 if problem.dim + problem.value_dim <= 256 else 1)
    return tiles


def _step(problem: Problem, usual: Tiles, warps: int, to_stream: int) -> int:
    if problem.is_quantized and warps == 1:  # Its keys have half the bytes.
        return 32
    # A lone warp, as in decoding, waits on memory: smaller tiles let more of them be resident. Two warps on floats
    # take as long as their instructions do, and smaller tiles have less padding.
    if warps == 1 or (warps == 2 and problem.dtype.itemsize == 4):
        return 16
    return min(usual.streamed, round_up(to_stream, 16)) if to_stream <= 32 else usual.streamed


def _fit(problem: Problem, tiles: Tiles, keeps_streamed: bool, with_dout: bool = False, swapped: int = 0) -> Tiles:
    while shared_bytes(problem, tiles, with_dout, swapped) > problem.plan.architecture.shared_bytes:
        tiles = tiles.smaller(keeps_streamed)
    return tiles


def _padded_dims(problem: Problem) -> tuple[int, int]:
    return round_up(problem.dim, 16), min(round_up(problem.value_dim, 16), WIDEST_ACCUMULATOR)


def _from_table(problem: Problem, table: Table) -> Tiles:
    kind = "16-bit" if problem.dtype.itemsize == 2 else problem.math
    return next(tiles for limit, tiles in table[kind].items() if max(_padded_dims(problem)) <= limit)


def shared_bytes(problem: Problem, tiles: Tiles, with_dout: bool, swapped: int) -> int:
    """At least the `sizeof(Shared)` of the kernel."""
    (dim, value_dim), bias = _padded_dims(problem), problem.inputs.bias
    rows, keys, size = tiles.rows, tiles.keys, functools.partial(tile_bytes, dtype=problem.dtype)
    of_rows = size(rows, dim) + size(rows * with_dout, value_dim) + 16 * rows
    of_rows += 0 if bias is None else tile_bytes(rows, keys, bias.dtype)
    of_keys = sum(tile_bytes(keys, width, problem.inputs.key.dtype) for width in (dim, value_dim))
    of_keys += 8 * keys * problem.is_quantized
    of_scores = swapped * (size(tiles.owned, tiles.streamed) + 4 * tiles.warps * rows)
    of_split_output = tile_bytes(rows, value_dim, "float32")  # It takes the place of all the others.
    return max(tiles.stages * of_rows + of_keys + of_scores + 16, of_split_output)
