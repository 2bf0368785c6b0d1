"""The forward pass of the Hopper tier, from one query on a cache to a training pass."""

import dataclasses
import math
from typing import Any, Self

import jax.numpy as jnp

from oajax._ops.attention.planning import hopper
from oajax._ops.attention.planning.documents import emit_document_tiles, must_follow_documents
from oajax._ops.attention.planning.problem import WIDEST_ACCUMULATOR, ForwardAlgorithm, Problem
from oajax._ops.attention.planning.split_kv import Splits, choose_splits, merged, most_splits
from oajax._ops.sizes import round_up
from oajax._ops.tensor_cores import ATOM_COLUMNS, WARPGROUP_ROWS, tensor_map
from oajax._runtime import HOPPER, Buffer, ceil_div
from oajax._runtime.expression import SMS, Integer, minimum

_SWIZZLE_ROWS = 8
_TILE_BYTES = 224 << 10
_DECODING_BOX = 32  # Smaller boxes read less past the end of a sequence.
_MOST_ORDERED, _MOST_ORDERED_LATENT = 1024, 256  # sequences, for which the tiles leave shared memory


@dataclasses.dataclass(frozen=True)
class Pipeline:
    keys: int  # of a stage
    stages: int
    query_stages: int
    stages_bias: bool = False  # whether the bias passes through shared memory


# By the padded H + max(H, Hv), which bounds the shared memory: the queries are as wide as the keys.
PIPELINES = {128: Pipeline(128, 3, 2), 256: Pipeline(128, 2, 2), 1152: Pipeline(64, 2, 1)}


@dataclasses.dataclass(frozen=True)
class RowTiles:
    """As in kernels/attention/hopper/tile_scheduler.cuh."""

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


@dataclasses.dataclass(frozen=True)
class HopperForward(ForwardAlgorithm):
    tier = HOPPER
    tiles: RowTiles
    splits: Splits
    pipeline: Pipeline
    box_keys: int  # of one copy
    has_tickets: bool
    most_ordered: int  # sequences; 0 if they are taken as they come

    @classmethod
    def unsupported(cls, problem: Problem) -> str | None:
        if problem.is_quantized:
            return "wgmma cannot read a factor that is widened in registers"
        if problem.page_size % _SWIZZLE_ROWS:
            return f"it needs pages of a multiple of {_SWIZZLE_ROWS} keys, got {problem.page_size}"
        if _is_latent(problem) and problem.inputs.value is not problem.inputs.key:
            return f"it takes head dims above {WIDEST_ACCUMULATOR} only with value_pages=None"
        return hopper.unsupported(problem)

    @classmethod
    def configure(cls, problem: Problem) -> Self:
        tiles = _choose_row_tiles(problem)
        splits = _choose_splits(tiles)
        pipeline = _choose_pipeline(tiles, splits)
        is_decoding = tiles.per_pack == 1 and problem.has_uneven_keys
        is_serving = problem.page_size > 0 or problem.queries < problem.keys // 2
        room = _MOST_ORDERED_LATENT if _is_latent(problem) else _MOST_ORDERED
        waves = ceil_div(tiles.count * splits.most, problem.tuning.sms)
        is_ordered = is_serving and problem.has_uneven_keys and waves > 1 and problem.plan.global_batch <= room
        is_short = tiles.count * problem.keys_in_reach * problem.bytes_per_key <= problem.tuning.dealt_bytes
        return cls(
            tiles,
            splits,
            pipeline,
            box_keys=math.gcd(problem.page_size, _DECODING_BOX if is_decoding else pipeline.keys),
            has_tickets=waves > 1 and not (is_ordered and is_short),
            most_ordered=room * is_ordered,
        )

    def emit(self, problem: Problem) -> None:
        plan, inputs, tiles, pipeline = problem.plan, problem.inputs, self.tiles, self.pipeline
        (dim, value_dim), is_latent = _padded_dims(problem), _is_latent(problem)
        kernel = "forward_latent.cu:AttentionHopperForwardLatent" if is_latent else "forward.cu:AttentionHopperForward"

        def tma_keys(buffer: Buffer) -> dict[str, Any]:
            *slots, heads, columns = buffer.core_dims
            return tensor_map(plan, buffer, self.box_keys, (math.prod(slots), heads, columns))

        of_documents, documents = emit_document_tiles(problem, self.splits, tiles.queries * tiles.packed, tiles.packed)
        scheduler, blocks = self._emit_scheduler(problem)
        producer = {
            "scheduler": scheduler | {"documents": documents},
            "query": tensor_map(plan, inputs.query, tiles.queries, box_heads=tiles.packed),
            "key": tma_keys(inputs.key),
            "value": None if is_latent else tma_keys(inputs.value),
        }
        config = of_documents | {
            "kRows": tiles.rows,
            "kPacked": tiles.packed,
            "kKeys": pipeline.keys,
            "kMostOrdered": self.most_ordered,
            "kPaddedDim": dim,
            "kPaddedValueDim": value_dim,
            "kBoxKeys": self.box_keys,
            "kStages": pipeline.stages,
            "kQueryStages": pipeline.query_stages,
            "kStagesBias": pipeline.stages_bias,
            "kMayIdle": tiles.rows > WARPGROUP_ROWS and problem.page_size > 0 and inputs.query_length is not None,
            "kStagesOut": _stages_out(tiles, self.splits),
        }
        with merged(problem, self.splits) as (of_results, results):
            problem.launch(
                f"hopper/{kernel}", of_results | config, {"producer": producer, "results": results}, blocks=blocks
            )

    def _emit_scheduler(self, problem: Problem) -> tuple[dict[str, Any], Integer]:
        """The members of a `TileScheduler`, and the number of blocks."""
        plan, tiles, packs = problem.plan, self.tiles, problem.group // self.tiles.packed
        scheduler: dict[str, Any] = {
            "raster": problem.raster(tiles.per_pack, problem.keys, packs),
            "splits": self.splits.members,
        }
        items = problem.key_heads * (packs * tiles.per_pack * self.splits.most)  # of a sequence
        if self.has_tickets:
            scheduler["tickets"] = plan.scratch((1,), jnp.uint32)
            plan.zero(scheduler["tickets"])
        elif not self.most_ordered:
            return scheduler, plan.batch * items
        return scheduler, minimum(SMS, plan.batch * items)


def _is_latent(problem: Problem) -> bool:
    """Only the kernel for a latent cache takes heads that are too wide for one warpgroup."""
    return problem.widest_dim > WIDEST_ACCUMULATOR


def _padded_dims(problem: Problem) -> tuple[int, int]:
    if not _is_latent(problem):
        return round_up(problem.dim, ATOM_COLUMNS), round_up(problem.value_dim, ATOM_COLUMNS)
    value_dim = round_up(problem.value_dim, 2 * ATOM_COLUMNS)
    return max(round_up(problem.dim, ATOM_COLUMNS), value_dim), value_dim


def usual_pipeline(problem: Problem) -> Pipeline:
    dim, value_dim = _padded_dims(problem)
    # Narrow values leave the registers for twice the keys.
    if dim == 3 * ATOM_COLUMNS and value_dim <= 2 * ATOM_COLUMNS:
        return Pipeline(128, 2, 1)
    return next(pipeline for limit, pipeline in PIPELINES.items() if dim + max(dim, value_dim) <= limit)


def _can_stage_bias(problem: Problem) -> bool:
    return hopper.can_stage_bias(problem) and not must_follow_documents(problem)


def _stages_out(tiles: RowTiles, splits: Splits) -> bool:
    """Whether the output passes through shared memory.

    With few rows or with pages, a tile of keys takes longer to arrive, and that room goes to more stages of them.
    """
    return tiles.rows > WARPGROUP_ROWS and splits.most == 1 and not tiles.problem.page_size


def _choose_pipeline(tiles: RowTiles, splits: Splits) -> Pipeline:
    problem = tiles.problem
    usual, (dim, value_dim) = usual_pipeline(problem), _padded_dims(problem)
    if tiles.packed == 1 and _can_stage_bias(problem) and max(dim, value_dim) <= 2 * ATOM_COLUMNS:
        if max(dim, value_dim) == ATOM_COLUMNS:
            return dataclasses.replace(usual, stages_bias=True)
        keys = 256 // problem.inputs.bias.dtype.itemsize  # The bias takes the place of the second stage of queries.
        if problem.fixed_step in (None, keys):
            return Pipeline(keys, usual.stages, query_stages=1, stages_bias=True)
    if _stages_out(tiles, splits) or _is_latent(problem):
        return usual
    query_stages = usual.query_stages if tiles.rows == WARPGROUP_ROWS else 1
    bytes_left = _TILE_BYTES - 2 * query_stages * tiles.rows * dim
    return Pipeline(usual.keys, bytes_left // (2 * usual.keys * (dim + value_dim)), query_stages)


def _choose_row_tiles(problem: Problem) -> RowTiles:
    rows = WARPGROUP_ROWS if problem.rows <= WARPGROUP_ROWS or _is_latent(problem) else 2 * WARPGROUP_ROWS
    choices = [RowTiles(problem, rows, packed) for packed in range(1, rows + 1) if problem.group % packed == 0]
    if _can_stage_bias(problem) and problem.queries > WARPGROUP_ROWS:
        return choices[0]
    fewest = min(tiles.count for tiles in choices)
    good = [tiles for tiles in choices if tiles.count <= 1.1 * fewest]
    # One head makes masks and scores cheaper. But beside a prefill, most sequences of a paged batch have one query.
    return good[-1] if problem.page_size else good[0]


def _choose_splits(tiles: RowTiles) -> Splits:
    problem, tile_keys, sms = tiles.problem, usual_pipeline(tiles.problem).keys, tiles.problem.tuning.sms
    # A training pass has large results to merge, so it splits only if it would leave half of the GPU idle.
    shortest = max(tile_keys, problem.queries if 2 * tiles.count > sms else min(problem.queries, 256))
    wanted = sms // tiles.count
    if problem.rows > WARPGROUP_ROWS:  # The GEMMs then take longer than the loads, so idle SMs are lost time.
        steps = ceil_div(problem.keys_in_reach, tile_keys)

        def time_in_steps(splits: int) -> float:
            """An item costs about one step more than it has, and the merge three, beside reading the results."""
            waves = ceil_div(tiles.count * splits, sms)
            return waves * (steps / splits + 1) + (splits > 1) * (3 + 2 * tiles.count * splits / sms)

        wanted = min(range(1, min(most_splits(problem, shortest), sms) + 1), key=time_in_steps)
    # Half of the SMs draw all that the memory can give.
    alone = sms // 2 // tiles.per_sequence
    longest = _longest_split(tiles)
    return choose_splits(problem, wanted=wanted, alone=alone, shortest=shortest, longest=longest)


def _longest_split(tiles: RowTiles) -> int:
    keys = tiles.problem.tuning.hopper_split_keys
    if tiles.count >= 256:  # A long item starts first, and the more others there are, the longer it may take.
        return keys * min(tiles.count // 128, 4)
    # Short items end together, but each writes its rows.
    return keys * min(max(tiles.problem.rows, 4), 16) // 16
