"""The passes of the grouped GEMMs. kernels/gemm/scheduler.cuh explains them."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import Precision

from oajax._ops.gemm.algorithms import plan_gemm
from oajax._ops.gemm.factors import factors_obstacle
from oajax._ops.gemm.problem import Gemm
from oajax._ops.moe.padded import padded_gemm
from oajax._runtime import Buffer, LaunchPlan, Pass
from oajax.reference.quantization import dequantized


@dataclasses.dataclass(frozen=True)
class _GroupedPass(Pass):
    dtype: np.dtype
    precision: Precision

    def extents(self, a: Any, b: Any, sizes: Any) -> tuple[int, ...]:
        return *a.shape, *b.shape, *sizes.shape

    def obstacle(self, a: Buffer, b: Buffer, _sizes: Buffer) -> str | None:
        return factors_obstacle(a, b)


@dataclasses.dataclass(frozen=True)
class GroupedGemm(_GroupedPass):
    """Each group's rows times its matrix, or with `transposed` times that matrix's transpose."""

    name = "ragged_dot"
    transposed: bool = False

    def fallback(self, rows: Array, matrices: Array, sizes: Array) -> Array:
        matrices = dequantized(matrices, rows.dtype)
        right = matrices.mT if self.transposed else matrices
        return padded_gemm(rows, right, sizes, self.precision).astype(self.dtype)

    def plan(self, plan: LaunchPlan, out: Buffer, rows: Buffer, matrices: Buffer, sizes: Buffer) -> None:
        plan_gemm(Gemm(plan, self.precision, out, rows, matrices, sizes, transposes_b=self.transposed))


class GroupedWeightGradient(_GroupedPass):
    """For each group, the sum of the outer products of its rows."""

    name = "ragged_dot's gradient"

    def fallback(self, left: Array, right: Array, sizes: Array) -> Array:
        matrices = jnp.zeros_like(left, shape=(len(sizes), left.shape[1], right.shape[1]))
        out, pull = jax.vjp(lambda matrices: padded_gemm(left, matrices, sizes, self.precision), matrices)
        return pull(right.astype(out.dtype))[0].astype(self.dtype)

    def plan(self, plan: LaunchPlan, out: Buffer, left: Buffer, right: Buffer, sizes: Buffer) -> None:
        plan_gemm(Gemm(plan, self.precision, out, left, right, sizes, is_weight_gradient=True))
