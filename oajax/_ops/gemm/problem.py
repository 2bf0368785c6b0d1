"""The description of one GEMM."""

import dataclasses
import math
from typing import Any

from jax.lax import Precision

from oajax._runtime import Buffer, LaunchPlan
from oajax._runtime.expression import Extent, Integer, global_size, product
from oajax.reference.quantization import Quantized, is_quantized


@dataclasses.dataclass(frozen=True)
class Gather:
    """Operand "a" or "b" holds tokens, and the GEMM's row r is token `routes[r] // slots`."""

    operand: str
    routes: Buffer
    slots: int


@dataclasses.dataclass(frozen=True)
class Epilogue:
    """One that extends the plain `Store` of kernels/gemm/epilogue.cuh."""

    kernel: str
    config: dict[str, Any]
    members: dict[str, Any]
    sections: int = 1  # that lie side by side in b, each as wide as the result
    widest_tile: int = 256  # on Hopper


@dataclasses.dataclass(frozen=True)
class Gemm:
    """`out = a b`, or `aᵀ b` for each group in a weight gradient. Without `sizes` there is one group.

    A buffer's core is a matrix, or several, whose rows may span several axes.
    """

    plan: LaunchPlan
    precision: Precision
    out: Buffer
    a: Buffer
    b: Any  # a buffer; a `Quantized` of buffers leaves its values here
    sizes: Buffer | None = None
    is_weight_gradient: bool = False
    transposes_b: bool = False
    bias: Buffer | None = None
    gather: Gather | None = None
    epilogue: Epilogue | None = None
    may_skip_if_empty: bool = False  # If its one group has no rows, `out` may stay as it is.
    may_split_k: bool = False  # A row's bits then depend on the other rows.
    quantized: Quantized | None = None

    def __post_init__(self) -> None:
        if is_quantized(self.b):
            object.__setattr__(self, "quantized", self.b)
            object.__setattr__(self, "b", self.b.values)

    @property
    def batch(self) -> Integer:
        return product(self.out.dims[: self.out.nbatch])

    @property
    def groups(self) -> int:
        return 1 if self.sizes is None else self.sizes.core[0]

    @property
    def sections(self) -> int:
        return self.epilogue.sections if self.epilogue else 1

    @property
    def widest_tile(self) -> int:
        return (self.epilogue or Epilogue).widest_tile

    @property
    def rows(self) -> Integer:
        """Of a, which are what the groups divide."""
        return self.gather.routes.dims[-1] if self.gather else product(self.a.core_dims[:-1])

    @property
    def global_rows(self) -> int:
        return self.gather.routes.shape[-1] if self.gather else math.prod(self.a.core[:-1])

    @property
    def height(self) -> Integer:
        return self.out.dims[-2] if self.is_weight_gradient else self.rows

    @property
    def width(self) -> Integer:
        return self.out.dims[-1]

    @property
    def size_k(self) -> Integer:
        return self.rows if self.is_weight_gradient else self.a.dims[-1]

    @property
    def global_columns(self) -> int:
        """Of b, in all its sections."""
        return self.sections * self.out.shape[-1]

    def is_gathered(self, operand: str) -> bool:
        return self.gather is not None and self.gather.operand == operand

    def batched(self, buffer: Buffer | None) -> dict[str, Any] | None:
        return self.plan.batched(buffer, self.out, self.out.nbatch)

    def alignment(self, buffer: Buffer) -> int:
        """A divisor of the width that any device gets."""
        width = buffer.dims[-1]
        return global_size(width) // (self.plan.shards[width.axis] if isinstance(width, Extent) else 1)
