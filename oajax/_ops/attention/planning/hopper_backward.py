"""The backward passes of the Hopper tier."""

import dataclasses
from typing import Any, Self

import jax.numpy as jnp

from oajax._ops.attention.operands import Cotangents, Gradients
from oajax._ops.attention.planning import hopper
from oajax._ops.attention.planning.backward_scheduler import (
    BackwardScheduler,
    count_shares,
    parts_of_keys,
    parts_of_queries,
)
from oajax._ops.attention.planning.preprocess import counters_of, plan_preprocess
from oajax._ops.attention.planning.problem import BackwardAlgorithm, Problem
from oajax._ops.sizes import round_up
from oajax._ops.tensor_cores import ATOM_COLUMNS, WARPGROUP_ROWS, tensor_map
from oajax._runtime import HOPPER, Buffer, ceil_div
from oajax._runtime.expression import SMS, minimum
from oajax._runtime.plan import TensorMap

_OWNED = 2 * WARPGROUP_ROWS  # the keys of a block, or its rows
_WIDEST_FUSED = 128  # Wider heads leave no registers for scores beside the accumulators of all three gradients.
_WIDEST_PAIR = 320  # the H + Hv up to which the registers hold both dk and dv


@dataclasses.dataclass(frozen=True)
class HopperFusedBackward(BackwardAlgorithm):
    """All three gradients in one kernel, with five GEMMs for each tile."""

    tier = HOPPER
    dim: int
    order: BackwardScheduler
    dq_columns: int  # of one warpgroup's accumulators
    producer_registers: int

    @classmethod
    def unsupported(cls, problem: Problem) -> str | None:
        too_wide = f"it takes head dims up to {_WIDEST_FUSED}"
        return too_wide if problem.widest_dim > _WIDEST_FUSED else hopper.unsupported(problem)

    @classmethod
    def configure(cls, problem: Problem) -> Self:
        dim = round_up(problem.widest_dim, ATOM_COLUMNS)
        skips_tiles = problem.inputs.query_ids is not None or problem.has_tile_map
        return cls(
            dim,
            BackwardScheduler.with_chains(
                problem, 2 * WARPGROUP_ROWS * ATOM_COLUMNS // dim, _OWNED, 1, problem.tuning.sms
            ),
            dq_columns=32 if dim == ATOM_COLUMNS and problem.dim <= 32 else ATOM_COLUMNS,
            # The consumers of narrow heads need all that they can get, unless the producer has tiles to skip.
            producer_registers=40 if dim == ATOM_COLUMNS and not skips_tiles else 56,
        )

    def emit(self, problem: Problem, gradients: Gradients, cotangents: Cotangents) -> None:
        plan, order, rows = problem.plan, self.order, self.order.rows
        counters, to_clear = counters_of(order)
        sums = {
            "dq_accumulator": plan.scratch((*order.sums, 2, WARPGROUP_ROWS * (self.dq_columns + 1)), jnp.float32),
            **counters,
        }
        terms = plan.scratch((problem.heads, order.row_tiles, 3, rows), jnp.float32)
        terms_sizes, tile_bytes = (rows, 3, order.row_tiles, plan.batch * problem.heads), 12 * rows
        plan_preprocess(problem, gradients, cotangents, rows, column_terms=problem.batched(terms), **to_clear)
        config = {
            "kPaddedDim": self.dim,
            "kRows": rows,
            "kSumColumns": self.dq_columns,
            "kProducerRegisters": self.producer_registers,
            "kStagesBias": hopper.can_stage_bias(problem),
        }
        with (
            parts_of_keys(problem, gradients.dkey, order.key_parts) as dkey,
            parts_of_keys(problem, gradients.dvalue, order.key_parts) as dvalue,
            parts_of_queries(problem, gradients.dquery, order.key_shares) as dquery,
        ):
            arguments = {
                **_tma_factors(problem, cotangents, rows, _OWNED),
                **sums,
                "column_terms": TensorMap(
                    terms, terms_sizes, (4 * rows, tile_bytes, tile_bytes * order.row_tiles), (rows, 3, 1, 1)
                ),
                "order": order.members(has_chains=True),
                "dkey": dkey,
                "dvalue": dvalue,
                "postprocess": {
                    **sums,
                    "dquery": dquery,
                    "row_terms": problem.batched(gradients.row_terms),
                    "centring": problem.centring(cotangents),
                },
            }
            blocks = minimum(SMS, order.tickets)
            problem.launch("hopper/backward.cu:AttentionHopperBackward", config, arguments, blocks=blocks)


@dataclasses.dataclass(frozen=True)
class _KeyValueLaunch:
    gives_dkey: bool
    gives_dvalue: bool
    packs_weights_first: bool
    streamed: int
    order: BackwardScheduler


@dataclasses.dataclass(frozen=True)
class HopperWideBackward(BackwardAlgorithm):
    """A kernel for dq, and then one for dk and dv, or one for each."""

    tier = HOPPER
    streamed_keys: int
    key_shares: int
    launches: tuple[_KeyValueLaunch, ...]

    @classmethod
    def unsupported(cls, problem: Problem) -> str | None:
        return hopper.unsupported(problem)

    @classmethod
    def configure(cls, problem: Problem) -> Self:
        options, sms, is_narrow = problem.options, problem.tuning.sms, sum(_padded_dims(problem)) <= _WIDEST_PAIR
        streamed = 64 if is_narrow else 32
        heads, tiles = problem.plan.global_batch * problem.global_heads, ceil_div(problem.queries, _OWNED)
        dq_bytes = heads * problem.queries * problem.dim * problem.dtype.itemsize
        shares = count_shares(problem, heads * tiles, ceil_div(problem.keys, streamed), streamed, dq_bytes, sms)

        def launch(rows: int, dkey: bool = True, dvalue: bool = True, packs_first: bool = False) -> _KeyValueLaunch:
            # A step takes the same queries of each head of the group, one head after the other.
            order = BackwardScheduler.without_chains(problem, rows * problem.group, _OWNED, problem.group, sms)
            return _KeyValueLaunch(dkey, dvalue, packs_first, rows, order)

        if round_up(problem.dim, 32) + round_up(problem.value_dim, 32) > _WIDEST_PAIR:
            # The gradient of the values alone keeps only the keys, which leaves room for more rows.
            return cls(streamed, shares, (launch(streamed, dvalue=False), launch(64, dkey=False)))
        # A slope or dropout needs the weights as they were.
        is_plain = options.logit_unit(problem.inputs) is not None and not options.dropout_threshold
        packs_first = is_plain and options.mask_fn is None and is_narrow
        return cls(streamed, shares, (launch(64 if packs_first else 32, packs_first=packs_first),))

    def emit(self, problem: Problem, gradients: Gradients, cotangents: Cotangents) -> None:
        plan_preprocess(problem, gradients, cotangents)
        tiles = ceil_div(problem.queries, _OWNED)
        schedule = problem.schedule(tiles, problem.keys, problem.group)
        with parts_of_queries(problem, gradients.dquery, self.key_shares) as dquery:
            arguments = {
                **_tma_factors(problem, cotangents, _OWNED, self.streamed_keys),
                "schedule": schedule,
                "key_shares": self.key_shares if self.key_shares > 1 else None,
                "row_terms": problem.batched(gradients.row_terms),
                "centring": problem.centring(cotangents),
                "dquery": dquery,
            }
            kernel = "hopper/backward_wide_query.cu:AttentionHopperBackwardWideQuery"
            config = _wide_config(problem, self.streamed_keys)
            problem.launch(kernel, config, arguments, blocks=schedule["heads"] * (tiles * self.key_shares))
        for launch in self.launches:
            _emit_key_value(problem, launch, gradients, cotangents)


def _emit_key_value(problem: Problem, launch: _KeyValueLaunch, gradients: Gradients, cotangents: Cotangents) -> None:
    order = launch.order
    config = _wide_config(problem, launch.streamed) | {
        "kForKeys": launch.gives_dkey,
        "kForValues": launch.gives_dvalue,
        "kPacksWeightsFirst": launch.packs_weights_first,
    }
    with (
        parts_of_keys(problem, gradients.dkey if launch.gives_dkey else None, order.key_parts) as dkey,
        parts_of_keys(problem, gradients.dvalue if launch.gives_dvalue else None, order.key_parts) as dvalue,
    ):
        arguments = {
            **_tma_factors(problem, cotangents, launch.streamed, _OWNED),
            "dkey": dkey,
            "dvalue": dvalue,
            "order": order.members(has_chains=False),
            "tma_terms": _tma_terms(problem, gradients.row_terms, launch.streamed),
        }
        kernel = "hopper/backward_wide_key_value.cu:AttentionHopperBackwardWideKeyValue"
        problem.launch(kernel, config, arguments, blocks=order.tickets)


def _padded_dims(problem: Problem) -> tuple[int, int]:
    return round_up(problem.dim, ATOM_COLUMNS), round_up(problem.value_dim, ATOM_COLUMNS)


def _wide_config(problem: Problem, streamed: int) -> dict[str, Any]:
    dim, value_dim = _padded_dims(problem)
    stages = 3 if streamed * (dim + value_dim) <= 64 * _WIDEST_PAIR else 2
    return {"kPaddedDim": dim, "kPaddedValueDim": value_dim, "kStreamed": streamed, "kStages": stages}


def _tma_factors(problem: Problem, cotangents: Cotangents, rows: int, keys: int) -> dict[str, Any]:
    plan, inputs = problem.plan, problem.inputs
    return {
        "query": tensor_map(plan, inputs.query, rows),
        "key": tensor_map(plan, inputs.key, keys),
        "value": tensor_map(plan, inputs.value, keys),
        "dout": tensor_map(plan, cotangents.dout, rows),
    }


def _tma_terms(problem: Problem, terms: Buffer, rows: int) -> TensorMap:
    sizes = (4, problem.group, problem.queries, problem.plan.batch * problem.key_heads)
    return TensorMap(terms, sizes, (16, 16 * problem.group, 16 * problem.rows), (4, 1, rows, 1))
