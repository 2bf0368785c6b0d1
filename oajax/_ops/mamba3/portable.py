"""The scans of the portable tier. kernels/mamba3/scan.cuh explains them."""

from typing import Any

from oajax._ops.mamba3.arguments import Inputs, Options
from oajax._ops.mamba3.scans import Scans, batched, output_stage_arguments
from oajax._ops.sums import plan_sum
from oajax._ops.tensor_cores import tile_bytes
from oajax._runtime import Buffer, LaunchPlan

_CHUNK_ROWS = (32, 16)  # More rows cost scores that are half masked; fewer cost barriers.


class PortableScans(Scans):
    enough_blocks = 256

    def __init__(self, plan: LaunchPlan, options: Options, inputs: Inputs) -> None:
        super().__init__(plan, options, inputs)
        self.config["kRows"] = next(
            rows for rows in _CHUNK_ROWS if self._shared_bytes(rows) <= plan.architecture.shared_bytes
        )
        if self.config["kPaddedState"] <= 128 and self.config["kPaddedDim"] <= 64:
            self.blocks_per_processor = 2

    def forward(self, y: Buffer, final_ssm: Buffer | None) -> None:
        results = {"y": self.plan.batched(y), "final_ssm": self.plan.batched(final_ssm)}
        self.launch(
            "forward.cu:Mamba3Forward",
            self.entry(self.inputs.initial_ssm),
            output_stage_arguments(self.plan, self.options, self.inputs) | results,
        )

    def backward(self, gradients: Inputs, dy: Buffer, dfinal_ssm: Buffer | None, scratch: dict[str, Any]) -> None:
        plan, weights, dpre = self.plan, gradients.weights, scratch["dpre"]
        forward = self.entry(self.inputs.initial_ssm)
        self.launch(
            "backward_output.cu:Mamba3BackwardOutput",
            forward,
            {
                **output_stage_arguments(plan, self.options, self.inputs),
                **self.weight_gradients(weights, "mimo_o mimo_z norm skip"),
                **{name: scratch[name] for name in ("dpre", "checkpoints", "incoming", "dgamma")},
                "dy": plan.batched(dy),
                "dz": plan.batched(gradients.z),
            },
        )
        backward = self.entry(dfinal_ssm, dpre)
        self.launch(
            "backward_value.cu:Mamba3BackwardValue",
            backward,
            {
                **batched(plan, gradients, "v initial_ssm", "d"),
                **self.weight_gradients(weights, "mimo_v"),
                **{name: scratch[name] for name in ("dpre", "checkpoints", "donward", "anchors")},
            },
        )

        length, rank, groups, state = self.inputs.q.core
        of_heads = (
            plan.scratch((length, rank, self.heads, state), self.stored) if self.inputs.v.core[1] > groups else None
        )
        for entry, gradient, dbias, dtheta in (
            (forward, gradients.q, weights.q_bias, scratch["dtheta_query"]),
            (backward, gradients.k, weights.k_bias, scratch["dtheta_key"]),
        ):
            written = of_heads or gradient
            self.launch(
                "backward_query_key.cu:Mamba3BackwardQueryKey",
                entry,
                {
                    "dpre": dpre,
                    "of_heads": plan.batched(written),
                    "dbias": self.weight_gradient(dbias),
                    "dtheta": dtheta,
                },
                Out=written.dtype,
                kIsKey=entry is backward,
            )
            if of_heads:
                plan_sum(plan, of_heads, gradient, inner_axes=1)

    def summarize(self, summaries: Buffer, dpre: Buffer | None) -> None:
        self.launch(
            "summarize.cu:Mamba3Summarize", {}, {"dpre": dpre, "summaries": summaries}, kBackward=dpre is not None
        )

    def _shared_bytes(self, rows: int) -> int:
        def of_scan(key_width: int, value_width: int) -> int:
            tiles = sum(tile_bytes(rows, width, self.stored) for width in (key_width, key_width, value_width, rows))
            return tiles + 4 * rows * (value_width + 4 + 8 + 5)

        widths = self.config["kPaddedState"], self.config["kPaddedDim"]
        return max(of_scan(*widths), of_scan(*reversed(widths)))
