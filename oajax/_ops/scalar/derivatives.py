"""Partial derivatives of a translated function. JAX supplies the rule of each step."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax

from oajax._ops.scalar.program import ARGUMENT, SIDE, TABLE, Node, in_order
from oajax._ops.scalar.translate import Translation
from oajax._runtime import unstable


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
        wanted = [place for place, x in enumerate(inputs) if x in varying]
        terms = translation.call(_pullback(translation, node, wanted), (partials[node], *inputs))
        for place, term in zip(wanted, terms, strict=True):
            x = inputs[place]
            partials[x] = translation.apply(jax.lax.add, partials[x], term()) if x in partials else term()
    return {node: partials[node] for node in nodes if node in leaves and node in partials}


def largest_size(node: Node) -> float:
    """A bound on |node| that holds for all arguments. It is infinite unless the node is made of literals."""
    sizes = list(map(largest_size, node.inputs[1:] if node.operation is jax.lax.select_n_p else node.inputs))
    if node.literal is not None:
        return abs(float(node.literal))
    if node.operation is jax.lax.div_p and node.inputs[1].literal:
        return sizes[0] / sizes[1]
    rules: dict[str, Callable[[list[float]], float]] = {"add": sum, "add_any": sum, "sub": sum, "mul": math.prod}
    rules |= dict.fromkeys(("convert_element_type", "copy", "neg", "select_n"), max)
    if node.dtype == bool:
        return 1
    return rules.get(getattr(node.operation, "name", ""), lambda _: math.inf)(sizes)


def _pullback(translation: Translation, node: Node, wanted: list[int]) -> Any:
    """A closed jaxpr from the node's cotangent and its inputs to the cotangents of the `wanted` inputs."""
    if node in translation.custom_calls:
        value = translation.custom_calls[node].value
        types = [value.type, *(x.type for x in value.inputs)]

        def apply(*inputs: Any) -> Any:
            return unstable.apply_equation(value.equation, inputs)[value.result]
    else:
        types = [jax.ShapeDtypeStruct((), x.dtype) for x in (node, *node.inputs)]
        apply = functools.partial(node.operation.bind, **dict(node.detail))

    def pull(cotangent: Any, *inputs: Any) -> Any:
        def of_wanted(*varied: Any) -> Any:
            replaced = dict(zip(wanted, varied, strict=True))
            return apply(*(replaced.get(place, x) for place, x in enumerate(inputs)))

        return jax.vjp(of_wanted, *(inputs[place] for place in wanted))[1](cotangent)

    return jax.make_jaxpr(pull)(*types)
