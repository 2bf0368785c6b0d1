"""`mask_fn` and `score_fn`: from a user's function to a program for the kernels, and the arrays that it reads."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from oajax._ops.attention.operands import Captured, PairFunction
from oajax._ops.scalar.derivatives import partial_derivatives
from oajax._ops.scalar.hoisted import evaluator
from oajax._ops.scalar.program import ARGUMENT, SIDE, TABLE, Node, Program, look_up
from oajax._ops.scalar.traced import Value, inline
from oajax._ops.scalar.translate import Translation, stored_dtype
from oajax.reference._arrays import accumulator
from oajax.reference.pair_functions import batch_indices

_COORDINATES = ("b", "n", "i", "j")


@dataclasses.dataclass(frozen=True)
class PairDomain:
    """What a function is called on."""

    query: Array
    keys: int
    query_offset: Any  # an int, or int32 with the query's batch axes

    def check(self, name: str, function: Any) -> Any:
        """Returns the function's closed jaxpr, in which i is a query's index."""
        is_score = name == "score_fn"
        names = ("logit", *_COORDINATES) if is_score else _COORDINATES
        if not callable(function):
            raise TypeError(f"{name} must be a function of ({', '.join(names)}), got {type(function).__name__}")
        try:
            inspect.signature(function).bind(*names)
        except TypeError as error:
            raise TypeError(f"{name} must take the arguments ({', '.join(names)}): {error}") from None

        def at_positions(*arguments: Array) -> Any:
            *logit, b, n, i, j = arguments
            return function(*logit, b, n, self._position(b, i), j)

        wide = accumulator(self.query.dtype)
        types = [jax.ShapeDtypeStruct((), wide if argument == "logit" else jnp.int32) for argument in names]
        program, result = jax.make_jaxpr(at_positions, return_shape=True)(*types)
        if not isinstance(result, jax.ShapeDtypeStruct) or result.shape:
            raise TypeError(f"{name} must return one scalar, got {jax.tree.map(jnp.shape, result)}")
        if not jnp.issubdtype(result.dtype, jnp.floating if is_score else jnp.bool_):
            raise TypeError(f"{name} must return a {'float' if is_score else 'bool'}, got {result.dtype}")
        return program

    def translate(self, program: Any) -> tuple[PairFunction, Captured]:
        """Raises `UntranslatableError` if the kernels cannot run it."""
        names = ("logit", *_COORDINATES)[-len(program.in_avals) :]
        (result,) = inline(program, list(map(Value.of_argument, names, program.in_avals)))
        translation = _PairTranslation()
        value = translation.element(result, ())
        if not value.is_float:
            return PairFunction(Program.of([value])), self._captured(translation)

        value = translation.convert(value, program.in_avals[0].dtype)
        partials = partial_derivatives(translation, value)
        logit = translation.node(ARGUMENT, value.dtype, detail="logit")
        slope = partials.get(logit, translation.literal(0, value.dtype))
        sides = [leaf for leaf in partials if leaf.operation == SIDE]
        reads = [leaf for leaf in partials if leaf.operation == TABLE]
        has_slope = bool(slope.literal != 1)
        needs_mean_slopes = has_slope and self.query.dtype == jnp.float16
        function = PairFunction(
            Program.of([value, slope, *(partials[leaf] for leaf in (*sides, *reads)), *(x.inputs[0] for x in reads)]),
            has_slope=has_slope,
            sides=tuple(side.detail for side in sides),
            reads=tuple(read.detail for read in reads),
            with_log_slope=_with_log_slope(translation, value, slope) if needs_mean_slopes else None,
        )
        return function, self._captured(translation)

    def _position(self, b: Array, i: Array) -> Array:
        if isinstance(self.query_offset, int) and self.query_offset == 0:
            return i
        offsets = jnp.asarray(self.query_offset, jnp.int32)  # A new offset then compiles nothing.
        if offsets.size == 1:
            return i + offsets.reshape(())
        flat = jnp.broadcast_to(offsets, self.query.shape[:-3]).ravel()
        return i + flat.at[b].get(out_sharding=jax.typeof(b).sharding)

    def _captured(self, translation: Translation) -> Captured:
        *batch, queries, heads, _ = self.query.shape
        sizes = {"b": math.prod(batch), "n": heads, "i": queries, "j": self.keys}
        evaluate = evaluator({name: batch_indices((size,)) for name, size in sizes.items()})

        def side(value: Value, index: tuple[Any, ...]) -> Array:
            *own_batch, n, i, j = (
                size if name in value.depends_on else 1
                for name, size in [*(("b", size) for size in batch), *list(sizes.items())[1:]]
            )
            x = jnp.asarray(evaluate(value))
            return (x[(..., *index)] if index else x).reshape(*own_batch, n, i, j).astype(stored_dtype(value))

        def table(value: Value) -> Array:
            x = jnp.asarray(evaluate(value))
            return x.reshape(*[1] * len(batch), x.size).astype(stored_dtype(value))

        return Captured(tuple(side(*wanted) for wanted in translation.sides), tuple(map(table, translation.tables)))


class _PairTranslation(Translation):
    """Writes `j - i` as the argument "distance". Half of a thread's pairs share it, which a compiler does not see."""

    def __init__(self) -> None:
        super().__init__(("logit", "i", "j"), _needs_no_pair)

    def node(self, operation: Any, dtype: Any, *inputs: Node, detail: Hashable = ()) -> Node:
        if operation is jax.lax.sub_p:
            (left, *added), (right, *subtracted) = (x.inputs if x.operation is jax.lax.add_p else (x,) for x in inputs)
            if {(x.operation, x.detail) for x in (left, right)} == {(ARGUMENT, "i"), (ARGUMENT, "j")}:
                result = self.node(ARGUMENT, dtype, detail="distance")
                result = result if left.detail == "j" else self.apply(jax.lax.neg, result)
                for function, terms in ((jax.lax.add, added), (jax.lax.sub, subtracted)):
                    result = functools.reduce(functools.partial(self.apply, function), terms, result)
                return result
        return super().node(operation, dtype, *inputs, detail=detail)


def _with_log_slope(translation: Translation, score: Node, slope: Node) -> Program:
    apply, hidden = translation.apply, translation.literal(-math.inf, score.dtype)
    raised = apply(jax.lax.add, score, apply(jax.lax.log, apply(jax.lax.abs, slope)))
    raised = apply(jax.lax.select_n, apply(jax.lax.eq, score, hidden), raised, hidden)
    return Program.of([raised, translation.literal(1, score.dtype)])


def _needs_no_pair(value: Value) -> bool:
    return "logit" not in value.depends_on and not {"i", "j"} <= value.depends_on


def run_on_pairs(
    function: PairFunction, captured: Captured, shape: tuple[int, ...], first_query: Any = 0, **logit: Array
) -> list[Array]:
    """All of the program's outputs, each of which broadcasts to `shape`, `[..., N, T, S]`."""
    lead = (1,) * (len(shape) - 2)
    indices = {
        "i": jnp.arange(shape[-2], dtype=jnp.int32).reshape(*lead, shape[-2], 1) + first_query,
        "j": jnp.arange(shape[-1], dtype=jnp.int32).reshape(*lead, 1, shape[-1]),
    }
    return function.program.run(
        indices | logit | {"distance": indices["j"] - indices["i"]}, captured.sides, captured.tables
    )


def scores_of(
    function: PairFunction, captured: Captured, first_query: Any, logits: Array, visible: Array | None
) -> Array:
    """What `reference.pair_functions.scores_from` gives, with the derivatives that the kernels use."""
    is_visible = logits != -jnp.inf
    is_visible = is_visible if visible is None else is_visible & visible
    return jnp.where(is_visible, _scores(function, captured, first_query, logits, is_visible), -jnp.inf)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _scores(function: PairFunction, captured: Captured, first_query: Any, logits: Array, is_visible: Array) -> Array:
    return run_on_pairs(function, captured, logits.shape, first_query, logit=logits)[0] + jnp.zeros_like(logits)


@_scores.defjvp
def _push_forward(function: PairFunction, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (captured, first_query, logits, is_visible), (of_captured, _, of_logits, _) = primals, tangents
    scores = _scores(function, *primals)
    outputs = function.split(run_on_pairs(function, captured, logits.shape, first_query, logit=logits))
    directions = [
        of_logits,
        *(of_captured.sides[side] for side in function.sides),
        *(look_up(of_captured.tables[table], at) for table, at in zip(function.reads, outputs.places, strict=True)),
    ]
    is_live = is_visible & (scores != -jnp.inf)
    terms = zip((outputs.slope, *outputs.of_sides, *outputs.of_reads), directions, strict=True)
    # On a hidden pair either factor may be NaN, which must reach neither the tangent nor its transpose.
    products = (jnp.where(is_live, jnp.where(is_live, partial, 0) * x, 0).astype(scores.dtype) for partial, x in terms)
    return scores, functools.reduce(jnp.add, products)
