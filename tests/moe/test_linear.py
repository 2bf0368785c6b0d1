"""The dense product."""

import functools

import jax
import numpy as np
import pytest
from accuracy import DTYPES, assert_accurate, normal

import oajax
from oajax import reference

linear = functools.partial(oajax.linear, implementation="cuda")


def check_linear(rows, depth, width, dtype="bfloat16", **options):
    inputs = normal(0, (*rows, depth), dtype), normal(1, (depth, width), dtype)
    tf32 = dtype == "float32" and options.get("precision") != "highest"
    assert_accurate(
        *(functools.partial(function, **options) for function in (linear, reference.linear)), inputs, tf32=tf32
    )


@pytest.mark.usefixtures("each_tier")
class TestEachTier:
    @pytest.mark.parametrize(
        ("rows", "depth", "width", "dtype"),
        [
            ((), 264, 72, "bfloat16"),
            ((3, 50), 136, 328, "float16"),
            ((9,), 37, 101, "bfloat16"),
            ((70,), 96, 65, "float32"),
        ],
    )
    def test_shapes(self, rows, depth, width, dtype):
        check_linear(rows, depth, width, dtype)

    def test_many_tiles_in_bands(self, tune):
        tune(sms=2, raster_row_tiles=2)
        check_linear((600,), 392, 520)

    @pytest.mark.parametrize(("depth", "width", "dtype"), [(136, 328, "bfloat16"), (37, 101, "float32")])
    def test_a_transposed_weight_and_a_bias(self, depth, width, dtype):
        inputs = normal(0, (3, 50, depth), dtype), normal(1, (width, depth), dtype), normal(2, (width,), scale=8)
        ours, theirs = (lambda x, table, bias, f=f: f(x, table.T, bias=bias) for f in (linear, reference.linear))
        (out, _), _ = assert_accurate(ours, theirs, inputs, tf32=dtype == "float32")
        np.testing.assert_array_equal(out[1, :3], linear(inputs[0][1, :3], inputs[1].T, bias=inputs[2]))

    def test_the_bias_is_added_before_rounding(self):
        x, weight = np.ones((1, 8), "bfloat16"), np.full((8, 8), 32, "bfloat16")
        np.testing.assert_array_equal(linear(x, weight, bias=np.full(8, -255.75, "f4")), np.full((1, 8), 0.25))

    def test_a_wider_result(self):
        check_linear((20,), 128, 64, "float16", preferred_element_type="float32")

    @pytest.mark.parametrize("dtype", DTYPES)
    def test_a_row_has_the_same_bits_on_every_tile(self, dtype, tune):
        tune(sms=3)
        x, weight = normal(0, (300, 328), dtype), normal(1, (328, 264), dtype)
        wide = functools.partial(linear, weight=weight, preferred_element_type="float32")
        whole = wide(x)
        for rows in (299, slice(5, 13), slice(100, 200)):
            np.testing.assert_array_equal(wide(x[rows]), whole[rows])
        np.testing.assert_array_equal(jax.vmap(wide)(x[:7]), whole[:7])


def test_float32_accuracy():
    check_linear((20,), 100, 40, "float32", precision="highest")


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad, lambda f: jax.vmap(f, (0, None))])
def test_a_transposed_weight_is_read_in_place(transform):
    function = transform(lambda x, table: linear(x, table.T.astype("bfloat16")).sum())
    (call, *_) = oajax.explain(
        function, jax.ShapeDtypeStruct((8, 64), "bfloat16"), jax.ShapeDtypeStruct((200, 64), "f4")
    )
    assert call.operands[1].endswith("200,64]")


def test_vmap_over_the_bias_alone_and_its_tangent():
    x, weight, biases = normal(0, (5, 16), "bfloat16"), normal(1, (16, 24), "bfloat16"), normal(2, (3, 24), "bfloat16")
    out, tangent = jax.jvp(jax.vmap(lambda bias: linear(x, weight, bias=bias)), (biases,), (biases,))
    np.testing.assert_array_equal(out, [linear(x, weight, bias=bias) for bias in biases])
    np.testing.assert_array_equal(tangent, np.broadcast_to(biases[:, None], out.shape))


def test_a_bias_of_another_shape():
    with pytest.raises(ValueError, match=r"bias must have shape \[F\] = \(2,\), got \(3,\)"):
        oajax.linear(np.ones(3), np.ones((3, 2)), bias=np.ones(3))


def test_vmap_over_the_weight_alone():
    x, weights = normal(0, (5, 16), "bfloat16"), normal(1, (3, 16, 24), "bfloat16")
    with oajax.plan_for("sm_90"):
        np.testing.assert_array_equal(jax.vmap(linear, (None, 0))(x, weights), [linear(x, w) for w in weights])


@pytest.mark.parametrize("shape", [(0, 4, 3), (2, 0, 3), (2, 4, 0)])
def test_empty_sizes(shape):
    inputs = np.ones(shape[:2], "f4"), np.ones(shape[1:], "f4")
    ours, theirs = (
        jax.value_and_grad(lambda *x, f=f: f(*x).sum(), (0, 1))(*inputs) for f in (linear, reference.linear)
    )
    jax.tree.map(np.testing.assert_array_equal, ours, theirs)


def test_mixed_dtypes_are_promoted():
    assert linear(np.ones((2, 8), "i4"), normal(0, (8, 8), "bfloat16")).dtype == "bfloat16"
    assert linear(np.ones((2, 8), "f4"), normal(0, (8, 8), "bfloat16")).dtype == "float32"


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((np.ones(()), np.ones((1, 2))), ValueError, r"x must have shape \[..., D\]"),
        ((np.ones(3), np.ones(3)), ValueError, r"weight must have shape \[D, F\]"),
        ((np.ones(3), np.ones((4, 2))), ValueError, r"weight must have shape \[D, F\] with D = 3, got \(4, 2\)$"),
        ((np.ones(3), np.ones((4, 3))), ValueError, "Pass an embedding as `embedding.T`"),
        ((np.ones(3, "i4"), np.ones((3, 2), "i4")), TypeError, "x must have a float dtype"),
        ((np.ones(3), np.ones((3, 2)), None, "int32"), TypeError, "preferred_element_type must be a float"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        oajax.linear(*arguments)
