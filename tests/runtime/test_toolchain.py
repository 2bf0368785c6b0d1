"""What oajax says about each stack of JAX, CuPy, NVRTC and driver.

tests/support/installs.sh tries real installations.
"""

import dataclasses
import pathlib

import jax
import numpy as np
import pytest
from probes import FILE

import oajax
from oajax._cli import main
from oajax._runtime import cache, compiler, toolchain
from oajax._runtime.architecture import Architecture
from oajax._runtime.plan import Launch
from oajax._runtime.source import generate


def pretend(monkeypatch, *, jax_cuda=(), cupy=True, nvrtc=None, driver=None):
    modules = {f"jax_cuda{major}_plugin" for major in jax_cuda} | ({"cupy"} if cupy else set())
    found = nvrtc and toolchain.Nvrtc(nvrtc, 1, (80, 90), pathlib.Path("/opt/libnvrtc.so"))
    monkeypatch.setattr(toolchain, "_is_installed", modules.__contains__)
    monkeypatch.setattr(toolchain, "find_nvrtc", lambda: found)
    monkeypatch.setattr(toolchain, "driver_version", lambda: driver)


@pytest.mark.parametrize(
    ("stack", "advice"),
    [
        ({"jax_cuda": [12], "cupy": False, "driver": (13, 0)}, "CuPy is missing.*cuda12 extra.*cupy-cuda12x"),
        ({"jax_cuda": [13], "cupy": False}, "CuPy is missing.*cuda13 extra.*cupy-cuda13x"),
        ({"jax_cuda": [12, 13], "cupy": False, "driver": (12, 4)}, "cuda12 extra"),
        ({"jax_cuda": [12]}, "NVRTC is missing.*cuda12 extra, or pip install nvidia-cuda-nvrtc-cu12$"),
        ({"jax_cuda": [12], "nvrtc": (12, 1)}, r"NVRTC 12.1 \(/opt/libnvrtc.so\) is older than 12.6.*nvrtc-cu12$"),
        ({"jax_cuda": [12], "nvrtc": (13, 0), "driver": (12, 4)}, "CUDA 12.4, too old for NVRTC 13.0.*cuda12 extra"),
        ({"jax_cuda": [13], "nvrtc": (13, 0), "driver": (12, 4)}, "too old.*this JAX, whose extra is cuda13"),
    ],
)
def test_the_fallback_names_what_is_wrong_and_the_extra_for_this_jax(stack, advice, monkeypatch):
    pretend(monkeypatch, **stack)
    with oajax.plan_for("sm_80"), pytest.warns(oajax.FallbackWarning, match=advice):
        jax.jit(lambda x: oajax.softmax(x)).trace(np.ones(8, "f4")).lower(lowering_platforms=("cuda",))


@pytest.mark.parametrize(("nvrtc", "driver"), [((12, 9), (12, 0)), ((12, 6), (13, 0)), ((13, 5), (13, 0))])
def test_a_driver_serves_any_nvrtc_up_to_its_own_major_version(nvrtc, driver, monkeypatch):
    pretend(monkeypatch, nvrtc=nvrtc, driver=driver)
    assert toolchain.obstacle(Architecture(90)) is None
    assert "cannot compile for sm_120" in toolchain.obstacle(Architecture(120))


def test_info_names_a_driver_that_is_too_old(monkeypatch, capsys):
    pretend(monkeypatch, jax_cuda=[12], nvrtc=(13, 0), driver=(12, 4))
    main(["info"])
    output = capsys.readouterr().out
    assert "/opt/libnvrtc.so" in output and "too old for NVRTC 13.0" in output and "cuda12 extra" in output


def test_the_nvrtc_that_is_found_is_the_one_that_compiles():
    compiles = compiler._load_nvrtc()
    assert toolchain.find_nvrtc().version == compiles.getVersion()
    assert toolchain.find_nvrtc().capabilities == compiles.getSupportedArchs()


def test_each_nvrtc_has_its_own_cache_entries(tmp_path, monkeypatch):
    monkeypatch.setenv("OAJAX_CACHE_DIR", str(tmp_path))
    source, real = generate(Launch(str(FILE), "AddToEven", {"kThreads": 32}, {}, 1, 1, 1)), toolchain.find_nvrtc()
    compiler._load_nvrtc()
    for change in ({}, {"version": (real.version[0], 99)}, {"file_bytes": 1}, {"path": pathlib.Path("/elsewhere")}):
        monkeypatch.setattr(toolchain, "find_nvrtc", lambda change=change: dataclasses.replace(real, **change))
        compiler.compile_kernel.__wrapped__(source, Architecture(80))
    assert len(cache.entries()) == 3
