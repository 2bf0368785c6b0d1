"""Plans, the compiler and its cache, and the choice of implementation."""

import concurrent.futures
import functools
import os
import re
import subprocess
import sys

import host
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import normal
from mamba3_cases import random_inputs
from probes import FILE, run_plan

import oajax
from oajax._runtime import cache, compiler, launcher, lowering
from oajax._runtime.architecture import Architecture
from oajax._runtime.expression import SMS, ceil_div, minimum
from oajax._runtime.plan import Launch
from oajax._runtime.source import generate

ROWS = np.ones((3, 64), "f4")
SOURCE = generate(Launch(str(FILE), "AddToEven", {"kThreads": 32}, {}, 1, 1, 1))
LOWER_IN_A_NEW_PROCESS = """
import sys, jax, oajax
text = jax.jit(oajax.softmax).trace(jax.numpy.ones(8)).lower(lowering_platforms=("cuda",)).as_text()
print("oajax_launch" in text, "cupy" in sys.modules)
"""


def lower_for_cuda(function, *arguments):
    return jax.jit(lambda *xs: function(*xs)).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


def add_to_even(plan, y, value, threads=32, **options):
    plan.launch(f"{FILE}:AddToEven", {"kThreads": threads}, {"y": y, "value": value}, blocks=plan.batch, **options)


@pytest.fixture
def compile_afresh(tmp_path, monkeypatch):
    monkeypatch.setenv("OAJAX_CACHE_DIR", str(tmp_path / "cache"))
    return functools.partial(compiler.compile_kernel.__wrapped__, SOURCE, Architecture(80))


def test_steps_run_in_order_on_sizes_known_at_launch():
    def steps(plan, x, y):
        plan.zero(y)
        add_to_even(plan, y, ceil_div(x.dims[0] * 5 + 1, 3))
        add_to_even(plan, y, minimum(SMS, 2) * 100)

    np.testing.assert_array_equal(run_plan(steps, ROWS), np.tile([206, 0], (3, 32)))


def test_an_empty_operand_or_result_does_not_stop_the_kernels():
    inputs = random_inputs(2, batch=(), angles=0)
    with oajax.plan_for("sm_80"):
        (explained,) = oajax.explain(oajax.mamba3_step, None, **inputs)
    assert explained.kernels == ("oajax_mamba3_step",)


def test_a_launch_failure_is_an_exception_that_names_the_kernel():
    def steps(plan, x, y):
        add_to_even(plan, y, 1, threads=2048)

    with pytest.raises(Exception, match="oajax_add_to_even"):
        run_plan(steps, ROWS)
    np.testing.assert_allclose(oajax.softmax(ROWS, implementation="cuda"), 1 / 64)


def test_a_compile_failure_names_the_kernel_and_carries_the_log():
    broken = generate(Launch(str(FILE), "AddToEven", {"kThreads": 32}, {"no_such_member": 1}, 1, 1, 1))
    with pytest.raises(oajax.CompileError, match=r"(?s)oajax_add_to_even did not compile for sm_89.*no_such_member"):
        compiler.compile_kernel(broken, Architecture(89))


@pytest.mark.parametrize("damage", [lambda data: data[:-100], lambda data: b"", lambda data: data[:-1] + b"x"])
def test_a_damaged_cache_entry_is_compiled_again(compile_afresh, damage):
    binary = compile_afresh()
    (entry,) = cache.entries()
    intact = entry.read_bytes()
    entry.write_bytes(damage(intact))
    assert compile_afresh() == binary
    assert entry.read_bytes() == intact


def test_a_cache_that_cannot_be_written_does_not_stop_the_program(compile_afresh, tmp_path):
    (tmp_path / "cache").write_text("a file, where the folder should be")
    with pytest.warns(UserWarning, match="cannot keep compiled kernels"):
        assert compile_afresh().threads == 32


def test_processes_fill_the_cache_at_once_and_the_next_compiles_nothing(tmp_path):
    def run(_=None):
        environment = os.environ | {"OAJAX_CACHE_DIR": str(tmp_path), "JAX_PLATFORMS": "cpu"}
        return subprocess.check_output([sys.executable, "-c", LOWER_IN_A_NEW_PROCESS], env=environment, text=True)

    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert all(output.startswith("True") for output in pool.map(run, range(2)))
    assert [path.suffix for path in tmp_path.iterdir()] == [".kernel"]
    assert run().split() == ["True", "False"]


@pytest.mark.parametrize("folder", ["cache", "home/cache"], ids=["with a cache", "with nowhere to write"])
def test_a_home_that_cannot_be_written(folder, tmp_path):
    (tmp_path / "home").write_text("a file, where the folder should be")
    settings = {"HOME": str(tmp_path / "home"), "OAJAX_CACHE_DIR": str(tmp_path / folder), "JAX_PLATFORMS": "cpu"}
    environment = {name: value for name, value in os.environ.items() if name != "CUPY_CACHE_DIR"} | settings
    output = subprocess.check_output([sys.executable, "-c", LOWER_IN_A_NEW_PROCESS], env=environment, text=True)
    assert output.split() == ["True", "True"]
    assert len(list(tmp_path.rglob("*.kernel"))) == (folder == "cache")


def ptx_by_kernel(monkeypatch, function, *arguments):
    nvrtc, found = compiler._load_nvrtc(), {}

    def compile_and_keep(source, architecture):
        names, texts = ([part.encode() for part in column] for column in zip(*source.headers.items(), strict=True))
        program = nvrtc.createProgram(source.text, "kernel.cu", texts, names)
        nvrtc.addNameExpression(program, source.instance)
        nvrtc.compileProgram(program, ["-arch=compute_80", "-std=c++20", "-default-device"])
        found[source.name] = nvrtc.getPTX(program).decode()
        nvrtc.destroyProgram(program)
        return compiler.Binary(source.name, source.name, b"", 32, 0)

    monkeypatch.setitem(vars(lowering.CUDA), "compile", compile_and_keep)
    with oajax.plan_for("sm_80"):
        lower_for_cuda(function, *arguments)
    return found


def test_kernels_that_work_in_place_avoid_the_read_only_cache(monkeypatch):
    inputs = random_inputs(2, batch=(), rank=1)

    def loss(x):
        head = functools.partial(oajax.linear_cross_entropy, x, np.ones((64, 128), "f4"), np.zeros(3, int))
        return head(reduction="none").sum() + head(reduction="sum")

    def program(x, state):
        return jax.grad(loss)(x), oajax.mamba3_step(state, **inputs)

    _, state = jax.eval_shape(functools.partial(oajax.reference.mamba3_step, None, **inputs))
    found = ptx_by_kernel(monkeypatch, program, ROWS, state)
    assert "ld.global.nc" in found["oajax_cross_entropy_measure"]
    for name in ("oajax_cross_entropy_backward", "oajax_mamba3_step"):
        assert "ld.global" in found[name] and "ld.global.nc" not in found[name], name


def test_a_new_length_compiles_no_new_kernel():
    def images(batch, length):
        x = jax.ShapeDtypeStruct((batch, length, 64, 16), jnp.bfloat16)
        return re.findall(r'images = "(.*?)", kernels', lower_for_cuda(oajax.dot_product_attention, x, x, x))

    assert images(8, 300) == images(5, 1111) != []


@pytest.mark.parametrize(
    ("cause", "shape", "dtype", "architecture"),
    [
        ("not float64", (4, 1, 8), "float64", "sm_80"),
        ("head dims up to 256", (4, 1, 257), "float32", "sm_80"),
        ("compute capability 8.0", (4, 1, 8), "float32", "sm_75"),
    ],
)
def test_a_call_that_no_kernel_serves_warns_or_raises(cause, shape, dtype, architecture):
    with jax.enable_x64(), oajax.plan_for(architecture):
        qkv = [jax.ShapeDtypeStruct(shape, dtype)] * 3
        with pytest.warns(oajax.FallbackWarning, match=cause):
            assert launcher.TARGET not in lower_for_cuda(oajax.dot_product_attention, *qkv)
        with pytest.raises(ValueError, match=cause):
            lower_for_cuda(functools.partial(oajax.dot_product_attention, implementation="cuda"), *qkv)


def test_other_platforms_run_jnp_or_refuse_cuda():
    def lower(implementation):
        function = jax.jit(functools.partial(oajax.softmax, implementation=implementation))
        return function.trace(ROWS).lower(lowering_platforms=("tpu",)).as_text()

    assert "custom_call" not in lower(None)
    with pytest.raises(ValueError, match="needs an NVIDIA GPU, and the platform is tpu"):
        lower("cuda")


def test_jit_sees_plan_for():
    function = jax.jit(oajax.dot_product_attention)
    x = jax.ShapeDtypeStruct((200, 1, 256), jnp.float32)

    def lower(architecture):
        with oajax.plan_for(architecture):
            return function.trace(x, x, x).lower(lowering_platforms=("cuda",)).as_text()

    assert lower("sm_80") != lower("sm_89")
    with pytest.raises(ValueError, match="such as \"sm_89\", got 'ampere'"):
        oajax.plan_for("ampere")


def test_default_matmul_precision_is_followed():
    qkv = [normal(seed, (40, 1, 32)) for seed in range(3)]
    function = jax.jit(
        functools.partial(oajax.dot_product_attention, implementation="cuda"), static_argnames="precision"
    )
    quick, accurate = function(*qkv), function(*qkv, precision=jax.lax.Precision.HIGHEST)
    assert not np.array_equal(quick, accurate)
    with jax.default_matmul_precision("highest"):
        np.testing.assert_array_equal(function(*qkv), accurate)


def test_vmap_does_not_copy_an_unmapped_operand(host_executor):
    queries, keys = jax.device_put((normal(0, (3, 20, 4, 16)), normal(1, (20, 4, 16))), jax.devices("cpu")[0])
    host.take_calls()
    attend = jax.vmap(functools.partial(oajax.dot_product_attention, implementation="cuda"), (0, None, None))
    jax.block_until_ready(attend(queries, keys, keys))
    ((_, shapes),) = host.take_calls()
    assert shapes[:3] == [(3, 20, 4, 16), (1, 20, 4, 16), (1, 20, 4, 16)]
