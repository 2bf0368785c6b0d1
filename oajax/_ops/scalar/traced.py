"""A traced function as a graph of array values, each of which knows the arguments that it depends on."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend import core

from oajax._ops.scalar.program import UntranslatableError, check_size
from oajax._runtime import unstable

CAPTURED = "a closed-over array"
VALUES_FOR_EACH_OPERATION = 16
"""Generous: most of the values that indexing makes need no operation in a kernel."""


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
    return _inline(program, arguments, itertools.count())


def _inline(program: Any, arguments: Sequence[Value], counter: Iterator[int]) -> list[Value]:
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
        check_size(next(counter), VALUES_FOR_EACH_OPERATION)
        inputs = tuple(map(read, equation.invars))
        if equation.primitive.name == "jit":
            known.update(zip(equation.outvars, _inline(equation.params["jaxpr"], inputs, counter), strict=True))
            continue
        depends_on = frozenset().union(*(x.depends_on for x in inputs))
        if equation.effects and (not equation.outvars or equation.primitive.name == "swap"):
            raise UntranslatableError(f"the side effect of the primitive {equation.primitive.name}")
        # Its rule need not be linear, so it must see each pair's own cotangent.
        if depends_on - {CAPTURED} and _has_custom_vjp(equation):
            raise UntranslatableError("a custom_vjp")
        for result, variable in enumerate(equation.outvars):
            known[variable] = Value(variable.aval, depends_on, equation=equation, inputs=inputs, result=result)
    return list(map(read, program.jaxpr.outvars))


def _has_custom_vjp(equation: Any) -> bool:
    inner = (x for jaxpr in core.jaxprs_in_params(equation.params) for x in jaxpr.eqns)
    return unstable.is_custom_vjp(equation) or any(map(_has_custom_vjp, inner))
