"""The head's two `custom_vjp`s, which are both sweeps.

A sum has one cotangent for all tokens. Its forward pass makes the gradients, and its backward pass only scales them:
three products. Losses for each token get their cotangents later, so their backward pass sweeps again: four products.
If the weight is frozen, the forward pass makes the gradient of x unweighted instead: two products.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from oajax._ops.head.problem import Head, Inputs, without_ignored
from oajax._ops.head.sweep import Objective, Sweep, Swept
from oajax._ops.residuals import Residual
from oajax._runtime import Target, call, differentiable, push_through
from oajax._runtime.linear_map import inexact_only
from oajax._runtime.primitive import NO_KERNEL, jnp_scope


def sum_of_losses(labels: Array, results: Any, _data: None, _closed: None) -> Array:
    return jnp.where(labels >= 0, results[0], 0).sum()


def _weighted(labels: Array, results: Any, cotangents: Any, _closed: None) -> Array:
    terms = jax.tree.map(lambda x, weight: (x * jnp.where(labels >= 0, weight, 0)).sum(), results, cotangents)
    return jax.tree.reduce(jnp.add, terms)


def _like(inputs: Inputs, dx: Array, dweight: Array, dtemperature: Array | None) -> Inputs:
    return Inputs(dx.astype(inputs.x.dtype), dweight.astype(inputs.weight.dtype), None, dtemperature)


def _each_forward(head: Head, target: Target, inputs: Inputs, *, is_frozen: bool = False) -> tuple[Any, Any]:
    makes_dx = is_frozen and not head.options.return_entropy
    swept = call(Sweep(head, sum_of_losses if makes_dx else None), target, 0, inputs)
    *results, dx = Residual.SOFTMAX.tag(swept[:3])
    return tuple(results), (inputs, dx)


def _each_forward_for(tangents: Inputs) -> Any:
    return functools.partial(_each_forward, is_frozen=tangents.weight is None and tangents.temperature is None)


def _each_backward(head: Head, target: Target, saved: Any, cotangents: Any) -> tuple[Inputs]:
    inputs, unweighted = saved
    swept = call(Sweep(head, _weighted), target, 0, inputs._replace(data=cotangents))
    if unweighted is not None:
        swept = swept._replace(dx=unweighted * without_ignored(cotangents[0][..., None], inputs.labels))
    return (_like(inputs, *swept[2:]),)


def _each_tangent(head: Head, _target: Target, saved: Any, tangents: Inputs) -> Any:
    with jnp_scope(f"{Sweep.name}'s tangent", NO_KERNEL):
        return push_through(head.in_jnp, saved[0][:4], tangents[:4])


def _total_forward(head: Head, target: Target, objective: Objective, inputs: Inputs) -> tuple[Any, Any]:
    swept = Residual.SOFTMAX.tag(call(Sweep(head, objective), target, 0, inputs))
    total = objective(inputs.labels, swept[:2], inputs.data, inputs.closed)
    x, weight = (jnp.zeros((0,), factor.dtype) for factor in inputs[:2])  # Only their dtypes are needed.
    return (total, jax.lax.stop_gradient(swept[:2])), (swept, inputs._replace(x=x, weight=weight))


def _total_backward(
    _head: Head, _target: Target, objective: Objective, saved: tuple[Swept, Inputs], cotangents: Any
) -> Any:
    (swept, inputs), dtotal = saved, cotangents[0]
    _, pull = jax.vjp(functools.partial(objective, inputs.labels, swept[:2]), inputs.data, inputs.closed)
    ddata, dclosed = inexact_only(pull(dtotal))
    gradients = jax.tree.map(lambda x: x * dtotal.astype(x.dtype), swept[2:])
    return (_like(inputs, *gradients)._replace(data=ddata, closed=dclosed),)


each_token = differentiable(
    _each_forward, _each_backward, static=2, tangent=_each_tangent, forward_for=_each_forward_for
)
"""`(head, target, inputs)` gives each token's loss and entropy."""

total = differentiable(_total_forward, _total_backward, static=3)
"""`(head, target, objective, inputs)` gives the objective's sum, and those two without a gradient."""
