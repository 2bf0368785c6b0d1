import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from accuracy import assert_accurate, normal, with_gradients
from jax.test_util import check_grads
from operations import assert_close

import oajax
from oajax import reference

cross_entropy = functools.partial(oajax.softmax_cross_entropy, implementation="cuda")


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((3, 7, 10), "float32"), ((5, 1000), "float16"), ((9, 401), "float32"), ((5, 50257), "bfloat16")],
)
def test_accuracy(shape, dtype):
    labels = np.random.default_rng(0).integers(0, shape[-1], shape[:-1], "i4")
    labels.flat[:3] = 0, shape[-1] - 1, -100
    ours, theirs = (functools.partial(f, labels=labels) for f in (cross_entropy, reference.softmax_cross_entropy))
    loss, _ = assert_accurate(ours, theirs, (normal(0, shape, dtype, scale=3),))[0]
    assert loss.dtype == np.float32


@pytest.mark.parametrize("implementation", ["cuda", "xla", None])
def test_it_matches_optax(implementation):
    logits, labels = normal(0, (4, 10), scale=3), np.array([0, 9, 3, 3])
    logits[0, 5], logits[1] = -np.inf, 1e10
    functions = (
        functools.partial(cross_entropy, implementation=implementation),
        optax.softmax_cross_entropy_with_integer_labels,
    )
    (loss, gradient), theirs = (
        jax.jit(with_gradients(functools.partial(f, labels=labels)))((logits,), normal(1, (4,))) for f in functions
    )
    np.testing.assert_allclose(loss[1], np.log(10), rtol=1e-6)
    assert_close(*jax.tree.map(lambda x: np.delete(x, 1, 0), ((loss, gradient), theirs)))


@pytest.mark.parametrize("implementation", ["cuda", "xla", None])
def test_a_label_outside_the_row_gives_zero_even_beside_nan(implementation):
    labels = np.array([-100, -1, 10, 2**31 - 1, -(2**31)], "i4")
    run = jax.jit(with_gradients(functools.partial(cross_entropy, labels=labels, implementation=implementation)))
    loss, (gradient,) = run((np.full((5, 10), np.nan, "f4"),), np.full(5, np.inf, "f4"))
    assert not loss.any() and not gradient.any()


EVERY_OPTION = {"softcap": 5.0, "z_loss": 0.01, "label_smoothing": 0.1}


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((70, 10), "float32", EVERY_OPTION),
        ((70, 401), "float16", {"softcap": 30.0}),
        ((70, 1000), "bfloat16", {"z_loss": 0.01}),
        ((5, 50257), "bfloat16", EVERY_OPTION),
    ],
)
def test_accuracy_with_options(shape, dtype, options):
    labels = np.random.default_rng(0).integers(0, shape[-1], shape[:-1], "i4")
    labels[:3] = 0, shape[-1] - 1, -100
    ours, theirs = (
        functools.partial(f, labels=labels, **options) for f in (cross_entropy, reference.softmax_cross_entropy)
    )
    assert_accurate(ours, theirs, (normal(0, shape, dtype, scale=8),))


@pytest.mark.parametrize("implementation", ["cuda", "xla", None])
def test_the_options_match_optax(implementation):
    logits, labels = normal(0, (4, 10), scale=3), np.array([0, 9, 3, 3])
    logits[0, 5] = -np.inf

    def composed(logits):
        capped = 5 * jnp.tanh(logits / 5)
        targets = optax.smooth_labels(jax.nn.one_hot(labels, 10), 0.1)
        return optax.softmax_cross_entropy(capped, targets) + 0.01 * jax.nn.logsumexp(capped, -1) ** 2

    ours = functools.partial(cross_entropy, labels=labels, implementation=implementation, **EVERY_OPTION)
    assert_close(*(jax.jit(with_gradients(f))((logits,), normal(1, (4,))) for f in (ours, composed)))


@pytest.mark.parametrize("implementation", ["cuda", None])
def test_smoothing_beside_huge_and_infinite_logits(implementation):
    logits = np.array([[1e10] * 3, [0, -1e30, 0], [0, -np.inf, 0], [0, -np.inf, 0], [np.nan] * 3], "f4")
    loss = cross_entropy(logits, np.array([0, 1, 0, 1, 3]), label_smoothing=0.25, implementation=implementation)
    np.testing.assert_allclose(loss, [np.log(3), (0.75 + 0.25 / 3) * 1e30, np.inf, np.inf, 0], rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"softcap": 0}, ValueError, "softcap must be positive"),
        ({"z_loss": -1}, ValueError, "z_loss must not be negative"),
        ({"label_smoothing": 1.5}, ValueError, r"label_smoothing must be in \[0, 1\]"),
        ({"label_smoothing": np.ones(2)}, TypeError, "label_smoothing must be a number"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        cross_entropy(np.ones((2, 3)), np.ones(2, int), **options)


def test_only_a_summary_is_saved_beside_the_logits():
    logits = jax.ShapeDtypeStruct((4, 1000), jnp.bfloat16)
    pull = jax.eval_shape(lambda x: jax.vjp(lambda x: cross_entropy(x, np.zeros(4, int)), x)[1], logits)
    assert [x.dtype for x in jax.tree.leaves(pull) if x.size > 8] == [jnp.bfloat16]


def test_gradients_against_differences():
    function = jax.jit(functools.partial(cross_entropy, labels=np.array([2, -1, 9])))
    check_grads(function, (jnp.asarray(normal(0, (3, 10))),), order=2, modes=["rev"], eps=1e-2)


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_empty(shape):
    run = with_gradients(functools.partial(cross_entropy, labels=np.zeros(shape[0], int)))
    loss, (gradient,) = jax.jit(run)((np.ones(shape, "f4"),), np.ones(shape[0]))
    assert (loss.tolist(), gradient.shape) == ([0] * shape[0], shape)


@pytest.mark.parametrize(
    ("logits", "labels", "error", "message"),
    [
        (np.ones((2, 3)), np.ones(2), TypeError, "labels must have an integer dtype"),
        (np.ones((2, 3)), np.ones((2, 1), int), ValueError, r"labels must have shape.*\(2,\), got \(2, 1\)"),
        (np.ones((2, 3), int), np.ones(2, int), TypeError, "logits must have a float dtype"),
        (np.ones(()), np.ones((), int), ValueError, "logits must have shape"),
    ],
)
def test_bad_arguments(logits, labels, error, message):
    with pytest.raises(error, match=message):
        cross_entropy(logits, labels)


@pytest.mark.gpu
def test_more_than_two_billion_logits():
    @jax.jit
    def last_row(row):
        logits = jnp.zeros((2**31 // len(row) + 2, len(row)), row.dtype).at[-1].set(row)
        loss, (gradient,) = with_gradients(lambda x: cross_entropy(x, jnp.full(len(x), 7)))(
            (logits,), jnp.ones(len(logits))
        )
        return loss[-1], gradient[-1].astype(jnp.float32)

    row = normal(0, (50257,), "bfloat16")
    expected = jax.value_and_grad(reference.softmax_cross_entropy)(row, 7)
    assert_close(last_row(row), (expected[0], expected[1].astype(jnp.float32)))
