"""The derivatives of attention's passes, where kernels compute them.

With x for the query, the key and the value, the three first-order passes differentiate into each other and into one
more:

| Pass | Its derivative in | Forward mode | Reverse mode |
|---|---|---|---|
| `Forward` | x | `Tangent` | `Backward` |
| `Tangent` | its directions | `Tangent` | `Backward` |
| `Tangent` | x | jnp | `SecondDerivative` |
| `Backward` | its cotangents | `Backward` | `Tangent` |
| `Backward` | x | `SecondDerivative` | `SecondDerivative` |

A pass's operands include the forward pass's outputs. These rules count them as functions of x, and so ignore their
tangents.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from oajax._ops.attention import fallbacks, float16
from oajax._ops.attention.operands import Cotangents, Directions, Gradients, Inputs, Options, Outputs, Tangents
from oajax._ops.attention.passes import Backward, Forward, SecondDerivative, Tangent
from oajax._ops.attention.planning.derivatives import WIDEST_SECOND_DERIVATIVE
from oajax._ops.sums import add_tangents
from oajax._runtime import Target, call, push_through
from oajax._runtime.linear_map import linear_map
from oajax._runtime.primitive import Linearization, push_forward

# Beyond this H + Hv, a float32 tile of each operand and of each tangent is more than the smallest card holds.
_WIDEST_FLOAT32_TANGENT = 448


class Point(NamedTuple):
    """Where a derivative is taken."""

    inputs: Inputs
    outputs: Outputs


@dataclasses.dataclass(frozen=True)
class Derivatives:
    """In directions and in cotangents, None is zero."""

    options: Options
    target: Target

    def tangent(self, at: Point, directions: Directions) -> Tangents:
        inputs, outputs = at = self._with_remainders(at)
        width = inputs.key.shape[-1] + inputs.value.shape[-1]
        is_wide = inputs.query.dtype == jnp.float32 and isinstance(width, int) and width > _WIDEST_FLOAT32_TANGENT
        if is_wide and all(x is not None for x in directions):
            parts = directions._replace(value=None), Directions(None, None, directions.value)
            return add_tangents(*(self.tangent(at, part) for part in parts))
        if self.options.is_narrowed:
            inputs = inputs._replace(loss_scales=float16.direction_scales(self.options, inputs, directions))
        return call(Tangent(self.options), self.target, inputs.nbatch, inputs, outputs, directions)

    def backward(self, at: Point, cotangents: Cotangents) -> Gradients:
        inputs, cotangents = at.inputs, _with_dout(at, cotangents)
        if inputs.query.dtype == jnp.float16:
            inputs = inputs._replace(loss_scales=float16.loss_scales(self.options, self.target, *at, cotangents))
        return call(Backward(self.options), self.target, inputs.nbatch, inputs, at.outputs, cotangents)

    def second(self, at: Point, cotangents: Cotangents, directions: Directions, known: Any = None) -> Directions:
        """`known` are the tangents along these directions."""
        inputs, outputs = at = self._with_remainders(at)
        cotangents, tangents = _with_dout(at, cotangents), known or self.tangent(at, directions)
        if inputs.query.dtype == jnp.float16:
            scales = float16.second_loss_scales(self.options, inputs, cotangents, directions)
            inputs = inputs._replace(loss_scales=scales)
        operands = inputs, outputs, directions, tangents, cotangents
        return _of_qkv(call(SecondDerivative(self.options), self.target, inputs.nbatch, *operands))

    def linear_tangent(self, at: Point, directions: Directions, like: Tangents) -> Tangents | None:
        """`tangent`, in a form that JAX can transpose."""

        def pull(at: Point, cotangents: Tangents) -> Directions:
            return _of_qkv(self.backward(at, _as_cotangents(cotangents)))

        return linear_map(self.tangent, pull, at, directions, like)

    def _with_remainders(self, at: Point) -> Point:
        """A call with few keys saves none, because its backward pass needs none."""
        inputs, outputs = at
        if outputs.remainders is not None or outputs.out.dtype.itemsize > 2:
            return at
        forward = Forward(self.options, with_anchors=True, with_remainders=True)
        return Point(inputs, call(forward, self.target, inputs.nbatch, inputs))


def tangent_obstacle(tangents: Inputs) -> str | None:
    names = [name for name in ("bias", "scale", "sinks", "score_fn") if jax.tree.leaves(getattr(tangents, name))]
    return f"they take tangents of the query, key and value, not of {' or '.join(names)}" if names else None


def _second_obstacle(options: Options, inputs: Inputs, tangents: Inputs) -> str | None:
    dims = inputs.key.shape[-1], inputs.value.shape[-1]
    if not jax.tree.leaves(tangents[:3]):
        return tangent_obstacle(tangents)
    if options.softcap is not None or (options.score_fn is not None and options.score_fn.has_slope):
        return "they take no softcap, and only a score_fn that adds to the logit"
    if any(isinstance(dim, int) and dim > WIDEST_SECOND_DERIVATIVE for dim in dims):
        return f"they serve head dims up to {WIDEST_SECOND_DERIVATIVE}, got H = {dims[0]} and Hv = {dims[1]}"
    return tangent_obstacle(tangents)


@push_forward.register
def _of_forward(op_pass: Forward, call: Linearization) -> Outputs | None:
    (inputs,), (tangents,), outputs = call.operands, call.tangents, call.results
    if not op_pass.with_anchors:  # JAX's partial evaluation may inline a call without its rules.
        return call.in_jnp("JAX has dropped the call's custom_vjp")
    if reason := tangent_obstacle(tangents):
        return call.in_jnp(reason)
    like = Tangents(outputs.out, outputs.statistics[..., 1])
    pushed = Derivatives(op_pass.options, call.target).linear_tangent(Point(inputs, outputs), _of_qkv(tangents), like)
    if pushed is None:
        return None
    return Outputs(pushed.out, jnp.stack([jnp.zeros_like(pushed.lse), pushed.lse / math.log(2)], -1))


@push_forward.register
def _of_tangent(op_pass: Tangent, call: Linearization) -> Tangents | None:
    (inputs, outputs, directions), (of_inputs, _, of_directions) = call.operands, call.tangents
    if reason := _second_obstacle(op_pass.options, inputs, of_inputs):
        return call.in_jnp(reason)
    derivatives, at = Derivatives(op_pass.options, call.target), Point(inputs._replace(loss_scales=None), outputs)

    def push(saved: tuple[Point, Directions, Tangents], of_qkv: Directions) -> Tangents:
        at, directions, results = saved
        of_point = Linearization(call.call, (*at, directions), (Inputs(*of_qkv), None, None), results)
        return of_point.in_jnp("no kernel computes a tangent of a tangent")

    def pull(saved: tuple[Point, Directions, Tangents], cotangents: Tangents) -> Directions:
        at, directions, results = saved
        return derivatives.second(at, _as_cotangents(cotangents), directions, results)

    through_point = linear_map(push, pull, (at, directions, call.results), _of_qkv(of_inputs), call.results)
    return add_tangents(through_point, derivatives.linear_tangent(at, of_directions, call.results))


@push_forward.register
def _of_backward(op_pass: Backward, call: Linearization) -> Gradients:
    (inputs, outputs, cotangents), (of_inputs, of_outputs, of_cotangents) = call.operands, call.tangents
    if outputs.centres is not None:
        return call.in_jnp("they take no shard of a ring")
    if inputs.scale is not None:
        return call.in_jnp("they take no traced scale")
    if reason := _second_obstacle(op_pass.options, inputs, of_inputs):
        return call.in_jnp(reason)
    derivatives, like = Derivatives(op_pass.options, call.target), _of_qkv(call.results)
    at = Point(inputs._replace(loss_scales=None), outputs)

    def second(saved: tuple[Point, Cotangents], directions: Directions) -> Directions:
        return derivatives.second(*saved, directions)

    def push(at: Point, cotangents: Cotangents) -> Directions:
        return _of_qkv(derivatives.backward(at, cotangents))

    def pull(at: Point, directions: Directions) -> Cotangents:
        return _as_cotangents(derivatives.tangent(at, directions))

    through_point = linear_map(second, second, (at, cotangents), _of_qkv(of_inputs), like)
    through_cotangents = linear_map(push, pull, at, of_cotangents, like)
    terms = push_through(fallbacks.row_terms, call.operands, (None, of_outputs, of_cotangents))
    dquery, dkey, dvalue = add_tangents(through_point, through_cotangents) or (None,) * 3
    return Gradients(dquery, dkey, dvalue, row_terms=terms + jnp.zeros_like(call.results.row_terms))


def _of_qkv(arrays: Inputs | Gradients) -> Directions:
    return Directions(*arrays[:3])


def _as_cotangents(tangents: Tangents) -> Cotangents:
    return Cotangents(tangents.out, tangents.lse)


def _with_dout(at: Point, cotangents: Cotangents) -> Cotangents:
    return cotangents if cotangents.dout is not None else cotangents._replace(dout=jnp.zeros_like(at.outputs.out))
