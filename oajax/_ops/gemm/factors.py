"""The dtypes and sizes that a GEMM's factors may have."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from oajax._ops.quantized import astype
from oajax._values import brief
from oajax.reference.experts import promote_factors
from oajax.reference.quantization import is_quantized, values_of

MAX_SIZE = 2**31 - 1024  # of one axis, with room to round up to a tile


def check_factors(left: Array, right: Any, result: DTypeLike | None, names: tuple[str, str]) -> tuple[Array, Any, Any]:
    """Both in one dtype, unless the right one has eight bits, and the dtype of their product."""
    if is_quantized(right):
        return left, right, result_dtype(result, left.dtype)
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


def for_gradients(left: Array, right: Any, dout: Array) -> tuple[Any, ...]:
    """All in one dtype. A cotangent of another dtype may pass float16's range. It rounds to bfloat16 safely."""
    common = jnp.float32 if left.dtype == jnp.float16 and dout.dtype != left.dtype else left.dtype
    return astype((left, right, dout), common)


def factors_obstacle(*factors: Any) -> str | None:
    """Of their buffers, which may be `Quantized`."""
    for x in filter(is_quantized, factors):
        if any(size != 1 for size in x.block[:-2]):
            return f"the kernels serve blocks that lie within one matrix, got a block of {x.block}"
    return size_obstacle(*(size for x in factors for size in values_of(x).core))


def size_obstacle(*sizes: int) -> str | None:
    return f"the kernels serve axes up to {MAX_SIZE}, got {max(sizes)}" if max(sizes) > MAX_SIZE else None
