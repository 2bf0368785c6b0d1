"""The forward plans of the Hopper tier, from one query on a cache to a training pass."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp

from oajax._ops.attention import hopper
from oajax._ops.attention.hopper import can_stage_bias
from oajax._ops.attention.operands import Outputs
from oajax._ops.attention.problem import WIDEST_SUMS, Problem
from oajax._ops.attention.splits import Splits, choose_splits, merged, most_splits
from oajax._ops.sizes import round_up
from oajax._ops.tensor_cores import GROUP_ROWS, H100_PROCESSORS, PANEL, boxed
from oajax._runtime import Buffer, ceil_div
from oajax._runtime.expression import PROCESSORS, Integer, minimum

_LONGEST_SPLIT = 4096
LONG_STREAM_KEYS = 2**19  # over all warps of the portable kernel, which then fills the GPU
_SWIZZLE_ROWS = 8
_TILE_BYTES = 224 << 10
_DECODING_BOX = 32  # Smaller boxes read less past the end of a sequence.
_ORDER_THREADS, _MOST_ORDERED_TILES = 512, 8192  # With more, the last item is a small share of the time.


@dataclasses.dataclass(frozen=True)
class Stages:
    keys: int
    stages: int
    query_stages: int


# By the padded H + max(H, Hv), which bounds the shared memory: the queries are as wide as the keys.
STAGES = {128: Stages(128, 3, 2), 256: Stages(128, 2, 2), 512: Stages(64, 2, 1), 1152: Stages(64, 2, 1)}


@dataclasses.dataclass(frozen=True)
class RowTiles:
    """As in kernels/attention/hopper/work.cuh."""

    problem: Problem
    rows: int
    packed: int

    @property
    def queries(self) -> int:
        return self.rows // self.packed

    @property
    def per_pack(self) -> int:
        return ceil_div(self.problem.queries, self.queries)

    @property
    def per_sequence(self) -> int:
        return self.problem.global_heads // self.packed * self.per_pack

    @property
    def count(self) -> int:
        """On all devices."""
        return self.problem.plan.global_batch * self.per_sequence


def obstacle(problem: Problem) -> str | None:
    if problem.page_size % _SWIZZLE_ROWS:
        return f"it needs pages of a multiple of {_SWIZZLE_ROWS} keys, got {problem.page_size}"
    if _is_wide(problem) and problem.inputs.value is not problem.inputs.key:
        return f"it takes head dims above {WIDEST_SUMS} only with value_pages=None"
    if _has_many_tiny_items(problem):
        return f"a warp for each key head is faster with so many heads of up to {PANEL} channels"
    if _streams_unaligned_keys(problem):
        return f"its copies are slow on so many keys of {problem.dim} channels"
    if problem.inputs.bias is not None and max(problem.dim, problem.value_dim) <= 32 and not problem.plan.is_invariant:
        return "with a bias, the portable kernel is faster on heads of up to 32 channels"
    return hopper.obstacle(problem)


def plan_forward(problem: Problem, outputs: Outputs) -> None:
    plan, inputs = problem.plan, problem.inputs
    dim, value_dim = _padded_dims(problem)
    kernel = (
        "forward_latent.cu:AttentionHopperForwardLatent" if _is_wide(problem) else "forward.cu:AttentionHopperForward"
    )
    tiles = _choose_row_tiles(problem)
    splits = _choose_splits(tiles)
    stages, stages_bias = _choose_stages(tiles, splits)
    is_decoding = tiles.per_pack == 1 and problem.has_uneven_keys
    box_keys = math.gcd(problem.page_size, _DECODING_BOX if is_decoding else stages.keys)

    def boxed_keys(buffer: Buffer) -> dict[str, Any]:
        *slots, heads, columns = buffer.core_dims
        return boxed(plan, buffer, box_keys, (math.prod(slots), heads, columns))

    shape = {"kRows": tiles.rows, "kPacked": tiles.packed, "kKeys": stages.keys}
    work, blocks = _plan_work(tiles, splits, shape)
    with merged(problem, splits, outputs) as (config, results):
        problem.launch(
            f"hopper/{kernel}",
            {
                **config,
                **shape,
                "kPaddedDim": dim,
                "kPaddedValueDim": value_dim,
                "kBoxKeys": box_keys,
                "kStages": stages.stages,
                "kQueryStages": stages.query_stages,
                "kStagesBias": stages_bias,
                "kStagesOut": _stages_out(tiles, splits),
            },
            {
                "feed": {
                    "work": work,
                    "query": boxed(plan, inputs.query, tiles.queries, box_heads=tiles.packed),
                    "key": boxed_keys(inputs.key),
                    "value": None if _is_wide(problem) else boxed_keys(inputs.value),
                },
                "results": results,
            },
            blocks=blocks,
        )


def _has_many_tiny_items(problem: Problem) -> bool:
    """An item takes some microseconds, however few keys it has."""
    heads = problem.plan.global_batch * problem.global_heads // problem.group
    is_tiny = problem.rows <= 16 and max(problem.dim, problem.value_dim) <= PANEL
    return is_tiny and heads >= 2048 and not (problem.page_size or problem.plan.is_invariant)


def _streams_unaligned_keys(problem: Problem) -> bool:
    """Few rows take as long as their copies do, and those are slow where a key ends inside a sector of 32 bytes."""
    is_unaligned = problem.dim % 16 != 0 and max(problem.dim, problem.value_dim) < PANEL
    warps = problem.plan.global_batch * problem.global_heads // problem.group * ceil_div(problem.rows, 16)
    is_stream = problem.rows <= GROUP_ROWS and warps * problem.keys_in_reach >= LONG_STREAM_KEYS
    return is_unaligned and is_stream and not (problem.page_size or problem.plan.is_invariant)


def _is_wide(problem: Problem) -> bool:
    return max(problem.dim, problem.value_dim) > WIDEST_SUMS


def _padded_dims(problem: Problem) -> tuple[int, int]:
    if not _is_wide(problem):
        return round_up(problem.dim, PANEL), round_up(problem.value_dim, PANEL)
    value_dim = round_up(problem.value_dim, 2 * PANEL)
    return max(round_up(problem.dim, PANEL), value_dim), value_dim


def usual_stages(problem: Problem) -> Stages:
    dim, value_dim = _padded_dims(problem)
    if dim == 3 * PANEL and value_dim <= 2 * PANEL:  # Narrow values leave the registers for twice the keys.
        return Stages(128, 2, 1)
    return next(stages for limit, stages in STAGES.items() if dim + max(dim, value_dim) <= limit)


def _stages_out(tiles: RowTiles, splits: Splits) -> bool:
    """Whether the output passes through shared memory.

    With few rows or with pages, a tile of keys takes longer to arrive, and that room goes to more stages of them.
    """
    return tiles.rows > GROUP_ROWS and splits.most == 1 and not tiles.problem.page_size


def _choose_stages(tiles: RowTiles, splits: Splits) -> tuple[Stages, bool]:
    """And whether the bias passes through shared memory."""
    problem = tiles.problem
    stages, (dim, value_dim) = usual_stages(problem), _padded_dims(problem)
    if tiles.packed == 1 and can_stage_bias(problem) and max(dim, value_dim) <= 2 * PANEL:
        if max(dim, value_dim) == PANEL:
            return stages, True
        keys = 256 // problem.inputs.bias.dtype.itemsize  # The bias takes the place of the second stage of queries.
        if keys == stages.keys or not problem.plan.is_invariant:
            return Stages(keys, stages.stages, query_stages=1), True
    if not (_stages_out(tiles, splits) or _is_wide(problem)):
        query_stages = stages.query_stages if tiles.rows == GROUP_ROWS else 1
        left = _TILE_BYTES - 2 * query_stages * tiles.rows * dim
        stages = Stages(stages.keys, left // (2 * stages.keys * (dim + value_dim)), query_stages)
    return stages, False


def _choose_row_tiles(problem: Problem) -> RowTiles:
    rows = GROUP_ROWS if problem.rows <= GROUP_ROWS or _is_wide(problem) else 2 * GROUP_ROWS
    choices = [RowTiles(problem, rows, packed) for packed in range(1, rows + 1) if problem.group % packed == 0]
    if can_stage_bias(problem) and problem.queries > GROUP_ROWS:
        return choices[0]
    fewest = min(tiles.count for tiles in choices)
    good = [tiles for tiles in choices if tiles.count <= 1.1 * fewest]
    # One head makes masks and scores cheaper. But beside a prefill, most sequences of a paged batch have one query.
    return good[-1] if problem.page_size else good[0]


def _choose_splits(tiles: RowTiles) -> Splits:
    problem, tile_keys = tiles.problem, usual_stages(tiles.problem).keys
    # A training pass has large results to merge, so it splits only if it would leave half of the GPU idle.
    shortest = max(tile_keys, problem.queries if 2 * tiles.count > H100_PROCESSORS else min(problem.queries, 256))
    wanted = H100_PROCESSORS // tiles.count
    if problem.rows > GROUP_ROWS:  # The products then take longer than the loads, so idle processors are lost time.
        steps = ceil_div(problem.keys_in_reach, tile_keys)

        def time_in_steps(splits: int) -> float:
            """An item costs about one step more than it has, and the merge three, beside reading the results."""
            waves = ceil_div(tiles.count * splits, H100_PROCESSORS)
            return waves * (steps / splits + 1) + (splits > 1) * (3 + 2 * tiles.count * splits / H100_PROCESSORS)

        wanted = min(range(1, min(most_splits(problem, shortest), H100_PROCESSORS) + 1), key=time_in_steps)
    # Half of the processors draw all that the memory can give.
    alone = H100_PROCESSORS // 2 // tiles.per_sequence
    longest = _longest_split(tiles, wanted)
    return choose_splits(problem, wanted=wanted, alone=alone, shortest=shortest, longest=longest)


def _longest_split(tiles: RowTiles, wanted: int) -> int:
    if tiles.count >= 256:  # A long item starts first, and the more others there are, the longer it may take.
        return _LONGEST_SPLIT * min(tiles.count // 128, 4)
    if wanted > 1 and tiles.problem.keys_in_reach <= wanted * _LONGEST_SPLIT:  # Each item then has a block.
        return _LONGEST_SPLIT
    # Short items end together, but each writes its rows.
    return _LONGEST_SPLIT * min(max(tiles.problem.rows, 4), 16) // 16


def _plan_work(tiles: RowTiles, splits: Splits, shape: dict[str, Any]) -> tuple[dict[str, Any], Integer]:
    """The members of a `Work`, and the number of blocks."""
    problem, plan = tiles.problem, tiles.problem.plan
    packs = problem.group // tiles.packed
    schedule = problem.schedule(tiles.per_pack, problem.keys, packs)
    work: dict[str, Any] = {
        "schedule": schedule,
        "splits": splits.members,
        "shares_bias": _shares_a_large_bias(problem),
    }
    items = problem.key_heads * (packs * tiles.per_pack * splits.most)  # of a sequence
    if tiles.count * splits.most <= H100_PROCESSORS:
        return work, plan.batch * items

    work["tickets"] = tickets = plan.scratch((1,), jnp.uint32)
    is_serving = problem.page_size or problem.queries < problem.keys // 2
    if is_serving and problem.has_uneven_keys and tiles.count <= _MOST_ORDERED_TILES:
        work["order"] = plan.scratch((1 + items,), jnp.uint32)
        config = shape | {"kThreads": _ORDER_THREADS}
        problem.launch("hopper/order_work.cu:AttentionOrderWork", config, {"work": work}, blocks=1)
    else:
        plan.zero(tickets)
    return work, minimum(PROCESSORS, plan.batch * items)


def _shares_a_large_bias(problem: Problem) -> bool:
    """Whether a head's bias serves several sequences, and is larger than the keys and values that its group shares."""
    bias = problem.inputs.bias
    if bias is None or math.prod(bias.shape[:-3]) > 1:
        return False
    heads, queries, keys = bias.shape[-3:]
    return heads > 1 and queries * keys > problem.keys * (problem.dim + problem.value_dim)
