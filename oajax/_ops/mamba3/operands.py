"""The arrays that Mamba-3's passes read and write, and its static options.

A field holds an array, or in a plan its buffer. Its axes decide how it is checked and sharded. A step has no L.
"""

import dataclasses
from typing import Annotated, Any, NamedTuple

from jax.lax import Precision

from oajax.reference.mamba3 import Rotary, real_tokens, without_padding


class Inputs(NamedTuple):
    """Once checked, all but the first four are at least float32."""

    q: Annotated[Any, "L, R, G, N"]
    k: Annotated[Any, "L, R, G, N"]
    v: Annotated[Any, "L, H, P"]
    z: Annotated[Any, "L, H, P"]
    log_decay: Annotated[Any, "L, H"]
    dt: Annotated[Any, "L, H"]
    trap_logit: Annotated[Any, "L, H"]
    angle_rate: Annotated[Any, "L, H or 1, A"]
    weights: Any  # a `Mamba3Weights`
    initial_ssm: Annotated[Any, "H, P, N"] = None  # states.py says in which frame
    lengths: Annotated[Any, ""] = None  # int32, within [0, L]
    document_starts: Annotated[Any, "L"] = None  # int32, the first token of each token's document

    @property
    def angles(self) -> int:
        """A plan has no buffer for an empty `angle_rate`."""
        return 0 if self.angle_rate is None else self.angle_rate.shape[-1]

    def without_padding(self) -> "Inputs":
        """A token with no step and no decay leaves the angles and the matrix as they are."""
        if self.lengths is None:
            return self
        others = {field: getattr(self, field) for field in ("weights", "initial_ssm", "lengths", "document_starts")}
        tokens = self._replace(**dict.fromkeys(others))
        return without_padding(tokens, real_tokens(self.lengths, self.v.shape[-3]))._replace(**others)


class Outputs(NamedTuple):
    """Or their cotangents."""

    y: Annotated[Any, "L, H, P"]
    final_ssm: Annotated[Any, "H, P, N"] = None


@dataclasses.dataclass(frozen=True)
class Options:
    rotary: Rotary
    eps: float
    precision: Precision
    return_state: bool = False
