"""One step of training."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import optax
from jax import Array

# XLA picks its own GEMMs by timing them, so two processes could round differently. Without the timing, its
# Triton GEMMs are several times slower than cuBLAS's.
REPRODUCIBLE_XLA = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


def training_step(loss: Callable[..., tuple[Array, Array]], optimizer: Any, options: Any = None) -> Any:
    """Maps the donated (parameters, optimizer state) and `windows [B, T + 1]` to the next, and the cross-entropy.

    `loss(parameters, windows)` gives what to minimise, and the cross-entropy.
    """

    @functools.partial(jax.jit, donate_argnums=0, compiler_options=options)
    def step(state: tuple[Any, Any], windows: Array) -> tuple[tuple[Any, Any], Array]:
        parameters, moments = state
        gradients, entropy = jax.grad(loss, has_aux=True)(parameters, windows)
        updates, moments = optimizer.update(gradients, moments, parameters)
        return (optax.apply_updates(parameters, updates), moments), entropy

    return step
