"""Tiles and launches of the matrix products in kernels/moe/grouped.cuh, for `ragged_dot` and `linear`.

One block owns an output's whole sum, and adds it in order. So no choice that is made here changes a bit.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import Precision
from jax.typing import DTypeLike

from oajax._ops.sizes import round_up, vector_width
from oajax._ops.tensor_cores import GROUP_ROWS, H100_PROCESSORS, PANEL, boxed, math_type
from oajax._runtime import HOPPER, Buffer, LaunchPlan, ceil_div
from oajax._runtime.expression import PROCESSORS, Extent, Integer, global_size, minimum, product
from oajax.reference.experts import promote_factors

MAX_SIZE = 2**31 - 1024  # of one axis, with room to round up to a tile
_STAGE_BYTES = 208 << 10
# With more column tiles than this, b no longer stays in L2 between row tiles, and these go in bands.
_COLUMNS_IN_L2, _WIDEST_BAND = 16, 16
_LOAD_RATE = 64  # of a processor, in bytes for each cycle


@dataclasses.dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    depth: int = PANEL


# In the order of preference. Small ones share out the columns of a product that has few rows.
_HOPPER_TILES = (Tile(128, 256), Tile(128, 128), Tile(64, 128), Tile(64, 64, 128))
_PORTABLE_TILES = (Tile(128, 128), Tile(128, 64), Tile(128, 32))


def check_factors(
    left: Array, right: Array, result: DTypeLike | None, names: tuple[str, str]
) -> tuple[Array, Array, Any]:
    """Both in one dtype, and the dtype of their product."""
    left, right = promote_factors(left, right)
    if not jnp.issubdtype(left.dtype, jnp.floating):
        raise TypeError(f"{names[0]} must have a float dtype if {names[1]} has none, got {left.dtype}")
    dtype = left.dtype if result is None else jax.dtypes.canonicalize_dtype(result)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"preferred_element_type must be a float dtype, got {dtype}")
    return left, right, dtype


def for_gradients(left: Array, right: Array, dout: Array) -> tuple[Array, ...]:
    """All in one dtype. A cotangent of another dtype may pass float16's range. It rounds to bfloat16 safely."""
    common = jnp.float32 if left.dtype == jnp.float16 and dout.dtype != left.dtype else left.dtype
    return tuple(x.astype(common) for x in (left, right, dout))


def size_obstacle(*sizes: int) -> str | None:
    return f"the kernels serve axes up to {MAX_SIZE}, got {max(sizes)}" if max(sizes) > MAX_SIZE else None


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

    def launch(self) -> None:
        plan, a, b, out = self.plan, self.a, self.b, self.out
        on_hopper = plan.choose_tier({HOPPER: self._hopper_obstacle()}) is HOPPER
        tile = self._choose_for_hopper() if on_hopper else self._choose_for_any_card()
        cuts = self._cuts(self._rows, tile)
        row_tiles = self._batch * cuts * (ceil_div(self._height, tile.rows) if self.outer else 1)
        tiles = row_tiles * ceil_div(self._width, tile.columns)
        has_tickets = on_hopper and (self.sizes is not None or self._busy_tiles(tile) > 2 * H100_PROCESSORS)
        band = min(ceil_div(out.shape[-1], tile.columns) // _COLUMNS_IN_L2, _WIDEST_BAND)
        config = {
            "Math": math_type(a.dtype, self.precision),
            "Out": out.dtype,
            "kRows": tile.rows,
            "kColumns": tile.columns,
            "kTransposeA": self.outer,
            "kTransposeB": self.transposed,
            "kEvenWidth": self._alignment(out) % 2 == 0,
        }
        arguments = {
            **self._plan_cuts(tile, cuts, has_tickets),
            "out": self._batched(out),
            "height": self._height,
            "width": self._width,
            "depth": self._rows if self.outer else a.dims[-1],
            "band": band if self.sizes is None and band > 1 else None,
            "row_tiles": row_tiles,
        }
        if on_hopper:
            stages = _STAGE_BYTES // (2 * tile.depth * (tile.rows + tile.columns))
            plan.launch(
                "moe/hopper/ragged_dot.cu:HopperRaggedDot",
                config | {"kDepth": tile.depth, "kStages": stages, "kBoxRows": self._box_rows},
                arguments | self._boxed_operands(tile) | {"tiles": tiles},
                blocks=minimum(PROCESSORS, tiles),
            )
        else:
            run = min(vector_width(self._alignment(x), x.dtype.itemsize) for x in (a, b))
            plan.launch(
                "moe/ragged_dot.cu:RaggedDot",
                config | {"kDepth": 128 // a.dtype.itemsize, "kRun": run},
                arguments | {"a": self._batched(a), "b": self._batched(b)},
                blocks=tiles,
            )

    @property
    def _batch(self) -> Integer:
        return product(self.out.dims[: self.out.nbatch])

    @property
    def _groups(self) -> int:
        return 1 if self.sizes is None else self.sizes.core[0]

    @property
    def _rows(self) -> Integer:
        """Of a, which are what the groups cut."""
        return product(self.a.core_dims[:-1])

    @property
    def _global_rows(self) -> int:
        return math.prod(self.a.core[:-1])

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

    def _batched(self, buffer: Buffer) -> dict[str, Any] | None:
        return self.plan.batched(buffer, self.out, self.out.nbatch)

    def _alignment(self, buffer: Buffer) -> int:
        """A divisor of the width that any device gets."""
        width = buffer.dims[-1]
        return global_size(width) // (self.plan.pieces[width.cut] if isinstance(width, Extent) else 1)

    def _cuts(self, rows: Any, tile: Tile) -> Any:
        if self.outer:
            return self._groups
        if self.sizes is None:
            return ceil_div(rows, tile.rows)
        # Every group, and the rows past them, may end in a tile that is not full.
        return min(rows // tile.rows + self._groups + 1, rows)

    def _busy_tiles(self, tile: Tile) -> int:
        """An estimate, on all devices."""
        *_, height, width = (1, *self.out.shape)
        down = max(ceil_div(self._global_rows, tile.rows), min(self._groups, self._global_rows))
        if self.outer:
            down = self._groups * ceil_div(height, tile.rows)
        return math.prod(self.out.shape[: self.out.nbatch]) * down * ceil_div(width, tile.columns)

    def _choose_for_hopper(self) -> Tile:
        largest = _HOPPER_TILES[self.out.shape[-1] <= 128]
        if self.outer or self._busy_tiles(largest) >= 2 * H100_PROCESSORS:
            return largest

        def cycles(tile: Tile) -> float:
            """For each step of 1 along the sum."""
            loaded = 2 * (min(tile.rows, round_up(self._global_rows, 8)) + tile.columns)
            waves = ceil_div(self._busy_tiles(tile), H100_PROCESSORS)
            return waves * max(tile.rows * tile.columns / 2048, loaded / _LOAD_RATE)

        return min(_HOPPER_TILES, key=cycles)

    def _choose_for_any_card(self) -> Tile:
        return next(
            (tile for tile in _PORTABLE_TILES if self._busy_tiles(tile) >= H100_PROCESSORS), _PORTABLE_TILES[-1]
        )

    def _hopper_obstacle(self) -> str | None:
        if self.a.dtype.itemsize != 2:
            return f"it takes bfloat16 and float16, not {self.a.dtype.name}"
        # TMA needs strides of 16 bytes.
        if widths := [width for width in map(self._alignment, (self.a, self.b, self.out)) if width % 8]:
            return f"it needs widths that are multiples of 8, got {widths[0]}"
        return None

    def _plan_cuts(self, tile: Tile, count: Integer, has_tickets: bool) -> dict[str, Any]:
        plan = self.plan
        members: dict[str, Any] = {"cuts_per_batch": count, "groups": self._groups}
        members["tickets"] = plan.scratch((1,), jnp.uint32) if has_tickets else None
        if self.sizes is not None:
            members["cuts"] = plan.scratch((count, 4), jnp.int32)
            plan.launch(
                "moe/cut_groups.cu:CutGroups",
                {"kRows": tile.rows, "kWholeGroups": self.outer},
                members | {"sizes": plan.batched(self.sizes), "rows": self._rows},
                blocks=plan.batch,
            )
        elif has_tickets:
            plan.zero(members["tickets"])
        return members

    def _boxed_operands(self, tile: Tile) -> dict[str, Any]:
        plan, a, b = self.plan, self.a, self.b
        if self.outer:  # the overlapping windows of hopper/ragged_dot.cu
            operands = {"a": a, "b": b}
            return {
                name: boxed(plan, x, PANEL, (PANEL, self._rows, x.dims[-1]), (1, 1)) for name, x in operands.items()
            }
        rows, columns = b.dims[-2:]
        return {
            "a": boxed(plan, a, self._box_rows, (self._rows, 1, a.dims[-1])),
            "b": boxed(
                plan, b, tile.columns if self.transposed else tile.depth, (rows, self._groups, columns), (1, rows)
            ),
        }
