"""Keeps a loop of `jax.checkpoint` steps small under derivatives of any order.

`grad` takes the checkpoint off the loop's forward run, so a second `grad` would save what each step of that run
computes. Here the forward run and each derivative stay functions of their own, which save only what they read.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from oajax._runtime import unstable
from oajax._runtime.differentiable import or_else, tangent_types, without_zeros
from oajax._runtime.linear_map import linear_map, of_live


def recomputed(function: Callable[[], Any]) -> Any:
    """`function()`, which may close over anything."""
    return _call(*unstable.without_closure(function))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _call(function: Callable[..., Any], arrays: list[Any]) -> Any:
    return function(arrays)


def _jvp(function: Callable[..., Any], primals: Any, tangents: Any) -> tuple[Any, Any]:
    results = _call(function, *primals)
    types, tangents = tangent_types(results), without_zeros(tangents)
    live = [x is not None for x in tangents[0]]

    def push(primals: Any, tangents: Any) -> Any:
        varied, points = of_live(function, primals, live)
        return recomputed(lambda: without_zeros(jax.jvp(varied, (points,), (tangents,))[1]))

    def pull(primals: Any, cotangents: Any) -> Any:
        varied, points = of_live(function, primals, live)
        return recomputed(lambda: jax.vjp(varied, points)[1](or_else(cotangents, types, unstable.zeros_of))[0])

    return results, or_else(linear_map(push, pull, primals, jax.tree.leaves(tangents), results), types, SymbolicZero)


_call.defjvp(_jvp, symbolic_zeros=True)
