"""The passes of the cross-entropy, which the head uses too. kernels/softmax/cross_entropy.cu has the formulas."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from oajax import reference
from oajax._ops import checks
from oajax._ops.sizes import next_power_of_two
from oajax._ops.softmax.plans import FINISH, MEASURE, LinePlan
from oajax._runtime import Buffer, LaunchPlan, Pass, ceil_div
from oajax.reference._arrays import rounded_like
from oajax.reference.softmaxes import capped, is_class, shifted_exponentials, tempered, without_residue

MOMENTS = 6
"""The floats in kernels/softmax/moments.cuh."""
_THREADS, _WARP = 256, 32


@dataclasses.dataclass(frozen=True)
class LossOptions:
    softcap: float | None = None
    z_loss: float = 0.0
    label_smoothing: float = 0.0
    return_entropy: bool = False

    @classmethod
    def checked(cls, softcap: Any, z_loss: Any, label_smoothing: Any, return_entropy: Any) -> "LossOptions":
        z_loss = checks.non_negative("z_loss", z_loss)
        label_smoothing = checks.number("label_smoothing", label_smoothing)
        if not 0 <= label_smoothing <= 1:
            raise ValueError(f"label_smoothing must be in [0, 1], got {label_smoothing}")
        return cls(checks.softcap(softcap), z_loss, label_smoothing, checks.flag("return_entropy", return_entropy))


class Measured(NamedTuple):
    """Of each line. What the options do not need is None."""

    loss: Any
    entropy: Any
    summary: Any  # as in kernels/softmax/summary.cuh
    slopes: Any  # of the loss and of the entropy, in the temperature

    def dtemperature(self, dloss: Array, dentropy: Array | None) -> Array:
        """An ignored line has slopes of 0, and its cotangents may be anything."""
        pairs = zip((dloss, dentropy), jnp.unstack(self.slopes, axis=-1), strict=True)
        return sum(jnp.where((slope == 0) & ~jnp.isfinite(x), 0, x) * slope for x, slope in pairs if x is not None)  # type: ignore[return-value]


@dataclasses.dataclass(frozen=True)
class LossPass(Pass):
    options: LossOptions
    padding: int = 0
    """A line ends in this many logits of -inf, which are no classes.

    For a shard of a vocabulary, `Backward` gets a negative number, since the classes go on past the line's end.
    """

    def members(self, temperature: Buffer | None) -> dict[str, Any]:
        """Of the kernels' `LossOptions`."""
        options = self.options
        given = {"softcap": options.softcap, "z_loss": options.z_loss, "smoothing": options.label_smoothing}
        members: dict[str, Any] = {name: value for name, value in given.items() if value}
        members |= {f"has_{name}": True for name in members}
        members["has_temperature"] = temperature is not None
        members["has_moments"] = temperature is not None or options.return_entropy
        return members | {"padding": self.padding or None}

    def arguments(self, plan: LaunchPlan, logits: Buffer, labels: Buffer, temperature: Buffer | None) -> dict[str, Any]:
        arrays = plan.each_batched(x=logits, labels=labels, temperature=temperature)
        return arrays | {"options": self.members(temperature)}


class Forward(LossPass):
    name = "softmax_cross_entropy"

    def fallback(self, logits: Array, label: Array, temperature: Array | None) -> Measured:
        classes, options = len(logits) - self.padding, self.options
        logits, temperature = _unless_ignored((logits[:classes], temperature), label, classes)
        _, shift, total = shifted_exponentials(tempered(capped(logits, options.softcap), temperature))

        def results(temperature: Any) -> tuple[Array, Array]:
            given = vars(options) | {"temperature": temperature, "return_entropy": True}
            return reference.softmax_cross_entropy(logits, label, **given)

        if temperature is None:
            (loss, entropy), slopes = results(1), None
        else:
            (loss, entropy), pair = jax.jvp(results, (temperature,), (jnp.ones_like(temperature),))
            slopes = jnp.stack(pair)
        return Measured(loss, entropy if options.return_entropy else None, jnp.concatenate([shift, total]), slopes)

    def plan(
        self, plan: LaunchPlan, results: Measured, logits: Buffer, labels: Buffer, temperature: Buffer | None
    ) -> None:
        lines = LinePlan(plan, [logits], logits.core[0], inner=False, whole=False, is_invariant=plan.is_invariant)
        parts = plan.scratch((lines.splits, MOMENTS), jnp.float32)
        arguments = self.arguments(plan, logits, labels, temperature) | {"parts": parts}
        lines.launch("softmax/cross_entropy.cu:CrossEntropyMeasure", MEASURE, {}, arguments)
        self.plan_join(plan, results, logits, arguments, plan.batch)

    @staticmethod
    def plan_join(plan: LaunchPlan, results: Measured, logits: Buffer, arguments: dict[str, Any], lines: Any) -> None:
        splits = arguments["parts"].shape[-2]
        lanes = min(next_power_of_two(splits), _WARP)
        written = {"loss": results.loss, "entropy": results.entropy, "summaries": results.summary}
        shape = {"batches": lines, "length": logits.shape[-1], "splits": splits}
        plan.launch(
            "softmax/cross_entropy.cu:CrossEntropyLoss",
            {"T": logits.dtype, "kThreads": _THREADS, "kLanes": lanes},
            arguments | written | {"slopes": results.slopes, "shape": shape},
            blocks=ceil_div(lines * lanes, _THREADS),
        )


@dataclasses.dataclass(frozen=True)
class Backward(LossPass):
    name = "softmax_cross_entropy's gradient"
    overwrites_logits: bool = False
    skips_ignored: bool = False  # Their lines may then hold anything.

    def fallback(self, logits: Array, label: Array, *of_line: Any) -> Array:
        classes, options = len(logits) - self.padding, self.options
        logits, temperature, (shift, total), entropy, dloss, dentropy = _unless_ignored(
            (logits, *of_line), label, classes
        )
        wide, smoothing = capped(logits, options.softcap), rounded_like(options.label_smoothing, logits.dtype)
        shifted = without_residue(tempered(wide, temperature), shift)
        probabilities = jnp.exp(shifted) / total
        growth = 1 + 2 * options.z_loss * (shift + jnp.log(total)) if options.z_loss else 1
        is_label = (jnp.arange(len(logits), dtype=label.dtype) == label).astype(wide.dtype)
        gradient = dloss * (probabilities * growth - ((1 - smoothing) * is_label + smoothing / max(classes, 1)))
        if dentropy is not None:
            surprise = jnp.log(total) - jnp.where(shifted == -jnp.inf, 0, shifted)
            gradient += dentropy * probabilities * (surprise - entropy)
        if options.softcap is not None:
            gradient *= 1 - jnp.square(wide / options.softcap)
        gradient = gradient if temperature is None else gradient / temperature
        return jnp.where(is_class(label, classes), gradient, 0).astype(logits.dtype)

    def plan(
        self, plan: LaunchPlan, dx: Buffer, logits: Buffer, labels: Buffer, temperature: Buffer | None, *of_line: Any
    ) -> None:
        if self.overwrites_logits:
            plan.overwrite(logits, dx)
        arrays = dict(zip(("summaries", "entropy", "dloss", "dentropy"), of_line, strict=True))
        arguments = self.arguments(plan, logits, labels, temperature) | plan.each_batched(dx=dx, **arrays)
        arguments["skips_ignored"] = self.skips_ignored
        LinePlan(plan, [logits], logits.core[0], inner=False, whole=False).launch(
            "softmax/cross_entropy.cu:CrossEntropyBackward", FINISH, {"kInPlace": self.overwrites_logits}, arguments
        )


def _unless_ignored(arrays: Any, label: Array, classes: int) -> Any:
    """An ignored line may hold anything, and a derivative would multiply that by 0."""
    return jax.tree.map(lambda x: jnp.where(is_class(label, classes), x, 1), arrays)
