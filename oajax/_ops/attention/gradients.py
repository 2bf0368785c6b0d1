"""Attention's `custom_vjp`."""

import dataclasses
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array

from oajax._ops.attention import fallbacks
from oajax._ops.attention.captured_gradients import CapturedGradient
from oajax._ops.attention.masking.segments import with_id_ranges
from oajax._ops.attention.masking.tile_maps import find_tile_maps
from oajax._ops.attention.operands import Cotangents, Gradients, Inputs, Options, Outputs, PairFunction
from oajax._ops.attention.passes import Backward, BiasGradient, Forward
from oajax._ops.attention.planning.portable_backward import ONE_TILE
from oajax._ops.powers import exponent_of, power_of_two
from oajax._ops.residuals import Residual
from oajax._ops.sums import gradients_like
from oajax._runtime import Target, call, differentiable
from oajax.reference.attention import clear_padding
from oajax.reference.dropout import scale_of

LseUse = Literal["constant", "differentiable"] | None


def _primal(options: Options, target: Target, lse_use: LseUse, inputs: Inputs) -> tuple[Array, Array | None]:
    outputs = call(Forward(options), target, inputs.nbatch, _with_summaries(options, target, inputs))
    return _public(options, lse_use, inputs, outputs)


def _forward(options: Options, target: Target, lse_use: LseUse, inputs: Inputs) -> tuple[Any, Any]:
    inputs = _with_summaries(options, target, inputs, for_gradient=True)
    keys = inputs.key.shape[-3]
    forward = Forward(options, with_anchors=True, with_remainders=isinstance(keys, int) and keys > ONE_TILE)
    outputs = Residual.ATTENTION.tag(call(forward, target, inputs.nbatch, inputs))
    return _public(options, lse_use, inputs, outputs), (inputs, outputs)


def _with_summaries(options: Options, target: Target, inputs: Inputs, *, for_gradient: bool = False) -> Inputs:
    """Adds what the kernels skip tiles by."""
    inputs = with_id_ranges(inputs)
    maps = find_tile_maps(options, target, inputs, inputs.key.shape[-3], for_gradient=for_gradient)
    mask_tiles, mask_fn_tiles = Residual.ATTENTION.tag(maps)
    return inputs._replace(mask_tiles=mask_tiles, mask_fn_tiles=mask_fn_tiles)


def _public(options: Options, lse_use: LseUse, inputs: Inputs, outputs: Outputs) -> tuple[Array, Array | None]:
    return outputs.out, None if lse_use is None else fallbacks.log_sum_exp(options, inputs, outputs.statistics)


def dlogit_bounds(options: Options, inputs: Inputs, cotangents: Cotangents, largest: Array) -> Array:
    """`[..., K, T, G]`: a row's |dlogit| is at most `Σ |dout| max |value| / 2 + |dlse|`."""
    sizes = fallbacks.pack_rows(_finite_sizes(clear_padding(cotangents.dout, inputs.query_length)).sum(-1), inputs)
    bounds = sizes * largest[..., None, None] * (scale_of(options.dropout_threshold) / 2)
    if cotangents.dlse is not None:
        bounds += _finite_sizes(cotangents.dlse)
    return jax.lax.stop_gradient(bounds)


def float16_loss_scales(bounds: Array) -> Array:
    """A power of two for each key head, by which the kernels multiply dlogits before they round them to float16.

    It takes their bound to just below float16's largest value. A scaled loss then overflows only if a gradient does,
    and an unscaled one does not underflow.
    """
    highest = 15
    loss_scales = power_of_two(highest - exponent_of(jnp.maximum(bounds, 2.0**-64)))
    return loss_scales.min((-2, -1), initial=2.0 ** (highest + 63))  # Ending on the reduction saves XLA a launch.


def _loss_scales(options: Options, target: Target, inputs: Inputs, outputs: Outputs, cotangents: Cotangents) -> Array:
    largest = largest_value(fallbacks.keys_in_use(options, inputs, inputs.value))
    bounds = dlogit_bounds(options, inputs, cotangents, largest)
    if options.score_fn is not None and options.score_fn.with_log_slope is not None:
        # A dlogit is also at most its weight times four times the bound, and it is rounded with its slope.
        bounds *= 4 * _mean_slopes(options, target, *jax.lax.stop_gradient((inputs, outputs.statistics)))
    return float16_loss_scales(bounds)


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


def _finite_sizes(x: Array) -> Array:
    return jnp.where(jnp.isfinite(x), abs(x), 0).astype(jnp.float32)


def _backward(
    options: Options, target: Target, lse_use: LseUse, saved: Any, of_results: tuple[Array, Array]
) -> tuple[Inputs]:
    inputs, outputs = saved
    dout, dlse = of_results
    cotangents = Cotangents(dout=dout, dlse=fallbacks.pack_rows(dlse, inputs) if lse_use == "differentiable" else None)

    loss_scales = _loss_scales(options, target, inputs, outputs, cotangents) if dout.dtype == jnp.float16 else None
    found = call(
        Backward(options), target, inputs.nbatch, inputs._replace(loss_scales=loss_scales), outputs, cotangents
    )

    gradients = Inputs(query=found.dquery, key=found.dkey, value=found.dvalue)
    earlier = Gradients(row_terms=found.row_terms)
    if options.score_fn is not None and (options.score_fn.sides or options.score_fn.reads):
        of_captured, earlier = call(CapturedGradient(options), target, 0, inputs, earlier, cotangents)
        gradients = gradients._replace(score_fn=of_captured)
    if inputs.bias is not None:
        # From the first axis along which the bias is shared, the kernel sums over core axes.
        own = next(
            (axis for axis in range(inputs.nbatch) if inputs.bias.shape[axis] != dout.shape[axis]), inputs.nbatch
        )
        of_bias = call(BiasGradient(options), target, own, inputs, earlier, cotangents)
        gradients = gradients._replace(bias=of_bias.dbias)
    if inputs.scale is not None:
        gradients = gradients._replace(scale=scale_gradient(found))
    if inputs.sinks is not None:
        gradients = gradients._replace(sinks=_sinks_gradient(inputs.sinks, found))
    return (gradients_like(inputs, gradients),)


def scale_gradient(found: Gradients) -> Array:
    return found.row_terms[..., 3].sum((-3, -2, -1))


def _sinks_gradient(sinks: Array, found: Gradients) -> Array:
    shift, log_total, delta = (fallbacks.unpack_rows(found.row_terms[..., column]) for column in range(3))
    weight = jnp.exp(sinks[..., None, :] - shift) * jnp.exp2(-log_total)
    return -(weight * delta).sum(-2)


attend = differentiable(_forward, _backward, static=3, primal=_primal)
