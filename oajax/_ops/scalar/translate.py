"""Divides a traced function between a kernel and XLA.

Some arguments, such as a logit, are known only in the kernel. All that depends on one of them becomes scalar
instructions. XLA can compute the rest beforehand, with any primitive: a scalar of it is a side, and an array that the
kernel indexes is a table.
"""

import functools
import itertools
import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from oajax._ops.scalar import cuda
from oajax._ops.scalar.indexing import Index, Indexing
from oajax._ops.scalar.program import ARGUMENT, SIDE, TABLE, Node, UntranslatableError, check_size
from oajax._ops.scalar.traced import CAPTURED, VALUES_FOR_EACH_OPERATION, Value, inline
from oajax._ops.scalar.walks import Memoized
from oajax._runtime import unstable

# They change a value's type or its name, and not the value.
_IDENTITIES = {"copy", "device_put", "name", "pvary", "reshard", "sharding_constraint", "stage"}
_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "reduce_and": jax.lax.bitwise_and,
    "reduce_or": jax.lax.bitwise_or,
    "reduce_max": jax.lax.max,
    "reduce_min": jax.lax.min,
    "reduce_sum": jax.lax.add,
}
_MOST_REDUCED = 32


class CustomCall(NamedTuple):
    """Stands for instructions whose own derivative is not the right one. That of `function`, on scalars, is."""

    function: Callable[..., Any]
    inputs: tuple[Node, ...]
    types: list[Any]  # of its result, and then of its inputs


class Translation(Indexing):
    """`in_kernel` names the arguments that a kernel has. `can_hoist` says whether XLA can compute a value instead."""

    def __init__(self, in_kernel: Collection[str], can_hoist: Callable[[Value], bool]) -> None:
        super().__init__()
        self.sides: list[tuple[Value, Index]] = []
        self.tables: list[Value] = []
        self.custom_calls: dict[Node, CustomCall] = {}
        self._in_kernel = in_kernel
        self._can_hoist = can_hoist
        self._given: dict[Value, Node] = {}
        self._bodies: dict[Value, Callable[[], Node]] = {}
        self.element = self._elements = Memoized(self._element)
        self._is_cheap = Memoized(self._find_if_cheap)

    def call(self, program: Any, inputs: Collection[Node]) -> list[Callable[[], Node]]:
        """The results of a closed jaxpr on scalars, each of which is translated only if it is asked for."""
        arguments = [Value(x, frozenset(self._in_kernel)) for x in program.in_avals]
        self._given.update(zip(arguments, inputs, strict=True))
        return [functools.partial(self.element, result, ()) for result in inline(program, arguments)]

    def _element(self, value: Value, index: Index) -> Node:
        check_size(len(self._elements.known), VALUES_FOR_EACH_OPERATION)
        dtype = _dtype_of(value)
        if value in self._given:
            return self._given[value]
        if dtype.name not in cuda.TYPES:
            raise UntranslatableError(f"values of type {dtype.name}")
        if value.argument in self._in_kernel:
            return self.node(ARGUMENT, dtype, detail=value.argument)
        if value.constant is not None and not value.depends_on:
            return self.literal(value.constant, dtype)
        if all(isinstance(position, int) for position in index):
            if self._can_hoist(value) and not self._is_cheap(value):
                self.sides.append((value, index))
                return self.convert(self.node(SIDE, stored_dtype(value), detail=len(self.sides) - 1), dtype)
        elif value.depends_on <= {CAPTURED}:
            return self._read_table(value, index)
        if value.equation is None:
            raise UntranslatableError(CAPTURED)
        return self._compute(value, index)

    def _find_if_cheap(self, value: Value) -> bool:
        """Whether it is arithmetic on literals or on the kernel's arguments, which costs less than a load."""
        if value.equation is None:
            return not value.depends_on or value.argument in self._in_kernel
        if value.type.shape or not (value.primitive in _IDENTITIES or cuda.unsupported(value.equation) is None):
            return False
        if any(_dtype_of(x).name not in cuda.TYPES for x in value.inputs):
            return False
        if not value.depends_on:
            return all(map(self._is_cheap, value.inputs))
        return any(x.depends_on and self._is_cheap(x) for x in value.inputs)

    def _read_table(self, value: Value, index: Index) -> Node:
        if not self._can_hoist(value):
            raise UntranslatableError("an array that it indexes")
        if not isinstance(value.type.size, int) or value.type.size >= 2**31:
            raise UntranslatableError(f"an array of {value.type.size} elements, where the limit is 2^31")
        if value not in self.tables:
            self.tables.append(value)
        place = self.as_node(self.flat(index, value.type.shape))
        read = self.node(TABLE, stored_dtype(value), place, detail=self.tables.index(value))
        return self.convert(read, _dtype_of(value))

    def _compute(self, value: Value, index: Index) -> Node:
        name, parameters = value.primitive, value.equation.params
        if hasattr(self, f"of_{name}"):
            return getattr(self, f"of_{name}")(value, index)
        if name in _REDUCTIONS:
            return self._reduce(value, index)
        if name in _IDENTITIES:
            return self.element(value.inputs[value.result], index)
        body = unstable.body_of_custom_jvp(value.equation)
        if body is not None and not any(x.type.shape for x in (value, *value.inputs)):
            return self._call_custom(value, body)
        if reason := cuda.unsupported(value.equation):
            raise UntranslatableError(reason)

        inputs = [
            self.element(x, tuple(0 if size == 1 else at for size, at in zip(x.type.shape, index, strict=False)))
            for x in value.inputs
        ]
        if name == "convert_element_type":
            return self.convert(inputs[0], _dtype_of(value))
        return self.node(value.equation.primitive, _dtype_of(value), *inputs, detail=tuple(sorted(parameters.items())))

    def _reduce(self, value: Value, index: Index) -> Node:
        (operand,) = value.inputs
        axes = value.equation.params["axes"]
        if not 0 < math.prod(operand.type.shape[axis] for axis in axes) <= _MOST_REDUCED:
            raise UntranslatableError(f"the primitive {value.primitive}, on more than {_MOST_REDUCED} values")
        kept = iter(index)
        choices: list[Any] = [
            range(size) if axis in axes else [next(kept)] for axis, size in enumerate(operand.type.shape)
        ]
        terms = tuple(self.element(operand, place) for place in itertools.product(*choices))
        combine = _REDUCTIONS[str(value.primitive)]
        result = functools.reduce(functools.partial(self.apply, combine), terms)
        if combine is jax.lax.add or not result.is_float:
            return result
        types = [jax.ShapeDtypeStruct((), x.dtype) for x in (result, *terms)]
        return self._with_derivative_of(CustomCall(functools.partial(_mean_of_ties, combine), terms, types), result)

    def _call_custom(self, value: Value, body: Any) -> Node:
        inputs = tuple(self.element(x, ()) for x in value.inputs)
        if value not in self._bodies:
            self._bodies[value] = self.call(body, inputs)[value.result]

        def function(*scalars: Any) -> Any:
            return unstable.apply_equation(value.equation, scalars)[value.result]

        types = [x.type for x in (value, *value.inputs)]
        return self._with_derivative_of(CustomCall(function, inputs, types), self._bodies[value]())

    def _with_derivative_of(self, custom: CustomCall, result: Node) -> Node:
        # A node of its own, because the same arithmetic elsewhere does not have this derivative.
        marked = Node(jax.lax.copy_p, result.dtype, (result,), ())
        self.custom_calls[marked] = custom
        return marked


def _mean_of_ties(combine: Callable[..., Any], *terms: Any) -> Any:
    """A maximum or minimum whose ties share the gradient evenly, as JAX's do. In a chain, the last would get half."""
    extreme = jax.lax.stop_gradient(functools.reduce(combine, terms))
    ties = [(x == extreme).astype(x.dtype) for x in terms]
    return sum(tie * x for tie, x in zip(ties, terms, strict=True)) / sum(ties)


def _dtype_of(value: Value) -> np.dtype:
    """Under `jax_enable_x64`, arithmetic with Python floats is weakly typed float64, and counts as float32."""
    is_weak_double = value.type.dtype == np.float64 and value.type.weak_type
    return np.dtype(np.float32) if is_weak_double else value.type.dtype


def stored_dtype(value: Value) -> np.dtype:
    """Of a side or table. Narrow floats are widened so that their gradients are summed in float32."""
    dtype = _dtype_of(value)
    if dtype == np.bool_ or dtype.itemsize >= 4:
        return dtype
    return np.dtype(np.float32 if jnp.issubdtype(dtype, jnp.floating) else np.int32)
