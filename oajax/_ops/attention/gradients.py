"""Attention's `custom_vjp`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from oajax._ops.attention import twins
from oajax._ops.attention.arguments import Inputs, Options
from oajax._ops.attention.kernels import Backward, BiasGradient, Forward
from oajax._ops.sums import sum_to
from oajax._runtime import Target, call

RESIDUAL_NAME = "oajax_attention"


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def attend(options: Options, target: Target, differentiable_lse: bool, inputs: Inputs) -> tuple[Array, Array]:
    return _forward(options, target, differentiable_lse, inputs)[0]


def _forward(options: Options, target: Target, _: bool, inputs: Inputs) -> tuple[tuple[Array, Array], Any]:
    results = call(Forward(options), target, inputs.query.ndim - 3, inputs)
    out, statistics = (checkpoint_name(result, RESIDUAL_NAME) for result in results)
    return (out, twins.log_sum_exp(options, inputs, statistics)), (inputs, out, statistics)


def _backward(
    options: Options, target: Target, differentiable_lse: bool, saved: Any, cotangents: tuple[Array, Array]
) -> tuple[Inputs]:
    inputs, out, statistics = saved
    nbatch = inputs.query.ndim - 3
    dout, dlse = cotangents[0], twins.pack_rows(cotangents[1], inputs) if differentiable_lse else None
    dquery, dkey, dvalue, terms = call(Backward(options), target, nbatch, inputs, out, statistics, dout, dlse)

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
    return (Inputs(dquery, dkey, dvalue, dbias, None, dscale, dsinks, *[None] * 5),)


attend.defvjp(_forward, _backward)
