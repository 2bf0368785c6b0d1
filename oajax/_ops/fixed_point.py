"""Plans the sums of kernels/common/fixed_point.cuh."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp

from oajax._runtime import Buffer, LaunchPlan, ceil_div

BINS = 32
MOST_BINNED = 1 << 18  # sums, which then take 64 MiB
_ENOUGH_SUMS, _MOST_COPIES = 1 << 15, 16  # to spread the additions of all resident blocks
_THREADS = 64


class FixedPointSums(NamedTuple):
    result: Buffer
    fixed: Buffer
    ceilings: Buffer | None  # With them, the kernel that adds must first run to measure.
    copies: int
    digits: int

    @classmethod
    def start(cls, plan: LaunchPlan, result: Buffer, terms: int) -> "FixedPointSums":
        """Each sum along the last axis of `result` has at most that many terms."""
        *others, size = result.core
        has_bins = math.prod(result.shape) <= MOST_BINNED
        copies = min(max(_ENOUGH_SUMS // math.prod(result.shape), 1), _MOST_COPIES)
        fixed = plan.scratch((*others, copies * (BINS if has_bins else 1) * size), jnp.int64)
        ceilings = None if has_bins else plan.scratch(result.core, jnp.int32)
        for buffer in filter(None, (result, fixed, ceilings)):
            plan.zero(buffer)
        return cls(result, fixed, ceilings, copies, digits=62 - terms.bit_length())

    def members(self, batched: Callable[[Buffer | None], Any], measures: bool | None = None) -> dict[str, Any]:
        return {
            "special": batched(self.result),
            "fixed": batched(self.fixed),
            "ceilings": batched(self.ceilings),
            "copies": self.copies,
            "digits": self.digits,
            "size": self.result.core[-1],
            # An int is passed at launch. The same code then measures and adds, and finds the very same terms.
            "measures": None if measures is None else int(measures),
        }

    def finish(self, plan: LaunchPlan) -> None:
        plan.launch(
            "common/fixed_point.cu:AddFixedPointSums",
            {"kThreads": _THREADS},
            {"sums": self.members(plan.batched), "batches": plan.batch},
            blocks=ceil_div(plan.batch * self.result.core[-1], _THREADS),
        )
