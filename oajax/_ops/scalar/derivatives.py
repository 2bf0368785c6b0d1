"""Partial derivatives of a translated function. JAX supplies the rule of each step."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from oajax._ops.scalar.program import ARGUMENT, SIDE, TABLE, Node
from oajax._ops.scalar.translate import Translation
from oajax._ops.scalar.walks import in_order


def partial_derivatives(translation: Translation, output: Node) -> dict[Node, Node]:
    """With respect to each float argument, side and table entry that `output` depends on."""

    def inputs_of(node: Node) -> Sequence[Node]:
        return translation.custom_calls[node].inputs if node in translation.custom_calls else node.inputs

    nodes = in_order([output], inputs_of)
    leaves = {node for node in nodes if node.is_float and node.operation in (ARGUMENT, SIDE, TABLE)}
    varying = set(leaves)
    for node in nodes:
        if node.is_float and varying.intersection(inputs_of(node)):
            varying.add(node)

    partials = {output: translation.literal(1, output.dtype)} if output in varying else {}
    for node in reversed(nodes):
        if node in leaves or node not in partials:
            continue
        inputs = inputs_of(node)
        wanted = tuple(place for place, x in enumerate(inputs) if x in varying)
        if custom := translation.custom_calls.get(node):
            pullback = _pullback(custom.function, custom.types, wanted)
        else:
            pullback = _primitives_pullback(
                node.operation, node.detail, tuple(x.dtype for x in (node, *inputs)), wanted
            )
        terms = translation.call(pullback, (partials[node], *inputs))
        for place, term in zip(wanted, terms, strict=True):
            x, added = inputs[place], term()
            if added.literal != 0:  # As in JAX, nothing passes `floor` or `stop_gradient`, not even 0 times infinity.
                partials[x] = translation.apply(jax.lax.add, partials[x], added) if x in partials else added
    return {node: partials[node] for node in nodes if node in leaves and node in partials}


@functools.cache
def _primitives_pullback(primitive: Any, parameters: Any, dtypes: tuple[np.dtype, ...], wanted: tuple[int, ...]) -> Any:
    types = [jax.ShapeDtypeStruct((), dtype) for dtype in dtypes]
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return _pullback(functools.partial(primitive.bind, **dict(parameters)), types, wanted)


def _pullback(function: Callable[..., Any], types: Sequence[Any], wanted: tuple[int, ...]) -> Any:
    """A closed jaxpr from the result's cotangent and the inputs to the cotangents of the `wanted` inputs."""

    def pull(cotangent: Any, *inputs: Any) -> Any:
        def of_wanted(*varied: Any) -> Any:
            replaced = dict(zip(wanted, varied, strict=True))
            return function(*(replaced.get(place, x) for place, x in enumerate(inputs)))

        return jax.vjp(of_wanted, *(inputs[place] for place in wanted))[1](cotangent)

    return jax.make_jaxpr(pull)(*types)
