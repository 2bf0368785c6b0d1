"""The head's public function."""

from typing import Any, get_args

import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from oajax._ops import checks
from oajax._ops.head.chunks import Chunks
from oajax._ops.head.passes import Head, each_loss, total_loss
from oajax._ops.rounding import may_round, repays_rounding
from oajax._ops.softmax.cross_entropy import LossOptions
from oajax._ops.tensor_cores import resolve_precision
from oajax._runtime import Implementation, align, over_tokens
from oajax.reference._arrays import clip_to_int32
from oajax.reference.layers import Reduction, mean_over
from oajax.reference.softmaxes import is_class


def linear_cross_entropy(
    x: ArrayLike,
    weight: ArrayLike,
    labels: ArrayLike,
    *,
    reduction: Reduction = "none",
    softcap: float | None = None,
    z_loss: float = 0.0,
    label_smoothing: float = 0.0,
    precision: PrecisionLike = None,
    implementation: Implementation = None,
) -> Array:
    """`softmax_cross_entropy(x @ weight, labels)`, holding the logits of at most a few thousand tokens at a time.

    The logits are rounded to the dtype of `x`. With a gradient, "sum" and "mean" take three matrix products, and
    "none" takes four. The products are XLA's, except that of the logits inside `batch_invariant`.

    Args:
        x: `[..., D]`.
        weight: `[D, V]`, such as `embedding.T`. It is rounded to the dtype of `x` for the products, and its gradient
            is summed in float32.
        labels: Integers `[...]`. A token whose label is outside `[0, V)` never matters, even if it holds NaN.
        reduction: "none", "sum" or "mean". The mean is over the valid labels, and is 0 if there are none.
        softcap: As for `softmax_cross_entropy`.
        z_loss: As for `softmax_cross_entropy`.
        label_smoothing: As for `softmax_cross_entropy`.
        precision: For float32, "highest" gives float32 accuracy; otherwise products may use TF32.
            "BF16_BF16_F32" allows bfloat16, as docs/precision.md describes.
        implementation: As for `softmax`.

    Returns:
        float32 `[...]`, or a scalar with a reduction.
    """
    target = checks.target("linear_cross_entropy", implementation)
    x, weight = checks.array("x", x, "float"), checks.array("weight", weight, "float")
    labels = checks.array("labels", labels, "integer")
    checks.rank("x", x, "D")
    checks.exact_rank("weight", weight, "D, V")
    classes = weight.shape[1]
    checks.shape("weight", weight, "D, V", (x.shape[-1], classes))
    checks.indexable("the number of classes V", classes)
    checks.shape("labels", labels, "...", x.shape[:-1])
    checks.choice("reduction", reduction, *get_args(Reduction))
    rounds = may_round(precision, x, weight) and x.dtype == jnp.float32 and repays_rounding(labels.size)
    options, precision = LossOptions.checked(softcap, z_loss, label_smoothing), resolve_precision(precision)

    def on_a_shard(tokens: tuple[Array, ...], weight: Array) -> Array:
        x, labels = tokens if tokens[1].ndim else (array[None] for array in tokens)
        head = Head(options, precision, target, Chunks.of(x, classes, target.tuning), classes, rounds)
        operands: Any = align(0, (x, weight, labels))
        if implementation == "xla":
            losses = head.in_jnp(*operands)
            return losses.reshape(tokens[1].shape) if reduction == "none" else losses.sum()
        if reduction == "none":
            return each_loss(head, *operands).reshape(tokens[1].shape)
        return total_loss(head, (x.dtype, weight.dtype), *operands)

    labels = clip_to_int32(labels)
    counts = is_class(labels, classes)
    tokens = (x, jnp.where(counts, labels, -1))
    loss = over_tokens(on_a_shard, labels.ndim, tokens, weight, is_summed=reduction != "none")
    return mean_over(loss, counts) if reduction == "mean" else loss
