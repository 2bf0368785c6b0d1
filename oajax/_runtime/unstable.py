"""Every interface of JAX that we use and that it does not promise to keep.

tests/runtime/test_unstable.py checks each.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir, partial_eval
from jaxlib import _jax


def is_traced(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer)


def maps_over_numpy(x: Any) -> bool:
    """Whether `x` is a NumPy array inside the tracers of one or more `vmap`s."""
    while is_traced(x):
        x = getattr(x, "val", None)
    return isinstance(x, np.ndarray)


def was_transposed(x: Any) -> bool:
    """Whether the function that is being traced has just transposed this matrix, and at most cast it since."""
    while is_traced(x):
        if not hasattr(x, "parent"):
            x = getattr(x, "primal" if hasattr(x, "primal") else "val", None)
        elif x.parent is not None and x.parent.primitive is jax.lax.convert_element_type_p:
            (x,) = x.parent.in_tracers
        else:
            return x.parent is not None and x.parent.primitive is jax.lax.transpose_p
    return False


def varying_axes(x: jax.Array) -> frozenset[Any]:
    """The axes of an enclosing `shard_map` along which `x` differs between devices."""
    return jax.typeof(x).manual_axis_type.varying


def array_type(like: Any, shape: tuple[int, ...], dtype: Any, spec: jax.P) -> Any:
    """An abstract value on the mesh of `like`, which varies along the same axes."""
    return like.update(shape=shape, dtype=dtype, sharding=like.sharding.update(spec=spec), weak_type=False)


def zeros_of(like: Any) -> jax.Array:
    """Of an abstract value, with its sharding and its varying axes."""
    return ad.zeros_like_aval(like)


@dataclasses.dataclass(frozen=True)
class MappedAxis:
    """That of the `vmap` which called a batching rule."""

    raw: Any

    def vmap(self, function: Callable[..., Any], places: Any) -> Callable[..., Any]:
        raw = self.raw
        return jax.vmap(function, places, axis_size=raw.size, axis_name=raw.name, spmd_axis_name=raw.spmd_name)

    def in_front(self, x: jax.Array, place: int | None) -> jax.Array:
        return batching.bdim_at_front(x, place, self.raw.size, self.raw.explicit_mesh_axis)

    def added_to(self, like: Any) -> Any:
        return core.unmapped_aval(self.raw.size, 0, like, self.raw.explicit_mesh_axis)


def define_batching(primitive: core.Primitive, rule: Callable[..., Any]) -> None:
    """`rule(MappedAxis, operands, places, **parameters)` gives the results and their places. Some operand has one."""

    def if_mapped(axis: Any, operands: Sequence[Any], places: Sequence[Any], **parameters: Any) -> Any:
        if any(place is not None for place in places):
            return rule(MappedAxis(axis), operands, places, **parameters)
        results = primitive.bind(*operands, **parameters)
        return results, [None] * len(results)

    batching.fancy_primitive_batchers[primitive] = if_mapped


def define_jvp(primitive: core.Primitive, rule: Callable[..., Any]) -> None:
    """In the arguments and the results of `rule(primals, tangents, **parameters)`, a tangent of None is zero."""

    def zero_for_none(result: Any, tangent: Any) -> Any:
        return ad.Zero(jax.typeof(result).to_tangent_aval()) if tangent is None else tangent

    def with_nones(primals: Sequence[Any], tangents: Sequence[Any], **parameters: Any) -> Any:
        results, pushed = rule(primals, _none_for_zero(tangents), **parameters)
        return results, list(map(zero_for_none, results, pushed))

    ad.primitive_jvps[primitive] = with_nones


def define_transpose(primitive: core.Primitive, rule: Callable[..., Any]) -> None:
    """`rule(cotangents, *operands, **parameters)` gives a cotangent for each operand. None is zero, on both sides.

    For an operand in which the primitive is linear, it gets only the abstract value.
    """

    def with_nones(cotangents: Sequence[Any], *operands: Any, **parameters: Any) -> Any:
        known = (x.aval if ad.is_undefined_primal(x) else x for x in operands)
        pulled = rule(_none_for_zero(cotangents), *known, **parameters)
        return [x if ad.is_undefined_primal(operand) else None for x, operand in zip(pulled, operands, strict=True)]

    ad.primitive_transposes[primitive] = with_nones


def define_pruning(primitive: core.Primitive, rule: Callable[..., dict[str, Any]]) -> None:
    """Removing dead code gives an equation the parameters `rule(used, operand types, **parameters)`."""

    def prune(used: list[bool], *others: Any) -> Any:
        equation = others[-1]  # JAX 0.12 passes one more argument before it.
        parameters = rule(used, [x.aval for x in equation.invars], **equation.params)
        return [any(used)] * len(equation.invars), equation.replace(params=parameters) if any(used) else None

    partial_eval.dce_rules[primitive] = prune


def define_pruning_to_identity(primitive: core.Primitive, **parameters: Any) -> None:
    """For a primitive that returns its first operands. Removing dead code leaves only those that are used."""

    def prune(used: list[bool], *others: Any) -> Any:
        equation = others[-1]
        invars, outvars = (list(itertools.compress(xs, used)) for xs in (equation.invars, equation.outvars))
        pruned = equation.replace(invars=invars, outvars=outvars, params=parameters) if any(used) else None
        return used + [False] * (len(equation.invars) - len(used)), pruned

    partial_eval.dce_rules[primitive] = prune


def _none_for_zero(tangents: Sequence[Any]) -> list[Any]:
    return [None if isinstance(x, ad.Zero) or x.dtype == jax.float0 else x for x in tangents]


def define_lowering(primitive: core.Primitive, rule: Callable[..., Any], platform: str | None = None) -> None:
    """`rule(context, *operands, **parameters)` gets a `LoweringContext`."""

    def with_context(raw: Any, *operands: Any, **parameters: Any) -> Any:
        return rule(LoweringContext(raw), *operands, **parameters)

    mlir.register_lowering(primitive, with_context, platform=platform)


class LoweringContext:
    """What a lowering rule may ask, and emit."""

    def __init__(self, raw: Any) -> None:
        self._raw = raw
        self.operands: Sequence[Any] = raw.avals_in
        self.results: Sequence[Any] = raw.avals_out

    @property
    def platforms(self) -> Sequence[str]:
        return self._raw.platforms or self._raw.module_context.platforms

    @property
    def devices(self) -> Sequence[Any]:
        """Those of the back end that will compile the program. An export has none."""
        client = self._raw.module_context.backend
        return client.devices() if client else ()

    @property
    def automatic_devices(self) -> int:
        """Over how many devices XLA may still split this call."""
        context = self._raw.module_context.axis_context
        if hasattr(context, "manual_axes"):
            return math.prod(size for axis, size in context.mesh.shape.items() if axis not in context.manual_axes)
        return context.num_devices

    def between(self, operands: Sequence[Any], results: Sequence[Any]) -> "LoweringContext":
        """For a step of the rule. Its types are abstract values, or else `ShapeDtypeStruct`s."""

        def abstract(x: Any) -> Any:
            return jax.core.ShapedArray(x.shape, x.dtype) if isinstance(x, jax.ShapeDtypeStruct) else x

        avals_in, avals_out = list(map(abstract, operands)), list(map(abstract, results))
        return LoweringContext(self._raw.replace(avals_in=avals_in, avals_out=avals_out))

    def emit(self, function: Callable[..., Sequence[jax.Array]], values: Sequence[Any]) -> list[Any]:
        return list(mlir.lower_fun(function)(self._raw, *values))

    def emit_custom_call(self, name: str, values: Sequence[Any], attributes: dict[str, Any], **options: Any) -> Any:
        """`options` are those of `jax.ffi.ffi_lowering`."""
        return jax.ffi.ffi_lowering(name, **options)(self._raw, *values, **attributes)


def partitioning_attributes(
    operands: Sequence[tuple[int, ...]], results: Sequence[tuple[int, ...]], leading: int
) -> dict[str, Any]:
    """Tells XLA and Shardy that a custom call may be sharded along the `leading` axes of these shapes alone."""
    sizes = list(results[0][:leading])

    def factors(shape: tuple[int, ...]) -> str:
        own = range(len(sizes), len(sizes) + len(shape) - leading)
        sizes.extend(shape[leading:])
        return f"[{', '.join(map(_factor, [*range(leading), *own]))}]"

    inputs, outputs = (", ".join(map(factors, side)) for side in (operands, results))
    table = ", ".join(f"{_factor(index)}={size}" for index, size in enumerate(sizes))
    whole = ", ".join(map(_factor, range(leading, len(sizes))))
    replicated = f" need_replication={{{whole}}}" if whole else ""
    rule = f"#sdy.op_sharding_rule<({inputs})->({outputs}) {{{table}}}{replicated}, custom>"
    return {
        "mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": str(leading)}),
        "sdy.sharding_rule": ir.Attribute.parse(rule),
    }


def _factor(index: int) -> str:
    """Shardy names factors i to z, then z_1, z_2 and so on."""
    return chr(ord("i") + index) if index < 18 else f"z_{index - 17}"


def trace(function: Callable[..., Any], types: Sequence[Any]) -> Any:
    """The closed jaxpr of a function of abstract values, on their mesh."""
    with jax.sharding.use_abstract_mesh(types[0].sharding.mesh):
        return jax.make_jaxpr(function)(*types)


def without_dead_code(function: Callable[..., Sequence[Any]], *operands: jax.Array) -> list[jax.Array]:
    """`function(*operands)`, without the calls that its results do not need, whose kernels would still be compiled."""
    program = jax.make_jaxpr(function)(*operands)
    pruned, _ = partial_eval.dce_jaxpr(program.jaxpr, [True] * len(program.out_avals), instantiate=True)
    return jax.core.eval_jaxpr(pruned, program.consts, *operands)


def without_closure(function: Callable[..., Any], *examples: Any) -> tuple[Callable[..., Any], list[Any]]:
    """`function` with one more first argument, the arrays that it closes over, and those arrays."""
    program, shapes = jax.make_jaxpr(function, return_shape=True)(*examples)
    jaxpr, structure = program.jaxpr, jax.tree.structure(shapes)

    def evaluate(arrays: Sequence[Any], *arguments: Any) -> Any:
        return jax.tree.unflatten(structure, jax.core.eval_jaxpr(jaxpr, arrays, *jax.tree.leaves(arguments)))

    return evaluate, list(program.consts)


def scopes_of(equation: Any) -> str:
    """Those of `jax.named_scope`, which an equation keeps when it is differentiated or transposed."""
    return str(equation.source_info.name_stack)


def apply_equation(equation: Any, inputs: Sequence[Any], **changed: Any) -> list[Any]:
    """The results of an equation of a jaxpr on other inputs, with some of its parameters `changed`."""
    with equation.ctx.manager:
        results = equation.primitive.bind(*inputs, **equation.primitive.get_bind_params(equation.params | changed))
    return list(results) if equation.primitive.multiple_results else [results]


def body_of_custom_jvp(equation: Any) -> Any:
    """The closed jaxpr of the function that an equation calls, if that is a `custom_jvp`."""
    if type(equation.params.get("_prim")).__name__ == "CustomJVPTraced":  # under `jax_custom_jvp3`
        return equation.params["_prim"].traced.jaxpr
    return equation.params["call_jaxpr"] if equation.primitive.name == "custom_jvp_call" else None


def is_custom_vjp(equation: Any) -> bool:
    return (
        equation.primitive.name == "custom_vjp_call" or type(equation.params.get("_prim")).__name__ == "CustomVJPTraced"
    )


def value_of_literal(literal: Any) -> np.ndarray:
    return np.asarray(literal.val, literal.aval.dtype)


def live_jaxpr(program: Any) -> Any:
    """The jaxpr of a closed one, without dead code."""
    return partial_eval.dce_jaxpr(program.jaxpr, [True] * len(program.out_avals))[0]


def jaxprs_within(equation: Any) -> Iterator[Any]:
    """Those of a loop, a branch or a call. Under `jax_custom_jvp3` and its like, an object holds the function."""
    yield from core.jaxprs_in_params(equation.params)
    holder = equation.params.get("_prim")
    if (closed := getattr(getattr(holder, "traced", holder), "jaxpr", None)) is not None:
        yield live_jaxpr(closed)


def live_equations(program: Any) -> Iterator[Any]:
    """The equations of a closed jaxpr that its results need, in order, with those inside loops, branches and calls."""

    def within(jaxpr: Any) -> Iterator[Any]:
        for equation in jaxpr.eqns:
            yield equation
            for inner in jaxprs_within(equation):
                yield from within(inner)

    return within(live_jaxpr(program))


def equations_behind_results(jaxpr: Any) -> list[Any]:
    """Without those that only feed `jax.debug`, which removing dead code keeps."""
    needed, kept = set(map(id, jaxpr.outvars)), []
    for equation in reversed(jaxpr.eqns):
        may_write = equation.effects and not equation.primitive.name.startswith("debug_")
        if may_write or not needed.isdisjoint(map(id, equation.outvars)):
            needed.update(map(id, equation.invars))
            kept.append(equation)
    return kept[::-1]


class Frame(NamedTuple):
    file: str
    line: int
    function: str


def own_frames(equation: Any) -> list[Frame]:
    """From where an equation was made, up to the function of its jaxpr. `jit`'s cache leaves the callers stale."""
    frames = equation.source_info.traceback.frames if equation.source_info.traceback else ()
    own = itertools.takewhile(lambda frame: not frame.function_name.startswith("trace_to_jaxpr"), frames)
    return [Frame(frame.file_name, frame.line_num, frame.function_name) for frame in own]


def ffi_refusal(name: str, handler: Any) -> str | None:
    """Why jaxlib refuses an FFI handler, if it does: the headers that it was built with may be too new or too old.

    Only XLA knows the range, so this registers the handler for the host, under a name that nothing calls.
    `jax.ffi` would put that off until a back end starts, and a refusal would then stop the back end.
    """
    try:
        _jax.register_custom_call_target(name, handler, "Host", api_version=1)
    except jax.errors.JaxRuntimeError as error:
        return str(error)
    return None
