"""The gradients of the arrays that `score_fn` reads.

kernels/attention/portable/backward_captured.cu explains the sums.
"""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from oajax._ops.attention import fallbacks
from oajax._ops.attention.operands import Captured, Cotangents, Gradients, Inputs, Options, PairFunction
from oajax._ops.attention.passes import AttentionPass
from oajax._ops.attention.planning import hopper
from oajax._ops.attention.planning.problem import Problem
from oajax._ops.attention.planning.tiles import CAPTURED, CAPTURED_ONE, choose_tiles
from oajax._ops.fixed_point import FixedPointSums
from oajax._ops.tensor_cores import WARPGROUP_ROWS
from oajax._runtime import HOPPER, LaunchPlan, ceil_div
from oajax._runtime.expression import product


def _function(options: Options) -> PairFunction:
    assert options.score_fn is not None
    return options.score_fn


class CapturedGradient(AttentionPass):
    """All of the attention's batch axes are core axes here, so that the kernel sums a table's gradient over them.

    A side's gradient is for each sequence and head, and for each key if the side varies with it, or else each query.
    It also gives the row terms with their corrected delta, which the gradient of a bias must use too.
    """

    name = "the gradient of the arrays in score_fn"

    def fallback(self, inputs: Inputs, earlier: Gradients, cotangents: Cotangents) -> tuple[Captured, Gradients]:
        function, captured = _function(self.options), inputs.score_fn
        *batch, queries, heads, _ = inputs.query.shape
        sides = {
            number: jnp.broadcast_to(x, (*batch, heads, *((queries, 1) if x.shape[-1] == 1 else x.shape[-2:])))
            for number, x in enumerate(captured.sides)
            if number in function.sides
        }
        tables = {table: captured.tables[table] for table in function.reads}

        def with_these(sides: dict[int, Array], tables: dict[int, Array]) -> Inputs:
            return inputs._replace(score_fn=_replaced(captured, sides, tables))

        nothing = Captured((None,) * len(captured.sides), (None,) * len(captured.tables))
        found = _replaced(nothing, *fallbacks.pull_back(self.options, with_these, (sides, tables), cotangents))
        return found, earlier

    def plan(
        self,
        plan: LaunchPlan,
        results: tuple[Captured, Gradients],
        inputs: Inputs,
        earlier: Gradients,
        cotangents: Cotangents,
    ) -> None:
        function, (gradients, corrected) = _function(self.options), results
        problem = Problem(plan, self.options, inputs, earlier.row_terms)

        def sides(by_key: bool) -> dict[str, Any]:
            return {
                f"sides[{number}]": problem.batched(gradients.sides[side])
                for number, side in enumerate(function.sides)
                if (inputs.score_fn.sides[side].shape[-1] != 1) == by_key
            }

        pairs = math.prod(earlier.row_terms.core[:-1]) * problem.keys
        sums = {
            table: FixedPointSums.start(plan, gradients.tables[table], pairs * function.reads.count(table))
            for table in dict.fromkeys(function.reads)
        }
        members = problem.each_batched(
            dout=cotangents.dout, row_terms=earlier.row_terms, corrected_terms=corrected.row_terms
        )
        members |= sides(by_key=False) | {"centring.dlse": problem.batched(cotangents.dlse)}
        for measures in (True, False) if any(x.ceilings for x in sums.values()) else (None,):
            reads = {
                f"reads[{number}]": sums[table].members(problem.batched, measures)
                for number, table in enumerate(function.reads)
            }
            _plan_sums(problem, members | reads, by_key=False)
        for table_sums in sums.values():
            table_sums.finish(plan)
        if of_keys := sides(by_key=True):
            members = problem.each_batched(dout=cotangents.dout, row_terms=corrected.row_terms)
            _plan_sums(problem, members | of_keys, by_key=True)


def _plan_sums(problem: Problem, members: dict[str, Any], by_key: bool) -> None:
    function = _function(problem.options)
    is_one = len(function.sides + function.reads) == 1 and not by_key
    uses_wgmma = problem.plan.try_tier(HOPPER, _against_wgmma(problem))
    if uses_wgmma:
        usual = next(tiles for limit, tiles in CAPTURED["16-bit"].items() if problem.widest_dim <= limit)
        tiles = dataclasses.replace(usual, owns_keys=by_key)
    else:
        tiles = choose_tiles(problem, CAPTURED_ONE if is_one else CAPTURED, owns_keys=by_key)
    count = ceil_div(problem.keys if by_key else problem.queries, tiles.owned)
    heads = product(problem.whole.dims[: problem.inputs.nbatch]) * problem.heads
    kernel = f"portable/backward_captured.cu:AttentionBackward{'KeySides' if by_key else 'Captured'}"
    tiles.launch(problem, kernel, {"kWgmma": uses_wgmma}, members | {"tiles": count}, blocks=heads * count)


def _against_wgmma(problem: Problem) -> str | None:
    if problem.dtype.itemsize != 2:
        return hopper.unsupported_dtype(problem)
    is_short = min(problem.queries, problem.keys) <= WARPGROUP_ROWS
    return f"it needs more than {WARPGROUP_ROWS} queries and keys" if is_short else None


def _replaced(captured: Captured, sides: dict[int, Any], tables: dict[int, Any]) -> Captured:
    return Captured(
        tuple(sides.get(number, x) for number, x in enumerate(captured.sides)),
        tuple(tables.get(number, x) for number, x in enumerate(captured.tables)),
    )
