"""Splits the keys of a row between blocks, and merges their results.

kernels/attention/schedule/split_kv.cuh does the rest.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp

from oajax._ops.attention.operands import Outputs
from oajax._ops.attention.planning.problem import Problem
from oajax._ops.sizes import next_power_of_two
from oajax._runtime import ceil_div

_MERGE_WARPS, _MERGED_AT_ONCE = 8, 4


@dataclasses.dataclass(frozen=True)
class Splits:
    """As in the kernels."""

    most: int
    wanted: int
    shortest: int
    longest: int

    @property
    def members(self) -> dict[str, Any] | None:
        return dataclasses.asdict(self) if self.most > 1 else None


def most_splits(problem: Problem, shortest: int) -> int:
    """That have `shortest` keys each, and whose results fit in the scratch."""
    if problem.fixed_step:
        return 1
    split_bytes = 4 * problem.plan.global_batch * problem.queries * problem.global_heads * problem.value_dim
    return max(min(problem.keys_in_reach // shortest, problem.tuning.split_kv_bytes // split_bytes), 1)


def choose_splits(problem: Problem, *, wanted: int, alone: int, shortest: int, longest: int) -> Splits:
    """`wanted` splits fill the GPU if the sequences are equally long, and `alone` if one is much the longest."""
    for_the_longest = min(alone, ceil_div(problem.keys_in_reach, longest)) if problem.sequences_may_differ else 1
    most = min(max(wanted, for_the_longest, 1), most_splits(problem, shortest))
    return Splits(most, min(max(wanted, 1), most), shortest, longest)


@contextlib.contextmanager
def merged(problem: Problem, splits: Splits) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Gives the config and the members of a forward kernel's `Results`. After that kernel, it merges the splits."""
    plan, outputs, written = problem.plan, problem.outputs, problem.outputs
    if splits.most > 1:
        written = Outputs(
            out=plan.scratch((splits.most, *outputs.out.core_dims), jnp.float32),
            statistics=plan.scratch((splits.most, *outputs.statistics.core_dims), jnp.float32),
            anchors=outputs.anchors and plan.scratch((splits.most, *outputs.anchors.core_dims), jnp.int32),
        )
    config = {"Out": written.out.dtype, "kFindsAnchors": outputs.anchors is not None, "kHasSplits": splits.most > 1}
    yield config, problem.each_batched(**written._asdict())
    if splits.most == 1:
        return
    at_once = min(next_power_of_two(splits.most), _MERGED_AT_ONCE)
    config = config | {
        "Out": outputs.out.dtype,
        "kAtOnce": at_once,
        "kWarps": min(next_power_of_two(ceil_div(splits.most, at_once)), _MERGE_WARPS),
        "kHasRemainders": outputs.remainders is not None,
    }
    arguments = {
        "splits": splits.members,
        "split_outs": written.out,
        "split_statistics": written.statistics,
        "split_anchors": written.anchors,
        **outputs._asdict(),
    }
    blocks = plan.batch * (problem.key_heads * problem.rows)
    problem.launch("softmax/merge_splits.cu:AttentionMergeSplits", config, arguments, blocks=blocks)
