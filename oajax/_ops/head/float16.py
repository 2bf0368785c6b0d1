"""Keeps the gradient of float16 logits within that dtype's range, whatever the size of each token's cotangent.

That gradient is the cotangent times a probability, so a mean over a few thousand tokens would round most of it to 0.
Each token's row is therefore scaled by a power of two of its own, which rounds nothing, and the GEMMs undo it.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from oajax._ops.powers import exponent_of, power_of_two
from oajax._ops.softmax.cross_entropy_passes import LossOptions, Measured
from oajax.reference._arrays import accumulator

# Small values are raised to 2^8, where a probability of 2^-22 still gives a normal number.
_RAISED_TO, _HIGHEST = 8, 15
_LARGEST_ENTROPY = 22  # of 2^31 classes


class LossScales(NamedTuple):
    """Powers of two. All but the last have one for each token."""

    of_cotangents: Array
    of_dx: Array  # undoes that
    of_x: Array  # in the weight's gradient, where it leaves all tokens with one scale
    of_dweight: Array  # undoes that scale


def loss_scales(
    options: LossOptions, x: Array, measured: Measured, temperature: Array | None, dloss: Array, dentropy: Array | None
) -> LossScales:
    """For one chunk. The cotangents of ignored tokens are 0."""
    peak, total = jnp.unstack(measured.summary, axis=-1)
    growth = 1 + 2 * options.z_loss * abs(peak + jnp.log(total)) if options.z_loss else 1
    of_entropy = 0 if dentropy is None else abs(dentropy)
    rate = 1 if temperature is None else 1 / temperature
    typical, bound = (abs(dloss) + of_entropy) * rate, (abs(dloss) * growth + of_entropy * _LARGEST_ENTROPY) * rate
    of_token = _shift(exponent_of(typical.astype(jnp.float32)), exponent_of(bound.astype(jnp.float32)))

    counts = abs(dloss) + of_entropy != 0
    sizes = jnp.where(counts, abs(x).max(-1).astype(jnp.float32) * power_of_two(-of_token), 0)
    largest = exponent_of(sizes.max())
    shared = _shift(largest, largest)
    of_token = jnp.where(counts, of_token, shared)  # This token did not count above, so its x must not grow.
    scales = map(power_of_two, (of_token, -of_token, shared - of_token, -shared))
    return LossScales(*(scale.astype(accumulator(x.dtype)) for scale in scales))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def rounded(dtype: DTypeLike, x: Array) -> Array:
    """To that dtype's values. The result stays wide, and so under ordinary autodiff do its cotangents."""
    return x.astype(dtype).astype(x.dtype)


rounded.defjvp(lambda dtype, primals, tangents: (rounded(dtype, *primals), tangents[0]))


def _shift(typical: Array, largest: Array) -> Array:
    """From the exponents of a typical value and of a bound, the exponent of their scale."""
    return jnp.clip(jnp.minimum(jnp.maximum(_RAISED_TO + 1 - typical, 0), _HIGHEST - largest), -126, 126)
