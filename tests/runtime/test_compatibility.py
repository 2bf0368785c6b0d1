"""What earlier versions stored still opens. tests/data/README.md says how each file was made."""

import ctypes
import functools
import gzip
import json
import re

import host
import jax
import numpy as np
import pytest
from flax import nnx
from folders import DATA, SUPPORT
from operations import OPERATIONS, assert_close

import oajax
from oajax._cli import bench
from oajax._runtime import encoding, launcher
from oajax._runtime.source import KERNEL_ROOT
from oajax.flax import Mamba3, MoE


def step_and_softmax(batched, weights, implementation):
    state = oajax.Mamba3State(*batched[8:])
    y, state = oajax.mamba3_step(state, *batched[1:8], weights, z=batched[0], implementation=implementation)
    return oajax.softmax(y, implementation=implementation), state.ssm


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper_tier")
def test_a_stored_export_of_format_1_runs():
    exported, inputs = (
        jax.export.deserialize((DATA / "export_format_1.bin").read_bytes()),
        OPERATIONS["mamba3_step"].inputs(2),
    )
    assert_close(exported.call(*jax.tree.leaves(inputs)), step_and_softmax(*inputs, "xla"))


def test_plans_of_format_1_run(monkeypatch):
    """Such a plan lacks the list of overlaps, though `mamba3_step` has one."""
    assert launcher.TARGETS[0] in jax.export.deserialize((DATA / "export_format_1.bin").read_bytes()).mlir_module()
    monkeypatch.setattr(encoding, "_aliases", lambda plan: ())
    inputs = OPERATIONS["mamba3_step"].inputs(2)
    assert_close(jax.jit(lambda: step_and_softmax(*inputs, "cuda"))(), step_and_softmax(*inputs, "xla"))


def three_plans(x, weight, labels, lines, implementation):
    """The plans have two tensor maps, a result on top of an operand, and a launch with a replacement."""
    head = functools.partial(
        oajax.linear_cross_entropy, labels=labels, reduction="mean", precision="highest", implementation=implementation
    )
    return (
        oajax.linear(x, weight, preferred_element_type="float32", implementation=implementation),
        jax.value_and_grad(head)(x.astype("float32"), weight.astype("float32")),
        oajax.softmax(lines, implementation=implementation) * lines.shape[1],
    )


def export_of_format_2():
    return jax.export.deserialize(gzip.decompress((DATA / "export_format_2.bin.gz").read_bytes()))


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper_tier")
def test_a_stored_export_of_format_2_runs():
    exported, random = export_of_format_2(), np.random.default_rng(0)
    x, weight, _, lines = (random.normal(size=x.shape).astype(x.dtype) for x in exported.in_avals)
    inputs = x, weight, random.integers(256, size=256, dtype=np.int32), lines
    assert_close(exported.call(*inputs), three_plans(*inputs, "xla"))


@functools.cache
def plan_printer():
    source = SUPPORT / "kernels" / "print_plan.cc"
    arguments = [f"-I{KERNEL_ROOT}", f"-I{jax.ffi.include_dir()}", source]
    texts = [path.read_text() for path in (source, *sorted(KERNEL_ROOT.glob("launcher/*.h")))]
    return ctypes.CDLL(str(host.build("print_plan", arguments, "", texts)))


@pytest.fixture
def read_stored_plan(capfd):
    """What today's launcher makes of one plan in the export of format 2."""
    call = r'@oajax_launch_v2\((.*?)\).*images = "(.*)", kernels = dense<(.*?)>.* steps = dense<(.*?)>'
    plans = re.findall(call, export_of_format_2().mlir_module())

    def words(values):
        return (ctypes.c_int64 * len(values))(*values), len(values)

    def read(index, places, largest_cluster=16):
        operands, images, kernels, steps = plans[index]
        images = re.sub(r"\\(\\|..)", lambda x: x[1] if x[1] == "\\" else chr(int(x[1], 16)), images).encode("latin-1")
        plan = *words(json.loads(steps)), *words(json.loads(kernels)), images, len(images)
        plan_printer().print_plan(*plan, *words(places), operands.count("%"), largest_cluster)
        return capfd.readouterr().out.splitlines()

    return read


def test_the_launcher_reads_stored_tensor_maps(read_stored_plan):
    assert read_stored_plan(0, places=[0, 1, 2]) == [
        "tensor map of type 9, swizzle 3, size/stride/box 64/0/64 1/128/1 256/128/64 1/32768/1",
        "tensor map of type 9, swizzle 3, size/stride/box 256/0/64 1/32768/1 64/512/128 1/32768/1",
        "oajax_hopper_ragged_dot: 16 blocks of 256, cluster 1",
    ]


def test_the_launcher_allows_only_the_stored_overlap(read_stored_plan):
    launch = "oajax_cross_entropy_and_gradient: 32 blocks of 256, cluster 1"
    assert read_stored_plan(1, places=[0, 1, 2, 3, 0]) == [launch]
    assert "put result 1 on top of operand 2" in read_stored_plan(1, places=[0, 1, 2, 3, 2])[0]


def test_the_launcher_reads_a_stored_replacement(read_stored_plan):
    assert read_stored_plan(2, places=[0, 1, 2, 3]) == ["oajax_softmax_forward: 32 blocks of 256, cluster 16"]
    assert read_stored_plan(2, places=[0, 1, 2, 3], largest_cluster=8) == [
        "oajax_softmax_forward: 34 blocks of 256, cluster 1",
        "oajax_softmax_merge_parts: 1 blocks of 256, cluster 1",
        "oajax_softmax_forward: 34 blocks of 256, cluster 1",
    ]


@pytest.mark.parametrize("name", ["Mamba3", "MoE"])
def test_stored_parameters_give_the_stored_output(name):
    stored, rngs = np.load(DATA / "flax_parameters_1.npz"), nnx.Rngs(1)
    layer = (
        MoE(16, 8, 4, 2, rngs=rngs)
        if name == "MoE"
        else Mamba3(16, d_state=8, head_dim=8, rank=2, norm=True, rngs=rngs)
    )
    parameters = {"/".join((name, *path)): value for path, value in nnx.to_flat_state(nnx.state(layer, nnx.Param))}
    assert parameters.keys() == {key for key in stored if key.startswith(f"{name}/")}
    for key, parameter in parameters.items():
        parameter[...] = stored[key]
    with jax.default_matmul_precision("highest"):
        assert_close(jax.tree.leaves(layer(stored["x"]))[0], stored[f"{name} output"])


def test_a_stored_benchmark_is_still_described():
    report = json.loads((DATA / "bench_format_1.json").read_text())
    assert report["format"] == bench.FORMAT
    assert "5.35x stock" in bench.describe(report["results"][0], report["copy_rate"])
