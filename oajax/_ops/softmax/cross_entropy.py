"""Softmax cross-entropy with integer labels: its public function and its `custom_vjp`."""

from typing import Any

import jax
from jax import Array
from jax.typing import ArrayLike

from oajax import reference
from oajax._ops import checks
from oajax._ops.residuals import Residual
from oajax._ops.softmax.cross_entropy_passes import Backward, Forward, LossOptions
from oajax._ops.softmax.sharded_vocabulary import ShardedVocabulary, align_but_for_classes
from oajax._ops.sums import sum_to
from oajax._runtime import Implementation, Target, call, differentiable
from oajax._runtime.shards import shard_count, stack_shards, unstack_shards
from oajax.reference._arrays import accumulator, clip_to_int32


def softmax_cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    softcap: float | None = None,
    z_loss: float = 0.0,
    label_smoothing: float = 0.0,
    temperature: ArrayLike = 1.0,
    return_entropy: bool = False,
    implementation: Implementation = None,
) -> Any:
    """`-log_softmax(logits)[label]` for each row. It stores neither a float32 copy nor the probabilities.

    With all options, the loss is `lse(l) - (1 - s) l[label] - s mean(l) + z_loss lse(l)²`, where l are the logits after
    the cap and then the temperature, lse is their log-sum-exp and s is the smoothing.

    Args:
        logits: `[..., V]`.
        labels: Integers `[...]`. One outside `[0, V)`, such as -100, gives loss 0 and gradient 0.
        softcap: A positive number. The logits become `softcap * tanh(logits / softcap)`.
        z_loss: A number that is not negative.
        label_smoothing: A number in `[0, 1]`.
        temperature: It divides the logits, in float32. It is positive, broadcasts to `[...]`, and is differentiable.
            Where an array of temperatures is not positive, the results are NaN.
        return_entropy: Also return the entropy of `softmax(l)`. It is differentiable, and 0 for an ignored label.
        implementation: As for `softmax`.

    Returns:
        float32 `[...]`, or with `return_entropy` a pair of those.
    """
    target = checks.target("softmax_cross_entropy", implementation)
    logits, labels = checks.array("logits", logits, "float"), checks.array("labels", labels, "integer")
    checks.rank("logits", logits, "V")
    checks.indexable("the number of classes V", logits.shape[-1])
    checks.shape("labels", labels, "...", logits.shape[:-1])
    options = LossOptions.checked(softcap, z_loss, label_smoothing, return_entropy)
    temperatures = checks.temperature(temperature, labels.shape, accumulator(logits.dtype))
    logits, labels, temperatures = align_but_for_classes(logits, clip_to_int32(labels), temperatures)
    if implementation == "xla":
        given = 1 if temperatures is None else temperatures
        return reference.softmax_cross_entropy(logits, labels, temperature=given, **vars(options))
    results = _cross_entropy(options, target, logits, labels, temperatures)
    return results if options.return_entropy else results[0]


def _forward(options: LossOptions, target: Target, logits: Array, labels: Array, temperature: Array | None) -> Any:
    if shard_count(logits, -1) == 1:
        measured = call(Forward(options), target, labels.ndim, logits, labels, temperature)
    else:
        measured = ShardedVocabulary.of(options, target, logits).measure(stack_shards(logits, -1), labels, temperature)
    measured = Residual.SOFTMAX.tag(measured)
    return (measured.loss, measured.entropy), (logits, labels, temperature, measured._replace(loss=None))


def _backward(options: LossOptions, target: Target, saved: Any, cotangents: Any) -> Any:
    logits, labels, temperature, measured = saved
    of_lines = labels, temperature, measured.summary, measured.entropy, *cotangents
    if shard_count(logits, -1) == 1:
        dlogits = call(Backward(options), target, labels.ndim, logits, *of_lines)
    else:
        stack = ShardedVocabulary.of(options, target, logits).dlogits(
            Backward(options), stack_shards(logits, -1), *of_lines
        )
        dlogits = unstack_shards(stack, labels.ndim)
    return dlogits, None, jax.tree.map(lambda x: sum_to(measured.dtemperature(*cotangents), x), temperature)


_cross_entropy = differentiable(_forward, _backward, static=2)
