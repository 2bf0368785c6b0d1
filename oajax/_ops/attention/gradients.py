"""Attention's `custom_vjp`, and its tangent."""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array

from oajax._ops.attention import fallbacks
from oajax._ops.attention.captured_gradients import CapturedGradient
from oajax._ops.attention.derivatives import Derivatives, Point, tangent_obstacle
from oajax._ops.attention.masking.segments import with_id_ranges
from oajax._ops.attention.masking.tile_maps import find_tile_maps
from oajax._ops.attention.operands import Cotangents, Directions, Gradients, Inputs, Options, Outputs
from oajax._ops.attention.passes import BiasGradient, Forward
from oajax._ops.attention.planning.portable_backward import ONE_TILE
from oajax._ops.residuals import Residual
from oajax._ops.sums import gradients_like
from oajax._runtime import Target, call, differentiable, push_through
from oajax._runtime.primitive import tangents_in_jnp

LseUse = Literal["constant", "differentiable"] | None


def _primal(options: Options, target: Target, lse_use: LseUse, inputs: Inputs) -> tuple[Array, Array | None]:
    outputs = call(Forward(options), target, inputs.nbatch, with_summaries(options, target, inputs))
    return _public(options, lse_use, inputs, outputs)


def _forward(options: Options, target: Target, lse_use: LseUse, inputs: Inputs) -> tuple[Any, Any]:
    inputs = with_summaries(options, target, inputs, for_gradient=True)
    keys = inputs.key.shape[-3]
    forward = Forward(options, with_anchors=True, with_remainders=isinstance(keys, int) and keys > ONE_TILE)
    outputs = Residual.ATTENTION.tag(call(forward, target, inputs.nbatch, inputs))
    return _public(options, lse_use, inputs, outputs), (inputs, outputs)


def with_summaries(options: Options, target: Target, inputs: Inputs, *, for_gradient: bool = False) -> Inputs:
    """Adds what the kernels skip tiles by."""
    inputs = with_id_ranges(inputs)
    maps = find_tile_maps(options, target, inputs, inputs.key.shape[-3], for_gradient=for_gradient)
    mask_tiles, mask_fn_tiles = Residual.ATTENTION.tag(maps)
    return inputs._replace(mask_tiles=mask_tiles, mask_fn_tiles=mask_fn_tiles)


def _public(options: Options, lse_use: LseUse, inputs: Inputs, outputs: Outputs) -> tuple[Array, Array | None]:
    return outputs.out, None if lse_use is None else fallbacks.log_sum_exp(options, inputs, outputs.statistics)


def _backward(
    options: Options, target: Target, lse_use: LseUse, saved: Any, of_results: tuple[Array, Array]
) -> tuple[Inputs]:
    inputs, outputs = saved
    dout, dlse = of_results
    cotangents = Cotangents(dout=dout, dlse=fallbacks.pack_rows(dlse, inputs) if lse_use == "differentiable" else None)
    return (gradients_like(inputs, input_gradients(options, target, inputs, outputs, cotangents)),)


def input_gradients(
    options: Options, target: Target, inputs: Inputs, outputs: Outputs, cotangents: Cotangents
) -> Inputs:
    """That of an input which the batch shares may still have a term for each sequence."""
    found = Derivatives(options, target).backward(Point(inputs, outputs), cotangents)
    gradients = Inputs(query=found.dquery, key=found.dkey, value=found.dvalue)
    earlier = Gradients(row_terms=found.row_terms)
    if options.learns_in_score_fn:
        of_captured, earlier = call(CapturedGradient(options), target, 0, inputs, earlier, cotangents)
        gradients = gradients._replace(score_fn=of_captured)
    if inputs.bias is not None:
        # From the first axis along which the bias is shared, the kernel sums over core axes.
        sizes = zip(inputs.bias.shape, cotangents.dout.shape[: inputs.nbatch], strict=False)
        own = next((axis for axis, (size, whole) in enumerate(sizes) if size != whole), inputs.nbatch)
        of_bias = call(BiasGradient(options), target, own, inputs, earlier, cotangents)
        gradients = gradients._replace(bias=of_bias.dbias)
    if inputs.scale is not None:
        gradients = gradients._replace(scale=found.dscale.sum((-3, -2, -1)))
    if inputs.sinks is not None:
        gradients = gradients._replace(sinks=_sinks_gradient(inputs.sinks, found))
    return gradients


def _sinks_gradient(sinks: Array, found: Gradients) -> Array:
    shift, log_total, delta = (fallbacks.unpack_rows(found.row_terms[..., column]) for column in range(3))
    weight = jnp.exp(sinks[..., None, :] - shift) * jnp.exp2(-log_total)
    return -(weight * delta).sum(-2)


def _tangent(options: Options, target: Target, lse_use: LseUse, saved: Any, tangents: Inputs) -> Any:
    at = inputs, outputs = Point(*saved)
    if reason := tangent_obstacle(tangents):
        pushed = tangents_in_jnp(Forward(options), inputs.nbatch, (inputs,), (tangents,), reason)
        return push_through(functools.partial(_public, options, lse_use, inputs), (outputs,), (pushed,))
    if not jax.tree.leaves(tangents[:3]):  # What a mask_fn reads changes nothing.
        return None
    out, lse, _ = Derivatives(options, target).tangent(at, Directions(*tangents[:3]))
    return out, None if lse_use is None else fallbacks.unpack_rows(lse)


attend = differentiable(_forward, _backward, static=3, primal=_primal, tangent=_tangent)
