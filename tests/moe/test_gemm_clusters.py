"""On Hopper, two blocks share b. Each has the bits that it would have alone."""

import functools

import jax
import numpy as np
import pytest
from accuracy import normal, with_gradients
from thresholds import TUNING, planned_launches

import oajax

pytestmark = pytest.mark.usefixtures("hopper_tier")
linear = functools.partial(oajax.linear, implementation="cuda")


def clusters_of(function, *inputs):
    return [launch.cluster for launch in planned_launches(function, *inputs) if "gemm.cu" in launch.file]


def assert_clusters_change_no_bit(tune, function, shapes, clusters, spoil=lambda inputs, cotangent: None):
    inputs = [normal(seed, shape, "bfloat16") for seed, shape in enumerate(shapes)]
    cotangent = normal(99, jax.eval_shape(function, *inputs).shape, "bfloat16")
    spoil(inputs, cotangent)
    tune(split_k_rows=2**30)
    assert set(clusters_of(with_gradients(function), inputs, cotangent)) == {1}
    alone = jax.jit(with_gradients(function))(inputs, cotangent)
    tune(sms=1, raster_row_tiles=2)
    assert clusters_of(with_gradients(function), inputs, cotangent) == clusters
    for ours, expected in zip(
        *map(jax.tree.leaves, (jax.jit(with_gradients(function))(inputs, cotangent), alone)), strict=True
    ):
        assert np.isfinite(ours).all()
        np.testing.assert_array_equal(ours, expected)


def test_odd_numbers_of_row_tiles_in_a_batch(tune):
    function = jax.vmap(lambda x, weight, bias: linear(x, weight, bias=bias))
    assert_clusters_change_no_bit(tune, function, [(2, 300, 264), (2, 264, 136), (2, 136)], [2, 2, 2])


@pytest.mark.parametrize("size", [0, 385, 520])
def test_partners_past_the_group(size, tune):
    def spoil(inputs, cotangent):
        inputs[0][size:] = cotangent[size:] = np.nan

    function = functools.partial(oajax.ragged_dot, group_sizes=np.array([size]), implementation="cuda")
    assert_clusters_change_no_bit(tune, function, [(800, 136), (1, 136, 264)], [2, 2, 2], spoil)


def test_an_activation(tune):
    def function(x, up, down):
        routes = np.ones((270, 1), "f4"), np.zeros((270, 1), "i4")
        return oajax.moe_experts(x, *routes, up / 8, down, implementation="cuda")

    assert_clusters_change_no_bit(tune, function, [(270, 264), (1, 264, 272), (1, 136, 264)], [2] * 6)


@pytest.mark.parametrize(
    ("row_tiles", "groups", "columns", "cluster"),
    [
        (2, 1, 256 * TUNING.sms, 1),
        (2, 1, 256 * TUNING.sms + 8, 2),
        (TUNING.raster_row_tiles - 1, 1, 2**15, 1),
        (TUNING.raster_row_tiles + 1, 1, 2**15, 2),
        (TUNING.raster_row_tiles, 2, 2**15, 1),
    ],
)
def test_which_gemms_have_clusters(row_tiles, groups, columns, cluster):
    shapes = ((128 * row_tiles * groups, 512), "bfloat16"), ((groups, 512, columns), "bfloat16"), ((groups,), "int32")
    assert clusters_of(oajax.ragged_dot, *(jax.ShapeDtypeStruct(*shape) for shape in shapes)) == [cluster]
