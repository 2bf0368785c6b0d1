"""The GEMMs of kernels/gemm/scheduler.cuh, for `linear`, `ragged_dot`, `moe_experts` and the head."""
