"""Inside `batch_invariant`, no threshold on a batch or a length changes a bit."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_cases import attention, random_qkv
from paged_cases import paged_attention
from softmax_cases import class_edges
from thresholds import TUNING, around, planned_launches

import oajax
from oajax._ops.attention.planning import problem, tiles, two_pass
from oajax._ops.softmax import size_classes
from oajax._ops.tensor_cores import ATOM_COLUMNS, WARPGROUP_ROWS


@pytest.fixture(autouse=True)
def inside_the_context():
    with oajax.batch_invariant():
        yield


def rising_sequence(length, dim, dtype):
    """Its logits grow, so that a row's shift rises several times."""
    q, k, v = random_qkv(length, length, 1, 1, dim, batch=(), dtype=dtype)
    return q, (k.astype("f4") * np.linspace(1, 4, length, dtype="f4")[:, None, None]).astype(k.dtype), v


@pytest.mark.parametrize("arithmetic", ["16-bit", "tf32", "tf32x3"])
def test_the_step_over_keys_follows_no_batch_and_no_length(arithmetic):
    """For each entry of the tables of tiles. These plans are not run, so they may be of any size."""
    dtype = "bfloat16" if arithmetic == "16-bit" else "float32"
    precision = "highest" if arithmetic == "tf32x3" else None
    dims = tiles.FORWARD[arithmetic]
    calls = [
        (128, 2 * TUNING.narrowed_tokens, 2 * TUNING.narrowed_tokens),
        (1, 2 * WARPGROUP_ROWS, 2 * WARPGROUP_ROWS),  # small, outside the context
        (1, 1, WARPGROUP_ROWS // 4),
        (TUNING.two_pass_heads, 1, TUNING.two_pass_keys),
        (TUNING.two_pass_heads + 1, 1, TUNING.two_pass_keys),
    ]

    def step(dim, batch, queries, keys):
        query = jax.ShapeDtypeStruct((batch, queries, 1, dim), dtype)
        pool, value_dim = jax.ShapeDtypeStruct((1, 16, 1, dim), dtype), min(dim, 2 * problem.WIDEST_ACCUMULATOR)

        def attend(query, pool, table):
            values = None if dim > problem.WIDEST_ACCUMULATOR else pool
            return paged_attention(query, pool, values, table, table[:, 0], value_dim=value_dim, precision=precision)

        launches = planned_launches(attend, query, pool, jax.ShapeDtypeStruct((batch, keys // 16), "int32"))
        assert not any("MergeSplits" in launch.struct for launch in launches)
        return launches[-1].config.get("kStep", launches[-1].config["kKeys"])

    for card in ("sm_80", "sm_89", "sm_90"):
        with oajax.plan_for(card):
            for dim in sorted(dims):
                steps = {call: step(dim, *call) for call in calls}
                assert len(set(steps.values())) == 1, (card, dim, steps)


@pytest.mark.usefixtures("each_tier")
def test_decoding_on_both_sides_of_each_threshold_has_the_bits_of_the_training_pass():
    page, length = 16, TUNING.two_pass_keys
    q, k, v = rising_sequence(length, ATOM_COLUMNS, "bfloat16")
    expected = np.asarray(jax.vjp(functools.partial(attention, is_causal=True), q, k, v)[0])
    pools = [x.reshape(-1, page, 1, ATOM_COLUMNS) for x in (k, v)]
    step = planned_launches(attention, q, k, v)[-1].config["kKeys"]
    ends = around(step, two_pass.RUNNERS * step, length - page - 1)
    calls = [
        (TUNING.two_pass_heads, 1, length, True),
        (TUNING.two_pass_heads + 1, 1, length, False),
        (len(ends), 1, length - page, False),
        (len(ends), two_pass.WARP_ROWS, length, True),
        (len(ends), two_pass.WARP_ROWS + 1, length, False),
        (len(ends), WARPGROUP_ROWS + 1, length, False),
    ]
    for batch, queries, capacity, has_two_passes in calls:
        lengths = np.random.default_rng(0).permutation(np.resize(np.maximum(ends, queries), batch))
        places = lengths[:, None] + np.arange(-queries, 0)
        inputs = (q[places], *pools, np.arange(capacity // page), lengths)
        assert has_two_passes == ("TwoPassOutput" in planned_launches(paged_attention, *inputs)[-1].struct)
        np.testing.assert_array_equal(paged_attention(*inputs), expected[places], f"{batch, queries, capacity}")


@pytest.mark.gpu
@pytest.mark.usefixtures("each_tier")
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_a_long_float32_call_has_the_bits_of_a_short_one(dim):
    qkv = rising_sequence(2 * TUNING.narrowed_tokens, dim, "float32")
    copies = (jnp.repeat(x[None], 128, 0) for x in qkv)
    np.testing.assert_array_equal(attention(*copies, is_causal=True)[-1], attention(*qkv, is_causal=True))


ROW_FUNCTIONS = {
    "softmax": functools.partial(oajax.softmax, implementation="cuda"),
    "masked_softmax": functools.partial(oajax.masked_softmax, implementation="cuda"),
    "rms_norm": functools.partial(oajax.rms_norm, implementation="cuda"),
    "layer_norm": functools.partial(oajax.layer_norm, implementation="cuda"),
    "cross_entropy": lambda x: oajax.softmax_cross_entropy(x, jnp.zeros(len(x), int), implementation="cuda"),
}


@pytest.mark.usefixtures("hopper_tier")
@pytest.mark.parametrize("function", ROW_FUNCTIONS.values(), ids=ROW_FUNCTIONS)
def test_the_size_class_of_a_row_follows_no_batch(function):
    def classes(rows, length):
        launches = planned_launches(function, jax.ShapeDtypeStruct((rows, length), "bfloat16"))
        return [(launch.struct, launch.config) for launch in launches]

    for length in class_edges("bfloat16", has_clusters=True):
        assert classes(1, length) == classes(size_classes._FEW_BYTES // length + 2, length), length
