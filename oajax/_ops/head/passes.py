"""The head's passes. Each scans over chunks of tokens, with XLA's GEMMs around the cross-entropy kernels.

Losses for each token get their cotangents later, so their backward pass computes the logits again: four GEMMs in
all. A sum has one cotangent for all tokens. Its forward pass makes both gradients, and its backward pass only scales
them: three GEMMs.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import Precision

from oajax import reference
from oajax._ops.head import float16
from oajax._ops.head.chunks import Chunks
from oajax._ops.linear import linear_on
from oajax._ops.residuals import Residual
from oajax._ops.rounding import rounded_if
from oajax._ops.softmax.cross_entropy import Backward, Forward, ForwardAndBackward, LossOptions
from oajax._runtime import Target, call, differentiable, push_through
from oajax._runtime.differentiable import without_zeros
from oajax._runtime.primitive import NO_KERNEL, jnp_scope
from oajax.reference._arrays import accumulator

_ALIGNMENT = 64  # XLA would pad a width that is no multiple of 8 for each chunk, and cut the logits out again.


@dataclasses.dataclass(frozen=True)
class Head:
    """Its methods take `x [..., D]`, `weight [D, V]`, and `labels [...]`, which are classes or -1."""

    options: LossOptions
    precision: Precision
    target: Target
    chunks: Chunks
    classes: int
    rounds: bool  # float32 factors to bfloat16. The logits stay float32.

    def in_jnp(self, x: Array, weight: Array, labels: Array, dtype: Any = None) -> Array:
        """The losses under ordinary autodiff. `dtype` is that of the products, if x is wider."""
        dtype = dtype or x.dtype
        wide, options = weight.astype(accumulator(dtype)), vars(self.options)

        def step(x: Array, labels: Array) -> Array:
            if self.rounds:
                x, matrix = rounded_if(self.rounds, (_without_ignored(x, labels), wide))
                logits = reference.linear(x, matrix, self.precision, dtype)
                return reference.softmax_cross_entropy(logits, labels, **options)
            if dtype != jnp.float16:
                return reference.linear_cross_entropy(
                    x.astype(dtype), wide, labels, precision=self.precision, **options
                )
            factors = _without_ignored(x, labels).astype(wide.dtype), float16.rounded(wide)
            logits = float16.rounded(reference.linear(*factors, self.precision))
            return reference.softmax_cross_entropy(logits, labels, **options)

        return self.chunks.scan(step, x, labels)

    def losses(self, x: Array, weight: Array, labels: Array) -> tuple[Array, Array]:
        """And the summaries of the logits."""
        matrix = self._matrix(weight, x.dtype)

        def step(x: Array, labels: Array) -> tuple[Array, Array]:
            return call(Forward(self.options, self._padding), self.target, labels.ndim, self._logits(x, matrix), labels)

        return self.chunks.scan(step, _without_ignored(x, labels), labels)

    def gradients(
        self, x: Array, weight: Array, labels: Array, dloss: Array, summaries: Array | None = None
    ) -> tuple[Any, Array, Array]:
        """The losses unless their `summaries` are known, and both gradients in at least float32."""
        matrix, wide = self._matrix(weight, x.dtype), accumulator(x.dtype)

        def contract(spec: str, left: Array, right: Array) -> Array:
            factors = rounded_if(self.rounds, (left, right))
            return jnp.einsum(spec, *factors, precision=self.precision, preferred_element_type=wide)

        def step(x: Array, labels: Array, dloss: Array, known: Array | None, x_scales: Array | None = None) -> Any:
            losses, dlogits = self._differentiate(self._logits(x, matrix), labels, dloss, known)
            if x_scales is not None:
                x = (x.astype(wide) * x_scales[..., None]).astype(x.dtype)
            return contract("...d,...v->dv", x, dlogits), (losses, contract("...v,dv->...d", dlogits, matrix))

        x = _without_ignored(x, labels)
        if x.dtype != jnp.float16:
            dweight, (losses, dx) = self.chunks.scan_and_sum(step, x, labels, dloss, summaries)
            return losses, dx, dweight[:, : self.classes]
        scales = float16.loss_scales(self.options, x, matrix, dloss)
        of_tokens = (x, labels, dloss * scales.of_dloss, summaries, scales.of_x)
        dweight, (losses, dx) = self.chunks.scan_and_sum(step, *of_tokens)
        return losses, dx * scales.of_dx[..., None], dweight[:, : self.classes] * scales.of_dweight

    @property
    def _padding(self) -> int:
        """There is none inside `batch_invariant`, so that the losses have the bits of the two plain calls."""
        is_aligned = not isinstance(self.classes, int) or self.classes % 8 == 0
        return 0 if is_aligned or self.target.is_invariant else -self.classes % _ALIGNMENT

    def _matrix(self, weight: Array, dtype: Any) -> Array:
        return jnp.pad(rounded_if(self.rounds, weight.astype(dtype)), ((0, 0), (0, self._padding)))

    def _logits(self, x: Array, matrix: Array) -> Array:
        rows = rounded_if(self.rounds, x)
        if self.target.is_invariant:
            return linear_on(self.target, rows, matrix, self.precision, x.dtype)
        logits = jnp.einsum("...d,dv->...v", rows, matrix, precision=self.precision, preferred_element_type=x.dtype)
        return logits.at[..., self.classes :].set(-jnp.inf) if self._padding else logits

    def _differentiate(self, logits: Array, labels: Array, dloss: Array, summaries: Array | None) -> tuple[Any, Array]:
        if summaries is None:
            both = ForwardAndBackward(self.options, self._padding)
            return call(both, self.target, labels.ndim, logits, labels, dloss)
        backward = Backward(self.options, self._padding, overwrites_logits=True)
        return None, call(backward, self.target, labels.ndim, logits, labels, summaries, dloss)


def _without_ignored(x: Array, labels: Array) -> Array:
    """A NaN in an ignored token would otherwise reach the weight's gradient."""
    return jnp.where(labels[..., None] >= 0, x, 0)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _gradients(head: Head, *operands: Any) -> Any:
    return head.gradients(*operands)


def _second_derivative(head: Head, primals: Any, tangents: Any) -> Any:
    """That of `Head.gradients` itself would save all the logits, and in float16 its tangents would have no scale."""
    (x, weight, labels, dloss, summaries), (of_x, of_weight, _, of_dloss, _) = primals, without_zeros(tangents)
    results = _gradients(head, *primals)

    def in_jnp(*varied: Array) -> Any:
        factors = (array.astype(accumulator(x.dtype)) for array in varied[:2])
        losses, pull = jax.vjp(functools.partial(head.in_jnp, labels=labels, dtype=x.dtype), *factors)
        return losses if summaries is None else None, *pull(varied[2])

    with jnp_scope("linear_cross_entropy's second derivative", NO_KERNEL):
        return results, push_through(in_jnp, (x, weight, dloss), (of_x, of_weight, of_dloss))


_gradients.defjvp(_second_derivative, symbolic_zeros=True)


def _each_forward(head: Head, *operands: Array) -> tuple[Array, Any]:
    losses, summaries = Residual.SOFTMAX.tag(head.losses(*operands))
    return losses, (operands, summaries)


def _each_backward(head: Head, saved: Any, dloss: Array) -> Any:
    (x, weight, labels), summaries = saved
    _, dx, dweight = _gradients(head, x, weight, labels, dloss, summaries)
    return dx.astype(x.dtype), dweight.astype(weight.dtype), None


def _each_tangent(head: Head, saved: Any, *tangents: Array | None) -> Array:
    with jnp_scope("linear_cross_entropy's tangent", NO_KERNEL):
        return push_through(head.in_jnp, saved[0], tangents)


def _total(head: Head, _dtypes: Any, *operands: Array) -> Array:
    return head.losses(*operands)[0].sum()


def _total_forward(head: Head, _dtypes: Any, x: Array, weight: Array, labels: Array) -> Any:
    dloss = jnp.ones_like(labels, accumulator(x.dtype))
    losses, *gradients = _gradients(head, x, weight, labels, dloss, None)
    return Residual.SOFTMAX.tag((losses.sum(), gradients))


def _total_backward(_head: Head, dtypes: Any, gradients: Any, dtotal: Array) -> Any:
    return *((x * dtotal).astype(dtype) for x, dtype in zip(gradients, dtypes, strict=True)), None


each_loss = differentiable(_each_forward, _each_backward, static=1, tangent=_each_tangent)
total_loss = differentiable(_total_forward, _total_backward, static=2, primal=_total)
