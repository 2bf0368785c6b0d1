"""The launches of the bias's gradient, which both tiers share."""

import itertools
import math

import jax.numpy as jnp

from oajax._ops.attention.planning.problem import Problem
from oajax._ops.attention.planning.tiles import BIAS, choose_tiles
from oajax._ops.sums import plan_sum
from oajax._runtime import Buffer, ceil_div
from oajax._runtime.expression import global_size, product
from oajax._runtime.plan import adjacent_axes, index_map


def plan_bias_gradient(problem: Problem, dbias: Buffer, terms: Buffer, dout: Buffer) -> None:
    plan, tiles, rank = problem.plan, choose_tiles(problem, BIAS), problem.inputs.nbatch
    shares_heads, shares_queries, shares_keys = (
        own < whole
        for own, whole in zip(dbias.shape[-3:], (problem.global_heads, problem.queries, problem.keys), strict=True)
    )
    counts = {
        "heads": (problem.heads, shares_heads),
        "row_tiles": (ceil_div(problem.queries, tiles.owned), shares_queries),
        "key_tiles": (ceil_div(problem.keys, tiles.streamed), shares_keys),
    }
    axes = {name: {"own": 1 if shared else n, "shared": n if shared else 1} for name, (n, shared) in counts.items()}

    is_shared = [dbias.shape[axis] != terms.shape[axis] for axis in range(rank)]
    runs = sorted(adjacent_axes(terms.shape, is_shared), key=lambda run: run[0])
    to_batch = index_map([(product(terms.dims[run]), product(terms.dims[run.stop : rank])) for _, run in runs])
    shared_batches = tuple(itertools.compress(terms.dims, is_shared))

    owners = (*dbias.dims[:-3], *(axis["own"] for axis in axes.values()))
    visits = math.prod(map(global_size, (*shared_batches, *(axis["shared"] for axis in axes.values()))))
    # Four visits pay for writing a partial, unless the GPU would then stand idle.
    warps, resident = math.prod(map(global_size, owners)) * tiles.warps, problem.tuning.resident_warps
    splits = max(min(4 * resident // warps, visits // 4), min(resident // warps, visits), 1)
    count = splits * (tiles.owned if shares_queries else 1) * (tiles.streamed if shares_keys else 1)
    partials = dbias if count == 1 else plan.scratch((*dbias.core_dims[:-3], count, *dbias.dims[-3:]), jnp.float32)
    arguments = {
        **problem.each_batched(dout=dout, row_terms=terms),
        "partials": partials,
        "to_batch": to_batch,
        "shared_batches": product(shared_batches),
        "splits": splits,
        "shares_queries": shares_queries,
        "shares_keys": shares_keys,
        **axes,
    }
    kernel = "portable/backward_bias.cu:AttentionBackwardBias"
    tiles.launch(problem, kernel, {"Out": partials.dtype}, arguments, blocks=product(owners) * splits)
    if count > 1:
        plan_sum(plan, partials, dbias, inner_axes=3)
