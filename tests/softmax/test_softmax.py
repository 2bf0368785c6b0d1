import functools

import host
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import DTYPES, assert_accurate, normal, with_gradients
from jax.test_util import check_grads
from operations import assert_close
from softmax_cases import class_edges

import oajax
from oajax import reference

log_softmax = functools.partial(oajax.log_softmax, implementation="cuda")
softmax = functools.partial(oajax.softmax, implementation="cuda")
masked_softmax = functools.partial(oajax.masked_softmax, implementation="cuda")


def check_softmax(shape, axis, dtype="float32"):
    def with_lines_as_rows(function):
        return lambda x: jnp.moveaxis(function(jnp.moveaxis(x, -1, axis), axis), axis, -1)

    x = np.moveaxis(normal(0, shape, dtype, scale=3), axis, -1)
    assert_accurate(with_lines_as_rows(softmax), with_lines_as_rows(reference.softmax), (x,))


@pytest.mark.parametrize(("axis", "lengths"), [(2, range(1, 41)), (1, range(1, 41, 4)), (0, [2, 7, 8, 16, 32])])
def test_short_lengths(axis, lengths):
    def shape(length):
        return np.insert([3, 4], axis, length)

    def apply(function):
        return lambda *xs: [function(x, axis) for x in xs]

    inputs = tuple(normal(length, shape(length), scale=3) for length in lengths)
    assert_accurate(apply(softmax), apply(reference.softmax), inputs)


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("length", [1023, 1025, 16385])
def test_long_odd_lengths(length, axis):
    check_softmax(np.insert([2, 3], axis, length), axis)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("shape", "axis"), [((70, 32), -1), ((3, 2048), 1), ((2, 1024, 24), 1), ((2, 20000), 1)])
def test_dtypes(shape, axis, dtype):
    check_softmax(shape, axis, dtype)


@pytest.mark.parametrize("shape", [(2, 1100, 515), (1, 1030, 513), (2, 2052, 514)])
def test_a_long_inner_axis_beside_many_lines_that_fill_no_vector(shape):
    check_softmax(shape, 1, "bfloat16")


@pytest.mark.usefixtures("each_tier")
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((3, 301, 27), "float16"),
        ((2, 2047, 27), "bfloat16"),
        ((3, 9001, 3), "float32"),
        ((2, 300, 301), "float32"),
        ((1, 1100, 515), "bfloat16"),
        ((2, 999, 48), "bfloat16"),
        ((1, 300, 80), "float16"),
    ],
)
def test_inner_axes_in_shared_memory(shape, dtype):
    check_softmax(shape, 1, dtype)
    where = normal(1, shape[1:]) > -1
    x = np.where(where, normal(0, shape, dtype), np.nan).astype(jnp.dtype(dtype))
    assert_accurate(*(functools.partial(f, axis=1, where=where) for f in (log_softmax, reference.log_softmax)), (x,))


def test_matches_jax_on_special_values():
    x = np.array([[-np.inf] * 3, [0, -np.inf, 1], [np.inf, 0, 1], [np.nan, 0, 1], [1e10, 1e10, -3e38]], "f4")
    np.testing.assert_allclose(softmax(x), jax.nn.softmax(x), rtol=1e-6)
    np.testing.assert_allclose(log_softmax(x), jax.nn.log_softmax(x), rtol=1e-6)


@pytest.mark.usefixtures("each_tier")
def test_a_cut_line_may_have_parts_of_minus_infinity():
    x = np.full((1, 20000), -np.inf, "f4")
    x[0, -2:] = -1000
    np.testing.assert_array_equal(softmax(x), np.where(np.isfinite(x), 0.5, 0))


def test_integers_become_floats():
    y = softmax(np.arange(6).reshape(2, 3))
    assert y.dtype == jnp.float32
    np.testing.assert_allclose(y, jax.nn.softmax(np.arange(6.0).reshape(2, 3)), rtol=1e-6)


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
@pytest.mark.parametrize("function", [softmax, log_softmax, masked_softmax])
def test_empty(function, shape):
    y, (dx,) = with_gradients(function)((jnp.zeros(shape),), jnp.zeros(shape))
    assert y.shape == dx.shape == shape


def assert_matches_numpy(lengths, dtype):
    """Quicker than the accuracy rule, whose references take long to compile."""
    xs, dys = ([normal(seed, (3 if length < 10**5 else 2, length), dtype) for length in lengths] for seed in (0, 1))
    ys, (dxs,) = jax.device_get(jax.jit(with_gradients(lambda xs: list(map(softmax, xs))))((xs,), dys))
    step = max(float(jnp.finfo(dtype).eps), 1e-6)
    for x, dy, y, dx in zip(*jax.tree.map(lambda x: x.astype("f8"), (xs, dys, ys, dxs)), strict=True):
        np.testing.assert_allclose(y, np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=step, err_msg=x.shape)
        exact = y * (dy - (y * dy).sum(1, keepdims=True))
        np.testing.assert_allclose(dx, exact, rtol=step, atol=1e-6 * np.abs(exact).max(), err_msg=x.shape)


@pytest.mark.usefixtures("hopper_tier")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_both_sides_of_every_class_boundary(dtype):
    lengths = class_edges(dtype, has_clusters=True)
    assert len(lengths) >= 20
    assert_matches_numpy(lengths, dtype)


@pytest.mark.usefixtures("portable_tier")
def test_both_sides_of_the_cut_without_clusters():
    assert_matches_numpy(class_edges("float32", has_clusters=False)[-8:], "float32")


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize(
    ("shape", "axis", "where_shape"),
    [
        ((3, 4, 8), -1, (4, 8)),
        ((3, 4, 8), 1, (3, 1, 8)),
        ((3, 4, 8), 0, (3, 1, 1)),
        ((3, 4, 8), (0, 2), (4, 1)),
        ((3, 4, 8), (2, 1), (3, 4, 1)),
        ((3, 4, 8), None, None),
        ((3, 4, 8), (), ()),
        ((3, 401), -1, (401,)),
        ((2, 40000), -1, (2, 40000)),
    ],
)
def test_axes_and_where_as_in_jax(name, shape, axis, where_shape):
    where = None if where_shape is None else np.asarray(normal(2, where_shape) > -0.5)
    hidden = np.broadcast_to(False if where is None else ~where, shape)
    x, dy = normal(0, shape, scale=3), normal(1, shape)

    def run(function, garbage):
        bound = with_gradients(functools.partial(function, axis=axis, where=where))
        return jax.jit(bound)((np.where(hidden, garbage, x),), np.where(hidden, garbage, dy))

    with jax.numpy_rank_promotion("allow"):
        y, (dx,) = run(getattr(jax.nn, name), 0)
    for function in (functools.partial(getattr(oajax, name), implementation="cuda"), getattr(reference, name)):
        ours, (gradient,) = run(function, np.nan)
        np.testing.assert_allclose(ours, y, rtol=1e-5, atol=1e-6)
        np.testing.assert_allclose(gradient, np.where(hidden, 0, dx), atol=1e-5 * np.abs(dy).sum() ** 0.5)


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize("implementation", ["cuda", None])
def test_what_where_hides_stays_hidden_in_a_row_of_nan(name, implementation):
    x = np.array([[1, 2, 3], [-np.inf, -np.inf, 0], [np.nan, 1, 2], [0, -np.inf, 5]], "f4")
    where = np.array([[0, 0, 0], [1, 1, 0], [1, 1, 0], [1, 1, 0]], bool)
    function = functools.partial(getattr(oajax, name), where=where, implementation=implementation)
    y, (dx,) = jax.jit(with_gradients(function))((x,), np.ones_like(x))
    np.testing.assert_array_equal(y, getattr(jax.nn, name)(x, where=where))
    assert not np.asarray(dx)[~where].any()
    np.testing.assert_array_equal(dx[3], [0, 0, 0] if name == "softmax" else [-1, 1, 0])


@pytest.mark.parametrize(
    ("shape", "axis", "dtype"), [((5, 32), 1, "float32"), ((2, 70, 6), 1, "float16"), ((3, 50257), 1, "bfloat16")]
)
def test_log_softmax(shape, axis, dtype):
    assert_accurate(
        lambda x: log_softmax(x, axis), lambda x: reference.log_softmax(x, axis), (normal(0, shape, dtype, 3),)
    )


def test_a_shared_ragged_operand_lies_elsewhere_in_its_vectors():
    x, cotangents = normal(0, (2, 401)), normal(1, (3, 2, 401))
    assert_close(*(jax.jit(lambda f=f: jax.vmap(jax.vjp(f, x)[1])(cotangents))() for f in (softmax, reference.softmax)))


@pytest.mark.parametrize("function", [softmax, log_softmax])
def test_gradients_against_differences(function):
    where = normal(1, (7, 1)) > -1
    bound = jax.jit(lambda x: jnp.where(where[None], function(x, 1, where), 0))
    check_grads(bound, (jnp.asarray(normal(0, (3, 7, 12))),), order=2, modes=["rev"], eps=1e-2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: softmax(np.ones(3), 1), ValueError, r"axis must be in \[-1, 1\)"),
        (lambda: softmax(np.ones(3), 0.5), TypeError, "axis must be an int"),
        (lambda: softmax(np.ones(3, complex)), TypeError, "x must have a float"),
        (lambda: softmax(np.array(["a"])), TypeError, "x must have a float"),
        (lambda: softmax([1.0]), TypeError, "x must be an array, got list"),
        (lambda: softmax(np.ones(3), implementation="triton"), ValueError, "implementation must be"),
        (lambda: softmax(np.ones((3, 2)), (0, -2)), ValueError, "axis must not repeat"),
        (lambda: softmax(np.ones(3), where=np.ones(3)), TypeError, "where must have a bool dtype"),
        (lambda: log_softmax(np.ones(3), where=np.ones(2, bool)), ValueError, "where must broadcast"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.gpu
def test_more_than_two_billion_elements():
    @jax.jit
    def last_row(row):
        return softmax(jnp.zeros((2**21 + 1, 1024), row.dtype).at[-1].set(row))[-1]

    row = normal(0, (1024,), "bfloat16")
    np.testing.assert_array_equal(last_row(row), softmax(row))


@pytest.mark.parametrize("implementation", ["cuda", None])
def test_the_gradient_of_the_logarithm_does_not_read_its_rounded_output(implementation):
    function = functools.partial(oajax.log_softmax, implementation=implementation)
    x = jnp.zeros((2, 100), jnp.bfloat16)
    assert not np.any(jax.vjp(function, x)[1](x + 1)[0])
    x = normal(0, (70, 1000), "bfloat16", scale=4)
    wide = lambda x: jax.nn.log_softmax(x.astype(jnp.float32)).astype(x.dtype)  # noqa: E731
    assert_accurate(function, jax.nn.log_softmax, (x,), plain=wide, cotangent=np.ones(x.shape, "f4"))


@pytest.mark.parametrize("largest", [8, 16])
def test_a_device_may_refuse_clusters_of_16(largest, host_executor):
    x = jax.device_put(normal(0, (2, 151_936)), jax.devices("cpu")[0])
    run = jax.jit(with_gradients(functools.partial(oajax.softmax, implementation="cuda")))
    with oajax.plan_for("sm_90"), host.clusters_of_at_most(largest):
        ours = jax.block_until_ready(run((x,), x))
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-9),
        ours,
        with_gradients(jax.nn.softmax)((x,), x),
    )
