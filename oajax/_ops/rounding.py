"""When the preset BF16_BF16_F32 sends float32 factors to the bfloat16 kernels.

A public function decides once, so no later pass depends on the context in which JAX traces it.
"""

from typing import Any

import jax.numpy as jnp
from jax.lax import PrecisionLike

from oajax._ops.quantized import astype
from oajax._runtime import current_target
from oajax.reference._arrays import allows_bfloat16
from oajax.reference.quantization import is_quantized


def may_round(precision: PrecisionLike, *factors: Any) -> bool:
    """A bfloat16 factor beside a float32 one loses nothing by it. Any other dtype would."""
    others = {x.dtype.name for x in factors if not is_quantized(x)} - {"bfloat16"}
    return others == {"float32"} and allows_bfloat16(precision)


def repays_rounding(rows: Any, matrices: int = 1) -> bool:
    """Whether enough rows read each stored matrix to pay for a rounded copy of it.

    Inside `batch_invariant` the number of rows must not matter, and a symbolic one says nothing.
    """
    target = current_target(None)
    return target.is_invariant or not isinstance(rows, int) or rows >= matrices * target.tuning.rounding_rows


def rounded_if(rounds: bool, factors: Any) -> Any:
    return astype(factors, jnp.bfloat16) if rounds else factors
