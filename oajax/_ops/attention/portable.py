"""Launch plans of the portable tier, for compute capability 8.0 and later. portable_backward.py has the rest."""

import itertools
import math
from typing import Any

import jax.numpy as jnp

from oajax._ops.attention import tiles as tile_tables
from oajax._ops.attention.operands import Outputs
from oajax._ops.attention.problem import WIDEST_SUMS, Problem
from oajax._ops.attention.splits import choose_splits, merged
from oajax._ops.attention.tiles import Tiles, choose
from oajax._ops.sums import plan_sum
from oajax._runtime import Buffer, ceil_div
from oajax._runtime.expression import Integer, global_size, product
from oajax._runtime.plan import adjacent_axes, index_map

# Work is split until it has this many warps, a few for each scheduler of a large card. It is a constant, not the
# card's own count, because a split changes the order of sums.
ENOUGH_WARPS = 1024
_SHORTEST_SPLIT, _LONGEST_SPLIT = 256, 512


def plan_forward(problem: Problem, outputs: Outputs, step: int | None = None) -> None:
    """`step` fixes the number of keys that it takes at a time."""
    plan, tiles = problem.plan, choose(problem, tile_tables.FORWARD, with_dout=False, streamed=step)
    row_tiles = ceil_div(problem.rows, tiles.owned)
    column_parts = ceil_div(problem.value_dim, WIDEST_SUMS)
    warps = global_size(problem.key_heads) * row_tiles * column_parts * tiles.warps  # of a sequence
    # A warp that streams narrow keys has few bytes in flight.
    is_narrow = row_tiles == 1 and max(problem.dim, problem.value_dim) * problem.dtype.itemsize < 128
    splits = choose_splits(
        problem,
        wanted=(3 if is_narrow else 1) * ENOUGH_WARPS // (plan.global_batch * warps),
        alone=ENOUGH_WARPS // warps if row_tiles == 1 else 1,
        shortest=_SHORTEST_SPLIT,
        longest=_LONGEST_SPLIT,
    )
    with merged(problem, splits, outputs) as (config, results):
        launch_tiled(
            problem,
            "forward.cu:AttentionForward",
            tiles,
            config,
            {"schedule": problem.schedule(row_tiles, problem.keys), "splits": splits.members, "results": results},
            blocks=plan.batch * (problem.key_heads * (row_tiles * splits.most * column_parts)),
        )


def plan_bias_gradient(problem: Problem, dbias: Buffer, terms: Buffer, dout: Buffer) -> None:
    plan, tiles, rank = problem.plan, choose(problem, tile_tables.BIAS), problem.inputs.nbatch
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
    # Four visits pay for writing a part, unless the GPU would then stand idle.
    warps = math.prod(map(global_size, owners)) * tiles.warps
    splits = max(min(4 * ENOUGH_WARPS // warps, visits // 4), min(ENOUGH_WARPS // warps, visits), 1)
    count = splits * (tiles.owned if shares_queries else 1) * (tiles.streamed if shares_keys else 1)
    parts = dbias if count == 1 else plan.scratch((*dbias.core_dims[:-3], count, *dbias.dims[-3:]), jnp.float32)
    launch_tiled(
        problem,
        "backward_bias.cu:AttentionBackwardBias",
        tiles,
        {"Out": parts.dtype},
        {
            "dout": problem.batched(dout),
            "row_terms": problem.batched(terms),
            "parts": parts,
            "to_batch": to_batch,
            "shared_batches": product(shared_batches),
            "splits": splits,
            "shares_queries": shares_queries,
            "shares_keys": shares_keys,
            **axes,
        },
        blocks=product(owners) * splits,
    )
    if count > 1:
        plan_sum(plan, parts, dbias, inner_axes=3)


def launch_tiled(
    problem: Problem,
    kernel: str,
    tiles: Tiles,
    config: dict[str, Any],
    arguments: dict[str, Any],
    *,
    blocks: Integer,
    owns_keys: bool = False,
) -> None:
    rows, keys = (tiles.streamed, tiles.owned) if owns_keys else (tiles.owned, tiles.streamed)
    config = {"kWarps": tiles.warps, "kRows": rows, "kKeys": keys} | config
    problem.launch(kernel, config, arguments, blocks=blocks, blocks_per_processor=tiles.blocks_per_processor)
