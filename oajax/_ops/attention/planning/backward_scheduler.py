"""Cuts a backward pass into more blocks where heads are few.

kernels/attention/schedule/backward_scheduler.cuh has the terms.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from oajax._ops.attention.planning.problem import Problem
from oajax._ops.sums import plan_sum
from oajax._runtime import Buffer, ceil_div
from oajax._runtime.expression import Integer

_FEWEST_TILES = 2  # of a share
# In steps: loading a block's own tile and writing its sums, and launching the sum of the parts.
_OPENING_STEPS, _SUM_STEPS = 2, 2
_LAG_STEPS = 2


def count_shares(problem: Problem, owners: int, steps: int, step: int, share_bytes: int, resident: int) -> int:
    """How many blocks should share the work of each of `owners` tiles: `steps` steps of `step` tokens.

    The GPU runs `resident` blocks at once.
    """

    def time_in_steps(shares: int) -> float:
        length, waves = min(ceil_div(steps, shares), _steps_in_reach(problem, steps, step)), owners * shares / resident
        if _is_triangular(problem):
            products = max(waves * (length / 2 + _OPENING_STEPS) + length / 4, length + _OPENING_STEPS)
        else:
            products = ceil_div(owners * shares, resident) * (length + _OPENING_STEPS)
        return products if shares == 1 else 1.1 * products + _SUM_STEPS + waves

    most = min(steps // _FEWEST_TILES, problem.tuning.partial_gradient_bytes // share_bytes, 2 * resident // owners + 4)
    shares = min(range(1, max(most, 1) + 1), key=time_in_steps)
    return _without_empty(shares, steps)


def _without_empty(shares: int, tiles: int) -> int:
    """All shares but the last are equally long, so fewer may cover the tiles."""
    return ceil_div(tiles, ceil_div(tiles, shares))


def _is_triangular(problem: Problem) -> bool:
    return problem.options.diagonals.count(None) == 1 and problem.keys < 2 * problem.queries < 4 * problem.keys


def _steps_in_reach(problem: Problem, steps: int, step: int) -> int:
    """A window bounds the steps of a block, which owns up to 128 tokens."""
    width = problem.window_width
    return steps if width is None else min(steps, ceil_div(width + 128, step) + 1)


@dataclasses.dataclass(frozen=True)
class BackwardScheduler:
    """As `BackwardScheduler` in the kernels, for tiles of `rows` rows of `packed` heads by `keys` keys."""

    problem: Problem
    rows: int
    keys: int
    packed: int
    row_shares: int = 1
    key_shares: int = 1
    least_wave: int = 1

    @classmethod
    def without_chains(cls, problem: Problem, rows: int, keys: int, packed: int, resident: int) -> "BackwardScheduler":
        """For a kernel that leaves dq to another, so that its blocks wait for nothing."""
        order = cls(problem, rows, keys, packed)
        part_bytes = order._global_packs * problem.keys * (problem.dim + problem.value_dim) * problem.dtype.itemsize
        owners, tokens = order._global_packs * order.key_tiles, ceil_div(rows, packed)
        shares = count_shares(problem, owners, order.row_tiles, tokens, part_bytes, resident)
        return dataclasses.replace(order, row_shares=shares)

    @classmethod
    def with_chains(cls, problem: Problem, rows: int, keys: int, packed: int, resident: int) -> "BackwardScheduler":
        """A key tile runs `_LAG_STEPS` behind its predecessor, so only a few of a chain can be at work at once."""
        order = cls.without_chains(problem, rows, keys, packed, resident)
        chains, steps = order._global_packs * order.row_shares, order._rows_of_share + _OPENING_STEPS
        tiles = chains * order.key_tiles
        # The last of those waits at the start, for up to half of the whole time.
        at_once = max(min(steps, steps * max(tiles, resident) // resident // 2) // _LAG_STEPS, 1)
        wanted = ceil_div(min(tiles, resident), at_once)
        sums_bytes = 4 * order._global_packs * order.row_tiles * rows * problem.dim
        most = min(problem.tuning.partial_gradient_bytes // sums_bytes, order.key_tiles // _FEWEST_TILES)
        shares = max(min(ceil_div(wanted, chains), most), 1)
        shares = _without_empty(shares, order.key_tiles)
        wave = ceil_div(chains * shares, max(chains * shares // wanted, 1))  # so that the last is not short
        return dataclasses.replace(order, key_shares=shares, least_wave=wave)

    @property
    def row_tiles(self) -> int:
        return ceil_div(self.problem.queries * self.packed, self.rows)

    @property
    def key_tiles(self) -> int:
        return ceil_div(self.problem.keys, self.keys)

    @property
    def sums(self) -> tuple[Integer, int, int, int]:
        """The axes of a sequence's tiles of the sums of dq."""
        return self.problem.key_heads, self._packs_of_group, self.key_shares, self.row_tiles

    @property
    def tickets(self) -> Integer:
        return self._chains * self._keys_of_share

    def members(self, *, has_chains: bool) -> dict[str, Any]:
        problem, tiles = self.problem, self._keys_of_share
        is_causal = problem.options.diagonals[1] is not None or problem.has_tile_map
        if has_chains:
            wave = max(ceil_div(problem.tuning.wave_key_tiles // (1 if is_causal else 2), tiles), self.least_wave)
        else:
            wave = problem.schedule(tiles, self._rows_of_share * self.rows)["wave"]
        # Falling relies on the diagonal to keep a chain's key tiles apart, so most of them must start on it.
        may_fall = has_chains and is_causal and self.row_shares == 1 and problem.keys < 2 * problem.queries
        members = {"chains": self._chains, "tiles": tiles, "wave": wave, "may_fall": may_fall}
        if self.row_shares > 1:
            members |= {"row_shares": self.row_shares, "rows_of_share": self._rows_of_share}
        return members | ({"key_shares": self.key_shares} if self.key_shares > 1 else {})

    @property
    def key_parts(self) -> int:
        """Of dk and of dv."""
        return self._packs_of_group * self.row_shares

    @property
    def _packs_of_group(self) -> int:
        return self.problem.group // self.packed

    @property
    def _global_packs(self) -> int:
        return self.problem.plan.global_batch * self.problem.global_heads // self.packed

    @property
    def _chains(self) -> Integer:
        return self.problem.plan.batch * (
            self.problem.key_heads * (self._packs_of_group * self.row_shares * self.key_shares)
        )

    @property
    def _rows_of_share(self) -> int:
        return ceil_div(self.row_tiles, self.row_shares)

    @property
    def _keys_of_share(self) -> int:
        return ceil_div(self.key_tiles, self.key_shares)


@contextlib.contextmanager
def parts_of_keys(problem: Problem, gradient: Buffer | None, count: int) -> Iterator[dict[str, Any] | None]:
    """Gives the member to which a kernel writes dk or dv in `count` parts. After that kernel, it adds them up."""
    if gradient is None:
        yield None
        return
    *others, width = gradient.core_dims
    parts = gradient if count == 1 else problem.plan.scratch((*others, count, width), problem.dtype)
    yield problem.batched(parts)
    if count > 1:
        plan_sum(problem.plan, parts, gradient, inner_axes=1)


@contextlib.contextmanager
def parts_of_queries(problem: Problem, gradient: Buffer, count: int) -> Iterator[dict[str, Any] | None]:
    """As `parts_of_keys`, for dq."""
    parts = gradient if count == 1 else problem.plan.scratch((count, *gradient.core_dims), problem.dtype)
    yield problem.batched(parts)
    if count > 1:
        plan_sum(problem.plan, parts, gradient, inner_axes=3)
