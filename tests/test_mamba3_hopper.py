"""The Hopper tier of Mamba-3."""

import functools

import jax
import numpy as np
import pytest
from accuracy import with_gradients
from mamba3_cases import bind, check_mamba3, mamba3, random_inputs, random_state

pytestmark = pytest.mark.usefixtures("hopper_tier")
hopper_inputs = functools.partial(random_inputs, state=128, dim=64, angles=32, batch=(1,))
# Where a token sees only itself, the norm makes gradients cancel. test_mamba3.py has a test of that.
NO_NORM = ("z", "skip")


def test_a_ragged_length():
    check_mamba3(hopper_inputs(101))


def test_one_token():
    check_mamba3(hopper_inputs(1, options=NO_NORM))


def test_groups_and_no_optional_parts():
    check_mamba3(hopper_inputs(70, batch=(2,), heads=4, groups=2, state=64, angles=16, angle_heads=1, options=()))


def test_states_and_segments_across_splits():
    inputs = hopper_inputs(530, heads=1, angles=64)
    inputs["log_decay"] /= 30  # so that a state lasts over several splits
    inputs["dt"][:, [3, 31, 40]] = 0
    ids = np.repeat([3, 1, 3], [400, 1, 129])
    check_mamba3(inputs | {"initial_state": random_state(inputs)}, segment_ids=ids, return_state=True)


def test_lengths():
    check_mamba3(hopper_inputs(70, batch=(2,), heads=1), lengths=np.array([70, 37]), return_state=True)


def test_strong_decays_leave_small_gradients_accurate():
    inputs = hopper_inputs(101, options=NO_NORM)
    inputs["log_decay"] -= 12
    check_mamba3(inputs)


def test_the_padding_of_a_chunk_stays_finite_without_eps():
    inputs = hopper_inputs(101)
    inputs["dt"][:] = 0
    results = jax.jit(with_gradients(bind(mamba3, eps=0)))((inputs,), inputs["v"])
    assert all(np.isfinite(x.astype("f4")).all() for x in jax.tree.leaves(results))
