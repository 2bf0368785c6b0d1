"""Forward passes inside `batch_invariant`.

Two kernels give a row the same bits if neither splits its keys, and both take them in steps of the same size: the
shift then rises at the same keys, and every sum has the same order. `mma.sync` and `wgmma` round alike.
"""

import jax.numpy as jnp

from oajax._ops.attention import hopper, hopper_forward, tiles
from oajax._ops.attention.operands import Outputs
from oajax._ops.attention.problem import Problem
from oajax._ops.sizes import round_up
from oajax._ops.tensor_cores import H100_PROCESSORS
from oajax._runtime import HOPPER, ceil_div
from oajax._runtime.expression import global_size

_WARP_ROWS = 16
# With more key heads in the batch, or fewer keys, one block for each head is as fast.
_MOST_HEADS, _FEWEST_KEYS = 64, 1024
_SCRATCH_BYTES = 64 << 20
_LOGIT_WARPS, _LOGIT_KEYS = 4096, 32
_RUNNERS = 7  # Each warp of the relay takes two of the 15 named barriers.


def key_step(problem: Problem) -> int:
    """It follows the dtype, the head dims and the architecture, and never a length."""
    if problem.plan.architecture.obstacle_to(HOPPER) or hopper.obstacle_at_any_length(problem):
        return tiles.forward_step(problem)
    return hopper_forward.usual_stages(problem).keys


def is_faster_in_two(problem: Problem, outputs: Outputs) -> bool:
    heads = problem.plan.global_batch * global_size(problem.key_heads)
    is_training = outputs.anchors is not None or outputs.remainders is not None or problem.options.dropout_threshold
    is_decoding = problem.rows <= _WARP_ROWS and not is_training
    has_room = 4 * heads * problem.rows * problem.keys <= _SCRATCH_BYTES
    return is_decoding and has_room and heads <= _MOST_HEADS and problem.keys_in_reach >= _FEWEST_KEYS


def plan_in_two(problem: Problem, outputs: Outputs, step: int) -> None:
    """kernels/attention/forward_in_two.cu explains it."""
    plan, keys = problem.plan, min(_LOGIT_KEYS, step)
    heads, global_heads = plan.batch * problem.key_heads, plan.global_batch * global_size(problem.key_heads)
    # Fewer columns make a step shorter, but more blocks then repeat its exponentials.
    has_idle_processors = global_heads * ceil_div(problem.value_dim, 16) <= H100_PROCESSORS
    columns = 16 if has_idle_processors or problem.dtype.itemsize == 4 else 32
    logits = plan.scratch((problem.key_heads, problem.rows, round_up(problem.keys, step)), jnp.float32)
    config = {"kWarps": 1, "kRows": _WARP_ROWS, "kKeys": keys, "kStep": step}
    splits = min(ceil_div(problem.keys_in_reach, step), _LOGIT_WARPS // (global_heads * step // keys))
    problem.launch(
        "forward_in_two.cu:AttentionLogits",
        config,
        {"logits": logits, "splits": splits, "heads": heads},
        blocks=heads * (step // keys * splits),
    )
    problem.launch(
        "forward_in_two.cu:AttentionSumsInOrder",
        config | {"Out": outputs.out.dtype, "kUsedRows": problem.rows, "kColumns": columns, "kRunners": _RUNNERS},
        {"logits": logits, "results": problem.each_batched(**outputs._asdict())},
        blocks=heads * ceil_div(problem.value_dim, columns),
    )
