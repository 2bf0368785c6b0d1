"""The plans of calls with very many rows or keys, on inputs that are small enough to test."""

import jax
import numpy as np
import pytest
from accuracy import normal
from attention_cases import attention, check_attention, random_qkv

import oajax

pytestmark = pytest.mark.usefixtures("hopper_tier")


@pytest.fixture
def long_calls(tune):
    tune(long_call_rows=0, long_call_keys=256)


@pytest.mark.parametrize("dim", [128, 160, 256])
@pytest.mark.usefixtures("long_calls")
def test_wide_floats_take_larger_tiles(dim):
    qkv = random_qkv(150, 270, 2, 1, dim, batch=(), dtype="float32")
    check_attention(qkv, mask=normal(3, (150, 270), "float32") > 0)


@pytest.mark.parametrize("dim", [128, 160, 256])
@pytest.mark.usefixtures("long_calls")
def test_larger_tiles_change_no_invariant_bit(dim):
    q, k, v = random_qkv(270, 270, 1, dim=dim, batch=(), dtype="float32")
    with oajax.batch_invariant():
        run = jax.jit(lambda *qkv: attention(*qkv, is_causal=True))
        np.testing.assert_array_equal(run(q, k, v)[:100], run(q[:100], k[:100], v[:100]))


@pytest.mark.parametrize(("queries", "dim", "tier"), [(1, 40, "portable"), (50, 24, "portable"), (1, 48, "hopper")])
def test_few_rows_on_many_unaligned_keys(queries, dim, tier, tune):
    tune(long_stream_keys=4000)
    qkv = random_qkv(queries, 1100, 2, dim=dim)
    assert [call.tier for call in oajax.explain(attention, *qkv)] == [tier]
    check_attention(qkv, key_value_seq_lengths=np.array([1100, 333]))
