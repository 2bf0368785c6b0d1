"""Launch plans of Mamba-3."""

from typing import Any

from oajax._ops.mamba3 import hopper
from oajax._ops.mamba3.arguments import Inputs, Options
from oajax._ops.mamba3.portable import PortableScans
from oajax._ops.mamba3.scans import (
    SPAN,
    Scans,
    batched,
    head_arguments,
    output_stage_arguments,
    size_config,
    token_arguments,
)
from oajax._runtime import HOPPER, Buffer, LaunchPlan, ceil_div

_TOKEN_WARPS = 4


def _scans(plan: LaunchPlan, options: Options, inputs: Inputs) -> Scans:
    tier = plan.choose_tier({HOPPER: hopper.obstacle(options, inputs)})
    return (hopper.HopperScans if tier is HOPPER else PortableScans)(plan, options, inputs)


def plan_forward(plan: LaunchPlan, options: Options, inputs: Inputs, y: Buffer, final_ssm: Buffer | None) -> None:
    _scans(plan, options, inputs).forward(y, final_ssm)


def plan_backward(
    plan: LaunchPlan, options: Options, inputs: Inputs, gradients: Inputs, dy: Buffer, dfinal_ssm: Buffer | None
) -> None:
    scans = _scans(plan, options, inputs)
    heads, angles, padded_dim, spans = (
        scans.heads,
        scans.angles,
        scans.config["kPaddedDim"],
        ceil_div(scans.length, SPAN),
    )
    between_scans = {
        "dpre": scans.per_token(scans.config["kRank"], padded_dim, dtype=scans.stored),
        "checkpoints": scans.per_head(spans, padded_dim, scans.config["kPaddedState"], dtype=scans.stored),
    }
    for_tokens = {
        "incoming": scans.per_token(),
        "dgamma": scans.per_token(),
        "donward": scans.per_token(),
        "anchors": scans.per_head(spans, padded_dim // 16, 1 + angles),
        "dtheta_query": scans.per_token(angles) if angles else None,
        "dtheta_key": scans.per_token(angles) if angles else None,
    }
    scans.backward(gradients, dy, dfinal_ssm, between_scans | for_tokens)
    plan.launch(
        "mamba3/backward_tokens.cu:Mamba3BackwardTokens",
        {"kWarps": _TOKEN_WARPS, "kAngles": angles, "kSpan": SPAN, "kAnchorParts": padded_dim // 16},
        {
            **scans.tokens,
            **for_tokens,
            "batches": plan.batch,
            **batched(plan, gradients, "log_decay dt trap_logit angle_rate", "d"),
            "has_initial_state": inputs.initial_ssm is not None,
            "has_final_state": dfinal_ssm is not None,
        },
        blocks=ceil_div(plan.batch * (heads * spans), _TOKEN_WARPS),
    )


def plan_step(plan: LaunchPlan, options: Options, inputs: Inputs, before: Any, y: Buffer, after: Any) -> None:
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
        blocks=plan.batch * inputs.v.dims[-2],
        blocks_per_processor=4,
    )
