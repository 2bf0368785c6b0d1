"""Decoding meets the accuracy rule on both sides of each count of splits, page size and count of sequences."""

import jax
import numpy as np
import pytest
from accuracy import assert_output_accurate
from attention_cases import attention, check_attention, random_qkv
from paged_cases import check_paged, paged_attention, random_call
from thresholds import TUNING, across, around, changes, planned_launches

from oajax import reference
from oajax._ops.attention.planning import hopper_forward, portable_forward, split_kv
from oajax._ops.tensor_cores import ATOM_COLUMNS, WARPGROUP_ROWS

pytestmark = pytest.mark.usefixtures("each_tier")

MERGED_IN_A_ROUND = split_kv._MERGED_AT_ONCE * split_kv._MERGE_WARPS
ORDERING_THREADS = 256  # of kernels/attention/hopper/sequence_order.cuh


def up_to_lengths(function):
    return lambda q, k, v, lengths: function(q, k, v, key_value_seq_lengths=lengths)


ours, theirs = up_to_lengths(attention), up_to_lengths(reference.dot_product_attention)


def check_lengths(qkv, lengths):
    """Each sequence's last value is huge, so that it shows among thousands, and NaN follows it."""
    q, k, v = map(np.copy, qkv)
    for sequence, length in enumerate(lengths):
        v[sequence, length - 1] *= 100
        k[sequence, length:] = v[sequence, length:] = np.nan
    assert_output_accurate(ours, theirs, (q, k, v, np.array(lengths)))


def forward_launch(function, *inputs):
    (launch,) = (launch for launch in planned_launches(function, *inputs) if "Forward" in launch.struct)
    return launch


def member(launch, name):
    (value,) = (value for path, value in launch.arguments.items() if path.endswith(name))
    return value


def test_each_count_of_splits_that_changes_the_merge():
    counts = [1, split_kv._MERGED_AT_ONCE, MERGED_IN_A_ROUND, 2 * MERGED_IN_A_ROUND]
    qkv = random_qkv(1, (counts[-1] + 1) * portable_forward.SHORTEST_SPLIT, 8, 1, ATOM_COLUMNS, batch=(1,))
    launch = forward_launch(ours, *qkv, np.array([1]))
    assert member(launch, "splits.wanted") > counts[-1]
    for length in across(*(count * member(launch, "splits.shortest") for count in counts)):
        check_lengths(qkv, [length])


def test_the_gradients_behind_a_merge_of_several_rounds():
    qkv = random_qkv(1, (MERGED_IN_A_ROUND + 1) * portable_forward.SHORTEST_SPLIT + 1, 8, 1, ATOM_COLUMNS, batch=(1,))
    assert member(forward_launch(attention, *qkv), "splits.wanted") > MERGED_IN_A_ROUND
    check_attention(qkv)


def test_each_capacity_that_changes_the_kernels():
    def kernels(capacity):
        qkv = random_qkv(1, capacity, 8, 1, ATOM_COLUMNS, batch=(1,))
        return [(launch.struct, launch.config.get("kAtOnce")) for launch in planned_launches(ours, *qkv, np.array([1]))]

    for capacity in changes(kernels, range(WARPGROUP_ROWS, 2 * portable_forward.SHORTEST_SPLIT + 1)):
        check_lengths(random_qkv(1, capacity, 8, 1, ATOM_COLUMNS, batch=(1,)), [capacity])


@pytest.mark.parametrize(("queries", "tiles_in_a_page"), [(1, 0.5), (1, 1), (1, 1.5), (WARPGROUP_ROWS + 1, 1.5)])
def test_pages_that_are_shorter_or_longer_than_a_tile(queries, tiles_in_a_page):
    shape = {"queries": queries, "heads": 1, "key_heads": 1, "dim": ATOM_COLUMNS + 8}
    step = forward_launch(paged_attention, *random_call([WARPGROUP_ROWS + 1], page=WARPGROUP_ROWS, **shape)).config[
        "kKeys"
    ]
    page = int(tiles_in_a_page * step)
    call = random_call(around(step, page, 2 * page, hopper_forward._DECODING_BOX), page=page, **shape)
    assert forward_launch(paged_attention, *call).config["kKeys"] == step
    check_paged(call)


@pytest.mark.parametrize("sequences", across(TUNING.sms, ORDERING_THREADS, hopper_forward._MOST_ORDERED))
def test_as_many_sequences_as_sms_and_more(sequences):
    lengths = np.random.default_rng(0).choice([0, *around(hopper_forward._DECODING_BOX, WARPGROUP_ROWS)], sequences)
    check_paged(random_call(lengths, page=ATOM_COLUMNS, heads=1, key_heads=1, dim=ATOM_COLUMNS, spare=0))


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [ATOM_COLUMNS // 2 - 8, ATOM_COLUMNS // 2])
def test_each_batch_that_changes_the_kernels_of_narrow_heads(dim):
    """Such heads leave the Hopper tier in a large batch, and do so sooner if a key ends inside a sector."""
    capacity = portable_forward.LONGEST_SPLIT + 1

    def kernels(batch):
        qkv = (jax.ShapeDtypeStruct((batch, length, 1, dim), "bfloat16") for length in (1, capacity, capacity))
        return [launch.struct for launch in planned_launches(attention, *qkv)]

    for batch in changes(kernels, range(1, 2 * TUNING.resident_warps + 1)):
        qkv = random_qkv(1, capacity, 1, 1, dim, batch=(batch,))
        assert_output_accurate(attention, reference.dot_product_attention, qkv)
