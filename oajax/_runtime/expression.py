"""Integers that are known only at launch.

XLA partitions a program after lowering, so a plan cannot hold the sizes that a device will see.
It holds expressions over the number of shards that a device got of each split axis, which the launcher evaluates.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import operator
from typing import TypeVar


class Node(enum.IntEnum):
    CONSTANT = 0
    DIMENSION = 1
    SMS = 2
    ADD = 3
    MULTIPLY = 4
    DIVIDE = 5
    MINIMUM = 6


@dataclasses.dataclass(frozen=True)
class Expression:
    words: tuple[int, ...]  # in prefix order

    def __add__(self, other: Integer) -> Expression:
        return self if other == 0 else _combine(Node.ADD, self, other)

    def __mul__(self, other: Integer) -> Expression:
        return self if other == 1 else _combine(Node.MULTIPLY, self, other)

    def __floordiv__(self, other: Integer) -> Expression:
        return self if other == 1 else _combine(Node.DIVIDE, self, other)

    def __rfloordiv__(self, other: int) -> Expression:
        return _combine(Node.DIVIDE, other, self)

    __radd__ = __add__
    __rmul__ = __mul__


Integer = int | Expression
_Integer = TypeVar("_Integer", bound=Integer)

SMS = Expression((Node.SMS,))
"""The number of streaming multiprocessors."""


@dataclasses.dataclass(frozen=True)
class Extent(Expression):
    """A device's share of a sharded axis."""

    size: int  # on all devices together
    axis: int  # which of the call's sharded axes

    @classmethod
    def of(cls, size: int, axis: int, shards: int) -> Extent:
        # The numbers of shards lead the dimensions of every buffer.
        return cls((Expression((Node.DIMENSION, 0, axis)) * (size // shards)).words, size, axis)


@dataclasses.dataclass(frozen=True)
class Constant:
    """An argument that is compiled in."""

    value: int


def constant_if_known(value: Integer) -> Constant | Expression:
    return Constant(value) if isinstance(value, int) else value


def global_size(extent: Integer) -> int:
    return extent.size if isinstance(extent, Extent) else operator.index(extent)  # type: ignore[arg-type]


def minimum(left: Integer, right: Integer) -> Expression:
    return _combine(Node.MINIMUM, left, right)


def ceil_div(value: _Integer, divisor: int) -> _Integer:
    return (value + (divisor - 1)) // divisor  # type: ignore[return-value]


def product(factors: tuple[Integer, ...]) -> Integer:
    return functools.reduce(operator.mul, factors, 1)


def words(value: Integer) -> tuple[int, ...]:
    return value.words if isinstance(value, Expression) else (Node.CONSTANT, value)


def _combine(node: Node, left: Integer, right: Integer) -> Expression:
    return Expression((node, *words(left), *words(right)))
