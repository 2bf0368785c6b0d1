"""Launch plans of Mamba-3."""

import math
from typing import Any

import jax

from oajax._ops.mamba3.algorithms import choose_scans
from oajax._ops.mamba3.members import head_members, output_stage_members, size_config, token_members
from oajax._ops.mamba3.operands import Inputs, Options, Outputs
from oajax._ops.mamba3.repair import Repair
from oajax._ops.mamba3.scans import Scans, TokenSums
from oajax._ops.sizes import vector_width
from oajax._ops.sums import plan_sum
from oajax._runtime import Buffer, LaunchPlan, ceil_div
from oajax._runtime.expression import product

_TOKEN_WARPS = 4
# The log2 of a decay that is 32 times less than the rounding of a factor. Tokens' gradients can differ that much.
_NEGLIGIBLE_DECAY: dict[Any, int] = {"bf16": -14, "tf32": -17, "tf32x3": -29}
_CLEARED_STRETCH = 16384  # values for one block


def plan_forward(plan: LaunchPlan, options: Options, inputs: Inputs, outputs: Outputs) -> None:
    scans = choose_scans(plan, options, inputs, is_invariant=plan.is_invariant)

    def plan_pass() -> None:
        scans.plan_running_sums()
        scans.plan_forward(outputs)

    plan_pass()
    if inputs.document_starts:
        repair = Repair(scans)
        repair.plan_search(at_last=outputs.y)
        repair.plan_stand_ins(Outputs(None))
        plan_pass()
        repair.plan_spoiling(outputs)
    _plan_padding(scans, outputs.y)


def plan_backward(plan: LaunchPlan, options: Options, inputs: Inputs, gradients: Inputs, cotangents: Outputs) -> None:
    scans = choose_scans(plan, options, inputs)
    weight_terms, sums = scans.weight_terms(gradients.weights), scans.new_token_sums()

    def plan_pass(cotangents: Outputs) -> None:
        scans.plan_running_sums()
        scans.plan_backward(gradients._replace(weights=weight_terms), sums, cotangents)
        _plan_token_gradients(scans, sums, gradients, cotangents)

    plan_pass(cotangents)
    repair = Repair(scans) if inputs.document_starts else None
    if repair:
        repair.plan_search(at_last=gradients.q, at_first=gradients.v)
        plan_pass(repair.plan_stand_ins(cotangents))
    for terms, gradient in zip(weight_terms, gradients.weights, strict=True):
        if terms is not gradient:
            plan_sum(plan, terms, gradient, len(gradient.core))
    if repair:
        repair.plan_spoiling(gradients)
    _plan_padding(scans, *jax.tree.leaves(gradients._replace(weights=None, initial_ssm=None)))


def _plan_token_gradients(scans: Scans, sums: TokenSums, gradients: Inputs, cotangents: Outputs) -> None:
    plan, inputs = scans.plan, scans.inputs
    spans, anchor_terms = sums.anchors.core[1:3]
    plan.launch(
        "mamba3/backward_tokens.cu:Mamba3BackwardTokens",
        {name: scans.config[name] for name in ("kAngles", "kPaddedAngles", "kSpan", "kParts")}
        | {"kWarps": _TOKEN_WARPS, "kTerms": scans.terms_per_token, "kAnchorTerms": anchor_terms}
        | {"kChunk": scans.chunk_tokens, "kNegligibleDecay": _NEGLIGIBLE_DECAY[scans.config["Math"]]},
        {
            **scans.token_members(),
            **sums._asdict(),
            **plan.each_batched(
                dlog_decay=gradients.log_decay,
                ddt=gradients.dt,
                dtrap_logit=gradients.trap_logit,
                dangle_rate=gradients.angle_rate,
                document_starts=inputs.document_starts,
            ),
            "batches": plan.batch,
            "has_initial_state": inputs.initial_ssm is not None,
            "has_final_state": cotangents.final_ssm is not None,
        },
        blocks=ceil_div(plan.batch * (scans.heads * spans), _TOKEN_WARPS),
        blocks_per_sm=4 if inputs.angles <= 32 else 2,  # The shared memory of more would leave too little L1.
    )


def _plan_padding(scans: Scans, *arrays: Buffer) -> None:
    if scans.inputs.lengths is None:
        return
    for array in arrays:
        width = product(array.core_dims[1:])
        known = math.prod(size for size in array.core_dims[1:] if isinstance(size, int))
        stretches = ceil_div(scans.length * width, _CLEARED_STRETCH)
        scans.plan.launch(
            "mamba3/padding.cu:Mamba3ClearPadding",
            {"T": array.dtype, "kVector": vector_width(known, array.dtype.itemsize), "kStretch": _CLEARED_STRETCH},
            {"array": scans.plan.batched(array), "lengths": scans.lengths, "width": width, "stretches": stretches},
            blocks=scans.plan.batch * stretches,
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
        blocks_per_sm=4,
    )
