"""Operands that name their axes.

A group of operands is a `NamedTuple` whose fields read `bias: Annotated[Any, "N or 1, T, S"]`. Batch axes come
before those named. A field may hold a tuple of such arrays, and one without names holds another group.
"""

import functools
import typing
from collections.abc import Collection
from typing import Any

import jax

Axes = tuple[str, ...]


@functools.cache
def axes_of(group: Any) -> dict[str, Axes]:
    hints = typing.get_type_hints(group, include_extras=True)
    names = {field: hint.__metadata__[0] for field, hint in hints.items() if hasattr(hint, "__metadata__")}
    return {field: tuple(axes.split(", ")) if axes else () for field, axes in names.items()}


def letter(axis: str) -> str:
    return axis.removesuffix(" or 1")


def may_be_shared(axis: str) -> bool:
    return axis != letter(axis)


def find_axis(letters: Collection[str], groups: tuple[Any, ...]) -> list[int | None]:
    """For each array in `groups`, the place of its axis that has one of these letters, or None.

    Places are counted back from the last axis, so an array may have any batch axes, or lack a leading axis.
    """
    places: list[int | None] = []
    declared = axes_of(type(groups))
    for field, value in zip(getattr(groups, "_fields", range(len(groups))), groups, strict=True):
        if field not in declared:
            places += [] if value is None else find_axis(letters, value)
            continue
        axes = list(map(letter, declared[str(field)]))
        for array in jax.tree.leaves(value):
            places.append(next((len(array.shape) - len(axes) + axes.index(x) for x in letters if x in axes), None))
    return places
