"""Few queries on many keys: packed heads, split keys and the order of work."""

import functools

import jax
import numpy as np
import pytest
from accuracy import assert_output_accurate, normal
from attention_cases import attention, check_attention, random_qkv

import oajax
from oajax import reference

pytestmark = pytest.mark.usefixtures("each_tier")


@pytest.fixture
def small_gpu(tune):
    """Small inputs then take the paths of large ones: tickets, ordered work, and more splits for long sequences."""
    tune(sms=16, hopper_split_keys=512, resident_warps=16)


def check_output(qkv, **options):
    ours, theirs = (functools.partial(function, **options) for function in (attention, reference.dot_product_attention))
    return assert_output_accurate(ours, theirs, qkv)


def kernels_of(function, *arguments):
    (call,) = oajax.explain(function, *arguments)
    return " ".join(call.kernels)


@pytest.mark.parametrize(("queries", "heads"), [(1, 1), (1, 71), (3, 5), (20, 6), (70, 3), (128, 2)])
def test_any_number_of_queries_and_heads_with_gradients(queries, heads):
    qkv = random_qkv(queries, 1100, heads, 1, 64, batch=(1,))
    options = {"is_causal": True, "query_offset": np.array([1000 - queries])}
    check_attention(qkv, {"sinks": normal(4, (heads,))}, with_lse=True, **options)


@pytest.mark.usefixtures("small_gpu")
def test_uneven_lengths_with_nan_past_them():
    lengths = np.array([1500, 0, 1, 128, 129, 700, 32, 257, 1024, 5])
    q, k, v = random_qkv(1, 1536, 4, 2, 64, batch=(10,))
    k[np.arange(1536) >= lengths[:, None]] = v[np.arange(1536) >= lengths[:, None]] = np.nan
    assert "merge_splits" in kernels_of(functools.partial(attention, key_value_seq_lengths=lengths), q, k, v)
    check_output((q, k, v), key_value_seq_lengths=lengths)


@pytest.mark.parametrize(("batch", "dealt_bytes"), [(17, 0), (65, 1 << 30), (1024, 1 << 30), (1025, 1 << 30)])
@pytest.mark.usefixtures("small_gpu")
def test_the_order_of_work_leaves_out_no_sequence(batch, dealt_bytes, tune):
    """Up to 1024 of them are ordered, and then take tickets or are dealt out."""
    tune(dealt_bytes=dealt_bytes)
    if batch > 65 and jax.default_backend() != "gpu":
        pytest.skip("too many for the host executor")
    lengths = np.random.default_rng(batch).integers(0, 400, batch)
    check_output(random_qkv(1, 400, 2, 1, 72, batch=(batch,)), key_value_seq_lengths=lengths)


@pytest.mark.usefixtures("small_gpu")
def test_the_other_sequences_lengths_change_no_bit():
    qkv = random_qkv(2, 1280, 4, 2, 64, batch=(9,))
    run = jax.jit(lambda lengths: attention(*qkv, key_value_seq_lengths=lengths)[0])
    np.testing.assert_array_equal(run(np.array([1111, *[3] * 8])), run(np.array([1111, *range(100, 900, 100)])))


@pytest.mark.parametrize("batch", [1, 20])
@pytest.mark.usefixtures("small_gpu")
def test_a_mask_and_a_bias_as_a_model_gives_them(batch):
    mask = np.arange(700) < np.linspace(130, 700, batch)[:, None, None, None]
    check_output(random_qkv(1, 700, 4, 1, 64, batch=(batch,)), mask=mask, bias=normal(5, (1, 4, 1, 700)))


def test_packed_heads_with_every_option():
    check_attention(
        random_qkv(5, 600, 6, 2, 64),
        {"bias": normal(5, (2, 6, 5, 600), "bfloat16")},
        mask=normal(6, (6, 5, 600)) > -1,
        local_window_size=(400, 0),
        query_offset=np.array([590, 100]),
        segment_ids=(np.array([0, 0, 1, 1, 1]), np.arange(600) // 7 % 2),
        score_fn=lambda logit, b, n, i, j: logit - 0.01 * (n * (i - j)).astype(logit.dtype),
        dropout_rate=0.25,
        dropout_rng=jax.random.key(0),
    )
