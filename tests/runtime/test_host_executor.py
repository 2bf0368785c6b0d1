"""The host executor notices the faults that it exists to find."""

import host
import jax
import numpy as np
import pytest
from accuracy import normal
from probes import FILE, run_plan

from oajax._runtime.plan import TensorMap

pytestmark = pytest.mark.usefixtures("host_executor")

FAULTS = [
    "none",
    "no barrier",
    "no wait",
    "store past end",
    "store before start",
    "load past end",
    "deadlock",
    "unwritten",
]
X = np.arange(128, dtype="f4").reshape(2, 64)


def reverse(fault):
    def steps(plan, x, y):
        plan.launch(f"{FILE}:Reverse", {"kFault": FAULTS.index(fault)}, {"x": x, "y": y}, blocks=plan.batch)

    return run_plan(steps, jax.device_put(X, jax.devices("cpu")[0]))


@pytest.mark.parametrize("fault", ["no barrier", "no wait", "unwritten"])
def test_a_value_that_is_not_ready_is_nan(fault):
    assert np.isnan(np.asarray(reverse(fault))).any()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("store past end", "out of bounds"),
        ("store before start", "out of bounds"),
        ("load past end", "out of bounds"),
        ("deadlock", "deadlock"),
    ],
)
def test_a_fault_is_an_error_and_the_next_launch_works(fault, message):
    with pytest.raises(Exception, match=f"kernel oajax_reverse: .*{message}"):
        reverse(fault)
    np.testing.assert_array_equal(reverse("none"), X[:, ::-1])


HOPPER_FILE = FILE.with_name("hopper_probes.cu")
HAZARDS = {
    "none": None,
    "unfenced store": "no proxy fence between a store and",
    "unfenced load": "no proxy fence between ldmatrix and",
    "write under a product": "overwritten while a product or copy still reads it",
    "write under a copy": "overwritten while a product or copy still reads it",
}


def hand_over(hazard):
    def steps(plan, x, y):
        arguments = {"x": TensorMap(x, (64, 1, 1, 1), (256, 256, 256), (64, 1, 1, 1)), "y": y}
        plan.launch(f"{HOPPER_FILE}:HandOver", {"kHazard": list(HAZARDS).index(hazard)}, arguments, blocks=plan.batch)

    return run_plan(steps, jax.device_put(X, jax.devices("cpu")[0]))


@pytest.mark.parametrize("hazard", list(HAZARDS)[1:])
def test_a_hazard_between_proxies_is_an_error_and_the_next_launch_works(hazard):
    with pytest.raises(Exception, match=HAZARDS[hazard]):
        hand_over(hazard)
    np.testing.assert_array_equal(hand_over("none"), 64)


def test_an_unordered_sum_follows_the_seed():
    def steps(plan, x, y):
        plan.zero(y)
        plan.launch(f"{HOPPER_FILE}:UnorderedSum", {}, {"x": x, "y": y}, blocks=plan.batch)

    def bits(seed):
        host.seed(seed)
        return np.asarray(run_plan(steps, jax.device_put(normal(0, (9, 64)), jax.devices("cpu")[0]))).tobytes()

    assert bits(1) == bits(1) != bits(2)
