"""The launches of one GEMM, on either tier."""

import abc
import dataclasses
import math
from typing import Any, Self

import jax.numpy as jnp

from oajax._ops.gemm.problem import Gemm
from oajax._ops.gemm.tiles import Tile, busy_tiles, hopper_tile, portable_tile
from oajax._ops.sizes import round_up, vector_width
from oajax._ops.sums import plan_sum
from oajax._ops.tensor_cores import ATOM_COLUMNS, WARPGROUP_ROWS, math_type, tensor_map
from oajax._runtime import HOPPER, Buffer, ceil_div
from oajax._runtime.algorithm import Algorithm, Preferences, choose
from oajax._runtime.expression import SMS, Constant, Integer, minimum

_STAGE_BYTES = 208 << 10
_MOST_RASTER_ROWS = 16
_VECTOR = 8  # TMA needs strides of 16 bytes.
_WIDEN_THREADS = 256
# Up to here, a launch that finds the row ranges takes longer than a scan of the groups' sizes for each tile.
_MOST_SCANNED_GROUPS, _MOST_SCANNED_ROWS = 384, 512
_Members = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class GemmAlgorithm(Algorithm):
    tile: Tile
    scans_sizes: bool
    has_tickets: bool
    raster_rows: int  # row tiles that go through the columns together, so that b stays in L2

    @classmethod
    def with_tile(cls, gemm: Gemm, tile: Tile) -> Self:
        tuning, is_grouped = gemm.plan.tuning, gemm.sizes is not None
        is_small = busy_tiles(gemm, tile) <= 2 * tuning.sms
        may_scan = is_grouped and not gemm.is_weight_gradient and gemm.groups <= _MOST_SCANNED_GROUPS
        scans = may_scan and (is_small or gemm.global_rows <= _MOST_SCANNED_ROWS)
        raster_rows = min(ceil_div(gemm.out.shape[-1], tile.columns) // tuning.column_tiles_in_l2, _MOST_RASTER_ROWS)
        has_tickets = cls.tier is HOPPER and not scans and (is_grouped or not is_small)
        return cls(tile, scans, has_tickets, 1 if is_grouped else raster_rows)

    @abc.abstractmethod
    def _launch(self, gemm: Gemm, kernel: str, config: _Members, arguments: _Members, tiles: Integer) -> None: ...

    def emit(self, gemm: Gemm) -> None:
        plan, out, tile = gemm.plan, gemm.out, self.tile
        if tile.splits > 1:
            out = plan.scratch((gemm.groups, tile.splits, *out.dims[-2:]), jnp.float32)
        ranges = self._count_ranges(gemm)
        row_tiles = gemm.batch * ranges * (ceil_div(gemm.height, tile.rows) if gemm.is_weight_gradient else 1)
        config: _Members = {
            "Math": math_type(gemm.a.dtype, gemm.precision),
            "Out": out.dtype,
            "kRows": tile.rows,
            "kColumns": tile.columns,
            "kSections": gemm.sections,
            "kTransposeA": gemm.is_weight_gradient,
            "kTransposeB": gemm.transposes_b,
            "kGatherA": gemm.is_gathered("a"),
            "kGatherB": gemm.is_gathered("b"),
            "kScannedGroups": gemm.groups * self.scans_sizes,
            "kHasBias": gemm.bias is not None,
            "kEvenWidth": gemm.alignment(out) % 2 == 0,
        }
        arguments = {
            **self._emit_scheduler(gemm, ranges),
            "out": gemm.batched(out),
            "bias": gemm.batched(gemm.bias),
            "height": gemm.height,
            "width": gemm.width,
            "size_k": gemm.rows if gemm.is_weight_gradient else gemm.a.dims[-1],
            "raster_rows": self.raster_rows if self.raster_rows > 1 else None,
            "row_tiles": row_tiles,
        }
        if gemm.gather:
            arguments |= {"routes": gemm.batched(gemm.gather.routes), "slots": Constant(gemm.gather.slots)}
        if gemm.epilogue:
            config["Activation"] = gemm.epilogue.activation
            arguments |= gemm.epilogue.members
        tiles = row_tiles * ceil_div(gemm.width, tile.columns // gemm.sections)
        self._launch(gemm, gemm.epilogue.kernel if gemm.epilogue else "Gemm", config, arguments, tiles)
        if tile.splits > 1:
            plan_sum(plan, out, gemm.out, inner_axes=2)

    def _count_ranges(self, gemm: Gemm) -> Integer:
        """Of one batch element's `RowRange`s."""
        if gemm.is_weight_gradient:
            return gemm.groups * self.tile.splits
        if gemm.sizes is None:
            return ceil_div(gemm.rows, self.tile.rows)
        # Every group, and the rows past them, may end in a tile that is not full.
        return min(gemm.global_rows // self.tile.rows + gemm.groups + 1, gemm.global_rows)

    def _emit_scheduler(self, gemm: Gemm, count: Integer) -> _Members:
        plan, tile = gemm.plan, self.tile
        members: _Members = {"ranges_per_batch": count, "groups": gemm.groups}
        members["tickets"] = plan.scratch((1,), jnp.uint32) if self.has_tickets else None
        if self.scans_sizes:
            members["sizes"] = plan.batched(gemm.sizes)
        elif gemm.sizes is not None:
            members["ranges"] = plan.scratch((count, 4), jnp.int32)
            splits = Constant(tile.splits) if tile.splits > 1 else None
            plan.launch(
                "gemm/schedule_groups.cu:ScheduleGroups",
                {"kRows": tile.rows, "kWholeGroups": gemm.is_weight_gradient},
                members | {"sizes": plan.batched(gemm.sizes), "rows": gemm.rows, "splits": splits},
                blocks=plan.batch,
            )
        elif self.has_tickets:
            plan.zero(members["tickets"])
        return members


class PortableGemm(GemmAlgorithm):
    @classmethod
    def configure(cls, gemm: Gemm) -> Self:
        return cls.with_tile(gemm, portable_tile(gemm))

    def _launch(self, gemm: Gemm, kernel: str, config: _Members, arguments: _Members, tiles: Integer) -> None:
        a, b = gemm.a, gemm.b
        run = min(vector_width(gemm.alignment(x), a.dtype.itemsize) for x in (a, gemm.out if gemm.sections > 1 else b))
        config |= {"kTileK": 128 // a.dtype.itemsize, "kRun": run}
        arguments |= {"a": gemm.batched(a), "b": gemm.batched(b)}
        gemm.plan.launch(f"gemm/portable.cu:{kernel}", config, arguments, blocks=tiles)


class HopperGemm(GemmAlgorithm):
    tier = HOPPER

    @classmethod
    def unsupported(cls, gemm: Gemm) -> str | None:
        if gemm.a.dtype.itemsize != 2:
            return f"it takes bfloat16 and float16, not {gemm.a.dtype.name}"
        # Scratch follows the result's batch and shards, which a shared operand does not.
        can_copy = not (gemm.plan.shards or gemm.plan.global_batch > 1 or gemm.gather)
        return None if can_copy else _unaligned(gemm)

    @classmethod
    def configure(cls, gemm: Gemm) -> Self:
        return cls.with_tile(gemm, hopper_tile(gemm))

    def _launch(self, gemm: Gemm, kernel: str, config: _Members, arguments: _Members, tiles: Integer) -> None:
        plan, tile = gemm.plan, self.tile
        # Of one copy from a. The other rows of a tile keep padding, which goes nowhere.
        box_rows = WARPGROUP_ROWS if gemm.is_weight_gradient else min(round_up(gemm.global_rows, 8), WARPGROUP_ROWS)
        config |= {
            "kTileK": tile.k,
            "kStages": _STAGE_BYTES // (2 * tile.k * (tile.rows + tile.columns)),
            "kBoxRows": box_rows,
            "kWholeVectors": gemm.alignment(gemm.out) % _VECTOR == 0,
        }
        for name, operand in {"a": gemm.a, "b": gemm.b}.items():
            if gemm.is_gathered(name):
                arguments["tokens"] = gemm.batched(operand)
                continue
            matrix = _aligned(gemm, operand)
            columns = matrix.dims[-1]
            if gemm.is_weight_gradient:  # the overlapping windows of hopper/gemm.cu
                arguments[name] = tensor_map(plan, matrix, ATOM_COLUMNS, (ATOM_COLUMNS, gemm.rows, columns), (1, 1))
            elif name == "a":
                arguments[name] = tensor_map(plan, matrix, box_rows, (gemm.rows, 1, columns))
            else:
                rows, copied = matrix.dims[-2], tile.columns if gemm.transposes_b else tile.k
                arguments[name] = tensor_map(plan, matrix, copied, (rows, gemm.groups, columns), (1, rows))
        arguments["tiles"] = tiles
        plan.launch(f"gemm/hopper/gemm.cu:Hopper{kernel}", config, arguments, blocks=minimum(SMS, tiles))


def _unaligned(gemm: Gemm) -> str | None:
    widths = [width for width in map(gemm.alignment, (gemm.a, gemm.b, gemm.out)) if width % _VECTOR]
    return f"it needs widths that are multiples of {_VECTOR}, got {widths[0]}" if widths else None


def _too_small_for_aligned_copies(gemm: Gemm) -> str | None:
    shortest = min(gemm.global_rows // gemm.groups, gemm.a.shape[-1], gemm.out.shape[-1])
    return _unaligned(gemm) if shortest < gemm.plan.tuning.aligned_copy_size else None


def _aligned(gemm: Gemm, matrix: Buffer) -> Buffer:
    """It, or a copy whose rows TMA can read."""
    if gemm.alignment(matrix) % _VECTOR == 0:
        return matrix
    *leading, width = matrix.core
    copy = gemm.plan.scratch((*leading, round_up(width, _VECTOR)), matrix.dtype)
    gemm.plan.launch(
        "gemm/hopper/widen.cu:WidenRows",
        {"T": matrix.dtype, "kThreads": _WIDEN_THREADS, "kRun": vector_width(width, matrix.dtype.itemsize)},
        {"narrow_rows": matrix, "wide_rows": copy, "rows": math.prod(leading), "width": Constant(width)},
        blocks=ceil_div(math.prod(copy.core), _VECTOR * _WIDEN_THREADS),
    )
    return copy


PREFERENCES: Preferences[GemmAlgorithm] = {HopperGemm: [_too_small_for_aligned_copies], PortableGemm: []}


def choose_gemm(gemm: Gemm) -> GemmAlgorithm:
    return choose(gemm.plan, gemm, PREFERENCES)


def plan_gemm(gemm: Gemm) -> None:
    choose_gemm(gemm).emit(gemm)
