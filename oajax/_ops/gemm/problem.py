"""The description of one product."""

import dataclasses
import math
from typing import Any

from jax.lax import Precision

from oajax._ops.gemm.tiles import GemmShape
from oajax._runtime import Buffer, LaunchPlan
from oajax._runtime.expression import Extent, Integer, global_size, product
from oajax._runtime.plan import Struct


@dataclasses.dataclass(frozen=True)
class Gather:
    """Operand "a" or "b" holds tokens, and the product's row r is token `routes[r] // slots`."""

    operand: str
    routes: Buffer
    slots: int


@dataclasses.dataclass(frozen=True)
class Epilogue:
    """One of kernels/gemm/activation.cuh."""

    kernel: str
    activation: Struct
    members: dict[str, Any]
    parts: int = 1  # that lie side by side in b, each as wide as the result
    widest_tile: int = 256


@dataclasses.dataclass(frozen=True)
class Gemm:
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

    @property
    def shape(self) -> GemmShape:
        out, rows = self.out, self.global_rows
        may_split = self.outer and self.sizes is not None
        height = out.shape[-2] if self.outer else None
        batch = math.prod(out.shape[: out.nbatch])
        return GemmShape(
            batch, self.groups, rows, height, self.parts * out.shape[-1], self.parts, may_split, self.plan.tuning
        )

    @property
    def batch(self) -> Integer:
        return product(self.out.dims[: self.out.nbatch])

    @property
    def groups(self) -> int:
        return 1 if self.sizes is None else self.sizes.core[0]

    @property
    def parts(self) -> int:
        return self.epilogue.parts if self.epilogue else 1

    @property
    def rows(self) -> Integer:
        """Of a, which are what the groups cut."""
        return self.gather.routes.dims[-1] if self.gather else product(self.a.core_dims[:-1])

    @property
    def global_rows(self) -> int:
        return self.gather.routes.shape[-1] if self.gather else math.prod(self.a.core[:-1])

    @property
    def height(self) -> Integer:
        return self.out.dims[-2] if self.outer else self.rows

    @property
    def width(self) -> Integer:
        return self.out.dims[-1]

    def is_gathered(self, operand: str) -> bool:
        return self.gather is not None and self.gather.operand == operand

    def batched(self, buffer: Buffer | None) -> dict[str, Any] | None:
        return self.plan.batched(buffer, self.out, self.out.nbatch)

    def alignment(self, buffer: Buffer) -> int:
        """A divisor of the width that any device gets."""
        width = buffer.dims[-1]
        return global_size(width) // (self.plan.pieces[width.cut] if isinstance(width, Extent) else 1)
