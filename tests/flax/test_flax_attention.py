"""`attention_fn` inside real Linen and NNX modules."""

import functools
import pickle

import jax
import numpy as np
import pytest
from accuracy import normal
from flax import linen, nnx
from operations import assert_close

import oajax
from oajax.flax import attention_fn, make_attention_fn

X = normal(0, (2, 12, 16))
on_kernels = functools.partial(attention_fn, implementation="cuda")


@pytest.fixture(autouse=True)
def as_flax_expects():
    with (
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.default_matmul_precision("highest"),
    ):
        yield


def test_a_chunk_of_queries_with_an_offset():
    q = k = v = normal(1, (12, 2, 8))
    attend = make_attention_fn(is_causal=True, local_window_size=(3, 0))
    for first, end in ((5, 9), (11, 12)):
        chunk = attend(q[first:end], k, v, mask=np.ones((end - first, 12), bool), query_offset=first)
        assert_close(chunk, attend(q, k, v)[first:end])


def linen_layer(function=linen.dot_product_attention, **options):
    return linen.MultiHeadDotProductAttention(2, attention_fn=function, **options)


def nnx_layer(function=nnx.dot_product_attention, **options):
    return nnx.MultiHeadAttention(2, 16, attention_fn=function, rngs=nnx.Rngs(0), **options)


def test_linen_with_a_float_mask():
    mask = linen.make_causal_mask(X[..., 0])
    assert mask.dtype == np.float32
    variables = linen_layer().init(jax.random.key(0), X)

    def run(layer):
        return jax.jit(jax.value_and_grad(lambda variables: (layer.apply(variables, X, mask=mask) ** 2).sum()))(
            variables
        )

    assert_close(run(linen_layer(on_kernels)), run(linen_layer()))


def test_nnx_with_grouped_heads_a_mask_and_causality():
    mask = nnx.make_attention_mask(np.ones((2, 12)), np.arange(12) < np.array([[9], [12]]))

    def run(layer):
        return nnx.jit(nnx.value_and_grad(lambda layer: (layer(X, mask=mask, is_causal=True) ** 2).sum()))(layer)

    options = {"num_kv_heads": 1, "decode": False}
    assert_close(run(nnx_layer(on_kernels, **options)), run(nnx_layer(**options)))


FUNCTIONS = {
    "mask_fn": lambda b, n, i, j: (i - j) % 3 != 1,
    "score_fn": lambda x, b, n, i, j: x * (i - j > 4).astype(x.dtype),
}


@pytest.mark.parametrize("options", [{"local_window_size": (3, 0), "softcap": 2.0, "sinks": np.ones(2)}, FUNCTIONS])
def test_nnx_decoding_follows_the_whole_sequence(options):
    layer = nnx_layer(functools.partial(on_kernels, **options))
    whole = layer(X, is_causal=True, decode=False)
    layer.init_cache(X.shape)
    step = nnx.jit(lambda layer, x: layer(x, is_causal=True, decode=True))
    assert_close(np.concatenate([step(layer, X[:, [t]]) for t in range(12)], 1), whole)


def test_linen_decoding_follows_the_whole_sequence():
    layer = linen_layer(on_kernels, decode=True)
    variables, steps = layer.init(jax.random.key(0), X), []
    step = jax.jit(functools.partial(layer.apply, mutable="cache"))
    for t in range(12):
        y, cache = step(variables, X[:, [t]])
        variables, steps = variables | cache, [*steps, y]
    assert_close(np.concatenate(steps, 1), linen_layer().apply(variables, X, mask=linen.make_causal_mask(X[..., 0])))


@pytest.mark.parametrize("broadcast", [False, True])
def test_dropout_runs_in_the_kernels(broadcast):
    variables, key = linen_layer().init(jax.random.key(0), X), jax.random.key(1)

    def definition(query, key, value, dropout_rng):
        options = {"dropout_rate": 0.5, "dropout_rng": dropout_rng, "broadcast_dropout": broadcast}
        return oajax.reference.dot_product_attention(query, key, value, **options)

    def run(function, deterministic=False):
        layer = linen_layer(function, dropout_rate=0.5, broadcast_dropout=broadcast, deterministic=deterministic)
        return jax.jit(layer.apply)(variables, X, dropout_rng=key)

    assert_close(run(on_kernels), run(definition))
    assert_close(run(on_kernels, deterministic=True), linen_layer().apply(variables, X))


def test_sown_weights_are_not_lost():
    layer = linen_layer(attention_fn)
    with pytest.warns(oajax.FallbackWarning, match="sow_weights"):
        _, sown = layer.apply(layer.init(jax.random.key(0), X), X, sow_weights=True, mutable="intermediates")
    assert sown["intermediates"]["attention_weights"][0].shape == (2, 2, 12, 12)
    with pytest.raises(ValueError, match="would drop softcap"):
        linen_layer(make_attention_fn(softcap=5.0)).init(jax.random.key(0), X, sow_weights=True)


def test_no_module_overrides_the_options_of_make_attention_fn():
    causal, mask = make_attention_fn(is_causal=True, implementation="cuda"), linen.make_causal_mask(X[..., 0])
    whole = nnx_layer(decode=False)(X, mask=mask)
    assert_close(nnx_layer(causal, decode=False)(X), whole)
    variables = linen_layer().init(jax.random.key(0), X)
    assert_close(linen_layer(causal).apply(variables, X), linen_layer().apply(variables, X, mask=mask))

    layer = nnx_layer(causal, decode=True)
    layer.init_cache(X.shape)
    assert_close(np.concatenate([layer(X[:, [t]]) for t in range(3)], 1), whole[:, :3])


def test_a_layer_with_options_can_be_pickled():
    layer = pickle.loads(pickle.dumps(linen_layer(make_attention_fn(is_causal=True), kernel_init=linen.zeros_init())))
    variables, mask = linen_layer().init(jax.random.key(0), X), linen.make_causal_mask(X[..., 0])
    assert_close(layer.apply(variables, X), linen_layer().apply(variables, X, mask=mask))


def test_make_attention_fn_keeps_the_modules_mask():
    own, given = np.tri(12, dtype=bool), (np.arange(12) != 5)[None, None, None]
    variables = linen_layer().init(jax.random.key(0), X)

    def run(function, mask):
        return linen_layer(function).apply(variables, X, mask=mask)

    assert_close(run(make_attention_fn(mask=own), given), run(linen.dot_product_attention, own & given))
    with pytest.raises(TypeError, match="does not have: causal"):
        make_attention_fn(causal=True)


def test_sown_weights_follow_force_fp32_for_softmax():
    layer = linen_layer(attention_fn, dtype=jax.numpy.bfloat16, force_fp32_for_softmax=True)
    with pytest.warns(oajax.FallbackWarning, match="sow_weights"):
        _, sown = layer.apply(layer.init(jax.random.key(0), X), X, sow_weights=True, mutable="intermediates")
    assert sown["intermediates"]["attention_weights"][0].dtype == np.float32
