"""Sends a checked call to the kernels, or to jnp if it asks for that or has a function that they cannot run."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

from jax import Array

from oajax._ops import checks
from oajax._ops.attention.arguments import Arguments
from oajax._ops.attention.blockwise import by_blocks
from oajax._ops.attention.fallbacks import attention_on_block
from oajax._ops.attention.masking.functions import PairDomain
from oajax._ops.attention.operands import Inputs, Options
from oajax._ops.attention.passes import Forward
from oajax._ops.scalar.program import UntranslatableError
from oajax._ops.unserved import Unserved
from oajax._runtime import Target, align, call
from oajax.reference._arrays import clip_to_int32
from oajax.reference.pair_functions import mask_from, scores_from

_Result = TypeVar("_Result")


def dispatch(
    operation: str,
    given: Arguments,
    checked: tuple[Inputs, Options, PairDomain],
    in_kernels: Callable[[Options, Target, Inputs], _Result],
    in_jnp: Callable[[Inputs], _Result],
) -> _Result:
    inputs, options, pairs = checked
    traced = {name: pairs.check(name, function) for name, function in given.functions.items()}
    target = checks.target(operation, "cuda" if given.implementation == "cudnn" else given.implementation)
    if target.implementation == "xla":
        return in_jnp(inputs)

    programs: dict[str, Any] = {}
    captured = {}
    for name, program in traced.items():
        try:
            programs[name], captured[name] = pairs.translate(program)
        except UntranslatableError as error:
            unserved = Unserved(operation, f"the kernels cannot run {name}, because it uses {error}")
            return in_jnp(inputs._replace(query=call(unserved, target, inputs.nbatch, inputs.query)))
    return in_kernels(dataclasses.replace(options, **programs), target, inputs._replace(**captured))


def with_users_functions(given: Arguments, options: Options, pairs: PairDomain, inputs: Inputs) -> tuple[Array, Array]:
    """The output and the log-sum-exp in jnp. It calls `mask_fn` and `score_fn` as they are."""

    def on_block(options: Options, block: Inputs, first_query: Any) -> tuple[Array, Array]:
        *batch, queries, heads, _ = block.query.shape
        offset = clip_to_int32(pairs.query_offset) + first_query
        if given.mask_fn is not None:
            mask = mask_from(given.mask_fn, (*batch, heads, queries, pairs.keys), offset)
            block = block._replace(mask=mask if block.mask is None else mask & block.mask)
        rescore = given.score_fn and functools.partial(scores_from, given.score_fn, offset)
        return attention_on_block(options, block, first_query, rescore)

    if given.implementation == "xla":
        return on_block(options, inputs, 0)
    return by_blocks(on_block, options, *align(inputs.nbatch, (inputs,), Forward(options)))
