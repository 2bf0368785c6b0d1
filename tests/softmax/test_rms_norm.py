"""The RMS norm."""

import functools

import jax
import numpy as np
import pytest
from accuracy import assert_accurate, normal

import oajax
from oajax import reference

rms_norm = functools.partial(oajax.rms_norm, implementation="cuda")


def test_the_definition_by_hand():
    np.testing.assert_allclose(reference.rms_norm(np.array([1.0, 7.0]), np.array([5.0, 10.0]), eps=0), [1, 14], 1e-6)


@pytest.mark.usefixtures("each_tier")
@pytest.mark.parametrize(
    ("width", "dtype", "weight_dtype"),
    [
        (3, "float32", None),
        (128, "bfloat16", "float32"),
        (1001, "float16", "float16"),
        (4096, "bfloat16", "bfloat16"),
        (12288, "bfloat16", "float32"),
        (40001, "float32", "bfloat16"),
    ],
)
def test_accuracy_and_that_a_row_stands_alone(width, dtype, weight_dtype):
    x, weight = normal(0, (2, 3, width), dtype, 30), weight_dtype and normal(1, (width,), weight_dtype)
    (out, _), _ = assert_accurate(rms_norm, reference.rms_norm, (x, weight))
    np.testing.assert_array_equal(rms_norm(x[1, 2], weight), out[1, 2])


def test_a_row_of_zeros_and_empty_sizes():
    for shape in [(2, 8), (0, 8), (2, 0)]:
        out, pull = jax.vjp(rms_norm, np.zeros(shape, "f4"), np.ones(shape[1], "f4"))
        assert out.shape == shape
        assert not out.any()
        assert all(np.isfinite(gradient).all() for gradient in pull(np.ones(shape, "f4")))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": np.ones(())}, ValueError, "x must have shape"),
        ({"x": np.ones(4, "i4")}, TypeError, "x must have a float dtype"),
        ({"weight": np.ones(3)}, ValueError, r"weight must have shape \[D\] = \(4,\)"),
        ({"eps": -1}, ValueError, "eps must not be negative"),
        ({"eps": np.ones(1)}, TypeError, "eps must be a number"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        oajax.rms_norm(**{"x": np.ones(4)} | changes)
