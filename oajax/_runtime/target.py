"""What a call is planned for: the implementation asked for, and the GPU architecture."""

import contextlib
import dataclasses
import functools
import os
import re
from typing import Literal

import jax

Implementation = Literal["cuda", "xla"] | None

# The most that a block can opt in to, by compute capability. Other cards get the consumer limit.
_SHARED_BYTES = {80: 166_912, 87: 166_912, 90: 232_448, 100: 232_448, 103: 232_448}
_CONSUMER_SHARED_BYTES = 101_376


@dataclasses.dataclass(frozen=True)
class Architecture:
    capability: int  # 90 for compute capability 9.0

    @classmethod
    def parse(cls, name: str) -> "Architecture":
        match = re.fullmatch(r"sm_(\d{2,3})a?", name) if isinstance(name, str) else None
        if match is None:
            raise ValueError(f'plan_for and OAJAX_PLAN_FOR take an architecture such as "sm_89", got {name!r}')
        return cls(int(match[1]))

    @property
    def name(self) -> str:
        return "sm_90a" if self.capability == 90 else f"sm_{self.capability}"

    @property
    def shared_bytes(self) -> int:
        return _SHARED_BYTES.get(self.capability, _CONSUMER_SHARED_BYTES)


@dataclasses.dataclass(frozen=True)
class Target:
    """Read when an op is traced, so that its backward pass and `jit`'s cache see the same settings."""

    implementation: Implementation
    requested: Architecture | None

    @property
    def planned(self) -> Architecture:
        return self.requested or local_architecture() or Architecture(80)

    @property
    def compiled(self) -> Architecture:
        return local_architecture() or self.planned


_requested = jax.make_user_context(os.environ.get("OAJAX_PLAN_FOR") or None)


def plan_for(architecture: str) -> contextlib.AbstractContextManager[None]:
    """Within this context, ops choose their kernels and tiles as for `architecture`, such as "sm_89".

    Kernels are still compiled for the local GPU if there is one, so a large card can run what a small
    one would. The environment variable `OAJAX_PLAN_FOR` sets the default.
    """
    return _requested(Architecture.parse(architecture).name)


def current_target(implementation: Implementation) -> Target:
    if implementation not in (None, "cuda", "xla"):
        raise ValueError(f'implementation must be None, "cuda" or "xla", got {implementation!r}')
    return Target(implementation, _requested.value and Architecture.parse(_requested.value))


@functools.cache
def local_architecture() -> Architecture | None:
    try:
        device = jax.local_devices(backend="cuda")[0]
    except RuntimeError:  # JAX's way to say that it has no such back end
        return None
    return Architecture(int(device.compute_capability.replace(".", "")))
