"""Walks over a graph that may be deeper than Python's stack."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Generic, TypeVar

_Item = TypeVar("_Item", bound=Hashable)
_Result = TypeVar("_Result")


def in_order(outputs: Iterable[_Item], inputs_of: Callable[[_Item], Sequence[_Item]]) -> list[_Item]:
    """All that `outputs` need, each after its inputs."""
    ordered: dict[_Item, None] = {}
    pending = [(item, False) for item in outputs][::-1]
    while pending:
        item, has_its_inputs = pending.pop()
        if has_its_inputs:
            ordered[item] = None
        elif item not in ordered:
            pending += [(item, True), *((needed, False) for needed in reversed(inputs_of(item)))]
    return list(ordered)


class _NotYetKnownError(Exception):
    pass


class Memoized(Generic[_Result]):
    """A function that calls itself through this object, to any depth.

    An inner call whose result is not yet known unwinds its caller, which is run again once it is known.
    """

    def __init__(self, function: Callable[..., _Result]) -> None:
        self.known: dict[tuple[Any, ...], _Result] = {}
        self._function = function
        self._is_running = False

    def __call__(self, *arguments: Any) -> _Result:
        if arguments in self.known:
            return self.known[arguments]
        if self._is_running:
            raise _NotYetKnownError(*arguments)
        pending = [arguments]
        while pending:
            self._is_running = True
            try:
                self.known[pending[-1]] = self._function(*pending[-1])
                pending.pop()
            except _NotYetKnownError as needed:
                pending.append(needed.args)
            finally:
                self._is_running = False
        return self.known[arguments]
