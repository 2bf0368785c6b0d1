"""The launches of the tangent and the second derivative. The two tiers share their kernels, and differ in the tiles."""

import dataclasses
from typing import Any, ClassVar, Self

import jax.numpy as jnp

from oajax._ops.attention.operands import Cotangents, Directions, Gradients, Tangents
from oajax._ops.attention.planning import hopper
from oajax._ops.attention.planning.backward_scheduler import BackwardScheduler, in_partials
from oajax._ops.attention.planning.problem import Problem
from oajax._ops.attention.planning.tiles import Tiles
from oajax._ops.sizes import next_power_of_two, round_up
from oajax._ops.tensor_cores import ATOM_COLUMNS, tile_bytes
from oajax._runtime import HOPPER, ceil_div
from oajax._runtime.algorithm import Algorithm

WIDEST_SECOND_DERIVATIVE = 128
"""The head dim up to which the registers hold dk' and dv' beside four tiles of scores."""
_TERM_FLOATS = 8  # `SecondTerms` of kernels/attention/derivatives/second.cuh
_ALIGNMENT_BYTES = 2048  # that swizzled tiles may waste


@dataclasses.dataclass(kw_only=True)
class DerivativeProblem(Problem):
    directions: Directions

    def members(self, tiles: Tiles, uses_wgmma: bool) -> tuple[dict[str, Any], dict[str, Any]]:
        """The config and the members that all three kernels have."""
        directions = self.directions._asdict()
        config = {f"kVaries{name.title()}": x is not None for name, x in directions.items()}
        config |= {"kWgmma": uses_wgmma, "kOwnsKeys": tiles.owns_keys}
        return config | {"kStages": tiles.stages}, {"directions": self.each_batched(**directions)}


@dataclasses.dataclass(frozen=True)
class PortableDerivatives(Algorithm):
    warps: int
    # What a block streams at a time: of the keys for the tangent and for dq', and of the rows for dk' and dv'.
    tangent_keys: int
    query_keys: int
    key_value_rows: int
    uses_wgmma: ClassVar[bool] = False

    @classmethod
    def configure(cls, problem: Problem) -> Self:
        if problem.dtype.itemsize == 4:
            return cls(8, 32 if problem.widest_dim <= 128 else 16, 16, 16)
        return cls(8, 64 if problem.widest_dim <= 128 else 32, 32, 32 if problem.widest_dim <= 64 else 16)

    def emit_tangent(
        self, problem: DerivativeProblem, tangents: Tangents, kernel: str = "derivatives/tangent.cu:AttentionTangent"
    ) -> None:
        members = {
            "results": problem.each_batched(out=tangents.out, remainders=tangents.remainders),
            "lse_tangents": problem.batched(tangents.lse),
        }
        tiles = self._fit(problem, Tiles(self.warps, 16, self.tangent_keys), with_dout=False)
        self._launch_by_rows(problem, tiles, kernel, members)

    def emit_second(
        self, problem: DerivativeProblem, gradients: Gradients, tangents: Tangents, cotangents: Cotangents
    ) -> None:
        terms = problem.plan.scratch((problem.key_heads, problem.rows, _TERM_FLOATS), jnp.float32)
        shared = problem.each_batched(dout=cotangents.dout, second_terms=terms)
        members = shared | problem.each_batched(
            dlse=cotangents.dlse, lse_tangents=tangents.lse, dquery=gradients.dquery
        )
        members["output_tangents"] = problem.each_batched(out=tangents.out, remainders=tangents.remainders)
        tiles = self._fit(problem, Tiles(self.warps, 16, self.query_keys))
        self._launch_by_rows(problem, tiles, "derivatives/second_query.cu:AttentionSecondQuery", members)

        tiles = self._fit(problem, Tiles(self.warps, 16, self.key_value_rows, stages=2, owns_keys=True))
        scheduler = BackwardScheduler.without_chains(problem, tiles.rows, tiles.keys, problem.group, problem.tuning.sms)
        with in_partials(problem, gradients, scheduler.key_partials, "dkey", "dvalue") as (dtypes, partials):
            config, directions = problem.members(tiles, self.uses_wgmma)
            members = shared | directions | partials | {"scheduler": scheduler.members}
            kernel = "derivatives/second_key_value.cu:AttentionSecondKeyValue"
            tiles.launch(problem, kernel, config | dtypes, members, blocks=scheduler.tickets)

    def _launch_by_rows(self, problem: DerivativeProblem, tiles: Tiles, kernel: str, members: dict[str, Any]) -> None:
        outputs, (config, directions) = problem.outputs, problem.members(tiles, self.uses_wgmma)
        members = members | directions | problem.each_batched(statistics=outputs.statistics, anchors=outputs.anchors)
        members["outputs"] = problem.each_batched(out=outputs.out, remainders=outputs.remainders)
        tiles.launch_by_rows(problem, kernel, config | {"Out": problem.result_dtype}, members, key_arrays=2)

    def _fit(self, problem: DerivativeProblem, tiles: Tiles, with_dout: bool = True) -> Tiles:
        if not self.uses_wgmma:
            to_own = problem.keys if tiles.owns_keys else problem.rows
            tiles = dataclasses.replace(tiles, warps=min(tiles.warps, next_power_of_two(ceil_div(to_own, 16))))
        while self._shared_bytes(problem, tiles, with_dout) > problem.plan.architecture.shared_bytes:
            tiles = tiles.smaller(keeps_streamed=False)
        return tiles

    def _shared_bytes(self, problem: DerivativeProblem, tiles: Tiles, with_dout: bool) -> int:
        """At least the `sizeof(Shared)` of the kernel."""

        def size(rows: int, width: int) -> int:
            if self.uses_wgmma:
                return rows * round_up(width, ATOM_COLUMNS) * problem.dtype.itemsize
            return tile_bytes(rows, round_up(width, 16), problem.dtype)

        (queries, keys, values), bias = (1 + (x is not None) for x in problem.directions), problem.inputs.bias
        of_rows = queries * size(tiles.rows, problem.dim) + with_dout * size(tiles.rows, problem.value_dim)
        of_rows += tile_bytes(tiles.rows, tiles.keys, bias.dtype) if bias else 0
        of_keys = keys * size(tiles.keys, problem.dim) + values * size(tiles.keys, problem.value_dim)
        of_terms = tiles.owns_keys * (4 * _TERM_FLOATS * tiles.rows + _ALIGNMENT_BYTES)
        of_staging = tile_bytes(tiles.owned, round_up(problem.widest_dim, 16), problem.dtype)
        return max(tiles.stages * (of_rows + of_terms) + of_keys + 16, of_staging)


class HopperDerivatives(PortableDerivatives):
    tier = HOPPER
    uses_wgmma = True

    @classmethod
    def unsupported(cls, problem: Problem) -> str | None:
        return hopper.unsupported_dtype(problem)

    @classmethod
    def configure(cls, problem: Problem) -> Self:
        if problem.widest_dim <= ATOM_COLUMNS:  # Two blocks fit on an SM, and one works while the other starts or ends.
            return cls(4, 128, 64, 64)
        return cls(8, 128 if problem.widest_dim <= 128 else 32, 64, 32)
