"""Softmax cross-entropy with integer labels."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from oajax import reference
from oajax._ops import checks
from oajax._ops.residuals import Residual
from oajax._ops.softmax.plans import FINISH, FORWARD, WHOLE, LinePlan
from oajax._runtime import Buffer, Implementation, LaunchPlan, Pass, Target, align, call, ceil_div, differentiable
from oajax.reference._arrays import clip_to_int32, rounded_like
from oajax.reference.softmaxes import capped, is_class, shifted_exponentials

_THREADS = 256


def softmax_cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    softcap: float | None = None,
    z_loss: float = 0.0,
    label_smoothing: float = 0.0,
    implementation: Implementation = None,
) -> Array:
    """`-log_softmax(logits)[label]` for each row. It stores neither a float32 copy nor the probabilities.

    With all options, the loss is `lse(l) - (1 - s) l[label] - s mean(l) + z_loss lse(l)²`, where l are the capped
    logits, lse is their log-sum-exp and s is the smoothing.

    Args:
        logits: `[..., V]`.
        labels: Integers `[...]`. One outside `[0, V)`, such as -100, gives loss 0 and gradient 0.
        softcap: A positive number. The logits become `softcap * tanh(logits / softcap)`.
        z_loss: A number that is not negative.
        label_smoothing: A number in `[0, 1]`.
        implementation: As for `softmax`.

    Returns:
        float32 `[...]`.
    """
    target = checks.target("softmax_cross_entropy", implementation)
    logits, labels = checks.array("logits", logits, "float"), checks.array("labels", labels, "integer")
    checks.rank("logits", logits, "V")
    checks.indexable("the number of classes V", logits.shape[-1])
    checks.shape("labels", labels, "...", logits.shape[:-1])
    options = LossOptions.checked(softcap, z_loss, label_smoothing)
    if implementation == "xla":
        return reference.softmax_cross_entropy(logits, labels, **vars(options))
    return _cross_entropy(options, target, *align(labels.ndim, (logits, clip_to_int32(labels))))


@dataclasses.dataclass(frozen=True)
class LossOptions:
    softcap: float | None = None
    z_loss: float = 0.0
    label_smoothing: float = 0.0

    @classmethod
    def checked(cls, softcap: Any, z_loss: Any, label_smoothing: Any) -> "LossOptions":
        z_loss = checks.non_negative("z_loss", z_loss)
        label_smoothing = checks.number("label_smoothing", label_smoothing)
        if not 0 <= label_smoothing <= 1:
            raise ValueError(f"label_smoothing must be in [0, 1], got {label_smoothing}")
        return cls(checks.softcap(softcap), z_loss, label_smoothing)


@dataclasses.dataclass(frozen=True)
class _Pass(Pass):
    options: LossOptions
    padding: int = 0  # A line ends in this many logits of -inf, which are no classes. No label points at them.

    @property
    def members(self) -> dict[str, Any]:
        """Of the kernels' `LossOptions`. Without any option, a logit of -inf counts for nothing as it is."""
        options = self.options
        given = {"softcap": options.softcap, "z_loss": options.z_loss, "smoothing": options.label_smoothing}
        members: dict[str, Any] = {name: value for name, value in given.items() if value}
        members |= {f"has_{name}": True for name in members}
        return members | {"padding": self.padding} if members and self.padding else members

    @staticmethod
    def _unless_ignored(x: Array, label: Array, classes: int) -> Array:
        """An ignored line may hold anything, and a derivative would multiply that by 0."""
        return jnp.where(is_class(label, classes), x, 1)


class Forward(_Pass):
    """Gives the loss, and the line's `Summary` of kernels/softmax/summary.cuh."""

    name = "softmax_cross_entropy"

    def fallback(self, logits: Array, label: Array) -> tuple[Array, Array]:
        logits = self._unless_ignored(logits[: len(logits) - self.padding], label, len(logits) - self.padding)
        _, shift, total = shifted_exponentials(capped(logits, self.options.softcap))
        return reference.softmax_cross_entropy(logits, label, **vars(self.options)), jnp.concatenate([shift, total])

    def plan(self, plan: LaunchPlan, results: tuple[Buffer, Buffer], logits: Buffer, labels: Buffer) -> None:
        (loss, summaries), (length,) = results, logits.core
        lines = LinePlan(plan, [logits], length, inner=False, whole=False, is_invariant=plan.is_invariant)
        arguments = plan.each_batched(x=logits, labels=labels) | {"options": self.members}
        measures = {"summaries": summaries}
        if self.options.label_smoothing:
            measures["means"] = plan.scratch((2,), jnp.float32)
        if self.options.softcap or self.options.label_smoothing:
            lines.measure("softmax/cross_entropy.cu:CrossEntropyMeasure", {}, arguments, **measures)
        else:
            lines.measure(FORWARD, {}, plan.each_batched(x=logits), **measures)
        plan.launch(
            "softmax/cross_entropy.cu:CrossEntropyLoss",
            {"T": logits.dtype, "kThreads": _THREADS},
            arguments | measures | {"loss": loss, "shape": {"batches": plan.batch, "length": length}},
            blocks=ceil_div(plan.batch, _THREADS),
        )


@dataclasses.dataclass(frozen=True)
class Backward(_Pass):
    name = "softmax_cross_entropy's gradient"
    overwrites_logits: bool = False

    def fallback(self, logits: Array, label: Array, summary: Array, dloss: Array) -> Array:
        classes = len(logits) - self.padding
        logits, (shift, total) = (self._unless_ignored(x, label, classes) for x in (logits, summary))
        softcap, z_loss, smoothing = dataclasses.astuple(self.options)
        wide, smoothing = capped(logits, softcap), rounded_like(smoothing, logits.dtype)
        growth = 1 + 2 * z_loss * (shift + jnp.log(total)) if z_loss else 1
        is_label = (jnp.arange(len(logits), dtype=label.dtype) == label).astype(wide.dtype)
        gradient = jnp.exp(wide - shift) / total * growth - ((1 - smoothing) * is_label + smoothing / max(classes, 1))
        if softcap is not None:
            gradient *= 1 - jnp.square(wide / softcap)
        return jnp.where(is_class(label, classes), dloss * gradient, 0).astype(logits.dtype)

    def plan(
        self, plan: LaunchPlan, dx: Buffer, logits: Buffer, labels: Buffer, summaries: Buffer, dloss: Buffer
    ) -> None:
        if self.overwrites_logits:
            plan.overwrite(logits, dx)
        arrays = plan.each_batched(x=logits, labels=labels, summaries=summaries, dloss=dloss, dx=dx)
        config = {"kInPlace": self.overwrites_logits}
        LinePlan(plan, [logits], logits.core[0], inner=False, whole=False).launch(
            "softmax/cross_entropy.cu:CrossEntropyBackward", FINISH, config, arrays | {"options": self.members}
        )


class ForwardAndBackward(_Pass):
    """Gives the loss and the gradient, which overwrites the logits. It reads them once where a line fits on chip."""

    name = "softmax_cross_entropy and its gradient"

    @property
    def _passes(self) -> tuple[Forward, Backward]:
        return Forward(self.options, self.padding), Backward(self.options, self.padding, overwrites_logits=True)

    def fallback(self, logits: Array, label: Array, dloss: Array) -> tuple[Array, Array]:
        forward, backward = self._passes
        loss, summary = forward.fallback(logits, label)
        return loss, backward.fallback(logits, label, summary, dloss)

    def plan(
        self, plan: LaunchPlan, results: tuple[Buffer, Buffer], logits: Buffer, labels: Buffer, dloss: Buffer
    ) -> None:
        (loss, dx), (forward, backward) = results, self._passes
        lines = LinePlan(plan, [logits], logits.core[0], inner=False)
        # Inside `batch_invariant`, the loss must have the bits that it has without a gradient.
        if lines.are_whole_on_any_device and not plan.is_invariant:
            plan.overwrite(logits, dx)
            arrays = plan.each_batched(x=logits, labels=labels, dloss=dloss, dx=dx)
            arguments = arrays | {"loss": loss, "options": self.members}
            lines.launch("softmax/cross_entropy.cu:CrossEntropyAndGradient", WHOLE, {"kInPlace": True}, arguments)
        else:
            summaries = plan.scratch((2,), jnp.float32)
            forward.plan(plan, (loss, summaries), logits, labels)
            backward.plan(plan, dx, logits, labels, summaries, dloss)


def _forward(options: LossOptions, target: Target, logits: Array, labels: Array) -> tuple[Array, Any]:
    loss, summaries = Residual.SOFTMAX.tag(call(Forward(options), target, labels.ndim, logits, labels))
    return loss, (logits, labels, summaries)


def _backward(options: LossOptions, target: Target, saved: Any, dloss: Array) -> tuple[Array, None]:
    return call(Backward(options), target, dloss.ndim, *saved, dloss), None


_cross_entropy = differentiable(_forward, _backward, static=2)
