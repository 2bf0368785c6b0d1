"""Runs a hand-made plan on rows of 64 floats."""

import dataclasses
import pathlib
from collections.abc import Callable

import jax

from oajax._runtime import Pass, call, current_target

FILE = pathlib.Path(__file__).parent / "kernels" / "probes.cu"


@dataclasses.dataclass(frozen=True)
class Probe(Pass):
    name = "probe"
    steps: Callable

    def fallback(self, x):
        return x

    def plan(self, plan, y, x):
        self.steps(plan, x, y)


def run_plan(steps, x):
    return jax.block_until_ready(call(Probe(steps), current_target("cuda"), 1, x))
