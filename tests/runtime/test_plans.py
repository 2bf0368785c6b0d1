"""The benchmark's plans are on file, so that a change of plan shows in review."""

import hashlib
import os

import jax
import pytest
from folders import DATA
from thresholds import planned_launches

from oajax._bench import ROWS
from oajax._runtime.expression import words

TILE = ("kRows", "kKeys", "kColumns")


def describe(launch):
    """The kernel, its tile, and a digest of its grid and of the other numbers in its config."""
    tile = "x".join(str(launch.config[name]) for name in TILE if name in launch.config)
    numbers = sorted(int(value) for value in launch.config.values() if isinstance(value, int))
    grid = [*map(int, words(launch.blocks)), launch.cluster, launch.blocks_per_sm]
    return f"{launch.struct}({tile}):{hashlib.sha256(repr((numbers, grid)).encode()).hexdigest()[:4]}"


def plan_of(row):
    def run():
        case = row.build()
        if not case.backward:
            return case.ours(*case.inputs, *case.constants)
        out, pull_back = jax.vjp(lambda *inputs: case.ours(*inputs, *case.constants), *case.inputs)
        return out, pull_back(out)

    return f"{row.name}: {' '.join(map(describe, planned_launches(run)))}"


@pytest.mark.parametrize("architecture", ["sm_89", "sm_90"])
def test_the_benchmark_keeps_its_plans(architecture, request, monkeypatch):
    monkeypatch.setattr(jax.numpy, "unique", jax.numpy.ravel)  # A row counts its bytes so, and here has no values.
    request.getfixturevalue("hopper_tier" if architecture == "sm_90" else "portable_tier")
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):  # as the benchmark runs
        plans = [plan_of(row) for row in ROWS if hasattr(row, "build")]
    path = DATA / f"plans_{architecture}.txt"
    if os.environ.get("UPDATE_PLANS"):
        path.write_text("".join(f"{plan}\n" for plan in plans))
    assert plans == path.read_text().splitlines(), "If you meant to change a plan, run this with UPDATE_PLANS=1."
