"""`oajax info`."""

import importlib.metadata
import platform

import oajax
from oajax._runtime import toolchain


def versions() -> dict[str, str]:
    packages = {name: importlib.metadata.version(name) for name in ("oajax", "jax", "jaxlib")}
    return {**packages, "python": platform.python_version(), "nvrtc": oajax.status().nvrtc or "not installed"}


def run() -> None:
    status, nvrtc, driver = oajax.status(), toolchain.find_nvrtc(), toolchain.driver_version()
    rows = {
        **versions(),
        **({"nvrtc from": nvrtc.path} if nvrtc else {}),
        "driver": f"for CUDA {toolchain.dotted(driver)}" if driver else "not installed",
        "device": status.device,
        "planned for": status.planned_for,
        "cache": f"{status.cache_dir} ({status.cached_kernels} kernels)",
        "would run": f"{status.implementation}: {status.reason}",
    }
    for name, value in rows.items():
        print(f"{name:12} {value}")
