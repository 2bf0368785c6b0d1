"""The matrix products of kernels/gemm/gemm.cuh, for `ragged_dot`, `linear` and `moe_experts`."""

from oajax._ops.gemm.algorithms import choose_gemm, plan_gemm
from oajax._ops.gemm.factors import check_factors, for_gradients, size_obstacle
from oajax._ops.gemm.problem import Epilogue, Gather, Gemm

__all__ = [
    "Epilogue",
    "Gather",
    "Gemm",
    "check_factors",
    "choose_gemm",
    "for_gradients",
    "plan_gemm",
    "size_obstacle",
]
