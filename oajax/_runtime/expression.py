"""Integers that are known only at launch.

XLA partitions a program after lowering, so a plan cannot hold the sizes that a device will see.
It holds expressions over the dimensions of the call's buffers, which the launcher evaluates.
"""

from __future__ import annotations

import dataclasses
import enum
from typing import TypeVar


class Node(enum.IntEnum):
    CONSTANT = 0
    DIMENSION = 1
    PROCESSORS = 2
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

    __radd__ = __add__
    __rmul__ = __mul__


Integer = int | Expression
_Integer = TypeVar("_Integer", bound=Integer)

PROCESSORS = Expression((Node.PROCESSORS,))
"""The number of streaming multiprocessors."""


def dimension(buffer: int, axis: int) -> Expression:
    return Expression((Node.DIMENSION, buffer, axis))


def minimum(left: Integer, right: Integer) -> Expression:
    return _combine(Node.MINIMUM, left, right)


def ceil_div(value: _Integer, divisor: int) -> _Integer:
    return (value + (divisor - 1)) // divisor  # type: ignore[return-value]


def product(factors: tuple[Integer, ...]) -> Integer:
    return factors[0] * product(factors[1:]) if factors else 1


def words(value: Integer) -> tuple[int, ...]:
    return value.words if isinstance(value, Expression) else (Node.CONSTANT, value)


def _combine(node: Node, left: Integer, right: Integer) -> Expression:
    return Expression((node, *words(left), *words(right)))
