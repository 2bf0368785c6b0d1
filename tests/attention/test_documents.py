"""Tiles that start where documents do."""

import functools

import jax
import numpy as np
import pytest
from accuracy import normal
from attention_cases import attention, attention_check, attention_with_lse, random_qkv
from thresholds import TUNING, planned_launches

import oajax

pytestmark = pytest.mark.usefixtures("each_tier")
LENGTH = 430
# By their lengths. The ids do not rise, and 7 comes back, so that its runs have no promise.
PACKINGS = [
    ([37, 1, 290, 2, 100], [5, 9, -3, 4, 0]),
    ([127, 129, 1, 173], [0, 1, 2, 3]),
    ([3, 200, 60, 150, 17], [7, 1, 7, 2, 7]),
    ([LENGTH], [8]),
]
OPTIONS = {
    "plain": {},
    "window": {"softcap": 7.0, "sinks": normal(4, (6,)), "local_window_size": (150, 9), "is_causal": False},
    "functions": {
        "score_fn": lambda x, b, n, i, j: x - 0.02 * ((i - j) * (n + 1)).astype(x.dtype),
        "mask_fn": lambda b, n, i, j: (i - j) % 5 != 2,
    },
}


def ids_of(packings):
    return np.stack([np.repeat(ids, lengths) for lengths, ids in packings]).astype("i4")


def unique_runs(lengths, ids):
    ends = np.cumsum(lengths)
    return [slice(end - n, end) for n, end, own in zip(lengths, ends, ids, strict=True) if ids.count(own) == 1]


def alone(x, *runs):
    """Moves a run to the start of each leading axis. The shape stays, so that one program serves all runs."""
    return np.roll(x, [-run.start for run in runs], range(len(runs)))


def finds_documents(queries, **options):
    qkv, ids = random_qkv(queries, queries, 16, batch=(16,), dim=64), np.zeros((16, queries), "i4")
    launches = planned_launches(functools.partial(attention, segment_ids=ids, **options), *qkv)
    return "AttentionFindDocuments" in [launch.struct for launch in launches]


@pytest.mark.parametrize(
    ("dtype", "dim", "key_heads", "options"),
    [
        ("bfloat16", 128, 2, "plain"),
        ("float16", 64, 6, "window"),
        ("float32", 32, 1, "plain"),
        ("bfloat16", 32, 2, "functions"),
    ],
)
@oajax.batch_invariant()
def test_a_document_has_the_bits_that_it_has_alone(dtype, dim, key_heads, options):
    q, k, v = random_qkv(LENGTH, LENGTH, 6, key_heads, dim, batch=(), dtype=dtype)
    qkv = q, (3 * k.astype("f4")).astype(k.dtype), v
    attend = functools.partial(attention_with_lse, **{"is_causal": True} | OPTIONS[options])
    packed = jax.jit(lambda ids: jax.vjp(functools.partial(attend, segment_ids=ids), *qkv)[0])
    single = jax.jit(lambda qkv, n: attend(*qkv, query_seq_lengths=n, key_value_seq_lengths=n))
    for packing, ids in zip(PACKINGS, ids_of(PACKINGS), strict=True):
        results = packed(ids)
        for run in unique_runs(*packing):
            length = run.stop - run.start
            for ours, expected in zip(results, single([alone(x, run) for x in qkv], length), strict=True):
                np.testing.assert_array_equal(ours[run], expected[:length])


@oajax.batch_invariant()
def test_a_dense_mask_and_a_bias_move_with_their_document():
    qkv = random_qkv(432, 432, 2, 1, 64, batch=())
    bias, mask = normal(5, (432, 432), "bfloat16", 3), normal(6, (432, 432)) > -1
    run = jax.jit(lambda qkv, bias, mask, **options: attention(*qkv, bias, mask, **options))
    for start in (1, 70, 125):
        own = slice(start, 432)
        out = run(qkv, bias, mask, segment_ids=(np.arange(432) >= start).astype("i4"))
        moved = [alone(x, own) for x in qkv], alone(bias, own, own), alone(mask, own, own)
        expected = run(*moved, key_value_seq_lengths=np.int32(432 - start))
        np.testing.assert_array_equal(out[own], expected[: 432 - start])


@pytest.mark.parametrize("capacity", [60, 1300])
@oajax.batch_invariant()
def test_decoding_a_cache_that_is_padded_on_the_left(capacity):
    q, k, v = random_qkv(1, capacity, 4, 2, 64, batch=())
    out = attention(q, k, v, segment_ids=(np.ones(1, "i4"), (np.arange(capacity) >= 13).astype("i4")))
    np.testing.assert_array_equal(out, attention(q, k[13:], v[13:]))


@pytest.mark.parametrize("is_invariant", [False, True])
def test_any_ids_are_right(is_invariant, tune):
    """A document needs 128 queries here, which some of these just have and some just lack."""
    tune(shortest_document=128, sms=2, resident_warps=8)
    qkv = random_qkv(LENGTH, LENGTH, 3, 1, 64, batch=(4,))
    ids = ids_of(PACKINGS)
    scattered = np.where(np.arange(LENGTH) < 140, 9, np.random.default_rng(0).integers(3, size=ids.shape)).astype("i4")
    with oajax.batch_invariant(is_invariant):
        check = attention_check(qkv[0].dtype, is_causal=True, key_value_seq_lengths=np.array([430, 300, 430, 0]))
        for pair in [(ids, ids), (scattered, scattered), (ids, np.roll(ids, 50, 1)), (ids, ids + 1)]:
            check((*qkv, {}), segment_ids=pair)


@oajax.batch_invariant()
def test_a_document_of_nan_changes_no_other_output():
    qkv, is_last = random_qkv(210, 210, 3, 1, 80, batch=()), np.arange(210) >= 187
    spoilt = [np.where(is_last[:, None, None], np.full((), np.nan, x.dtype), x) for x in qkv]
    attend = jax.jit(functools.partial(attention, segment_ids=is_last, is_causal=True))
    np.testing.assert_array_equal(attend(*spoilt)[:187], attend(*qkv)[:187])


def test_ids_that_jax_would_narrow():
    qkv, ids = random_qkv(2, 2, batch=()), np.array([0, 2**31 - 1], "i8")
    np.testing.assert_array_equal(attention(*qkv, segment_ids=ids), qkv[2])
    with pytest.raises(ValueError, match="segment_ids must fit in int32 without jax_enable_x64"):
        attention(*qkv, segment_ids=2 * ids + 2)


def test_which_calls_look_for_documents():
    long = 2 * TUNING.shortest_document
    assert finds_documents(long)
    assert not finds_documents(long - 1)
    assert not finds_documents(long, bias=normal(0, (long, long)))
    with oajax.batch_invariant():
        assert finds_documents(2, bias=normal(0, (2, 2)))
        assert not finds_documents(long, dropout_rate=0.5, dropout_rng=jax.random.key(0))
