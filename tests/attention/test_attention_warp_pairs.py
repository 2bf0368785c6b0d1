"""The portable backward pass where two warps share their keys, for which a consumer card has no room."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import normal, with_gradients
from attention_cases import attention, check_attention, random_qkv, with_shared_parts
from thresholds import planned_launches

import oajax


@pytest.fixture(autouse=True)
def a100(large_attention):
    with oajax.plan_for("sm_80"):
        yield


def is_in_pairs(qkv, **options):
    launches = planned_launches(with_gradients(functools.partial(attention, **options)), qkv, qkv[0])
    return any(launch.config.get("kInPairs") for launch in launches)


CASES = {
    "causal": (289, 1, 128, "bfloat16", {"is_causal": True}),
    "window and soft cap": (
        97,
        3,
        80,
        "float16",
        {"softcap": 3.0, "local_window_size": (150, 33), "query_offset": 130},
    ),
    "mask": (159, 1, 97, "bfloat16", {"mask": normal(5, (159, 290)) > 0}),
    "ids and dropout": (
        65,
        2,
        90,
        "bfloat16",
        {
            "segment_ids": (np.arange(65) // 20, np.arange(290) // 80),
            "dropout_rate": 0.3,
            "dropout_rng": jax.random.key(7),
        },
    ),
    "bias and functions": (
        96,
        1,
        65,
        "bfloat16",
        {
            "bias": normal(3, (96, 290), "bfloat16"),
            "mask_fn": lambda b, n, i, j: (i + j) % 5 > 0,
            "score_fn": lambda x, b, n, i, j: 4 * jnp.tanh(x / 4),
        },
    ),
    "float32 partials": (513, 9, 72, "float16", {"is_causal": True}),
}


@pytest.mark.parametrize(("queries", "heads", "dim", "dtype", "options"), CASES.values(), ids=CASES)
def test_accuracy(queries, heads, dim, dtype, options):
    qkv = with_shared_parts(*random_qkv(queries, 290, heads, 1, dim, batch=(), dtype=dtype), key_part=5)
    assert is_in_pairs(qkv, **options)
    check_attention(qkv, **options)


def test_the_order_in_which_blocks_run_changes_no_bit():
    qkv = random_qkv(130, 640, 1, dim=128, batch=())
    assert is_in_pairs(qkv)
    run = jax.jit(with_gradients(attention))
    first = run(qkv, qkv[0])
    for _ in range(2):
        jax.tree.map(np.testing.assert_array_equal, run(qkv, qkv[0]), first)
