"""Attention against its reference, over sizes, dtypes and features."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import normal, with_gradients
from attention_cases import attention, attention_check, attention_with_lse, check_attention, random_qkv
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.test_util import check_grads

import oajax

ARITHMETIC = [("bfloat16", None), ("float16", None), ("float32", None), ("float32", "highest")]


@pytest.mark.parametrize(("dtype", "precision"), ARITHMETIC)
@pytest.mark.usefixtures("portable_tier")
def test_dtypes_with_and_without_a_diagonal(dtype, precision):
    qkv = random_qkv(200, 200, 2, 1, 64, dtype=dtype)
    check_attention(qkv, is_causal=True, query_offset=np.array([0, 200]), precision=precision)


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (17, 17), (127, 127), (129, 129), (1, 129), (127, 17)])
@pytest.mark.usefixtures("each_tier")
@pytest.mark.usefixtures("large_attention")
def test_ragged_lengths(queries, keys):
    check_attention(random_qkv(queries, keys, dim=64), is_causal=queries == keys)


@pytest.mark.usefixtures("portable_tier")
def test_a_long_ragged_length():
    check_attention(random_qkv(4092, 4092, 1, dim=16, batch=()), is_causal=True)


@pytest.mark.parametrize(("dim", "value_dim"), [(1, 3), (48, 8), (72, 96), (128, 128), (256, 256), (192, 128)])
@pytest.mark.usefixtures("portable_tier")
def test_head_dims(dim, value_dim):
    check_attention(random_qkv(140, 140, 1, dim=dim, value_dim=value_dim, batch=(1,)), is_causal=True)


@pytest.mark.parametrize("precision", [None, "highest"])
def test_the_widest_float32_heads_fit_a_consumer_card(precision):
    with oajax.plan_for("sm_89"):
        qkv = random_qkv(70, 70, 1, dim=256, batch=(), dtype="float32")
        check_attention(qkv, {"bias": normal(3, (70, 70))}, precision=precision)


@pytest.mark.usefixtures("each_tier")
@pytest.mark.usefixtures("large_attention")
def test_grouped_heads():
    check_attention(random_qkv(70, 90, 6, 2, 64, batch=(2, 2)), is_causal=True, query_offset=20)


@pytest.mark.parametrize("scale", [0.0, -0.3])
@pytest.mark.usefixtures("each_tier")
@pytest.mark.usefixtures("large_attention")
def test_any_static_scale(scale):
    check_attention(random_qkv(70, 70, dim=64), scale=scale, is_causal=True)


@pytest.mark.parametrize("shape", [(3, 4, 32, 32), (4, 32, 32), (3, 1, 1, 32), (3, 4, 32, 1), (1, 1, 1, 1)])
def test_a_broadcast_bias_gets_a_gradient_of_its_own_shape(shape):
    check_attention(random_qkv(32, 32, 4, dim=48, batch=(3,)), {"bias": normal(3, shape)})


@pytest.mark.parametrize("shape", [(1, 3, 1, 2, 75, 131), (5, 1, 2, 1, 1, 131)])
def test_a_bias_shared_along_alternate_batch_axes(shape):
    qkv = random_qkv(75, 131, 2, 1, 16, batch=(5, 3, 2))
    check_attention(qkv, {"bias": normal(3, shape, "bfloat16")}, is_causal=True, query_offset=56)


@pytest.mark.parametrize(("dtype", "precision"), [("float16", None), ("float32", "highest")])
def test_every_feature_at_once(dtype, precision):
    random = np.random.default_rng(0)
    check_attention(
        random_qkv(150, 170, 4, 2, 40, 24, dtype=dtype),
        {"bias": normal(3, (4, 150, 170)), "sinks": normal(4, (4,)), "scale": np.float32(0.3)},
        with_lse=True,
        mask=random.random((2, 1, 150, 170)) < 0.9,
        is_causal=True,
        query_seq_lengths=np.array([150, 90]),
        key_value_seq_lengths=np.array([133, 170]),
        local_window_size=(100, 5),
        segment_ids=(np.arange(20, 170) // 110, np.arange(170) // 110),
        query_offset=np.array([20, -3]),
        softcap=4.0,
        precision=precision,
    )


@pytest.mark.parametrize(("queries", "dtype"), [(1, "bfloat16"), (3, "float32")])
def test_decoding_splits_a_cache_that_is_full_of_nan(queries, dtype):
    q, k, v = random_qkv(queries, 1500, 8, 2, 64, batch=(3,), dtype=dtype)
    filled = np.array([1400, 70, 0])
    for cache in (k, v):
        cache[np.arange(1500) >= filled[:, None]] = np.nan
    options = {"is_causal": True, "query_offset": filled - queries, "key_value_seq_lengths": filled}
    check_attention((q, k, v), with_lse=True, **options)
    check_attention((q, k, v), {"sinks": normal(3, (8,))}, with_lse=True, **options)


@pytest.mark.parametrize("layout", ["runs", "shuffled runs", "scattered"])
def test_packed_documents(layout):
    ids = np.repeat([0, 1, 2, 3, 4], [300, 1, 130, 64, 205])
    if layout == "shuffled runs":
        ids = np.array([7, -(2**31), 2**31 - 1, 7, 0])[ids]
    if layout == "scattered":
        ids = np.random.default_rng(0).permutation(ids)
    check_attention(random_qkv(700, 700, 2, 1, 16, batch=()), segment_ids=ids.astype("i4"))


@pytest.mark.parametrize(
    ("features", "queries", "keys"),
    [
        (("window", "offset"), 33, 199),
        (("window", "offset"), 190, 65),
        (("causal", "lengths", "sinks"), 131, 157),
        (("causal", "segments", "softcap"), 97, 171),
        (("mask", "bias", "offset", "causal"), 145, 79),
        (("window", "lengths", "segments", "scale"), 200, 129),
    ],
    ids=str,
)
def test_random_values_of_features(features, queries, keys):
    static = {"is_causal": "causal" in features, "softcap": 2.0 if "softcap" in features else None}
    check = attention_check(jnp.bfloat16, with_lse=True, **static)

    @settings(max_examples=6)
    @given(st.integers(0, 2**16))
    def draw(seed):
        random = np.random.default_rng(seed)
        draws = {
            "window": {"local_window_size": (random.integers(0, 150, ()), random.integers(-20, 80, ()))},
            "offset": {"query_offset": random.integers(-40, 120, 2)},
            "lengths": {
                "query_seq_lengths": random.integers(-5, queries + 30, 2),
                "key_value_seq_lengths": random.integers(-5, keys + 30, 2),
            },
            "segments": {"segment_ids": tuple(np.sort(random.integers(0, 3, (2, n))) for n in (queries, keys))},
            "mask": {"mask": random.random((2, 1, queries, keys)) < random.random()},
            "bias": {"bias": normal(seed, (queries, keys))},
            "sinks": {"sinks": normal(seed, (4,))},
            "scale": {"scale": np.float32(random.uniform(0.1, 0.4))},
        }
        options = {name: value for feature in features for name, value in draws.get(feature, {}).items()}
        differentiable = {name: options.pop(name) for name in ("bias", "sinks", "scale") if name in options}
        check((*random_qkv(queries, keys, 4, 2), differentiable), **options)

    draw()


@pytest.mark.parametrize(
    ("names", "batch"),
    [
        (("local_window_size",), (2,)),
        (("bias", "mask"), (2,)),
        (("is_causal", "scale"), ()),
        (("query_seq_lengths", "key_value_seq_lengths"), ()),
        (("query_seq_lengths", "key_value_seq_lengths"), (2,)),
    ],
)
def test_agrees_with_jax(names, batch):
    offered = {
        "bias": normal(3, (4, 40, 50)),
        "mask": normal(4, (40, 50)) < 1,
        "is_causal": True,
        "scale": 0.3,
        "query_seq_lengths": np.array([33, 40][: len(batch) + 1], "i4"),
        "key_value_seq_lengths": np.array([45, 7][: len(batch) + 1], "i4"),
        "local_window_size": (9, 2),
    }
    options = {name: offered[name] for name in names}
    qkv = random_qkv(40, 50, 4, 2, batch=batch, dtype="float32")

    def run(function):
        def both(*qkv):
            return function(*qkv, return_residual=True, **options)

        return jax.jit(with_gradients(both))(qkv, (normal(5, qkv[0].shape), normal(6, qkv[0].shape[:-1])))

    with (
        jax.default_matmul_precision("highest"),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        ((out, lse), gradients), ((jax_out, jax_lse), jax_gradients) = (
            run(attention),
            run(jax.nn.dot_product_attention),
        )
    for ours, theirs in zip((out, *gradients), (jax_out, *jax_gradients), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5)
    sees_a_key = np.isfinite(lse)
    assert sees_a_key.mean() > 0.8
    np.testing.assert_allclose(np.asarray(lse)[sees_a_key], np.asarray(jax_lse)[sees_a_key], atol=2e-5)


def test_gradients_against_differences():
    def function(q, k, v, bias, scale, sinks):
        options = {"is_causal": True, "softcap": 5.0, "precision": "highest"}
        return attention_with_lse(q, k, v, bias, scale=scale, sinks=sinks, **options)

    inputs = (*random_qkv(9, 9, 2, 1, 8, dtype="float32"), normal(3, (9, 9)), np.float32(0.4), normal(4, (2,)))
    check_grads(
        jax.jit(function), tuple(map(jnp.asarray, inputs)), order=2, modes=["rev"], eps=1e-3, atol=1e-2, rtol=1e-2
    )


@pytest.mark.usefixtures("each_tier")
def test_logits_that_keep_rising_along_the_keys():
    q, k, v = random_qkv(130, 700, 1, dim=64, batch=(), dtype="float16")
    q[..., 0], k[..., 0] = 8, np.linspace(-60, 60, 700)[:, None]
    check_attention((q, k, v), with_lse=True)


@pytest.mark.usefixtures("each_tier")
@pytest.mark.parametrize("key_heads", [4, 16])
def test_memory_is_linear_in_length(key_heads):
    query = jax.ShapeDtypeStruct((1, 131072, 16, 128), jnp.bfloat16)
    qkv = (query, *[query.update(shape=(1, 131072, key_heads, 128))] * 2)
    function = jax.jit(with_gradients(lambda *qkv: attention(*qkv, is_causal=True)))
    memory = function.lower(qkv, query).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 5 * query.size * 2


def test_a_broadcast_bias_and_its_gradient_are_not_expanded():
    x, bias = (
        jax.ShapeDtypeStruct((256, 1024, 4, 32), jnp.bfloat16),
        jax.ShapeDtypeStruct((4, 1024, 1024), jnp.float32),
    )
    without, with_bias = (
        jax.jit(with_gradients(attention)).lower(inputs, x).compile().memory_analysis().temp_size_in_bytes
        for inputs in ((x, x, x), (x, x, x, bias))
    )
    assert with_bias - without < 2 * bias.size * 4


@pytest.mark.usefixtures("hopper_tier")
def test_late_rows_of_a_long_causal_sequence():
    """They are a thirtieth the size of the first, so only their own group's scale shows an error in them."""
    check_attention(random_qkv(2200, 2200, 1, dim=40, batch=()), is_causal=True)
