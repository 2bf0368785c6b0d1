"""Softmax and masked softmax."""

import functools
import numbers
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike

from oajax import reference
from oajax._ops import checks
from oajax._ops.softmax.kernels import Backward, Forward, MaskedBackward, MaskedForward
from oajax._ops.sums import sum_to
from oajax._runtime import Implementation, Target, align, call, current_target
from oajax.reference._arrays import accumulator, as_inexact

RESIDUAL_NAME = "oajax_softmax"


def softmax(x: ArrayLike, axis: int = -1, *, implementation: Implementation = None) -> Array:
    """`exp(x) / Σ exp(x)` along one axis, like `jax.nn.softmax`.

    No axis needs a transpose, and the backward pass keeps only the output. Sums are float32 for 16-bit
    inputs too. A row of -inf gives NaN, as in JAX; `masked_softmax` gives 0.

    Args:
        x: Any shape. Integers become floats.
        axis: The axis that sums to 1.
        implementation: None for the kernels where there is an NVIDIA GPU, "cuda" to insist on them,
            or "xla" for jnp, which also allows forward-mode derivatives.
    """
    target = current_target(implementation)
    x = as_inexact(checks.array("x", x, "float", "integer", "bool"))
    if not isinstance(axis, numbers.Integral):
        raise TypeError(f"axis must be an int, got {axis!r}")
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(f"axis must be in [{-x.ndim}, {x.ndim}) for x of shape {x.shape}, got {axis}")
    if implementation == "xla":
        return reference.softmax(x, axis)
    return _softmax(target, int(axis) % x.ndim, x)


def masked_softmax(
    scores: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike = 1.0,
    is_causal: bool = False,
    implementation: Implementation = None,
) -> Array:
    """`softmax(scale * scores + mask)` over the last axis.

    Hidden columns get exactly 0. A row with nothing visible is all 0, and has zero gradient.

    Args:
        scores: `[..., T, S]`.
        mask: Broadcasts to the scores without being expanded. A float mask is added, and is
            differentiable. A bool mask keeps where it is true.
        scale: A Python number is fused into the kernel. An array costs one more pass, and is differentiable.
        is_causal: Column j is visible to row i when j ≤ i.
        implementation: As for `softmax`.
    """
    target = current_target(implementation)
    scores = as_inexact(checks.array("scores", scores, "float", "integer"))
    checks.rank("scores", scores, "T, S")
    if mask is not None:
        mask = checks.array("mask", mask, "float", "bool")
        mask = checks.broadcastable("mask", mask, "..., T, S", scores.shape)
    factor, is_causal = checks.scalar("scale", scale), checks.flag("is_causal", is_causal)
    if implementation == "xla":
        return reference.masked_softmax(scores, mask, scale=factor, is_causal=is_causal)
    dtype = scores.dtype
    if not isinstance(factor, float):
        scores, factor = scores.astype(accumulator(dtype)) * factor.astype(accumulator(dtype)), 1.0
    kernel = MaskedForward(factor, is_causal)
    return _masked_softmax(kernel, target, *align(scores.ndim - 2, (scores, mask))).astype(dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _softmax(target: Target, axis: int, x: Array) -> Array:
    return call(Forward(), target, axis, x)


def _softmax_forward(target: Target, axis: int, x: Array) -> tuple[Array, Array]:
    y = checkpoint_name(call(Forward(), target, axis, x), RESIDUAL_NAME)
    return y, y


def _softmax_backward(target: Target, axis: int, y: Array, dy: Array) -> tuple[Array]:
    return (call(Backward(), target, axis, y, dy),)


_softmax.defvjp(_softmax_forward, _softmax_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _masked_softmax(kernel: MaskedForward, target: Target, scores: Array, mask: Array | None) -> Array:
    return call(kernel, target, scores.ndim - 2, scores, mask)


def _masked_forward(kernel: MaskedForward, target: Target, scores: Array, mask: Array | None) -> tuple[Array, Any]:
    y = checkpoint_name(call(kernel, target, scores.ndim - 2, scores, mask), RESIDUAL_NAME)
    return y, (y, None if mask is None or mask.dtype == jnp.bool_ else mask)


def _masked_backward(kernel: MaskedForward, target: Target, saved: Any, dy: Array) -> tuple[Array, Array | None]:
    y, mask = saved
    backward = MaskedBackward(kernel.scale, kernel.is_causal, with_dots=mask is not None)
    dscores, dots = call(backward, target, y.ndim - 2, y, dy)
    if mask is None:
        return dscores, None
    # XLA fuses this into the sum, so the gradient of a broadcast mask is never expanded either.
    return dscores, sum_to(y.astype(dots.dtype) * (dy.astype(dots.dtype) - dots), mask)


_masked_softmax.defvjp(_masked_forward, _masked_backward)
