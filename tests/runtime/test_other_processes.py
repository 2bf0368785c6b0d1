"""Programs that outlive their process, and programs for GPUs that are not here."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from folders import SUPPORT
from operations import OPERATIONS, assert_close

import oajax
from oajax._runtime import launcher

RUN_AN_EXPORT = """
import pathlib, sys, jax, numpy, oajax
folder = pathlib.Path(sys.argv[1])
exported = jax.export.deserialize((folder / "program").read_bytes())
numpy.savez(folder / "results", *exported.call(*numpy.load(folder / "inputs.npz").values()))
assert "cupy" not in sys.modules
"""
COUNT_CACHE_HITS = """
import jax, numpy, host, oajax
if jax.default_backend() == "cpu":
    host.install()
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
x = numpy.arange(48, dtype="f4").reshape(6, 8) % 5
gradient = jax.jit(jax.grad(lambda x: oajax.softmax(x, implementation="cuda")[0, 0]))(x)
print(events.count("/jax/compilation_cache/cache_hits"), numpy.asarray(gradient).tobytes().hex())
"""
COMPILE_FOR_FOUR_GPUS = """
import sys, jax
jax.config.update("jax_mock_gpu_topology", "4x1x1")
from operations import OPERATIONS, collectives_in, gradient_of
for kind in jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit:
    mesh = jax.sharding.Mesh([jax.devices()[:2], jax.devices()[2:]], ("data", "model"), axis_types=(kind, kind))
    operation = OPERATIONS[sys.argv[1]]
    specs = operation.specs("data", "model") if operation.heads else (jax.P("data"), jax.P())
    def place(spec, x):
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.NamedSharding(mesh, spec))
    inputs = jax.tree.map(place, jax.tree.broadcast(specs, operation.inputs(8)), operation.inputs(8))
    with jax.set_mesh(mesh):
        compiled = jax.jit(gradient_of(operation.on("cuda"))).lower(*inputs).compile()
    print(*collectives_in(compiled), "oajax_launch" in compiled.as_text())
"""


def run_python(program, *arguments, **environment):
    path = os.pathsep.join(map(os.path.abspath, [SUPPORT, SUPPORT.parent, *sys.path]))
    environment = os.environ | {"PYTHONPATH": path} | environment
    return subprocess.check_output([sys.executable, "-c", program, *map(str, arguments)], env=environment, text=True)


def test_an_export_of_every_operation_runs_in_a_fresh_process(tmp_path):
    leaves, structure = jax.tree.flatten({name: operation.inputs(2) for name, operation in OPERATIONS.items()})

    @jax.jit
    def program(*leaves):
        return [OPERATIONS[name].on(None)(*inputs) for name, inputs in structure.unflatten(leaves).items()]

    exported = jax.export.export(program, platforms=("cpu", "cuda"), disabled_checks=oajax.export_checks())(*leaves)
    assert exported.mlir_module().count(launcher.TARGET) == sum(
        operation.launches[0] for operation in OPERATIONS.values()
    )
    (tmp_path / "program").write_bytes(exported.serialize())
    np.savez(tmp_path / "inputs", *leaves)
    run_python(RUN_AN_EXPORT, tmp_path, OAJAX_CACHE_DIR=str(tmp_path / "empty"))
    assert_close(list(np.load(tmp_path / "results.npz").values()), program(*leaves))


def test_the_persistent_compilation_cache_serves_a_second_process(tmp_path):
    settings = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    first, second = (run_python(COUNT_CACHE_HITS, **settings).split() for _ in range(2))
    assert (first[0], second[0]) == ("0", "1")
    assert first[1] == second[1] and first[1].strip("0")


@pytest.mark.gpu
@pytest.mark.parametrize("name", OPERATIONS)
def test_four_mock_gpus_need_no_gather(name):
    flags = "--xla_gpu_autotune_level=0 --xla_gpu_shard_autotuning=false"
    assert run_python(COMPILE_FOR_FOUR_GPUS, name, XLA_FLAGS=flags).splitlines() == ["all-reduce True"] * 2
