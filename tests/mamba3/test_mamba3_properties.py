"""Mamba-3 is right on both sides of each tile edge, loop count and planning threshold."""

import functools
import math

import jax
import numpy as np
import pytest
from accuracy import cotangent_like, in_float64, with_gradients
from mamba3_cases import bind, check_mamba3, mamba3, random_inputs, random_state
from thresholds import TUNING, across, around, changes, draws, label, planned_launches

import oajax
from oajax import reference
from oajax._ops.mamba3 import algorithms, chunked, passes, plans, portable, scans
from oajax._ops.mamba3.hopper import HopperScans
from oajax._ops.tensor_cores import ATOM_COLUMNS, WARPGROUP_ROWS

WARP = 32
STRETCH = WARP * scans._PREPARE_WARPS


def check(draw, **options):
    """With states, and where the draw has an `edge`, with a document and a sequence that end on either side of it."""
    sizes = {name: value for name, value in draw.items() if name != "edge"}
    inputs = random_inputs(**sizes | {"angles": min(draw["angles"], draw["state"] // 2)})
    if edge := draw["edge"]:
        options["segment_ids"] = (np.arange(draw["length"]) >= np.array([[edge], [edge - 1]])).astype(int)
        options["lengths"] = np.array([draw["length"], edge + 1])
    check_mamba3(inputs | {"initial_state": random_state(inputs)}, return_state=True, **options)


def config_changes(key, size, sizes):
    def planned(value):
        launches = planned_launches(bind(mamba3), random_inputs(1, angles=0, dtype="float32", **{size: value}))
        return launches[-1].config[key]

    return changes(planned, sizes)


@pytest.mark.usefixtures("portable_tier")
@pytest.mark.parametrize(
    "draw",
    draws(
        length=[*around(portable.PortableScans.span), *across(chunked._CHUNK_ROWS // 2)],
        rank=[1, *across(2, 4), passes.MAX_RANK],
        state=[*config_changes("kPaddedState", "state", range(2, passes.MAX_STATE + 1, 2)), passes.MAX_STATE],
        dim=[*config_changes("kPaddedDim", "dim", range(1, passes.MAX_DIM + 1)), passes.MAX_DIM],
        angles=across(WARP // 2, WARP, 2 * WARP),
        dtype=["bfloat16", "float32"],
        edge=[None, min(portable._CHUNK_ROWS)],
    ),
    ids=label,
)
def test_the_portable_tiles(draw):
    check(draw)


@pytest.mark.usefixtures("hopper_tier")
@pytest.mark.parametrize(
    "draw",
    draws(
        length=[*around(HopperScans.span), 4 * WARPGROUP_ROWS + 1],  # The last passes the ring of stages at any rank.
        rank=[1, 2, 4],
        state=[ATOM_COLUMNS, 2 * ATOM_COLUMNS],
        dim=[HopperScans.block_channels, 2 * HopperScans.block_channels],
        angles=across(WARP // 2, WARP),
        edge=[None, WARPGROUP_ROWS // 2],
    ),
    ids=label,
)
def test_the_hopper_tiles(draw):
    check(draw)


def assert_close_to_the_reference(inputs, bound, **options):
    """For calls so large that the whole rule would be slow."""
    arguments = (inputs,), cotangent_like(inputs["v"])
    ours = jax.jit(with_gradients(bind(mamba3, precision="highest", **options)))(*arguments)
    exact = in_float64(with_gradients(bind(reference.mamba3_mimo, **options)), *arguments)
    for (path, got), truth in zip(jax.tree.leaves_with_path(ours), jax.tree.leaves(exact), strict=True):
        name = jax.tree_util.keystr(path)
        np.testing.assert_allclose(np.asarray(got, "f8"), truth, rtol=0, atol=bound * np.abs(truth).max(), err_msg=name)


@pytest.mark.usefixtures("portable_tier")
@pytest.mark.parametrize(
    "length",
    [
        *across(2 * TUNING.scan_split_tokens - 1),
        STRETCH + 1,
        (algorithms.MAX_SPLITS + 1) * TUNING.scan_split_tokens,
        scans._MAX_STRETCHES * STRETCH + 1,
    ],
)
def test_splits_and_stretches(length):
    inputs = random_inputs(length, batch=(1,), heads=1, rank=1, state=4, dim=2, angles=2, dtype="float32", options=())
    inputs["log_decay"] /= 30  # so that a state lasts over several splits
    # At the last length, the padding starts in one block of padding.cu and ends in the next.
    assert_close_to_the_reference(inputs, 1e-4, lengths=np.array([min(length, plans._CLEARED_STRETCH - 1)]))


@pytest.mark.usefixtures("hopper_tier")
@pytest.mark.parametrize("heads", across(TUNING.sms, step=2))
def test_one_round_of_heads_and_two(heads):
    inputs = random_inputs(3, batch=(1,), heads=heads, state=ATOM_COLUMNS, dim=ATOM_COLUMNS, options=())
    launches = planned_launches(functools.partial(with_gradients(bind(mamba3)), cotangent=inputs["v"]), (inputs,))
    assert sum("BackwardQuery" in launch.struct for launch in launches) == math.ceil(heads / TUNING.sms)
    assert oajax.explain(bind(mamba3), inputs)[0].tier == "hopper"
    assert_close_to_the_reference(inputs, 0.02)
