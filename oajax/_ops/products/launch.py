"""The launches of one product."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
from jax.lax import Precision

from oajax._ops.products.tiles import Tile, Work
from oajax._ops.sizes import round_up, vector_width
from oajax._ops.sums import plan_sum
from oajax._ops.tensor_cores import GROUP_ROWS, H100_PROCESSORS, PANEL, boxed, math_type
from oajax._runtime import HOPPER, Buffer, LaunchPlan, ceil_div
from oajax._runtime.expression import PROCESSORS, Constant, Extent, Integer, global_size, minimum, product
from oajax._runtime.plan import Struct

_STAGE_BYTES = 208 << 10
# With more column tiles than this, b no longer stays in L2 between row tiles, and these go in bands.
_COLUMNS_IN_L2, _WIDEST_BAND = 16, 16
_VECTOR = 8  # TMA needs strides of 16 bytes.
_WORTH_WIDENING = 512  # If every side of a group's product is this long, a copy costs less than Hopper's kernel saves.
_WIDEN_THREADS = 256
# Up to here, a launch that cuts the groups takes longer than a scan of their sizes for each tile.
_MOST_SCANNED_GROUPS, _MOST_SCANNED_ROWS = 384, 512


@dataclasses.dataclass(frozen=True)
class Gather:
    """Operand "a" or "b" holds tokens, and the product's row r is token `routes[r] // slots`."""

    operand: str
    routes: Buffer
    slots: int


@dataclasses.dataclass(frozen=True)
class Epilogue:
    """One of kernels/moe/activation.cuh."""

    kernel: str
    activation: Struct
    members: dict[str, Any]
    parts: int = 1  # that lie side by side in b, each as wide as the result
    widest_tile: int = 256


@dataclasses.dataclass(frozen=True)
class Product:
    """`out = a b`, with a transposed if it is `outer`, and b if it is `transposed`. Without `sizes` there is one group.

    A buffer's core is a matrix, or several, whose rows may span several axes.
    """

    plan: LaunchPlan
    precision: Precision
    out: Buffer
    a: Buffer
    b: Buffer
    sizes: Buffer | None = None
    outer: bool = False
    transposed: bool = False
    bias: Buffer | None = None
    gather: Gather | None = None
    epilogue: Epilogue | None = None

    def launch(self) -> None:
        plan, out = self.plan, self.out
        on_hopper, tile = self._choose()
        if tile.splits > 1:
            out = plan.scratch((self._groups, tile.splits, *out.dims[-2:]), jnp.float32)
        cuts = self._cuts(self._rows, tile)
        row_tiles = self._batch * cuts * (ceil_div(self._height, tile.rows) if self.outer else 1)
        tiles = row_tiles * ceil_div(self._width, tile.columns // self._parts)
        is_small = self._work.busy_tiles(tile) <= 2 * H100_PROCESSORS
        scans = self._may_scan_sizes and (is_small or self._global_rows <= _MOST_SCANNED_ROWS)
        has_tickets = on_hopper and not scans and (self.sizes is not None or not is_small)
        band = min(ceil_div(out.shape[-1], tile.columns) // _COLUMNS_IN_L2, _WIDEST_BAND)
        config = {
            "Math": math_type(self.a.dtype, self.precision),
            "Out": out.dtype,
            "kRows": tile.rows,
            "kColumns": tile.columns,
            "kParts": self._parts,
            "kTransposeA": self.outer,
            "kTransposeB": self.transposed,
            "kGatherA": self._is_gathered("a"),
            "kGatherB": self._is_gathered("b"),
            "kScannedGroups": self._groups * scans,
            "kHasBias": self.bias is not None,
            "kEvenWidth": self._alignment(out) % 2 == 0,
        }
        arguments = {
            **self._plan_cuts(tile, cuts, has_tickets, scans),
            "out": self._batched(out),
            "bias": self._batched(self.bias),
            "height": self._height,
            "width": self._width,
            "depth": self._rows if self.outer else self.a.dims[-1],
            "band": band if self.sizes is None and band > 1 else None,
            "row_tiles": row_tiles,
        }
        if self.gather:
            arguments |= {"routes": self._batched(self.gather.routes), "slots": Constant(self.gather.slots)}
        if self.epilogue:
            config["Activation"] = self.epilogue.activation
            arguments |= self.epilogue.members
        launch = self._launch_on_hopper if on_hopper else self._launch_on_any_card
        launch(self.epilogue.kernel if self.epilogue else "RaggedDot", tile, config, arguments, tiles)
        if tile.splits > 1:
            plan_sum(plan, out, self.out, inner_axes=2)

    def column_tiles(self) -> int:
        return ceil_div(self._work.columns, self._choose()[1].columns)

    def _choose(self) -> tuple[bool, Tile]:
        on_hopper = self.plan.choose_tier({HOPPER: self._hopper_obstacle()}) is HOPPER
        widest = self.epilogue.widest_tile if self.epilogue else Epilogue.widest_tile
        return on_hopper, self._work.tile_for_hopper(widest) if on_hopper else self._work.tile_for_any_card()

    def _launch_on_hopper(self, kernel: str, tile: Tile, config: Any, arguments: Any, tiles: Integer) -> None:
        config |= {
            "kDepth": tile.depth,
            "kStages": _STAGE_BYTES // (2 * tile.depth * (tile.rows + tile.columns)),
            "kBoxRows": self._box_rows,
            "kWholeVectors": self._alignment(self.out) % _VECTOR == 0,
        }
        arguments |= self._boxed_operands(tile) | {"tiles": tiles}
        self.plan.launch(
            f"moe/hopper/ragged_dot.cu:Hopper{kernel}", config, arguments, blocks=minimum(PROCESSORS, tiles)
        )

    def _launch_on_any_card(self, kernel: str, _tile: Tile, config: Any, arguments: Any, tiles: Integer) -> None:
        a, b = self.a, self.b
        run = min(vector_width(self._alignment(x), a.dtype.itemsize) for x in (a, self.out if self._parts > 1 else b))
        config |= {"kDepth": 128 // a.dtype.itemsize, "kRun": run}
        arguments |= {"a": self._batched(a), "b": self._batched(b)}
        self.plan.launch(f"moe/ragged_dot.cu:{kernel}", config, arguments, blocks=tiles)

    @property
    def _work(self) -> Work:
        out, rows = self.out, self._global_rows
        may_split = self.outer and self.sizes is not None
        height = out.shape[-2] if self.outer else None
        batch = math.prod(out.shape[: out.nbatch])
        return Work(batch, self._groups, rows, height, self._parts * out.shape[-1], self._parts, may_split)

    @property
    def _batch(self) -> Integer:
        return product(self.out.dims[: self.out.nbatch])

    @property
    def _groups(self) -> int:
        return 1 if self.sizes is None else self.sizes.core[0]

    @property
    def _may_scan_sizes(self) -> bool:
        return self.sizes is not None and not self.outer and self._groups <= _MOST_SCANNED_GROUPS

    @property
    def _parts(self) -> int:
        return self.epilogue.parts if self.epilogue else 1

    @property
    def _rows(self) -> Integer:
        """Of a, which are what the groups cut."""
        return self.gather.routes.dims[-1] if self.gather else product(self.a.core_dims[:-1])

    @property
    def _global_rows(self) -> int:
        return self.gather.routes.shape[-1] if self.gather else math.prod(self.a.core[:-1])

    @property
    def _height(self) -> Integer:
        return self.out.dims[-2] if self.outer else self._rows

    @property
    def _width(self) -> Integer:
        return self.out.dims[-1]

    @property
    def _box_rows(self) -> int:
        """Of one copy from a. The other rows of a tile keep garbage, which goes nowhere."""
        return GROUP_ROWS if self.outer else min(round_up(self._global_rows, 8), GROUP_ROWS)

    def _is_gathered(self, operand: str) -> bool:
        return self.gather is not None and self.gather.operand == operand

    def _batched(self, buffer: Buffer | None) -> dict[str, Any] | None:
        return self.plan.batched(buffer, self.out, self.out.nbatch)

    def _alignment(self, buffer: Buffer) -> int:
        """A divisor of the width that any device gets."""
        width = buffer.dims[-1]
        return global_size(width) // (self.plan.pieces[width.cut] if isinstance(width, Extent) else 1)

    def _cuts(self, rows: Any, tile: Tile) -> Any:
        if self.outer:
            return self._groups * tile.splits
        if self.sizes is None:
            return ceil_div(rows, tile.rows)
        # Every group, and the rows past them, may end in a tile that is not full.
        return min(rows // tile.rows + self._groups + 1, rows)

    def _hopper_obstacle(self) -> str | None:
        if self.a.dtype.itemsize != 2:
            return f"it takes bfloat16 and float16, not {self.a.dtype.name}"
        widths = [width for width in map(self._alignment, (self.a, self.b, self.out)) if width % _VECTOR]
        if widths and not self._may_widen():
            return f"it needs widths that are multiples of {_VECTOR}, got {widths[0]}"
        return None

    def _may_widen(self) -> bool:
        plan = self.plan
        # Scratch follows the result's batch and shards, which a shared operand does not.
        if plan.pieces or plan.global_batch > 1 or self.gather:
            return False
        return min(self._global_rows // self._groups, self.a.shape[-1], self.out.shape[-1]) >= _WORTH_WIDENING

    def _widened(self, matrix: Buffer) -> Buffer:
        """It, or a copy whose rows TMA can read."""
        if self._alignment(matrix) % _VECTOR == 0:
            return matrix
        *leading, width = matrix.core
        copy = self.plan.scratch((*leading, round_up(width, _VECTOR)), matrix.dtype)
        self.plan.launch(
            "moe/widen.cu:WidenRows",
            {"T": matrix.dtype, "kThreads": _WIDEN_THREADS, "kRun": vector_width(width, matrix.dtype.itemsize)},
            {"narrow_rows": matrix, "wide_rows": copy, "rows": math.prod(leading), "width": Constant(width)},
            blocks=ceil_div(math.prod(copy.core), _VECTOR * _WIDEN_THREADS),
        )
        return copy

    def _plan_cuts(self, tile: Tile, count: Integer, has_tickets: bool, scans: bool) -> dict[str, Any]:
        plan = self.plan
        members: dict[str, Any] = {"cuts_per_batch": count, "groups": self._groups}
        members["tickets"] = plan.scratch((1,), jnp.uint32) if has_tickets else None
        if scans:
            members["sizes"] = plan.batched(self.sizes)
        elif self.sizes is not None:
            members["cuts"] = plan.scratch((count, 4), jnp.int32)
            splits = Constant(tile.splits) if tile.splits > 1 else None
            plan.launch(
                "moe/cut_groups.cu:CutGroups",
                {"kRows": tile.rows, "kWholeGroups": self.outer},
                members | {"sizes": plan.batched(self.sizes), "rows": self._rows, "splits": splits},
                blocks=plan.batch,
            )
        elif has_tickets:
            plan.zero(members["tickets"])
        return members

    def _boxed_operands(self, tile: Tile) -> dict[str, Any]:
        plan = self.plan
        members: dict[str, Any] = {}
        for name, operand in {"a": self.a, "b": self.b}.items():
            if self._is_gathered(name):
                members["tokens"] = self._batched(operand)
                continue
            matrix = self._widened(operand)
            columns = matrix.dims[-1]
            if self.outer:  # the overlapping windows of hopper/ragged_dot.cu
                members[name] = boxed(plan, matrix, PANEL, (PANEL, self._rows, columns), (1, 1))
            elif name == "a":
                members[name] = boxed(plan, matrix, self._box_rows, (self._rows, 1, columns))
            else:
                rows, box_rows = matrix.dims[-2], tile.columns if self.transposed else tile.depth
                members[name] = boxed(plan, matrix, box_rows, (rows, self._groups, columns), (1, rows))
        return members
