"""The three losses and `sample`, with the vocabulary on an Explicit axis."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import assert_accurate, normal, on_cpu
from jax import P
from jax.sharding import AxisType
from meshes import make_mesh, place, run_on_shards
from operations import assert_close, gradient_of

import oajax
from oajax import reference
from oajax._ops.softmax.cross_entropy_passes import Backward, LossOptions
from oajax._ops.softmax.sharded_vocabulary import ShardedVocabulary
from oajax._runtime import current_target

pytestmark = pytest.mark.usefixtures("host_executor")
TOKENS, WIDTH = 24, 16
EVERY_OPTION = {"softcap": 5.0, "z_loss": 0.01, "label_smoothing": 0.1, "return_entropy": True}
TEMPERATURE = np.linspace(0.5, 2, TOKENS, dtype="f4")


@pytest.fixture
def mesh():
    return make_mesh(AxisType.Explicit, AxisType.Explicit)


def labels_of(classes, tokens=TOKENS):
    labels = np.random.default_rng(0).integers(0, classes, tokens, "i4")
    labels[:6] = 0, classes // 2 - 1, classes // 2, classes - 1, -100, classes
    return labels


def stacked(results):
    return jnp.stack(jax.tree.leaves(results))


@pytest.mark.parametrize(
    ("implementation", "options"),
    [("cuda", {}), ("cuda", EVERY_OPTION), (None, EVERY_OPTION), ("xla", EVERY_OPTION), (None, {"label_smoothing": 1})],
)
def test_cross_entropy(mesh, implementation, options):
    def loss(function):
        return gradient_of(lambda x, t, y: stacked(function(x, y, temperature=t, **options)))

    inputs = normal(0, (TOKENS, 202), scale=3), TEMPERATURE, labels_of(202)
    inputs[0][4] = np.nan
    ours = loss(functools.partial(oajax.softmax_cross_entropy, implementation=implementation))
    result, traffic = run_on_shards(ours, inputs, mesh, (P("data", "model"), P(), P("model")))
    assert_close(result, on_cpu(loss(reference.softmax_cross_entropy), *inputs))
    assert result[1][0].sharding.spec == P("data", "model")
    assert sum(traffic.values()) < inputs[0].nbytes / 16


@pytest.mark.gpu
@pytest.mark.parametrize("classes", [101, 37_984])
def test_the_stack_of_four_shards_on_one_gpu(classes):
    options, starts = LossOptions(**EVERY_OPTION), jnp.arange(4) * classes
    vocabulary = ShardedVocabulary(options, current_target("cuda"), starts, classes)

    def ours(logits, labels, temperature):
        stack, ones = jnp.stack(jnp.split(logits, 4, -1)), jnp.ones(TOKENS)
        measured = vocabulary.measure(stack, labels, temperature)
        of_lines = labels, temperature, measured.summary, measured.entropy, ones, ones
        return measured[:2], jnp.concatenate(vocabulary.dlogits(Backward(options), stack, *of_lines), -1)

    def whole(logits, labels, temperature):
        loss = functools.partial(reference.softmax_cross_entropy, labels=labels, temperature=temperature)
        results, pull_back = jax.vjp(functools.partial(loss, **EVERY_OPTION), logits)
        return results, *pull_back((jnp.ones(TOKENS),) * 2)

    inputs = normal(0, (TOKENS, 4 * classes), scale=3), labels_of(4 * classes), TEMPERATURE
    assert_close(jax.jit(ours)(*inputs), on_cpu(whole, *inputs))


@pytest.mark.parametrize("implementation", ["cuda", None])
def test_shards_that_are_masked_or_far_below_the_others(mesh, implementation):
    def loss(function):
        return gradient_of(lambda x, t, y: stacked(function(x, y, temperature=t, return_entropy=True)))

    logits, labels = normal(0, (4, 8)), np.int32([0, 1, 2, 7])
    logits[0, 2:], logits[1, 2:], logits[2] = -np.inf, np.finfo("f4").min, logits[2] + 1000
    logits[3, :6] -= 200
    inputs, ours = (
        (logits, np.float32([1, 2, 1, 0.5]), labels),
        functools.partial(oajax.softmax_cross_entropy, implementation=implementation),
    )
    result, _ = run_on_shards(loss(ours), inputs, mesh, (P(None, ("data", "model")), P(), P()))
    assert_close(
        result, on_cpu(loss(reference.softmax_cross_entropy), *inputs), 1e-3
    )  # float32's step at 1000 is 6e-5.


def head_of(library, name, **options):
    """A function of x, the weight, the temperature and the labels."""

    def token_loss(x, weight, temperature, labels):
        def f(log_prob, entropy, advantage):
            return advantage * jnp.exp(log_prob) - entropy * temperature[0], log_prob

        given = {"temperature": temperature, "has_aux": True, "softcap": 5.0} | options
        total, aux = library.linear_token_loss(f, x, weight, labels, x[:, 0], **given)
        return total / TOKENS + aux

    def cross_entropy(x, weight, temperature, labels):
        given = (EVERY_OPTION if name == "none" else {}) | options
        return stacked(
            library.linear_cross_entropy(x, weight, labels, reduction=name, temperature=temperature, **given)
        )

    return token_loss if name == "token loss" else cross_entropy


@pytest.mark.parametrize(
    ("name", "implementation", "of_tokens"),
    [
        ("mean", "cuda", "data"),
        ("none", "cuda", ("data", "model")),
        ("token loss", "cuda", "data"),
        ("token loss", None, "model"),
        ("none", "xla", None),
    ],
    ids=str,
)
def test_the_head_on_tied_embeddings(mesh, tune, name, implementation, of_tokens):
    tune(head_chunk_tokens=(8, 8))

    def loss(head):
        return gradient_of(lambda x, embedding, *others: head(x, embedding.T, *others), range(3))

    inputs = normal(0, (TOKENS, WIDTH)), normal(1, (1002, WIDTH), scale=0.3), TEMPERATURE, labels_of(1002)
    ours = loss(head_of(oajax, name, implementation=implementation, precision="highest"))
    result, traffic = run_on_shards(ours, inputs, mesh, (P(of_tokens), P("model"), P(), P(of_tokens)))
    assert_close(result, on_cpu(loss(head_of(reference, name)), *inputs))
    assert result[1][1].sharding.spec[0] == "model"
    assert traffic.get("all-gather", 0) < inputs[1].nbytes / 8


@pytest.mark.parametrize(("dtype", "classes"), [("bfloat16", 256), ("float16", 202)])
def test_the_head_on_hoppers_products(mesh, tune, dtype, classes):
    labels = labels_of(classes, 140)

    def ours(x, weight):
        results = oajax.linear_cross_entropy(x, weight, labels, implementation="cuda", **EVERY_OPTION)
        return jax.reshard(results, jax.NamedSharding(mesh, P()))

    inputs = normal(0, (140, 24), dtype), normal(1, (24, classes), dtype, scale=0.5)
    inputs = place(inputs, mesh, (P("data"), P(None, "model")))
    with oajax.plan_for("sm_90"):
        tune(head_chunk_tokens=(48, 48))
        assert_accurate(ours, functools.partial(reference.linear_cross_entropy, labels=labels, **EVERY_OPTION), inputs)


@pytest.mark.parametrize("name", ["logits", "mean", "none", "token loss"])
def test_tangents_and_second_derivatives(mesh, name):
    def derivatives(library):
        def of_logits(x, weight, temperature, labels):
            return stacked(library.softmax_cross_entropy(x @ weight, labels, temperature=temperature, **EVERY_OPTION))

        def run(*inputs):
            function = functools.partial(
                of_logits if name == "logits" else head_of(library, name), labels=labels_of(64)
            )
            return jax.jvp(function, inputs, inputs)[1], jax.jvp(gradient_of(function, range(3)), inputs, inputs)[1]

        return run

    inputs = normal(0, (TOKENS, WIDTH)), normal(1, (WIDTH, 64), scale=0.3), TEMPERATURE
    result, _ = run_on_shards(derivatives(oajax), inputs, mesh, (P("data"), P(None, "model"), P()))
    assert_close(result, on_cpu(derivatives(reference), *inputs))


@pytest.mark.parametrize(("rows", "of_rows"), [((), ()), ((5,), (None,)), ((2, 3), ("data", None))], ids=str)
def test_sample_draws_the_tokens_of_an_unsharded_call(mesh, rows, of_rows):
    def draw(logits, key, top_p):
        options = {"temperature": 0.7, "top_k": 50, "top_p": top_p, "min_p": 0.01, "softcap": 9.0}
        return oajax.sample(key, logits, **options, implementation="cuda")

    inputs = normal(0, (*rows, 202), "bfloat16", 2), np.uint32([1, 2]), np.abs(normal(1, rows, scale=0.5))
    result, traffic = run_on_shards(draw, inputs, mesh, (P(*of_rows, "model"), P(), P()))
    whole = on_cpu(draw, *inputs)
    np.testing.assert_array_equal(result.token, whole.token)
    assert_close(result.log_prob, whole.log_prob)
    assert result.token.sharding.spec == P(*of_rows) and traffic["all-gather"] < 202 * 2


@oajax.batch_invariant()
def test_a_sampler_has_the_bits_of_a_trainer_on_as_many_shards(mesh):
    def sampler(x, weight):
        logits = oajax.linear(x, weight, implementation="cuda")
        return oajax.sample(jax.random.key(0), logits, temperature=0.7, implementation="cuda")

    def trainer(x, weight, tokens):
        return oajax.linear_cross_entropy(
            x, weight, tokens, temperature=0.7, return_entropy=True, implementation="cuda"
        )

    x, weight = normal(0, (TOKENS, WIDTH), "bfloat16"), normal(1, (WIDTH, 256), "bfloat16")
    drawn, _ = run_on_shards(sampler, (x[:3], weight), mesh, (P(), P(None, "model")))
    inputs, specs = (x, weight, np.resize(drawn.token, TOKENS)), (P("data"), P(None, "model"), P("data"))
    (losses, _), _ = run_on_shards(trainer, inputs, mesh, specs)
    np.testing.assert_array_equal(np.asarray(losses)[:3], -np.asarray(drawn.log_prob))
    with jax.set_mesh(mesh):
        oajax.check_invariant(trainer, *place(inputs, mesh, specs))


def test_eager_calls_and_vmap(mesh):
    x, weight, labels = normal(0, (2, 8, WIDTH)), normal(1, (WIDTH, 64)), labels_of(64, 16).reshape(2, 8)

    def calls(x, weight, logits, labels):
        losses = oajax.linear_cross_entropy(x, weight, labels), oajax.softmax_cross_entropy(logits, labels)
        return *losses, oajax.sample(jax.random.key(0), logits, temperature=0)

    inputs, specs = (x, weight, x @ weight, labels), (P("data"), P(None, "model"), P("data", None, "model"), P("data"))
    expected = on_cpu(calls, *inputs)
    assert_close(calls(*place(inputs, mesh, specs)), expected)
    assert_close(run_on_shards(jax.vmap(calls, (0, None, 0, 0)), inputs, mesh, specs)[0], expected)


def test_an_eager_loss_of_your_own_needs_no_mesh_context(mesh):
    inputs = normal(0, (8, WIDTH)), normal(1, (WIDTH, 64)), labels_of(64, 8)
    loss = functools.partial(oajax.linear_token_loss, lambda p, h, _: (p * h, h), has_aux=True)
    assert_close(loss(*place(inputs, mesh, (P("data"), P(None, "model"), P("data")))), on_cpu(loss, *inputs))


@pytest.mark.parametrize(("shape", "tokens"), [((4, 1), 8), ((2, 2), 0)], ids=["one shard", "no tokens"])
def test_a_mesh_axis_of_size_one_and_an_empty_batch(shape, tokens):
    def calls(x, weight, labels):
        losses = gradient_of(oajax.linear_cross_entropy)(x, weight, labels)
        return losses, oajax.sample(jax.random.key(0), x @ weight, top_k=3)

    mesh = jax.make_mesh(shape, ("data", "model"), (AxisType.Explicit,) * 2, devices=jax.devices("cpu"))
    inputs = normal(0, (tokens, WIDTH)), normal(1, (WIDTH, 36)), np.arange(tokens, dtype="i4")
    result, _ = run_on_shards(calls, inputs, mesh, (P("data"), P(None, "model"), P("data")))
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), result, on_cpu(calls, *inputs))
