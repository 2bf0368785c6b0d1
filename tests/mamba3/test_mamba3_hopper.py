"""The Hopper tier of Mamba-3."""

import functools

import jax
import numpy as np
import pytest
from accuracy import with_gradients
from mamba3_cases import bind, check_mamba3, mamba3, random_inputs, random_state

import oajax

pytestmark = pytest.mark.usefixtures("hopper_tier")
hopper_inputs = functools.partial(random_inputs, state=128, dim=64, angles=32, batch=(1,))


def test_a_ragged_length():
    check_mamba3(hopper_inputs(101))


@pytest.mark.parametrize(
    ("sizes", "rotary"),
    [
        ({"rank": 1}, "interleaved"),
        ({"rank": 2, "angles": 21, "state": 64}, "half"),
        ({"rank": 4, "dim": 128, "angles": 0}, "half"),
        ({"rank": 1, "dim": 128, "angles": 47, "options": ("z", "skip")}, "half"),
        ({"rank": 2, "dim": 128, "angles": 64}, "interleaved"),
    ],
    ids=str,
)
def test_ranks_head_dims_and_angles(sizes, rotary):
    inputs = hopper_inputs(150, **sizes)
    assert [call.tier for call in oajax.explain(bind(mamba3, rotary=rotary), inputs)] == ["hopper"]
    check_mamba3(inputs | {"initial_state": random_state(inputs)}, rotary=rotary, return_state=True)


def test_odd_heads_add_to_the_even_ones_in_a_second_round(tune):
    tune(sms=8)
    check_mamba3(hopper_inputs(37, batch=(2,), heads=4, groups=2, dim=128))


def test_one_token():
    check_mamba3(hopper_inputs(1, batch=(8,)))


def test_groups_and_no_optional_parts():
    check_mamba3(hopper_inputs(70, batch=(2,), heads=4, groups=2, state=64, angles=16, angle_heads=1, options=()))


def test_states_and_segments_across_splits():
    inputs = hopper_inputs(530, heads=1, angles=64)
    inputs["log_decay"] /= 30  # so that a state lasts over several splits
    inputs["dt"][:, [3, 31, 40]] = 0
    ids = np.repeat([3, 1, 3], [400, 1, 129])
    check_mamba3(inputs | {"initial_state": random_state(inputs)}, segment_ids=ids, return_state=True)


@pytest.mark.parametrize(("rank", "dim", "length"), [(4, 64, 70), (1, 128, 520)])
def test_nothing_past_a_length_matters(rank, dim, length):
    inputs, lengths = hopper_inputs(length, batch=(3,), heads=1, rank=rank, dim=dim), np.array([length, 37, 0])
    inputs["initial_state"] = random_state(inputs)
    for x in inputs.values():
        if isinstance(x, np.ndarray):
            x[np.arange(length) >= lengths[:, None]] = np.nan
    check_mamba3(inputs, lengths=lengths, return_state=True)


def test_strong_decays_leave_small_gradients_accurate():
    inputs = hopper_inputs(101)
    inputs["log_decay"] -= 12
    check_mamba3(inputs)


def test_the_padding_of_a_chunk_stays_finite_without_eps():
    inputs = hopper_inputs(101)
    inputs["dt"][:] = 0
    results = jax.jit(with_gradients(bind(mamba3, eps=0)))((inputs,), inputs["v"])
    assert all(np.isfinite(x.astype("f4")).all() for x in jax.tree.leaves(results))
