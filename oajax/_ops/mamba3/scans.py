"""The order and the scratch of a call's scans, on either tier. Only `plan_...` methods add launches."""

import abc
import functools
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp

from oajax._ops.mamba3.members import head_members, output_stage_members, size_config, token_members
from oajax._ops.mamba3.operands import Inputs, Options, Outputs
from oajax._ops.sizes import round_up
from oajax._runtime import Buffer, LaunchPlan, ceil_div
from oajax._runtime.declarations import Axes, axes_of
from oajax._runtime.expression import Integer
from oajax.reference import Mamba3Weights

_PREPARE_WARPS, _PREPARE_BLOCKS, _MAX_STRETCHES = 16, 256, 32


class TokenSums(NamedTuple):
    """What the backward scans leave for kernels/mamba3/backward_tokens.cu, which explains each."""

    incoming: Buffer
    dgamma: Buffer
    donward: Buffer
    anchors: Buffer
    dtheta_query: Buffer | None
    dtheta_key: Buffer | None


class Division(NamedTuple):
    global_scans: int  # one for each head of each sequence
    parts: int  # of a head's channels
    split_length: int


class Scans(abc.ABC):
    """Emits the launches of one tier, and holds the scratch that `plan_running_sums` fills for all of its scans."""

    span: ClassVar[int]  # tokens between saved states; whole chunks
    block_channels: ClassVar[int]  # the most of a head's that one block takes
    terms_per_token = 1  # of the sums in `TokenSums`
    blocks_per_sm = 1
    chunk_tokens: int  # of the backward scans

    def __init__(self, plan: LaunchPlan, options: Options, inputs: Inputs, division: Division) -> None:
        self.plan = plan
        self.options = options
        self.inputs = inputs
        self.global_scans, self.parts, self.split_length = division
        self.config = size_config(options, inputs) | {"kSpan": self.span, "kParts": self.parts}
        self.length = inputs.v.core[0]
        self.lengths = {"given": plan.batched(inputs.lengths), "capacity": self.length}
        if inputs.document_starts:
            is_faulty = plan.scratch((1,), jnp.int32)
            plan.zero(is_faulty)
            self.lengths |= {"is_faulty": plan.batched(is_faulty), "pass": 0}
        self.heads = inputs.v.dims[-2]
        self.stored = jnp.dtype(jnp.bfloat16 if self.config["Math"] == "bf16" else jnp.float32)
        self.splits = ceil_div(self.length, self.split_length)
        self.token_weights = self.per_token(4)
        self.angles = self._new_angles() if inputs.angles else None
        self._shares: Buffer | None = None

    @abc.abstractmethod
    def _new_angles(self) -> Buffer:
        """For each token's θ, or in bfloat16 for its cosines and sines."""

    @abc.abstractmethod
    def _new_own_coscores(self) -> Buffer:
        """kernels/mamba3/backward_query.cu explains them."""

    @abc.abstractmethod
    def _plan_forward(self, entry: dict[str, Any], members: dict[str, Any]) -> None: ...

    @abc.abstractmethod
    def _plan_query_scan(self, entry: dict[str, Any], members: dict[str, Any], dq: Buffer, dy: Buffer) -> None: ...

    @abc.abstractmethod
    def _plan_key_scan(self, entry: dict[str, Any], members: dict[str, Any], dk: Buffer) -> None: ...

    @abc.abstractmethod
    def _plan_summarize(self, summaries: Buffer, dpre: Buffer | None) -> None: ...

    def per_head(self, *shape: int, dtype: Any = jnp.float32) -> Buffer:
        return self.plan.scratch((self.heads, *shape), dtype)

    def per_token(self, *shape: int, dtype: Any = jnp.float32) -> Buffer:
        return self.per_head(self.length, *shape, dtype=dtype)

    def shares(self, core: tuple[Integer, ...]) -> Buffer:
        """For the heads' shares of dq, and then for those of dk."""
        self._shares = self._shares or self.plan.scratch(core, self.stored)
        return self._shares

    def begin_second_pass(self, inputs: Inputs) -> None:
        """Later launches read these inputs, and take only the faulty sequences (repair.py)."""
        self.inputs = inputs
        self.lengths = self.lengths | {"pass": 1}

    @functools.cached_property
    def _between_scans(self) -> dict[str, Buffer]:
        dim, state = self.config["kPaddedDim"], self.config["kPaddedState"]
        return {
            "dpre": self.per_token(self.config["kRank"], dim, dtype=self.stored),
            "checkpoints": self.per_head(ceil_div(self.length, self.span), dim, state, dtype=self.stored),
            "own_coscores": self._new_own_coscores(),
        }

    def plan_forward(self, outputs: Outputs) -> None:
        members = output_stage_members(self.plan, self.options, self.inputs) | self.plan.each_batched(
            **outputs._asdict()
        )
        self._plan_forward(self.plan_entry(self.inputs.initial_ssm), members)

    def plan_backward(self, gradients: Inputs, sums: TokenSums, cotangents: Outputs) -> None:
        """Fills `sums`, and every gradient but those that backward_tokens.cu finds from them.

        The weights' gradients are those of `weight_terms`.
        """
        plan, weights, between_scans = self.plan, gradients.weights, self._between_scans
        members = between_scans | {
            **output_stage_members(plan, self.options, self.inputs),
            **plan.each_batched(dz=gradients.z, dmimo_o=weights.mimo_o, dmimo_z=weights.mimo_z),
            **plan.each_batched(dnorm=weights.norm, dskip=weights.skip),
            "query": {"dbias": plan.batched(weights.q_bias), "dtheta": sums.dtheta_query},
            "incoming": sums.incoming,
            "dgamma": sums.dgamma,
        }
        self._plan_query_scan(self.plan_entry(self.inputs.initial_ssm), members, gradients.q, cotangents.y)
        members = between_scans | {
            **plan.each_batched(dv=gradients.v, dinitial_ssm=gradients.initial_ssm, dmimo_v=weights.mimo_v),
            "key": {"dbias": plan.batched(weights.k_bias), "dtheta": sums.dtheta_key},
            "donward": sums.donward,
            "anchors": sums.anchors,
        }
        self._plan_key_scan(self.plan_entry(cotangents.final_ssm, between_scans["dpre"]), members, gradients.k)

    def weight_terms(self, gradients: Any) -> Any:
        """Where the blocks write their terms of the weights' gradients. A single term goes straight to the gradient."""

        def of(gradient: Buffer | None, axes: Axes) -> Buffer | None:
            count = self.splits * (1 if "P" in axes else self.parts)
            if gradient is None or count == 1:
                return gradient
            return self.plan.scratch((count, *gradient.core_dims), jnp.float32)

        return gradients._make(map(of, gradients, axes_of(Mamba3Weights).values()))

    def new_token_sums(self) -> TokenSums:
        angles = self.config["kPaddedAngles"]
        return TokenSums(
            incoming=self.per_token(self.terms_per_token),
            dgamma=self.per_token(self.terms_per_token),
            donward=self.per_token(self.terms_per_token),
            anchors=self.per_head(ceil_div(self.length, self.span), self.config["kPaddedDim"] // 16, 1 + angles),
            dtheta_query=self.per_token(self.parts, angles) if angles else None,
            dtheta_key=self.per_token(self.parts, angles) if angles else None,
        )

    def token_members(self) -> dict[str, Any]:
        own = {"token_weights": self.token_weights, "lengths": self.lengths, "heads": self.heads}
        return token_members(self.plan, self.inputs) | own

    def plan_running_sums(self) -> None:
        wanted = min(ceil_div(_PREPARE_BLOCKS, self.global_scans), _MAX_STRETCHES)
        stretch_length = round_up(ceil_div(self.length, wanted), 32 * _PREPARE_WARPS)
        stretches = ceil_div(self.length, stretch_length)
        angles, turns = self.inputs.angles, self.angles is not None and self.angles.dtype == jnp.bfloat16
        arguments = self.token_members() | {"angles": self.angles, "stretch_length": stretch_length}
        if stretches > 1:
            arguments |= {
                "stretches": stretches,
                "decay_totals": self.per_head(stretches, 2),
                "phase_totals": self.per_head(stretches, angles, dtype=jnp.uint32) if angles else None,
            }
        for writes in (False, True) if stretches > 1 else (True,):  # The first pass only finds the totals.
            self.plan.launch(
                "mamba3/prepare.cu:Mamba3Prepare",
                {"kWarps": _PREPARE_WARPS, "kAngles": angles, "kWrites": writes, "kTurns": turns},
                arguments,
                blocks=self.plan.batch * self.heads * stretches,
                blocks_per_sm=2,
            )

    def plan_entry(self, ssm: Buffer | None, dpre: Buffer | None = None) -> dict[str, Any]:
        """Summarises the splits, and returns what scans start from: forward, or with `dpre` backward."""
        summaries = None
        if self.splits > 1:
            summaries = self.per_head(self.splits, self.config["kDim"], self.config["kState"])
            self._plan_summarize(summaries, dpre)
        return {"entering": self.plan.batched(ssm), "summaries": summaries}

    @property
    def blocks(self) -> Integer:
        return self.plan.batch * (self.heads * (self.splits * self.parts))

    def plan_scan(
        self,
        kernel: str,
        entry: dict[str, Any],
        arguments: dict[str, Any],
        blocks: Integer | None = None,
        cluster: int = 1,
        **config: Any,
    ) -> None:
        common = {
            **head_members(self.plan, self.inputs),
            **entry,
            "token_weights": self.token_weights,
            "phases": self.angles if self.angles and self.angles.dtype == jnp.uint32 else None,
            "lengths": self.lengths,
            "split_length": self.split_length,
            "splits": self.splits if self.splits > 1 else None,
        }
        self.plan.launch(
            f"mamba3/{kernel}",
            self.config | config,
            {"in": common} | arguments,
            blocks=self.blocks if blocks is None else blocks,
            cluster=cluster,
            blocks_per_sm=self.blocks_per_sm,
        )
