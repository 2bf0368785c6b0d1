"""The RMS norm and the layer norm."""

import functools

import jax
import numpy as np
import pytest
from accuracy import assert_accurate, in_float64, normal, with_gradients
from thresholds import TUNING, planned_launches

import oajax
from oajax import reference

rms_norm = functools.partial(oajax.rms_norm, implementation="cuda")
layer_norm = functools.partial(oajax.layer_norm, implementation="cuda")


def test_the_definition_by_hand():
    np.testing.assert_allclose(reference.rms_norm(np.array([1.0, 7.0]), np.array([5.0, 10.0]), eps=0), [1, 14], 1e-6)
    by_hand = reference.layer_norm(np.array([1.0, 7.0]), np.array([5.0, 10.0]), np.array([1.0, 2.0]), eps=16)
    np.testing.assert_allclose(by_hand, [-2, 8], 1e-6)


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
    bias = normal(2, (width,), dtype)
    (out, _), _ = assert_accurate(layer_norm, reference.layer_norm, (x, weight, bias))
    np.testing.assert_array_equal(layer_norm(x[1, 2], weight, bias), out[1, 2])


@pytest.mark.parametrize(
    ("rows", "width", "dtype"),
    [
        (2048, 3, "float32"),
        (2047, 128, "bfloat16"),
        (40000, 24, "bfloat16"),
        (33, 1001, "float16"),
        (5, 8192, "float32"),
    ],
)
def test_the_kernel_that_sums_the_weights_gradient(rows, width, dtype, tune):
    tune(norm_sum_rows=5)
    x, weight, bias = normal(0, (rows, width), dtype, 3), normal(1, (width,)), normal(2, (width,))
    assert_accurate(rms_norm, reference.rms_norm, (x, weight))
    assert_accurate(layer_norm, reference.layer_norm, (x, weight, bias))


@pytest.mark.usefixtures("host_executor")
def test_that_kernel_under_vmap_and_on_meshes(tune):
    tune(norm_sum_rows=5)
    x, weight, bias = normal(0, (4, 6, 40)), normal(1, (4, 40)), normal(2, (40,))
    assert_accurate(*(jax.vmap(norm, (0, 0, None)) for norm in (layer_norm, reference.layer_norm)), (x, weight, bias))
    run = jax.jit(with_gradients(lambda x, bias: layer_norm(x, None, bias)))
    expected = run((x, bias), x)
    for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
        with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"), (kind, kind), devices=jax.devices("cpu"))):
            sharded = jax.device_put(x, jax.P("a", "b"))
            results = run((sharded, bias), sharded)
        jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), results, expected)


def test_which_calls_get_that_kernel():
    def has_sums(rows, width):
        x, weight = (jax.ShapeDtypeStruct(shape, "f4") for shape in [(rows, width), (width,)])
        launches = planned_launches(with_gradients(rms_norm), (x, weight), x)
        return "NormBackwardWithSums" in [launch.struct for launch in launches]

    rows = TUNING.norm_sum_rows
    assert (has_sums(rows, 8192), has_sums(rows - 1, 8192), has_sums(rows, 8193)) == (True, False, False)


@pytest.mark.parametrize("implementation", ["cuda", None, "xla"])
@pytest.mark.parametrize("width", [1001, 40000])
def test_a_mean_that_is_far_larger_than_the_spread(implementation, width):
    """The last row is constant, and the one before has its first value far from all others."""
    x = normal(0, (5, width)) * np.float32([[1], [1], [2**-9], [1], [0]]) + np.float32(
        [[1e4], [-3e6], [999], [0], [1e5]]
    )
    x[3, 0] = 1e4
    run = with_gradients(functools.partial(oajax.layer_norm, eps=1e-12, implementation=implementation))
    arguments = (x, normal(1, (width,))), normal(2, x.shape)
    exact = in_float64(with_gradients(functools.partial(reference.layer_norm, eps=1e-12)), *arguments)
    for ours, theirs in zip(*map(jax.tree.leaves, (run(*arguments), exact)), strict=True):
        assert (np.abs(ours - theirs).max(-1) <= 2e-5 * np.abs(theirs).max(-1)).all()


@pytest.mark.parametrize("norm", [rms_norm, layer_norm])
def test_a_row_of_zeros_and_empty_sizes(norm):
    for shape in [(2, 8), (0, 8), (2, 0)]:
        out, pull = jax.vjp(norm, np.zeros(shape, "f4"), np.ones(shape[1], "f4"))
        assert out.shape == shape
        assert not out.any()
        assert all(np.isfinite(gradient).all() for gradient in pull(np.ones(shape, "f4")))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": np.ones(())}, ValueError, "x must have shape"),
        ({"x": np.ones(4, "i4")}, TypeError, "x must have a float dtype"),
        ({"weight": np.ones(3)}, ValueError, r"weight must have shape \[D\] = \(4,\)"),
        ({"bias": np.ones((1, 4))}, ValueError, r"bias must have shape \[D\] = \(4,\)"),
        ({"eps": -1}, ValueError, "eps must not be negative"),
        ({"eps": np.ones(1)}, TypeError, "eps must be a number"),
    ],
)
def test_bad_arguments(changes, error, message):
    for norm in (oajax.layer_norm, *[oajax.rms_norm] * ("bias" not in changes)):
        with pytest.raises(error, match=message):
            norm(**{"x": np.ones(4)} | changes)
