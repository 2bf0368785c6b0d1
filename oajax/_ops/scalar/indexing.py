"""Which element of its input an indexing or reshaping primitive gives at an index of its result."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from oajax._ops.scalar.program import Graph, Node, UntranslatableError
from oajax._ops.scalar.traced import Value

Position = int | Node
Index = tuple[Position, ...]
_Mode = jax.lax.GatherScatterMode


class Indexing(Graph):
    """Has a method for each such primitive. Every index that they make is in bounds."""

    element: Callable[[Value, Index], Node]

    def convert(self, x: Node, dtype: DTypeLike) -> Node:
        return x if x.dtype == dtype else self.apply(jax.lax.convert_element_type, x, new_dtype=np.dtype(dtype))

    def as_node(self, position: Position) -> Node:
        return position if isinstance(position, Node) else self.literal(position, np.int32)

    def flat(self, index: Index, shape: Sequence[int]) -> Position:
        total: Position = 0
        for axis, position in enumerate(index):
            total = self._plus(total, self._times(position, math.prod(shape[axis + 1 :])))
        return total

    def of_squeeze(self, value: Value, index: Index) -> Node:
        (operand,) = value.inputs
        if [size for size in operand.type.shape if size != 1] != [size for size in value.type.shape if size != 1]:
            raise UntranslatableError(f"the primitive {value.primitive}")
        kept = (position for position, size in zip(index, value.type.shape, strict=True) if size != 1)
        return self.element(operand, tuple(0 if size == 1 else next(kept) for size in operand.type.shape))

    def of_reshape(self, value: Value, index: Index) -> Node:
        if value.equation.params["dimensions"] is not None:
            raise UntranslatableError("the primitive reshape")
        return self.of_squeeze(value, index)

    def of_broadcast_in_dim(self, value: Value, index: Index) -> Node:
        axes = zip(value.equation.params["broadcast_dimensions"], value.inputs[0].type.shape, strict=True)
        return self.element(value.inputs[0], tuple(0 if size == 1 else index[axis] for axis, size in axes))

    def of_transpose(self, value: Value, index: Index) -> Node:
        return self.element(
            value.inputs[0], tuple(index[axis] for axis in np.argsort(value.equation.params["permutation"]))
        )

    def of_slice(self, value: Value, index: Index) -> Node:
        parameters = value.equation.params
        axes = zip(parameters["start_indices"], index, parameters["strides"] or [1] * len(index), strict=True)
        return self.element(
            value.inputs[0], tuple(self._plus(start, self._times(at, step)) for start, at, step in axes)
        )

    def of_concatenate(self, value: Value, index: Index) -> Node:
        axis = value.equation.params["dimension"]
        position = self._static(index[axis], value)
        for part in value.inputs:
            if position < part.type.shape[axis]:
                break
            position -= part.type.shape[axis]
        return self.element(part, (*index[:axis], position, *index[axis + 1 :]))

    def of_stack(self, value: Value, index: Index) -> Node:
        axis = value.equation.params["axis"]
        return self.element(value.inputs[self._static(index[axis], value)], (*index[:axis], *index[axis + 1 :]))

    def of_dynamic_slice(self, value: Value, index: Index) -> Node:
        operand, *starts = value.inputs
        axes = zip(starts, index, operand.type.shape, value.type.shape, strict=True)
        positions = (
            at if taken == size else self._plus(self._clamped(self.element(start, ()), size - taken), at)
            for start, at, size, taken in axes
        )
        return self.element(operand, tuple(positions))

    def of_gather(self, value: Value, index: Index) -> Node:
        operand, indices = value.inputs
        parameters = value.equation.params
        numbers, mode = parameters["dimension_numbers"], parameters["mode"]
        if numbers.operand_batching_dims or mode == _Mode.ONE_HOT:
            raise UntranslatableError("the primitive gather, with batch axes or in one-hot mode")
        offsets = iter(index[axis] for axis in numbers.offset_dims)
        positions = [0 if axis in numbers.collapsed_slice_dims else next(offsets) for axis in range(operand.type.ndim)]
        batch = tuple(position for axis, position in enumerate(index) if axis not in numbers.offset_dims)
        is_inside = self.literal(True, bool)
        for component, axis in enumerate(numbers.start_index_map):
            start = self.element(indices, (*batch, component))
            clamped = self._clamped(start, operand.type.shape[axis] - parameters["slice_sizes"][axis])
            positions[axis] = self._plus(clamped, positions[axis])
            is_unchanged = self.apply(jax.lax.eq, self.convert(clamped, start.dtype), start)
            is_inside = self.apply(jax.lax.bitwise_and, is_inside, is_unchanged)
        found = self.element(operand, tuple(positions))
        if mode == _Mode.FILL_OR_DROP:
            outside = self.literal(parameters["fill_value"], found.dtype)
        elif mode == _Mode.PROMISE_IN_BOUNDS and found.is_float:  # JAX clamps such an index, but drops its gradient.
            outside = self.apply(jax.lax.stop_gradient, found)
        else:
            return found
        return self.apply(jax.lax.select_n, is_inside, outside, found)

    def _clamped(self, start: Node, last: Any) -> Node:
        if not isinstance(last, int):
            raise UntranslatableError("an array of symbolic size")
        low, high = (self.literal(bound, start.dtype) for bound in (0, min(last, np.iinfo(start.dtype).max)))
        return self.convert(self.apply(jax.lax.clamp, low, start, high), np.int32)

    def _static(self, position: Position, value: Value) -> int:
        if isinstance(position, Node):
            raise UntranslatableError(f"a computed index into the result of the primitive {value.primitive}")
        return position

    def _plus(self, a: Position, b: Position) -> Position:
        if isinstance(a, int) and isinstance(b, int):
            return a + b
        return b if a == 0 else a if b == 0 else self.apply(jax.lax.add, self.as_node(a), self.as_node(b))

    def _times(self, a: Position, factor: int) -> Position:
        if isinstance(a, int):
            return a * factor
        return a if factor == 1 else self.apply(jax.lax.mul, a, self.as_node(factor))
