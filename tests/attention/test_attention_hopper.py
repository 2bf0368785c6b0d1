"""The Hopper tier: what only its persistent blocks and ordered sums could get wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import normal, with_gradients
from attention_cases import attention, attention_check, check_attention, random_qkv
from hypothesis import given, settings
from hypothesis import strategies as st

import oajax

pytestmark = pytest.mark.usefixtures("hopper_tier")


@pytest.mark.parametrize(
    ("dim", "value_dim", "dtype"),
    [
        (64, 64, "float16"),
        (128, 128, "bfloat16"),
        (256, 256, "float16"),
        (192, 128, "bfloat16"),
        (192, 64, "bfloat16"),
        (40, 104, "float16"),
        (80, 48, "bfloat16"),
        (32, 32, "bfloat16"),
        (8, 64, "float16"),
        (136, 160, "bfloat16"),
    ],
)
def test_head_dims(dim, value_dim, dtype):
    check_attention(random_qkv(300, 300, 2, 1, dim, value_dim, batch=(1,), dtype=dtype), is_causal=True)


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("is_causal", [False, True])
def test_falling_and_rising_heads(dim, is_causal, tune):
    tune(wave_key_tiles=8)
    check_attention(random_qkv(390, 390, 3, dim=dim), is_causal=is_causal)


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_every_feature_at_once_with_nan_past_the_lengths(dim):
    q, k, v = random_qkv(270, 400, 2, 1, dim, batch=(3,))
    query_lengths, key_lengths = np.array([270, 130, 9]), np.array([333, 400, 0])
    q[np.arange(270) >= query_lengths[:, None]] = np.nan
    k[np.arange(400) >= key_lengths[:, None]] = v[np.arange(400) >= key_lengths[:, None]] = np.nan
    check_attention(
        (q, k, v),
        {"sinks": normal(4, (2,))},
        with_lse=True,
        is_causal=True,
        query_seq_lengths=query_lengths,
        key_value_seq_lengths=key_lengths,
        local_window_size=(200, 5),
        segment_ids=(np.arange(130, 400) // 220, np.arange(400) // 220),
        query_offset=np.array([130, -3, 0]),
        softcap=4.0,
    )


@pytest.mark.parametrize("ids", [[0, 1, 2, 3, 4], [7, -5, 99, 7, 0]], ids=["rising", "recurring"])
def test_packed_documents(ids):
    check_attention(random_qkv(900, 900, 1, dim=128, batch=()), segment_ids=np.repeat(ids, [256, 1, 255, 200, 188]))


@pytest.mark.parametrize("dim", [128, 256])
def test_logits_near_ten_billion(dim):
    q, k, v = random_qkv(140, 140, 1, dim=dim, batch=())
    check_attention((q * q.dtype.type(2**16), k * k.dtype.type(2**16), v))


@pytest.mark.usefixtures("large_attention")
def test_narrow_heads_with_a_bias_take_each_pass_from_the_faster_tier():
    qkv, bias = random_qkv(140, 152, 2, dim=32), normal(3, (2, 140, 152), "bfloat16")
    calls = oajax.explain(with_gradients(attention), (*qkv, bias), qkv[0])
    assert [call.tier for call in calls[:2]] == ["portable", "hopper"]
    check_attention(qkv, {"bias": bias})


@pytest.mark.usefixtures("large_attention")
def test_keys_shared_under_vmap():
    q, k, v = random_qkv(130, 130, dim=64)
    queries, cotangent = np.stack([q, q[::-1], -q]), normal(3, q.shape)

    def run(q):
        return with_gradients(attention)((q, k, v), cotangent)

    looped = jax.tree.map(lambda *xs: np.stack(xs), *map(jax.jit(run), queries))
    jax.tree.map(np.testing.assert_array_equal, jax.jit(jax.vmap(run))(queries), looped)


@pytest.mark.parametrize(("dim", "queries", "keys"), [(64, 450, 131), (64, 65, 390), (128, 257, 300)])
def test_random_bands_lengths_and_documents(dim, queries, keys):
    check = attention_check(jnp.bfloat16, with_lse=True)

    @settings(max_examples=5)
    @given(st.integers(0, 2**16))
    def draw(seed):
        random = np.random.default_rng(seed)
        check(
            (*random_qkv(queries, keys, 2, 1, dim), {}),
            local_window_size=(random.integers(-10, 400, ()), random.integers(-20, 200, ())),
            query_offset=random.integers(-100, 200, 2),
            query_seq_lengths=random.integers(0, 2 * queries, 2),
            key_value_seq_lengths=random.integers(0, 2 * keys, 2),
            segment_ids=tuple(np.sort(random.integers(0, 2, (2, n))) for n in (queries, keys)),
        )

    draw()
