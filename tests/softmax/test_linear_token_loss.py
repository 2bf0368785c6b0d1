import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import assert_accurate, float64_program, normal, on_cpu, with_gradients
from jax import P
from meshes import each_kind, make_mesh, run_sharded
from operations import assert_close
from thresholds import planned_launches

import oajax
from oajax import reference

token_loss = functools.partial(oajax.linear_token_loss, implementation="cuda")


@pytest.fixture(autouse=True)
def small_chunks(tune):
    tune(head_chunk_tokens=(16, 16))


def operands(tokens, classes=101, dtype="float32", width=24):
    """x, the embedding, each token's advantage and temperature, and the entropy's bonus; then the labels."""
    random = np.random.default_rng(0)
    labels = np.where(random.random(tokens) < 0.7, random.integers(0, classes, tokens), -100)
    factors = normal(0, (*tokens, width), dtype), normal(1, (classes, width), dtype, scale=0.25)
    return (*factors, normal(2, tokens), random.uniform(0.5, 2, tokens).astype("f4"), np.float32(0.3)), labels


def policy_loss(function, labels, **options):
    """It is smooth, so that rounding moves no token to another branch."""

    def loss(x, embedding, advantage, temperature, bonus):
        def f(log_prob, entropy, data):
            ratio = jnp.exp(jnp.tanh(log_prob + 4))
            return jnp.where(data["counts"], ratio * data["advantage"], 0) - bonus * jnp.sqrt(entropy)

        data = {"advantage": advantage, "counts": labels % 5 > 0}
        return function(f, x, embedding.T, labels, data, temperature=temperature, **options)

    return loss


@pytest.mark.usefixtures("each_tier")
@pytest.mark.parametrize(
    ("dtype", "options"), [("bfloat16", {}), ("float16", {"softcap": 5.0}), ("float32", {"precision": "highest"})]
)
def test_accuracy(dtype, options):
    inputs, labels = operands((2, 67), dtype=dtype)
    assert_accurate(*(policy_loss(f, labels, **options) for f in (token_loss, reference.linear_token_loss)), inputs)


@pytest.mark.parametrize("implementation", ["cuda", "xla", None])
def test_it_equals_the_plain_formula_whatever_ignored_tokens_hold(implementation):
    inputs, labels = operands((37,))
    is_valid = labels >= 0

    def plain(x, embedding, advantage, temperature, bonus):
        log_probs = jax.nn.log_softmax(x @ embedding.T / temperature[:, None])
        ratio = jnp.exp(jnp.tanh(log_probs[np.arange(37), labels] + 4))
        entropy = -(jnp.exp(log_probs) * log_probs).sum(1)
        return (jnp.where(labels % 5 > 0, ratio * advantage, 0) - bonus * jnp.sqrt(entropy))[is_valid].sum()

    expected = on_cpu(with_gradients(plain), inputs, np.float32(2))
    for of_tokens in (inputs[0], *inputs[2:4]):
        of_tokens[~is_valid] = np.nan
    ours = jax.jit(
        lambda inputs, labels: with_gradients(
            policy_loss(token_loss, labels, precision="highest", implementation=implementation)
        )(inputs, jnp.float32(2))
    )
    assert_close(ours(inputs, labels), expected)
    assert not any(x.any() for x in jax.tree.leaves(ours(inputs, np.full(37, -100))))


def test_aux_has_an_entry_for_each_token_and_no_gradient():
    (x, embedding, *_), labels = operands((2, 9))

    def run(x):
        def f(log_prob, entropy, _):
            return -log_prob, {"both": jnp.stack([log_prob, entropy]), "is_likely": log_prob > -4}

        return token_loss(f, x, embedding.T, labels, has_aux=True, precision="highest")

    (total, aux), (_, tangents) = jax.jit(lambda x: jax.jvp(run, (x,), (x,)))(x)
    losses, entropies = on_cpu(
        functools.partial(reference.linear_cross_entropy, return_entropy=True), x, embedding.T, labels
    )
    assert_close((total, aux["both"]), (losses.sum(), np.stack([-losses, entropies], -1)))
    np.testing.assert_array_equal(aux["is_likely"], (labels >= 0) & (losses < 4))
    assert not tangents["both"].any()


def test_second_derivatives_in_every_argument_under_vmap():
    inputs, labels = operands((21,))

    def curvature(function):
        def loss(scales, labels):
            scaled = (scale * x for scale, x in zip(scales, inputs, strict=True))
            return jnp.sin(policy_loss(function, labels, precision="highest")(*scaled) / 10)

        return jax.vmap(jax.hessian(loss))

    arguments = np.linspace(0.8, 1.2, 10, dtype="f4").reshape(2, 5), np.stack([labels, labels[::-1]])
    assert_close(jax.jit(curvature(token_loss))(*arguments), on_cpu(curvature(reference.linear_token_loss), *arguments))


@pytest.mark.usefixtures("each_tier")
def test_float16_gradients_under_weights_of_any_size():
    """Plain jnp loses these gradients, so each class is held to a few roundings of its own terms."""
    (x, embedding, *_), labels = operands((64,), 8200, "float16")

    def gradient(function):
        def f(log_prob, entropy, weights):
            return weights[0] * log_prob + weights[1] * entropy

        return jax.grad(lambda table, weights: function(f, x.astype(dtype_of(table)), table.T, labels, weights))

    def dtype_of(table):
        return "float16" if table.dtype == jnp.float32 else table.dtype

    ours, exact = jax.jit(gradient(token_loss)), float64_program(gradient(reference.linear_token_loss))
    table, uneven = (embedding / 2).astype("f4"), np.geomspace(1e-9, 1e6, 64)
    for sizes in ((1e-20, 0), (0, 1e-20), (1e9, 1e9), (uneven, uneven[::-1])):
        weights = [np.full(64, size, "f4") for size in sizes]
        truth = exact(table, weights)
        assert (abs(ours(table, weights) - truth).max(1) <= 2**-6 * abs(truth).max(1)).all(), sizes


@pytest.mark.parametrize(("differentiated", "products"), [((0, 1, 2, 3, 4), 3), ((0,), 2), ((2, 3, 4), 1)])
def test_the_number_of_products(differentiated, products):
    inputs, labels = operands((16,), dtype="bfloat16")
    with oajax.plan_for("sm_90"):
        launches = planned_launches(jax.value_and_grad(policy_loss(token_loss, labels), differentiated), *inputs)
    assert sum("gemm.cu" in launch.file for launch in launches) == products


@pytest.mark.usefixtures("host_executor")
@each_kind
@pytest.mark.parametrize("spec", [P("data", "model"), P("data")])
def test_sharded_tokens_are_not_gathered(kind, spec):
    inputs, labels = operands((2, 48))

    def gradients(function):
        def run(inputs, labels):
            return jax.value_and_grad(lambda xs: policy_loss(function, labels, precision="highest")(*xs))(inputs)

        return run

    specs = (spec, P(), spec, spec, P()), spec
    result, _, collectives = run_sharded(gradients(token_loss), (inputs, labels), make_mesh(kind, kind), specs)
    assert_close(result, on_cpu(gradients(reference.linear_token_loss), inputs, labels))
    assert collectives == {"all-reduce"}


@pytest.mark.usefixtures("each_tier")
@pytest.mark.parametrize("classes", [101, 104])
def test_inside_batch_invariant_it_has_the_bits_of_the_two_calls(classes):
    (x, embedding, *_), labels = operands((37,), classes, "bfloat16")

    def trained(x, embedding):
        def f(log_prob, entropy, _):
            return log_prob + entropy, log_prob

        return token_loss(f, x, embedding.T, labels, has_aux=True, temperature=0.7)

    with oajax.batch_invariant():
        logits = oajax.linear(x[5:12], embedding.T, implementation="cuda")
        expected = oajax.softmax_cross_entropy(logits, labels[5:12], temperature=0.7, implementation="cuda")
        _, log_probs = jax.jit(jax.grad(trained, (0, 1), has_aux=True))(x, embedding)
    np.testing.assert_array_equal(-log_probs[5:12], expected)


@pytest.mark.parametrize(("tokens", "classes"), [((0,), 8), ((2,), 0), ((), 8)])
def test_empty_axes_and_a_single_token(tokens, classes):
    inputs = normal(0, (*tokens, 3)), normal(1, (3, classes))

    def run(function):
        def loss(x, weight):
            return function(lambda x, y, _: x + y, x, weight, np.zeros(tokens, int), precision="highest")

        return jax.jit(jax.value_and_grad(loss, (0, 1)))(*inputs)

    jax.tree.map(
        functools.partial(np.testing.assert_allclose, atol=1e-5), run(token_loss), run(reference.linear_token_loss)
    )


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"f": lambda x, y: x}, TypeError, r"f must be a function of \(log_prob, entropy, data\): too many"),
        ({"f": 3}, TypeError, "f must be a function of"),
        ({"f": lambda x, y, _: jnp.stack([x, y])}, TypeError, "f must return a float scalar"),
        ({"f": lambda x, y, _: x > y}, TypeError, "f must return a float scalar"),
        ({"f": lambda x, y, _: None}, TypeError, "f must return a float scalar"),
        ({"f": lambda x, y, _: (x, y)}, TypeError, "f must return a float scalar.*needs has_aux=True"),
        ({"has_aux": True}, TypeError, "with has_aux, f must return a pair"),
        ({"data": {"old": np.ones(3)}}, ValueError, r"data\['old'\] must have shape \[...\] = \(2,\), got \(3,\)"),
        ({"data": (np.ones(2), 0.2)}, ValueError, r"data\[1\] must have shape"),
        ({"data": "text"}, TypeError, "data must be an array"),
        ({"temperature": -1.0}, ValueError, "temperature must be positive"),
    ],
)
def test_bad_arguments(changes, error, message):
    arguments = {"f": lambda x, y, _: x, "x": np.ones((2, 3)), "weight": np.ones((3, 7)), "labels": np.ones(2, int)}
    with pytest.raises(error, match=message):
        token_loss(**arguments | changes)
