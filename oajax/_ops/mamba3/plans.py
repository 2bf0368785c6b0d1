"""Launch plans of Mamba-3."""

from typing import Any

import jax

from oajax._ops.mamba3 import hopper
from oajax._ops.mamba3.members import SPAN, head_members, output_stage_members, size_config, token_members
from oajax._ops.mamba3.operands import Inputs, Options, Outputs
from oajax._ops.mamba3.portable import PortableScans
from oajax._ops.mamba3.scans import Scans, TokenSums
from oajax._ops.sums import plan_sum
from oajax._runtime import HOPPER, Buffer, LaunchPlan, ceil_div

_TOKEN_WARPS = 4


def plan_forward(plan: LaunchPlan, options: Options, inputs: Inputs, outputs: Outputs) -> None:
    scans = _scans(plan, options, inputs, is_invariant=plan.is_invariant)
    scans.plan_running_sums()
    scans.plan_forward(outputs)


def plan_backward(plan: LaunchPlan, options: Options, inputs: Inputs, gradients: Inputs, cotangents: Outputs) -> None:
    scans = _scans(plan, options, inputs)
    spans = ceil_div(scans.length, SPAN)
    anchor_parts = scans.config["kPaddedDim"] // 16
    weight_parts = jax.tree.map(scans.weight_parts, gradients.weights)
    sums = TokenSums(
        incoming=scans.per_token(),
        dgamma=scans.per_token(),
        donward=scans.per_token(),
        anchors=scans.per_head(spans, anchor_parts, 1 + inputs.angles),
        dtheta_query=scans.per_token(inputs.angles) if inputs.angles else None,
        dtheta_key=scans.per_token(inputs.angles) if inputs.angles else None,
    )

    scans.plan_running_sums()
    scans.plan_backward(gradients._replace(weights=weight_parts), sums, cotangents)
    for parts, gradient in zip(weight_parts, gradients.weights, strict=True):
        if parts is not gradient:
            plan_sum(plan, parts, gradient, len(gradient.core))
    plan.launch(
        "mamba3/backward_tokens.cu:Mamba3BackwardTokens",
        {"kWarps": _TOKEN_WARPS, "kAngles": inputs.angles, "kSpan": SPAN, "kAnchorParts": anchor_parts},
        {
            **scans.token_members(),
            **sums._asdict(),
            **plan.each_batched(
                dlog_decay=gradients.log_decay,
                ddt=gradients.dt,
                dtrap_logit=gradients.trap_logit,
                dangle_rate=gradients.angle_rate,
            ),
            "batches": plan.batch,
            "has_initial_state": inputs.initial_ssm is not None,
            "has_final_state": cotangents.final_ssm is not None,
        },
        blocks=ceil_div(plan.batch * (scans.heads * spans), _TOKEN_WARPS),
    )


def plan_step(plan: LaunchPlan, options: Options, inputs: Inputs, before: Any, y: Buffer, after: Any) -> None:
    for old, new in zip(before, after, strict=True):
        if old is not None:
            plan.overwrite(old, new)
    plan.launch(
        "mamba3/step.cu:Mamba3Step",
        size_config(options, inputs),
        {
            **output_stage_members(plan, options, inputs),
            **token_members(plan, inputs),
            "in": head_members(plan, inputs),
            "before": plan.each_batched(**before._asdict()),
            "after": plan.each_batched(**after._asdict()),
            "y": plan.batched(y),
        },
        blocks=plan.batch * inputs.v.dims[-2],
        blocks_per_processor=4,
    )


def _scans(plan: LaunchPlan, options: Options, inputs: Inputs, *, is_invariant: bool = False) -> Scans:
    tier = plan.choose_tier({HOPPER: hopper.obstacle(options, inputs)})
    return (hopper.HopperScans if tier is HOPPER else PortableScans)(plan, options, inputs, is_invariant=is_invariant)
