"""The template arguments and members that a step and the scans have in common."""

from typing import Any

import jax.numpy as jnp

from oajax._ops.mamba3.operands import Inputs, Options
from oajax._ops.sizes import next_power_of_two, round_up
from oajax._ops.tensor_cores import math_type
from oajax._runtime import LaunchPlan
from oajax._runtime.expression import constant_if_known


def size_config(options: Options, inputs: Inputs) -> dict[str, Any]:
    """What `Mamba3Head` needs. A lane holds at least one rotary pair, and one head channel."""
    rank, groups, state = inputs.q.core[-3:]
    dim = inputs.v.core[-1]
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
        "kAngles": inputs.angles,
        "kInterleaved": options.rotary == "interleaved",
        "kPaddedAngles": round_up(inputs.angles, 16),
        "kParts": 1,
    }


def head_members(plan: LaunchPlan, inputs: Inputs) -> dict[str, Any]:
    weights = inputs.weights
    return {
        "heads": constant_if_known(inputs.v.dims[-2]),
        "groups": constant_if_known(inputs.q.dims[-2]),
        **plan.each_batched(q=inputs.q, k=inputs.k, v=inputs.v),
        **plan.each_batched(q_bias=weights.q_bias, k_bias=weights.k_bias, mimo_v=weights.mimo_v, skip=weights.skip),
    }


def token_members(plan: LaunchPlan, inputs: Inputs) -> dict[str, Any]:
    return {
        **plan.each_batched(log_decay=inputs.log_decay, dt=inputs.dt, trap_logit=inputs.trap_logit),
        "angle_rate": plan.batched(inputs.angle_rate),
        "angle_heads": inputs.angle_rate.dims[-2] if inputs.angles else 1,
    }


def output_stage_members(plan: LaunchPlan, options: Options, inputs: Inputs) -> dict[str, Any]:
    weights = inputs.weights
    return {
        **plan.each_batched(z=inputs.z, mimo_o=weights.mimo_o, mimo_z=weights.mimo_z, norm=weights.norm),
        "eps": options.eps,
    }
