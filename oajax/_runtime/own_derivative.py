"""An identity on an operation's results, which gives them the operation's own derivative again.

A derivative runs an operation's forward rule. A second one around it would differentiate the passes of that rule, in
jnp, even where it needs only the results, as `grad` does of a `jvp` whose tangent is held fixed.

The identity is only a shortcut. Whenever JAX removes dead code, it lets go of its other operands, so it never makes
`jax.checkpoint` save or compute anything.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive

from oajax._runtime import unstable
from oajax._runtime.linear_map import FlatMap, Linear, inexact_only, linear_map

identity_p = Primitive("oajax_own_derivative")
"""Its operands are the results, then what the map saved, and then the operation's arguments."""
identity_p.multiple_results = True


def with_own_derivative(push: Linear, pull: Linear, saved: Any, arguments: Any, results: Any) -> tuple[Any, Any]:
    """`results` and `saved`. The first three are as for `linear_map`, which would take the tangents of `arguments`."""
    arguments, floats = inexact_only(arguments), inexact_only(results)
    both, before = FlatMap.of(push, pull, saved, arguments, floats), jax.tree.leaves(floats)
    after = identity_p.bind(*before, *jax.tree.leaves((saved, arguments)), both=both)
    return _replaced((results, saved), before, after)


def _replaced(arrays: Any, before: Sequence[Array], after: Sequence[Array]) -> Any:
    """A result that is also saved stays one array."""
    replacements = dict(zip(map(id, before), after, strict=True))
    return jax.tree.map(lambda x: replacements.get(id(x), x), arrays)


def _split(operands: Sequence[Any], both: FlatMap | None) -> tuple[list[Any], ...]:
    results, saved = (len(operands), 0) if both is None else (len(both.results), both.saved)
    return list(operands[:results]), list(operands[results : results + saved]), list(operands[results + saved :])


def _results(*operands: Any, both: FlatMap | None) -> list[Any]:
    return _split(operands, both)[0]


def _jvp(operands: Sequence[Array], tangents: Sequence[Any], *, both: FlatMap | None) -> tuple[Any, Any]:
    results = identity_p.bind(*operands, both=both)
    (before, saved, _), (of_results, _, of_arguments) = _split(operands, both), _split(tangents, both)
    if both is None:
        return results, of_results
    pushed = linear_map(both.push, both.pull, _replaced(saved, before, results), of_arguments, results)
    return results, pushed or [None] * len(results)


def _batch(axis: unstable.MappedAxis, operands: Sequence[Array], places: Sequence[Any], *, both: Any) -> Any:
    if both is None:
        return identity_p.bind(*operands, both=None), places
    (results, saved, arguments), (of_results, of_saved, of_arguments) = _split(operands, both), _split(places, both)
    results, arguments = map(axis.in_front, results, of_results), map(axis.in_front, arguments, of_arguments)  # type: ignore[assignment]
    return identity_p.bind(*results, *saved, *arguments, both=both.mapped(axis, of_saved)), [0] * len(of_results)


identity_p.def_impl(_results)
identity_p.def_abstract_eval(_results)
unstable.define_lowering(identity_p, lambda _, *operands, both: _results(*operands, both=both))
unstable.define_jvp(identity_p, _jvp)
unstable.define_batching(identity_p, _batch)
unstable.define_pruning_to_identity(identity_p, both=None)
