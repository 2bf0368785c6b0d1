"""The arrays that attention's passes read and write, and its static options.

A field holds an array, or in a plan its buffer. Its name is that of the kernels' member, and its axes decide how it is
checked, sharded and indexed. Every array also has the query's batch axes, or size 1 on some of them.
"""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import jax
from jax.lax import Precision

from oajax._ops.scalar.program import Program
from oajax.reference.attention import Diagonal, add_saturating

PAIRS = "N or 1, T or 1, S or 1"
EXTREME_SCALE = 2.0**64
"""From this size on, or below its inverse, the kernels multiply the logits by the scale."""


class Captured(NamedTuple):
    """The arrays that a `mask_fn` or `score_fn` reads. oajax/_ops/scalar/translate.py says how they are found."""

    sides: Annotated[tuple[Any, ...], PAIRS]  # None of them has both T and S.
    tables: Annotated[tuple[Any, ...], "entries"]


class TileMap(NamedTuple):
    """As in kernels/attention/masking/tile_map.cuh."""

    blocks: Annotated[Any, "N or 1, T / 128 or 1, S / 128 or 1"]
    by_query: Annotated[Any, "N or 1, T or 1, words or 1"] = None
    by_key: Annotated[Any, "N or 1, S or 1, words or 1"] = None


class Inputs(NamedTuple):
    """The arrays of `Problem` in kernels/attention/problem.cuh. As gradients, None is zero."""

    query: Annotated[Any, "T, N, H"]
    key: Annotated[Any, "S, K, H"]
    value: Annotated[Any, "S, K, Hv"]
    page_table: Annotated[Any, "M"] = None  # into a key and a value that are then pools: see paged.py
    bias: Annotated[Any, PAIRS] = None
    mask: Annotated[Any, PAIRS] = None
    mask_fn: Any = None  # a `Captured`
    score_fn: Any = None  # a `Captured`
    mask_tiles: Any = None  # a `TileMap`
    mask_fn_tiles: Any = None  # a `TileMap`
    dropout_seeds: Annotated[Any, "N, 2"] = None
    scale: Annotated[Any, ""] = None  # if it is traced
    sinks: Annotated[Any, "N"] = None
    query_length: Annotated[Any, ""] = None
    key_length: Annotated[Any, ""] = None
    lowest_offset: Annotated[Any, ""] = None  # added to the first of `Options.diagonals`
    highest_offset: Annotated[Any, ""] = None  # and to the second
    query_ids: Annotated[Any, "T"] = None
    key_ids: Annotated[Any, "S"] = None
    query_ranges: Annotated[Any, "T / 32, 2"] = None  # of the ids: see masking/segments.py
    key_ranges: Annotated[Any, "S / 32, 2"] = None
    loss_scales: Annotated[Any, "K"] = None  # where derivatives run in float16: see float16.py

    @property
    def nbatch(self) -> int:
        return len(self.query.shape) - 3

    @property
    def lengths(self) -> tuple[Any, Any]:
        return self.query_length, self.key_length


class Outputs(NamedTuple):
    """What the forward pass gives, and the backward pass takes. G is N / K."""

    out: Annotated[Any, "T, N, Hv"]
    statistics: Annotated[Any, "K, T, G, 2"]  # `RowStatistics` of kernels/attention/softmax/online_softmax.cuh
    remainders: Annotated[Any, "T, N, words"] = None  # beside a 16-bit `out`: see remainders.py
    anchors: Annotated[Any, "K, T, G"] = None  # see kernels/attention/softmax/centring.cuh
    centres: Annotated[Any, "T, N, H"] = None  # in place of the anchors if the outputs cover more keys than the inputs


class Cotangents(NamedTuple):
    dout: Annotated[Any, "T, N, Hv"]
    dlse: Annotated[Any, "K, T, G"] = None


class Gradients(NamedTuple):
    """What the backward passes give."""

    dquery: Annotated[Any, "T, N, H"] = None
    dkey: Annotated[Any, "S, K, H"] = None
    dvalue: Annotated[Any, "S, K, Hv"] = None
    row_terms: Annotated[Any, "K, T, G, 4"] = None  # `RowTerms` of kernels/attention/softmax/online_softmax.cuh
    dbias: Annotated[Any, PAIRS] = None
    dscale: Annotated[Any, "K, T, G"] = None  # the terms of a traced scale's gradient


class Directions(NamedTuple):
    """The tangents that kernels take. None is zero."""

    query: Annotated[Any, "T, N, H"]
    key: Annotated[Any, "S, K, H"]
    value: Annotated[Any, "S, K, Hv"]


class Tangents(NamedTuple):
    """Of the output and the log-sum-exp."""

    out: Annotated[Any, "T, N, Hv"]
    lse: Annotated[Any, "K, T, G"]
    remainders: Annotated[Any, "T, N, words"] = None


class ScoreOutputs(NamedTuple):
    """As `Score` in kernels/attention/masking/pair_arrays.cuh."""

    value: Any
    slope: Any
    of_sides: Sequence[Any]
    of_reads: Sequence[Any]
    places: Sequence[Any]


@dataclasses.dataclass(frozen=True)
class PairFunction:
    """A translated `mask_fn`, or a `score_fn` with the derivatives that its program also gives."""

    program: Program
    has_slope: bool = False  # whether the derivative with respect to the logit may differ from 1
    sides: tuple[int, ...] = ()  # the numbers of those that have a gradient
    reads: tuple[int, ...] = ()  # for each entry that it reads and that has a gradient, the number of the table
    with_log_slope: Program | None = None  # for float16: a score that is higher by log |slope|, and a slope of 1

    def split(self, outputs: Sequence[Any]) -> ScoreOutputs:
        value, slope, *others = outputs
        sides, reads = len(self.sides), len(self.reads)
        return ScoreOutputs(value, slope, others[:sides], others[sides : sides + reads], others[sides + reads :])


@dataclasses.dataclass(frozen=True)
class Options:
    scale: float | None  # None if it is an input
    diagonals: tuple[int | None, int | None]  # the lowest and highest visible key - query, before the offset inputs
    softcap: float | None
    precision: Precision
    mask_fn: PairFunction | None = None
    score_fn: PairFunction | None = None
    dropout_threshold: int = 0  # see oajax/reference/dropout.py
    is_narrowed: bool = False  # see planning/narrowed.py

    @property
    def window_width(self) -> int | None:
        """The most keys that a query sees, less one, if that is static. It only guides how work is split."""
        lowest, highest = self.diagonals
        if lowest is None or highest is None or lowest >= highest:  # A traced side has no static part.
            return None
        return highest - lowest

    def band(self, inputs: Inputs) -> tuple[Diagonal, Diagonal]:
        return (self.diagonals[0], inputs.lowest_offset), (self.diagonals[1], inputs.highest_offset)

    def moved(self, inputs: Inputs, distance: Any) -> Inputs:
        """With the band of queries whose positions are higher by this int32 scalar."""
        distance = jax.lax.broadcast_to_rank(distance, inputs.nbatch)
        lowest, highest = (
            None if bound is None else distance if offset is None else add_saturating(offset, distance)
            for bound, offset in self.band(inputs)
        )
        return inputs._replace(lowest_offset=lowest, highest_offset=highest)

    @property
    def learns_in_score_fn(self) -> bool:
        """Whether it reads an array that has a gradient."""
        return self.score_fn is not None and bool(self.score_fn.sides or self.score_fn.reads)

    def has_raw_logits(self, inputs: Inputs) -> bool:
        """Whether the kernels leave logits as dot products, and apply the scale in the exponent."""
        return inputs.bias is None and inputs.sinks is None and self.softcap is None and inputs.score_fn is None
