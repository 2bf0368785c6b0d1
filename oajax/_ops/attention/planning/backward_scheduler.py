"""Splits a backward pass between more blocks where heads are few.

kernels/attention/schedule/backward_scheduler.cuh has the terms.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, Self

import jax.numpy as jnp

from oajax._ops.attention.operands import Cotangents, Gradients
from oajax._ops.attention.planning.problem import Problem
from oajax._ops.sums import plan_sum
from oajax._runtime import ceil_div
from oajax._runtime.expression import Integer

_FEWEST_TILES = 2  # of a split
# In steps: loading a block's own tile and writing its accumulators, and launching the sum of the partials.
_OPENING_STEPS, _SUM_STEPS = 2, 2
_LAG_STEPS = 2
MOST_FLOAT16_PARTIALS = 8  # Their errors add up to about three roundings.
_AXES_OF_A_PARTIAL = {"dquery": 3, "dkey": 1, "dvalue": 1}  # They follow the axis that counts the partials.


def count_splits(problem: Problem, owners: int, steps: int, step: int, partial_bytes: int, resident: int) -> int:
    """How many blocks should split the work of each of `owners` tiles: `steps` steps of `step` tokens.

    The GPU runs `resident` blocks at once.
    """

    def time_in_steps(splits: int) -> float:
        length, waves = min(ceil_div(steps, splits), _steps_in_reach(problem, steps, step)), owners * splits / resident
        if _is_triangular(problem):
            gemms = max(waves * (length / 2 + _OPENING_STEPS) + length / 4, length + _OPENING_STEPS)
        else:
            gemms = ceil_div(owners * splits, resident) * (length + _OPENING_STEPS)
        return gemms if splits == 1 else 1.1 * gemms + _SUM_STEPS + waves

    that_fit = problem.tuning.partial_gradient_bytes // partial_bytes
    most = min(steps // _FEWEST_TILES, that_fit, 2 * resident // owners + 4)
    splits = min(range(1, max(most, 1) + 1), key=time_in_steps)
    return _without_empty(splits, steps)


def _without_empty(splits: int, tiles: int) -> int:
    """All splits but the last are equally long, so fewer may cover the tiles."""
    return ceil_div(tiles, ceil_div(tiles, splits))


def _is_triangular(problem: Problem) -> bool:
    return problem.options.diagonals.count(None) == 1 and problem.keys < 2 * problem.queries < 4 * problem.keys


def _steps_in_reach(problem: Problem, steps: int, step: int) -> int:
    """A window bounds the steps of a block, which owns up to 128 tokens."""
    width = problem.options.window_width
    return steps if width is None else min(steps, ceil_div(width + 128, step) + 1)


@dataclasses.dataclass(frozen=True)
class BackwardScheduler:
    """As `BackwardScheduler` in the kernels, for tiles of `rows` rows of `packed` heads by `keys` keys."""

    problem: Problem
    rows: int
    keys: int
    packed: int
    row_splits: int = 1
    key_splits: int = 1
    has_chains: bool = False  # whether blocks add to dq in turn
    least_wave: int = 1

    @classmethod
    def without_chains(cls, problem: Problem, rows: int, keys: int, packed: int, resident: int) -> Self:
        """For a kernel that leaves dq to another, so that its blocks wait for nothing."""
        scheduler = cls(problem, rows, keys, packed)
        partial_bytes = (
            scheduler._global_packs * problem.keys * (problem.dim + problem.value_dim) * problem.result_dtype.itemsize
        )
        owners, tokens = scheduler._global_packs * scheduler.key_tiles, ceil_div(rows, packed)
        splits = count_splits(problem, owners, scheduler.row_tiles, tokens, partial_bytes, resident)
        return dataclasses.replace(scheduler, row_splits=splits)

    @classmethod
    def with_chains(cls, problem: Problem, rows: int, keys: int, packed: int, resident: int) -> Self:
        """A key tile runs `_LAG_STEPS` behind its predecessor, so only a few of a chain can be at work at once."""
        scheduler = cls.without_chains(problem, rows, keys, packed, resident)
        chains, steps = scheduler._global_packs * scheduler.row_splits, scheduler._rows_of_split + _OPENING_STEPS
        tiles = chains * scheduler.key_tiles
        # The last of those waits at the start, for up to half of the whole time.
        at_once = max(min(steps, steps * max(tiles, resident) // resident // 2) // _LAG_STEPS, 1)
        wanted = ceil_div(min(tiles, resident), at_once)
        accumulator_bytes = 4 * scheduler._global_packs * scheduler.row_tiles * rows * problem.dim
        most = min(problem.tuning.partial_gradient_bytes // accumulator_bytes, scheduler.key_tiles // _FEWEST_TILES)
        splits = max(min(ceil_div(wanted, chains), most), 1)
        splits = _without_empty(splits, scheduler.key_tiles)
        wave = ceil_div(chains * splits, max(chains * splits // wanted, 1))  # so that the last is not short
        return dataclasses.replace(scheduler, key_splits=splits, has_chains=True, least_wave=wave)

    @property
    def row_tiles(self) -> int:
        return ceil_div(self.problem.queries * self.packed, self.rows)

    @property
    def key_tiles(self) -> int:
        return ceil_div(self.problem.keys, self.keys)

    @property
    def dq_tiles(self) -> tuple[Integer, int, int, int]:
        """The axes of a sequence's tiles of dq's accumulator."""
        return self.problem.key_heads, self._packs_of_group, self.key_splits, self.row_tiles

    @property
    def tickets(self) -> Integer:
        return self._chains * self._keys_of_split

    @property
    def members(self) -> dict[str, Any]:
        problem, tiles = self.problem, self._keys_of_split
        is_causal = problem.options.diagonals[1] is not None or problem.has_tile_map
        if self.has_chains:
            wave = max(ceil_div(problem.tuning.wave_key_tiles // (1 if is_causal else 2), tiles), self.least_wave)
        else:
            wave = problem.raster(tiles, self._rows_of_split * self.rows)["wave"]
        # Falling relies on the diagonal to keep a chain's key tiles apart, so most of them must start on it.
        may_fall = self.has_chains and is_causal and self.row_splits == 1 and problem.keys < 2 * problem.queries
        members = {"chains": self._chains, "tiles": tiles, "wave": wave, "may_fall": may_fall}
        if self.row_splits > 1:
            members |= {"row_splits": self.row_splits, "rows_of_split": self._rows_of_split}
        return members | ({"key_splits": self.key_splits} if self.key_splits > 1 else {})

    @property
    def key_partials(self) -> int:
        """Of dk and of dv."""
        return self._packs_of_group * self.row_splits

    @property
    def _packs_of_group(self) -> int:
        return self.problem.group // self.packed

    @property
    def _global_packs(self) -> int:
        return self.problem.plan.global_batch * self.problem.global_heads // self.packed

    @property
    def _chains(self) -> Integer:
        of_key_head = self._packs_of_group * self.row_splits * self.key_splits
        return self.problem.plan.batch * (self.problem.key_heads * of_key_head)

    @property
    def _rows_of_split(self) -> int:
        return ceil_div(self.row_tiles, self.row_splits)

    @property
    def _keys_of_split(self) -> int:
        return ceil_div(self.key_tiles, self.key_splits)


@contextlib.contextmanager
def in_partials(
    problem: Problem, gradients: Gradients, count: int, *names: str
) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Gives the config and the members of a kernel that writes `count` partials of each gradient. Then it adds them."""
    # A small gradient is subnormal in float16, where each partial would be rounded as coarsely as their sum.
    dtype = problem.result_dtype
    dtype = jnp.dtype(jnp.float32) if dtype == jnp.float16 and count > MOST_FLOAT16_PARTIALS else dtype
    written = {name: getattr(gradients, name) for name in names}
    if count > 1:
        for name in names:
            dims, inner = written[name].core_dims, _AXES_OF_A_PARTIAL[name]
            written[name] = problem.plan.scratch((*dims[:-inner], count, *dims[-inner:]), dtype)
    yield {"DqPartial" if "dquery" in names else "DkvPartial": dtype}, problem.each_batched(**written)
    if count > 1:
        for name in reversed(names):
            plan_sum(problem.plan, written[name], getattr(gradients, name), _AXES_OF_A_PARTIAL[name])


@contextlib.contextmanager
def dq_in_partials(
    problem: Problem, gradients: Gradients, cotangents: Cotangents, key_splits: int = 1, column_splits: int = 1
) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """`in_partials` for the kernel that finishes dq. Each split of its columns also has terms of a traced scale."""
    dscale = gradients.dscale
    if dscale is not None and key_splits * column_splits > 1:
        dscale = problem.plan.scratch((key_splits * column_splits, *dscale.core_dims), jnp.float32)
    members = {"row_terms": problem.batched(gradients.row_terms), "centring": problem.centring(cotangents, dscale)}
    with in_partials(problem, gradients, key_splits, "dquery") as (config, dquery):
        yield config, members | dquery
    if dscale is not gradients.dscale:
        plan_sum(problem.plan, dscale, gradients.dscale, inner_axes=3)
