"""The portable tier's plan for dq, dk and dv."""

from typing import Any

import jax.numpy as jnp

from oajax._ops.attention import tiles as tile_tables
from oajax._ops.attention.operands import Cotangents, Gradients, Outputs
from oajax._ops.attention.portable import ENOUGH_WARPS, launch_tiled
from oajax._ops.attention.problem import Problem
from oajax._ops.attention.row_terms import counters_of, plan_row_terms
from oajax._ops.attention.shares import Order, parts_of_keys, parts_of_queries
from oajax._ops.attention.tiles import Tiles, choose
from oajax._ops.sizes import next_power_of_two, round_up
from oajax._runtime import ceil_div
from oajax._runtime.expression import product

NARROWEST_TILE = 16
ONE_TILE = 64
"""Up to this many keys, the backward pass needs no remainders."""
_FEW_KEYS = 256  # Up to here, sending the float sums of dq through memory costs more than two products.
_MOST_PARTS = 64  # One thread adds all the parts of a value.
# With more queries, each head of a group gets its own blocks, whose rows then stay in L2 between their uses.
_MOST_PACKED_QUERIES = 512


def plan_backward(problem: Problem, gradients: Gradients, outputs: Outputs, cotangents: Cotangents) -> None:
    both_fit_in_registers = problem.dim + problem.value_dim <= 320
    if _is_faster_with_five_products(problem) and problem.inputs.scale is None:
        _plan_with_queries(problem, gradients, outputs, cotangents, for_values=both_fit_in_registers)
    else:
        keys = _one_tile(problem, outputs)
        has_one_tile = keys is not None
        tiles = choose(problem, tile_tables.QUERY, streamed=keys, swapped=2 * has_one_tile)
        for_keys = has_one_tile and problem.rows <= _MOST_PARTS * tiles.owned
        config = {"kHasOneTile": has_one_tile, "kForKeys": for_keys}
        _launch_by_rows(problem, tiles, config, gradients, outputs, cotangents)
        if for_keys:
            return
        _plan_without_queries(problem, gradients, cotangents, for_keys=True, for_values=both_fit_in_registers)
    if not both_fit_in_registers:
        _plan_without_queries(problem, gradients, cotangents, for_keys=False, for_values=True)


def _is_faster_with_five_products(problem: Problem) -> bool:
    """Beside 128 keys of 160 floats, the swap of dlogits leaves shared memory for only 16 rows at a time."""
    is_cramped = problem.math == "tf32" and 128 < max(problem.dim, problem.value_dim) <= 160
    return problem.keys > _FEW_KEYS and not (is_cramped and problem.is_long)


def _one_tile(problem: Problem, outputs: Outputs) -> int | None:
    """The size of a tile that holds all of a row's keys, if the kernel for dq should take them at once."""
    if problem.keys > ONE_TILE or outputs.remainders is not None or outputs.centres is not None:
        return None
    keys = max(next_power_of_two(problem.keys), NARROWEST_TILE)
    leaves_room_for_rows = 4 * keys * (problem.dim + problem.value_dim) <= problem.plan.architecture.shared_bytes // 3
    # Without remainders, 16-bit values have no other accurate way to delta.
    return keys if problem.dtype.itemsize == 2 or leaves_room_for_rows else None


def _plan_with_queries(
    problem: Problem, gradients: Gradients, outputs: Outputs, cotangents: Cotangents, *, for_values: bool
) -> None:
    plan, tiles = problem.plan, choose(problem, tile_tables.ALL_THREE, owns_keys=True, swapped=1)
    packed = problem.group if problem.queries <= _MOST_PACKED_QUERIES else 1
    order = Order.with_chains(problem, tiles.streamed, tiles.owned, packed, ENOUGH_WARPS // tiles.warps)
    counters, to_clear = counters_of(order)
    dim = round_up(problem.dim, 16)
    warps_across = _warps_across(tiles, dim)
    sums = plan.scratch((*order.sums, tiles.streamed * (dim + warps_across)), jnp.float32)
    config = {"kPacked": packed, "kWarpsAcross": warps_across}

    plan_row_terms(problem, gradients, outputs, cotangents, **to_clear)
    wanted = {"kForQueries": True, "kForKeys": True, "kForValues": for_values}
    _launch_by_keys(order, tiles, config | wanted, {"query_sums": sums, **counters}, gradients, cotangents)
    with parts_of_queries(problem, gradients.dquery, order.key_shares) as dquery:
        arguments = {
            "query_sums": sums,
            "flags": counters["flags"],
            "key_shares": order.key_shares if order.key_shares > 1 else None,
            "row_terms": problem.batched(gradients.row_terms),
            "centring": problem.centring(outputs, cotangents),
            "dquery": dquery,
        }
        kernel, blocks = "finish_query.cu:AttentionFinishQuery", plan.batch * product(order.sums)
        launch_tiled(problem, kernel, tiles, config, arguments, blocks=blocks, owns_keys=True)


def _warps_across(tiles: Tiles, dim: int) -> int:
    """Of the grid that the warps form over a tile of dq. The squarer a warp's part, the fewer operands it loads."""

    def cost(across: int) -> tuple[int, int]:
        high, wide = ceil_div(tiles.streamed // 16, tiles.warps // across), ceil_div(dim // 16, across)
        return high * wide, high + wide

    return min((across for across in (1, 2, 4, 8) if across <= tiles.warps), key=cost)


def _launch_by_rows(
    problem: Problem,
    tiles: Tiles,
    config: dict[str, Any],
    gradients: Gradients,
    outputs: Outputs,
    cotangents: Cotangents,
) -> None:
    count = ceil_div(problem.rows, tiles.owned)
    with (
        parts_of_keys(problem, gradients.dkey if config["kForKeys"] else None, count) as dkey,
        parts_of_keys(problem, gradients.dvalue if config["kForKeys"] else None, count) as dvalue,
    ):
        arguments = {
            **problem.delta_sources(outputs, cotangents),
            **problem.each_batched(dquery=gradients.dquery, dbias=gradients.dbias, row_terms=gradients.row_terms),
            "dkey": dkey,
            "dvalue": dvalue,
            "centring": problem.centring(outputs, cotangents),
            "schedule": problem.schedule(count, problem.keys),
        }
        kernel, blocks = "backward_query.cu:AttentionBackwardQuery", problem.plan.batch * (problem.key_heads * count)
        launch_tiled(problem, kernel, tiles, config, arguments, blocks=blocks)


def _plan_without_queries(
    problem: Problem, gradients: Gradients, cotangents: Cotangents, *, for_keys: bool, for_values: bool
) -> None:
    tiles = choose(problem, tile_tables.KEY_VALUE, owns_keys=True)
    order = Order.without_chains(problem, tiles.streamed, tiles.owned, problem.group, ENOUGH_WARPS // tiles.warps)
    config = {"kPacked": problem.group, "kForQueries": False, "kForKeys": for_keys, "kForValues": for_values}
    _launch_by_keys(order, tiles, config, {}, gradients, cotangents)


def _launch_by_keys(
    order: Order,
    tiles: Tiles,
    config: dict[str, Any],
    arguments: dict[str, Any],
    gradients: Gradients,
    cotangents: Cotangents,
) -> None:
    problem = order.problem
    with (
        parts_of_keys(problem, gradients.dkey if config["kForKeys"] else None, order.key_parts) as dkey,
        parts_of_keys(problem, gradients.dvalue if config["kForValues"] else None, order.key_parts) as dvalue,
    ):
        launch_tiled(
            problem,
            "backward_key_value.cu:AttentionBackwardKeyValue",
            tiles,
            config | {"kStages": tiles.stages},
            {
                **arguments,
                **problem.each_batched(dout=cotangents.dout, row_terms=gradients.row_terms),
                "order": order.members(has_chains=config["kForQueries"]),
                "dkey": dkey,
                "dvalue": dvalue,
            },
            blocks=order.tickets,
            owns_keys=True,
        )
