"""What all of one call's scans share, on either tier. Only the methods named `plan_...` add launches."""

import abc
import sys
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp

from oajax._ops.mamba3.members import SPAN, head_members, size_config, token_members
from oajax._ops.mamba3.operands import Inputs, Options, Outputs
from oajax._ops.sizes import round_up
from oajax._runtime import Buffer, LaunchPlan, ceil_div

_MAX_SPLITS, _MIN_SPLIT_LENGTH = 16, 256  # Each block adds up the summaries before it, so there are few.
_PREPARE_WARPS, _PREPARE_BLOCKS, _MAX_STRETCHES = 16, 256, 32


class TokenSums(NamedTuple):
    """What the backward scans leave for kernels/mamba3/backward_tokens.cu, which explains each."""

    incoming: Buffer
    dgamma: Buffer
    donward: Buffer
    anchors: Buffer
    dtheta_query: Buffer | None
    dtheta_key: Buffer | None


class Scans(abc.ABC):
    """How a call is divided among blocks, and the scratch that `plan_running_sums` fills for all of its scans."""

    # A sequence is split until there are this many blocks. It is a constant, not the card's own count, because a
    # split changes the order of sums.
    enough_blocks: ClassVar[int]
    parts_per_split: ClassVar[int] = 1  # of a weight's gradient
    blocks_per_processor = 1

    def __init__(self, plan: LaunchPlan, options: Options, inputs: Inputs, *, is_invariant: bool) -> None:
        self.plan = plan
        self.options = options
        self.inputs = inputs
        self.config = size_config(options, inputs)
        self.length = inputs.v.core[0]
        self.heads = inputs.v.dims[-2]
        # An invariant pass is divided as if its scans filled the GPU, which is not at all.
        self.global_scans = sys.maxsize if is_invariant else plan.global_batch * inputs.v.core[1]
        self.stored = jnp.dtype(jnp.bfloat16 if self.config["Math"] == "bf16" else jnp.float32)
        wanted = min(self.enough_blocks // self.global_scans, _MAX_SPLITS, self.length // _MIN_SPLIT_LENGTH)
        self.split_length = round_up(ceil_div(self.length, max(wanted, 1)), SPAN)
        self.splits = ceil_div(self.length, self.split_length)
        self.token_weights = self.per_token(4)
        self.phases = self.per_token(inputs.angles, dtype=jnp.uint32) if inputs.angles else None

    @abc.abstractmethod
    def plan_forward(self, outputs: Outputs) -> None: ...

    @abc.abstractmethod
    def plan_backward(self, gradients: Inputs, sums: TokenSums, cotangents: Outputs) -> None:
        """Fills `sums`, and every gradient but those that backward_tokens.cu finds from them.

        The weights' gradients are those of `weight_parts`.
        """

    @abc.abstractmethod
    def _plan_summarize(self, summaries: Buffer, dpre: Buffer | None) -> None: ...

    def per_head(self, *shape: int, dtype: Any = jnp.float32) -> Buffer:
        return self.plan.scratch((self.heads, *shape), dtype)

    def per_token(self, *shape: int, dtype: Any = jnp.float32) -> Buffer:
        return self.per_head(self.length, *shape, dtype=dtype)

    def new_dpre(self) -> Buffer:
        """For the gradient of the output stage's input."""
        return self.per_token(self.config["kRank"], self.config["kPaddedDim"], dtype=self.stored)

    def new_checkpoints(self) -> Buffer:
        """For the state after each span."""
        spans = ceil_div(self.length, SPAN)
        return self.per_head(spans, self.config["kPaddedDim"], self.config["kPaddedState"], dtype=self.stored)

    def weight_parts(self, gradient: Buffer) -> Buffer:
        """Where the blocks write their parts of a weight's gradient. A single part goes straight to the gradient."""
        count = self.splits * self.parts_per_split
        return gradient if count == 1 else self.plan.scratch((count, *gradient.core_dims), jnp.float32)

    def token_members(self) -> dict[str, Any]:
        own = {"token_weights": self.token_weights, "length": self.length, "heads": self.heads}
        return token_members(self.plan, self.inputs) | own

    def plan_running_sums(self) -> None:
        wanted = min(ceil_div(_PREPARE_BLOCKS, self.global_scans), _MAX_STRETCHES)
        stretch_length = round_up(ceil_div(self.length, wanted), 32 * _PREPARE_WARPS)
        stretches = ceil_div(self.length, stretch_length)
        angles = self.inputs.angles
        arguments = self.token_members() | {"phases": self.phases, "stretch_length": stretch_length}
        if stretches > 1:
            arguments |= {
                "stretches": stretches,
                "decay_totals": self.per_head(stretches, 2),
                "phase_totals": self.per_head(stretches, angles, dtype=jnp.uint32) if angles else None,
            }
        for writes in (False, True) if stretches > 1 else (True,):  # The first pass only finds the totals.
            self.plan.launch(
                "mamba3/prepare.cu:Mamba3Prepare",
                {"kWarps": _PREPARE_WARPS, "kAngles": angles, "kWrites": writes},
                arguments,
                blocks=self.plan.batch * self.heads * stretches,
                blocks_per_processor=2,
            )

    def plan_entry(self, ssm: Buffer | None, dpre: Buffer | None = None) -> dict[str, Any]:
        """Summarises the splits, and returns what scans start from: forward, or with `dpre` backward."""
        summaries = None
        if self.splits > 1:
            summaries = self.per_head(self.splits, self.config["kDim"], self.config["kState"])
            self._plan_summarize(summaries, dpre)
        return {"entering": self.plan.batched(ssm), "summaries": summaries}

    def plan_scan(self, kernel: str, entry: dict[str, Any], arguments: dict[str, Any], **config: Any) -> None:
        common = {
            **head_members(self.plan, self.inputs),
            **entry,
            "token_weights": self.token_weights,
            "phases": self.phases,
            "length": self.length,
            "split_length": self.split_length,
            "splits": self.splits if self.splits > 1 else None,
        }
        self.plan.launch(
            f"mamba3/{kernel}",
            self.config | config,
            {"in": common} | arguments,
            blocks=self.plan.batch * (self.heads * self.splits),
            blocks_per_processor=self.blocks_per_processor,
        )
