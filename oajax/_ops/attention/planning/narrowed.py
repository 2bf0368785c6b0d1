"""Long float32 calls on the float16 kernels, as kernels/attention/narrowed/sizes.cuh describes them."""

import dataclasses
from typing import Any, TypeVar

import jax.numpy as jnp
from jax.lax import Precision

from oajax._ops.attention.operands import Cotangents, Directions, Gradients, Inputs, Options, Tangents
from oajax._ops.attention.planning import preferences
from oajax._ops.attention.planning.derivatives import DerivativeProblem, PortableDerivatives
from oajax._ops.attention.planning.portable_backward import TwoKernelBackward
from oajax._ops.attention.planning.problem import Narrowing, Problem
from oajax._ops.attention.planning.tiles import REPAIR, choose_tiles
from oajax._ops.tensor_cores import ATOM_COLUMNS, WARPGROUP_ROWS
from oajax._runtime import Buffer, Target, ceil_div
from oajax._runtime.algorithm import choose

_HEAD_WORDS = 10  # of `HeadSizes`
_WARPS, _WARP_TOKENS = 4, 32
_Problem = TypeVar("_Problem", bound=Problem)


def narrowed_if_faster(options: Options, target: Target, inputs: Inputs) -> Options:
    """All passes of a call must round its logits alike, so this is decided once for them.

    Inside `batch_invariant` nothing is narrowed, because decoding could not afford it.
    """
    (queries, heads, dim), (keys, key_heads, value_dim) = inputs.query.shape[-3:], inputs.value.shape[-3:]
    are_known = all(isinstance(size, int) for size in (*inputs.query.shape, *inputs.value.shape))
    if inputs.query.dtype != jnp.float32 or target.is_invariant or not are_known or dim % 8 or value_dim % 8:
        return options
    width, tuning = options.window_width, target.tuning
    rows = queries * heads // max(key_heads, 1)
    reach = keys if width is None else min(keys, width + 2 * WARPGROUP_ROWS)
    products = inputs.query.size * reach
    # The softmax takes much of a narrow head's time, so its products gain less.
    tokens = min(rows, reach) * min(max(dim, value_dim) / ATOM_COLUMNS, 1)
    is_long = tokens >= tuning.narrowed_tokens and products >= tuning.narrowed_products
    return dataclasses.replace(options, is_narrowed=is_long)


def plan_forward(problem: Problem) -> None:
    problem = _with_head_sizes(problem)
    copies, sizes = _emit_copies(problem, **_qkv(problem.inputs))
    preferences.plan_forward(_on_copies(problem, copies, Narrowing(problem.inputs)))

    members = problem.each_batched(**{f"{name}_sizes": buffer for name, buffer in sizes.items()})
    members["results"] = problem.each_batched(**problem.outputs._asdict())
    config = {"Out": jnp.float32, "kFindsAnchors": problem.outputs.anchors is not None}
    tiles = choose_tiles(problem, REPAIR, with_dout=False)
    tiles.launch_by_rows(problem, "narrowed/repair_forward.cu:AttentionRepairForward", config, members)


def plan_backward(problem: Problem, gradients: Gradients, cotangents: Cotangents) -> None:
    problem = _with_head_sizes(problem)
    copies, sizes = _emit_copies(problem, cotangents.dlse, **_qkv(problem.inputs), dout=cotangents.dout)
    narrowed = _on_copies(
        problem, copies, Narrowing(problem.inputs, cotangents.dout, sizes["dout"], gradients.row_terms)
    )
    terms = problem.plan.scratch(gradients.row_terms.core_dims, jnp.float32)
    algorithm = choose(problem.plan, narrowed, preferences.NARROWED_BACKWARD)
    algorithm.emit(narrowed, gradients._replace(row_terms=terms), cotangents._replace(dout=copies["dout"]))
    TwoKernelBackward.for_repairs(problem).emit(problem, gradients, cotangents, narrowed_terms=terms)


def plan_tangent(problem: DerivativeProblem, tangents: Tangents) -> None:
    problem = _with_head_sizes(problem)
    unscaled = dataclasses.replace(problem, inputs=problem.inputs._replace(loss_scales=None))
    copies, _ = _emit_copies(unscaled, **_qkv(problem.inputs))
    directions, _ = _emit_copies(problem, **_qkv(problem.directions))
    narrowed = _on_copies(problem, copies, Narrowing(problem.inputs))
    narrowed.directions = Directions(*map(directions.get, Directions._fields))
    choose(problem.plan, narrowed, preferences.DERIVATIVES).emit_tangent(narrowed, tangents)
    repair = "narrowed/repair_tangent.cu:AttentionRepairTangent"
    PortableDerivatives.configure(problem).emit_tangent(problem, tangents, repair)


def _qkv(arrays: Inputs | Directions) -> dict[str, Any]:
    return {name: x for name, x in zip(Directions._fields, arrays, strict=False) if x is not None}


def _with_head_sizes(problem: _Problem) -> _Problem:
    head_sizes = problem.plan.scratch((problem.key_heads, _HEAD_WORDS), jnp.int32)
    problem.plan.zero(head_sizes)
    return dataclasses.replace(problem, head_sizes=head_sizes)


def _on_copies(problem: _Problem, copies: dict[str, Buffer], narrowing: Narrowing) -> _Problem:
    inputs = problem.inputs._replace(**{name: copies[name] for name in Directions._fields})
    return dataclasses.replace(problem, inputs=inputs, narrowing=narrowing)


def _emit_copies(
    problem: Problem, dlse: Buffer | None = None, **arrays: Buffer
) -> tuple[dict[str, Buffer], dict[str, Buffer]]:
    """Each array's copy, and the sizes of its tokens."""
    plan, dtype = problem.plan, jnp.uint32 if problem.options.precision == Precision.HIGHEST else jnp.float16
    members = problem.each_batched(dlse=dlse, measured=problem.head_sizes)
    copies, sizes, warps = {}, {}, []
    for name, array in arrays.items():
        tokens, heads, _ = array.core_dims
        copies[name] = plan.scratch(array.core_dims, dtype)
        sizes[name] = plan.scratch((heads, tokens), jnp.float32)
        members[name] = problem.each_batched(source=array, copy=copies[name], sizes=sizes[name])
        warps.append(ceil_div(tokens, _WARP_TOKENS) * heads)
    blocks = ceil_div(sum(warps), _WARPS)
    problem.launch("narrowed/narrow.cu:AttentionNarrow", {}, members | {"blocks": blocks}, blocks=plan.batch * blocks)
    return copies, sizes
