"""Chooses a GEMM's tile.

One block goes through all of an output's K in order, so no tile changes a bit. Only gradients use split-K, by rules
that follow the shapes alone.
"""

import dataclasses
import math

from oajax._ops.gemm.problem import Gemm
from oajax._ops.sizes import round_up
from oajax._ops.tensor_cores import ATOM_COLUMNS
from oajax._runtime import ceil_div

_LOAD_RATE = 64  # of an SM, in bytes for each cycle
_MOST_LONG_SPLITS = 8
_SPLIT_COST = 1024  # Writing and adding a tile's partial takes as long as this much of K.
_DECODING_ROWS = 8  # of a group. Such a GEMM only reads its matrices, and small tiles share that out evenly.


@dataclasses.dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    k: int = ATOM_COLUMNS
    splits: int = 1  # of K


# In the order of preference. Small ones share out the columns of a GEMM that has few rows.
_HOPPER_TILES = (Tile(128, 256), Tile(128, 128), Tile(64, 128), Tile(64, 64, 128), Tile(64, 32, 128))
_PORTABLE_TILES = (Tile(128, 128), Tile(128, 64), Tile(128, 32))


def busy_tiles(gemm: Gemm, tile: Tile) -> int:
    """On all devices together. It is an estimate, since the sizes of the groups are not known."""
    out, rows = gemm.out, gemm.global_rows
    if gemm.is_weight_gradient:
        down = gemm.groups * ceil_div(out.shape[-2], tile.rows)
    else:
        down = max(ceil_div(rows, tile.rows), min(gemm.groups, rows))
    return math.prod(out.shape[: out.nbatch]) * down * ceil_div(gemm.global_columns, tile.columns)


def hopper_tile(gemm: Gemm) -> Tile:
    sms, rows = gemm.plan.tuning.sms, gemm.global_rows
    largest = _HOPPER_TILES[min(gemm.global_columns, gemm.widest_tile) <= 128]
    busy = busy_tiles(gemm, largest)
    if gemm.is_weight_gradient:
        is_small = gemm.sizes is not None and 4 * busy <= sms
        return _with_split_k(gemm, _HOPPER_TILES[2] if is_small else largest)
    if gemm.may_split_k and (split := _with_long_splits(gemm, largest)).splits > 1:
        return split
    if gemm.groups > 1 and rows <= _DECODING_ROWS * gemm.groups and busy > sms:
        return _HOPPER_TILES[2]
    if busy >= 2 * sms:
        return largest

    def cycles(tile: Tile) -> float:
        """For each step of 1 along K."""
        loaded = 2 * (min(tile.rows, round_up(rows, 8)) + tile.columns)
        waves = ceil_div(busy_tiles(gemm, tile), sms)
        return waves * max(tile.rows * tile.columns / 2048, loaded / _LOAD_RATE)

    narrowest = gemm.sections * ATOM_COLUMNS if gemm.epilogue else 0
    fitting = (tile for tile in _HOPPER_TILES if narrowest <= tile.columns <= gemm.widest_tile)
    return min(fitting, key=cycles)


def portable_tile(gemm: Gemm) -> Tile:
    filling = (tile for tile in _PORTABLE_TILES if busy_tiles(gemm, tile) >= gemm.plan.tuning.sms)
    return _with_split_k(gemm, next(filling, _PORTABLE_TILES[-1]))


def _with_split_k(gemm: Gemm, tile: Tile) -> Tile:
    """For the weight gradient of a few small groups."""
    if not gemm.is_weight_gradient or gemm.sizes is None or gemm.epilogue:
        return tile
    tuning = gemm.plan.tuning
    splits = min(tuning.sms // busy_tiles(gemm, tile), gemm.global_rows // (gemm.groups * tuning.split_k_rows))
    return dataclasses.replace(tile, splits=max(splits, 1))


def _with_long_splits(gemm: Gemm, tile: Tile) -> Tile:
    """For few tiles with a very long K. Splits fill the last wave, of two full groups and of a half-full one."""
    busy, size_k, sms = busy_tiles(gemm, tile), gemm.a.shape[-1], gemm.plan.tuning.sms

    def time(splits: int) -> float:
        waves = sum(ceil_div(tiles * splits, sms) for tiles in (busy, busy, busy // 2))
        return waves * (size_k / splits + _SPLIT_COST)

    most = min(size_k // gemm.plan.tuning.split_k_rows, _MOST_LONG_SPLITS)
    splits = min(range(1, most + 1), key=time, default=1)
    return dataclasses.replace(tile, splits=ceil_div(size_k, split_length(size_k, splits)))


def split_length(size_k: int, splits: int) -> int:
    return round_up(ceil_div(size_k, splits), ATOM_COLUMNS)
