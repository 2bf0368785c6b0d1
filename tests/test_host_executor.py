"""The host executor notices the faults that it exists to find."""

import jax
import numpy as np
import pytest
from probes import FILE, run_plan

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
