"""A primitive for a tangent whose transpose is not JAX's to find, because kernels compute both directions.

Forward mode evaluates it, and reverse mode transposes it. Any higher derivative differentiates whichever of the two
functions that leaves.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive

from oajax._runtime import unstable

linear_p = Primitive("oajax_linear_map")
linear_p.multiple_results = True

Linear = Callable[[Any, Any], Any]
"""A function of saved values and of a pytree in which it is linear. There and in its result, None is zero."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FlatMap:
    """The primitive's static parameter. Its operands are `saved` values, and then the tangents."""

    push: Linear
    pull: Linear
    saved: int
    results: tuple[Any, ...]  # the types of their tangents

    def __repr__(self) -> str:
        return "linear map"

    @classmethod
    def of(cls, push: Linear, pull: Linear, saved: Any, tangents: Any, results: Any) -> "FlatMap":
        """From functions of pytrees like these."""
        of_saved, of_tangents, of_results = map(jax.tree.structure, (saved, tangents, results))

        def flat(function: Linear, given: Any, wanted: Any) -> Linear:
            unflatten = jax.tree.unflatten
            return lambda saved, xs: leaves_at(wanted, function(unflatten(of_saved, saved), unflatten(given, xs)))

        types = tuple(jax.typeof(x).to_tangent_aval() for x in jax.tree.leaves(results))
        push, pull = flat(push, of_tangents, of_results), flat(pull, of_results, of_tangents)
        return cls(push, pull, len(jax.tree.leaves(saved)), types)

    def mapped(self, axis: unstable.MappedAxis, places: Sequence[int | None]) -> "FlatMap":
        """`places` are those of the saved values. Every tangent has the axis in front."""

        def on_each(function: Linear) -> Linear:
            return lambda saved, xs: axis.vmap(function, (tuple(places), 0))(tuple(saved), xs)

        push = on_each(lambda saved, xs: self.evaluate(*saved, *xs))
        return FlatMap(push, on_each(self.pull), self.saved, tuple(map(axis.added_to, self.results)))

    def evaluate(self, *operands: Array) -> list[Array]:
        pushed = self.push(operands[: self.saved], operands[self.saved :])
        return [_as_type(x, like) for x, like in zip(pushed, self.results, strict=True)]


def linear_map(push: Linear, pull: Linear, saved: Any, tangents: Any, results: Any) -> Any:
    """`push(saved, tangents)`, whose transpose is `pull(saved, cotangents)`. It gives the tangents of `results`."""
    results = inexact_only(results)
    if not jax.tree.leaves(tangents) or not jax.tree.leaves(results):
        return None
    pushed = linear_p.bind(*jax.tree.leaves((saved, tangents)), both=FlatMap.of(push, pull, saved, tangents, results))
    return jax.tree.unflatten(jax.tree.structure(results), pushed)


def push_through(function: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    """The tangents that `jax.jvp` gives, where a tangent of None is zero and costs nothing."""
    return _jvp_of_live(function, primals, tangents)[1]


def of_live(function: Callable[..., Any], primals: Sequence[Any], live: Sequence[bool]) -> tuple[Any, list[Array]]:
    """`function` as one of a list of the `live` leaves of its arguments, and those leaves."""
    leaves, structure = jax.tree.flatten(tuple(primals))

    def varied(points: list[Array]) -> Any:
        given = iter(points)
        return function(
            *jax.tree.unflatten(structure, [next(given) if on else x for x, on in zip(leaves, live, strict=True)])
        )

    return varied, list(itertools.compress(leaves, live))


def leaves_at(structure: Any, tree: Any) -> list[Any]:
    """What `tree` has in the place of each leaf of `structure`, which is None wherever it has None above that."""
    found = {}
    places = jax.tree.unflatten(structure, range(structure.num_leaves))
    jax.tree.map(lambda x, place: x is None or found.update({place: x}), tree, places, is_leaf=lambda x: x is None)
    return list(map(found.get, range(structure.num_leaves)))


def live_equations(program: Any) -> Iterator[Any]:
    """`unstable.live_equations`, with those that evaluate a linear map in its place."""
    for equation in unstable.live_equations(program):
        if equation.primitive is linear_p:
            types = [x.aval for x in equation.invars]
            yield from live_equations(unstable.trace(equation.params["both"].evaluate, types))
        else:
            yield equation


def is_inexact(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def inexact_only(arrays: Any) -> Any:
    return jax.tree.map(lambda x: x if is_inexact(x) else None, arrays)


def _jvp_of_live(function: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    tangents = leaves_at(jax.tree.structure(tuple(primals)), tuple(tangents))
    varied, points = of_live(function, primals, [x is not None for x in tangents])
    return jax.jvp(varied, (points,), (jax.tree.leaves(tangents),))


def _as_type(x: Array | None, like: Any) -> Array:
    """A tangent may be zero, or shared along a batch axis that its result has."""
    if x is None:
        return unstable.zeros_of(like)
    return x if x.shape == like.shape else x + unstable.zeros_of(like)


def _summed_to(x: Array | None, like: Any) -> Array | None:
    """The transpose of that sharing."""
    if x is None or x.shape == like.shape:
        return x
    return x.sum([axis for axis, size in enumerate(like.shape) if size != x.shape[axis]], keepdims=True)


def _transpose(cotangents: Sequence[Any], *operands: Any, both: FlatMap) -> list[Array | None]:
    if all(x is None for x in cotangents):
        return [None] * len(operands)
    pulled = both.pull(operands[: both.saved], cotangents)
    return [None] * both.saved + list(map(_summed_to, pulled, operands[both.saved :]))


def _jvp(operands: Sequence[Array], tangents: Sequence[Any], *, both: FlatMap) -> tuple[Any, Any]:
    return _jvp_of_live(both.evaluate, operands, tangents)


def _batch(axis: unstable.MappedAxis, operands: Sequence[Array], places: Sequence[Any], *, both: FlatMap) -> Any:
    """Every tangent gets the axis, so that the transpose of this broadcast sums a shared argument's gradient."""
    count = both.saved
    tangents = map(axis.in_front, operands[count:], places[count:])
    return linear_p.bind(*operands[:count], *tangents, both=both.mapped(axis, places[:count])), [0] * len(both.results)


def _lower(context: unstable.LoweringContext, *operands: Any, both: FlatMap) -> list[Any]:
    return context.emit(functools.partial(unstable.without_dead_code, both.evaluate), operands)


linear_p.def_impl(lambda *operands, both: unstable.without_dead_code(both.evaluate, *operands))
linear_p.def_abstract_eval(lambda *_, both: both.results)
unstable.define_lowering(linear_p, _lower)
unstable.define_transpose(linear_p, _transpose)
unstable.define_jvp(linear_p, _jvp)
unstable.define_batching(linear_p, _batch)
