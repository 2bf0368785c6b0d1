"""The plans of calls with very many rows or keys, on inputs that are small enough to test."""

import numpy as np
import pytest
from attention_cases import attention, check_attention, random_qkv

import oajax

pytestmark = pytest.mark.usefixtures("hopper_tier")


@pytest.mark.parametrize(("queries", "dim", "tier"), [(1, 40, "portable"), (50, 24, "portable"), (1, 48, "hopper")])
def test_few_rows_on_many_unaligned_keys(queries, dim, tier, tune):
    tune(long_stream_keys=4000)
    qkv = random_qkv(queries, 1100, 2, dim=dim)
    assert [call.tier for call in oajax.explain(attention, *qkv)] == [tier]
    check_attention(qkv, key_value_seq_lengths=np.array([1100, 333]))
