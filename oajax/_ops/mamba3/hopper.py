"""The scans of the Hopper tier. kernels/mamba3/hopper/chunk.cuh explains them."""

import math
from typing import Any

import jax.numpy as jnp

from oajax._ops.mamba3.members import output_stage_gradients, output_stage_members, value_gradients
from oajax._ops.mamba3.operands import Inputs, Options, Outputs
from oajax._ops.mamba3.scans import Scans, TokenSums
from oajax._ops.sizes import round_up
from oajax._ops.tensor_cores import GROUP_ROWS, H100_PROCESSORS, boxed
from oajax._runtime import Buffer, LaunchPlan, ceil_div
from oajax._runtime.expression import Constant, Integer, constant_if_known


def obstacle(inputs: Inputs) -> str | None:
    _, rank, _, state = inputs.q.core
    served: dict[str, tuple[Any, list[Any]]] = {
        "the dtype": (inputs.v.dtype.name, ["bfloat16"]),
        "R": (rank, [1, 2, 4]),
        "P": (inputs.v.core[-1], [64, 128]),
        "N": (state, [64, 128]),
    }
    for name, (given, values) in served.items():
        if given not in values:
            return f"it needs {name} to be {' or '.join(map(str, values))}, got {given}"
    return None


class HopperScans(Scans):
    enough_blocks = 128  # One fills a processor.
    span = 64
    block_channels = 64
    terms_per_block = 4  # Each warp writes its own.

    def __init__(self, plan: LaunchPlan, options: Options, inputs: Inputs, *, is_invariant: bool) -> None:
        super().__init__(plan, options, inputs, is_invariant=is_invariant)
        self.rank = inputs.q.core[1]
        self.chunk_tokens = GROUP_ROWS // self.rank
        self.terms_per_token = self.rank * self.parts
        self.norm_cluster = 1 if inputs.weights.norm is None else self.parts

    def plan_forward(self, outputs: Outputs) -> None:
        inputs = self.inputs
        self._plan_walk(
            "forward.cu:Mamba3HopperForward",
            self.plan_entry(inputs.initial_ssm),
            {"readers": inputs.q, "writers": inputs.k, "v": inputs.v, "z": inputs.z},
            output_stage_members(self.plan, self.options, inputs) | self.plan.each_batched(**outputs._asdict()),
            cluster=self.norm_cluster,
        )

    def plan_backward(self, gradients: Inputs, sums: TokenSums, cotangents: Outputs) -> None:
        plan, inputs = self.plan, self.inputs
        dpre, checkpoints = self.new_dpre(), self.new_checkpoints()
        chunks = ceil_div(self.length, self.chunk_tokens)
        shares = self.per_head(self.parts, chunks, GROUP_ROWS, self.config["kState"], dtype=jnp.bfloat16)

        def reader_gradient(dbias: Buffer, dtheta: Buffer | None, along: Buffer) -> dict[str, Any]:
            return {"shares": shares, "dbias": plan.batched(dbias), "dtheta": dtheta, "along": along}

        self._plan_rounds(
            "backward_query.cu:Mamba3HopperBackwardQuery",
            self.plan_entry(inputs.initial_ssm),
            {"readers": inputs.q, "writers": inputs.k, "v": inputs.v, "z": inputs.z, "dy": cotangents.y},
            {
                **output_stage_members(plan, self.options, inputs),
                **output_stage_gradients(plan, gradients),
                "query": reader_gradient(gradients.weights.q_bias, sums.dtheta_query, sums.incoming),
                "dpre": self._boxed_scratch(dpre, GROUP_ROWS),
                "checkpoints": checkpoints,
                "dgamma": sums.dgamma,
            },
            cluster=self.norm_cluster,
        )
        self._plan_sum_of_heads(shares, gradients.q)
        self._plan_rounds(
            "backward_key_value.cu:Mamba3HopperBackwardKeyValue",
            self.plan_entry(cotangents.final_ssm, dpre),
            {"readers": inputs.k, "writers": inputs.q, "v": inputs.v, "dpre": dpre},
            {
                **value_gradients(plan, gradients),
                "key": reader_gradient(gradients.weights.k_bias, sums.dtheta_key, sums.donward),
                "checkpoints": checkpoints,
                "anchors": sums.anchors,
            },
        )
        self._plan_sum_of_heads(shares, gradients.k)

    def _new_angles(self) -> Buffer:
        return self.per_token(2 * round_up(self.inputs.angles, 32), dtype=jnp.bfloat16)

    def _plan_summarize(self, summaries: Buffer, dpre: Buffer | None) -> None:
        inputs = self.inputs
        sources = {"writers": inputs.q, "dpre": dpre} if dpre else {"writers": inputs.k, "v": inputs.v}
        arguments = {"summaries": summaries}
        self._plan_walk("summarize.cu:Mamba3HopperSummarize", {}, sources, arguments, kBackward=dpre is not None)

    @property
    def _members(self) -> Integer:
        """Of a group."""
        return self.heads // self.inputs.q.dims[-2]

    @property
    def _second_rounds(self) -> Integer:
        """1 if the odd heads wait for the even ones and add to their shares, which halves what `sum_heads` reads.

        That costs nothing if the blocks run in an even number of equal waves anyway. Otherwise it is 0.
        """
        if self.inputs.lengths is not None or self.global_scans * self.splits * self.parts <= H100_PROCESSORS:
            return 0
        waves = ceil_div(self.blocks, H100_PROCESSORS)
        return _is_even(waves) * _is_even(self._members)

    def _plan_rounds(self, kernel: str, entry: dict[str, Any], *arguments: Any, cluster: int = 1) -> None:
        rounds = 1 + self._second_rounds
        for number, blocks in enumerate((self.blocks // rounds, self.blocks // 2 * self._second_rounds)):
            if blocks != 0:
                turn = {"round": Constant(number), "rounds": rounds}
                self._plan_walk(kernel, entry | turn, *arguments, blocks=blocks, cluster=cluster, kHasCovalues=True)

    def _plan_walk(
        self, kernel: str, entry: dict[str, Any], sources: dict[str, Any], arguments: dict[str, Any], **options: Any
    ) -> None:
        """`sources` has the arrays of `ChunkSources` that differ between the kernels."""
        length, _, groups, state = self.inputs.q.core_dims

        def box(name: str, buffer: Buffer) -> dict[str, Any] | None:
            if name in ("readers", "writers"):
                return boxed(self.plan, buffer, GROUP_ROWS, (length * self.rank, groups, state))
            if name == "dpre":
                return self._boxed_scratch(buffer, GROUP_ROWS)
            return boxed(self.plan, buffer, self.chunk_tokens)

        boxes = {name: box(name, buffer) for name, buffer in sources.items() if buffer}
        tiles = {"kHasZ": "z" in boxes, "kHasDy": "dy" in boxes, "kHasCovalues": False}
        boxes["turns"] = self._boxed_scratch(self.angles, self.chunk_tokens)
        boxes["weights"] = self._boxed_scratch(self.token_weights, 1 + self.chunk_tokens)
        self.plan_scan(f"hopper/{kernel}", entry, arguments | {"sources": boxes}, **tiles | options)

    def _boxed_scratch(self, buffer: Buffer | None, box_rows: int) -> dict[str, Any] | None:
        """It is `[H, rows..., columns]`."""
        if buffer is None:
            return None
        rows = math.prod(buffer.core[1:-1])
        return boxed(self.plan, buffer, box_rows, (rows, self.heads, buffer.core[-1]), steps=(1, rows))

    def _plan_sum_of_heads(self, shares: Buffer, gradient: Buffer) -> None:
        groups = gradient.dims[-2]
        patches = groups * (shares.core[2] * self.config["kState"] // 16)
        self.plan.launch(
            "mamba3/hopper/sum_heads.cu:Mamba3HopperSumHeads",
            {name: self.config[name] for name in ("kRank", "kState")},
            {
                "shares": shares,
                "out": self.plan.batched(gradient),
                "lengths": self.lengths,
                "groups": constant_if_known(groups),
                "members": self._members * self.parts // (1 + self._second_rounds),
            },
            blocks=self.plan.batch * patches,
        )


def _is_even(count: Integer) -> Integer:
    """1 or 0, in the arithmetic that a plan has."""
    return 1 + count // 2 * 2 + count * -1
