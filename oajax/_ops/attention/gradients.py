"""Attention's `custom_vjp`."""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from oajax._ops.attention import twins
from oajax._ops.attention.arguments import Cotangents, Inputs, Options, Outputs
from oajax._ops.attention.kernels import Backward, BiasGradient, Forward
from oajax._ops.attention.portable import ONE_TILE
from oajax._ops.sums import sum_to
from oajax._runtime import Target, call
from oajax.reference.attention import clear_padding

RESIDUAL_NAME = "oajax_attention"
LseUse = Literal["constant", "differentiable"] | None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def attend(options: Options, target: Target, lse_use: LseUse, inputs: Inputs) -> tuple[Array, Array | None]:
    outputs = call(Forward(options), target, inputs.query.ndim - 3, inputs)
    return _public(options, lse_use, inputs, outputs)


def _forward(options: Options, target: Target, lse_use: LseUse, inputs: Inputs) -> tuple[Any, Any]:
    keys = inputs.key.shape[-3]
    kernel = Forward(options, with_anchors=True, with_remainders=isinstance(keys, int) and keys > ONE_TILE)
    outputs = name_residuals(call(kernel, target, inputs.query.ndim - 3, inputs))
    return _public(options, lse_use, inputs, outputs), (inputs, outputs)


def _public(options: Options, lse_use: LseUse, inputs: Inputs, outputs: Outputs) -> tuple[Array, Array | None]:
    return outputs.out, None if lse_use is None else twins.log_sum_exp(options, inputs, outputs.statistics)


def name_residuals(outputs: Outputs) -> Outputs:
    return jax.tree.map(lambda x: checkpoint_name(x, RESIDUAL_NAME), outputs)


def float16_gains(inputs: Inputs, cotangents: Cotangents, largest: Array) -> Array:
    """A power of two for each key head, by which the kernels multiply dlogits before they round them to float16.

    It takes the bound `|dlogit| ≤ Σ |dout| max |value| / 2 + |dlse|` to just below float16's largest value. A scaled
    loss then overflows only if a gradient does, and an unscaled one does not underflow.
    """
    sizes = twins.pack_rows(_finite_sizes(clear_padding(cotangents.out, inputs.query_length)).sum(-1), inputs)
    bounds = sizes * largest[..., None, None] / 2
    if cotangents.lse is not None:
        bounds += _finite_sizes(cotangents.lse)
    exponent = jnp.frexp(jax.lax.stop_gradient(bounds).max((-2, -1), initial=2.0**-64))[1]
    return ((127 + 15 - exponent) << 23).view(jnp.float32)  # 2^(15 - exponent), exactly


def largest_value(value: Array) -> Array:
    """Of each key head."""
    return jax.lax.stop_gradient(_finite_sizes(value)).max((-3, -1), initial=0)


def _finite_sizes(x: Array) -> Array:
    return jnp.where(jnp.isfinite(x), abs(x), 0).astype(jnp.float32)


def _backward(
    options: Options, target: Target, lse_use: LseUse, saved: Any, of_results: tuple[Array, Array]
) -> tuple[Inputs]:
    inputs, outputs = saved
    out, nbatch = outputs.out, inputs.query.ndim - 3
    dout, dlse = of_results[0], twins.pack_rows(of_results[1], inputs) if lse_use == "differentiable" else None
    cotangents = Cotangents(dout, dlse)
    if out.dtype == jnp.float16:
        largest = largest_value(twins.keys_in_use(options, inputs, inputs.value))
        cotangents = cotangents._replace(gains=float16_gains(inputs, cotangents, largest))
    dquery, dkey, dvalue, terms = call(Backward(options), target, nbatch, inputs, outputs, cotangents)

    dbias = dscale = dsinks = None
    if inputs.bias is not None:
        # From the first axis along which the bias is shared, the kernel sums over core axes.
        own = next((axis for axis in range(nbatch) if inputs.bias.shape[axis] != out.shape[axis]), nbatch)
        dbias = call(BiasGradient(options), target, own, inputs, terms, dout, dlse)
    if inputs.scale is not None:
        dscale = sum_to(terms[..., 3].sum((-3, -2, -1)), inputs.scale)
    if inputs.sinks is not None:
        shift, log_total, delta = (twins.unpack_rows(terms[..., column]) for column in range(3))
        share = jnp.exp(inputs.sinks[..., None, :] - shift) * jnp.exp2(-log_total)
        dsinks = sum_to(-(share * delta).sum(-2), inputs.sinks)
    return (Inputs(dquery, dkey, dvalue, bias=dbias, scale=dscale, sinks=dsinks),)


attend.defvjp(_forward, _backward)
