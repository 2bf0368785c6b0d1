"""What all of one call's scans share, on either tier."""

import abc
from typing import Any, ClassVar

import jax.numpy as jnp

from oajax._ops.mamba3.arguments import Inputs, Options, count_angles
from oajax._ops.sizes import next_power_of_two, round_up
from oajax._ops.sums import plan_sum
from oajax._ops.tensor_cores import math_type
from oajax._runtime import Buffer, LaunchPlan, ceil_div
from oajax._runtime.expression import constant_if_known

SPAN = 32  # tokens between saved states; whole chunks
_MAX_SPLITS, _MIN_SPLIT_LENGTH = 16, 256  # Each block adds up the summaries before it, so there are few.
_PREPARE_WARPS, _PREPARE_BLOCKS, _MAX_STRETCHES = 16, 256, 32


def size_config(options: Options, inputs: Inputs) -> dict[str, Any]:
    """What `Mamba3Head` needs. A lane holds at least one rotary pair, and one head channel."""
    (rank, groups, state), dim = inputs.q.core[-3:], inputs.v.core[-1]
    # A state can pass float16's range. TF32 has the same digits, and float32's range.
    arithmetic = "tf32" if inputs.v.dtype == jnp.float16 else math_type(inputs.v.dtype, options.precision)
    return {
        "T": inputs.v.dtype,
        "Math": arithmetic,
        "kOneGroup": groups == 1,
        "kRank": rank,
        "kState": state,
        "kPaddedState": max(next_power_of_two(state), 64),
        "kDim": dim,
        "kPaddedDim": max(next_power_of_two(dim), 32),
        "kAngles": count_angles(inputs),
        "kInterleaved": options.rotary == "interleaved",
        "kSpan": SPAN,
    }


def batched(plan: LaunchPlan, buffers: Any, names: str, prefix: str = "") -> dict[str, Any]:
    return {prefix + name: plan.batched(getattr(buffers, name)) for name in names.split()}


def head_arguments(plan: LaunchPlan, inputs: Inputs) -> dict[str, Any]:
    counts = {"heads": constant_if_known(inputs.v.dims[-2]), "groups": constant_if_known(inputs.q.dims[-2])}
    return counts | batched(plan, inputs, "q k v") | batched(plan, inputs.weights, "q_bias k_bias mimo_v skip")


def token_arguments(plan: LaunchPlan, inputs: Inputs) -> dict[str, Any]:
    angle_heads = 1 if inputs.angle_rate is None else inputs.angle_rate.dims[-2]
    return batched(plan, inputs, "log_decay dt trap_logit angle_rate") | {"angle_heads": angle_heads}


def output_stage_arguments(plan: LaunchPlan, options: Options, inputs: Inputs) -> dict[str, Any]:
    return batched(plan, inputs, "z") | batched(plan, inputs.weights, "mimo_o mimo_z norm") | {"eps": options.eps}


class Scans(abc.ABC):
    """Creating one plans the launches that prepare the tokens."""

    # A sequence is split until there are this many blocks. It is a constant, not the card's own count, because a
    # split changes the order of sums.
    enough_blocks: ClassVar[int]
    parts_per_split: ClassVar[int] = 1  # of a weight's gradient
    blocks_per_processor = 1

    def __init__(self, plan: LaunchPlan, options: Options, inputs: Inputs) -> None:
        self.plan, self.options, self.inputs, self.config = plan, options, inputs, size_config(options, inputs)
        self.length, self.heads, self.angles = inputs.v.core[0], inputs.v.dims[-2], count_angles(inputs)
        self.global_scans = plan.global_batch * inputs.v.core[1]
        self.stored = jnp.dtype(jnp.bfloat16 if self.config["Math"] == "bf16" else jnp.float32)
        wanted = min(self.enough_blocks // self.global_scans, _MAX_SPLITS, self.length // _MIN_SPLIT_LENGTH)
        self.split_length = round_up(ceil_div(self.length, max(wanted, 1)), SPAN)
        self.splits = ceil_div(self.length, self.split_length)
        self._parts: list[tuple[Buffer, Buffer]] = []

        self.token_weights = self.per_token(4)
        self.phases = self.per_token(self.angles, dtype=jnp.uint32) if self.angles else None
        self.tokens = token_arguments(plan, inputs) | {
            "token_weights": self.token_weights,
            "length": self.length,
            "heads": self.heads,
        }
        self._plan_running_sums()

    @abc.abstractmethod
    def forward(self, y: Buffer, final_ssm: Buffer | None) -> None: ...

    @abc.abstractmethod
    def backward(self, gradients: Inputs, dy: Buffer, dfinal_ssm: Buffer | None, scratch: dict[str, Any]) -> None:
        """Fills `scratch`, and every gradient but those that backward_tokens.cu finds from it."""

    @abc.abstractmethod
    def summarize(self, summaries: Buffer, dpre: Buffer | None) -> None: ...

    def per_head(self, *shape: int, dtype: Any = jnp.float32) -> Buffer:
        return self.plan.scratch((self.heads, *shape), dtype)

    def per_token(self, *shape: int, dtype: Any = jnp.float32) -> Buffer:
        return self.per_head(self.length, *shape, dtype=dtype)

    def entry(self, ssm: Buffer | None, dpre: Buffer | None = None) -> dict[str, Any]:
        """What scans start from: forward, or with `dpre` backward. Plans the summaries of the splits."""
        summaries = None
        if self.splits > 1:
            summaries = self.per_head(self.splits, self.config["kDim"], self.config["kState"])
            self.summarize(summaries, dpre)
        return {"entering": self.plan.batched(ssm), "summaries": summaries}

    def weight_gradient(self, gradient: Buffer | None) -> dict[str, Any] | None:
        """Where the next launch writes its parts of it."""
        count = self.splits * self.parts_per_split
        if gradient is None or count == 1:
            return self.plan.batched(gradient)
        self._parts.append((self.plan.scratch((count, *gradient.core_dims), jnp.float32), gradient))
        return self.plan.batched(self._parts[-1][0])

    def weight_gradients(self, gradients: Any, names: str) -> dict[str, Any]:
        return {f"d{name}": self.weight_gradient(getattr(gradients, name)) for name in names.split()}

    def launch(self, kernel: str, entry: dict[str, Any], arguments: dict[str, Any], **config: Any) -> None:
        common = {
            **head_arguments(self.plan, self.inputs),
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
        while self._parts:
            parts, gradient = self._parts.pop()
            plan_sum(self.plan, parts, gradient, len(gradient.core))

    def _plan_running_sums(self) -> None:
        wanted = min(ceil_div(_PREPARE_BLOCKS, self.global_scans), _MAX_STRETCHES)
        stretch_length = round_up(ceil_div(self.length, wanted), 32 * _PREPARE_WARPS)
        stretches = ceil_div(self.length, stretch_length)
        arguments = self.tokens | {"phases": self.phases, "stretch_length": stretch_length}
        if stretches > 1:
            arguments |= {
                "stretches": stretches,
                "decay_totals": self.per_head(stretches, 2),
                "phase_totals": self.per_head(stretches, self.angles, dtype=jnp.uint32) if self.angles else None,
            }
        for writes in (False, True)[stretches == 1 :]:
            self.plan.launch(
                "mamba3/prepare.cu:Mamba3Prepare",
                {"kWarps": _PREPARE_WARPS, "kAngles": self.angles, "kWrites": writes},
                arguments,
                blocks=self.plan.batch * self.heads * stretches,
                blocks_per_processor=2,
            )
