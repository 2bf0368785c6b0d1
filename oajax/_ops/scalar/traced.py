"""A traced function as a graph of array values, each of which knows the arguments that it depends on."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core

from oajax._ops.sums import take_reproducibly
from oajax._runtime import unstable

CAPTURED = "a closed-over array"


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """An argument, a constant, or one result of an equation."""

    type: Any
    depends_on: frozenset[str]  # the names of arguments, and CAPTURED
    argument: str | None = None
    constant: Any = None
    equation: Any = None
    inputs: tuple["Value", ...] = ()
    result: int = 0

    @classmethod
    def of_argument(cls, name: str, type: Any) -> "Value":
        return cls(type, frozenset([name]), argument=name)

    @property
    def primitive(self) -> str | None:
        return self.equation and self.equation.primitive.name


def inline(program: Any, arguments: Sequence[Value]) -> list[Value]:
    """The results of a closed jaxpr. Calls of jitted functions leave no trace."""
    known: dict[Any, Value] = dict(zip(program.jaxpr.invars, arguments, strict=True))
    for variable, constant in zip(program.jaxpr.constvars, program.consts, strict=True):
        known[variable] = Value(variable.aval, frozenset([CAPTURED]), constant=constant)

    def read(atom: Any) -> Value:
        if isinstance(atom, core.Literal):
            constant = unstable.value_of_literal(atom)
            depends_on = frozenset([CAPTURED] if constant.shape else [])
            return Value(atom.aval, depends_on, constant=constant)
        return known[atom]

    for equation in program.jaxpr.eqns:
        inputs = tuple(map(read, equation.invars))
        if equation.primitive.name == "jit":
            known.update(zip(equation.outvars, inline(equation.params["jaxpr"], inputs), strict=True))
            continue
        depends_on = frozenset().union(*(x.depends_on for x in inputs))
        for result, variable in enumerate(equation.outvars):
            known[variable] = Value(variable.aval, depends_on, equation=equation, inputs=inputs, result=result)
    return list(map(read, program.jaxpr.outvars))


def evaluator(ranges: Mapping[str, Array]) -> Callable[[Value], Array]:
    """Computes values for every combination of these arguments' values.

    A result has one leading axis for each argument that it depends on, in the order of `ranges`.
    """

    @functools.cache
    def evaluate(value: Value) -> Array:
        if value.equation is None:
            return value.constant if value.argument is None else ranges[value.argument]
        inputs = list(map(evaluate, value.inputs))
        apply: Callable[..., Array] = functools.partial(_apply, value)
        for name in reversed([name for name in ranges if name in value.depends_on]):
            apply = jax.vmap(apply, tuple(0 if name in x.depends_on else None for x in value.inputs))
        if value.primitive not in ("gather", "dynamic_slice") or not jnp.issubdtype(value.type.dtype, jnp.floating):
            return apply(*inputs)
        first, *others = inputs
        # The gradient of a gather is a scatter, whose sums have no fixed order on a GPU.
        places = jnp.zeros_like(first, jnp.int32) + jnp.arange(first.size, dtype=jnp.int32).reshape(first.shape)
        places = apply(places, *others)
        filled = apply(jax.lax.stop_gradient(first), *others)
        return jnp.where(places < 0, filled, take_reproducibly(first.ravel(), jnp.maximum(places, 0)))

    return evaluate


def _apply(value: Value, *inputs: Array) -> Array:
    finds_places = value.primitive == "gather" and inputs[0].dtype != value.type.dtype
    return unstable.apply_equation(value.equation, inputs, **({"fill_value": -1} if finds_places else {}))[value.result]
