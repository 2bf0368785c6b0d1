"""Gives an operation its derivatives: a `custom_vjp`, and forward mode around that."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from oajax._runtime import unstable
from oajax._runtime.linear_map import is_inexact, leaves_at, linear_map
from oajax._runtime.notes import DERIVATIVE, without_promise
from oajax._runtime.own_derivative import with_own_derivative

Rule = Callable[..., Any]


def differentiable(
    forward: Rule,
    backward: Rule,
    *,
    static: int,
    primal: Rule | None = None,
    tangent: Rule | None = None,
    forward_for: Rule | None = None,
) -> Rule:
    """A `custom_vjp` with forward mode, whose first `static` arguments are options.

    Give a `primal` if it can do less than `forward`. `tangent(*options, saved, *tangents)` gives the results' tangents
    from what `forward` saved, where None is zero. Without it they come from transposing `backward`, in jnp.
    `forward_for(*tangents)` may choose a rule in place of `forward`, which is faster where some tangents are zero.

    It is jitted so that an eager call is one dispatch, and a model's layers are traced once.
    """

    def results_alone(*arguments: Any) -> Any:
        return forward(*arguments)[0]

    rule = jax.custom_vjp(primal or results_alone, nondiff_argnums=range(static))
    rule.defvjp(forward, backward)
    return jax.jit(with_forward_mode(rule, tangent, forward_for), static_argnums=range(static), inline=True)


def with_forward_mode(rule: jax.custom_vjp, tangent: Rule | None = None, forward_for: Rule | None = None) -> Rule:
    """JAX allows no forward mode through a `custom_vjp`. So the tangents are a linear map, whose transpose is `bwd`."""

    def jvp(*arguments: Any) -> tuple[Any, Any]:
        *options, primals, tangents = arguments
        tangents = without_zeros(tangents)
        results, saved = (forward_for(*tangents) if forward_for else rule.fwd)(*options, *primals)  # type: ignore[misc]
        types = tangent_types(results)

        def pull(saved: Any, cotangents: Any) -> Any:
            with without_promise(*DERIVATIVE):
                return tuple(rule.bwd(*options, saved, or_else(cotangents, types, unstable.zeros_of)))  # type: ignore[misc]

        def push(saved: Any, tangents: Any) -> Any:
            if tangent is None:
                return _transposed(functools.partial(pull, saved), types, tangents)
            return tangent(*options, saved, *tangents)

        results, saved = with_own_derivative(push, pull, saved, tuple(primals), results)
        return results, or_else(linear_map(push, pull, saved, tuple(tangents), results), types, SymbolicZero)

    both = jax.custom_jvp(lambda *arguments: rule(*arguments), nondiff_argnums=rule.nondiff_argnums)
    both.defjvp(jvp, symbolic_zeros=True)
    return both


def tangent_types(results: Any) -> Any:
    return jax.tree.map(lambda x: jax.typeof(x).to_tangent_aval(), results)


def without_zeros(tangents: Any) -> Any:
    """With None for each that is known to be zero."""
    return jax.tree.map(lambda x: x if is_inexact(x) and not isinstance(x, SymbolicZero) else None, tangents)


def or_else(tangents: Any, types: Any, make_zero: Callable[[Any], Any]) -> Any:
    """With `make_zero(its type)` for each None."""
    leaves, structure = jax.tree.flatten(types)
    given = zip(leaves_at(structure, tangents), leaves, strict=True)
    return jax.tree.unflatten(structure, [make_zero(like) if x is None else x for x, like in given])


def _transposed(pull: Callable[[Any], Any], types: Any, tangents: Any) -> Any:
    """`pull` is linear, so its derivative anywhere is itself. It is taken at ones, because a rule may single out 0."""
    directions, structure = jax.tree.flatten(tangents)
    ones = jax.tree.map(lambda like: jnp.ones_like(unstable.zeros_of(like)) if is_inexact(like) else None, types)
    pulled, push = jax.vjp(lambda cotangents: leaves_at(structure, pull(cotangents)), ones)
    return push([None if y is None else x for x, y in zip(directions, pulled, strict=True)])[0]
