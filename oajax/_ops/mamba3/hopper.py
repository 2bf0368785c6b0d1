"""The scans of the Hopper tier. kernels/mamba3/hopper/chunk.cuh explains them."""

import math
from typing import Any

import jax.numpy as jnp

from oajax._ops.mamba3.members import output_stage_gradients, output_stage_members, value_gradients
from oajax._ops.mamba3.operands import Inputs, Options, Outputs
from oajax._ops.mamba3.scans import Scans, TokenSums
from oajax._ops.tensor_cores import boxed
from oajax._runtime import Buffer, ceil_div
from oajax._runtime.expression import constant_if_known

_RANK, _DIM, _TOKENS = 4, 64, 16


def obstacle(options: Options, inputs: Inputs) -> str | None:
    _, rank, _, state = inputs.q.core
    served: dict[str, tuple[Any, list[Any]]] = {
        "the dtype": (inputs.v.dtype.name, ["bfloat16"]),
        "rotary": (options.rotary, ["half"]),
        "R": (rank, [_RANK]),
        "P": (inputs.v.core[-1], [_DIM]),
        "N": (state, [64, 128]),
        "A": (inputs.angles, [16, 32, 48, 64]),
    }
    for name, (given, values) in served.items():
        if given not in values:
            return f"it needs {name} to be {' or '.join(map(str, values))}, got {given}"
    return None


class HopperScans(Scans):
    enough_blocks = 128  # One fills a processor.
    parts_per_split = 4  # Each warp writes its own.

    def plan_forward(self, outputs: Outputs) -> None:
        inputs = self.inputs
        entry = self.plan_entry(inputs.initial_ssm)
        self.plan_scan(
            "hopper/forward.cu:Mamba3HopperForward",
            entry,
            {
                **output_stage_members(self.plan, self.options, inputs),
                **self.plan.each_batched(**outputs._asdict()),
                "sources": self._sources(readers=inputs.q, writers=inputs.k, v=inputs.v, z=inputs.z),
            },
        )

    def plan_backward(self, gradients: Inputs, sums: TokenSums, cotangents: Outputs) -> None:
        plan, inputs = self.plan, self.inputs
        dpre = self.new_dpre()
        checkpoints = self.new_checkpoints()
        of_heads = self.per_head(
            ceil_div(self.length, _TOKENS), _TOKENS * _RANK, self.config["kState"], dtype=jnp.bfloat16
        )

        def reader_gradient(dbias: Buffer, dtheta: Buffer | None, along: Buffer) -> dict[str, Any]:
            return {"of_heads": of_heads, "dbias": plan.batched(dbias), "dtheta": dtheta, "along": along}

        forward = self.plan_entry(inputs.initial_ssm)
        self.plan_scan(
            "hopper/backward_query.cu:Mamba3HopperBackwardQuery",
            forward,
            {
                **output_stage_members(plan, self.options, inputs),
                **output_stage_gradients(plan, gradients),
                "sources": self._sources(readers=inputs.q, writers=inputs.k, v=inputs.v, z=inputs.z, dy=cotangents.y),
                "query": reader_gradient(gradients.weights.q_bias, sums.dtheta_query, sums.incoming),
                "query.dpre": self._boxed_scratch(dpre, _TOKENS * _RANK),
                "checkpoints": checkpoints,
                "dgamma": sums.dgamma,
            },
        )
        self._plan_sum_of_heads(of_heads, gradients.q)
        backward = self.plan_entry(cotangents.final_ssm, dpre)
        self.plan_scan(
            "hopper/backward_key_value.cu:Mamba3HopperBackwardKeyValue",
            backward,
            {
                **value_gradients(plan, gradients),
                "sources": self._sources(readers=inputs.k, writers=inputs.q, v=inputs.v, dpre=dpre),
                "key": reader_gradient(gradients.weights.k_bias, sums.dtheta_key, sums.donward),
                "checkpoints": checkpoints,
                "anchors": sums.anchors,
            },
        )
        self._plan_sum_of_heads(of_heads, gradients.k)

    def _plan_summarize(self, summaries: Buffer, dpre: Buffer | None) -> None:
        inputs = self.inputs
        sources = self._sources(writers=inputs.q, dpre=dpre) if dpre else self._sources(writers=inputs.k, v=inputs.v)
        arguments = {"sources": sources, "summaries": summaries}
        self.plan_scan("hopper/summarize.cu:Mamba3HopperSummarize", {}, arguments, kBackward=dpre is not None)

    def _sources(
        self, *, writers: Buffer, readers: Buffer | None = None, dpre: Buffer | None = None, **like_v: Buffer | None
    ) -> dict[str, Any]:
        """The members of `ChunkSources`."""
        length, _, groups, state = self.inputs.q.core_dims
        by_rank = (length * _RANK, groups, state)
        return {
            "phases": self._boxed_scratch(self.phases, _TOKENS),
            "weights": self._boxed_scratch(self.token_weights, 1 + _TOKENS),
            "dpre": self._boxed_scratch(dpre, _TOKENS * _RANK),
            "readers": readers and boxed(self.plan, readers, _TOKENS * _RANK, by_rank),
            "writers": boxed(self.plan, writers, _TOKENS * _RANK, by_rank),
            **{member: buffer and boxed(self.plan, buffer, _TOKENS) for member, buffer in like_v.items()},
        }

    def _boxed_scratch(self, buffer: Buffer | None, box_rows: int) -> dict[str, Any] | None:
        """It is `[H, rows..., columns]`."""
        if buffer is None:
            return None
        rows = math.prod(buffer.core[1:-1])
        return boxed(self.plan, buffer, box_rows, (rows, self.heads, buffer.core[-1]), steps=(1, rows))

    def _plan_sum_of_heads(self, of_heads: Buffer, gradient: Buffer) -> None:
        groups = gradient.dims[-2]
        patches = groups * (of_heads.core[1] * self.config["kState"] // 16)
        self.plan.launch(
            "mamba3/hopper/sum_heads.cu:Mamba3HopperSumHeads",
            self.config,
            {
                "of_heads": of_heads,
                "out": self.plan.batched(gradient),
                "length": self.length,
                "groups": constant_if_known(groups),
                "members": constant_if_known(self.heads // groups),
            },
            blocks=self.plan.batch * patches,
        )
