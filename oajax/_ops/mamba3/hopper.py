"""The scans of the Hopper tier. kernels/mamba3/hopper/chunk.cuh explains them."""

import math
from typing import Any

import jax.numpy as jnp

from oajax._ops.mamba3.arguments import Inputs, Options, count_angles
from oajax._ops.mamba3.scans import Scans, batched, output_stage_arguments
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
        "A": (count_angles(inputs), [16, 32, 48, 64]),
    }
    for name, (given, values) in served.items():
        if given not in values:
            return f"it needs {name} to be {' or '.join(map(str, values))}, got {given}"
    return None


class HopperScans(Scans):
    enough_blocks = 128  # One fills a processor.
    parts_per_split = 4  # Each warp writes its own.

    def forward(self, y: Buffer, final_ssm: Buffer | None) -> None:
        self.launch(
            "hopper/forward.cu:Mamba3HopperForward",
            self.entry(self.inputs.initial_ssm),
            {
                **output_stage_arguments(self.plan, self.options, self.inputs),
                "sources": self._sources(
                    readers=self.inputs.q, writers=self.inputs.k, v=self.inputs.v, z=self.inputs.z
                ),
                "y": self.plan.batched(y),
                "final_ssm": self.plan.batched(final_ssm),
            },
        )

    def backward(self, gradients: Inputs, dy: Buffer, dfinal_ssm: Buffer | None, scratch: dict[str, Any]) -> None:
        plan, inputs, weights = self.plan, self.inputs, gradients.weights
        shape = (self.heads, ceil_div(self.length, _TOKENS), _TOKENS * _RANK, self.config["kState"])
        of_heads, dpre = plan.scratch(shape, jnp.bfloat16), scratch["dpre"]

        def readers(dbias: Buffer, dtheta: Buffer, along: Buffer) -> dict[str, Any]:
            return {"of_heads": of_heads, "dbias": self.weight_gradient(dbias), "dtheta": dtheta, "along": along}

        self.launch(
            "hopper/backward_query.cu:Mamba3HopperBackwardQuery",
            self.entry(inputs.initial_ssm),
            {
                **output_stage_arguments(plan, self.options, inputs),
                **self.weight_gradients(weights, "mimo_o mimo_z norm skip"),
                "sources": self._sources(readers=inputs.q, writers=inputs.k, v=inputs.v, z=inputs.z, dy=dy),
                "query": readers(weights.q_bias, scratch["dtheta_query"], scratch["incoming"])
                | {"dpre": self._boxed_scratch(dpre, _TOKENS * _RANK)},
                "dz": plan.batched(gradients.z),
                **{name: scratch[name] for name in ("checkpoints", "dgamma")},
            },
        )
        self._sum_heads(of_heads, gradients.q)
        self.launch(
            "hopper/backward_key_value.cu:Mamba3HopperBackwardKeyValue",
            self.entry(dfinal_ssm, dpre),
            {
                **batched(plan, gradients, "v initial_ssm", "d"),
                **self.weight_gradients(weights, "mimo_v"),
                **{name: scratch[name] for name in ("checkpoints", "anchors")},
                "sources": self._sources(readers=inputs.k, writers=inputs.q, v=inputs.v, dpre=dpre),
                "key": readers(weights.k_bias, scratch["dtheta_key"], scratch["donward"]),
            },
        )
        self._sum_heads(of_heads, gradients.k)

    def summarize(self, summaries: Buffer, dpre: Buffer | None) -> None:
        inputs = self.inputs
        sources = self._sources(writers=inputs.q, dpre=dpre) if dpre else self._sources(writers=inputs.k, v=inputs.v)
        arguments = {"sources": sources, "summaries": summaries}
        self.launch("hopper/summarize.cu:Mamba3HopperSummarize", {}, arguments, kBackward=dpre is not None)

    def _sources(self, dpre: Buffer | None = None, **inputs: Buffer | None) -> dict[str, Any]:
        """The members of `ChunkSources`."""
        length, _, groups, state = self.inputs.q.core_dims
        sources = {
            "phases": self._boxed_scratch(self.phases, _TOKENS),
            "weights": self._boxed_scratch(self.token_weights, 1 + _TOKENS),
            "dpre": self._boxed_scratch(dpre, _TOKENS * _RANK),
        }
        for name, buffer in inputs.items():
            if buffer and name in ("readers", "writers"):
                sources[name] = boxed(self.plan, buffer, _TOKENS * _RANK, (length * _RANK, groups, state))
            elif buffer:
                sources[name] = boxed(self.plan, buffer, _TOKENS)
        return sources

    def _boxed_scratch(self, buffer: Buffer | None, box_rows: int) -> dict[str, Any] | None:
        """It is `[H, rows..., columns]`."""
        if buffer is None:
            return None
        rows = math.prod(buffer.core[1:-1])
        return boxed(self.plan, buffer, box_rows, (rows, self.heads, buffer.core[-1]), steps=(1, rows))

    def _sum_heads(self, of_heads: Buffer, gradient: Buffer) -> None:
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
