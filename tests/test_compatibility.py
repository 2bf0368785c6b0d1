"""What version 0.1.0 stored still opens. tests/data/README.md says how each file was made."""

import json
import pathlib

import jax
import numpy as np
import pytest
from flax import nnx
from operations import OPERATIONS, assert_close

import oajax
from oajax._cli import bench
from oajax._runtime import encoding, launcher
from oajax.flax import Mamba3, MoE

DATA = pathlib.Path(__file__).parent / "data"


def step_and_softmax(batched, weights, implementation):
    state = oajax.Mamba3State(*batched[8:])
    y, state = oajax.mamba3_step(state, *batched[1:8], weights, z=batched[0], implementation=implementation)
    return oajax.softmax(y, implementation=implementation), state.ssm


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper_tier")
def test_a_stored_export_runs():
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
