"""The gradients of the arrays that `score_fn` reads. kernels/attention/backward_captured.cu explains the sums."""

import math
from typing import Annotated, Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from oajax._ops.attention import tiles as tile_tables
from oajax._ops.attention import twins
from oajax._ops.attention.kernels import AttentionPass
from oajax._ops.attention.operands import Captured, Cotangents, Gradients, Inputs, Options, PairFunction
from oajax._ops.attention.portable import launch_tiled
from oajax._ops.attention.problem import Problem
from oajax._runtime import Buffer, LaunchPlan, Target, call, ceil_div
from oajax._runtime.expression import product

_THREADS = 256
_ENOUGH_SUMS, _MOST_COPIES = 1 << 17, 32  # to spread the additions of all resident blocks


class Scales(NamedTuple):
    exponents: Annotated[Any, "1"]  # For each table: its fixed-point sums count in units of 2^-exponent.


def captured_gradients(
    options: Options, target: Target, inputs: Inputs, found: Gradients, cotangents: Cotangents, bounds: Array
) -> Captured:
    """`bounds [..., K, T, G]` are those of each row's `Σ |dlogit|`."""
    function = _function(options)
    largest = jnp.frexp(bounds.max(initial=2.0**-64))[1]
    rows = inputs.query.size // max(inputs.query.shape[-1], 1)
    exponents = tuple(
        None if math.isinf(factor) else (60 - largest - _bits_of(rows, factor)).reshape((1,) * (inputs.nbatch + 1))
        for factor in (function.bound_for(table) for table in range(len(inputs.score_fn.tables)))
    )
    earlier = Gradients(row_terms=found.row_terms)
    return call(CapturedGradient(options), target, 0, inputs, earlier, cotangents, Scales(exponents))


def _bits_of(rows: Any, factor: float) -> int:
    return (rows if isinstance(rows, int) else 2**40).bit_length() + math.frexp(factor)[1]


def _function(options: Options) -> PairFunction:
    assert options.score_fn is not None
    return options.score_fn


class CapturedGradient(AttentionPass):
    """All of the attention's batch axes are core axes here, so that the kernel sums a table's gradient over them.

    A side's gradient is for each sequence and head, and for each key if the side varies with it, or else each query.
    """

    name = "the gradient of the arrays in score_fn"

    def twin(self, inputs: Inputs, _earlier: Gradients, cotangents: Cotangents, _scales: Scales) -> Captured:
        function, captured = _function(self.options), inputs.score_fn
        *batch, queries, heads, _ = inputs.query.shape
        sides = {
            number: jnp.broadcast_to(x, (*batch, heads, *((queries, 1) if x.shape[-1] == 1 else x.shape[-2:])))
            for number, x in enumerate(captured.sides)
            if number in function.sides
        }
        tables = {read.table: captured.tables[read.table] for read in function.reads}

        def with_these(sides: dict[int, Array], tables: dict[int, Array]) -> Inputs:
            return inputs._replace(score_fn=_replaced(captured, sides, tables))

        nothing = Captured((None,) * len(captured.sides), (None,) * len(captured.tables))
        return _replaced(nothing, *twins.pull_back(self.options, with_these, (sides, tables), cotangents))

    def obstacle(self, inputs: Inputs, *_: Any) -> str | None:
        if any(math.isinf(read.largest_partial) for read in _function(self.options).reads):
            return "an array that score_fn indexes by both i and j must be added to the logit, times at most a constant"
        return super().obstacle(inputs)

    def plan(
        self,
        plan: LaunchPlan,
        gradients: Captured,
        inputs: Inputs,
        earlier: Gradients,
        cotangents: Cotangents,
        scales: Scales,
    ) -> None:
        function = _function(self.options)
        problem = Problem(plan, self.options, inputs, earlier.row_terms)
        sums = {
            table: _empty_sums(plan, gradient, scales.exponents[table])
            for table, gradient in enumerate(gradients.tables)
            if gradient is not None
        }

        common = problem.each_batched(dout=cotangents.dout, row_terms=earlier.row_terms)
        common["centring.dlse"] = problem.batched(cotangents.dlse)
        reads = {f"reads[{number}]": sums[read.table].members(problem) for number, read in enumerate(function.reads)}
        for by_key in (False, True):
            sides = {
                f"sides[{number}]": problem.batched(gradients.sides[side])
                for number, side in enumerate(function.sides)
                if (inputs.score_fn.sides[side].shape[-1] != 1) == by_key
            }
            if wanted := sides if by_key else sides | reads:
                _plan_sums(problem, common | wanted, by_key)

        for table_sums in sums.values():
            plan.launch(
                "common/fixed_point.cu:AddFixedPointSums",
                {"kThreads": _THREADS},
                {"sums": table_sums.members(plan), "batches": plan.batch},
                blocks=ceil_div(plan.batch * table_sums.special.core[-1], _THREADS),
            )


class _FixedPointSums(NamedTuple):
    fixed: Buffer
    special: Buffer
    exponent: Buffer

    def members(self, batch_of: LaunchPlan | Problem) -> dict[str, Any]:
        size = self.special.core[-1]
        return batch_of.each_batched(**self._asdict()) | {"copies": self.fixed.core[-1] // size, "size": size}


def _empty_sums(plan: LaunchPlan, gradient: Buffer, exponent: Buffer) -> _FixedPointSums:
    *shared, size = gradient.core
    copies = min(max(_ENOUGH_SUMS // size, 1), _MOST_COPIES)
    fixed = plan.scratch((*shared, copies * size), jnp.int64)
    plan.zero(fixed)
    plan.zero(gradient)
    return _FixedPointSums(fixed, gradient, exponent)


def _plan_sums(problem: Problem, members: dict[str, Any], by_key: bool) -> None:
    tiles = tile_tables.choose(problem, tile_tables.CAPTURED, owns_keys=by_key)
    count = ceil_div(problem.keys if by_key else problem.queries, tiles.owned)
    heads = product(problem.whole.dims[: problem.inputs.nbatch]) * problem.heads
    launch_tiled(
        problem,
        "backward_captured.cu:AttentionBackwardCaptured",
        tiles,
        {"kByKey": by_key},
        members | {"tiles": count},
        blocks=heads * count,
        owns_keys=by_key,
    )


def _replaced(captured: Captured, sides: dict[int, Any], tables: dict[int, Any]) -> Captured:
    return Captured(
        tuple(sides.get(number, x) for number, x in enumerate(captured.sides)),
        tuple(tables.get(number, x) for number, x in enumerate(captured.tables)),
    )
