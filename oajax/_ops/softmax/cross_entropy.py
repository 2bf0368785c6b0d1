"""Softmax cross-entropy with integer labels."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike

from oajax import reference
from oajax._ops import checks
from oajax._ops.softmax.plans import FINISH, FORWARD, RESIDUAL_NAME, LinePlan
from oajax._runtime import (
    Buffer,
    Implementation,
    Kernel,
    LaunchPlan,
    Target,
    align,
    call,
    ceil_div,
    differentiable,
)
from oajax.reference._arrays import accumulator, clip_to_int32
from oajax.reference.softmaxes import shifted_exponentials

_THREADS = 256


def softmax_cross_entropy(logits: ArrayLike, labels: ArrayLike, *, implementation: Implementation = None) -> Array:
    """`-log_softmax(logits)[label]` for each row. It stores neither a float32 copy nor the probabilities.

    Args:
        logits: `[..., V]`.
        labels: Integers `[...]`. One outside `[0, V)`, such as -100, gives loss 0 and gradient 0.
        implementation: As for `softmax`.

    Returns:
        float32 `[...]`.
    """
    target = checks.target("softmax_cross_entropy", implementation)
    logits, labels = checks.array("logits", logits, "float"), checks.array("labels", labels, "integer")
    checks.rank("logits", logits, "V")
    checks.indexable("the number of classes V", logits.shape[-1])
    checks.shape("labels", labels, "...", logits.shape[:-1])
    if implementation == "xla":
        return reference.softmax_cross_entropy(logits, labels)
    return _cross_entropy(target, *align(labels.ndim, (logits, clip_to_int32(labels))))


@dataclasses.dataclass(frozen=True)
class Forward(Kernel):
    """Gives the loss, and the line's `Summary` of kernels/softmax/summary.cuh."""

    name = "softmax_cross_entropy"

    def twin(self, logits: Array, label: Array) -> tuple[Array, Array]:
        _, shift, total = shifted_exponentials(logits.astype(accumulator(logits.dtype)))
        return reference.softmax_cross_entropy(logits, label), jnp.concatenate([shift, total])

    def plan(self, plan: LaunchPlan, results: tuple[Buffer, Buffer], logits: Buffer, labels: Buffer) -> None:
        (loss, summaries), x, (length,) = results, {"x": plan.batched(logits)}, logits.core
        lines = LinePlan(plan, [logits], length, inner=False, whole=False, is_invariant=plan.is_invariant)
        lines.measure(FORWARD, {}, x, summaries)
        plan.launch(
            "softmax/cross_entropy.cu:CrossEntropyLoss",
            {"T": logits.dtype, "kThreads": _THREADS},
            x
            | {
                "labels": plan.batched(labels),
                "summaries": summaries,
                "loss": loss,
                "lines": plan.batch,
                "length": length,
            },
            blocks=ceil_div(plan.batch, _THREADS),
        )


@dataclasses.dataclass(frozen=True)
class Backward(Kernel):
    name = "softmax_cross_entropy's gradient"

    def twin(self, logits: Array, label: Array, summary: Array, dloss: Array) -> Array:
        counts, is_label = (label >= 0) & (label < len(logits)), jnp.arange(len(logits), dtype=label.dtype) == label
        probabilities = jnp.exp(logits.astype(summary.dtype) - summary[0]) / summary[1]
        return jnp.where(counts, dloss * (probabilities - is_label.astype(summary.dtype)), 0).astype(logits.dtype)

    def plan(
        self, plan: LaunchPlan, dx: Buffer, logits: Buffer, labels: Buffer, summaries: Buffer, dloss: Buffer
    ) -> None:
        LinePlan(plan, [logits], logits.core[0], inner=False, whole=False).launch(
            "softmax/cross_entropy.cu:CrossEntropyBackward",
            FINISH,
            {},
            plan.each_batched(x=logits, labels=labels, summaries=summaries, dloss=dloss, dx=dx),
        )


def _forward(target: Target, logits: Array, labels: Array) -> tuple[Array, Any]:
    loss, summaries = (checkpoint_name(x, RESIDUAL_NAME) for x in call(Forward(), target, labels.ndim, logits, labels))
    return loss, (logits, labels, summaries)


def _backward(target: Target, saved: Any, dloss: Array) -> tuple[Array, None]:
    return call(Backward(), target, dloss.ndim, *saved, dloss), None


_cross_entropy = differentiable(_forward, _backward, static=1)
