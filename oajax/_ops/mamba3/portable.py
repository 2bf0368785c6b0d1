"""The scans of the portable tier. kernels/mamba3/scan.cuh explains them."""

from typing import Any

import jax.numpy as jnp

from oajax._ops.mamba3.operands import Inputs, Options
from oajax._ops.mamba3.scans import Division, Scans
from oajax._ops.sizes import next_power_of_two
from oajax._ops.sums import plan_sum
from oajax._ops.tensor_cores import tile_bytes
from oajax._runtime import Buffer, LaunchPlan
from oajax._runtime.expression import product

_CHUNK_ROWS = (32, 16)  # More rows cost scores that are half masked; fewer cost barriers.
_SLAB = 64


class PortableScans(Scans):
    span = 32
    block_channels = 128

    def __init__(self, plan: LaunchPlan, options: Options, inputs: Inputs, division: Division) -> None:
        super().__init__(plan, options, inputs, division)
        self.chunk_tokens = self._rows(has_covalues=True) // next_power_of_two(self.config["kRank"])
        if self.config["kPaddedState"] <= 128 and self.config["kPaddedDim"] <= 64:
            self.blocks_per_sm = 2

    def _plan_forward(self, entry: dict[str, Any], members: dict[str, Any]) -> None:
        self.plan_scan("forward.cu:Mamba3Forward", entry, members, kRows=self._rows(has_covalues=False))

    def _plan_query_scan(self, entry: dict[str, Any], members: dict[str, Any], dq: Buffer, dy: Buffer) -> None:
        members |= {"dy": self.plan.batched(dy)}
        self._plan_with_covalues("backward_query.cu:Mamba3BackwardQuery", entry, members, "query", dq)

    def _plan_key_scan(self, entry: dict[str, Any], members: dict[str, Any], dk: Buffer) -> None:
        self._plan_with_covalues("backward_key_value.cu:Mamba3BackwardKeyValue", entry, members, "key", dk)

    def _plan_with_covalues(
        self, kernel: str, entry: dict[str, Any], members: dict[str, Any], reader: str, gradient: Buffer
    ) -> None:
        length, rank, groups, state = gradient.core
        heads_share_groups = self.inputs.v.core[1] > groups
        shares = self.shares((length, rank, self.heads, state)) if heads_share_groups else gradient
        members |= {f"{reader}.shares": self.plan.batched(shares)}
        self.plan_scan(kernel, entry, members, Share=shares.dtype, kRows=self._rows(has_covalues=True))
        if heads_share_groups:
            padding = {"lengths": self.lengths, "width": product(gradient.core_dims[1:])}
            plan_sum(self.plan, shares, gradient, 1, "mamba3/padding.cu:Mamba3SumHeads", **padding)

    def _new_angles(self) -> Buffer:
        return self.per_token(self.inputs.angles, dtype=jnp.uint32)

    def _new_own_coscores(self) -> Buffer:
        return self.per_token(self.config["kRank"], self.config["kRank"])

    def _plan_summarize(self, summaries: Buffer, dpre: Buffer | None) -> None:
        members, rows = {"dpre": dpre, "summaries": summaries}, self._rows(has_covalues=False)
        self.plan_scan("summarize.cu:Mamba3Summarize", {}, members, kBackward=dpre is not None, kRows=rows)

    def _rows(self, *, has_covalues: bool) -> int:
        state, dim = self.config["kPaddedState"], self.config["kPaddedDim"]

        def shared_bytes(rows: int) -> int:
            writers, values, scores = (tile_bytes(rows, width, self.stored) for width in (state, dim, rows))
            if not has_covalues:
                return 2 * writers + values + scores + 4 * rows * (dim + 4 + 8 + 6)
            readers = max(writers, tile_bytes(dim, _SLAB, self.stored))
            return readers + writers + 2 * values + scores + 4 * rows * (max(state, dim) + 4 + 16 + 6)

        return next(rows for rows in _CHUNK_ROWS if shared_bytes(rows) <= self.plan.architecture.shared_bytes)
