"""Each interface that JAX may move. When one of these fails, mend oajax/_runtime/unstable.py."""

import ctypes
import functools
import pathlib
import re

import host
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from folders import SUPPORT
from jax import P
from jax.extend.core import Primitive
from jax.sharding import AxisType

import oajax
from oajax._runtime import launcher, unstable

X = np.arange(8, dtype="f4")


def mesh_of(*kinds):
    return jax.make_mesh((2, 2), ("data", "model"), kinds, devices=jax.devices("cpu"))


def identity_lowered_by(rule):
    primitive = Primitive("probe")
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda *types: types)
    unstable.define_lowering(primitive, rule)
    return primitive


def test_no_other_module_uses_them():
    names = (
        r"jax\.interpreters|jax\.core\b|jax\.extend\.mlir|from jaxlib|\.val\b|axis_context|module_context|avals_in|"
        r"manual_axis_type|sdy\.|fancy_primitive_batchers|XLA_FFI_API"
    )
    modules = pathlib.Path(oajax.__file__).parent.rglob("*.py")
    assert [path.name for path in modules if re.search(names, path.read_text(encoding="utf-8"))] == ["unstable.py"]


def test_an_equation_tells_its_custom_derivative():
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent,))
    equations = jax.make_jaxpr(lambda x: identity(jax.nn.relu(jax.lax.sin(x))))(X).eqns
    assert list(map(unstable.is_custom_vjp, equations)) == [False, False, True]
    plain, body, custom_vjp = map(unstable.body_of_custom_jvp, equations)
    assert (plain, custom_vjp) == (None, None)
    np.testing.assert_array_equal(jax.extend.core.jaxpr_as_fun(body)(X - 4)[0], np.maximum(X - 4, 0))


def test_a_tracer_of_vmap_holds_its_value():
    seen = []
    look = jax.vmap(jax.vmap(lambda x: seen.append((unstable.is_traced(x), unstable.maps_over_numpy(x)))))
    look(X.reshape(2, 4))
    look(jnp.ones((2, 4)))
    assert seen == [(True, True), (True, False)]
    assert not unstable.is_traced(jnp.ones(1))


def test_a_type_tells_its_varying_axes_and_passes_them_on():
    @jax.shard_map(mesh=mesh_of(AxisType.Auto, AxisType.Auto), in_specs=(P("data"), P()), out_specs=None)
    def look(split, whole):
        assert (unstable.varying_axes(split), unstable.varying_axes(whole)) == ({"data"}, set())
        assert jax.typeof(unstable.zeros_of(jax.typeof(split))) == jax.typeof(split)
        assert unstable.array_type(jax.typeof(split), (2,), np.dtype("i4"), P(None)) == jax.typeof(
            split[:2].astype("i4")
        )

    assert jax.eval_shape(look, X, X) is None


def test_a_batching_rule_gets_the_axes_and_a_jvp_rule_gets_none_for_zero():
    primitive, seen = identity_lowered_by(None), []

    def record(values, extras):
        seen.append([extra is None for extra in extras])
        return values, [extras[0]] * 2

    unstable.define_batching(primitive, lambda _, *arguments: record(*arguments))
    unstable.define_jvp(primitive, record)
    jax.vmap(primitive.bind, (0, None))(X, X)
    jax.jvp(lambda x: primitive.bind(x, X), (X,), (X,))
    assert seen == [[False, True]] * 2


def test_a_mapped_axis_adds_itself_to_values_and_types():
    primitive, seen = identity_lowered_by(None), []

    def rule(axis, operands, places):
        seen.append(axis.added_to(jax.typeof(X[:3])).shape)
        return axis.vmap(lambda *xs: list(xs), 0)(*map(axis.in_front, operands, places)), [0, 0]

    unstable.define_batching(primitive, rule)
    moved, shared = jax.vmap(primitive.bind, (1, None))(X.reshape(2, 4), X)
    assert (seen, moved.shape, shared.shape) == ([(4, 3)], (4, 2), (4, 8))


def test_a_transpose_rule_gets_types_for_linear_operands_and_none_for_zero():
    primitive, seen = identity_lowered_by(None), []

    def rule(cotangents, known, linear):
        seen.append((cotangents[0], isinstance(known, jax.Array), linear))
        return [known, cotangents[1]]

    unstable.define_transpose(primitive, rule)
    (pulled,) = jax.linear_transpose(lambda x: primitive.bind(jnp.ones(3), x)[1], X)(X)
    np.testing.assert_array_equal(pulled, X)
    assert seen == [(None, True, jax.typeof(X))]


def test_removing_dead_code_leaves_an_identity_only_the_operands_that_are_used():
    primitive = Primitive("probe")
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda *types, count: types[:count])
    unstable.define_pruning_to_identity(primitive, count=None)
    program = jax.make_jaxpr(lambda x: primitive.bind(jnp.sin(x), jnp.cos(x), jnp.tanh(x), count=2)[1])(X)
    cosine, identity = unstable.live_equations(program)
    assert (cosine.primitive.name, identity.invars, identity.params) == ("cos", cosine.outvars, {"count": None})


def test_removing_dead_code_tells_an_equation_what_is_used():
    primitive = Primitive("probe")
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda x, used: [x, x])
    unstable.define_pruning(primitive, lambda flags, _types, used: {"used": tuple(flags)})
    (equation,) = unstable.live_equations(jax.make_jaxpr(lambda x: primitive.bind(x, used=None)[1])(X))
    assert equation.params == {"used": (False, True)}
    assert not list(unstable.live_equations(jax.make_jaxpr(lambda x: [primitive.bind(x, used=None), x][1])(X)))


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad, jax.jacfwd, jax.checkpoint])
def test_a_transpose_shows_through_tracers_and_casts(transform):
    seen = []

    def look(x):
        seen.append(list(map(unstable.was_transposed, (x.T, x.T.astype("bfloat16"), x, x.T + 1, np.ones((2, 3)).T))))
        return x.sum()

    jax.make_jaxpr(transform(look))(np.ones((2, 3), "f4"))
    assert seen == [[True, True, False, False, False]]


def test_a_function_hands_over_what_it_closes_over():
    def outer(x):
        function, arrays = unstable.without_closure(lambda: {"sum": x + x})
        return function([2 * array for array in arrays])

    np.testing.assert_array_equal(jax.jit(outer)(X)["sum"], 4 * X)


def test_an_equation_keeps_its_scopes_in_a_gradient_and_dead_ones_go():
    def function(x):
        with jax.named_scope("marked"):
            return [jnp.sin(x).sum(), jnp.tanh(x)][:1]

    program = jax.make_jaxpr(jax.grad(lambda x: unstable.without_dead_code(function, x)[0]))(X)
    assert all("marked" in unstable.scopes_of(equation) for equation in program.eqns)
    assert "tanh" not in str(program)


@pytest.mark.parametrize(("manual", "expected"), [(None, 4), ({"data"}, 2), ({"data", "model"}, 1)])
def test_a_lowering_knows_its_platform_and_the_devices_left_to_xla(manual, expected):
    seen, mesh = [], mesh_of(AxisType.Auto, AxisType.Auto)

    def rule(context, x):
        seen.append((context.automatic_devices, list(context.platforms), context.devices))
        return [x]

    function = identity_lowered_by(rule).bind
    if manual:
        function = jax.shard_map(function, mesh=mesh, in_specs=P("data"), out_specs=P("data"), axis_names=manual)
    jax.jit(function).lower(jax.device_put(X, jax.NamedSharding(mesh, P("data"))))
    assert seen == [(expected, ["cpu"], jax.devices("cpu"))]


def test_a_lowering_emits_steps_of_other_types():
    def rule(context, x):
        total = [jax.ShapeDtypeStruct((), jnp.int32)]
        values = context.between(context.operands, total).emit(lambda x: [x.sum().astype(jnp.int32)], [x])
        return context.between(total, context.results).emit(lambda n: [jnp.full(8, n, jnp.float32)], values)

    np.testing.assert_array_equal(jax.jit(identity_lowered_by(rule).bind)(X), [[28] * 8])


@pytest.mark.usefixtures("host_executor")
def test_xla_cuts_a_custom_call_as_its_attributes_say():
    sharding = jax.NamedSharding(mesh_of(AxisType.Auto, AxisType.Auto), P(("data", "model")))
    x = jax.device_put(np.ones((8, 5), "f4"), sharding)
    host.take_calls()
    y = jax.block_until_ready(jax.jit(functools.partial(oajax.softmax, implementation="cuda"))(x))
    assert y.sharding.is_equivalent_to(sharding, 2)
    assert [np.prod(shapes[0]) for _, shapes in host.take_calls()] == [10] * 4


def test_an_equation_tells_its_own_frames_and_whether_a_result_needs_it():
    def function(x):
        jax.debug.print("{}", jax.lax.cos(x))
        return jax.lax.sin(x)

    (sine,) = unstable.equations_behind_results(unstable.live_jaxpr(jax.make_jaxpr(function)(1.0)))
    lines = [frame.line for frame in unstable.own_frames(sine) if frame.file == __file__]
    assert lines == [function.__code__.co_firstlineno + 2]


def test_the_live_equations_include_those_of_loops():
    def function(x):
        return jax.lax.scan(lambda x, _: (jnp.sin(x), jnp.cos(x)), x, length=2)[0]

    program = unstable.trace(function, [jax.typeof(X)])
    assert [equation.primitive.name for equation in unstable.live_equations(program)] == ["scan", "sin"]


@pytest.mark.parametrize(
    ("major", "minor", "is_refused"),
    [
        pytest.param("XLA_FFI_API_MAJOR", "XLA_FFI_API_MINOR", False, id="the same"),
        pytest.param("XLA_FFI_API_MAJOR", "XLA_FFI_API_MINOR+1", True, id="too new"),
        pytest.param("0", "0", True, id="too old"),
    ],
)
def test_jaxlib_says_which_handlers_it_takes(major, minor, is_refused):
    source = SUPPORT / "kernels" / "ffi_version.cc"
    arguments = [f"-DMAJOR={major}", f"-DMINOR={minor}", f"-I{jax.ffi.include_dir()}", source]
    library = ctypes.CDLL(str(host.build("ffi_version", arguments, "", [jax.__version__, source.read_text()])))
    refusal = unstable.ffi_refusal(f"probe {major} {minor}", jax.ffi.pycapsule(library.handler))
    assert ("version" in refusal) if is_refused else refusal is None


def test_a_launcher_that_jaxlib_refuses_is_not_registered(monkeypatch):
    monkeypatch.setattr(unstable, "ffi_refusal", lambda *_: "too old")
    monkeypatch.delattr(jax.ffi, "register_ffi_target")
    assert launcher.register.__wrapped__().endswith("reinstall oajax: too old")
