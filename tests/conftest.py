"""One suite for two places: `implementation="cuda"` runs on the GPU if there is one, else on the host executor."""

import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import host
import hypothesis
import jax
import pytest

import oajax
from oajax._runtime import HOPPER
from oajax._runtime.target import local_architectures

# XLA's older CPU emitters compile the references in half the time. The newest XLA refuses the flag.
if jax.__version_info__ < (0, 11):
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_cpu_use_fusion_emitters=false"
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")

ON_GPU = jax.default_backend() == "gpu"
if not ON_GPU:
    host.install()
    jax.config.update("jax_disable_most_optimizations", True)  # Compiling is most of a small test's time.


@pytest.fixture
def host_executor():
    """For tests that run on CPU devices even beside a GPU."""
    host.install()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not ON_GPU:
        pytest.skip("needs an NVIDIA GPU")
    if not ON_GPU:
        host.seed(0)


def pytest_report_header():
    return f"kernels run on: {jax.devices()[0].device_kind if ON_GPU else 'the host executor'}"


@pytest.fixture
def hopper_tier():
    if any(card.obstacle_to(HOPPER) for card in local_architectures()):
        pytest.skip("needs a Hopper GPU, or none")
    with oajax.plan_for("sm_90"):
        yield


@pytest.fixture
def portable_tier():
    with oajax.plan_for("sm_89"):
        yield


@pytest.fixture(params=["portable_tier", "hopper_tier"])
def each_tier(request):
    request.getfixturevalue(request.param)
