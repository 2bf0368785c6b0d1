"""A program as C++ statements. Their text holds only our own names, and numbers that are formatted here."""

import collections
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from oajax._ops.scalar.program import ARGUMENT, LITERAL, SIDE, TABLE, Instruction, Program

# A 16-bit float is held as a float, and rounded after each step.
TYPES = {
    "bool": "bool",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "int64": "int64",
    "uint8": "unsigned char",
    "uint16": "uint16",
    "uint32": "uint32",
    "uint64": "uint64",
    "float16": "float",
    "bfloat16": "float",
    "float32": "float",
}
_ROUNDED = {"float16": "f16", "bfloat16": "bf16"}

_FROM_THE_MATH_LIBRARY = (
    *("exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "rsqrt", "cbrt", "pow", "erf", "erfc", "floor", "ceil"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)
_FROM_SCALAR_CUH = (
    *("add", "sub", "mul", "div", "rem", "neg", "abs", "sign", "max", "min", "square", "logistic", "is_finite"),
    *("shift_left", "shift_right_logical", "shift_right_arithmetic", "population_count", "select_n", "polynomial"),
)
# By primitive. `inputs` is all of them, and `type` the result's.
FUNCTIONS = {
    **{name: f"{name}f({{inputs}})" for name in _FROM_THE_MATH_LIBRARY},
    **{name: f"scalar::{name}({{inputs}})" for name in _FROM_SCALAR_CUH},
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "gt": "{0} > {1}",
    "ge": "{0} >= {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "not": "scalar::invert({0})",
    "add_any": "scalar::add({inputs})",
    "clamp": "scalar::min(scalar::max({1}, {0}), {2})",
    "integer_pow": "scalar::integer_pow<{y:d}>({0})",
    "round": "scalar::round<{rounding_method:d}>({0})",
    "convert_element_type": "scalar::convert<{type}>({0})",
    "bitcast_convert_type": "__builtin_bit_cast({type}, {0})",
    "one_minus_square": "scalar::mul(1 - {0}, 1 + {0})",
    "fma": "fmaf({inputs})",
    "fmuladd": "fmaf({inputs})",
    "copy": "{0}",
    "stop_gradient": "{0}",
}
ROUGH = FUNCTIONS | {"logistic": "sigmoid({0})", "div": "scalar::rough_div({inputs})"}
"""For results that are rounded to 16 bits. An exact division would be most of SiLU's cost."""
# The functions above heed these parameters, or need not. Any other must be None.
_KNOWN_PARAMETERS = {"accuracy", "y", "rounding_method", "new_dtype", "weak_type", "sharding", "out_sharding"}


def unsupported(equation: Any) -> str | None:
    """What in an equation of a jaxpr the functions above do not reproduce, if anything."""
    name = equation.primitive.name
    if name not in FUNCTIONS:
        return f"the primitive {name}"
    if name == "bitcast_convert_type":
        sizes = {x.aval.dtype.itemsize for x in (*equation.invars, *equation.outvars)}
        return None if sizes in ({4}, {8}) else f"the primitive {name}, on narrow values or between widths"
    unknown = [key for key, given in equation.params.items() if given is not None and key not in _KNOWN_PARAMETERS]
    return f"the primitive {name} with {unknown[0]}" if unknown else None


Arguments = Mapping[str, str | tuple[str, str]]
"""An expression for each, or two factors. If such a product is only added to, that takes one fused instruction."""


def statements(
    program: Program, arguments: Arguments, side: str = "", table: str = "", functions: Mapping[str, str] = FUNCTIONS
) -> list[str]:
    """Instruction n defines `vn`. `side` and `table` are formats of a side's or table's number, and of an `index`."""
    uses = collections.Counter(number for step in program.instructions for number in step.inputs)

    def factors(number: int) -> str | None:
        step = program.instructions[number]
        given = arguments[step.detail] if step.operation == ARGUMENT else None
        # Another use would see it rounded, and `x - x` would not be 0.
        return ", ".join(given) if isinstance(given, tuple) and uses[number] == 1 else None

    def expression(step: Instruction) -> str:
        inputs = [f"v{number}" for number in step.inputs]
        if step.operation == ARGUMENT:
            given = arguments[step.detail]
            return given if isinstance(given, str) else f"scalar::mul({', '.join(given)})"
        if step.operation == LITERAL:
            return _literal(np.frombuffer(step.detail, step.dtype)[0])
        if step.operation == SIDE:
            return side.format(step.detail)
        if step.operation == TABLE:
            return table.format(step.detail, index=inputs[0])
        if step.operation.name in ("add", "sub") and (product := factors(step.inputs[0])):
            return f"fmaf({product}, {'-' * (step.operation.name == 'sub')}{inputs[1]})"
        fields = {**dict(step.detail), "inputs": ", ".join(inputs), "type": TYPES[step.dtype.name]}
        text = functions[step.operation.name].format(*inputs, **fields)
        return f"widen(narrow<{_ROUNDED[step.dtype.name]}>({text}))" if step.dtype.name in _ROUNDED else text

    return [
        f"const {TYPES[step.dtype.name]} v{number} = {expression(step)};"
        for number, step in enumerate(program.instructions)
    ]


def _literal(value: np.generic) -> str:
    if jnp.issubdtype(value.dtype, jnp.floating):
        return f"__uint_as_float({int(value.astype(np.float32).view(np.uint32)):#x}u)"
    return f"static_cast<{TYPES[value.dtype.name]}>({int(value.item()) % 2**64:#x}ull)"
