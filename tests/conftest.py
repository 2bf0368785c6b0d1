"""One suite for two places: `implementation="cuda"` runs on the GPU if there is one, else on the host executor."""

import contextlib
import dataclasses
import gc
import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import host
import hypothesis
import jax
import pytest

import oajax
from oajax._runtime import HOPPER
from oajax._runtime.target import current_target, local_architectures, with_tuning

# Tracing and compiling are most of the time, and the workers already fill the cores.
XLA_FLAGS = ["--xla_cpu_parallel_codegen_split_count=1", "--xla_cpu_multi_thread_eigen=false"]
if jax.__version_info__ < (0, 11):  # The older CPU emitters take half the time. The newest XLA refuses the flag.
    XLA_FLAGS.append("--xla_cpu_use_fusion_emitters=false")
os.environ["XLA_FLAGS"] = " ".join([os.environ.get("XLA_FLAGS", ""), *XLA_FLAGS])
gc.set_threshold(100_000)
jax.config.update("jax_traceback_in_locations_limit", 0)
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


@pytest.fixture(scope="module", autouse=True)
def forget_compiled_programs():
    """JAX would keep them all, and a worker would grow to several gigabytes."""
    yield
    jax.clear_caches()
    gc.collect()


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # Each collection would otherwise walk through all that has been imported.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not ON_GPU:
        pytest.skip("needs an NVIDIA GPU")
    if not ON_GPU:
        host.seed(0)


def pytest_report_header():
    return f"kernels run on: {jax.devices()[0].device_kind if ON_GPU else 'the host executor'}"


@pytest.fixture
def tune():
    """`tune(sms=2)` changes that field of the `Tuning` until the test ends."""
    with contextlib.ExitStack() as stack:
        yield lambda **fields: stack.enter_context(
            with_tuning(dataclasses.replace(current_target(None).tuning, **fields))
        )


@pytest.fixture
def large_attention(tune):
    """For a test of what real models run, whose few short sequences would get the kernels of small calls."""
    tune(small_call_rows=0)


@pytest.fixture
def narrowed_attention(tune):
    """Short float32 calls then run on float16 copies, as long ones do."""
    tune(small_call_rows=0, narrowed_tokens=1, narrowed_products=0)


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
