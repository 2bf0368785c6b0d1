"""The grouped GEMM: its public function and its `custom_vjp`."""

from typing import Any

import jax
import numpy as np
from jax import Array
from jax.lax import Precision, PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from oajax._ops import checks
from oajax._ops.gemm.factors import check_factors, for_gradients
from oajax._ops.moe.grouped import GroupedGemm, GroupedWeightGradient
from oajax._ops.quantized import check_operand, for_rows
from oajax._ops.residuals import Residual
from oajax._ops.rounding import may_round, repays_rounding, rounded_if
from oajax._ops.sums import add_tangents
from oajax._ops.tensor_cores import resolve_precision
from oajax._runtime import Implementation, Target, align, call, call_fallback, differentiable
from oajax.reference._arrays import clip_to_int32
from oajax.reference.experts import only_none
from oajax.reference.quantization import Quantized, is_quantized


def ragged_dot(
    lhs: ArrayLike,
    rhs: ArrayLike | Quantized,
    group_sizes: ArrayLike,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: None = None,
    out_sharding: None = None,
    *,
    implementation: Implementation = None,
) -> Array:
    """Multiplies each group of consecutive rows by its own matrix, as `jax.lax.ragged_dot` does.

    A negative size counts as 0, groups are cut at M, and rows past the groups are 0. The sizes stay on the device:
    new ones neither compile nor synchronise.

    Args:
        lhs: `[M, D]`.
        rhs: `[E, D, F]`. If its dtype is not that of `lhs`, both are promoted as `jax.lax.ragged_dot` promotes them.
            It may be `Quantized`.
        group_sizes: Integers `[E]`.
        precision: For float32, "highest" gives float32 accuracy; otherwise products use TF32.
            "BF16_BF16_F32" allows bfloat16, as docs/precision.md describes.
        preferred_element_type: The float dtype of the result; by default the promoted one.
        group_offset: Must be None. It is here so that calls written for `jax.lax.ragged_dot` work.
        out_sharding: Must be None too.
        implementation: As for `softmax`.

    Returns:
        `[M, F]`.
    """
    target = checks.target("ragged_dot", implementation)
    only_none(group_offset=group_offset, out_sharding=out_sharding)
    lhs = checks.array("lhs", lhs, "float", "integer")
    rhs = check_operand("rhs", rhs, ("lhs", lhs), "float", "integer")
    sizes = checks.array("group_sizes", group_sizes, "integer")
    checks.exact_rank("lhs", lhs, "M, D")
    checks.exact_rank("rhs", rhs, "E, D, F")
    checks.shape("rhs", rhs, "E, D, F", (rhs.shape[0], lhs.shape[1], rhs.shape[2]))
    checks.shape("group_sizes", sizes, "E", rhs.shape[:1])
    checks.indexable("M", lhs.shape[0])
    checks.indexable("E", rhs.shape[0])
    rounds = may_round(precision, lhs, rhs) and repays_rounding(lhs.shape[0], rhs.shape[0])
    lhs, rhs, dtype = check_factors(lhs, rhs, preferred_element_type, names=("lhs", "rhs"))
    sizes, precision = clip_to_int32(sizes), resolve_precision(precision)
    if implementation == "xla":
        return call_fallback(GroupedGemm(dtype, precision), 0, *rounded_if(rounds, (lhs, rhs)), sizes)
    return _ragged_dot(target, dtype, precision, rounds, *align(0, (lhs, rhs, sizes)))


def _forward(
    target: Target, dtype: np.dtype, precision: Precision, rounds: bool, *operands: Array
) -> tuple[Array, Any]:
    *factors, sizes = operands
    lhs, rhs = rounded_if(rounds, factors)
    out = call(GroupedGemm(dtype, precision), target, 0, lhs, for_rows(target, rhs, lhs), sizes)
    return Residual.MOE.tag(out), operands


def _backward(target: Target, _dtype: np.dtype, precision: Precision, rounds: bool, saved: Any, dout: Array) -> Any:
    lhs, rhs, sizes = saved
    own = lhs.dtype
    lhs, rhs, dout = rounded_if(rounds, for_gradients(lhs, rhs, dout))
    return (
        call(GroupedGemm(own, precision, transposed=True), target, 0, dout, for_rows(target, rhs, dout), sizes),
        None if is_quantized(rhs) else call(GroupedWeightGradient(own, precision), target, 0, lhs, dout, sizes),
        None,
    )


def _tangent(
    target: Target, dtype: np.dtype, precision: Precision, rounds: bool, saved: Any, *tangents: Array | None
) -> Array:
    (lhs, rhs, sizes), (of_lhs, of_rhs, _) = saved, tangents
    terms = [factors for factors in ((of_lhs, rhs), (lhs, of_rhs)) if all(map(jax.tree.leaves, factors))]
    return add_tangents(*(_ragged_dot(target, dtype, precision, rounds, *factors, sizes) for factors in terms))


_ragged_dot = differentiable(_forward, _backward, static=4, tangent=_tangent)
