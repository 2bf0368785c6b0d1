"""Calls whose time goes to launches: a single tile of keys, and few short sequences."""

import numpy as np
import pytest
from accuracy import normal, with_gradients
from attention_cases import attention, check_attention, random_qkv

import oajax

pytestmark = pytest.mark.usefixtures("hopper_tier")


def planned(*inputs):
    return oajax.explain(with_gradients(attention), inputs, inputs[0])


@pytest.mark.parametrize(
    ("queries", "keys", "heads", "kernels"),
    [
        (30, 30, 2, ["attention_backward_one_tile"]),
        (64, 50, 2, ["attention_backward_one_tile"]),
        (300, 20, 6, ["attention_backward_one_tile", "sum_parts", "sum_parts"]),
        (8200, 3, 2, ["attention_backward_one_tile", "attention_backward_key_value", "sum_parts", "sum_parts"]),
    ],
)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_one_tile_of_keys_reads_the_queries_once(queries, keys, heads, kernels, dtype):
    qkv = random_qkv(queries, keys, heads, 2, dim=24, batch=(), dtype=dtype)
    assert [name.removeprefix("oajax_") for name in planned(*qkv)[-1].kernels] == kernels
    check_attention(qkv, softcap=2.0)


@pytest.mark.parametrize(
    ("card", "dtype", "keys", "has_one_tile"),
    [
        ("sm_90", "float16", 64, True),
        ("sm_89", "float16", 64, True),
        ("sm_90", "float32", 32, True),
        ("sm_89", "float32", 32, False),
    ],
)
def test_the_widest_tile_of_keys_fits_the_card(card, dtype, keys, has_one_tile):
    qkv = random_qkv(20, keys, 4, 1, dim=256, batch=(), dtype=dtype)
    with oajax.plan_for(card):
        assert has_one_tile == (not any("key_value" in name for name in planned(*qkv)[-1].kernels))
        check_attention(qkv, mask=normal(3, (20, keys), "float32") > 0)


@pytest.mark.parametrize(
    ("dtype", "shape", "options"),
    [
        ("bfloat16", (1, 4, 150, 5), {"softcap": 2.0}),
        ("float16", (2, 1, 1, 5), {"dropout_rate": 0.25, "dropout_rng": np.array([0, 1], "u4")}),
        ("float32", (150, 5), {}),
    ],
)
def test_a_bias_on_very_few_keys(dtype, shape, options):
    q, k, v = random_qkv(150, 5, 4, 2, dtype=dtype)
    bias = normal(3, shape, dtype)
    q[1, 140:] = k[0, 4:] = v[0, 4:] = np.nan
    lengths = {"query_seq_lengths": np.array([150, 140]), "key_value_seq_lengths": np.array([4, 5])}
    # Whole tiles of the first rows see no key.
    check_attention((q, k, v), {"bias": bias}, with_lse=True, is_causal=True, query_offset=-70, **lengths, **options)


@pytest.mark.parametrize("ids", [None, np.arange(200) // 21, (np.arange(200) // 100 * 255 - 128).astype("i1")])
def test_few_short_sequences_take_small_tiles(ids):
    qkv = random_qkv(200, 200, 3, 1, dim=64, dtype="float16")
    assert {call.tier for call in planned(*qkv)} == {"portable"}
    check_attention(qkv, is_causal=True, segment_ids=ids)


def test_more_of_them_take_the_hopper_kernels():
    assert {call.tier for call in planned(*random_qkv(200, 200, 3, 1, dim=64, batch=(8,)))} == {"hopper"}
