"""What oajax would run here, for people and programs to ask."""

import dataclasses
import pathlib

import jax

from oajax._runtime import cache, compiler
from oajax._runtime.lowering import installation_obstacle
from oajax._runtime.target import current_target, is_nvidia


@dataclasses.dataclass(frozen=True)
class Status:
    """How `implementation=None` behaves on JAX's default device.

    Attributes:
        implementation: "cuda" for the kernels, or "xla" for jnp.
        reason: Why.
        device: The kind of the default device.
        planned_for: The architecture for which kernels and tiles are chosen.
        nvrtc: The compiler's version, if it is installed.
        cache_dir: Where compiled kernels are kept.
        cached_kernels: How many it holds.
    """

    implementation: str
    reason: str
    device: str
    planned_for: str
    nvrtc: str | None
    cache_dir: pathlib.Path
    cached_kernels: int


def status() -> Status:
    """Whether the kernels would run here, and if not, why. A single call can still pass a size limit."""
    device = jax.local_devices()[0]
    target = current_target(None).on([device])
    if is_nvidia(device):
        obstacle = target.obstacle() or installation_obstacle()
    else:
        obstacle = f"JAX's default platform is {device.platform}; the kernels need an NVIDIA GPU and the cuda13 extra"
    return Status(
        "xla" if obstacle else "cuda",
        obstacle or f"the kernels are compiled for {target.compiled.name}",
        device.device_kind,
        target.planned.name,
        compiler.nvrtc_version(),
        cache.directory(),
        len(cache.entries()),
    )
