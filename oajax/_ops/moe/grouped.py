"""The records and launch plans of the grouped products. kernels/moe/grouped.cuh explains them."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import Precision

from oajax._ops.moe.padded import padded_product
from oajax._ops.sizes import vector_width
from oajax._ops.tensor_cores import PANEL, boxed, math_type
from oajax._runtime import HOPPER, Buffer, Kernel, LaunchPlan, ceil_div
from oajax._runtime.expression import PROCESSORS, minimum

MAX_SIZE = 2**31 - 1024  # of one axis, with room to round up to a tile
_ROWS = 128


@dataclasses.dataclass(frozen=True)
class _Product(Kernel):
    dtype: np.dtype
    precision: Precision

    def extents(self, a: Any, b: Any, sizes: Any) -> tuple[int, ...]:
        return *a.shape, *b.shape, *sizes.shape

    def obstacle(self, a: Buffer, b: Buffer, _sizes: Buffer) -> str | None:
        size = max(*a.core, *b.core)
        return f"the kernels serve axes up to {MAX_SIZE}, got {size}" if size > MAX_SIZE else None

    def _plan(
        self, plan: LaunchPlan, out: Buffer, a: Buffer, b: Buffer, sizes: Buffer, *, outer: bool, transposed: bool
    ) -> None:
        (groups,), rows, (height, width) = sizes.core, a.core[0], out.core[-2:]
        run = min(vector_width(x.core[-1], x.dtype.itemsize) for x in (a, b))
        on_hopper = plan.choose_tier({HOPPER: _hopper_obstacle(a, b, out)}) is HOPPER
        columns = 256 if on_hopper and width > 128 else 128
        # Every group, and the rows past them, may end in a tile that is not full.
        count = groups if outer else min(rows // _ROWS + groups + 1, rows)
        tiles = plan.batch * (count * ceil_div(width, columns) * (ceil_div(height, _ROWS) if outer else 1))
        cuts = {"cuts": plan.scratch((count, 4), jnp.int32), "cuts_per_batch": count, "groups": groups}
        cuts["tickets"] = plan.scratch((1,), jnp.uint32) if on_hopper else None
        plan.launch(
            "moe/cut_groups.cu:CutGroups",
            {"kRows": _ROWS, "kWholeGroups": outer},
            cuts | {"sizes": plan.batched(sizes), "rows": rows},
            blocks=plan.batch,
        )

        config = {
            "Math": math_type(a.dtype, self.precision),
            "Out": out.dtype,
            "kRows": _ROWS,
            "kColumns": columns,
            "kTransposeA": outer,
            "kTransposeB": transposed,
            "kEvenWidth": width % 2 == 0,
        }
        arguments = cuts | {"out": plan.batched(out), "height": height, "width": width, "depth": a.core[not outer]}
        if on_hopper:
            plan.launch(
                "moe/hopper/ragged_dot.cu:HopperRaggedDot",
                config | {"kStages": 4 if columns == 256 else 6},
                arguments | _boxed_operands(plan, a, b, columns if transposed else PANEL) | {"tiles": tiles},
                blocks=minimum(PROCESSORS, tiles),
            )
        else:
            plan.launch(
                "moe/ragged_dot.cu:RaggedDot",
                config | {"kDepth": 128 // a.dtype.itemsize, "kRun": run},
                arguments | {"a": plan.batched(a), "b": plan.batched(b)},
                blocks=tiles,
            )


@dataclasses.dataclass(frozen=True)
class GroupedProduct(_Product):
    """Each group's rows times its matrix, or with `transposed` times that matrix's transpose."""

    name = "ragged_dot"
    transposed: bool = False

    def twin(self, rows: Array, matrices: Array, sizes: Array) -> Array:
        return padded_product(rows, matrices.mT if self.transposed else matrices, sizes, self.precision).astype(
            self.dtype
        )

    def plan(self, plan: LaunchPlan, out: Buffer, *operands: Buffer) -> None:
        self._plan(plan, out, *operands, outer=False, transposed=self.transposed)


class GroupedOuterProduct(_Product):
    """For each group, the sum of the outer products of its rows."""

    name = "ragged_dot's gradient"

    def twin(self, left: Array, right: Array, sizes: Array) -> Array:
        matrices = jnp.zeros_like(left, shape=(len(sizes), left.shape[1], right.shape[1]))
        out, pull = jax.vjp(lambda matrices: padded_product(left, matrices, sizes, self.precision), matrices)
        return pull(right.astype(out.dtype))[0].astype(self.dtype)

    def plan(self, plan: LaunchPlan, out: Buffer, *operands: Buffer) -> None:
        self._plan(plan, out, *operands, outer=True, transposed=False)


def _hopper_obstacle(a: Buffer, b: Buffer, out: Buffer) -> str | None:
    if a.dtype.itemsize != 2:
        return f"it takes bfloat16 and float16, not {a.dtype.name}"
    if widths := [x.core[-1] for x in (a, b, out) if x.core[-1] % 8]:  # TMA needs strides of 16 bytes.
        return f"it needs widths that are multiples of 8, got {widths[0]}"
    return None


def _boxed_operands(plan: LaunchPlan, a: Buffer, b: Buffer, b_rows: int) -> dict[str, Any]:
    if len(b.core) == 2:  # the overlapping windows of hopper/ragged_dot.cu
        return {name: boxed(plan, x, PANEL, (PANEL, *x.core), (1, 1)) for name, x in {"a": a, "b": b}.items()}
    groups, rows, columns = b.core
    return {
        "a": boxed(plan, a, PANEL, (a.core[0], 1, a.core[1])),
        "b": boxed(plan, b, b_rows, (rows, groups, columns), (1, rows)),
    }
