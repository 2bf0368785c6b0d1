"""Chooses the tier of a call's scans, and how they are divided among blocks."""

import dataclasses
import sys
from typing import ClassVar, NamedTuple, Self

from oajax._ops.mamba3.hopper import HopperScans
from oajax._ops.mamba3.operands import Inputs, Options
from oajax._ops.mamba3.portable import PortableScans
from oajax._ops.mamba3.scans import Division, Scans
from oajax._ops.sizes import round_up
from oajax._runtime import HOPPER, LaunchPlan, ceil_div
from oajax._runtime.algorithm import Algorithm, Preferences, choose
from oajax._runtime.tuning import Tuning

MAX_SPLITS = 16  # Each block adds up the summaries before it, so there are few.


class _Problem(NamedTuple):
    inputs: Inputs
    global_scans: int
    tuning: Tuning


@dataclasses.dataclass(frozen=True)
class _PortableScan(Algorithm):
    emitter: ClassVar[type[Scans]] = PortableScans
    resident_blocks: ClassVar[int] = 2  # on an SM
    division: Division

    @classmethod
    def configure(cls, problem: _Problem) -> Self:
        length, _, dim = problem.inputs.v.core
        parts = ceil_div(dim, cls.emitter.block_channels)
        filling = cls.resident_blocks * problem.tuning.scan_blocks // (problem.global_scans * parts)
        splits = max(min(filling, MAX_SPLITS, length // problem.tuning.scan_split_tokens), 1)
        return cls(Division(problem.global_scans, parts, round_up(ceil_div(length, splits), cls.emitter.span)))


class _HopperScan(_PortableScan):
    tier, emitter, resident_blocks = HOPPER, HopperScans, 1

    @classmethod
    def unsupported(cls, problem: _Problem) -> str | None:
        v, (_, rank, _, state) = problem.inputs.v, problem.inputs.q.core
        for name, given, served in (
            ("the dtype", v.dtype.name, ["bfloat16"]),
            ("R", rank, [1, 2, 4]),
            ("P", v.core[-1], [64, 128]),
            ("N", state, [64, 128]),
        ):
            if given not in served:
                return f"it needs {name} to be {' or '.join(map(str, served))}, got {given}"
        return None


_PREFERENCES: Preferences[_PortableScan] = {_HopperScan: [], _PortableScan: []}


def choose_scans(plan: LaunchPlan, options: Options, inputs: Inputs, *, is_invariant: bool = False) -> Scans:
    # An invariant pass is divided as if its scans filled the GPU, which is not at all.
    global_scans = sys.maxsize if is_invariant else plan.global_batch * inputs.v.core[1]
    algorithm = choose(plan, _Problem(inputs, global_scans, plan.tuning), _PREFERENCES)
    return algorithm.emitter(plan, options, inputs, algorithm.division)
