"""The scans of the Hopper tier. kernels/mamba3/hopper/chunk.cuh explains them."""

import math
from typing import Any

import jax.numpy as jnp

from oajax._ops.mamba3.operands import Inputs, Options
from oajax._ops.mamba3.scans import Division, Scans
from oajax._ops.sizes import round_up
from oajax._ops.tensor_cores import WARPGROUP_ROWS, tensor_map
from oajax._runtime import Buffer, LaunchPlan, ceil_div
from oajax._runtime.expression import Constant, Integer, constant_if_known


class HopperScans(Scans):
    span = 64
    block_channels = 64

    def __init__(self, plan: LaunchPlan, options: Options, inputs: Inputs, division: Division) -> None:
        super().__init__(plan, options, inputs, division)
        self.rank = inputs.q.core[1]
        self.chunk_tokens = WARPGROUP_ROWS // self.rank
        self.terms_per_token = self.rank * self.parts
        self.norm_cluster = 1 if inputs.weights.norm is None else self.parts

    def _plan_forward(self, entry: dict[str, Any], members: dict[str, Any]) -> None:
        inputs = self.inputs
        sources = {"readers": inputs.q, "writers": inputs.k, "v": inputs.v, "z": inputs.z}
        self._plan_walk("forward.cu:Mamba3HopperForward", entry, sources, members, cluster=self.norm_cluster)

    def _plan_query_scan(self, entry: dict[str, Any], members: dict[str, Any], dq: Buffer, dy: Buffer) -> None:
        inputs = self.inputs
        sources = {"readers": inputs.q, "writers": inputs.k, "v": inputs.v, "z": inputs.z, "dy": dy}
        members |= {"dpre": self._tma_scratch(members["dpre"], WARPGROUP_ROWS), "query.shares": self._shares_by_chunk}
        members["query.own_coscores"] = members.pop("own_coscores")
        self._plan_rounds("backward_query.cu:Mamba3HopperBackwardQuery", entry, sources, members, self.norm_cluster)
        self._plan_sum_of_heads(dq)

    def _plan_key_scan(self, entry: dict[str, Any], members: dict[str, Any], dk: Buffer) -> None:
        inputs = self.inputs
        sources = {"readers": inputs.k, "writers": inputs.q, "v": inputs.v, "dpre": members.pop("dpre")}
        members |= {"key.shares": self._shares_by_chunk, "key.own_coscores": members.pop("own_coscores")}
        self._plan_rounds("backward_key_value.cu:Mamba3HopperBackwardKeyValue", entry, sources, members)
        self._plan_sum_of_heads(dk)

    @property
    def _shares_by_chunk(self) -> Buffer:
        chunks = ceil_div(self.length, self.chunk_tokens)
        return self.shares((self.heads, self.parts, chunks, WARPGROUP_ROWS, self.config["kState"]))

    def _new_angles(self) -> Buffer:
        return self.per_token(2 * round_up(self.inputs.angles, 32), dtype=jnp.bfloat16)

    def _new_own_coscores(self) -> Buffer:
        return self.per_head(self.parts, ceil_div(self.length, self.chunk_tokens), WARPGROUP_ROWS, 4, dtype=jnp.uint32)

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

        That costs nothing if the blocks run in an even number of equal waves anyway. Otherwise it is 0, as it is
        with `lengths`, where each round would last as long as the longest sequence.
        """
        fits_one_wave = self.global_scans * self.splits * self.parts <= self.plan.tuning.sms
        if self.inputs.lengths is not None or fits_one_wave or _is_even(self._members) == 0:
            return 0
        return _is_even(ceil_div(self.blocks, self.plan.tuning.sms)) * _is_even(self._members)

    def _plan_rounds(
        self, kernel: str, entry: dict[str, Any], sources: dict[str, Any], members: dict[str, Any], cluster: int = 1
    ) -> None:
        second = self._second_rounds
        for number in range(1 if second == 0 else 2):
            turn = {"round": Constant(number), "rounds": 1 + second}
            blocks = self.blocks // 2 * second if number else self.blocks // (1 + second)
            self._plan_walk(kernel, entry | turn, sources, members, blocks=blocks, cluster=cluster, kHasCovalues=True)

    def _plan_walk(
        self, kernel: str, entry: dict[str, Any], sources: dict[str, Any], arguments: dict[str, Any], **options: Any
    ) -> None:
        """`sources` has the arrays of `ChunkSources` that differ between the kernels."""
        length, _, groups, state = self.inputs.q.core_dims

        def box(name: str, buffer: Buffer) -> dict[str, Any] | None:
            if name in ("readers", "writers"):
                return tensor_map(self.plan, buffer, WARPGROUP_ROWS, (length * self.rank, groups, state))
            if name == "dpre":
                return self._tma_scratch(buffer, WARPGROUP_ROWS)
            return tensor_map(self.plan, buffer, self.chunk_tokens)

        boxes = {name: box(name, buffer) for name, buffer in sources.items() if buffer}
        tiles = {"kHasZ": "z" in boxes, "kHasDy": "dy" in boxes, "kHasCovalues": False}
        boxes["turns"] = self._tma_scratch(self.angles, self.chunk_tokens)
        boxes["weights"] = self._tma_scratch(self.token_weights, 1 + self.chunk_tokens)
        self.plan_scan(f"hopper/{kernel}", entry, arguments | {"sources": boxes}, **tiles | options)

    def _tma_scratch(self, buffer: Buffer | None, box_rows: int) -> dict[str, Any] | None:
        """It is `[H, rows..., columns]`."""
        if buffer is None:
            return None
        rows = math.prod(buffer.core[1:-1])
        return tensor_map(self.plan, buffer, box_rows, (rows, self.heads, buffer.core[-1]), steps=(1, rows))

    def _plan_sum_of_heads(self, gradient: Buffer) -> None:
        shares, groups = self._shares_by_chunk, gradient.dims[-2]
        fragments = groups * (shares.core[2] * self.config["kState"] // 16)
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
            blocks=self.plan.batch * fragments,
        )


def _is_even(count: Integer) -> Integer:
    """1 or 0, in the arithmetic that a plan has."""
    return 1 + count // 2 * 2 + count * -1
