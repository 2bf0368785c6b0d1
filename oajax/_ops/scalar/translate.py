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
from oajax._ops.scalar.indexing import Index, Indexing, UntranslatableError
from oajax._ops.scalar.program import ARGUMENT, SIDE, TABLE, Node
from oajax._ops.scalar.traced import CAPTURED, Value, inline

# They change a value's type or its name, and not the value.
_IDENTITIES = {"copy", "device_put", "name", "psum_invariant", "pvary", "reshard", "sharding_constraint", "stage"}
_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "reduce_and": jax.lax.bitwise_and,
    "reduce_or": jax.lax.bitwise_or,
    "reduce_max": jax.lax.max,
    "reduce_min": jax.lax.min,
    "reduce_sum": jax.lax.add,
}
_MOST_REDUCED = 32


class CustomCall(NamedTuple):
    """A call of a function that brings its own derivative."""

    value: Value
    inputs: tuple[Node, ...]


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
        self.element = functools.cache(self._element)
        self._is_cheap = functools.cache(self._find_if_cheap)

    def call(self, program: Any, inputs: Collection[Node]) -> list[Callable[[], Node]]:
        """The results of a closed jaxpr on scalars, each of which is translated only if it is asked for."""
        arguments = [Value(x, frozenset(self._in_kernel)) for x in program.in_avals]
        self._given.update(zip(arguments, inputs, strict=True))
        return [functools.partial(self.element, result, ()) for result in inline(program, arguments)]

    def _element(self, value: Value, index: Index) -> Node:
        dtype = value.type.dtype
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
                return self.convert(self.node(SIDE, stored_dtype(dtype), detail=len(self.sides) - 1), dtype)
        elif value.depends_on <= {CAPTURED}:
            return self._read_table(value, index)
        return self._compute(value, index)

    def _find_if_cheap(self, value: Value) -> bool:
        """Whether it is arithmetic on literals or on the kernel's arguments, which costs less than a load."""
        if value.equation is None:
            return not value.depends_on or value.argument in self._in_kernel
        is_served = value.primitive in _IDENTITIES or value.primitive in cuda.FUNCTIONS
        if not is_served or value.type.shape or any(x.type.dtype.name not in cuda.TYPES for x in value.inputs):
            return False
        if not value.depends_on:
            return all(map(self._is_cheap, value.inputs))
        return any(x.depends_on and self._is_cheap(x) for x in value.inputs)

    def _read_table(self, value: Value, index: Index) -> Node:
        if not isinstance(value.type.size, int) or value.type.size >= 2**31:
            raise UntranslatableError(f"an array of {value.type.size} elements, where the limit is 2^31")
        if value not in self.tables:
            self.tables.append(value)
        place = self.as_node(self.flat(index, value.type.shape))
        read = self.node(TABLE, stored_dtype(value.type.dtype), place, detail=self.tables.index(value))
        return self.convert(read, value.type.dtype)

    def _compute(self, value: Value, index: Index) -> Node:
        name, parameters = value.primitive, value.equation.params
        if hasattr(self, f"of_{name}"):
            return getattr(self, f"of_{name}")(value, index)
        if name in _REDUCTIONS:
            return self._reduce(value, index)
        if name in _IDENTITIES:
            return self.element(value.inputs[value.result], index)
        if name in ("custom_jvp_call", "custom_vjp_call") and not any(x.type.shape for x in (value, *value.inputs)):
            return self._call_custom(value)
        if name not in cuda.FUNCTIONS or (name == "bitcast_convert_type" and not _keeps_its_size(value)):
            raise UntranslatableError(f"the primitive {name}")

        inputs = [
            self.element(x, tuple(0 if size == 1 else at for size, at in zip(x.type.shape, index, strict=False)))
            for x in value.inputs
        ]
        if name == "convert_element_type":
            return self.convert(inputs[0], value.type.dtype)
        return self.node(value.equation.primitive, value.type.dtype, *inputs, detail=tuple(sorted(parameters.items())))

    def _reduce(self, value: Value, index: Index) -> Node:
        (operand,) = value.inputs
        axes = value.equation.params["axes"]
        if not 0 < math.prod(operand.type.shape[axis] for axis in axes) <= _MOST_REDUCED:
            raise UntranslatableError(f"the primitive {value.primitive}, on more than {_MOST_REDUCED} values")
        kept = iter(index)
        choices: list[Any] = [
            range(size) if axis in axes else [next(kept)] for axis, size in enumerate(operand.type.shape)
        ]
        terms = (self.element(operand, place) for place in itertools.product(*choices))
        combine = _REDUCTIONS[str(value.primitive)]
        return functools.reduce(functools.partial(self.apply, combine), terms)

    def _call_custom(self, value: Value) -> Node:
        inputs = tuple(self.element(x, ()) for x in value.inputs)
        result = self.call(value.equation.params["call_jaxpr"], inputs)[value.result]()
        # A node of its own, because the same arithmetic elsewhere does not have this derivative.
        marked = Node(jax.lax.copy_p, result.dtype, (result,), ())
        self.custom_calls[marked] = CustomCall(value, inputs)
        return marked


def stored_dtype(dtype: np.dtype) -> np.dtype:
    """Of a side or table. Narrow floats are widened so that their gradients are summed in float32."""
    if dtype == np.bool_ or dtype.itemsize >= 4:
        return dtype
    return np.dtype(np.float32 if jnp.issubdtype(dtype, jnp.floating) else np.int32)


def _keeps_its_size(value: Value) -> bool:
    return value.type.dtype.itemsize == value.inputs[0].type.dtype.itemsize >= 4
