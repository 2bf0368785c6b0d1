"""The NVRTC and the driver that this process has, and whether they can serve a GPU. Nothing here imports CuPy."""

import ctypes
import dataclasses
import functools
import importlib.util
import pathlib
import threading

from oajax._runtime.architecture import Architecture

Version = tuple[int, int]

OLDEST_NVRTC = (12, 6)
_NVRTC_PACKAGES = {12: "nvidia-cuda-nvrtc-cu12", 13: "nvidia-cuda-nvrtc"}

LOADING = threading.RLock()
"""Two threads that both are the first to use NVRTC can fail to open its built-ins."""


@dataclasses.dataclass(frozen=True)
class Nvrtc:
    version: Version
    file_bytes: int  # The library does not tell its patch level, and this differs between them.
    capabilities: tuple[int, ...]
    path: pathlib.Path


@functools.cache
def find_nvrtc() -> Nvrtc | None:
    """The library that CuPy will use: one that is loaded already, or else one from pip, conda or a toolkit."""
    try:
        from cuda import pathfinder
    except ImportError:
        return None
    try:
        with LOADING:
            path = pathlib.Path(pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path)
    except pathfinder.DynamicLibNotFoundError:
        return None
    library, major, minor, count = ctypes.CDLL(str(path)), ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    library.nvrtcGetNumSupportedArchs(ctypes.byref(count))
    capabilities = (ctypes.c_int * count.value)()
    library.nvrtcGetSupportedArchs(capabilities)
    return Nvrtc((major.value, minor.value), path.stat().st_size, tuple(capabilities), path)


@functools.cache
def driver_version() -> Version | None:
    """The newest CUDA that the driver supports, or None without a driver."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    number = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(number))
    return (number.value // 1000, number.value % 1000 // 10) if number.value else None


def dotted(version: Version) -> str:
    return f"{version[0]}.{version[1]}"


def matching_cuda() -> int:
    """The major version of the extra to install: that of JAX's CUDA plugin, or else the newest that the driver runs."""
    choices = [major for major in _NVRTC_PACKAGES if _is_installed(f"jax_cuda{major}_plugin")] or list(_NVRTC_PACKAGES)
    return max(filter(_driver_runs, choices), default=min(choices))


def obstacle(architecture: Architecture) -> str | None:
    """Why no kernel can be compiled for that architecture and then loaded here, if none can."""
    nvrtc, major = find_nvrtc(), matching_cuda()
    extra = f"oajax's cuda{major} extra"
    if not _is_installed("cupy"):
        return f"CuPy is missing: install {extra}, or pip install cupy-cuda{major}x {_NVRTC_PACKAGES[major]}"
    if nvrtc is None:
        return f"NVRTC is missing, or CuPy is older than 14: install {extra}, or pip install {_NVRTC_PACKAGES[major]}"
    loaded = f"NVRTC {dotted(nvrtc.version)} ({nvrtc.path})"
    upgrade = f"pip install --upgrade {_NVRTC_PACKAGES[major]}"
    if nvrtc.version < OLDEST_NVRTC:
        return f"{loaded} is older than {dotted(OLDEST_NVRTC)}: {upgrade}"
    if architecture.capability not in nvrtc.capabilities:
        return f"{loaded} cannot compile for {architecture.name}: {upgrade}"
    return driver_obstacle()


def driver_obstacle() -> str | None:
    """A driver loads the cubins of any NVRTC of its own major version, or of an earlier one."""
    nvrtc, driver, major = find_nvrtc(), driver_version(), matching_cuda()
    if nvrtc is None or driver is None or _driver_runs(nvrtc.version[0]):
        return None
    problem = f"the driver supports CUDA {dotted(driver)}, too old for NVRTC {dotted(nvrtc.version)} ({nvrtc.path})"
    if _driver_runs(major):
        return f"{problem}: update it, or replace that NVRTC with oajax's cuda{major} extra, which suits this JAX"
    return f"{problem} and for this JAX, whose extra is cuda{major}: update it"


def _driver_runs(major: int) -> bool:
    driver = driver_version()
    return driver is None or driver[0] >= major


def _is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None
