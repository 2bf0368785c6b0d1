"""Registers the compiled FFI handler with XLA."""

import ctypes
import functools
import importlib.metadata
import pathlib
import re

import jax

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
        return "oajax's launcher is not built: run `pip install .` in its source folder"
    library = ctypes.CDLL(str(path))
    built, running = (library.oajax_ffi_major(), library.oajax_ffi_minor()), _jaxlib_ffi_version()
    if built > running:  # Registering it would stop the whole CUDA back end from starting.
        return f"oajax's launcher was built for FFI version {built}, but jaxlib has {running}: reinstall oajax"
    if not hasattr(library, f"oajax_reads_format_{FORMAT}"):
        return "oajax's launcher is older than its Python code: run `pip install .` in its source folder"
    stages = {stage: jax.ffi.pycapsule(library[f"oajax_{stage}"]) for stage in ("initialize", "execute")}
    for target in TARGETS:
        jax.ffi.register_ffi_target(target, stages, platform="CUDA")
        jax.ffi.register_ffi_target_as_batch_partitionable(target)
    return None


def _jaxlib_ffi_version() -> tuple[int, ...]:
    header = pathlib.Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text(encoding="utf-8")
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header)))
