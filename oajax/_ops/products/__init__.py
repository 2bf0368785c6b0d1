"""The matrix products of kernels/moe/grouped.cuh, for `ragged_dot`, `linear` and `moe_experts`."""

from oajax._ops.products.factors import check_factors, for_gradients, size_obstacle
from oajax._ops.products.launch import Epilogue, Gather, Product

__all__ = ["Epilogue", "Gather", "Product", "check_factors", "for_gradients", "size_obstacle"]
