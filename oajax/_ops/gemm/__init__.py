"""The GEMMs of kernels/gemm/gemm.cuh, for `ragged_dot`, `linear` and `moe_experts`."""
