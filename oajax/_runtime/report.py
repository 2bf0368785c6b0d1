"""What oajax would run here, for people and programs to ask."""

import dataclasses
import pathlib

import jax

from oajax._runtime import cache, toolchain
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
        nvrtc: The version of the compiler that would be used, if there is one.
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
        obstacle = target.obstacle() or installation_obstacle(target)
    else:
        needs = f"the kernels need an NVIDIA GPU and the cuda{toolchain.matching_cuda()} extra"
        obstacle = f"JAX's default platform is {device.platform}; {toolchain.driver_obstacle() or needs}"
    nvrtc = toolchain.find_nvrtc()
    return Status(
        "xla" if obstacle else "cuda",
        obstacle or f"the kernels are compiled for {target.compiled.name}",
        device.device_kind,
        target.planned.name,
        toolchain.dotted(nvrtc.version) if nvrtc else None,
        cache.directory(),
        len(cache.entries()),
    )
