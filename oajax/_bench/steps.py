"""Checks and times the training steps of whole models."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from oajax._bench.measure import check, time_pass
from oajax._models.llama import Sizes

OPTIMIZER = optax.adamw(1e-4)


def start_and_windows(initialize: Callable[[Sizes], Any], sizes: Sizes) -> tuple[Callable[[], Any], Array]:
    def start() -> Any:
        parameters = initialize(sizes)
        return parameters, OPTIMIZER.init(parameters)

    tokens = np.random.default_rng(0).integers(sizes.vocabulary, size=(sizes.batch, sizes.length + 1))
    return start, jnp.asarray(tokens, jnp.int32)


def measure_steps(steps: dict[str, Any], start: Callable[[], Any], windows: Any) -> dict[str, Any]:
    """Each compiled step maps a donated state and `windows` to the next state and a loss. `start` makes a state."""
    memory = {who: step.memory_analysis() for who, step in steps.items()}
    peaks = {who: use.argument_size_in_bytes + use.temp_size_in_bytes for who, use in memory.items()}
    require_room(max(peaks.values()), jax.local_devices()[0].memory_stats())
    losses = {who: jax.block_until_ready(step(start(), windows)[1]) for who, step in steps.items()}
    for who, loss in losses.items():
        check(losses["oajax"], loss, f"the first loss, against {who}")

    shared = [start()]  # Two states would not fit beside a peer's temporaries.

    class TimedStep:
        def __init__(self, compiled: Any) -> None:
            self.compiled = compiled

        def __call__(self) -> Array:
            shared[0], loss = self.compiled(shared[0], windows)
            return loss

    return time_pass("step", {who: TimedStep(step) for who, step in steps.items()}) | {"peak_bytes": peaks}


def require_room(needed: int, memory_stats: dict[str, int] | None) -> None:
    """An allocator without a pool reports no limit."""
    limit = (memory_stats or {}).get("bytes_limit")
    if limit and needed > limit:
        raise SystemExit(
            f"oajax: this row needs {needed / 2**30:.1f} GiB, and JAX may use {limit / 2**30:.1f} GiB. "
            "Run it alone, with XLA_PYTHON_CLIENT_MEM_FRACTION=0.98, on a card of 80 GB"
        )
