"""Finds where a function clips `j - i`. In a tile that lies beyond that, one distance serves all pairs."""

import numpy as np
from jax import lax

from oajax._ops.scalar.program import ARGUMENT, LITERAL, Instruction, Program

FAR = 2**30
"""Beyond any distance. A smaller shift cannot make one wrap around."""


def clipped_distances(program: Program) -> tuple[int, int]:
    """The outputs are the same for all distances up to the first of these, and for all from the second on."""
    steps = program.instructions
    number = next((n for n, step in enumerate(steps) if (step.operation, step.detail) == (ARGUMENT, "distance")), None)
    # Instruction `number` is `sign * distance + shift`, except that it is constant up to `low` and from `high` on.
    sign, shift, low, high = 1, 0, -FAR, FAR
    while number not in program.outputs and abs(shift) < FAR:
        users = [n for n, step in enumerate(steps) if number in step.inputs]
        if len(users) != 1:
            break
        user = steps[users[0]]
        match user.operation, *(_integer(steps[n]) for n in user.inputs if n != number):
            case (lax.neg_p,):
                sign, shift, low, high = -sign, -shift, -high, -low
            case lax.add_p, int(term):
                shift += term
            case lax.max_p, int(bound):
                low = min(max(low, bound - shift), FAR)
            case lax.min_p, int(bound):
                high = max(min(high, bound - shift), -FAR)
            case _:
                break
        number = users[0]
    return (low, high) if sign > 0 else (-high, -low)


def _integer(step: Instruction) -> int | None:
    return (
        int(np.frombuffer(step.detail, step.dtype)[0]) if (step.operation, step.dtype) == (LITERAL, np.int32) else None
    )
