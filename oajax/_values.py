"""The values that users pass as options: as Python numbers, and as words in an error."""

import functools
import reprlib
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def as_number(value: Any) -> Any:
    """A NumPy scalar or a concrete jnp scalar as Python's float, int or bool. Anything else stays as it is."""
    if getattr(value, "shape", None) != ():
        return value
    on_host = jax.device_get(value)  # It leaves a traced value alone.
    return on_host.item() if isinstance(on_host, np.ndarray | np.generic) else value


def with_numbers(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Passes each argument through `as_number`. A Flax layer would keep an array as state, and trace it."""

    @functools.wraps(function)
    def wrapped(*arguments: Any, **keywords: Any) -> _Result:
        return function(*map(as_number, arguments), **{name: as_number(x) for name, x in keywords.items()})

    return wrapped


class _Brief(reprlib.Repr):
    def repr_instance(self, x: Any, level: int) -> str:
        if isinstance(x, jax.Array | np.ndarray):
            return f"an array {x.dtype}{list(x.shape)}"
        return super().repr_instance(x, level)


def brief(value: Any) -> str:
    """A short `repr`, which gives an array's type and not its contents."""
    return _Brief().repr(value)
