"""The tile and the operand of a GEMM whose b has eight bits. kernels/gemm/quantized_operand.cuh has the terms."""

import dataclasses
import math
from typing import Any

from oajax._ops.gemm.problem import Gemm
from oajax._ops.gemm.tiles import Tile, busy_tiles
from oajax._ops.sizes import next_power_of_two, vector_width
from oajax._ops.tensor_cores import tile_bytes
from oajax._runtime import ceil_div
from oajax.reference.quantization import Quantized

_LOADERS = 2  # warps
_STAGES = (3, 8)  # the fewest and the most
_MOST_BLOCKS = 4  # on an SM, which then share its memory


def quantized_tile(gemm: Gemm, b: Quantized) -> Tile:
    """All its warps own the same few rows, so that each value is widened once.

    The groups are uneven, so there is room for twice their mean.
    """
    rows = gemm.global_rows if gemm.groups == 1 else ceil_div(2 * gemm.global_rows, gemm.groups)
    rows = min(max(next_power_of_two(rows), 16), 64)
    choices = [Tile(rows, columns) for columns in (128, 64, 32)]
    tile = next((tile for tile in choices if busy_tiles(gemm, tile) >= gemm.plan.tuning.sms), choices[-1])
    tiles = [dataclasses.replace(tile, k=k) for k in (256, 128, 64, 32, 16)]
    return next((tile for tile in tiles if _stages_that_fit(gemm, b, tile) >= _STAGES[0]), tiles[-1])


def columns_of_a_warp(gemm: Gemm, tile: Tile) -> int:
    return max(tile.columns // 4, 16 * gemm.sections)


def _stages_that_fit(gemm: Gemm, b: Quantized, tile: Tile) -> int:
    blocks = min(ceil_div(busy_tiles(gemm, tile), gemm.plan.tuning.sms), _MOST_BLOCKS)
    return gemm.plan.architecture.shared_bytes // (blocks * (_stage_bytes(gemm, b, tile) + 256))


def widening_config(gemm: Gemm, b: Quantized, tile: Tile) -> dict[str, Any]:
    across = tile.columns // columns_of_a_warp(gemm, tile)
    return {
        "kWidensB": True,
        "kColumns": columns_of_a_warp(gemm, tile),
        "kWarpsAcross": across,
        "kHalves": across < 4 and not gemm.transposes_b,
        "kLoaders": _LOADERS,
        "kWarpRows": tile.rows,
        "kTileK": tile.k,
        "kStages": min(max(_stages_that_fit(gemm, b, tile), _STAGES[0]), _STAGES[1]),
        "kStoredRun": vector_width(gemm.alignment(gemm.out if gemm.sections > 1 else b.values), 1),
        **dict(zip(("kBlockRows", "kBlockColumns"), _block(b), strict=True)),
        **dict(zip(("kCellRows", "kCellColumns"), _cell(gemm, b, tile), strict=True)),
    }


def quantized_members(gemm: Gemm, b: Quantized) -> dict[str, Any]:
    members = dict(zip(("height", "width"), b.values.dims[-2:], strict=True))
    if b.scales is not None:
        members |= dict(zip(("blocks_down", "blocks_across"), b.scales.dims[-2:], strict=True))
    return members | {"values": gemm.batched(b.values), "scales": gemm.batched(b.scales)}


def _block(b: Quantized) -> list[int]:
    counts = (1, 1) if b.scales is None else b.scales.shape[-2:]
    return [size if count > 1 else 0 for size, count in zip((1, 1, *b.block)[-2:], counts, strict=True)]


def _shape_in_memory(gemm: Gemm, tile: Tile) -> tuple[int, int]:
    return (tile.columns, tile.k) if gemm.transposes_b else (tile.k, tile.columns)


def _cell(gemm: Gemm, b: Quantized, tile: Tile) -> tuple[int, int]:
    (block_rows, block_columns), (rows, columns) = _block(b), _shape_in_memory(gemm, tile)
    if gemm.sections > 1 and block_columns:  # The second section may start inside a block.
        columns = math.gcd(columns // gemm.sections, gemm.out.shape[-1])
    return math.gcd(block_rows, rows), math.gcd(block_columns, columns)


def _stage_bytes(gemm: Gemm, b: Quantized, tile: Tile) -> int:
    scales = tile.k * tile.columns // math.prod(_cell(gemm, b, tile))
    of_values = tile_bytes(*_shape_in_memory(gemm, tile), b.values.dtype)
    return tile_bytes(tile.rows, tile.k, gemm.a.dtype) + of_values + 4 * scales + 16
