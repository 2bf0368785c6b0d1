"""The scans of the portable tier. kernels/mamba3/scan.cuh explains them."""

import jax.numpy as jnp

from oajax._ops.mamba3.members import output_stage_gradients, output_stage_members, value_gradients
from oajax._ops.mamba3.operands import Inputs, Options, Outputs
from oajax._ops.mamba3.scans import Scans, TokenSums
from oajax._ops.sums import plan_sum
from oajax._ops.tensor_cores import tile_bytes
from oajax._runtime import Buffer, LaunchPlan
from oajax._runtime.expression import product

_CHUNK_ROWS = (32, 16)  # More rows cost scores that are half masked; fewer cost barriers.


class PortableScans(Scans):
    enough_blocks = 256
    span = 32
    block_channels = 128

    def __init__(self, plan: LaunchPlan, options: Options, inputs: Inputs, *, is_invariant: bool) -> None:
        super().__init__(plan, options, inputs, is_invariant=is_invariant)
        self.config["kRows"] = next(
            rows for rows in _CHUNK_ROWS if self._shared_bytes(rows) <= plan.architecture.shared_bytes
        )
        if self.config["kPaddedState"] <= 128 and self.config["kPaddedDim"] <= 64:
            self.blocks_per_processor = 2

    def plan_forward(self, outputs: Outputs) -> None:
        entry = self.plan_entry(self.inputs.initial_ssm)
        output_stage = output_stage_members(self.plan, self.options, self.inputs)
        self.plan_scan("forward.cu:Mamba3Forward", entry, output_stage | self.plan.each_batched(**outputs._asdict()))

    def plan_backward(self, gradients: Inputs, sums: TokenSums, cotangents: Outputs) -> None:
        plan = self.plan
        dpre = self.new_dpre()
        between_scans = {"dpre": dpre, "checkpoints": self.new_checkpoints()}
        forward = self.plan_entry(self.inputs.initial_ssm)
        self.plan_scan(
            "backward_output.cu:Mamba3BackwardOutput",
            forward,
            {
                **output_stage_members(plan, self.options, self.inputs),
                **output_stage_gradients(plan, gradients),
                **between_scans,
                "incoming": sums.incoming,
                "dgamma": sums.dgamma,
                "dy": plan.batched(cotangents.y),
            },
        )
        backward = self.plan_entry(cotangents.final_ssm, dpre)
        self.plan_scan(
            "backward_value.cu:Mamba3BackwardValue",
            backward,
            {**value_gradients(plan, gradients), **between_scans, "donward": sums.donward, "anchors": sums.anchors},
        )

        length, rank, groups, state = self.inputs.q.core
        heads_share_groups = self.inputs.v.core[1] > groups
        of_heads = plan.scratch((length, rank, self.heads, state), self.stored) if heads_share_groups else None
        for entry, gradient, dbias, dtheta in (
            (forward, gradients.q, gradients.weights.q_bias, sums.dtheta_query),
            (backward, gradients.k, gradients.weights.k_bias, sums.dtheta_key),
        ):
            written = of_heads or gradient
            self.plan_scan(
                "backward_query_key.cu:Mamba3BackwardQueryKey",
                entry,
                {"dpre": dpre, "dtheta": dtheta, **plan.each_batched(of_heads=written, dbias=dbias)},
                Out=written.dtype,
                kIsKey=entry is backward,
            )
            if of_heads:
                width = product(gradient.core_dims[1:])
                plan_sum(
                    plan, of_heads, gradient, 1, "mamba3/padding.cu:Mamba3SumHeads", lengths=self.lengths, width=width
                )

    def _new_angles(self) -> Buffer:
        return self.per_token(self.inputs.angles, dtype=jnp.uint32)

    def _plan_summarize(self, summaries: Buffer, dpre: Buffer | None) -> None:
        arguments = {"dpre": dpre, "summaries": summaries}
        self.plan_scan("summarize.cu:Mamba3Summarize", {}, arguments, kBackward=dpre is not None)

    def _shared_bytes(self, rows: int) -> int:
        def of_scan(key_width: int, value_width: int) -> int:
            tiles = sum(tile_bytes(rows, width, self.stored) for width in (key_width, key_width, value_width, rows))
            return tiles + 4 * rows * (value_width + 4 + 8 + 5)

        widths = self.config["kPaddedState"], self.config["kPaddedDim"]
        return max(of_scan(*widths), of_scan(*reversed(widths)))
