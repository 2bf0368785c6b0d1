"""Inside `batch_invariant`, a token's bits depend only on what it sees."""

import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import DTYPES, normal
from attention_cases import attention, check_attention, random_qkv
from hypothesis import given, settings
from hypothesis import strategies as st
from mamba3_cases import bind, random_inputs
from paged_cases import check_paged, paged_attention, random_call

import oajax
from oajax._models import llama, sampling

assert_equal = np.testing.assert_array_equal
OPTIONS = {
    "plain": {},
    "capped": {"softcap": 7.0, "sinks": normal(4, (4,)), "local_window_size": (200, 0)},
    "scored": {"score_fn": lambda x, b, n, i, j: x + jnp.exp(0.1 * x) - 0.02 * ((i - j) * (n + 1)).astype(x.dtype)},
}


@pytest.fixture(autouse=True)
def inside_the_context(tune):
    tune(two_pass_keys=384)  # Short caches then take both ways of decoding.
    with oajax.batch_invariant():
        yield


def sequence(length, dim, dtype):
    """Its logits vary enough for a row's shift to rise several times."""
    q, k, v = random_qkv(length, length, 4, 2, dim, batch=(), dtype=dtype)
    return q, (k.astype("f4") * np.linspace(1, 4, length, dtype="f4")[:, None, None]).astype(k.dtype), v


def training_pass(qkv, **options):
    return np.asarray(jax.vjp(functools.partial(attention, is_causal=True, **options), *qkv)[0])


@pytest.mark.usefixtures("each_tier")
class TestAttention:
    @pytest.mark.parametrize(
        ("dtype", "dim", "options"),
        [
            ("bfloat16", 128, "plain"),
            ("float16", 64, "capped"),
            ("bfloat16", 64, "scored"),
            ("float32", 32, "capped"),
            ("bfloat16", 256, "plain"),
        ],
    )
    def test_any_chunk_on_any_pages_has_the_bits_of_the_training_pass(self, dtype, dim, options):
        q, k, v = sequence(330, dim, dtype)
        expected = training_pass((q, k, v), **OPTIONS[options])

        @settings(max_examples=4)
        @given(
            queries=st.sampled_from([1, 2, 19, 70]),
            page=st.sampled_from([16, 3, 64]),
            spare=st.sampled_from([200, 0]),
            cuts=st.lists(st.tuples(st.integers(70, 330), st.integers(1, 70)), min_size=1, max_size=3),
        )
        def check(queries, page, spare, cuts):
            ends, counts = np.minimum(cuts, [330, queries]).T
            entries = -(-(330 + spare) // page)
            table = np.random.default_rng(page).permutation(entries)
            pools = [np.full((entries, page, 2, dim), np.nan, k.dtype) for _ in "kv"]
            for pool, x in zip(pools, (k, v), strict=True):
                pool[table[np.arange(330) // page], np.arange(330) % page] = x
            chunks = q.take((ends - counts)[:, None] + np.arange(queries), 0, mode="clip")
            out = paged_attention(chunks, *pools, table, ends, query_lengths=counts, **OPTIONS[options])
            for chunk, end, count in zip(np.asarray(out), ends, counts, strict=True):
                assert_equal(chunk[:count], expected[end - count : end])

        check()

    @pytest.mark.parametrize("capacity", [40, 300, 900])
    def test_every_way_to_hide_the_same_keys(self, capacity):
        q, k, v = sequence(900, 64, "bfloat16")
        last = min(capacity, 280) - 3
        expected = training_pass((q[:290], k[:290], v[:290]))[last : last + 1]
        step = functools.partial(attention, q[last : last + 1], k[:capacity], v[:capacity])
        assert_equal(step(is_causal=True, query_offset=last), expected)
        assert_equal(step(key_value_seq_lengths=np.array(last + 1)), expected)
        assert_equal(step(mask=np.arange(capacity) <= last), expected)
        assert_equal(step(mask_fn=lambda b, n, i, j: j <= i, query_offset=np.array(last)), expected)

    def test_a_float32_bias(self):
        q, k, v = sequence(400, 128, "bfloat16")
        bias = normal(5, (400, 400), scale=3)
        expected = training_pass((q, k, v), bias=bias)
        for rows in (slice(390, 391), slice(300, 330)):
            assert_equal(attention(q[rows], k, v, bias[rows], is_causal=True, query_offset=rows.start), expected[rows])

    def test_a_latent_cache_in_any_batch_and_on_any_pages(self):
        rows = normal(1, (480, 1, 576), "bfloat16")
        query = normal(0, (1, 5, 8, 576), "bfloat16")

        def attend(query, page):
            pool, table = rows.reshape(-1, page, 1, 576), np.arange(480 // page)
            return paged_attention(query, pool, None, table, np.array(333), value_dim=512)[0, -1]

        expected = attend(query, 16)
        assert_equal(attend(query[:, -1:], 32), expected)
        assert_equal(attend(query[:, -3:].repeat(2, 0), 5), expected)

    def test_the_results_are_right(self):
        call = random_call([700, 0, 129], 2, page=5, dim=40, value_dim=72)
        assert "two_pass_output" in oajax.explain(paged_attention, *call)[0].kernels[-1]
        check_paged(call, sinks=normal(4, (4,)), mask_fn=lambda b, n, i, j: j // 150 != 1)
        check_attention(random_qkv(3, 600, 2, 1, 64), dropout_rate=0.5, dropout_rng=jax.random.key(0))


def assert_rows_stand_alone(function, *arrays):
    """Alone, at another place, under `vmap` and under `grad`."""
    whole = np.asarray(function(*arrays))
    assert_equal(function(*(x[1:] for x in arrays)), whole[1:])
    assert_equal(function(*(x[-1] for x in arrays)), whole[-1])
    assert_equal(jax.vmap(function)(*arrays), whole)
    assert_equal(jax.vjp(lambda first: function(first, *arrays[1:]), arrays[0])[0], whole)


@pytest.mark.usefixtures("each_tier")
@pytest.mark.parametrize(("length", "dtype"), [(77, "float16"), (1001, "float32"), (20003, "bfloat16")])
def test_the_softmax_family_on_rows_that_start_anywhere(length, dtype):
    x, labels = normal(0, (4, length), dtype, 3), np.arange(4)
    assert_rows_stand_alone(functools.partial(oajax.log_softmax, implementation="cuda"), x)
    assert_rows_stand_alone(functools.partial(oajax.softmax_cross_entropy, implementation="cuda"), x, labels)
    assert_rows_stand_alone(lambda x: oajax.masked_softmax(x[..., None, :], implementation="cuda"), x)


def test_softmax_with_the_batch_on_a_later_axis():
    x, softmax = normal(0, (700, 8), scale=3), functools.partial(oajax.softmax, implementation="cuda")
    assert_equal(softmax(x, 0)[:, :3], softmax(x[:, :3], 0))
    assert_equal(softmax(x, 0).T, softmax(x.T))


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_router_and_the_experts(dtype):
    x, logits, matrices = normal(0, (150, 136), dtype), normal(1, (150, 5)), normal(2, (5, 136, 264), dtype)
    cuda = {"implementation": "cuda"}

    def layer(x, logits):
        weights, indices = oajax.moe_route(logits, 3, **cuda)
        plan = oajax.moe_plan(indices, 5, **cuda)
        rows = oajax.ragged_dot(oajax.moe_dispatch(x, plan, **cuda), matrices, plan.group_sizes, **cuda)
        return oajax.moe_combine(rows, weights, plan, **cuda)

    with oajax.plan_for("sm_90"):
        assert_equal(layer(x[140:142], logits[140:142]), layer(x, logits)[140:142])


@pytest.mark.usefixtures("each_tier")
def test_mamba3_in_any_batch_and_with_any_padding():
    inputs = random_inputs(700, batch=(2,), heads=1, state=64, dim=64, angles=16)
    run = bind(oajax.mamba3_mimo, implementation="cuda")
    short = {name: x if name == "weights" else x[1:, :530] for name, x in inputs.items()}
    assert_equal(run(short), run(inputs)[1:, :530])


def test_a_fallback_is_an_error_that_names_its_cause():
    qkv = random_qkv(4, 4, dim=264)
    traced = jax.jit(oajax.dot_product_attention).trace(*qkv)
    with pytest.raises(ValueError, match=r"cannot run inside batch_invariant\(\): .* head dims up to 256"):
        traced.lower(lowering_platforms=("cuda",))
    assert "custom_call" not in traced.lower(lowering_platforms=("cpu",)).as_text()
    with oajax.plan_for("sm_90"):
        assert oajax.explain(oajax.dot_product_attention, *qkv)[0].tier == "error"


def test_the_context_is_part_of_the_cache_key_and_nests():
    traces = []
    function = jax.jit(lambda x: traces.append(oajax._runtime.is_batch_invariant()))
    function(0)
    with oajax.batch_invariant(False):
        function(0)
    function(0)
    assert traces == [True, False]


def test_the_environment_sets_the_default():
    code = "import oajax; assert oajax._runtime.is_batch_invariant()"
    environment = os.environ | {"OAJAX_BATCH_INVARIANT": "1", "JAX_PLATFORMS": "cpu"}
    assert subprocess.run([sys.executable, "-c", code], env=environment, check=False).returncode == 0


def model_sizes(**changes):
    sizes = {"layers": 2, "width": 256, "heads": 4, "key_heads": 2, "dim": 64, "hidden": 384, "slots": 2}
    return llama.Sizes(**sizes | {"vocabulary": 1001, "length": 600} | changes)


@pytest.mark.gpu
@pytest.mark.usefixtures("each_tier")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("experts", [0, 8])
def test_a_model_samples_with_the_log_probabilities_of_its_training_pass(experts, dtype):
    sizes = model_sizes(experts=experts)
    sampled, trained = sampling.sample_and_train(llama.initialize(sizes, dtype), sizes, llama.INVARIANT, 256, (5, 2, 1))
    assert sampled.max() < 0
    assert_equal(sampled, trained)


def test_the_sampler_follows_the_model():
    sizes = model_sizes(experts=4, layers=1, width=16, dim=8, hidden=8, vocabulary=50, length=40)
    with jax.default_matmul_precision("highest"):
        parameters = llama.initialize(sizes, "float32")
        np.testing.assert_allclose(*sampling.sample_and_train(parameters, sizes, llama.INVARIANT, 9, (2, 1)), atol=1e-4)
