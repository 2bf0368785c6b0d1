"""A program as C++ statements. Their text holds only our own names, and numbers that are formatted here."""

from collections.abc import Mapping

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


Arguments = Mapping[str, str | tuple[str, str]]
"""An expression for each, or two factors. Adding to such a product takes one fused instruction."""


def statements(
    program: Program, arguments: Arguments, side: str = "", table: str = "", functions: Mapping[str, str] = FUNCTIONS
) -> list[str]:
    """Instruction n defines `vn`. `side` and `table` are formats of a side's or table's number, and of an `index`."""

    def factors(number: int) -> str | None:
        step = program.instructions[number]
        given = arguments[step.detail] if step.operation == ARGUMENT else None
        return ", ".join(given) if isinstance(given, tuple) else None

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
