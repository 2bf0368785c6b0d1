"""Launch plans of Mamba-3."""

from typing import Any

import jax.numpy as jnp

from oajax._ops.mamba3.arguments import Inputs, Options
from oajax._ops.mamba3.scans import (
    SPAN,
    Scans,
    batched,
    head_arguments,
    output_stage_arguments,
    size_config,
    token_arguments,
)
from oajax._ops.sums import plan_sum
from oajax._runtime import Buffer, Plan, ceil_div

_TOKEN_WARPS = 4


def plan_forward(plan: Plan, options: Options, inputs: Inputs, y: Buffer, final_ssm: Buffer | None) -> None:
    scans = Scans(plan, options, inputs)
    results = {"y": plan.batched(y), "final_ssm": plan.batched(final_ssm)}
    scans.launch(
        "forward.cu:Mamba3Forward",
        scans.entry(inputs.initial_ssm),
        output_stage_arguments(plan, options, inputs) | results,
    )


def plan_backward(
    plan: Plan, options: Options, inputs: Inputs, gradients: Inputs, dy: Buffer, dfinal_ssm: Buffer | None
) -> None:
    scans, weights = Scans(plan, options, inputs), gradients.weights
    (length, rank, groups, state), heads, angles = inputs.q.core, scans.heads, scans.angles
    padded_dim, spans = scans.config["kPaddedDim"], ceil_div(length, SPAN)
    dpre = scans.per_token(rank, padded_dim, dtype=scans.stored)
    checkpoints = plan.scratch((heads, spans, padded_dim, scans.config["kPaddedState"]), scans.stored)
    for_tokens: dict[str, Any] = {
        "incoming": scans.per_token(),
        "dweights": scans.per_token(2),
        "anchors": plan.scratch((heads, spans, padded_dim // 16, 1 + angles), jnp.float32),
    }

    forward = scans.entry(inputs.initial_ssm)
    scans.launch(
        "backward_output.cu:Mamba3BackwardOutput",
        forward,
        {
            **output_stage_arguments(plan, options, inputs),
            **{
                f"d{name}": scans.weight_gradient(getattr(weights, name))
                for name in ("mimo_o", "mimo_z", "norm", "skip")
            },
            "dy": plan.batched(dy),
            "dz": plan.batched(gradients.z),
            "dpre": dpre,
            "checkpoints": checkpoints,
            "incoming": for_tokens["incoming"],
        },
    )
    backward = scans.entry(dfinal_ssm, dpre)
    scans.launch(
        "backward_value.cu:Mamba3BackwardValue",
        backward,
        {
            **batched(plan, gradients, "v initial_ssm", "d"),
            "dmimo_v": scans.weight_gradient(weights.mimo_v),
            "dpre": dpre,
            "checkpoints": checkpoints,
            "dweights": for_tokens["dweights"],
            "anchors": for_tokens["anchors"],
        },
    )

    of_heads = plan.scratch((length, rank, heads, state), scans.stored) if heads > groups else None
    for side, entry, gradient, dbias in (
        ("query", forward, gradients.q, weights.q_bias),
        ("key", backward, gradients.k, weights.k_bias),
    ):
        written = of_heads or gradient
        for_tokens[f"dtheta_{side}"] = dtheta = scans.per_token(angles) if angles else None
        scans.launch(
            "backward_query_key.cu:Mamba3BackwardQueryKey",
            entry,
            {"dpre": dpre, "of_heads": plan.batched(written), "dbias": scans.weight_gradient(dbias), "dtheta": dtheta},
            Out=written.dtype,
            kIsKey=side == "key",
        )
        if of_heads:
            plan_sum(plan, of_heads, gradient, state)

    plan.launch(
        "mamba3/backward_tokens.cu:Mamba3BackwardTokens",
        {"kWarps": _TOKEN_WARPS, "kAngles": angles, "kSpan": SPAN, "kAnchorParts": padded_dim // 16},
        {
            **scans.tokens,
            **for_tokens,
            **batched(plan, gradients, "log_decay dt trap_logit angle_rate", "d"),
            "has_initial_state": inputs.initial_ssm is not None,
            "has_final_state": dfinal_ssm is not None,
        },
        blocks=ceil_div(plan.batch * (heads * spans), _TOKEN_WARPS),
    )


def plan_step(plan: Plan, options: Options, inputs: Inputs, before: Any, y: Buffer, after: Any) -> None:
    for old, new in zip(before, after, strict=True):
        if old is not None:
            plan.overwrite(old, new)
    plan.launch(
        "mamba3/step.cu:Mamba3Step",
        size_config(options, inputs),
        {
            **output_stage_arguments(plan, options, inputs),
            **token_arguments(plan, inputs),
            "in": head_arguments(plan, inputs),
            "before": batched(plan, before, "theta ssm k v"),
            "after": batched(plan, after, "theta ssm k v"),
            "y": plan.batched(y),
        },
        blocks=plan.batch * inputs.v.core[0],
        blocks_per_processor=4,
    )
