"""Small inputs with known answers, and inputs that must be refused."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import normal, with_gradients
from attention_cases import attention, attention_with_lse, check_attention, ramp, random_qkv

import oajax
from oajax._runtime import unstable

IMPLEMENTATIONS = ["cuda", None, "xla"]
INT32 = np.iinfo(np.int32)


def run(qkv, **options):
    """One value per output row, and the gradients for a cotangent of ones."""
    function = functools.partial(attention, **options)
    out, gradients = jax.jit(with_gradients(function))(qkv, np.ones(qkv[0].shape))
    return np.asarray(out)[0, :, 0, 0], gradients


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize(
    ("queries", "keys", "options", "expected"),
    [
        (2, 4, {"mask": np.array([[1, 1, 0, 0], [0, 0, 0, 0]], bool)}, [1.5, 0]),
        (2, 4, {"bias": np.array([[0, 0, -np.inf, -np.inf], [-np.inf] * 4], "f4")}, [1.5, 0]),
        (2, 5, {"is_causal": True}, [1, 1.5]),
        (5, 2, {"is_causal": True}, [1, 1.5, 1.5, 1.5, 1.5]),
        (2, 5, {"is_causal": True, "query_offset": 3}, [2.5, 3]),
        (5, 2, {"is_causal": True, "query_offset": -3}, [0, 0, 0, 1, 1.5]),
        (4, 4, {"key_value_seq_lengths": np.array([2])}, [1.5] * 4),
        (4, 4, {"query_seq_lengths": np.array([2])}, [2.5, 2.5, 0, 0]),
        (4, 4, {"local_window_size": (1, 0)}, [1, 1.5, 2.5, 3.5]),
        (4, 4, {"local_window_size": (2, -1)}, [0, 1, 1.5, 2.5]),
        (4, 4, {"local_window_size": (1, None)}, [2.5, 2.5, 3, 3.5]),
        (4, 4, {"local_window_size": (None, 1)}, [1.5, 2, 2.5, 2.5]),
        (4, 4, {"local_window_size": (-1, 2**70)}, [3, 3.5, 4, 0]),
        (6, 6, {"is_causal": True, "segment_ids": np.array([[1, 1, 1, 2, 2, 3]])}, [1, 1.5, 2, 4, 4.5, 6]),
    ],
)
def test_ramps(queries, keys, options, expected, implementation):
    out, gradients = run(ramp(queries, keys), implementation=implementation, **options)
    np.testing.assert_allclose(out, expected, rtol=1e-3)
    assert all(np.isfinite(gradient).all() for gradient in gradients)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_garbage_past_the_lengths_never_matters(implementation):
    q, k, v = ramp(4, 4)
    bias, cotangent = np.zeros((4, 4), "f4"), np.ones(q.shape)
    q[:, 3] = k[:, 3] = v[:, 3] = bias[3] = bias[:, 2] = cotangent[:, 3] = np.nan
    lengths = {"query_seq_lengths": np.array([3]), "key_value_seq_lengths": np.array([2])}
    function = functools.partial(attention, implementation=implementation, **lengths)
    out, (dq, dk, dv, dbias) = with_gradients(function)((q, k, v, bias), cotangent)
    np.testing.assert_allclose(out[0, :, 0, 0], [1.5, 1.5, 1.5, 0])
    np.testing.assert_allclose(dv[0, :, 0, 0], [1.5, 1.5, 0, 0])
    np.testing.assert_allclose(dbias, [[-2, 2, 0, 0]] * 3 + [[0] * 4])
    assert not np.any(dq) and not np.any(dk)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_any_int32_is_a_safe_length_or_offset(implementation):
    @jax.jit
    def rows(query_length, key_length, offset):
        options = {"query_seq_lengths": query_length, "key_value_seq_lengths": key_length, "query_offset": offset}
        return attention(*ramp(2, 4), local_window_size=(INT32.max, 0), implementation=implementation, **options)[
            0, :, 0, 0
        ]

    for arguments, expected in [
        ((INT32.max, INT32.max, INT32.max), [2.5, 3]),
        ((INT32.max, INT32.max, INT32.min), [0, 0]),
        ((INT32.min, INT32.max, 9), [0, 0]),
        ((INT32.max, INT32.min, 9), [0, 0]),
    ]:
        np.testing.assert_allclose(rows(*(np.array([x], "i4") for x in arguments)), expected, rtol=1e-3)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.filterwarnings("ignore:local_window_size=.* has a side of -1")
def test_a_traced_window_is_the_static_one(is_causal, implementation):
    def rows(left, right, offset, implementation=implementation):
        options = {"local_window_size": (left, right), "query_offset": offset, "is_causal": is_causal}
        return attention(*ramp(3, 5), implementation=implementation, **options)

    traced = jax.jit(rows)
    for sides in [(1, 0, 0), (2, -1, 1), (0, 2, -1), (INT32.max, INT32.max, INT32.max), (INT32.max, INT32.max, -9)]:
        np.testing.assert_allclose(traced(*sides), rows(*sides, "xla"), rtol=1e-3)
    assert not np.any(traced(INT32.min, 0, INT32.max)) and not np.any(traced(0, INT32.min, INT32.min))
    one_number = jax.jit(lambda size: attention(*ramp(3, 5), local_window_size=size, implementation=implementation))
    np.testing.assert_allclose(one_number(1)[0, :, 0, 0], [1.5, 2, 3], rtol=1e-3)


@pytest.mark.parametrize(
    "options", [{"local_window_size": (-1, -1)}, {"local_window_size": (-1, 5), "is_causal": True}]
)
def test_a_window_that_hides_every_key_draws_a_warning(options):
    with pytest.warns(UserWarning, match="local_window_size=.* hides every key") as warned:
        assert not np.any(attention(*ramp(2, 2), **options))
    assert warned[0].filename == __file__


def test_ids_that_differ_only_in_their_high_bits():
    with jax.enable_x64():
        out = attention(*ramp(3, 3), segment_ids=np.array([[1, 1, 1 + 2**32]]))
    np.testing.assert_allclose(out[0, :, 0, 0], [1.5, 1.5, 3])


@pytest.mark.parametrize(("dtype", "precision"), [("bfloat16", None), ("float32", "highest")])
def test_logits_near_ten_billion(dtype, precision):
    q, k, v = random_qkv(70, 70, dtype="bfloat16")
    q, k, v = (x.astype(jnp.dtype(dtype)) for x in (q * 2.0**16, k * 2.0**16, v))
    check_attention((q, k, v), precision=precision)


def test_the_lowest_finite_bias():
    bias = np.where(normal(3, (40, 40)) > 0, np.finfo("f4").min, 0).astype("f4")
    check_attention(random_qkv(40, 40), {"bias": bias})


def test_a_whole_row_biased_by_a_billion():
    out, (_, _, dv) = run(ramp(1, 4), bias=np.full((1, 4), -1e9, "f4"))
    np.testing.assert_allclose(out, [2.5])
    np.testing.assert_allclose(dv, 0.25)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_sinks(implementation):
    def function(sinks, **options):
        out, lse = attention_with_lse(*ramp(1, 3), sinks=sinks, implementation=implementation, **options)
        return out[0, 0, 0, 0], lse[0, 0, 0]

    (out, lse), slope = jax.value_and_grad(function, has_aux=True)(jnp.zeros(1))
    np.testing.assert_allclose([out, lse, slope[0]], [1.5, np.log(4), -0.375], rtol=1e-6)
    np.testing.assert_allclose(function(jnp.full(1, 7.0), key_value_seq_lengths=np.array([0])), [0, 7])
    np.testing.assert_allclose(function(jnp.full(1, -jnp.inf)), [2, np.log(3)], rtol=1e-6)


def test_merging_two_halves_gives_the_unsplit_result():
    options = {"is_causal": True, "precision": "highest"}

    def whole(q, k, v, sinks):
        return attention_with_lse(q, k, v, sinks=sinks, **options)

    def halves(q, k, v, sinks):
        first = attention_with_lse(q, k[:, :20], v[:, :20], sinks=sinks, **options)
        second = attention_with_lse(q, k[:, 20:], v[:, 20:], query_offset=-20, **options)
        return oajax.merge_attention(*zip(first, second, strict=True))

    inputs = (*random_qkv(40, 40, dtype="float32"), normal(3, (2,)))
    cotangent = (normal(4, (2, 40, 2, 32)), normal(5, (2, 40, 2)))
    merged, unsplit = (jax.jit(with_gradients(f))(inputs, cotangent) for f in (halves, whole))
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), merged, unsplit)


def test_merging_rows_that_are_empty_everywhere():
    parts = ([jnp.zeros((1, 1, 2))] * 2, [jnp.full((1, 1), -jnp.inf)] * 2)
    (out, lse), gradients = with_gradients(oajax.merge_attention)(parts, (np.ones((1, 1, 2)), np.ones((1, 1))))
    assert lse == -np.inf
    assert not any(np.any(x) for x in jax.tree.leaves((out, gradients)))


def test_one_key_gives_gradients_of_exactly_zero():
    qkv, dout = random_qkv(1, 1, 4, dim=128, batch=(5,)), normal(3, (5, 1, 4, 128), "bfloat16")
    _, (dq, dk, dv) = with_gradients(attention)(qkv, dout)
    assert not np.any(dq) and not np.any(dk)
    np.testing.assert_array_equal(dv, dout)


@pytest.mark.parametrize("sizes", [{"queries": 0}, {"keys": 0}, {"batch": (0,)}, {"heads": 0}])
def test_empty(sizes):
    qkv = random_qkv(**{"queries": 3, "keys": 3, **sizes})
    out, gradients = with_gradients(attention)(qkv, np.ones(qkv[0].shape))
    assert [x.shape for x in (out, *gradients)] == [x.shape for x in (qkv[0], *qkv)]
    assert not any(np.any(x) for x in (out, *gradients))


def test_both_passes_share_one_summary_of_the_ids():
    def function(ids, qkv):
        return with_gradients(functools.partial(attention, segment_ids=ids))(qkv, qkv[0])

    program = jax.make_jaxpr(function)(np.zeros((2, 70), int), random_qkv(70, 70))
    names = [equation.primitive.name for equation in unstable.live_equations(program)]
    assert (names.count("oajax"), names.count("reduce_min")) == (2, 2)  # for the queries, and for the keys


@pytest.mark.parametrize("module", [oajax, oajax.reference])
def test_attention_with_lse_shows_its_arguments(module):
    expected = dict(inspect.signature(module.dot_product_attention).parameters)
    del expected["return_residual"]
    assert inspect.signature(module.attention_with_lse).parameters == expected
    with pytest.raises(TypeError, match=r"^attention_with_lse\(\) .* 'return_residual'"):
        module.attention_with_lse(*ramp(1, 1), return_residual=True)
    with pytest.raises(TypeError, match=r"^dot_product_attention\(\) missing .* 'value'"):
        module.dot_product_attention(*ramp(1, 1)[:2])


def test_cudnn_is_another_name_for_cuda():
    qkv = random_qkv(17, 17)
    np.testing.assert_array_equal(attention(*qkv, implementation="cudnn"), attention(*qkv))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"query": np.ones((4, 8))}, ValueError, r"query must have shape \[..., T, N, H\]"),
        ({"key": np.ones((2, 5, 2, 9))}, ValueError, r"key must have shape .*\(2, 5, 2, 8\), got \(2, 5, 2, 9\)"),
        ({"value": np.ones((2, 6, 2, 8))}, ValueError, "value must have shape"),
        ({"query": np.ones((2, 4, 3, 8))}, ValueError, "N = 3 and K = 2"),
        ({"key": np.ones((2, 5, 2, 8), "f2")}, TypeError, "key must have the dtype of query"),
        ({"query": np.ones((2, 4, 2, 8), int)}, TypeError, "query must have a float dtype"),
        ({"bias": np.ones((5, 4))}, ValueError, "bias must broadcast"),
        ({"mask": np.ones((4, 5))}, TypeError, "mask must have a bool dtype"),
        ({"scale": np.ones(2)}, ValueError, "scale must be a scalar"),
        ({"is_causal": 1.0}, TypeError, "is_causal must be"),
        ({"query_seq_lengths": np.ones(3, int)}, ValueError, "query_seq_lengths must broadcast"),
        ({"key_value_seq_lengths": np.ones(2)}, TypeError, "key_value_seq_lengths must have an integer"),
        ({"local_window_size": (1, 2, 3)}, TypeError, "local_window_size must be"),
        ({"local_window_size": (1.0, None)}, TypeError, "local_window_size must be"),
        ({"segment_ids": np.ones((2, 4), int)}, ValueError, "segment_ids must be a pair"),
        ({"segment_ids": (np.ones((2, 4), int),) * 2}, ValueError, r"segment_ids must have shape \[..., S\]"),
        ({"query_offset": 1.5}, TypeError, "query_offset must have an integer"),
        ({"softcap": 0}, ValueError, "softcap must be positive"),
        ({"sinks": np.ones(3)}, ValueError, "sinks must have shape"),
        ({"precision": "best"}, ValueError, "precision must be"),
    ],
)
def test_bad_arguments(changes, error, message):
    arguments = {"query": np.ones((2, 4, 2, 8)), "key": np.ones((2, 5, 2, 8)), "value": np.ones((2, 5, 2, 8))}
    with pytest.raises(error, match=message):
        attention(**arguments | changes)


def test_merge_names_a_bad_part():
    with pytest.raises(ValueError, match=r"lses\[1\] must have shape"):
        oajax.merge_attention([np.ones((3, 2, 4))] * 2, [np.ones((3, 2)), np.ones((2, 3))])


@pytest.mark.gpu
def test_offsets_past_32_bits_in_the_last_batch_element():
    qkv = tuple(
        jax.random.normal(key, (8300, 1, 16, 128), jnp.bfloat16) for key in jax.random.split(jax.random.key(0), 3)
    )
    _, (dq, dk, dv) = jax.jit(with_gradients(attention))(qkv, qkv[0])
    assert not dq.any() and not dk.any()
    assert (dv == qkv[0]).all()


@pytest.mark.gpu
def test_a_batch_past_the_grid_limit():
    check_attention(random_qkv(4, 4, 1, dim=16, batch=(65537,)), is_causal=True)
