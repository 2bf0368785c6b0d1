"""Tiles of the forward pass that start where documents do.

kernels/attention/masking/document_tiles.cuh has the terms.
"""

from typing import Any

import jax.numpy as jnp

from oajax._ops.attention.planning.problem import Problem
from oajax._ops.attention.planning.split_kv import Splits
from oajax._runtime import Buffer, ceil_div

_THREADS, _TILE_WORDS = 256, 5


def must_follow_documents(problem: Problem) -> bool:
    """Dropout hashes aligned pairs, and has no promise to keep."""
    has_ids = problem.inputs.query_ids is not None
    return has_ids and problem.plan.is_invariant and not problem.options.dropout_threshold


def _follows_documents(problem: Problem, splits: Splits) -> bool:
    """A bias and a dense mask load faster from aligned keys."""
    inputs = problem.inputs
    needs_aligned_keys = inputs.bias is not None or inputs.mask_tiles is not None or problem.options.dropout_threshold
    is_long = inputs.query_ids is not None and problem.queries >= 2 * problem.tuning.shortest_document
    return must_follow_documents(problem) or (is_long and splits.most == 1 and not needs_aligned_keys)


def emit_document_tiles(
    problem: Problem, splits: Splits, rows: int, packed: int
) -> tuple[dict[str, Any], Buffer | None]:
    """For even tiles of `rows` rows of `packed` heads. Gives the forward kernel's config, and any lists."""
    if not _follows_documents(problem, splits):
        return {"kHasDocuments": False}, None
    plan, even_tiles, queries = problem.plan, ceil_div(problem.queries * packed, rows), ceil_div(rows, packed)
    lists = plan.scratch((even_tiles, queries + 2, _TILE_WORDS), jnp.int32)
    shortest = 1 if plan.is_invariant else max(problem.tuning.shortest_document, queries)
    problem.launch(
        "masking/find_documents.cu:AttentionFindDocuments",
        {"kThreads": _THREADS, "kRows": rows, "kPacked": packed},
        {"lists": lists, "shortest": shortest},
        blocks=plan.batch * even_tiles,
    )
    return {"kHasDocuments": True, "kBiasRun": 1}, lists
