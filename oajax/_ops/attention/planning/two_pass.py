"""Decoding of a few long sequences inside `batch_invariant`.

kernels/attention/portable/forward_two_pass.cu explains it.
"""

import dataclasses
from typing import Self

import jax.numpy as jnp

from oajax._ops.attention.planning.documents import must_follow_documents
from oajax._ops.attention.planning.problem import ForwardAlgorithm, Problem
from oajax._ops.sizes import round_up
from oajax._runtime import ceil_div

WARP_ROWS = 16
RUNNERS = 7  # Each warp of the relay takes two of the 15 named barriers.
_LOGIT_KEYS = 32
_FIRST_PASS = "portable/forward_two_pass.cu:AttentionTwoPassLogits"
_SECOND_PASS = "portable/forward_two_pass.cu:AttentionTwoPassOutput"


@dataclasses.dataclass(frozen=True)
class TwoPassForward(ForwardAlgorithm):
    step: int
    keys: int  # of a warp of the first pass
    splits: int  # of the first pass, which adds nothing up
    columns: int  # of a block of the second

    @classmethod
    def unsupported(cls, problem: Problem) -> str | None:
        outputs = problem.outputs
        if problem.fixed_step is None:
            return "it needs a fixed step"
        if problem.rows > WARP_ROWS or outputs.anchors or outputs.remainders or problem.options.dropout_threshold:
            return "it only decodes"
        if must_follow_documents(problem):
            return "its steps cannot start where a document does"
        logit_bytes = 4 * problem.global_key_heads_in_batch * problem.rows * problem.keys
        return "the logits pass its scratch" if logit_bytes > problem.tuning.two_pass_bytes else None

    @classmethod
    def configure(cls, problem: Problem) -> Self:
        step, heads, tuning = problem.fixed_step, problem.global_key_heads_in_batch, problem.tuning
        assert step is not None
        keys = min(_LOGIT_KEYS, step)
        splits = min(ceil_div(problem.keys_in_reach, step), 4 * tuning.resident_warps // (heads * step // keys))
        # Fewer columns make a step shorter, but more blocks then repeat its exponentials.
        has_idle_sms = heads * ceil_div(problem.value_dim, 16) <= tuning.sms
        return cls(step, keys, max(splits, 1), columns=16 if has_idle_sms or problem.dtype.itemsize == 4 else 32)

    def emit(self, problem: Problem) -> None:
        plan, outputs = problem.plan, problem.outputs
        heads = plan.batch * problem.key_heads
        logits = plan.scratch((problem.key_heads, problem.rows, round_up(problem.keys, self.step)), jnp.float32)
        config = {"kWarps": 1, "kRows": WARP_ROWS, "kKeys": self.keys, "kStep": self.step}
        arguments = {"logits": logits, "splits": self.splits, "heads": heads}
        problem.launch(_FIRST_PASS, config, arguments, blocks=heads * (self.step // self.keys * self.splits))

        config = config | {"Out": outputs.out.dtype, "kUsedRows": problem.rows}
        config |= {"kColumns": self.columns, "kRunners": RUNNERS}
        arguments = {"logits": logits, "results": problem.each_batched(**outputs._asdict())}
        problem.launch(_SECOND_PASS, config, arguments, blocks=heads * ceil_div(problem.value_dim, self.columns))
