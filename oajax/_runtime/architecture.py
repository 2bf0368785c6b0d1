"""What each GPU architecture has, and the tiers of kernels that need it."""

import dataclasses
import re
from typing import NamedTuple

from oajax._runtime.tuning import Tuning
from oajax._values import brief

TMA, WGMMA, CLUSTERS = "TMA", "wgmma", "clusters"


class _Hardware(NamedTuple):
    shared_bytes: int  # the most that a block can opt in to
    features: tuple[str, ...] = ()
    features_have_run: bool = False  # Kernels that use them are chosen only once they have run on such a card.
    tuning: Tuning = Tuning()


# By compute capability.
_HARDWARE = {
    80: _Hardware(166_912),
    87: _Hardware(166_912),
    89: _Hardware(101_376),
    90: _Hardware(232_448, (TMA, WGMMA, CLUSTERS), features_have_run=True),
    100: _Hardware(232_448, (TMA, CLUSTERS)),
    103: _Hardware(232_448, (TMA, CLUSTERS)),
    120: _Hardware(101_376, (TMA, CLUSTERS)),
}


@dataclasses.dataclass(frozen=True)
class Tier:
    """Kernels that need the same features."""

    name: str
    needs: tuple[str, ...]


PORTABLE = Tier("portable", ())
CLUSTERED = Tier("cluster", (CLUSTERS,))
HOPPER = Tier("hopper", (TMA, WGMMA))


@dataclasses.dataclass(frozen=True)
class Architecture:
    capability: int  # 90 for compute capability 9.0

    @classmethod
    def parse(cls, name: str) -> "Architecture":
        match = re.fullmatch(r"sm_(\d{2,3})a?", name) if isinstance(name, str) else None
        if match is None:
            raise ValueError(f'plan_for and OAJAX_PLAN_FOR take an architecture such as "sm_89", got {brief(name)}')
        return cls(int(match[1]))

    @property
    def name(self) -> str:
        """As NVRTC takes it. `wgmma` needs the suffix, which ties a cubin to this one architecture."""
        return f"sm_{self.capability}{'a' if WGMMA in self._hardware.features else ''}"

    @property
    def shared_bytes(self) -> int:
        return self._hardware.shared_bytes

    @property
    def tuning(self) -> Tuning:
        return self._hardware.tuning

    def obstacle_to(self, tier: Tier) -> str | None:
        """Why plans for this architecture do not use `tier`, if they do not."""
        if missing := [feature for feature in tier.needs if feature not in self._hardware.features]:
            return f"{self.name} has no {' or '.join(missing)}"
        if tier.needs and not self._hardware.features_have_run:
            return f"these kernels have not been tested on {self.name}"
        return None

    def can_run_plans_for(self, other: "Architecture") -> bool:
        return not other._hardware.features_have_run or set(other._hardware.features) <= set(self._hardware.features)

    @property
    def _hardware(self) -> _Hardware:
        """An architecture that the table lacks is taken to be a consumer card of its time."""
        return _HARDWARE.get(self.capability) or _HARDWARE[120 if self.capability >= 100 else 89]
