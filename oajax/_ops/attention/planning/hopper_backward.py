"""The backward passes of the Hopper tier."""

import dataclasses
from typing import Any, Self

import jax.numpy as jnp

from oajax._ops.attention.operands import Cotangents, Gradients
from oajax._ops.attention.planning import hopper
from oajax._ops.attention.planning.backward_scheduler import (
    BackwardScheduler,
    count_splits,
    dq_in_partials,
    in_partials,
)
from oajax._ops.attention.planning.preprocess import counters_of, plan_preprocess
from oajax._ops.attention.planning.problem import WIDEST_PAIR, BackwardAlgorithm, Problem
from oajax._ops.sizes import round_up
from oajax._ops.tensor_cores import ATOM_COLUMNS, WARPGROUP_ROWS, tensor_map
from oajax._runtime import HOPPER, ceil_div
from oajax._runtime.expression import SMS, minimum
from oajax._runtime.plan import TensorMap

_OWNED = 2 * WARPGROUP_ROWS  # the keys of a block, or its rows
_WIDEST_FUSED = 128  # Wider heads leave no registers for scores beside the accumulators of all three gradients.


@dataclasses.dataclass(frozen=True)
class HopperFusedBackward(BackwardAlgorithm):
    """All three gradients in one kernel, with five GEMMs for each tile."""

    tier = HOPPER
    dim: int
    scheduler: BackwardScheduler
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
        rows = 2 * WARPGROUP_ROWS * ATOM_COLUMNS // dim  # so that a tile of dq is one atom for each warpgroup
        return cls(
            dim,
            BackwardScheduler.with_chains(problem, rows, _OWNED, packed=1, resident=problem.tuning.sms),
            dq_columns=32 if dim == ATOM_COLUMNS and problem.dim <= 32 else ATOM_COLUMNS,
            # The consumers of narrow heads need all that they can get, unless the producer has tiles to skip.
            producer_registers=40 if dim == ATOM_COLUMNS and not skips_tiles else 56,
        )

    def emit(self, problem: Problem, gradients: Gradients, cotangents: Cotangents) -> None:
        plan, scheduler, rows = problem.plan, self.scheduler, self.scheduler.rows
        counters, to_clear = counters_of(scheduler)
        accumulator = plan.scratch((*scheduler.dq_tiles, 2, WARPGROUP_ROWS * (self.dq_columns + 1)), jnp.float32)
        for_dq = {"dq_accumulator": accumulator, **counters}
        planes = 4 if problem.narrowing else 3  # of `ColumnTerms`
        terms = plan.scratch((problem.heads, scheduler.row_tiles, planes, rows), jnp.float32)
        sizes = (rows, planes, scheduler.row_tiles, plan.batch * problem.heads)
        strides = (4 * rows, 4 * planes * rows, 4 * planes * rows * scheduler.row_tiles)
        plan_preprocess(problem, gradients, cotangents, rows, column_terms=problem.batched(terms), **to_clear)
        config = {
            "kPaddedDim": self.dim,
            "kRows": rows,
            "kDqColumns": self.dq_columns,
            "kProducerRegisters": self.producer_registers,
            "kStagesBias": hopper.can_stage_bias(problem),
        }
        with (
            in_partials(problem, gradients, scheduler.key_partials, "dkey", "dvalue") as (dkv_dtype, dkey_and_dvalue),
            dq_in_partials(problem, gradients, cotangents, scheduler.key_splits, self.dim // ATOM_COLUMNS) as (
                dq_dtype,
                dquery,
            ),
        ):
            config |= dq_dtype | dkv_dtype
            arguments = {
                **_tensor_maps(problem, cotangents, rows, _OWNED),
                **for_dq,
                "column_terms": TensorMap(terms, sizes, strides, (rows, planes, 1, 1)),
                "scheduler": scheduler.members,
                **dkey_and_dvalue,
                "postprocess": for_dq | dquery,
            }
            blocks = minimum(SMS, scheduler.tickets)
            problem.launch("hopper/backward.cu:AttentionHopperBackward", config, arguments, blocks=blocks)


@dataclasses.dataclass(frozen=True)
class _KeyValueLaunch:
    gives: tuple[str, ...]  # "dkey", "dvalue" or both
    packs_weights_first: bool
    rows: int
    scheduler: BackwardScheduler

    def emit(self, problem: Problem, gradients: Gradients, cotangents: Cotangents) -> None:
        config = _wide_config(problem, self.rows) | {
            "kForKeys": "dkey" in self.gives,
            "kForValues": "dvalue" in self.gives,
            "kPacksWeightsFirst": self.packs_weights_first,
        }
        sizes = (4, problem.group, problem.queries, problem.plan.batch * problem.key_heads)
        strides = (16, 16 * problem.group, 16 * problem.rows)
        with in_partials(problem, gradients, self.scheduler.key_partials, *self.gives) as (dtypes, partials):
            arguments = {
                **_tensor_maps(problem, cotangents, self.rows, _OWNED),
                **partials,
                "scheduler": self.scheduler.members,
                "tma_terms": TensorMap(gradients.row_terms, sizes, strides, (4, 1, self.rows, 1)),
            }
            kernel = "hopper/backward_wide_key_value.cu:AttentionHopperBackwardWideKeyValue"
            problem.launch(kernel, config | dtypes, arguments, blocks=self.scheduler.tickets)


@dataclasses.dataclass(frozen=True)
class HopperWideBackward(BackwardAlgorithm):
    """A kernel for dq, and then one for dk and dv, or one for each."""

    tier = HOPPER
    streamed_keys: int
    key_splits: int
    launches: tuple[_KeyValueLaunch, ...]

    @classmethod
    def unsupported(cls, problem: Problem) -> str | None:
        return hopper.unsupported(problem)

    @classmethod
    def configure(cls, problem: Problem) -> Self:
        options, sms, is_narrow = problem.options, problem.tuning.sms, sum(_padded_dims(problem)) <= WIDEST_PAIR
        streamed = 64 if is_narrow else 32
        heads, tiles = problem.plan.global_batch * problem.global_heads, ceil_div(problem.queries, _OWNED)
        dq_bytes = heads * problem.queries * problem.dim * problem.result_dtype.itemsize
        splits = count_splits(problem, heads * tiles, ceil_div(problem.keys, streamed), streamed, dq_bytes, sms)

        def launch(rows: int, *gives: str, packs_first: bool = False) -> _KeyValueLaunch:
            # A step takes the same queries of each head of the group, one head after the other.
            scheduler = BackwardScheduler.without_chains(problem, rows * problem.group, _OWNED, problem.group, sms)
            return _KeyValueLaunch(gives, packs_first, rows, scheduler)

        if round_up(problem.dim, 32) + round_up(problem.value_dim, 32) > WIDEST_PAIR:
            # The gradient of the values alone keeps only the keys, which leaves room for more rows.
            return cls(streamed, splits, (launch(streamed, "dkey"), launch(64, "dvalue")))
        # A slope or dropout needs the weights as they were.
        is_plain = options.has_raw_logits(problem.inputs) and not options.dropout_threshold
        packs_first = is_plain and options.mask_fn is None and is_narrow
        return cls(streamed, splits, (launch(64 if packs_first else 32, "dkey", "dvalue", packs_first=packs_first),))

    def emit(self, problem: Problem, gradients: Gradients, cotangents: Cotangents) -> None:
        plan_preprocess(problem, gradients, cotangents)
        tiles = ceil_div(problem.queries, _OWNED)
        raster = problem.raster(tiles, problem.keys, problem.group)
        with dq_in_partials(problem, gradients, cotangents, self.key_splits) as (dtypes, dquery):
            arguments = {
                **_tensor_maps(problem, cotangents, _OWNED, self.streamed_keys),
                "raster": raster,
                "key_splits": self.key_splits if self.key_splits > 1 else None,
                **dquery,
            }
            kernel = "hopper/backward_wide_query.cu:AttentionHopperBackwardWideQuery"
            config = _wide_config(problem, self.streamed_keys) | dtypes
            problem.launch(kernel, config, arguments, blocks=raster["heads"] * (tiles * self.key_splits))
        for launch in self.launches:
            launch.emit(problem, gradients, cotangents)


def _padded_dims(problem: Problem) -> tuple[int, int]:
    return round_up(problem.dim, ATOM_COLUMNS), round_up(problem.value_dim, ATOM_COLUMNS)


def _wide_config(problem: Problem, streamed: int) -> dict[str, Any]:
    dim, value_dim = _padded_dims(problem)
    stages = 3 if streamed * (dim + value_dim) <= 64 * WIDEST_PAIR else 2
    return {"kPaddedDim": dim, "kPaddedValueDim": value_dim, "kStreamed": streamed, "kStages": stages}


def _tensor_maps(problem: Problem, cotangents: Cotangents, rows: int, keys: int) -> dict[str, Any]:
    plan, inputs = problem.plan, problem.inputs
    return {
        "query": tensor_map(plan, inputs.query, rows),
        "key": tensor_map(plan, inputs.key, keys),
        "value": tensor_map(plan, inputs.value, keys),
        "dout": tensor_map(plan, cotangents.dout, rows),
    }
