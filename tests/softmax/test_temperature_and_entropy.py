import functools

import jax
import numpy as np
import pytest
from accuracy import assert_accurate, normal, with_gradients
from jax.test_util import check_grads

import oajax
from oajax import reference

cross_entropy = functools.partial(oajax.softmax_cross_entropy, implementation="cuda", return_entropy=True)
each_implementation = pytest.mark.parametrize("implementation", ["cuda", "xla", None])


@pytest.mark.parametrize(
    ("shape", "dtype", "of_temperature", "options"),
    [
        ((2, 70, 10), "float32", (2, 70), {"softcap": 5.0, "z_loss": 0.01, "label_smoothing": 0.1}),
        ((70, 401), "float16", (), {}),
        ((2, 3, 50257), "bfloat16", (2, 1), {"label_smoothing": 0.1}),
    ],
)
def test_accuracy(shape, dtype, of_temperature, options):
    random = np.random.default_rng(0)
    labels, temperature = random.integers(0, shape[-1], shape[:-1]), random.uniform(0.3, 2, of_temperature).astype("f4")
    labels.flat[:3] = 0, shape[-1] - 1, -100
    ours, theirs = (
        lambda logits, temperature, f=f: f(logits, labels, temperature=temperature, return_entropy=True, **options)
        for f in (cross_entropy, reference.softmax_cross_entropy)
    )
    assert_accurate(ours, theirs, (normal(0, shape, dtype, scale=3), temperature))


@each_implementation
@pytest.mark.parametrize("mask", [-np.inf, np.finfo("f4").min, -1e38, -(2.0**99)])
def test_known_entropies_beside_hidden_classes_and_an_ignored_line(mask, implementation):
    logits, labels = np.full((3, 20_000), mask, "f4"), np.array([5, 19_999, -100])
    logits[0, 4:12], logits[1, -2:], logits[2] = 1e4, (0, np.log(3) / 2), np.nan

    def run(logits, temperature):
        return cross_entropy(logits, labels, temperature=temperature, implementation=implementation)

    cotangents = (np.array([1, 1, np.nan], "f4"),) * 2
    (loss, entropy), (dlogits, dtemperature) = jax.jit(with_gradients(run))(
        (logits, np.array([0.3, 0.5, 0], "f4")), cotangents
    )
    np.testing.assert_allclose(loss, [np.log(8), -np.log(0.75), 0], rtol=1e-6)
    np.testing.assert_allclose(entropy, [np.log(8), -np.log(0.25) / 4 - 0.75 * np.log(0.75), 0], rtol=1e-6)
    np.testing.assert_allclose(dtemperature[1:], [np.log(3) / 2 + 3 / 8 * np.log(3) ** 2, 0], rtol=1e-5)
    assert np.isfinite(dlogits).all() and not np.asarray(dlogits)[~(logits > mask)].any()


def test_the_loss_has_the_same_bits_however_its_options_are_given():
    logits, labels = normal(0, (3, 20_000), "bfloat16", scale=3), np.arange(3)
    run = functools.partial(oajax.softmax_cross_entropy, logits, labels, implementation="cuda")
    for temperature in (1.0, 0.7):
        traced = jax.jit(lambda x: run(temperature=x))(temperature)
        np.testing.assert_array_equal(run(temperature=temperature), traced)
        np.testing.assert_array_equal(run(temperature=temperature, return_entropy=True)[0], traced)


def test_second_derivatives():
    def run(logits, temperature):
        return cross_entropy(logits, np.array([1, -1, 4]), temperature=temperature, softcap=4.0, z_loss=0.1)

    check_grads(jax.jit(run), (normal(0, (3, 5)), np.array([0.7, 1, 1.5], "f4")), order=2, eps=1e-2)


@each_implementation
def test_a_traced_temperature_that_is_not_positive_gives_nan(implementation):
    results = cross_entropy(
        normal(0, (3, 5)), np.arange(3), temperature=np.array([0, -1, 1], "f4"), implementation=implementation
    )
    assert (np.isnan(np.array(results)) == [True, True, False]).all()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"temperature": 0}, ValueError, "temperature must be positive"),
        ({"temperature": np.float32(-1)}, ValueError, "temperature must be positive"),
        ({"temperature": 1e-50}, ValueError, "temperature must be positive, and within the range of float32"),
        ({"temperature": np.inf}, ValueError, "temperature must be finite"),
        ({"temperature": np.ones(3)}, ValueError, r"temperature must broadcast to \[...\] = \(2,\), got \(3,\)"),
        ({"temperature": None}, TypeError, "temperature must be a number or an array"),
        ({"return_entropy": 1}, TypeError, "return_entropy must be True or False"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        cross_entropy(np.ones((2, 3), "f4"), np.ones(2, int), **options)
