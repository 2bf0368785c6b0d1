"""The launches of one GEMM, on either tier."""

import abc
import dataclasses
import math
from typing import Any, Self

import jax.numpy as jnp

from oajax._ops.gemm.problem import Epilogue, Gemm
from oajax._ops.gemm.quantized import columns_of_a_warp, quantized_members, quantized_tile, widening_config
from oajax._ops.gemm.tiles import Tile, busy_tiles, hopper_tile, portable_tile, split_length
from oajax._ops.sizes import round_up, vector_width
from oajax._ops.sums import plan_sum
from oajax._ops.tensor_cores import ATOM_COLUMNS, WARPGROUP_ROWS, math_type, tensor_map
from oajax._runtime import HOPPER, Buffer, ceil_div
from oajax._runtime.algorithm import Algorithm, Preferences, choose
from oajax._runtime.expression import SMS, Constant, Integer, minimum

_STAGE_BYTES = 208 << 10
_VECTOR = 8  # TMA needs strides of 16 bytes.
_WIDEN_THREADS = 256
_WARP_ROWS = 16
# Up to here, a launch that finds the row ranges takes longer than a scan of the groups' sizes for each tile.
_MOST_SCANNED_GROUPS, _MOST_SCANNED_ROWS = 384, 512
_Members = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class GemmAlgorithm(Algorithm):
    tile: Tile
    scans_sizes: bool
    has_tickets: bool
    raster_rows: int  # row tiles that go through the columns together, so that they share b in L2

    @classmethod
    def with_tile(cls, gemm: Gemm, tile: Tile) -> Self:
        tuning, is_grouped = gemm.plan.tuning, gemm.sizes is not None
        is_small = busy_tiles(gemm, tile) * tile.splits <= 2 * tuning.sms
        may_scan = is_grouped and not gemm.is_weight_gradient and gemm.groups <= _MOST_SCANNED_GROUPS
        scans = may_scan and (is_small or gemm.global_rows <= _MOST_SCANNED_ROWS)
        is_wide = (
            gemm.groups == 1 and ceil_div(gemm.global_columns, tile.columns) * tuning.raster_row_tiles > tuning.sms
        )
        has_tickets = cls.tier is HOPPER and not scans and (is_grouped or not is_small)
        return cls(tile, scans, has_tickets, tuning.raster_row_tiles if is_wide else 1)

    def epilogue_columns(self, gemm: Gemm) -> int:
        """Of what the epilogue sees as a tile."""
        return self.tile.columns

    @abc.abstractmethod
    def _launch(self, gemm: Gemm, kernel: str, config: _Members, arguments: _Members, tiles: Integer) -> None: ...

    def emit(self, gemm: Gemm) -> None:
        plan, out, tile = gemm.plan, gemm.out, self.tile
        if tile.splits > 1:
            matrices = gemm.groups if gemm.is_weight_gradient else 1
            out = plan.scratch((matrices, tile.splits, *out.dims[-2:]), jnp.float32)
        epilogue = gemm.epilogue or Epilogue("Gemm", {}, {})
        config: _Members = {
            "Math": math_type(gemm.a.dtype, gemm.precision),
            "Out": out.dtype,
            "kRows": tile.rows,
            "kColumns": tile.columns,
            "kSplitsK": tile.splits > 1 and not gemm.is_weight_gradient,
            "kSections": gemm.sections,
            "kTransposeA": gemm.is_weight_gradient,
            "kTransposeB": gemm.transposes_b,
            "kGatherA": gemm.is_gathered("a"),
            "kGatherB": gemm.is_gathered("b"),
            "kScannedGroups": gemm.groups * self.scans_sizes,
            "kWarpsAcross": 1,
            "kHasBias": gemm.bias is not None,
            "kEvenWidth": gemm.alignment(out) % 2 == 0,
        }
        sizes = {"groups": gemm.groups, "height": gemm.height, "width": gemm.width}
        scheduler, tiles = self._emit_scheduler(gemm)
        arguments = {
            "tickets": scheduler.pop("tickets"),
            "scheduler": scheduler | sizes,
            "epilogue": {"out": gemm.batched(out), "bias": gemm.batched(gemm.bias)} | sizes | epilogue.members,
        }
        self._launch(dataclasses.replace(gemm, out=out), epilogue.kernel, config | epilogue.config, arguments, tiles)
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

    def _emit_scheduler(self, gemm: Gemm) -> tuple[_Members, Integer]:
        """Its members, and the number of its tiles."""
        plan, tile, count = gemm.plan, self.tile, self._count_ranges(gemm)
        members: _Members = {"ranges_per_batch": count, "groups": gemm.groups}
        members["tickets"] = plan.scratch((1,), jnp.uint32) if self.has_tickets else None
        if self.scans_sizes:
            members["sizes"] = plan.batched(gemm.sizes)
        elif gemm.sizes is not None:
            members["ranges"] = plan.scratch((count, 4), jnp.int32)
            splits = Constant(tile.splits) if tile.splits > 1 and gemm.is_weight_gradient else None
            plan.launch(
                "gemm/schedule_groups.cu:ScheduleGroups",
                {"kRows": tile.rows, "kWholeGroups": gemm.is_weight_gradient},
                members | {"sizes": plan.batched(gemm.sizes), "rows": gemm.rows, "splits": splits},
                blocks=plan.batch,
            )
        elif self.has_tickets:
            plan.zero(members["tickets"])

        down = gemm.batch * count * (ceil_div(gemm.height, tile.rows) if gemm.is_weight_gradient else 1)
        members |= {"size_k": gemm.size_k, "row_tiles": down}
        members["raster_rows"] = self.raster_rows if self.raster_rows > 1 else None
        tiles = down * ceil_div(gemm.width, tile.columns // gemm.sections)
        if gemm.is_weight_gradient or tile.splits == 1:
            return members, tiles
        length = split_length(gemm.a.shape[-1], tile.splits)
        return members | {"split_length": length}, tiles * tile.splits


class PortableGemm(GemmAlgorithm):
    @classmethod
    def configure(cls, gemm: Gemm) -> Self:
        return cls.with_tile(gemm, quantized_tile(gemm, gemm.quantized) if gemm.quantized else portable_tile(gemm))

    def epilogue_columns(self, gemm: Gemm) -> int:
        return columns_of_a_warp(gemm, self.tile) if gemm.quantized else self.tile.columns

    def _launch(self, gemm: Gemm, kernel: str, config: _Members, arguments: _Members, tiles: Integer) -> None:
        a, b = gemm.a, gemm.b
        copied = (a,) if gemm.quantized else (a, gemm.out if gemm.sections > 1 else b)
        config |= {"kRun": min(vector_width(gemm.alignment(x), a.dtype.itemsize) for x in copied)}
        config |= {"kTileK": 128 // a.dtype.itemsize, "kStages": 2, "kWarpRows": 32}
        config |= {"kWidensB": False, "kLoaders": 0, "kHalves": False}
        arguments |= {"a": _copied(gemm, "a", a), "b": _copied(gemm, "b", b)}
        if gemm.quantized:
            config |= widening_config(gemm, gemm.quantized, self.tile)
            arguments["b"] = quantized_members(gemm, gemm.quantized)
        gemm.plan.launch(f"gemm/portable.cu:{kernel}", config, arguments, blocks=tiles)


class HopperGemm(GemmAlgorithm):
    tier = HOPPER

    @classmethod
    def unsupported(cls, gemm: Gemm) -> str | None:
        if gemm.quantized:
            return "wgmma cannot read a factor that is widened in registers"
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
                arguments[name] = _copied(gemm, name, operand)
                continue
            matrix = _aligned(gemm, operand)
            columns = matrix.dims[-1]
            if gemm.is_weight_gradient:  # the overlapping windows of hopper/operands.cuh
                array = tensor_map(plan, matrix, ATOM_COLUMNS, (ATOM_COLUMNS, gemm.rows, columns), (1, 1))
            elif name == "a":
                array = tensor_map(plan, matrix, box_rows, (gemm.rows, 1, columns))
            else:
                rows, copied = matrix.dims[-2], tile.columns if gemm.transposes_b else tile.k
                width = min(tile.k if gemm.transposes_b else tile.columns, ATOM_COLUMNS)
                array = tensor_map(plan, matrix, copied, (rows, gemm.groups, columns), (1, rows), box_columns=width)
            arguments[name] = {
                "array": array,
                "section_width": gemm.width if name == "b" and gemm.sections > 1 else None,
            }
        arguments["only_size"] = gemm.sizes if gemm.may_skip_if_empty and plan.global_batch == 1 else None
        arguments |= {"out": _stored_by_tma(gemm, config), "tiles": tiles}
        plan.launch(f"gemm/hopper/gemm.cu:Hopper{kernel}", config, arguments, blocks=minimum(SMS, tiles))


def _copied(gemm: Gemm, name: str, operand: Buffer) -> _Members:
    """Of an operand that threads copy."""
    members = {"array": gemm.batched(operand), "width": operand.dims[-1]}
    if gemm.gather is None or not gemm.is_gathered(name):
        return members
    return members | {"routes": gemm.batched(gemm.gather.routes), "slots": Constant(gemm.gather.slots)}


def _stored_by_tma(gemm: Gemm, config: _Members) -> _Members | None:
    is_deferred = gemm.out.dtype == gemm.a.dtype and config["kWholeVectors"] and config["kColumns"] >= ATOM_COLUMNS
    if not is_deferred or "Activation" in config:
        return None
    matrices = gemm.groups if gemm.is_weight_gradient else 1
    return tensor_map(gemm.plan, gemm.out, _WARP_ROWS, (gemm.height, matrices, gemm.width), (1, gemm.height))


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
