"""How the kernels keep a fault within its document (documents.py), at almost no cost to a sequence that has none.

The scans first run on the inputs as they are. A fault that crosses one boundary stays in the state to the end of the
scan, so the last results show which sequences have one. Only those are scanned again, on stand-ins. For the others, the
further launches return at once.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp

from oajax._ops.mamba3.documents import STAND_INS
from oajax._ops.mamba3.operands import Inputs, Outputs
from oajax._ops.mamba3.scans import Scans
from oajax._runtime import Buffer
from oajax._runtime.expression import product


class Repair:
    """The launches around the second pass of `scans`."""

    def __init__(self, scans: Scans) -> None:
        self.scans = scans
        self.plan = scans.plan
        self.marks = scans.per_token(dtype=jnp.int32)

    def plan_search(self, *, at_last: Buffer, at_first: Buffer | None = None) -> None:
        """In the results at which a forward and a backward scan end."""
        self.plan.launch(
            "mamba3/documents.cu:Mamba3FindFaults",
            {"T": at_last.dtype},
            {
                **self.plan.each_batched(at_first=at_first, at_last=at_last),
                "lengths": self.scans.lengths,
                "first_width": product(at_first.core_dims[1:]) if at_first else None,
                "last_width": product(at_last.core_dims[1:]),
            },
            blocks=self.plan.batch,
        )

    def plan_stand_ins(self, cotangents: Outputs) -> Outputs:
        """Turns the scans to their second pass, on copies of the inputs. Returns the copies of the cotangents."""
        scans, inputs = self.scans, self.scans.inputs
        members: dict[str, Any] = {"angle_heads": scans.token_members()["angle_heads"]}

        def copy(name: str, array: Buffer | None) -> Buffer | None:
            if array is None:
                return None
            clean = self.plan.scratch(array.core_dims, array.dtype)
            members[name] = self.plan.each_batched(**{"from": array, "to": clean})
            members[f"{name}.stand_in"] = STAND_INS.get(name, 0.0)
            return dataclasses.replace(clean, writable=False)  # Like an operand, so that both passes share kernels.

        scans.begin_second_pass(inputs._replace(**{name: copy(name, getattr(inputs, name)) for name in STAND_INS}))
        cotangents = Outputs(*map(copy, Outputs._fields, cotangents))
        self._plan_for_faulty_heads("Mamba3Screen", members)
        return cotangents

    def plan_spoiling(self, results: Inputs | Outputs) -> None:
        arrays = results._asdict() | {"document_starts": self.scans.inputs.document_starts}
        if isinstance(results, Inputs):
            arrays |= arrays.pop("weights")._asdict()
        self._plan_for_faulty_heads("Mamba3Spoil", self.plan.each_batched(**arrays))

    def _plan_for_faulty_heads(self, kernel: str, members: dict[str, Any]) -> None:
        scans = self.scans
        sizes = {"heads": scans.heads, "groups": scans.inputs.q.dims[-2]}
        self.plan.launch(
            f"mamba3/documents.cu:{kernel}",
            {name: scans.config[name] for name in ("T", "kRank", "kState", "kDim", "kAngles")},
            members | sizes | {"all_marks": self.marks, "lengths": scans.lengths},
            blocks=self.plan.batch * scans.heads,
        )
