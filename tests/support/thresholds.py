"""Sizes on both sides of the code's tile edges, loop counts and planning thresholds, for the property tests."""

import bisect
import functools
import itertools
import math

import jax
import numpy as np

from oajax._runtime import Composite, planning
from oajax._runtime.explain import expanded
from oajax._runtime.linear_map import live_equations
from oajax._runtime.plan import launches_in
from oajax._runtime.primitive import call_p
from oajax._runtime.tuning import Tuning

SEED = 0
TUNING = Tuning()


def around(*edges):
    """Each edge, and the sizes next to it."""
    return sorted({edge + step for edge in edges for step in (-1, 0, 1)} - {0})


def across(*limits, step=1):
    """The last size that each limit allows, and the first that it does not."""
    return sorted({limit + beyond for limit in limits for beyond in (0, step)})


def changes(describe, sizes):
    """The two neighbours in `sizes` at each change of `describe(size)`. It looks at least at each doubling."""
    describe, found = functools.cache(describe), set()
    doublings = [2**power for power in range((len(sizes) - 1).bit_length())]
    for low, high in itertools.pairwise([0, *doublings, len(sizes) - 1]):
        while (before := describe(sizes[low])) != describe(sizes[high]):
            low = bisect.bisect(sizes, False, low, high, key=lambda size, before=before: describe(size) != before)
            found |= {sizes[low - 1], sizes[low]}
    assert found, f"nothing changes in {sizes}"
    return sorted(found)


def draws(**choices):
    """As few seeded combinations as hold every choice, so that the seed decides only what meets what."""
    random, count = np.random.default_rng(SEED), max(map(len, choices.values()))

    def column(values):
        rounds = [random.permutation(len(values)) for _ in range(math.ceil(count / len(values)))]
        return [values[index] for index in np.concatenate(rounds)[:count]]

    return [dict(zip(choices, row, strict=True)) for row in zip(*map(column, choices.values()), strict=True)]


def label(draw):
    """The id of a test."""
    return ",".join(f"{name}={value}" for name, value in draw.items()).replace(" ", "")


def planned_launches(function, *inputs):
    """What `function` would launch. Nothing is compiled, and the inputs may be shapes."""
    return list(_launches_of(jax.make_jaxpr(lambda *inputs: function(*inputs))(*inputs)))


def _launches_of(program):
    for equation in live_equations(program):
        if equation.primitive is not call_p:
            continue
        call, operands = equation.params["call"], [x.aval for x in equation.invars]
        if isinstance(call.op_pass, Composite):
            yield from _launches_of(expanded(call, operands))
        else:
            results = jax.tree.leaves(call.result_shapes(operands))
            yield from launches_in(planning.plan_call(call, operands, results).steps)
