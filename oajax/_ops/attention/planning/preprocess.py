"""The launch that starts most backward passes: kernels/attention/softmax/preprocess.cu."""

from typing import Any

import jax.numpy as jnp

from oajax._ops.attention.operands import Cotangents, Gradients
from oajax._ops.attention.planning.backward_scheduler import BackwardScheduler
from oajax._ops.attention.planning.problem import Problem
from oajax._runtime import ceil_div
from oajax._runtime.expression import product

_THREADS = 256


def plan_preprocess(
    problem: Problem, gradients: Gradients, cotangents: Cotangents, tile_rows: int = 8, **others: Any
) -> None:
    config = {"kThreads": _THREADS, "kLanes": 4 if problem.value_dim <= 64 else 8, "kRows": tile_rows}
    arguments = problem.delta_sources(cotangents) | {"row_terms": problem.batched(gradients.row_terms)}
    if narrowing := problem.narrowing:
        arguments |= problem.each_batched(dout=narrowing.dout, units=narrowing.units, true_terms=narrowing.row_terms)
    rows = ceil_div(problem.queries, tile_rows) * tile_rows * problem.heads
    blocks = problem.plan.batch * ceil_div(rows, _THREADS // config["kLanes"])
    problem.launch("softmax/preprocess.cu:AttentionBackwardPreprocess", config, arguments | others, blocks=blocks)


def counters_of(scheduler: BackwardScheduler) -> tuple[dict[str, Any], dict[str, Any]]:
    """The semaphores and tickets by which blocks take turns, and the members with which the preprocess clears them."""
    plan = scheduler.problem.plan
    counters = {"semaphores": plan.scratch(scheduler.dq_tiles, jnp.int32), "tickets": plan.scratch((2,), jnp.uint32)}
    return counters, counters | {"semaphore_count": plan.batch * product(scheduler.dq_tiles)}
