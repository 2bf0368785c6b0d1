import functools

import host
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import assert_accurate, float64_program, in_float64, normal, on_cpu, with_gradients
from jax import P
from jax.sharding import AxisType
from meshes import each_kind, make_mesh, run_sharded
from operations import assert_close
from thresholds import planned_launches

import oajax
from oajax import reference

head = functools.partial(oajax.linear_cross_entropy, implementation="cuda")
each_reduction = pytest.mark.parametrize("reduction", ["none", "mean"])


@pytest.fixture
def small_chunks(tune):
    tune(head_chunk_tokens=(16, 16))


def operands(tokens, classes, dtypes=("float32", "float32"), width=24):
    labels = np.random.default_rng(0).integers(0, classes, tokens, "i4")
    labels.flat[:4] = 0, classes - 1, -100, classes
    return normal(0, (*tokens, width), dtypes[0]), normal(1, (width, classes), dtypes[1], scale=0.5), labels


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(
    ("tokens", "classes", "dtypes", "options"),
    [
        ((2, 67), 101, ("bfloat16", "bfloat16"), {}),
        ((131,), 101, ("bfloat16", "float32"), {"reduction": "sum"}),
        ((64, 2), 128, ("float16", "float32"), {"reduction": "mean"}),
        ((131,), 101, ("float32", "float32"), {"softcap": 5.0, "z_loss": 0.01, "precision": "highest"}),
        ((131,), 101, ("bfloat16", "bfloat16"), {"label_smoothing": 0.1, "reduction": "mean"}),
    ],
)
def test_accuracy(tokens, classes, dtypes, options):
    *inputs, labels = operands(tokens, classes, dtypes)
    ours, theirs = (functools.partial(f, labels=labels, **options) for f in (head, reference.linear_cross_entropy))
    assert_accurate(ours, theirs, tuple(inputs))


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("implementation", ["cuda", "xla", None])
@each_reduction
def test_it_equals_the_two_calls_with_tied_embeddings_and_nan_in_an_ignored_token(implementation, reduction):
    x, weight, labels = operands((37,), 101)

    def composed(x, embedding):
        losses = reference.softmax_cross_entropy(x @ embedding.T, labels)
        return losses if reduction == "none" else losses.sum() / 35

    def ours(x, embedding):
        options = {"reduction": reduction, "precision": "highest", "implementation": implementation}
        return head(x.at[2:4].multiply(jnp.nan), embedding.T, labels, **options)

    cotangent = normal(2, (37,) if reduction == "none" else ())
    loss, (dx, dembedding) = jax.jit(with_gradients(ours))((x, weight.T), cotangent)
    assert_close((loss, (dx.at[2:4].set(0), dembedding)), on_cpu(with_gradients(composed), (x, weight.T), cotangent))


@pytest.mark.usefixtures("small_chunks")
@each_reduction
def test_second_derivatives_under_vmap(reduction):
    x, weight, labels = operands((2, 37), 101)

    def curvature(function):
        def loss(scales, x, labels):
            return jnp.sin(
                function(scales[0] * x, scales[1] * weight, labels, reduction=reduction, precision="highest")
            ).sum()

        return functools.partial(jax.vmap(jax.hessian(loss), (None, 0, 0)), np.ones(2, "f4"))

    assert_close(jax.jit(curvature(head))(x, labels), on_cpu(curvature(reference.linear_cross_entropy), x, labels))


def test_an_export_for_the_cpu_takes_any_number_of_tokens():
    inputs, (tokens,) = operands((37,), 101), jax.export.symbolic_shape("tokens")
    types = [
        jax.ShapeDtypeStruct(shape, x.dtype)
        for shape, x in zip([(tokens, 24), (24, 101), (tokens,)], inputs, strict=True)
    ]
    exported = jax.export.export(jax.jit(oajax.linear_cross_entropy), platforms=["cpu"])(*types)
    assert_close(on_cpu(exported.call, *inputs), on_cpu(reference.linear_cross_entropy, *inputs))


def test_small_probabilities_survive_float16_under_a_loss_scale():
    x, weight = np.ones((1, 1), "f2"), np.array([[0, -18]], "f2")
    gradient = jax.grad(lambda weight: 2**15 * head(x, weight, np.array([0]), reduction="sum"))(weight)
    np.testing.assert_allclose(gradient[0, 1], 2**15 * np.exp(-18), rtol=0.02)


COTANGENTS = {
    "a mean by hand": np.full(64, 1 / 8192),
    "tiny": np.full(64, 1e-20),
    "huge": np.full(64, 2.0**17),
    "tiny or 0": np.arange(64) % 2 * 1e-12,
    "uneven": np.geomspace(1e-3, 1e4, 64) * (-1) ** np.arange(64),
}


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("implementation", ["cuda", "xla"])
@pytest.mark.parametrize(
    ("reduction", "z_loss"), [("none", 0), ("none", 10), ("sum", 0), ("mean", 0.01), ("mean", 1e4)]
)
def test_float16_gradients_under_cotangents_of_any_size(implementation, reduction, z_loss):
    """Plain jnp loses these gradients, so each token and each class is held to a few roundings of its own terms."""
    x, weight, labels = operands((64,), 8200, ("float16", "float32"))
    weight = (weight / 4).astype("f2").astype("f4")
    options = {"labels": labels, "reduction": reduction, "z_loss": z_loss}
    ours = jax.jit(with_gradients(functools.partial(head, implementation=implementation, **options)))
    exact = float64_program(with_gradients(functools.partial(reference.linear_cross_entropy, **options)))
    for name, cotangent in COTANGENTS.items():
        cotangent = (cotangent if reduction == "none" else cotangent[-1]).astype("f4")
        (_, (dx, dweight)), (_, (true_dx, true_dweight)) = (f((x, weight), cotangent) for f in (ours, exact))
        fits = abs(true_dx).max(1) < 65000
        allowed = 2**-8 * abs(true_dx).max(1) + 2**-24
        assert (abs(np.asarray(dx, "f8") - true_dx).max(1) <= allowed)[fits].all(), name
        assert (abs(np.asarray(dweight, "f8") - true_dweight).max(0) <= 2**-8 * abs(true_dweight).max(0)).all(), name


def test_a_float16_cotangent_that_is_not_finite_shows_unless_its_token_is_ignored():
    x, weight, labels = operands((8,), 101, ("float16", "float16"))
    gradients = jax.jit(with_gradients(functools.partial(head, labels=labels)))
    usual, ignored, counted = (
        gradients((x, weight), np.where(np.arange(8) == token, np.inf, 1).astype("f4"))[1] for token in (-1, 2, 5)
    )
    jax.tree.map(np.testing.assert_array_equal, ignored, usual)
    assert np.isfinite(usual[1]).all() and not np.isfinite(counted[1]).any()


@pytest.mark.parametrize("implementation", ["cuda", "xla"])
def test_float16_second_derivatives(implementation):
    x, weight, labels = operands((8,), 101, ("float16", "float32"))

    def curvature(function):
        return jax.grad(lambda x, w: (jax.grad(lambda w: function(x, w, labels).sum())(w) ** 2).sum(), 1)

    exact = in_float64(curvature(reference.linear_cross_entropy), x, weight)
    ours = jax.jit(curvature(functools.partial(head, implementation=implementation)))(x, weight)
    np.testing.assert_allclose(ours, exact, atol=0.01 * abs(exact).max())


@pytest.mark.parametrize(
    ("options", "differentiated", "products"),
    [
        ({"reduction": "none"}, (0, 1), 4),
        ({"reduction": "sum"}, (0, 1), 3),
        ({"reduction": "mean"}, (0, 1), 3),
        ({"reduction": "mean", "return_entropy": True}, (0, 1), 4),
        ({"reduction": "none"}, (0,), 2),
        ({"reduction": "mean"}, (0,), 2),
        ({"reduction": "mean"}, (1,), 2),
    ],
)
def test_the_number_of_products_and_the_size_of_the_logits(options, differentiated, products):
    shapes = ((4, 4096, 2048), "bfloat16"), ((2048, 128256), "bfloat16"), ((4, 4096), "int32")
    inputs = [jax.ShapeDtypeStruct(*shape) for shape in shapes]
    loss = jax.value_and_grad(lambda *xs: sum(jax.tree.leaves(head(*xs, **options))).sum(), differentiated)
    with oajax.plan_for("sm_90"):
        gemms = [launch for launch in planned_launches(loss, *inputs) if "gemm.cu" in launch.file]
    assert len(gemms) == 2 * products  # for the first chunk, and in the loop
    assert {x.arguments["epilogue.out.data"].shape for x in gemms if x.struct == "HopperLogits"} == {(4096, 128256)}


@pytest.mark.usefixtures("each_tier")
@pytest.mark.parametrize(
    ("dtype", "classes", "is_tied", "options"),
    [
        ("bfloat16", 600, True, {"temperature": 0.7, "return_entropy": True}),
        ("float16", 555, False, {"softcap": 5.0, "z_loss": 0.01, "label_smoothing": 0.1, "reduction": "sum"}),
        ("bfloat16", 555, True, {"preferred_element_type": "float32", "reduction": "mean"}),
    ],
)
def test_several_tiles_of_logits_in_each_chunk(dtype, classes, is_tied, options, tune):
    """A third of the tokens are ignored, which leaves a whole chunk, one that ends inside a tile, and an empty one."""
    tune(sms=1, head_chunk_tokens=(160, 160), split_k_rows=128, raster_row_tiles=2)
    x, weight, labels = operands((2, 200), classes, (dtype, dtype), width=136)
    labels[:, 5::3] = -100
    ours, theirs = (
        lambda x, weight, f=f: f(x, weight.T if is_tied else weight, labels, **options)
        for f in (head, reference.linear_cross_entropy)
    )
    assert_accurate(ours, theirs, (x / 4, weight.T if is_tied else weight))


@pytest.mark.parametrize(
    ("architecture", "width", "dtype", "reason"),
    [
        ("sm_90", 64, "bfloat16", None),
        ("sm_90", 68, "bfloat16", "D is a multiple of 8"),
        ("sm_90", 64, "float32", "x is bfloat16 or float16"),
        ("sm_89", 64, "bfloat16", "sm_89 has no"),
    ],
)
def test_explain_says_once_whose_products_run(architecture, width, dtype, reason):
    shapes = ((9000, width), dtype), ((width, 1000), dtype), ((9000,), "int32")
    loss = jax.grad(functools.partial(oajax.linear_cross_entropy, reduction="sum"), (0, 1))
    with oajax.plan_for(architecture):
        calls = oajax.explain(loss, *(jax.ShapeDtypeStruct(*shape) for shape in shapes))
    assert [call.tier for call in calls].count("hopper") == (0 if reason else 3)
    assert reason in calls[0].passed_over["hopper"] if reason else not calls[0].passed_over


@pytest.mark.usefixtures("hopper_tier")
def test_logits_far_below_the_zeros_that_pad_them():
    x, weight, labels = operands((20,), 101, ("bfloat16", "bfloat16"))
    x[:, 0], weight[0] = 16, -16
    ours, theirs = (functools.partial(f, labels=labels) for f in (head, reference.linear_cross_entropy))
    assert_accurate(ours, theirs, (x, weight))


@pytest.mark.usefixtures("small_chunks", "host_executor")
@pytest.mark.parametrize("architecture", ["sm_89", "sm_90"])
def test_chunks_without_a_valid_token(architecture):
    """With XLA's products they do not run. Hopper's kernels run, and end at once."""
    x, weight, _ = operands((64,), 101, ("bfloat16", "bfloat16"))
    gradients = jax.jit(oajax.plan_for(architecture)(jax.grad(functools.partial(head, reduction="mean"), (0, 1))))
    for valid, chunks in ((0, 1), (16, 1), (17, 2), (64, 4)):
        is_valid = np.random.default_rng(0).permutation(64) < valid
        inputs = np.where(is_valid[:, None], x, x.dtype.type("nan")), weight, np.where(is_valid, 7, -100)
        host.take_calls()
        dx, dweight = jax.device_get(gradients(*jax.device_put(inputs, jax.devices("cpu")[0])))
        assert len(host.take_calls()) == (2 * chunks if architecture == "sm_89" else 4 * 4)
        assert (dx.any(1) == is_valid).all() and np.isfinite(dweight).all() and dweight.any() == (valid > 0)


@pytest.mark.usefixtures("small_chunks")
def test_a_frozen_head_still_has_every_second_derivative():
    x, weight, labels = operands((37,), 101)

    def mixed(function):
        def of_x(weight):
            loss, dx = jax.value_and_grad(lambda x: jnp.sin(function(x, weight, labels, precision="highest")).sum())(x)
            return loss + (dx**2).sum()

        return jax.value_and_grad(of_x)

    assert_close(jax.jit(mixed(head))(weight), on_cpu(mixed(reference.linear_cross_entropy), weight))


@pytest.mark.usefixtures("small_chunks", "host_executor")
@each_kind
def test_float16_on_sharded_tokens(kind):
    inputs, spec = operands((2, 96), 101, ("float16", "float32")), P("data", "model")
    gradient = jax.grad(lambda *xs: head(*xs, z_loss=0.1).sum() / 2**20, 1)
    result, _, collectives = run_sharded(gradient, inputs, make_mesh(kind, kind), (spec, P(), spec))
    assert_close(result * 2**20, on_cpu(gradient, *inputs) * 2**20)
    assert collectives == {"all-reduce"}


@pytest.mark.usefixtures("small_chunks", "host_executor")
@each_kind
@pytest.mark.parametrize(("spec", "reduction"), [(P("data", "model"), "mean"), (P(None, ("data", "model")), "none")])
def test_sharded_tokens_are_not_gathered(kind, spec, reduction):
    x, weight, labels = operands((2, 96), 101)

    def gradients(function):
        loss = functools.partial(function, reduction=reduction, precision="highest")
        return jax.value_and_grad(lambda *xs: jnp.sin(loss(*xs)).sum(), (0, 1))

    result, calls, collectives = run_sharded(
        gradients(head), (x, weight, labels), make_mesh(kind, kind), (spec, P(), spec)
    )
    assert_close(result, on_cpu(gradients(reference.linear_cross_entropy), x, weight, labels))
    assert collectives == {"all-reduce"}
    assert {np.prod(shapes[0]) for _, shapes in calls} == {16 * 128}


@pytest.mark.usefixtures("host_executor")
def test_a_sharded_vocabulary_is_gathered():
    inputs = operands((8,), 128)
    result, _, _ = run_sharded(head, inputs, make_mesh(AxisType.Explicit), (P(), P(None, "data"), P()))
    assert_close(result, on_cpu(reference.linear_cross_entropy, *inputs))


@pytest.mark.usefixtures("each_tier")
@pytest.mark.parametrize("options", [{}, {"softcap": 5.0, "z_loss": 0.01, "label_smoothing": 0.1}])
def test_a_vocabulary_that_one_block_cannot_hold(options):
    *inputs, labels = operands((6,), 37_001, ("bfloat16", "bfloat16"), width=8)
    options = {"labels": labels, "reduction": "sum", **options}
    assert_accurate(*(functools.partial(f, **options) for f in (head, reference.linear_cross_entropy)), tuple(inputs))


@pytest.mark.usefixtures("small_chunks", "each_tier")
def test_inside_batch_invariant_it_has_the_bits_of_the_two_calls():
    x, weight, labels = operands((37,), 101, ("bfloat16", "bfloat16"))
    with oajax.batch_invariant():
        logits = oajax.linear(x[5:9], weight, implementation="cuda")
        expected = oajax.softmax_cross_entropy(logits, labels[5:9], implementation="cuda")
        np.testing.assert_array_equal(jax.vjp(lambda x: head(x, weight, labels), x)[0][5:9], expected)


@pytest.mark.parametrize(("tokens", "width", "classes"), [((0,), 3, 8), ((2,), 0, 8), ((2,), 3, 0), ((), 3, 8)])
@each_reduction
def test_empty_axes_and_a_single_token(tokens, width, classes, reduction):
    inputs = normal(0, (*tokens, width)), normal(1, (width, classes))
    options = {"labels": np.zeros(tokens, int), "reduction": reduction, "precision": "highest"}
    results = [
        jax.jit(with_gradients(functools.partial(f, **options)))(inputs, np.ones(tokens * (reduction == "none")))
        for f in (head, reference.linear_cross_entropy)
    ]
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5, equal_nan=False, strict=True), *results)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"weight": np.ones((7, 3))}, ValueError, r"weight must have shape \[D, V\] with D = 3, got \(7, 3\)"),
        ({"labels": np.ones(3, int)}, ValueError, r"labels must have shape \[...\] = \(2,\)"),
        ({"labels": np.ones(2)}, TypeError, "labels must have an integer dtype"),
        ({"x": np.ones(())}, ValueError, "x must have shape"),
        ({"reduction": "average"}, ValueError, "reduction must be"),
        ({"temperature": 0}, ValueError, "temperature must be positive"),
        ({"preferred_element_type": int}, TypeError, "preferred_element_type must be a float dtype"),
        ({"softcap": -1.0}, ValueError, "softcap must be positive"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        head(**{"x": np.ones((2, 3)), "weight": np.ones((3, 7)), "labels": np.ones(2, int)} | changes)
