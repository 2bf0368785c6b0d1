"""Keeps the gradient of float16 logits within that dtype's range, whatever the size of each token's cotangent.

That gradient is the cotangent times a probability, so a mean over a few thousand tokens would round most of it to 0.
Each token's row is therefore scaled by a power of two of its own, which rounds nothing, and the GEMMs undo it.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from oajax._ops.powers import exponent_of, power_of_two
from oajax._ops.softmax.cross_entropy import LossOptions

# Small values are raised to 2^8, where a probability of 2^-22 still gives a normal number.
_RAISED_TO, _HIGHEST = 8, 15
_LARGEST = float(jnp.finfo(jnp.float16).max)


class LossScales(NamedTuple):
    """Float32 powers of two. All but the last have one for each token."""

    of_dloss: Array
    of_dx: Array  # undoes `of_dloss`
    of_x: Array  # in the weight's gradient, where it leaves all tokens with one scale
    of_dweight: Array  # undoes that scale


def loss_scales(options: LossOptions, x: Array, matrix: Array, dloss: Array) -> LossScales:
    """`x` is 0 for ignored tokens."""
    x, matrix, dloss = (jax.lax.stop_gradient(array).astype(jnp.float32) for array in (x, matrix, dloss))
    of_dloss = _shift(exponent_of(dloss), exponent_of(dloss) + exponent_of(_largest_dlogit(options, x, matrix)))
    sizes = jnp.where(dloss == 0, 0, abs(x).max(-1, initial=0) * power_of_two(-of_dloss))
    largest = exponent_of(sizes.max(initial=0))
    shared = _shift(largest, largest)
    of_dloss = jnp.where(dloss == 0, shared, of_dloss)  # This token did not count above, so its x must not grow.
    return LossScales(*map(power_of_two, (of_dloss, -of_dloss, shared - of_dloss, -shared)))


@jax.custom_jvp
def rounded(x: Array) -> Array:
    """To float16's values. The result stays float32, and so under ordinary autodiff do its cotangents."""
    return x.astype(jnp.float16).astype(jnp.float32)


rounded.defjvps(lambda tangent, _result, _x: tangent)


def _largest_dlogit(options: LossOptions, x: Array, matrix: Array) -> Array:
    """For a cotangent of 1. It is `1 + 2 z_loss |lse|`, and no logit exceeds the product of its factors' norms."""
    if not options.z_loss:
        return jnp.ones((), jnp.float32)
    logit = jnp.linalg.norm(x, axis=-1) * jnp.linalg.norm(matrix, axis=0).max(initial=0)
    lse = jnp.fmin(logit, min(options.softcap or _LARGEST, _LARGEST)) + math.log(2**31)
    return 1 + 2 * options.z_loss * lse


def _shift(typical: Array, largest: Array) -> Array:
    """From the exponents of a typical value and of a bound, the exponent of their scale."""
    return jnp.clip(jnp.minimum(jnp.maximum(_RAISED_TO + 1 - typical, 0), _HIGHEST - largest), -126, 126)
