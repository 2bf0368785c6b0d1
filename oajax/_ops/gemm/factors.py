"""The dtypes and sizes that a GEMM's factors may have."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from oajax._values import brief
from oajax.reference.experts import promote_factors

MAX_SIZE = 2**31 - 1024  # of one axis, with room to round up to a tile


def check_factors(
    left: Array, right: Array, result: DTypeLike | None, names: tuple[str, str]
) -> tuple[Array, Array, Any]:
    """Both in one dtype, and the dtype of their product."""
    left, right = promote_factors(left, right)
    if not jnp.issubdtype(left.dtype, jnp.floating):
        raise TypeError(f"{names[0]} must have a float dtype if {names[1]} has none, got {left.dtype}")
    return left, right, result_dtype(result, left.dtype)


def result_dtype(result: DTypeLike | None, default: np.dtype) -> np.dtype:
    if isinstance(result, Array | np.ndarray):
        raise TypeError(f"preferred_element_type must be a float dtype, got {brief(result)}")
    dtype = default if result is None else jax.dtypes.canonicalize_dtype(result)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"preferred_element_type must be a float dtype, got {dtype}")
    return np.dtype(dtype)


def for_gradients(left: Array, right: Array, dout: Array) -> tuple[Array, ...]:
    """All in one dtype. A cotangent of another dtype may pass float16's range. It rounds to bfloat16 safely."""
    common = jnp.float32 if left.dtype == jnp.float16 and dout.dtype != left.dtype else left.dtype
    return tuple(x.astype(common) for x in (left, right, dout))


def size_obstacle(*sizes: int) -> str | None:
    return f"the kernels serve axes up to {MAX_SIZE}, got {max(sizes)}" if max(sizes) > MAX_SIZE else None
