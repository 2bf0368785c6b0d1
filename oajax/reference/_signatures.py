"""Lets several functions share one long list of arguments, which is then spelled out once."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

Given = types.SimpleNamespace
"""Every argument of a call, by name."""

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def bind(signature: inspect.Signature, /, *arguments: Any, **keywords: Any) -> Given:
    bound = signature.bind(*arguments, **keywords)
    bound.apply_defaults()
    return Given(**bound.arguments)


def with_arguments_of(
    model: Callable[_Parameters, Any], *, without: str
) -> Callable[[Callable[[Given], _Result]], Callable[_Parameters, _Result]]:
    """Turns a function of `Given` into one with the parameters of `model`, for callers and for `help`."""
    parameters = [parameter for name, parameter in inspect.signature(model).parameters.items() if name != without]

    def decorate(function: Callable[[Given], _Result]) -> Callable[_Parameters, _Result]:
        signature = inspect.signature(function).replace(parameters=parameters)

        @functools.wraps(function)
        def spelled_out(*arguments: Any, **keywords: Any) -> _Result:
            return function(bind(signature, *arguments, **keywords))

        spelled_out.__signature__ = signature  # type: ignore[attr-defined]
        return spelled_out

    return decorate
