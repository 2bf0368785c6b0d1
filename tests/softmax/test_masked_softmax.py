import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import DTYPES, assert_accurate, normal, with_gradients
from jax.test_util import check_grads

import oajax
from oajax import reference

masked_softmax = functools.partial(oajax.masked_softmax, implementation="cuda")


def check_masked(scores, mask, **options):
    if mask is not None and mask.dtype != bool:
        inputs = (scores, mask)
    else:
        inputs, options = (scores,), {"mask": mask, **options}
    ours, theirs = (functools.partial(f, **options) for f in (masked_softmax, reference.masked_softmax))
    return assert_accurate(ours, theirs, inputs)[0]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [20, 32, 33, 600])
def test_masked_causal_with_a_float_mask(width, dtype):
    shape = (3, min(width, 40), width)
    y, _ = check_masked(normal(0, shape, dtype, 3), normal(1, shape, dtype), scale=0.7, is_causal=True)
    assert not np.triu(y, 1).any()


@pytest.mark.parametrize("mask_shape", [(12,), (7, 1), (2, 1, 1, 12), (3, 7, 12), (2, 1, 7, 12), ()])
@pytest.mark.parametrize("kind", ["float32", "bool"])
def test_masks_broadcast(mask_shape, kind):
    mask = np.asarray(normal(1, mask_shape))
    scores = normal(0, (2, 3, 7, 12), "bfloat16", 3)
    check_masked(scores, mask > -0.5 if kind == "bool" else mask, scale=-1.5)


def test_masked_rows_longer_than_a_block():
    check_masked(normal(0, (3, 9001), scale=3), normal(1, (9001,)), is_causal=True)


def test_more_rows_than_columns():
    check_masked(normal(0, (9, 4)), None, is_causal=True)


def test_a_row_with_nothing_visible_does_not_leak_the_future():
    mask = np.where(np.tri(5, dtype=bool), -np.inf, 0).astype("f4")
    y, gradients = check_masked(normal(0, (5, 5)), mask, is_causal=True)
    assert not y.any()
    assert not np.any(gradients)


def test_hidden_nan_does_not_matter():
    scores = np.array([[0, np.nan, 0, np.nan]], "f4")
    y, (dx,) = with_gradients(lambda x: masked_softmax(x, ~np.isnan(scores)))((scores,), np.eye(1, 4))
    np.testing.assert_array_equal(y, [[0.5, 0, 0.5, 0]])
    np.testing.assert_array_equal(dx, [[0.25, 0, -0.25, 0]])


def test_huge_finite_numbers():
    scores = np.array([[1e10, 1e10, 9e9, 0], [1, 2, 3, 4]], "f4")
    mask = np.array([[0, 0, 0, 0], [np.finfo("f4").min, 0, np.finfo("f4").min, 0]], "f4")
    check_masked(scores, mask, scale=0.3)


def test_a_traced_scale_is_differentiable():
    ours, theirs = (lambda x, s, f=f: f(x, scale=s) for f in (masked_softmax, reference.masked_softmax))
    assert_accurate(ours, theirs, (normal(0, (5, 8), "bfloat16"), np.float32(0.6)))


@pytest.mark.usefixtures("hopper_tier")
def test_masked_rows_across_a_cluster():
    check_masked(normal(0, (2, 9001), scale=3), normal(1, (9001,)) > -1, scale=0.5)


def test_the_cotangent_of_a_hidden_column_does_not_matter():
    run = jax.jit(with_gradients(functools.partial(masked_softmax, is_causal=True)))
    inputs, cotangent = (normal(0, (5, 8)), normal(1, (8,))), normal(2, (5, 8))
    dirty = np.where(np.tri(5, 8, dtype=bool), cotangent, np.nan)
    jax.tree.map(np.testing.assert_array_equal, run(inputs, dirty), run(inputs, cotangent))


def test_gradients_against_differences():
    inputs = jnp.asarray(normal(0, (3, 7, 12))), jnp.asarray(normal(1, (7, 12)))
    function = jax.jit(functools.partial(masked_softmax, scale=0.5, is_causal=True))
    check_grads(function, inputs, order=2, modes=["rev"], eps=1e-2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: masked_softmax(np.ones(3)), ValueError, r"scores must have shape \[..., T, S\]"),
        (lambda: masked_softmax(np.ones((2, 3)), np.ones(2)), ValueError, r"mask must broadcast.*\(2,\)"),
        (lambda: masked_softmax(np.ones((2, 3)), np.ones(3, int)), TypeError, "mask must have a float or bool"),
        (lambda: masked_softmax(np.ones((2, 3)), scale=np.ones(3)), ValueError, "scale must be a scalar"),
        (lambda: masked_softmax(np.ones((2, 3)), is_causal="no"), TypeError, "is_causal must be True or False"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
