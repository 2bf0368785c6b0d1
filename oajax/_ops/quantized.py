"""Eight-bit operands: their checks, and whether a pass widens them as it loads them or gets a copy."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from oajax._ops import checks
from oajax._runtime import Target
from oajax.reference.quantization import (
    Quantized,
    check_quantized,
    dequantized,
    is_bare_float8,
    is_quantized,
    without_derivative,
)


def check_operand(name: str, value: Any, beside: tuple[str, Array], *kinds: str) -> Any:
    """An array of one of `kinds`, or a `Quantized`. Bare eight-bit values become one without scales."""
    other_name, other = beside
    if isinstance(value, Quantized):
        check_quantized(name, value)
        if not jnp.issubdtype(other.dtype, jnp.floating) or other.dtype.itemsize == 1:
            raise TypeError(
                f"{other_name} must have a float dtype of 16 bits or more if {name} is a Quantized, got {other.dtype}"
            )
    elif is_bare_float8(value, other):
        value = Quantized(value, None, ())
    else:
        return checks.array(name, value, *kinds)
    return without_derivative(name, jax.tree.map(lambda x: checks.array(name, x, "float"), value))


def astype(factors: Any, dtype: DTypeLike) -> Any:
    """Eight-bit factors stay as they are. A pass widens them to the dtype of the other factor."""
    return jax.tree.map(lambda x: x if is_quantized(x) else x.astype(dtype), factors, is_leaf=is_quantized)


def has_whole_blocks_across(matrix: Any) -> bool:
    """Whether equal shards of the columns get equal shards of their scales, or all get the only one."""
    if not is_quantized(matrix) or matrix.scales is None or matrix.scales.shape[-1] == 1:
        return True
    return matrix.shape[-1] % (1, *matrix.block)[-1] == 0


def fits_a_copy(target: Target, values: Any, like: Array) -> bool:
    return isinstance(values, int) and values * like.dtype.itemsize <= target.tuning.dequantized_bytes


def for_rows(target: Target, matrices: Any, like: Array, rows: Any = None) -> Any:
    """Eight-bit `matrices` as they are, or dequantized like `like` if so many `rows` pay for that.

    By default they are those of `like`. Both ways give the same bits.
    """
    if not is_quantized(matrices) or not fits_a_copy(target, math.prod(matrices.shape), like):
        return matrices
    rows = math.prod(like.shape[:-1]) if rows is None else rows
    if not isinstance(rows, int) or rows < math.prod(matrices.shape[:-2]) * target.tuning.dequantizing_rows:
        return matrices
    # Otherwise XLA would make the copy early, and keep the forward pass's for the backward pass.
    matrices, _ = jax.lax.optimization_barrier((matrices, jax.lax.stop_gradient(like)))
    return dequantized(matrices, like.dtype)
