import functools

import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import DTYPES, assert_accurate, with_gradients
from jax.test_util import check_grads

import oajax
from oajax import reference

route_weights = functools.partial(oajax.moe_route_weights, implementation="cuda")


def run(probabilities, indices, cotangent):
    weights, (gradient,) = with_gradients(lambda p: route_weights(p, np.asarray(indices)))(
        (np.asarray(probabilities, "f4"),), np.asarray(cotangent, "f4")
    )
    return weights, gradient


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("tokens", "experts", "slots"), [((3, 37), 128, 8), ((70,), 5, 3), ((9,), 7, 40), ((), 3, 1)])
def test_accuracy_with_invalid_and_repeated_indices(tokens, experts, slots, dtype):
    random = np.random.default_rng(0)
    probabilities = random.dirichlet(np.full(experts, 2), tokens).astype(jnp.dtype(dtype))
    indices = random.integers(-1, experts + 1, (*tokens, slots))
    ours, theirs = (lambda p, f=f: f(p, indices) for f in (route_weights, reference.moe_route_weights))
    assert_accurate(ours, theirs, (probabilities,))


def test_a_repeated_expert_sums_over_its_slots():
    weights, gradient = run([0.5, 0.3, 0.2], [0, 0, 1], [1, 0, 0])
    np.testing.assert_allclose(weights, [0.3846, 0.3846, 0.2308], atol=1e-4)
    np.testing.assert_allclose(gradient, [0.1775, -0.2959, 0], atol=1e-4)


def test_no_index_wraps_or_leaves_the_row():
    weights, gradient = run([0.25, 0.75], [-1, 2**31 - 1, -(2**31), 1, 0], [np.nan, 9, 9, 1, 0])
    np.testing.assert_allclose(weights, [0, 0, 0, 0.75, 0.25])
    np.testing.assert_allclose(gradient, [-0.75, 0.25])


def test_a_huge_unsigned_index_is_invalid():
    np.testing.assert_array_equal(route_weights(np.ones(2, "f4"), np.array([2**32 - 1, 1], "u4")), [0, 1])


@pytest.mark.parametrize("row", [[0, 0, 1], [-1, 0.5, 1], [np.nan, 1, 1]])
def test_without_a_positive_sum_the_row_is_zero(row):
    weights, gradient = run([row, [1, 3, 1]], [[0, 1]] * 2, [[1, 2]] * 2)
    np.testing.assert_array_equal(weights, [[0, 0], [0.25, 0.75]])
    np.testing.assert_array_equal(gradient[0], 0)


@pytest.mark.parametrize(("tokens", "experts", "slots"), [(0, 3, 2), (2, 0, 2), (2, 3, 0)])
def test_empty(tokens, experts, slots):
    weights, gradient = run(np.ones((tokens, experts)), np.zeros((tokens, slots), int), np.ones((tokens, slots)))
    np.testing.assert_array_equal(weights, np.zeros((tokens, slots)))
    np.testing.assert_array_equal(gradient, np.zeros((tokens, experts)))


def test_gradients_against_differences():
    indices = np.array([[0, 2, 2], [3, -1, 1]])
    probabilities = jnp.array([[0.1, 0.2, 0.3, 0.4], [0.4, 0.3, 0.2, 0.1]])
    check_grads(lambda p: route_weights(p, indices), (probabilities,), order=2, modes=["rev"])


@pytest.mark.parametrize(
    ("probabilities", "indices", "error", "message"),
    [
        (np.ones((2, 3)), np.ones((2, 2)), TypeError, "expert_indices must have an integer dtype"),
        (np.ones((2, 3), int), np.ones((2, 2), int), TypeError, "probabilities must have a float dtype"),
        (np.ones((2, 3)), np.ones((3, 2), int), ValueError, r"expert_indices must have shape.*\(2, 2\), got \(3, 2\)"),
        (np.ones(()), np.ones(2, int), ValueError, "probabilities must have shape"),
    ],
)
def test_bad_arguments(probabilities, indices, error, message):
    with pytest.raises(error, match=message):
        route_weights(probabilities, indices)
