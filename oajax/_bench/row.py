"""A row has its name at once, and builds its arrays only if it runs."""

import functools
import inspect
from collections.abc import Callable
from typing import NamedTuple, ParamSpec

from oajax._bench.case import Case

_Sizes = ParamSpec("_Sizes")


class Row(NamedTuple):
    name: str
    build: Callable[[], Case]


def row_named(pattern: str) -> Callable[[Callable[_Sizes, Case]], Callable[_Sizes, Row]]:
    """Turns a function that builds a case into one that gives its row. `pattern` is formatted with the arguments."""

    def decorate(build: Callable[_Sizes, Case]) -> Callable[_Sizes, Row]:
        def row(*arguments: _Sizes.args, **keywords: _Sizes.kwargs) -> Row:
            given = inspect.signature(build).bind(*arguments, **keywords)
            given.apply_defaults()
            words = {name: "x".join(map(str, x)) if name == "shape" else x for name, x in given.arguments.items()}
            return Row(pattern.format(**words), functools.partial(build, *arguments, **keywords))

        return row

    return decorate
