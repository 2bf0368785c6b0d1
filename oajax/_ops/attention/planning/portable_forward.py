"""The portable forward pass, which serves every problem."""

import dataclasses
from typing import Self

from oajax._ops.attention.planning.documents import emit_document_tiles
from oajax._ops.attention.planning.problem import WIDEST_ACCUMULATOR, ForwardAlgorithm, Problem
from oajax._ops.attention.planning.split_kv import Splits, choose_splits, merged
from oajax._ops.attention.planning.tiles import FORWARD, WIDENING_WARPS, Tiles, choose_tiles
from oajax._runtime import ceil_div
from oajax._runtime.expression import global_size

SHORTEST_SPLIT, LONGEST_SPLIT = 256, 512


@dataclasses.dataclass(frozen=True)
class PortableForward(ForwardAlgorithm):
    tiles: Tiles
    row_tiles: int
    column_tiles: int  # of the values
    splits: Splits

    @classmethod
    def configure(cls, problem: Problem) -> Self:
        tiles = choose_tiles(problem, FORWARD, with_dout=False, streamed=problem.fixed_step)
        row_tiles, column_tiles = ceil_div(problem.rows, tiles.owned), ceil_div(problem.value_dim, WIDEST_ACCUMULATOR)
        warps = global_size(problem.key_heads) * row_tiles * column_tiles * tiles.warps  # of a sequence
        # A warp that streams narrow keys has few bytes in flight.
        is_narrow = row_tiles == 1 and problem.widest_dim * problem.dtype.itemsize < 128
        resident = WIDENING_WARPS * problem.tuning.sms if problem.is_quantized else problem.tuning.resident_warps
        splits = choose_splits(
            problem,
            wanted=(3 if is_narrow else 1) * resident // (problem.plan.global_batch * warps),
            alone=resident // warps if row_tiles == 1 else 1,
            shortest=SHORTEST_SPLIT,
            longest=LONGEST_SPLIT,
        )
        return cls(tiles, row_tiles, column_tiles, splits)

    def emit(self, problem: Problem) -> None:
        raster = problem.raster(self.row_tiles, problem.keys)
        blocks = problem.plan.batch * (problem.key_heads * (self.row_tiles * self.splits.most * self.column_tiles))
        of_documents, documents = emit_document_tiles(problem, self.splits, self.tiles.owned, problem.group)
        with merged(problem, self.splits) as (of_results, results):
            config = of_results | of_documents
            arguments = {"raster": raster, "splits": self.splits.members, "results": results, "documents": documents}
            self.tiles.launch(problem, "portable/forward.cu:AttentionForward", config, arguments, blocks=blocks)
