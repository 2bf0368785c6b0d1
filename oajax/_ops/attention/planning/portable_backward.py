"""The backward passes of the portable tier."""

import dataclasses
from typing import Any, Self

import jax.numpy as jnp

from oajax._ops.attention.operands import Cotangents, Gradients
from oajax._ops.attention.planning.backward_scheduler import BackwardScheduler, dq_in_partials, in_partials
from oajax._ops.attention.planning.preprocess import counters_of, plan_preprocess
from oajax._ops.attention.planning.problem import WIDEST_PAIR, BackwardAlgorithm, Problem
from oajax._ops.attention.planning.tiles import ALL_THREE, KEY_VALUE, QUERY, REPAIR, Tiles, choose_tiles, fits_in_pairs
from oajax._ops.sizes import next_power_of_two, round_up
from oajax._runtime import Buffer, ceil_div
from oajax._runtime.expression import product

NARROWEST_TILE = 16
ONE_TILE = 64
"""Up to this many keys, the backward pass needs no remainders."""
_MOST_PARTIALS = 64  # One thread adds all the partials of a value.
# With more queries, each head of a group gets its own blocks, whose rows then stay in L2 between their uses.
MOST_PACKED_QUERIES = 512
_BOTH = ("dkey", "dvalue")


@dataclasses.dataclass(frozen=True)
class _KeyValueLaunch:
    tiles: Tiles
    scheduler: BackwardScheduler
    gives: tuple[str, ...]  # "dkey", "dvalue" or both
    warps_across: int = 1  # over a tile of dq, if it adds to that too
    in_pairs: bool = False  # whether two warps share their keys
    kernel: str = "portable/backward_key_value.cu:AttentionBackwardKeyValue"

    def emit(self, problem: Problem, gradients: Gradients, cotangents: Cotangents, **for_dq: Any) -> None:
        scheduler, gives = self.scheduler, self.gives
        config: dict[str, Any] = {"kPacked": scheduler.packed, "kStages": self.tiles.stages}
        config |= {"kForQueries": scheduler.has_chains, "kForKeys": "dkey" in gives, "kForValues": "dvalue" in gives}
        config["kInPairs"] = self.in_pairs
        if scheduler.has_chains:
            config["kWarpsAcross"] = self.warps_across
        with in_partials(problem, gradients, scheduler.key_partials, *gives) as (dtypes, partials):
            arguments = for_dq | problem.each_batched(dout=cotangents.dout, row_terms=gradients.row_terms)
            arguments |= {"scheduler": scheduler.members, **partials}
            self.tiles.launch(problem, self.kernel, config | dtypes, arguments, blocks=scheduler.tickets)


def _key_value_launches(problem: Problem) -> tuple[_KeyValueLaunch, ...]:
    """One for both dk and dv, or one for each. They leave dq to another kernel."""
    tiles = choose_tiles(problem, KEY_VALUE, owns_keys=True)
    resident = problem.tuning.resident_warps // tiles.warps
    scheduler = BackwardScheduler.without_chains(problem, tiles.streamed, tiles.owned, problem.group, resident)
    return tuple(_KeyValueLaunch(tiles, scheduler, gives) for gives in _launches_give(problem))


def _launches_give(problem: Problem) -> list[tuple[str, ...]]:
    return [_BOTH] if problem.dim + problem.value_dim <= WIDEST_PAIR else [(name,) for name in _BOTH]


@dataclasses.dataclass(frozen=True)
class FusedBackward(BackwardAlgorithm):
    """All three gradients in one kernel, with five GEMMs for each tile. Wide heads get a second launch for dv."""

    main: _KeyValueLaunch
    others: tuple[_KeyValueLaunch, ...]  # the launch for dv, if it has one of its own

    @classmethod
    def configure(cls, problem: Problem) -> Self:
        tiles = choose_tiles(problem, ALL_THREE, owns_keys=True, swapped=1)
        packed = problem.group if problem.queries <= MOST_PACKED_QUERIES else 1
        resident = problem.tuning.resident_warps // tiles.warps
        scheduler = BackwardScheduler.with_chains(problem, tiles.streamed, tiles.owned, packed, resident)
        others = _key_value_launches(problem)[1:]
        warps_across = _warps_across(tiles, round_up(problem.dim, 16))
        gives = ("dkey",) if others else _BOTH
        return cls(_KeyValueLaunch(tiles, scheduler, gives, warps_across, fits_in_pairs(problem, tiles)), others)

    def emit(self, problem: Problem, gradients: Gradients, cotangents: Cotangents) -> None:
        plan, tiles, scheduler = problem.plan, self.main.tiles, self.main.scheduler
        counters, to_clear = counters_of(scheduler)
        tile_size = tiles.streamed * (round_up(problem.dim, 16) + self.main.warps_across)
        accumulator = plan.scratch((*scheduler.dq_tiles, tile_size), jnp.float32)
        plan_preprocess(problem, gradients, cotangents, **to_clear)
        self.main.emit(problem, gradients, cotangents, dq_accumulator=accumulator, **counters)
        with dq_in_partials(problem, gradients, cotangents, scheduler.key_splits) as (dtypes, dquery):
            arguments = {
                "dq_accumulator": accumulator,
                "semaphores": counters["semaphores"],
                "key_splits": scheduler.key_splits if scheduler.key_splits > 1 else None,
                **dquery,
            }
            config = {"kPacked": scheduler.packed, "kWarpsAcross": self.main.warps_across} | dtypes
            kernel = "portable/postprocess.cu:AttentionBackwardPostprocess"
            tiles.launch(problem, kernel, config, arguments, blocks=plan.batch * product(scheduler.dq_tiles))
        for launch in self.others:
            launch.emit(problem, gradients, cotangents)


@dataclasses.dataclass(frozen=True)
class TwoKernelBackward(BackwardAlgorithm):
    """A kernel for dq, and then one for dk and dv, or one for each."""

    tiles: Tiles
    launches: tuple[_KeyValueLaunch, ...]
    kernel: str = "portable/backward_query.cu:AttentionBackwardQuery"

    @classmethod
    def configure(cls, problem: Problem) -> Self:
        return cls(choose_tiles(problem, QUERY), _key_value_launches(problem))

    @classmethod
    def for_repairs(cls, problem: Problem) -> Self:
        """Each block judges a tile of a gradient, so there are no partials."""
        tiles = choose_tiles(problem, REPAIR, owns_keys=True)
        scheduler = BackwardScheduler(problem, tiles.streamed, tiles.owned, problem.group)
        kernel = "narrowed/repair_backward.cu:AttentionRepair"
        launches = (
            _KeyValueLaunch(tiles, scheduler, gives, kernel=f"{kernel}KeyValue") for gives in _launches_give(problem)
        )
        return cls(choose_tiles(problem, REPAIR), tuple(launches), f"{kernel}Query")

    def emit(self, problem: Problem, gradients: Gradients, cotangents: Cotangents, **others: Buffer) -> None:
        arguments = problem.delta_sources(cotangents) | _dq_members(problem, gradients, cotangents)
        self.tiles.launch_by_rows(problem, self.kernel, {}, arguments | problem.each_batched(**others))
        for launch in self.launches:
            launch.emit(problem, gradients, cotangents)


@dataclasses.dataclass(frozen=True)
class OneTileBackward(BackwardAlgorithm):
    """One tile holds all of a row's keys. The kernel for dq then gives dk and dv too, unless it has many blocks."""

    tiles: Tiles
    launches: tuple[_KeyValueLaunch, ...]

    @classmethod
    def unsupported(cls, problem: Problem) -> str | None:
        if problem.keys > ONE_TILE or problem.outputs.remainders or problem.outputs.centres:
            return "the output covers more than one tile of keys"
        key_bytes = 4 * _one_tile(problem) * (problem.dim + problem.value_dim)
        # Without remainders, 16-bit values have no other accurate way to delta.
        has_room = problem.dtype.itemsize == 2 or key_bytes <= problem.plan.architecture.shared_bytes // 3
        return None if has_room else "the keys leave no shared memory for rows"

    @classmethod
    def configure(cls, problem: Problem) -> Self:
        tiles = choose_tiles(problem, QUERY, streamed=_one_tile(problem), swapped=2)
        return cls(tiles, _key_value_launches(problem) if problem.rows > _MOST_PARTIALS * tiles.owned else ())

    def emit(self, problem: Problem, gradients: Gradients, cotangents: Cotangents) -> None:
        count, gives_all = ceil_div(problem.rows, self.tiles.owned), not self.launches
        with in_partials(problem, gradients, count, *(_BOTH if gives_all else ())) as (dtypes, partials):
            arguments = problem.each_batched(statistics=problem.outputs.statistics, **cotangents._asdict())
            arguments |= partials | _dq_members(problem, gradients, cotangents)
            kernel = "portable/backward_one_tile.cu:AttentionBackwardOneTile"
            self.tiles.launch_by_rows(problem, kernel, {"kGivesAll": gives_all} | dtypes, arguments)
        for launch in self.launches:
            launch.emit(problem, gradients, cotangents)


def _one_tile(problem: Problem) -> int:
    return max(next_power_of_two(problem.keys), NARROWEST_TILE)


def _dq_members(problem: Problem, gradients: Gradients, cotangents: Cotangents) -> dict[str, Any]:
    written = problem.each_batched(dquery=gradients.dquery, row_terms=gradients.row_terms)
    return written | {"centring": problem.centring(cotangents, gradients.dscale)}


def _warps_across(tiles: Tiles, dim: int) -> int:
    """Of the grid that the warps form over a tile of dq. The squarer a warp's own tile, the fewer operands it loads."""

    def cost(across: int) -> tuple[int, int]:
        high, wide = ceil_div(tiles.streamed // 16, tiles.warps // across), ceil_div(dim // 16, across)
        return high * wide, high + wide

    return min((across for across in (1, 2, 4, 8) if across <= tiles.warps), key=cost)
