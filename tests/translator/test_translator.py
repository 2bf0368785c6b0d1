"""Seeded random expressions, as generated code and as programs run in jnp, against the expressions themselves."""

import dataclasses
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import on_cpu
from folders import SUPPORT

from oajax._ops.scalar import cuda
from oajax._ops.scalar.derivatives import partial_derivatives
from oajax._ops.scalar.hoisted import evaluator
from oajax._ops.scalar.program import ARGUMENT, Program
from oajax._ops.scalar.traced import Value, inline
from oajax._ops.scalar.translate import Translation
from oajax._runtime import Pass, call, current_target
from oajax._runtime.plan import Struct

ROWS = 256
TYPES = {"a": np.int32, "b": np.int32, "x": np.float32, "y": np.float32}
INTEGERS = [0, 1, -1, 2, -2, 3, 7, -7, 31, 32, 33, -128, 1000, -1001, 2**31 - 1, -(2**31)]
FLOATS = [0.0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, -2.5, 0.3, -7.7, 3e9, -3e38, np.inf, -np.inf, np.nan]
TABLE = np.arange(35, dtype="i4").reshape(5, 7) ** 2


@pytest.fixture(autouse=True)
def room_for_many_expressions_in_one_kernel(monkeypatch):
    monkeypatch.setattr("oajax._ops.scalar.program.MOST_OPERATIONS", 10_000)
    monkeypatch.setattr("oajax._ops.scalar.program.MOST_READS", 1000)


def narrowed(dtype):
    return lambda a, b: (a.astype(dtype) * b.astype(dtype) + a.astype(dtype) // (b.astype(dtype) ^ 1)).astype(a.dtype)


# By the kinds of the result and the operands. All are exact, so any difference is a fault.
EXACT = {
    "i:ii": [
        *(operator.add, operator.sub, operator.mul, operator.mod, operator.lshift, operator.rshift),
        *(operator.and_, operator.or_, operator.xor, jnp.minimum, jnp.maximum, jax.lax.shift_right_logical),
        lambda a, b: a // (b ^ 1),  # XLA may fold a // a to 1, even for 0.
        *map(narrowed, (np.int8, np.uint8, np.int16, np.uint32)),
        lambda a, b: jnp.asarray(TABLE)[a, b],
        lambda a, b: jnp.asarray(TABLE)[a][b],
        lambda a, b: jnp.asarray(TABLE).at[a % 8, b % 9].get(mode="fill", fill_value=-3),
        lambda a, b: abs(jnp.asarray(TABLE)[a, 1:6:2] - jnp.asarray(TABLE).T[:3, b]).max(),
    ],
    "i:i": [operator.neg, operator.invert, abs, jnp.sign, jax.lax.population_count, lambda a: a**3, lambda a: a // -5],
    "i:f": [lambda x: x.astype(np.int32), lambda x: x.astype(np.uint8).astype(np.int32)],
    "i:pii": [jnp.where],
    "i:iii": [jnp.clip],
    "f:ff": [operator.add, operator.sub, jnp.minimum, jnp.maximum],
    "f:f": [operator.neg, abs, jnp.sign, jnp.floor, jnp.ceil, jnp.round, jax.lax.round, jax.nn.relu, lambda x: x * 2],
    "f:i": [lambda a: a.astype(np.float32)],
    "f:pff": [jnp.where],
    "p:ii": [operator.lt, operator.le, operator.eq, operator.ne],
    "p:ff": [operator.gt, operator.ge, operator.eq, operator.ne],
    "p:f": [jnp.isfinite, jnp.isnan, lambda x: x.astype(bool)],
    "p:pp": [operator.and_, operator.or_, operator.xor, lambda p, q: ~p | q],
}
SMOOTH = [
    *(jnp.exp, jnp.exp2, jnp.expm1, jnp.log, jnp.log2, jnp.log1p, jnp.sqrt, jax.lax.rsqrt, jnp.cbrt, jnp.square),
    *(jnp.sin, jnp.cos, jnp.tan, jnp.asin, jnp.acos, jnp.atan, jnp.sinh, jnp.cosh, jnp.tanh, jnp.asinh, jnp.atanh),
    *(jax.lax.erf, jax.lax.erfc, jax.nn.sigmoid, jax.nn.softplus, jax.nn.gelu, jax.nn.relu, jnp.acosh),
    lambda x: x**-3 + 1 / x,
    lambda x: abs(x) ** x,
    lambda x: jnp.atan2(x, 0.3) + x % 0.7,
    lambda x: (x.astype(jnp.float16) + 1).astype(x.dtype),
    lambda x: x * jax.lax.stop_gradient(x),
]


def random_expression(random, kind, depth, root=None):
    if depth == 0 and kind != "p":
        return operator.itemgetter(random.choice({"i": ["a", "b"], "f": ["x", "y"]}[kind]))
    choices = [(kinds, function) for kinds, functions in EXACT.items() if kinds[0] == kind for function in functions]
    kinds, function = root or choices[random.integers(len(choices) - 4 * (depth == 0))]
    operands = [random_expression(random, own, max(depth - 1, 0)) for own in kinds[2:]]
    return lambda arguments: function(*(operand(arguments) for operand in operands))


def translated(function):
    program = jax.make_jaxpr(lambda *xs: function(dict(zip(TYPES, xs, strict=True))))(*(x(0) for x in TYPES.values()))
    translation = Translation(TYPES, lambda value: not value.depends_on & TYPES.keys())
    results = inline(program, list(map(Value.of_argument, TYPES, program.in_avals)))
    return translation, [translation.element(result, ()) for result in results]


@dataclasses.dataclass(frozen=True)
class Evaluate(Pass):
    name = "evaluate"
    program: Program

    def fallback(self, words, sides, tables):
        arguments = {name: column.view(dtype) for (name, dtype), column in zip(TYPES.items(), words.T, strict=True)}
        results = self.program.run(arguments, [x[None] for x in sides], tables)
        return jnp.stack([jnp.broadcast_to(x.view(np.int32), (ROWS,)) for x in results], 1)

    def plan(self, plan, results, words, sides, tables):
        arrays = {f"side{n}": x for n, x in enumerate(sides)} | {f"table{n}": x for n, x in enumerate(tables)}
        arguments = {
            name: f"__builtin_bit_cast({cuda.TYPES[np.dtype(x).name]}, in[{n}])"
            for n, (name, x) in enumerate(TYPES.items())
        }
        lines = (
            *(f"const {cuda.TYPES[x.dtype.name]}* {name};" for name, x in arrays.items()),
            "DEVICE void operator()(const int* in, int* out) const {",
            *cuda.statements(self.program, arguments, "*side{}", "table{}[{index}]"),
            *(f"out[{n}] = __builtin_bit_cast(int, v{number});" for n, number in enumerate(self.program.outputs)),
            "}",
        )
        plan.launch(
            f"{SUPPORT}/kernels/evaluate.cu:Evaluate",
            {"Function": Struct(lines), "kArguments": len(TYPES), "kResults": len(self.program.outputs)},
            {"function": arrays, "arguments": words, "results": results},
            blocks=ROWS // 32,
        )


def run_both_ways(translation, outputs, arguments):
    """As a kernel, and in jnp."""
    evaluate, evaluation = evaluator({}), Evaluate(Program.of(outputs))
    words = np.stack([x.view(np.int32) for x in arguments.values()], 1)
    operands = (
        words,
        [evaluate(x)[index] for x, index in translation.sides],
        [evaluate(x).ravel() for x in translation.tables],
    )
    for results in call(evaluation, current_target("cuda"), 0, *operands), on_cpu(evaluation.fallback, *operands):
        yield [column.view(output.dtype) for column, output in zip(np.asarray(results).T.copy(), outputs, strict=True)]


def every_pair(integers, floats):
    columns = (*np.meshgrid(integers, integers), *np.meshgrid(floats, floats))
    return {name: x.ravel().astype(dtype) for (name, dtype), x in zip(TYPES.items(), columns, strict=True)}


@pytest.mark.parametrize("depth", [1, 3])
def test_exact_expressions(depth):
    """Each operation is the root of one."""
    random = np.random.default_rng(depth)
    roots = [(kinds, function) for kinds, functions in EXACT.items() for function in functions]
    expressions = [random_expression(random, root[0][0], depth, root) for root in roots]

    def function(arguments):
        results = (expression(arguments) for expression in expressions)
        return [x.astype(np.int32) if x.dtype == bool else x for x in results]

    arguments = every_pair(INTEGERS, FLOATS)
    expected = on_cpu(jax.vmap(function), arguments)
    for results in run_both_ways(*translated(function), arguments):
        for root, result, truth in zip(roots, results, expected, strict=True):
            np.testing.assert_array_equal(result, truth, str(root))


def test_elementary_functions_and_their_derivatives():
    def function(arguments):
        return [smooth(arguments["x"]) for smooth in SMOOTH]

    arguments = every_pair(
        INTEGERS, [0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, -2.5, 0.3, -7.7, 30, -30, np.inf, -np.inf, np.nan]
    )
    translation, values = translated(function)
    x = translation.node(ARGUMENT, np.float32, detail="x")
    slopes = [partial_derivatives(translation, value)[x] for value in values]
    expected = on_cpu(jax.vmap(lambda xs: function(xs) + [jax.grad(smooth)(xs["x"]) for smooth in SMOOTH]), arguments)
    for results in run_both_ways(translation, values + slopes, arguments):
        for smooth, result, truth in zip(SMOOTH * 2, results, expected, strict=True):
            np.testing.assert_allclose(result, truth, rtol=3e-5, atol=3e-6, err_msg=str(smooth))
