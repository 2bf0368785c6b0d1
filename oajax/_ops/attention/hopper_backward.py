"""The backward plans of the Hopper tier."""

from typing import Any

import jax.numpy as jnp

from oajax._ops.attention import hopper
from oajax._ops.attention.hopper import can_stage_bias
from oajax._ops.attention.operands import Cotangents, Gradients, Outputs
from oajax._ops.attention.problem import Problem
from oajax._ops.sizes import round_up
from oajax._ops.sums import plan_sum
from oajax._ops.tensor_cores import GROUP_ROWS, PANEL, boxed
from oajax._runtime import Buffer, ceil_div
from oajax._runtime.expression import PROCESSORS, minimum
from oajax._runtime.plan import TensorMap

_BACKWARD_KEYS = 128
_ROW_TERM_THREADS = 256
# Key tiles in a wave of heads: about two for each processor under a causal mask, so that a tile starts well after
# its predecessor. Equal tiles fall into step by themselves, and half as many keep more of their rows in L2.
_WAVE_TILES = 256


def obstacle(problem: Problem) -> str | None:
    too_few = f"its backward pass needs more than {GROUP_ROWS} queries, got T = {problem.queries}"
    return hopper.obstacle(problem) or (too_few if problem.queries <= GROUP_ROWS else None)


def plan_backward(problem: Problem, gradients: Gradients, outputs: Outputs, cotangents: Cotangents) -> None:
    # Wider heads leave no registers for scores beside the sums of dk and dv.
    plan_products = _plan_five_products if max(problem.dim, problem.value_dim) <= 128 else _plan_one_by_one
    plan_products(problem, gradients, outputs, cotangents)


def _plan_five_products(problem: Problem, gradients: Gradients, outputs: Outputs, cotangents: Cotangents) -> None:
    plan, dim = problem.plan, round_up(max(problem.dim, problem.value_dim), PANEL)
    rows = 2 * GROUP_ROWS * PANEL // dim
    row_tiles, key_tiles = ceil_div(problem.queries, rows), ceil_div(problem.keys, _BACKWARD_KEYS)
    sums = {
        "query_sums": plan.scratch((problem.heads, row_tiles, 2, GROUP_ROWS * (PANEL + 1)), jnp.float32),
        "flags": plan.scratch((problem.heads, row_tiles), jnp.int32),
        "tickets": plan.scratch((2,), jnp.uint32),
    }
    heads = plan.batch * problem.heads
    is_causal = problem.options.diagonals[1] is not None or problem.has_tile_map
    dkey, dvalue = gradients.dkey, gradients.dvalue
    if problem.group > 1:  # Each query head gets its own.
        dkey = plan.scratch((problem.keys, problem.heads, problem.dim), problem.dtype)
        dvalue = plan.scratch((problem.keys, problem.heads, problem.value_dim), problem.dtype)
    terms = plan.scratch((problem.heads, row_tiles, 3, rows), jnp.float32)
    tile_bytes = 12 * rows
    # The consumers of narrow heads need all that they can get, unless the producer has tiles to skip.
    producer_registers = 40 if dim == PANEL and problem.inputs.query_ids is None and not problem.has_tile_map else 56
    _plan_row_terms(
        problem,
        gradients,
        outputs,
        cotangents,
        rows,
        column_terms=problem.batched(terms),
        flags=sums["flags"],
        flag_count=heads * row_tiles,
        tickets=sums["tickets"],
    )
    problem.launch(
        "hopper/backward.cu:AttentionHopperBackward",
        {
            "kPaddedDim": dim,
            "kRows": rows,
            "kProducerRegisters": producer_registers,
            "kStagesBias": can_stage_bias(problem),
        },
        {
            **_boxed_qkv(problem, rows, _BACKWARD_KEYS),
            **sums,
            "dout": boxed(problem.plan, cotangents.dout, rows),
            "column_terms": TensorMap(
                terms, (rows, 3, row_tiles, heads), (4 * rows, tile_bytes, tile_bytes * row_tiles), (rows, 3, 1, 1)
            ),
            "order": {
                "heads": heads,
                "tiles": key_tiles,
                "wave": ceil_div(_WAVE_TILES if is_causal else _WAVE_TILES // 2, key_tiles),
                "may_fall": is_causal,
            },
            **problem.each_batched(dkey=dkey, dvalue=dvalue),
            "finisher": {
                **sums,
                **problem.each_batched(dquery=gradients.dquery, row_terms=gradients.row_terms),
                "centring": problem.centring(outputs, cotangents),
            },
        },
        blocks=minimum(PROCESSORS, heads * key_tiles),
    )
    if problem.group > 1:
        plan_sum(plan, dkey, gradients.dkey, inner_axes=1)
        plan_sum(plan, dvalue, gradients.dvalue, inner_axes=1)


def _plan_one_by_one(problem: Problem, gradients: Gradients, outputs: Outputs, cotangents: Cotangents) -> None:
    dim, value_dim = round_up(problem.dim, PANEL), round_up(problem.value_dim, PANEL)
    owned = 2 * GROUP_ROWS
    _plan_row_terms(problem, gradients, outputs, cotangents)
    for index, gradient in enumerate((gradients.dquery, gradients.dkey, gradients.dvalue)):  # as in `WideGradient`
        # Three stages where they fit. The gradient of the values keeps only the keys, which leaves room for more rows.
        streamed = 64 if gradient is gradients.dvalue or dim + value_dim <= 320 else 32
        stages = 3 if streamed * (dim + value_dim) <= 64 * 320 else 2
        if gradient is gradients.dquery:
            rows, keys = owned, streamed
            schedule = problem.schedule(ceil_div(problem.queries, owned), problem.keys, problem.group)
            terms: dict[str, Any] = {
                "row_terms": problem.batched(gradients.row_terms),
                "centring": problem.centring(outputs, cotangents),
            }
        else:
            rows, keys = streamed, owned
            schedule = problem.schedule(ceil_div(problem.keys, owned), problem.rows)
            terms = {"boxed_terms": _boxed_terms(problem, gradients.row_terms, rows)}
        problem.launch(
            "hopper/backward_wide.cu:AttentionHopperBackwardWide",
            {
                "kPaddedDim": dim,
                "kPaddedValueDim": value_dim,
                "kGradient": index,
                "kStreamed": streamed,
                "kStages": stages,
            },
            {
                **_boxed_qkv(problem, rows, keys),
                **terms,
                "dout": boxed(problem.plan, cotangents.dout, rows),
                "schedule": schedule,
                "gradient": problem.batched(gradient),
            },
            blocks=schedule["heads"] * schedule["tiles"],
        )


def _plan_row_terms(
    problem: Problem, gradients: Gradients, outputs: Outputs, cotangents: Cotangents, tile_rows: int = 16, **others: Any
) -> None:
    config = {"kThreads": _ROW_TERM_THREADS, "kLanes": 4 if problem.value_dim <= PANEL else 8, "kRows": tile_rows}
    arguments = problem.delta_sources(outputs, cotangents) | {"row_terms": problem.batched(gradients.row_terms)}
    rows = ceil_div(problem.queries, tile_rows) * tile_rows * problem.heads
    blocks = problem.plan.batch * ceil_div(rows, _ROW_TERM_THREADS // config["kLanes"])
    problem.launch("hopper/row_terms.cu:AttentionRowTerms", config, arguments | others, blocks=blocks)


def _boxed_qkv(problem: Problem, rows: int, keys: int) -> dict[str, Any]:
    plan, inputs = problem.plan, problem.inputs
    return {
        "query": boxed(plan, inputs.query, rows),
        "key": boxed(plan, inputs.key, keys),
        "value": boxed(plan, inputs.value, keys),
    }


def _boxed_terms(problem: Problem, terms: Buffer, rows: int) -> TensorMap:
    sizes = (4, problem.group, problem.queries, problem.plan.batch * problem.key_heads)
    return TensorMap(terms, sizes, (16, 16 * problem.group, 16 * problem.rows), (4, 1, rows, 1))
