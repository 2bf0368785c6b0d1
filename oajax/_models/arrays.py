"""Random weights and inputs."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def normal(seed: int, shape: tuple[int, ...], dtype: Any = jnp.float32) -> Array:
    return _normal(seed, shape, jnp.dtype(dtype))  # Each way to spell a dtype would compile again.


@functools.partial(jax.jit, static_argnums=(1, 2))
def _normal(seed: int, shape: tuple[int, ...], dtype: Any) -> Array:
    return jax.random.normal(jax.random.key(seed, impl="rbg"), shape).astype(dtype)
