import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import assert_accurate, normal, on_cpu, with_gradients
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import P
from jax.sharding import AxisType
from meshes import each_kind, make_mesh, run_sharded
from operations import assert_close
from thresholds import planned_launches

import oajax
from oajax import reference
from oajax._ops.moe.experts import Layer

experts = functools.partial(oajax.moe_experts, implementation="cuda")


def gpt_oss(gate, linear):
    gate = jnp.minimum(gate, 7.0)
    return gate * jax.nn.sigmoid(1.702 * gate) * (jnp.clip(linear, -7.0, 7.0) + 1)


def operands(tokens, slots, count, width, hidden, dtype="float32", inputs=2, biases=True):
    """The float ones, and indices that are uneven, repeat, are invalid, and leave the last expert empty."""
    shapes = [(count, width, inputs * hidden), (count, hidden, width)]
    matrices = [normal(seed, shape, dtype, scale=max(shape[1], 1) ** -0.5) for seed, shape in enumerate(shapes, 2)]
    of_experts = [normal(seed, (count, shape[2])) for seed, shape in enumerate(shapes * biases, 4)]
    indices = np.random.default_rng(0).choice([-1, 0, 0, 0, *range(count - 1), count], (tokens, slots))
    return (normal(0, (tokens, width), dtype), normal(1, (tokens, slots)), *matrices, *of_experts), indices


def bind(function, indices, **options):
    def layer(x, weights, up, down, up_bias=None, down_bias=None):
        return function(x, weights, indices, up, down, up_bias=up_bias, down_bias=down_bias, **options)

    return layer


def check(inputs, indices, **options):
    tf32 = inputs[0].dtype == jnp.float32 and options.get("precision") != "highest"
    functions = (bind(function, indices, **options) for function in (experts, reference.moe_experts))
    return assert_accurate(*functions, inputs, tf32=tf32)[0]


@pytest.mark.usefixtures("each_tier")
def test_gated_experts_with_biases():
    _, gradients = check(*operands(150, 2, 4, 72, 136, "bfloat16"), activation=gpt_oss)
    assert not any(gradient[-1].any() for gradient in gradients[2:])


@pytest.mark.usefixtures("each_tier")
@pytest.mark.parametrize(("dtype", "inputs"), [("bfloat16", 2), ("float16", 1)])
def test_one_expert_is_a_dense_mlp(dtype, inputs):
    floats, indices = operands(150, 2, 1, 72, 136, dtype, inputs)
    out, _ = check(floats, indices)
    floats[0][(indices != 0).all(1)] = floats[1][indices != 0] = np.nan
    again, gradients = jax.jit(with_gradients(bind(experts, indices)))(floats, out)
    np.testing.assert_array_equal(again, out)
    assert all(np.isfinite(gradient).all() for gradient in gradients)
    assert all(
        launch.file.endswith(("gemm.cu", "portable.cu")) for launch in planned_launches(bind(experts, indices), *floats)
    )


@pytest.mark.usefixtures("host_executor")
@each_kind
def test_one_expert_leaves_sharded_tokens_where_they_are(kind):
    floats, indices = operands(32, 1, 1, 8, 8)

    def run(floats, indices, function=experts):
        return jax.value_and_grad(lambda xs: jnp.sin(bind(function, indices, precision="highest")(*xs)).sum())(floats)

    specs = (P("data"), P("data"), *[P()] * 4), P("data")
    result, _, collectives = run_sharded(run, (floats, indices), make_mesh(kind), specs)
    assert_close(result, on_cpu(functools.partial(run, function=reference.moe_experts), floats, indices))
    assert collectives == {"all-reduce"}


def test_tf32_does_not_round_the_sums_of_the_biases_gradients():
    check(*operands(70, 2, 3, 24, 16))


@pytest.mark.usefixtures("hopper_tier")
def test_the_largest_tiles(tune):
    tune(sms=1)
    check(*operands(150, 2, 3, 264, 328, "float16", biases=False))


@pytest.mark.usefixtures("hopper_tier")
@pytest.mark.parametrize(
    ("sizes", "dtype", "inputs", "options"),
    [
        ((5, 3, 6, 136, 72), "float16", 1, {}),
        ((70, 2, 3, 21, 35), "bfloat16", 2, {}),
        ((70, 1, 3, 200, 100), "float32", 2, {"precision": "highest"}),
    ],
    ids=["decoding", "odd", "float32"],
)
def test_other_sizes_and_dtypes(sizes, dtype, inputs, options):
    check(*operands(*sizes, dtype, inputs, biases=False), **options)


@functools.cache
def compiled(architecture, implementation):
    def run(inputs, indices, cotangent):
        with oajax.plan_for(architecture):
            function = bind(oajax.moe_experts, indices, activation=jnp.multiply, implementation=implementation)
            return with_gradients(function)(inputs, cotangent)

    return jax.jit(run)


BACKENDS = [("sm_90", "cuda"), ("sm_89", "cuda"), ("sm_89", "xla")]


@pytest.mark.usefixtures("hopper_tier")
@settings(max_examples=24)
@given(st.lists(st.integers(-1, 3) | st.just(2**31 - 1), min_size=1, max_size=5), st.sampled_from(BACKENDS))
def test_any_routes_give_exact_sums_and_what_no_route_reaches_never_matters(choices, backend):
    random = np.random.default_rng(len(choices))
    shapes = [(90, 8), (90, 2), (3, 8, 16), (3, 8, 8), (3, 16), (3, 8), (90, 8)]
    *inputs, cotangent = (random.choice([-1, 0, 0, 1], shape).astype("f2") for shape in shapes)
    indices = random.choice(choices, (90, 2)).astype("i4")
    is_valid = (indices >= 0) & (indices < 3)
    plain = with_gradients(bind(reference.moe_experts, indices, activation=jnp.multiply))
    with jax.default_device(jax.devices("cpu")[0]):
        expected = plain(inputs, cotangent)

    inputs = [x.copy() for x in inputs]
    inputs[0][~is_valid.any(1)] = cotangent[~is_valid.any(1)] = inputs[1][~is_valid] = np.nan
    for of_experts in inputs[2:]:
        of_experts[~np.isin(np.arange(3), indices)] = np.nan
    jax.tree.map(np.testing.assert_array_equal, compiled(*backend)(inputs, indices, cotangent), expected)


ACTIVATIONS = {
    "squared relu": lambda h: jnp.square(jax.nn.relu(h)),
    "exact geglu": lambda gate, linear: jax.nn.gelu(gate, approximate=False) * linear,
    "infinite at 0": lambda gate, linear: jnp.log(jnp.abs(gate)),
}


def in_pieces(h):
    return jnp.select([h < -1, h < 1], [-h, h * h], h)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(name):
    activation = ACTIVATIONS[name]
    inputs, indices = operands(9, 2, 3, 8, 4, inputs=activation.__code__.co_argcount)
    ours, theirs = (
        with_gradients(bind(f, indices, activation=activation, precision="highest"))
        for f in (experts, reference.moe_experts)
    )
    assert_close(jax.jit(ours)(inputs, inputs[0]), on_cpu(theirs, inputs, inputs[0]))


@pytest.mark.parametrize("activation", [jax.lax.lgamma, in_pieces], ids=["lgamma", "argmax"])
def test_an_activation_that_kernels_cannot_run_is_a_fallback(activation, request):
    inputs, indices = operands(9, 2, 3, 8, 4, inputs=1)
    ours, theirs = (
        bind(f, indices, activation=activation, precision="highest") for f in (oajax.moe_experts, reference.moe_experts)
    )
    cause = f"cannot run activation, because it uses the primitive {request.node.callspec.id}"
    with pytest.warns(oajax.FallbackWarning, match=cause):
        jax.jit(ours).trace(*inputs).lower(lowering_platforms=("cuda",))
    assert_close(*(on_cpu(with_gradients(f), inputs, inputs[0]) for f in (ours, theirs)))


def test_it_saves_little_more_than_the_pre_activations():
    shapes = [(16384, 2048), (16384, 8), (128, 2048, 1536), (128, 768, 2048)]
    inputs = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]
    pull = jax.eval_shape(lambda *xs: jax.vjp(bind(experts, jnp.zeros(shapes[1], int)), *xs)[1], *inputs)
    saved, given = (sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree)) for tree in (pull, inputs))
    assert 1 <= (saved - given) / (16384 * 8 * 1536 * 2) < 1.01


def test_a_fresh_lambda_is_not_traced_into_another_layer(monkeypatch):
    inputs, indices = operands(9, 2, 3, 8, 4)
    first = bind(experts, indices, activation=lambda a, b: a * b)(*inputs)
    monkeypatch.delattr(Layer, "_run")
    np.testing.assert_array_equal(bind(experts, indices, activation=lambda a, b: a * b)(*inputs), first)
    with pytest.raises(AttributeError, match="_run"):
        bind(experts, indices, activation=lambda a, b: a - b)(*inputs)


@pytest.mark.usefixtures("each_tier")
def test_a_tokens_bits_depend_on_neither_the_batch_nor_the_gradient():
    (x, weights, *of_experts), indices = operands(150, 2, 4, 72, 136, "bfloat16")
    with oajax.batch_invariant():
        whole = jax.jit(lambda *xs: jax.vjp(bind(experts, indices, activation=gpt_oss), *xs)[0])
        alone = jax.jit(bind(experts, indices[77], activation=gpt_oss))
        np.testing.assert_array_equal(whole(x, weights, *of_experts)[77], alone(x[77], weights[77], *of_experts))


@pytest.mark.usefixtures("host_executor")
@pytest.mark.parametrize(("other_axis", "implementation"), [(AxisType.Explicit, "cuda"), (AxisType.Auto, None)])
def test_on_an_explicit_axis_each_device_keeps_its_tokens(other_axis, implementation):
    inputs, indices = operands(16, 2, 3, 8, 4)

    def gradients(function):
        def loss(inputs, indices):
            return jnp.sin(bind(function, indices, precision="highest")(*inputs)).sum()

        return jax.value_and_grad(loss)

    specs = ((P("data"), P("data"), *[P()] * 4), P("data"))
    ours, mesh = functools.partial(experts, implementation=implementation), make_mesh(AxisType.Explicit, other_axis)
    result, _, collectives = run_sharded(gradients(ours), (inputs, indices), mesh, specs)
    assert_close(result, on_cpu(gradients(reference.moe_experts), inputs, indices))
    assert collectives == {"all-reduce"}


@pytest.mark.parametrize("empty", range(5), ids="TKEDF")
def test_empty(empty):
    inputs, indices = operands(*(size * (axis != empty) for axis, size in enumerate((9, 2, 3, 8, 4))))
    ours, theirs = (with_gradients(bind(f, indices, precision="highest")) for f in (experts, reference.moe_experts))
    results = jax.jit(ours)(inputs, inputs[0]), on_cpu(theirs, inputs, inputs[0])
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5, equal_nan=False, strict=True), *results)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"up": np.ones((3, 8, 4))[:, :5]}, ValueError, r"up must have shape .* = \(3, 8, 8\) or \(3, 8, 4\)"),
        ({"down": np.ones((3, 8, 4))}, ValueError, r"down must have shape \[E, F, D\]"),
        ({"down": np.ones((3, 4, 8), "f2")}, TypeError, "down must have the dtype of x"),
        ({"weights": np.ones((9, 3))}, ValueError, r"weights must have shape \[..., K\] = \(9, 2\)"),
        ({"expert_indices": np.ones((8, 2), int)}, ValueError, "expert_indices must have shape"),
        ({"up_bias": np.ones(8)}, ValueError, r"up_bias must have shape .* = \(3, 8\)"),
        ({"down_bias": np.ones((3, 4))}, ValueError, r"down_bias must have shape \[E, D\]"),
        ({"activation": "silu"}, TypeError, "activation must be a function"),
        ({"activation": jax.nn.silu}, TypeError, r"activation must take \(gate, linear\)"),
        ({"activation": jax.nn.gelu}, TypeError, "activation must be an elementwise jnp function"),
        ({"activation": lambda a, b: a / b.sum()}, TypeError, "activation must be elementwise.*reduce_sum"),
        ({"activation": lambda a, b: a * jnp.flip(b)}, TypeError, "activation must be elementwise.*rev"),
        ({"activation": lambda a, b: jax.nn.softmax(a) * b}, TypeError, "activation must be (an )?elementwise"),
        ({"activation": lambda a, b: a > b}, TypeError, "activation must be elementwise and return floats"),
        ({"activation": lambda a, b: (a, b)}, TypeError, "activation must be elementwise"),
        ({"activation": lambda a, b: a * jnp.asarray(np.ones(3))[1]}, TypeError, "activation must not close over"),
    ],
)
def test_bad_arguments(changes, error, message):
    inputs, indices = operands(9, 2, 3, 8, 4, biases=False)
    given = dict(zip(("x", "weights", "up", "down"), inputs, strict=True), expert_indices=indices)
    with pytest.raises(error, match=message):
        experts(**given | changes)
