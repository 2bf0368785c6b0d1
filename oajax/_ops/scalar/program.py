"""Straight-line programs on scalars. Equal programs compare equal, whichever Python function they came from."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from oajax._ops.scalar.walks import in_order
from oajax._runtime import align

ARGUMENT, LITERAL, SIDE, TABLE = "argument", "literal", "side", "table"
"""The operations that are no JAX primitive. A side is a value that XLA has computed, and a table an array to index."""
MOST_OPERATIONS, MOST_READS = 512, 16
"""Of a function with its derivatives. A kernel repeats them for each value that a thread holds, so that
it would take minutes to compile with more. The reads are of sides and tables, and soon outnumber the registers."""


class UntranslatableError(Exception):
    """The kernels cannot serve a function. The message is what it uses."""


def check_size(count: int, for_each_operation: int = 1) -> None:
    if count > for_each_operation * MOST_OPERATIONS:
        raise UntranslatableError(f"more than the limit of {MOST_OPERATIONS} operations, with its derivatives")


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """A scalar of a `Graph`."""

    operation: Any
    dtype: np.dtype
    inputs: tuple["Node", ...]
    detail: Any  # an argument's name, a literal's bytes, a side's or table's number, or a primitive's parameters

    @property
    def is_float(self) -> bool:
        return jnp.issubdtype(self.dtype, jnp.floating)

    @property
    def literal(self) -> Any:
        """Its value, or None if it is computed."""
        return np.frombuffer(self.detail, self.dtype)[0] if self.operation == LITERAL else None


class Graph:
    """Makes nodes, each only once."""

    def __init__(self) -> None:
        self._nodes: dict[Hashable, Node] = {}
        self._reads = 0

    def node(self, operation: Any, dtype: DTypeLike, *inputs: Node, detail: Hashable = ()) -> Node:
        fields = (operation, np.dtype(dtype), inputs, detail)
        if fields not in self._nodes:
            self._nodes[fields] = Node(*fields)
            self._reads += operation in (SIDE, TABLE)
            check_size(len(self._nodes))
            if self._reads > MOST_READS:
                raise UntranslatableError(f"more than the limit of {MOST_READS} reads from arrays for each pair")
        return self._nodes[fields]

    def apply(self, function: Callable[..., Array], *inputs: Node, **options: Hashable) -> Node:
        """`function` is one of `jax.lax` that binds a single primitive."""
        operation, dtype, detail = _primitive_of(function, *(x.dtype for x in inputs), **options)
        return self.node(operation, dtype, *inputs, detail=detail)

    def literal(self, value: Any, dtype: DTypeLike) -> Node:
        return self.node(LITERAL, dtype, detail=np.asarray(value).astype(dtype).tobytes())


@functools.cache
def _primitive_of(function: Callable[..., Array], *dtypes: np.dtype, **options: Hashable) -> tuple[Any, Any, Any]:
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        traced = jax.make_jaxpr(functools.partial(function, **options))(*(jax.ShapeDtypeStruct((), x) for x in dtypes))
    (equation,) = traced.eqns
    return equation.primitive, traced.out_avals[0].dtype, tuple(sorted(equation.params.items()))


@dataclasses.dataclass(frozen=True)
class Instruction:
    """A `Node` whose inputs are the numbers of earlier instructions."""

    operation: Any
    dtype: np.dtype
    inputs: tuple[int, ...]
    detail: Any


@dataclasses.dataclass(frozen=True)
class Program:
    instructions: tuple[Instruction, ...] = dataclasses.field(repr=False)
    outputs: tuple[int, ...]

    @classmethod
    def of(cls, outputs: Sequence[Node]) -> "Program":
        numbers = {node: number for number, node in enumerate(in_order(outputs, lambda node: node.inputs))}
        instructions = (
            Instruction(node.operation, node.dtype, tuple(numbers[x] for x in node.inputs), node.detail)
            for node in numbers
        )
        return cls(tuple(instructions), tuple(numbers[node] for node in outputs))

    def reads(self, *arguments: str) -> bool:
        return any(step.operation == ARGUMENT and step.detail in arguments for step in self.instructions)

    def run(self, arguments: dict[str, Array], sides: Sequence[Array], tables: Sequence[Array]) -> list[Array]:
        """Elementwise, on arguments and sides that have one rank and broadcast. A table is `[..., entries]`."""
        rank = max(x.ndim for x in arguments.values())
        values: list[Array] = []
        for step in self.instructions:
            inputs = [values[number] for number in step.inputs]
            if step.operation == ARGUMENT:
                values.append(arguments[step.detail])
            elif step.operation == LITERAL:
                values.append(jnp.asarray(np.frombuffer(step.detail, step.dtype).reshape((1,) * rank)))
            elif step.operation == SIDE:
                values.append(sides[step.detail])
            elif step.operation == TABLE:
                values.append(look_up(tables[step.detail], *inputs))
            else:
                values.append(step.operation.bind(*align(0, jnp.broadcast_arrays(*inputs)), **dict(step.detail)))
        return [values[number] for number in self.outputs]


def look_up(table: Array, index: Array) -> Array:
    """`table [..., entries]` shares the leading axes of `index`, or has size 1 on them."""
    padded = table.reshape(*table.shape[:-1], *[1] * (index.ndim - table.ndim), table.shape[-1])
    return jnp.take_along_axis(padded, index, -1, mode="promise_in_bounds")
