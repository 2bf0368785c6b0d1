"""The backward plans of the Hopper tier."""

from typing import Any

import jax.numpy as jnp

from oajax._ops.attention import hopper
from oajax._ops.attention.hopper import can_stage_bias
from oajax._ops.attention.operands import Cotangents, Gradients, Outputs
from oajax._ops.attention.problem import Problem
from oajax._ops.attention.row_terms import counters_of, plan_row_terms
from oajax._ops.attention.shares import Order, count_shares, parts_of_keys, parts_of_queries
from oajax._ops.sizes import round_up
from oajax._ops.tensor_cores import GROUP_ROWS, H100_PROCESSORS, PANEL, boxed
from oajax._runtime import Buffer, ceil_div
from oajax._runtime.expression import PROCESSORS, Integer, minimum
from oajax._runtime.plan import TensorMap

_OWNED = 2 * GROUP_ROWS  # the keys of a block, or its rows


def obstacle(problem: Problem) -> str | None:
    too_few = f"its backward pass needs more than {GROUP_ROWS} queries, got T = {problem.queries}"
    return hopper.obstacle(problem) or (too_few if problem.queries <= GROUP_ROWS else None)


def plan_backward(problem: Problem, gradients: Gradients, outputs: Outputs, cotangents: Cotangents) -> None:
    if max(problem.dim, problem.value_dim) <= 128:
        _plan_five_products(problem, gradients, outputs, cotangents)
        return
    # Wider heads leave no registers for scores beside the sums of all three gradients.
    plan_row_terms(problem, gradients, outputs, cotangents)
    _plan_wide_query(problem, gradients, outputs, cotangents)
    _plan_wide_key_value(problem, gradients, cotangents)


def _plan_five_products(problem: Problem, gradients: Gradients, outputs: Outputs, cotangents: Cotangents) -> None:
    plan, dim = problem.plan, round_up(max(problem.dim, problem.value_dim), PANEL)
    rows = 2 * GROUP_ROWS * PANEL // dim
    order = Order.with_chains(problem, rows, _OWNED, packed=1)
    counters, to_clear = counters_of(order)
    columns = 32 if dim == PANEL and problem.dim <= 32 else PANEL  # of a part of the sums
    sums = {"query_sums": plan.scratch((*order.sums, 2, GROUP_ROWS * (columns + 1)), jnp.float32), **counters}
    terms = plan.scratch((problem.heads, order.row_tiles, 3, rows), jnp.float32)
    terms_sizes, tile_bytes = (rows, 3, order.row_tiles, plan.batch * problem.heads), 12 * rows
    # The consumers of narrow heads need all that they can get, unless the producer has tiles to skip.
    producer_registers = 40 if dim == PANEL and problem.inputs.query_ids is None and not problem.has_tile_map else 56
    plan_row_terms(problem, gradients, outputs, cotangents, rows, column_terms=problem.batched(terms), **to_clear)
    with (
        parts_of_keys(problem, gradients.dkey, order.key_parts) as dkey,
        parts_of_keys(problem, gradients.dvalue, order.key_parts) as dvalue,
        parts_of_queries(problem, gradients.dquery, order.key_shares) as dquery,
    ):
        problem.launch(
            "hopper/backward.cu:AttentionHopperBackward",
            {
                "kPaddedDim": dim,
                "kRows": rows,
                "kSumColumns": columns,
                "kProducerRegisters": producer_registers,
                "kStagesBias": can_stage_bias(problem),
            },
            {
                **_boxed_factors(problem, cotangents, rows, _OWNED),
                **sums,
                "column_terms": TensorMap(
                    terms, terms_sizes, (4 * rows, tile_bytes, tile_bytes * order.row_tiles), (rows, 3, 1, 1)
                ),
                "order": order.members(has_chains=True),
                "dkey": dkey,
                "dvalue": dvalue,
                "finisher": {
                    **sums,
                    "dquery": dquery,
                    "row_terms": problem.batched(gradients.row_terms),
                    "centring": problem.centring(outputs, cotangents),
                },
            },
            blocks=minimum(PROCESSORS, order.tickets),
        )


def _plan_wide_query(problem: Problem, gradients: Gradients, outputs: Outputs, cotangents: Cotangents) -> None:
    config = _wide_config(problem, "kForQueries")
    streamed, tiles = config["kStreamed"], ceil_div(problem.queries, _OWNED)
    heads = problem.plan.global_batch * problem.global_heads
    part_bytes = heads * problem.queries * problem.dim * problem.dtype.itemsize
    steps = ceil_div(problem.keys, streamed)
    shares = count_shares(problem, heads * tiles, steps, streamed, part_bytes, H100_PROCESSORS)
    schedule = problem.schedule(tiles, problem.keys, problem.group)
    with parts_of_queries(problem, gradients.dquery, shares) as dquery:
        arguments = {
            **_boxed_factors(problem, cotangents, _OWNED, streamed),
            "schedule": schedule,
            "key_shares": shares if shares > 1 else None,
            "row_terms": problem.batched(gradients.row_terms),
            "centring": problem.centring(outputs, cotangents),
            "dquery": dquery,
        }
        _launch_wide(problem, config, arguments, schedule["heads"] * (tiles * shares))


def _plan_wide_key_value(problem: Problem, gradients: Gradients, cotangents: Cotangents) -> None:
    both_fit_in_registers = round_up(problem.dim, 32) + round_up(problem.value_dim, 32) <= 320
    for names in [("kForKeys", "kForValues")] if both_fit_in_registers else [("kForKeys",), ("kForValues",)]:
        config = _wide_config(problem, *names)
        streamed = config["kStreamed"]
        # A step takes the same queries of each head of the group, one head after the other.
        order = Order.without_chains(problem, streamed * problem.group, _OWNED, packed=problem.group)
        with (
            parts_of_keys(problem, gradients.dkey if config["kForKeys"] else None, order.key_parts) as dkey,
            parts_of_keys(problem, gradients.dvalue if config["kForValues"] else None, order.key_parts) as dvalue,
        ):
            arguments = {
                **_boxed_factors(problem, cotangents, streamed, _OWNED),
                "dkey": dkey,
                "dvalue": dvalue,
                "order": order.members(has_chains=False),
                "boxed_terms": _boxed_terms(problem, gradients.row_terms, streamed),
            }
            _launch_wide(problem, config, arguments, order.tickets)


def _wide_config(problem: Problem, *names: str) -> dict[str, Any]:
    dim, value_dim = round_up(problem.dim, PANEL), round_up(problem.value_dim, PANEL)
    # A slope or dropout needs the weights as they were.
    is_plain = problem.options.logit_unit(problem.inputs) is not None and not problem.options.dropout_threshold
    packs_first = len(names) == 2 and is_plain and problem.options.mask_fn is None and dim + value_dim <= 320
    has_registers = packs_first or len(names) == 1
    # The gradient of the values alone keeps only the keys, which leaves room for more rows.
    streamed = 64 if names == ("kForValues",) or (dim + value_dim <= 320 and has_registers) else 32
    return {
        **{name: name in names for name in ("kForQueries", "kForKeys", "kForValues")},
        "kPaddedDim": dim,
        "kPaddedValueDim": value_dim,
        "kStreamed": streamed,
        "kPacksWeightsFirst": packs_first,
        "kStages": 3 if streamed * (dim + value_dim) <= 64 * 320 else 2,
    }


def _launch_wide(problem: Problem, config: dict[str, Any], arguments: dict[str, Any], blocks: Integer) -> None:
    problem.launch("hopper/backward_wide.cu:AttentionHopperBackwardWide", config, arguments, blocks=blocks)


def _boxed_factors(problem: Problem, cotangents: Cotangents, rows: int, keys: int) -> dict[str, Any]:
    plan, inputs = problem.plan, problem.inputs
    return {
        "query": boxed(plan, inputs.query, rows),
        "key": boxed(plan, inputs.key, keys),
        "value": boxed(plan, inputs.value, keys),
        "dout": boxed(plan, cotangents.dout, rows),
    }


def _boxed_terms(problem: Problem, terms: Buffer, rows: int) -> TensorMap:
    sizes = (4, problem.group, problem.queries, problem.plan.batch * problem.key_heads)
    return TensorMap(terms, sizes, (16, 16 * problem.group, 16 * problem.rows), (4, 1, rows, 1))
