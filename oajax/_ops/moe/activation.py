"""An expert's activation: from a user's function to programs for the kernels."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from oajax._ops.gemm.problem import Epilogue
from oajax._ops.scalar import cuda
from oajax._ops.scalar.derivatives import partial_derivatives
from oajax._ops.scalar.program import ARGUMENT, Program, UntranslatableError
from oajax._ops.scalar.traced import CAPTURED, Value, inline
from oajax._ops.scalar.translate import Translation
from oajax._runtime.plan import Struct
from oajax.reference._arrays import accumulator
from oajax.reference.experts import DEFAULT_ACTIVATIONS

_ARGUMENTS = {1: ("h",), 2: ("gate", "linear")}
_PROBE = 13  # values, a size that no function has a reason to make by itself
# Primitives that can keep an axis and still mix values along it.
_MIXING = ("cum", "rev", "sort", "dot_general", "fft", "conv_", "reduce_window", "scatter", "pad")


@dataclasses.dataclass(frozen=True)
class Activation:
    """Its programs give the value, and the value followed by each partial derivative."""

    inputs: int
    value: Program
    with_slopes: Program

    @classmethod
    @functools.lru_cache(maxsize=64)  # for the default activations
    def translate(cls, traced: Any) -> "Activation":
        """From the result of `check`. Raises `UntranslatableError` if the kernels cannot run it."""
        names, wide = _ARGUMENTS[len(traced.in_avals)], traced.in_avals[0].dtype
        translation = Translation(names, can_hoist=lambda _: False)
        value = translation.convert(translation.element(_result_of(traced), ()), wide)
        partials, zero = partial_derivatives(translation, value), translation.literal(0, wide)
        slopes = [partials.get(translation.node(ARGUMENT, wide, detail=name), zero) for name in names]
        return cls(len(names), Program.of([value]), Program.of([value, *slopes]))

    def __call__(self, *inputs: Array) -> Array:
        return self.run(self.value, inputs)[0]

    def run(self, program: Program, inputs: Sequence[Array]) -> list[Array]:
        results = program.run(dict(zip(_ARGUMENTS[self.inputs], inputs, strict=True)), (), ())
        return [jnp.broadcast_to(x, inputs[0].shape) for x in results]

    def forward_epilogue(self, dtype: np.dtype, members: dict[str, Any]) -> Epilogue:
        return Epilogue("ExpertsUp", {"Activation": self._struct(self.value, dtype)}, members, sections=self.inputs)

    def backward_epilogue(self, dtype: np.dtype, members: dict[str, Any]) -> Epilogue:
        config = {"Activation": self._struct(self.with_slopes, dtype)}
        # In float16, the accumulator waits for the epilogue unrounded, in twice the registers.
        return Epilogue("ExpertsBackward", config, members, widest_tile=128 if dtype == jnp.float16 else 256)

    def _struct(self, program: Program, dtype: np.dtype) -> Struct:
        """For kernels/gemm/activation.cuh, where the results are rounded to `dtype`."""
        arguments = {name: f"inputs[{index}]" for index, name in enumerate(_ARGUMENTS[self.inputs])}
        body = cuda.statements(program, arguments, functions=cuda.ROUGH if dtype.itemsize == 2 else cuda.FUNCTIONS)
        value, *slopes = (f"v{number}" for number in program.outputs)
        lines = (
            f"static constexpr int kInputs = {self.inputs};",
            "static DEVICE Activated<kInputs> of(const Floats<kInputs>& inputs) {",
            *(f"  {statement}" for statement in body),
            f"  return {{{value}, {{{', '.join(slopes)}}}}};",
            "}",
        )
        return Struct(lines)


def check(function: Callable[..., Any], inputs: int, dtype: np.dtype) -> Any:
    """Returns the function's closed jaxpr on scalars."""
    if not callable(function):
        raise TypeError(
            f"activation must be a function of ({', '.join(_ARGUMENTS[inputs])}), got {type(function).__name__}"
        )
    # A user's function may read settings that have changed since the last call.
    return _trace_default(inputs, dtype) if function is DEFAULT_ACTIVATIONS[inputs] else _trace(function, inputs, dtype)


@functools.cache  # An eager call would spend milliseconds here.
def _trace_default(inputs: int, dtype: np.dtype) -> Any:
    return _trace(DEFAULT_ACTIVATIONS[inputs], inputs, dtype)


def _trace(function: Callable[..., Any], inputs: int, dtype: np.dtype) -> Any:
    names = _ARGUMENTS[inputs]
    try:
        inspect.signature(function).bind(*names)
    except TypeError as error:
        width = "twice as wide as down is tall" if inputs == 2 else "as wide as down is tall"
        raise TypeError(f"activation must take ({', '.join(names)}), because up is {width}: {error}") from None

    def trace(shape: tuple[int, ...]) -> Any:
        types = [jax.ShapeDtypeStruct(shape, accumulator(dtype))] * inputs
        try:
            # JAX keeps the trace of a function that it has seen, so it gets a new one.
            traced, result = jax.make_jaxpr(lambda *xs: function(*xs), return_shape=True)(*types)
        except (TypeError, ValueError, IndexError) as error:
            raise TypeError(
                f"activation must be an elementwise jnp function, and fails on shape {shape}: {error}"
            ) from error
        if getattr(result, "shape", None) != shape or not jnp.issubdtype(result.dtype, jnp.floating):
            raise TypeError(
                f"activation must be elementwise and return floats, but from shape {shape} it gives {result}"
            )
        return traced

    traced = trace(())
    with contextlib.suppress(UntranslatableError):  # `translate` raises it again.
        if CAPTURED in _result_of(traced).depends_on:
            raise TypeError("activation must not close over an array: write its constants as Python numbers")
    # On a scalar, `h / h.sum()` would pass for elementwise.
    if primitive := _first_to_mix(trace((_PROBE,)).jaxpr):
        raise TypeError(f"activation must be elementwise, but it mixes values in the primitive {primitive}")
    return traced


def _result_of(traced: Any) -> Value:
    names = _ARGUMENTS[len(traced.in_avals)]
    return inline(traced, list(map(Value.of_argument, names, traced.in_avals)))[0]


def _first_to_mix(jaxpr: Any) -> str | None:
    for equation in jaxpr.eqns:
        name, inner = equation.primitive.name, list(jax.extend.core.jaxprs_in_params(equation.params))
        if found := next(filter(None, map(_first_to_mix, inner)), None):
            return found
        reads_values = not inner and any(_PROBE in x.aval.shape for x in equation.invars)
        if reads_values and (name.startswith(_MIXING) or any(_PROBE not in x.aval.shape for x in equation.outvars)):
            return name
    return None
