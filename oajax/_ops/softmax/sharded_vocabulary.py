"""Cross-entropy on a vocabulary that is sharded. Each device measures its own classes, and only those sums travel.

Logits come as the stack `[shards, ..., classes of a shard]`.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from oajax._ops.softmax.cross_entropy_passes import Backward, Forward, LossOptions, Measured
from oajax._runtime import Target, align, call
from oajax._runtime.shards import shard_count, shard_starts, stack_shards, unstack_shards
from oajax.reference.softmaxes import is_class

_CUT_OFF = -128  # as in kernels/softmax/moments.cuh


class _Sums(NamedTuple):
    """Of one shard of each line, where d is a logit less the shift."""

    shift: Array
    total: Array  # Σ e^d
    of_label: Array  # its d, if it lies here
    mean: Any = None  # of d
    expected: Any = None  # d under this shard's own softmax
    variance: Any = None  # likewise


def align_but_for_classes(logits: Array, *of_lines: Any) -> Any:
    """As `align` over the lines. Sharded classes stay where they are."""
    lines = logits.ndim - 1
    if shard_count(logits, -1) == 1:
        return align(lines, (logits, *of_lines))
    stack, *of_lines = align(1 + lines, (stack_shards(logits, -1), *jax.tree.map(lambda x: x[None], of_lines)))  # type: ignore[assignment]
    return unstack_shards(stack, lines), *jax.tree.map(lambda x: x[0], of_lines)


def options_of_a_shard(options: LossOptions, temperature: Array | None) -> LossOptions:
    return LossOptions(options.softcap, return_entropy=options.return_entropy or temperature is not None)


@dataclasses.dataclass(frozen=True)
class ShardedVocabulary:
    options: LossOptions
    target: Target
    starts: Array  # of the shards
    classes: int  # of a shard
    padding: int = 0  # after them, as in `LossPass`

    @classmethod
    def of(cls, options: LossOptions, target: Target, logits: Array) -> "ShardedVocabulary":
        return cls(options, target, shard_starts(logits, -1), logits.shape[-1] // shard_count(logits, -1))

    def own_labels(self, labels: Array, elsewhere: int = 0) -> Array:
        """`[shards, ...]`. Every shard must measure a line that is not ignored, so each gets a label."""
        own = labels[None] - self.starts.reshape(-1, *[1] * labels.ndim)
        return jnp.where(self._counts(labels)[None], jnp.where(is_class(own, self.classes), own, elsewhere), -1)

    def measure(self, logits: Array, labels: Array, temperature: Array | None) -> Measured:
        forward = Forward(options_of_a_shard(self.options, temperature), self.padding)
        return self.join(self._run(forward, logits, self.own_labels(labels), temperature), logits, labels, temperature)

    def join(self, own: Measured, logits: Array, labels: Array, temperature: Array | None) -> Measured:
        """From the stack of what each shard has measured."""
        counts, (shift, total) = self._counts(labels), jnp.unstack(own.summary, axis=-1)
        is_empty = total == 0  # All its logits are -inf.
        log_total = jnp.log(jnp.where(is_empty, 1, total))

        def less(x: Array, if_empty: float) -> Array:
            return jnp.where(is_empty, if_empty, log_total - x)

        sums = _Sums(jnp.where(is_empty, -jnp.inf, shift), total, less(own.loss, -jnp.inf))
        if self.options.label_smoothing:
            uniform = Forward(LossOptions(self.options.softcap, label_smoothing=1.0), self.padding)
            sums = sums._replace(
                mean=less(self._run(uniform, logits, self.own_labels(labels), temperature).loss, -jnp.inf)
            )
        if own.entropy is not None:
            sums = sums._replace(expected=less(own.entropy, 0))
        if temperature is not None:
            sums = sums._replace(variance=jnp.where(is_empty, 0, own.slopes[..., 1] * temperature[None]))

        leaves, structure = jax.tree.flatten(sums)
        packed = jnp.where(counts[..., None, None], jnp.moveaxis(jnp.stack(leaves, -1), 0, -2), 1)
        sums = jax.tree.unflatten(structure, jnp.unstack(align(labels.ndim, packed), axis=-1))  # One gather serves all.
        whole = _join(self.options, sums, labels // self.classes, temperature)
        loss, entropy = jax.tree.map(lambda x: jnp.where(counts, x, 0), whole[:2])
        slopes = jax.tree.map(lambda x: jnp.where(counts[..., None], x, 0), whole.slopes)
        return Measured(loss, entropy, whole.summary, slopes)

    def dlogits(self, backward: Backward, logits: Array, labels: Array, *of_lines: Array | None) -> Array:
        """A shard is a line whose classes go on past its end. That is where the other shards' labels point."""
        backward = dataclasses.replace(backward, padding=logits.shape[-1] - len(self.starts) * self.classes)
        return self._run(backward, logits, self.own_labels(labels, elsewhere=self.classes), *of_lines)

    def _counts(self, labels: Array) -> Array:
        return is_class(labels, len(self.starts) * self.classes)

    def _run(self, op_pass: Forward | Backward, logits: Array, labels: Array, *of_lines: Array | None) -> Any:
        return call(op_pass, self.target, labels.ndim, logits, labels, *jax.tree.map(lambda x: x[None], of_lines))


def _join(options: LossOptions, sums: _Sums, owner: Array, temperature: Array | None) -> Measured:
    """The formulas of kernels/softmax/cross_entropy.cu, from sums `[..., shards]`."""
    peak = sums.shift.max(-1)
    shift = jax.lax.stop_gradient(jnp.where(peak == -jnp.inf, 0, peak))
    step = sums.shift - shift[..., None]
    near = jnp.maximum(step, _CUT_OFF)
    weights = jnp.exp(step) * sums.total
    total = _add_in_order(weights)
    log_total, smoothing = jnp.log(total), options.label_smoothing
    lse, shares = shift + log_total, weights / total[..., None]

    is_owner = jax.lax.broadcast_to_rank(jnp.arange(step.shape[-1], dtype=owner.dtype), step.ndim) == owner[..., None]
    of_target = _add_in_order(jnp.where(is_owner, sums.of_label + step, 0))
    if smoothing:  # A term of weight 0 is left out, because it may be infinite.
        mean = _add_in_order((sums.mean + step) / step.shape[-1])
        of_target = smoothing * mean + ((1 - smoothing) * of_target if smoothing < 1 else 0)
    loss = log_total - of_target + (options.z_loss * lse * lse if options.z_loss else 0)

    entropy = slopes = None
    if sums.expected is not None:
        expected = _add_in_order(shares * (sums.expected + near))
        entropy = log_total - expected if options.return_entropy else None
    if temperature is not None:
        variance = _add_in_order(shares * (sums.variance + (sums.expected + near - expected[..., None]) ** 2))
        of_z_loss = 2 * options.z_loss * lse * (shift + expected) if options.z_loss else 0
        slopes = jnp.stack([of_target - expected - of_z_loss, variance], -1) / temperature[..., None]
    return Measured(loss, entropy, jnp.stack([shift, total], -1), slopes)


def _add_in_order(terms: Array) -> Array:
    """Over the shards. The barrier keeps XLA from fusing a product into the sum in one program and not in another."""
    return functools.reduce(jnp.add, jnp.unstack(jax.lax.optimization_barrier(terms), axis=-1))
