"""Lets several functions share one long list of arguments, which a dataclass spells out once."""

import functools
import inspect
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_Parameters = ParamSpec("_Parameters")
_Arguments = TypeVar("_Arguments")
_Result = TypeVar("_Result")


def with_signature_of(
    fields: Callable[_Parameters, _Arguments], *, without: str | None = None
) -> Callable[[Callable[[_Arguments], _Result]], Callable[_Parameters, _Result]]:
    """Turns a function of a dataclass into a function of its fields, for callers, mypy and `help`."""
    parameters = [parameter for name, parameter in inspect.signature(fields).parameters.items() if name != without]

    def decorate(function: Callable[[_Arguments], _Result]) -> Callable[_Parameters, _Result]:
        signature = inspect.signature(function).replace(parameters=parameters)

        @functools.wraps(function)
        def spelled_out(*arguments: _Parameters.args, **keywords: _Parameters.kwargs) -> _Result:
            try:
                signature.bind(*arguments, **keywords)
            except TypeError as error:
                raise TypeError(f"{function.__name__}() {error}") from None
            return function(fields(*arguments, **keywords))

        spelled_out.__signature__ = signature  # type: ignore[attr-defined]
        spelled_out.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        spelled_out.__annotations__["return"] = signature.return_annotation
        return spelled_out

    return decorate
