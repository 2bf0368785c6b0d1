"""Registers the compiled FFI handler with XLA."""

import ctypes
import functools
import importlib.metadata
import pathlib

import jax

from oajax._runtime import unstable
from oajax._runtime.encoding import FORMAT

TARGETS = tuple(f"oajax_launch_v{version}" for version in range(1, FORMAT + 1))
"""The launcher runs every format so far, for the sake of stored exports."""
TARGET = TARGETS[-1]


def export_checks() -> tuple[jax.export.DisabledSafetyCheck, ...]:
    """The `disabled_checks` that `jax.export.export` needs for a function that calls oajax.

    The export holds its kernels, for one GPU architecture. Import oajax before running it.
    """
    return tuple(map(jax.export.DisabledSafetyCheck.custom_call, TARGETS))


@functools.cache
def register() -> str | None:
    """Returns why the launcher cannot be used, if it cannot."""
    # Found through the installation, because a checkout that shadows it holds no built files.
    installations = importlib.metadata.distributions(name="oajax")
    paths = (pathlib.Path(str(found.locate_file("oajax/_runtime/liblauncher.so"))) for found in installations)
    path = next(filter(pathlib.Path.exists, paths), None)
    if path is None:
        return (
            "oajax was installed without its launcher, which takes Linux and a C++ compiler to build: "
            "install a compiler and then oajax again, or install a wheel from `make wheel`"
        )
    library = ctypes.CDLL(str(path))
    if refusal := unstable.ffi_refusal("oajax_version_check", jax.ffi.pycapsule(library.oajax_execute)):
        return f"oajax's launcher was built for another jaxlib, so reinstall oajax: {refusal}"
    if not hasattr(library, f"oajax_reads_format_{FORMAT}"):
        return "oajax's launcher is older than its Python code: run `pip install .` in its source folder"
    stages = {stage: jax.ffi.pycapsule(library[f"oajax_{stage}"]) for stage in ("initialize", "execute")}
    for target in TARGETS:
        jax.ffi.register_ffi_target(target, stages, platform="CUDA")
        jax.ffi.register_ffi_target_as_batch_partitionable(target)
    return None
