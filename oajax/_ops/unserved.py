"""The fallback of a call whose options no kernel serves."""

import dataclasses
from typing import Any

from oajax._runtime import Pass


@dataclasses.dataclass(frozen=True)
class Unserved(Pass):
    """Passes an operand on to jnp. Only lowering knows whether the platform has kernels, and so whether to warn."""

    name: str  # type: ignore[misc]
    reason: str

    def fallback(self, operand: Any) -> Any:
        return operand

    def obstacle(self, _operand: Any) -> str:
        return self.reason

    def split_axes(self, operand: Any) -> list[Any]:
        return list(range(operand.ndim))

    def plan(self, *_: Any) -> None:
        raise AssertionError("a call with an obstacle is not planned")
