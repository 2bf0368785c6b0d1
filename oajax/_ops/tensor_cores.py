"""How a dtype and a `precision` map to tensor-core arithmetic, and the tiles that feed it."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import DotAlgorithmPreset, Precision, PrecisionLike
from jax.typing import DTypeLike

from oajax._runtime import Buffer, LaunchPlan
from oajax._runtime.expression import product
from oajax._runtime.plan import TensorMap
from oajax._values import brief

ATOM_COLUMNS = 64
"""The columns of a `SwizzledTile` that one copy moves."""
WARPGROUP_ROWS = 64
"""The rows of one warpgroup."""

# These have more digits than TF32.
_ACCURATE_ALGORITHMS = {"F32_F32_F32", "F64_F64_F64", "TF32_TF32_F32_X3", *(f"BF16_BF16_F32_X{n}" for n in (3, 6, 9))}


def resolve_precision(precision: PrecisionLike) -> Precision:
    """HIGHEST if float32 accuracy is asked for, here or by `jax.default_matmul_precision`; else DEFAULT."""
    if precision is None:
        precision = jax.default_matmul_precision.value or Precision.DEFAULT
    if isinstance(precision, tuple | list) and len(precision) == 2:
        accurate = Precision.HIGHEST in map(resolve_precision, precision)
    elif isinstance(precision, DotAlgorithmPreset):
        accurate = precision.name in _ACCURATE_ALGORITHMS
    elif isinstance(precision, str) and precision in DotAlgorithmPreset.__members__:
        accurate = precision in _ACCURATE_ALGORITHMS
    else:
        accurate = _as_precision(precision) == Precision.HIGHEST
    return Precision.HIGHEST if accurate else Precision.DEFAULT


def _as_precision(precision: object) -> Precision:
    if isinstance(precision, str | int | Precision):
        with contextlib.suppress(ValueError):
            return Precision(precision)
    expected = 'None, "highest", "BF16_BF16_F32" or another precision of JAX'
    raise ValueError(f"precision must be {expected}, got {brief(precision)}")


def math_type(dtype: DTypeLike, precision: Precision) -> str:
    """The `Math` of kernels/common/fragment.cuh."""
    if dtype == jnp.float32:
        return "tf32x3" if precision == Precision.HIGHEST else "tf32"
    return {"bfloat16": "bf16", "float16": "f16", "uint32": "split_f16"}[jnp.dtype(dtype).name]


def tile_bytes(rows: int, columns: int, dtype: DTypeLike) -> int:
    """Of a `SharedTile`, with its padding."""
    dtype = jnp.dtype(dtype)
    size = dtype.itemsize
    return rows * (columns + (10 if dtype == jnp.float32 else 16 // size)) * size


def tensor_map(
    plan: LaunchPlan,
    buffer: Buffer,
    box_rows: int,
    view: tuple[Any, ...] | None = None,
    steps: tuple[Any, Any] | None = None,
    box_heads: int = 1,
    box_columns: int = ATOM_COLUMNS,
) -> dict[str, Any]:
    """The members of a `TmaArray`, which sees each batch element as `view`: [rows, heads, columns].

    `steps` is how many runs of columns lie between rows and between heads, if the order is not row-major.
    16-bit values land in swizzle atoms, and wider ones in plain rows.
    """
    (rows, heads, columns), itemsize = view or buffer.core_dims, buffer.dtype.itemsize
    row_step, head_step = steps or (heads, 1)
    sizes = (columns, heads, rows, product(buffer.dims[: buffer.nbatch]))
    strides = (head_step * columns * itemsize, row_step * columns * itemsize, product(buffer.core_dims) * itemsize)
    box_columns, swizzle = (box_columns, 2 * box_columns) if itemsize == 2 else (buffer.shape[-1], 0)
    tensor = TensorMap(buffer, sizes, strides, (box_columns, box_heads, box_rows, 1), swizzle)
    return {"map": tensor, "batch": plan.batch_map(buffer), "present": True}
