"""Chooses a product's tile.

One block owns an output's whole sum and adds it in order, so no tile changes a bit. Only the gradient of a few small
matrices splits its sums, by a rule that follows the shapes alone.
"""

import dataclasses

from oajax._ops.sizes import round_up
from oajax._ops.tensor_cores import ATOM_COLUMNS
from oajax._runtime import ceil_div
from oajax._runtime.tuning import Tuning

_LOAD_RATE = 64  # of an SM, in bytes for each cycle
_DECODING_ROWS = 8  # of a group. Such a product only reads its matrices, and small tiles share that out evenly.


@dataclasses.dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    depth: int = ATOM_COLUMNS
    splits: int = 1  # of each sum


# In the order of preference. Small ones share out the columns of a product that has few rows.
_HOPPER_TILES = (Tile(128, 256), Tile(128, 128), Tile(64, 128), Tile(64, 64, 128))
_PORTABLE_TILES = (Tile(128, 128), Tile(128, 64), Tile(128, 32))


@dataclasses.dataclass(frozen=True)
class GemmShape:
    """A product's sizes, on all devices together."""

    batch: int
    groups: int
    rows: int  # that the groups cut
    height: int | None  # of each group's result, if that is a sum over its rows
    columns: int  # of all parts
    parts: int
    may_split: bool
    tuning: Tuning

    def busy_tiles(self, tile: Tile) -> int:
        """An estimate, since the sizes of the groups are not known."""
        down = max(ceil_div(self.rows, tile.rows), min(self.groups, self.rows))
        if self.height is not None:
            down = self.groups * ceil_div(self.height, tile.rows)
        return self.batch * down * ceil_div(self.columns, tile.columns)

    def tile_for_hopper(self, widest: int) -> Tile:
        largest = _HOPPER_TILES[min(self.columns, widest) <= 128]
        if self.height is not None:
            is_small = self.may_split and 4 * self.busy_tiles(largest) <= self.tuning.sms
            return self._split(_HOPPER_TILES[2] if is_small else largest)
        if self.groups > 1 and self.rows <= _DECODING_ROWS * self.groups and self.busy_tiles(largest) > self.tuning.sms:
            return _HOPPER_TILES[2]
        if self.busy_tiles(largest) >= 2 * self.tuning.sms:
            return largest

        def cycles(tile: Tile) -> float:
            """For each step of 1 along the sum."""
            loaded = 2 * (min(tile.rows, round_up(self.rows, 8)) + tile.columns)
            waves = ceil_div(self.busy_tiles(tile), self.tuning.sms)
            return waves * max(tile.rows * tile.columns / 2048, loaded / _LOAD_RATE)

        return min((tile for tile in _HOPPER_TILES if self.parts * ATOM_COLUMNS <= tile.columns <= widest), key=cycles)

    def tile_for_any_card(self) -> Tile:
        filling = (tile for tile in _PORTABLE_TILES if self.busy_tiles(tile) >= self.tuning.sms)
        return self._split(next(filling, _PORTABLE_TILES[-1]))

    def _split(self, tile: Tile) -> Tile:
        if not self.may_split:
            return tile
        splits = min(self.tuning.sms // self.busy_tiles(tile), self.rows // (self.groups * self.tuning.split_k_rows))
        return dataclasses.replace(tile, splits=max(splits, 1))
