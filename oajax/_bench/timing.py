"""Times compiled calls in turns, so that a drifting clock or temperature affects all alike."""

import pathlib
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import jax

Timed = Callable[[], Any]

_ROUNDS, _ROUND_SECONDS, _PROFILED_CALLS = 5, 0.02, 20
# Below this, the wall clock shows mostly Python's dispatch.
_SHORT_SECONDS = 150e-6


def time_in_turns(calls: dict[str, Timed]) -> tuple[dict[str, float], str]:
    """The median seconds of each call, and which clock gave them: "wall" or "device"."""
    seconds = {name: min(_wall_seconds(call, 3) for _ in range(2)) for name, call in calls.items()}
    if min(seconds.values()) >= _SHORT_SECONDS:
        repeats = {name: max(round(_ROUND_SECONDS / estimate), 3) for name, estimate in seconds.items()}
        rounds = [{name: _wall_seconds(call, repeats[name]) for name, call in calls.items()} for _ in range(_ROUNDS)]
        seconds = {name: statistics.median(times[name] for times in rounds) for name in calls}
    if min(seconds.values()) < _SHORT_SECONDS:
        return {name: sum(kernel_seconds(call).values()) for name, call in calls.items()}, "device"
    return seconds, "wall"


def kernel_seconds(call: Timed) -> dict[str, float]:
    """The GPU time of one call, by kernel."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    options.enable_hlo_proto = False  # It would save every program of every row that waits.
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            for _ in range(_PROFILED_CALLS):
                result = call()
            jax.block_until_ready(result)
        profile = jax.profiler.ProfileData.from_file(str(next(pathlib.Path(folder).rglob("*.xplane.pb"))))
    totals: dict[str, float] = {}
    lines = (line for plane in profile.planes if plane.name.startswith("/device:GPU") for line in plane.lines)
    for event in (event for line in lines if line.name.startswith("Stream") for event in line.events):
        totals[event.name] = totals.get(event.name, 0) + event.duration_ns * 1e-9 / _PROFILED_CALLS
    if not totals:
        raise RuntimeError("JAX's profiler recorded no GPU kernel; it needs CUPTI")
    return totals


def _wall_seconds(call: Timed, repeats: int) -> float:
    jax.block_until_ready(call())
    start = time.perf_counter()
    for _ in range(repeats):
        result = call()
    jax.block_until_ready(result)
    return (time.perf_counter() - start) / repeats
