"""The loss scales that keep derivatives within float16's range."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jax import Array

from oajax._ops.attention import fallbacks
from oajax._ops.attention.operands import Cotangents, Directions, Inputs, Options, Outputs, PairFunction
from oajax._ops.attention.passes import Forward
from oajax._ops.powers import exponent_of, power_of_two
from oajax._runtime import Target, call
from oajax.reference.attention import clear_padding
from oajax.reference.dropout import scale_of


def dlogit_bounds(options: Options, inputs: Inputs, cotangents: Cotangents, largest: Array) -> Array:
    """`[..., K, T, G]`: a row's |dlogit| is at most `Σ |dout| max |value| / 2 + |dlse|`."""
    sizes = fallbacks.pack_rows(_finite_sizes(clear_padding(cotangents.dout, inputs.query_length)).sum(-1), inputs)
    bounds = sizes * largest[..., None, None] * (scale_of(options.dropout_threshold) / 2)
    if cotangents.dlse is not None:
        bounds += _finite_sizes(cotangents.dlse)
    return jax.lax.stop_gradient(bounds)


def scales_within(bounds: Array) -> Array:
    """A power of two for each key head, by which the kernels multiply dlogits before they round them to float16.

    It takes their bound to just below float16's largest value. A scaled loss then overflows only if a gradient does,
    and an unscaled one does not underflow.
    """
    highest = 15
    scales = power_of_two(highest - exponent_of(jnp.maximum(bounds, 2.0**-64)))
    return scales.min((-2, -1), initial=2.0 ** (highest + 63))  # Ending on the reduction saves XLA a launch.


def loss_scales(options: Options, target: Target, inputs: Inputs, outputs: Outputs, cotangents: Cotangents) -> Array:
    largest = largest_value(fallbacks.keys_in_use(options, inputs, inputs.value))
    if outputs.centres is not None:  # Other keys' values are known only by the output, which bounds a dlogit less well.
        largest = 4 * jnp.maximum(largest, _largest_of_groups(outputs.out, inputs))
    bounds = dlogit_bounds(options, inputs, cotangents, largest)
    if options.score_fn is not None and options.score_fn.with_log_slope is not None:
        # A dlogit is also at most its weight times four times the bound, and it is rounded with its slope.
        bounds *= 4 * _mean_slopes(options, target, *jax.lax.stop_gradient((inputs, outputs.statistics)))
    return scales_within(bounds)


def second_loss_scales(options: Options, inputs: Inputs, cotangents: Cotangents, directions: Directions) -> Array:
    """One scale serves the dlogits and their tangents, which kernels/attention/derivatives/second.cuh adds up."""

    def bounds_with(value: Array) -> Array:
        return dlogit_bounds(options, inputs, cotangents, largest_value(fallbacks.keys_in_use(options, inputs, value)))

    def largest_logit(query: Array, key: Array) -> Array:
        queries, keys = clear_padding(query, inputs.query_length), fallbacks.keys_in_use(options, inputs, key)
        of_rows, of_keys = (jnp.linalg.norm(jax.lax.stop_gradient(_finite_sizes(x)), axis=-1) for x in (queries, keys))
        return fallbacks.pack_rows(of_rows, inputs) * of_keys.max(-2, initial=0)[..., None, None]

    factors = (directions.query, inputs.key), (inputs.query, directions.key)
    of_logits = sum(largest_logit(query, key) for query, key in factors if query is not None and key is not None)
    scale = jax.lax.stop_gradient(inputs.scale)[..., None, None, None] if options.scale is None else options.scale
    of_values = 0 if directions.value is None else 4 * bounds_with(directions.value)
    return scales_within(bounds_with(inputs.value) * (1 + 8 * abs(scale) * of_logits) + of_values)


def direction_scales(options: Options, inputs: Inputs, directions: Directions) -> Array:
    """For a narrowed tangent. They take a head's largest direction to 16 or more, and leave room for its products."""
    sizes = [largest_value(fallbacks.keys_in_use(options, inputs, x)) for x in directions[1:] if x is not None]
    if directions.query is not None:
        sizes.append(_largest_of_groups(clear_padding(directions.query, inputs.query_length), inputs))
    return power_of_two(5 - exponent_of(functools.reduce(jnp.maximum, sizes)))


def _mean_slopes(options: Options, target: Target, inputs: Inputs, statistics: Array) -> Array:
    """Each row's `Σ weight |slope|`: the factor by which its sum of exponentials grows if scores gain `log |slope|`."""
    assert options.score_fn is not None and options.score_fn.with_log_slope is not None
    raised = dataclasses.replace(options, score_fn=PairFunction(options.score_fn.with_log_slope), dropout_threshold=0)
    inputs = inputs._replace(value=inputs.value[..., :8], sinks=None, dropout_seeds=None)
    own = call(Forward(raised), target, inputs.nbatch, inputs).statistics
    shift, log_total = jnp.unstack(own - statistics, axis=-1)
    return _finite_sizes(jnp.where(own[..., 1] == fallbacks.EMPTY, 0, jnp.exp(shift + log_total * math.log(2))))


def largest_value(value: Array) -> Array:
    """Of each key head."""
    return jax.lax.stop_gradient(_finite_sizes(value)).max((-3, -1), initial=0)


def _largest_of_groups(x: Array, inputs: Inputs) -> Array:
    """Of `[..., T, N, H]`, for each key head."""
    return largest_value(x).reshape(*x.shape[:-3], inputs.key.shape[-2], -1).max(-1)


def _finite_sizes(x: Array) -> Array:
    return jnp.where(jnp.isfinite(x), abs(x), 0).astype(jnp.float32)
