"""Exact powers of two in float32, read from its bits. `jnp.frexp` would lose an Explicit mesh's sharding."""

import jax.numpy as jnp
from jax import Array


def exponent_of(x: Array) -> Array:
    """The least e with |x| < 2^e. It is 0 for 0, subnormals, inf and NaN."""
    field = (x.view(jnp.int32) >> 23) & 255
    return jnp.where((field == 0) | (field == 255), 0, field - 126)


def power_of_two(exponent: Array) -> Array:
    return ((127 + jnp.clip(exponent, -126, 127)) << 23).view(jnp.float32)
