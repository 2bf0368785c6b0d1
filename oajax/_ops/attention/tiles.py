"""Tile sizes of the portable tier. They depend on shapes and the card, never on timing."""

import dataclasses

from oajax._ops.attention.problem import WIDEST_SUMS, Problem
from oajax._ops.sizes import next_power_of_two, round_up
from oajax._ops.tensor_cores import tile_bytes


@dataclasses.dataclass(frozen=True)
class Tiles:
    """A block owns `warps * per_warp` rows or keys, and streams over the other side `streamed` at a time."""

    warps: int
    per_warp: int
    streamed: int
    blocks_per_processor: int = 1  # caps the registers, so that this many blocks are resident

    @property
    def owned(self) -> int:
        return self.warps * self.per_warp

    def smaller(self, keeps_streamed: bool) -> "Tiles":
        for name, floor in (("per_warp", 16), ("streamed", 32), ("warps", 2), ("streamed", 16), ("warps", 1)):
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
}
QUERY: Table = {
    "16-bit": {64: Tiles(4, 32, 32, 3), 128: Tiles(4, 32, 32), 256: Tiles(4, 16, 32)},
    "tf32": {64: Tiles(4, 32, 32), 256: Tiles(4, 16, 32)},
    "tf32x3": {256: Tiles(4, 16, 32)},
}
KEY_VALUE: Table = {
    "16-bit": {32: Tiles(4, 32, 32, 3), 64: Tiles(4, 32, 32), 128: Tiles(4, 16, 64), 256: Tiles(4, 16, 32)},
    "tf32": {64: Tiles(4, 32, 32), 256: Tiles(4, 16, 32)},
    "tf32x3": {256: Tiles(4, 16, 32)},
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


def choose(
    problem: Problem, table: Table, *, owns_keys: bool = False, with_dout: bool = True, streamed: int | None = None
) -> Tiles:
    """`streamed` fixes that side of the tiles."""
    tiles = _from_table(problem, table)

    # A short side gets a smaller tile, so that many tiny problems fill the GPU.
    owned, to_stream = (problem.keys, problem.rows) if owns_keys else (problem.rows, problem.keys)
    if owned <= tiles.owned // 2:
        tiles = Tiles(min(next_power_of_two(round_up(owned, 16) // 16), tiles.warps), 16, tiles.streamed)
    if streamed and streamed > tiles.streamed:  # It takes the registers of half the rows.
        tiles = Tiles(tiles.warps, 16, streamed)
    elif streamed:
        tiles = dataclasses.replace(tiles, streamed=streamed)
    # A lone warp, as in decoding, waits on memory: smaller tiles let more of them be resident.
    elif to_stream <= 32 or tiles.warps == 1:
        tiles = dataclasses.replace(tiles, streamed=16 if tiles.warps == 1 else min(tiles.streamed, 32))
    return _fit(problem, tiles, owns_keys=owns_keys, with_dout=with_dout, keeps_streamed=bool(streamed))


def forward_step(problem: Problem) -> int:
    """The keys that a long forward pass takes at a time."""
    return _fit(problem, _from_table(problem, FORWARD), owns_keys=False, with_dout=False, keeps_streamed=False).streamed


def _padded_dims(problem: Problem) -> tuple[int, int]:
    return round_up(problem.dim, 16), min(round_up(problem.value_dim, 16), WIDEST_SUMS)


def _from_table(problem: Problem, table: Table) -> Tiles:
    by_dim = table["16-bit" if problem.dtype.itemsize == 2 else problem.math]
    return next(tiles for limit, tiles in by_dim.items() if max(_padded_dims(problem)) <= limit)


def _fit(problem: Problem, tiles: Tiles, *, owns_keys: bool, with_dout: bool, keeps_streamed: bool) -> Tiles:
    dim, value_dim = _padded_dims(problem)

    def shared_bytes(tiles: Tiles) -> int:
        rows, keys = (tiles.streamed, tiles.owned) if owns_keys else (tiles.owned, tiles.streamed)
        shapes = [(rows, dim), (keys, dim), (keys, value_dim), (rows * with_dout, value_dim)]
        bias = problem.inputs.bias
        extras = 16 * rows + 16 + (0 if bias is None else tile_bytes(rows, keys, bias.dtype))
        operands = sum(tile_bytes(*shape, problem.dtype) for shape in shapes) + extras
        return max(operands, tile_bytes(rows, value_dim, "float32"))  # a split's output

    while shared_bytes(tiles) > problem.plan.architecture.shared_bytes:
        tiles = tiles.smaller(keeps_streamed)
    return tiles
