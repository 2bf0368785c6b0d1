"""The head's public functions."""

from collections.abc import Callable
from typing import Any, get_args

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from oajax._ops import checks
from oajax._ops.gemm.factors import result_dtype
from oajax._ops.head import rules
from oajax._ops.head.problem import Head, Inputs
from oajax._ops.head.sweep import Sweep
from oajax._ops.head.token_function import TokenFunction, check_data, check_function
from oajax._ops.rounding import may_round, repays_rounding
from oajax._ops.softmax.cross_entropy_passes import LossOptions
from oajax._ops.tensor_cores import resolve_precision
from oajax._runtime import Implementation, Target, align
from oajax._runtime.explicit import mesh_axes
from oajax._runtime.shards import shard_count, vmap_over_shards
from oajax._runtime.unstable import was_transposed
from oajax.reference._arrays import accumulator, clip_to_int32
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
    temperature: ArrayLike = 1.0,
    return_entropy: bool = False,
    preferred_element_type: DTypeLike | None = None,
    implementation: Implementation = None,
) -> Any:
    """`softmax_cross_entropy(x @ weight, labels)`, holding the logits of at most a few thousand tokens at a time.

    With a gradient, "sum" and "mean" take three matrix products. "none" and `return_entropy` take four, where
    `linear_token_loss` takes three. Without the entropy, the gradient of `x` alone takes two.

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
        temperature: As for `softmax_cross_entropy`.
        return_entropy: As for `softmax_cross_entropy`. The entropy is reduced like the loss.
        preferred_element_type: The float dtype to which the logits are rounded; by default that of `x`.
        implementation: As for `softmax`.

    Returns:
        float32 `[...]`, or a scalar with a reduction. With `return_entropy`, a pair of those.
    """
    target = checks.target("linear_cross_entropy", implementation)
    options = LossOptions.checked(softcap, z_loss, label_smoothing, return_entropy)
    head, inputs = _check(target, options, x, weight, labels, temperature, precision, preferred_element_type)
    checks.choice("reduction", reduction, *get_args(Reduction))

    def on_a_shard(inputs: Inputs) -> tuple[Any, Any]:
        if implementation == "xla":
            results = head.in_jnp(*inputs[:4])
        elif reduction == "none" or options.return_entropy:
            results = rules.each_token(head, target, inputs)
        else:
            return None, (rules.total(head, target, rules.sum_of_losses, inputs)[0], None)
        return (results, None) if reduction == "none" else (None, jax.tree.map(jnp.sum, results))

    each, sums = _over_tokens(on_a_shard, head, inputs)
    if reduction == "mean":
        sums = jax.tree.map(lambda total: mean_over(total, inputs.labels >= 0), sums)
    return (each or sums) if options.return_entropy else (each or sums)[0]


def linear_token_loss(
    f: Callable[[Array, Array, Any], Any],
    x: ArrayLike,
    weight: ArrayLike,
    labels: ArrayLike,
    data: Any = None,
    *,
    has_aux: bool = False,
    softcap: float | None = None,
    temperature: ArrayLike = 1.0,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    implementation: Implementation = None,
) -> Any:
    """The sum of `f(log_prob, entropy, data)` over the tokens with a valid label, under `softmax(x @ weight)`.

    It holds the logits of at most a few thousand tokens at a time. With a gradient it takes three matrix products,
    whatever `f` is, or two if the weight is frozen. Call it under `jit`, since each call traces `f` again.

    Args:
        f: A jnp function of one token's scalars: its label's float32 log-probability, its entropy, and its entries of
            `data`. It returns a float scalar. The arrays that it closes over get gradients.
        x: As for `linear_cross_entropy`.
        weight: As for `linear_cross_entropy`.
        labels: As for `linear_cross_entropy`. An ignored token's `data` never matters either.
        data: A pytree of arrays shaped like `labels`. Float ones get gradients.
        has_aux: `f` returns `(loss, aux)`, where `aux` is any pytree.
        softcap: As for `softmax_cross_entropy`.
        temperature: As for `softmax_cross_entropy`.
        precision: As for `linear_cross_entropy`.
        preferred_element_type: As for `linear_cross_entropy`.
        implementation: As for `softmax`.

    Returns:
        A float32 scalar, or with `has_aux` the pair `(total, aux)`. There each array of `aux` has the axes of `labels`
        in front, is 0 for ignored tokens, and has no gradient.
    """
    target, has_aux = checks.target("linear_token_loss", implementation), checks.flag("has_aux", has_aux)
    check_function(f)
    options = LossOptions(checks.softcap(softcap), return_entropy=True)
    head, inputs = _check(target, options, x, weight, labels, temperature, precision, preferred_element_type)

    def on_a_shard(inputs: Inputs) -> tuple[Any, Array]:
        labels, data = inputs.labels, inputs.data
        function, closed = TokenFunction.trace(f, has_aux, labels, data, accumulator(head.logit_dtype))
        if implementation == "xla":
            results = head.in_jnp(*inputs[:4])
            total = function(labels, results, data, closed)
        else:
            total, results = rules.total(head, target, function, inputs._replace(closed=closed))
        return function.on_each(labels, *jax.lax.stop_gradient((results, data, closed)))[1], total

    aux, total = _over_tokens(on_a_shard, head, inputs._replace(data=check_data(data, inputs.labels)))
    return (total, aux) if has_aux else total


def _check(
    target: Target, options: LossOptions, x: Any, weight: Any, labels: Any, temperature: Any, precision: Any, dtype: Any
) -> tuple[Head, Inputs]:
    x, weight = checks.array("x", x, "float"), checks.array("weight", weight, "float")
    labels = checks.array("labels", labels, "integer")
    checks.weight(x, weight, "V")
    classes = weight.shape[1]
    checks.indexable("the number of classes V", classes)
    checks.shape("labels", labels, "...", x.shape[:-1])
    dtype, is_transposed = result_dtype(dtype, x.dtype), was_transposed(weight)
    rounds = may_round(precision, x, weight) and x.dtype == jnp.float32 and repays_rounding(labels.size)
    head = Head(options, resolve_precision(precision), target.tuning, x.dtype, dtype, rounds, is_transposed)

    labels = clip_to_int32(labels)
    labels = jnp.where(is_class(labels, classes), labels, -1)
    temperature = checks.temperature(temperature, labels.shape, accumulator(dtype))
    temperature = None if temperature is None else jnp.where(labels >= 0, temperature, 1)
    return head, Inputs(x, weight.T if is_transposed else weight, labels, temperature)


def _over_tokens(function: Callable[[Inputs], tuple[Any, Any]], head: Head, inputs: Inputs) -> tuple[Any, Any]:
    """`function` gets at least one axis of tokens. A sharded vocabulary stays where it is."""
    rank = inputs.labels.ndim
    sweep = Sweep(head, None) if shard_count(inputs.weight, head.class_axis) > 1 else None
    weight = align(0, (Inputs(None, inputs.weight, None, None),), sweep)[0].weight
    taken = mesh_axes(*jax.typeof(weight).sharding.spec)

    def on_a_shard(tokens: Inputs) -> tuple[Any, Any]:
        tokens = tokens if rank else jax.tree.map(lambda x: x[None], tokens)
        each, sums = function(*align(0, (tokens._replace(weight=weight),), sweep))
        return each if rank else jax.tree.map(lambda x: x[0], each), sums

    return vmap_over_shards(on_a_shard, rank, inputs._replace(weight=None), gathered=taken)
