"""The head's operands and options, and its losses in jnp."""

import dataclasses
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import Precision
from jax.sharding import AxisType

from oajax import reference
from oajax._ops.head import float16
from oajax._ops.head.chunks import Strided
from oajax._ops.rounding import rounded_if
from oajax._ops.softmax.cross_entropy_passes import LossOptions
from oajax._runtime.explicit import devices_along
from oajax._runtime.shards import shard_count
from oajax._runtime.tuning import Tuning
from oajax.reference._arrays import accumulator


class Inputs(NamedTuple):
    x: Annotated[Any, "D"]  # Like the labels, it has at least one axis of tokens in front.
    weight: Annotated[Any, "rows, columns"]
    labels: Annotated[Any, ""]  # classes, or -1
    temperature: Annotated[Any, ""]  # or None for 1
    data: Annotated[Any, ""] = None  # for the objective: a pytree like the labels
    closed: Annotated[Any, ""] = None  # the arrays that it closes over, of any shapes


@dataclasses.dataclass(frozen=True)
class Head:
    options: LossOptions
    precision: Precision
    tuning: Tuning
    dtype: np.dtype  # of x, to which the weight is rounded
    logit_dtype: np.dtype
    rounds: bool  # float32 factors to bfloat16
    is_transposed: bool  # The weight is `[V, D]`.

    @property
    def has_float16(self) -> bool:
        return jnp.float16 in (self.dtype, self.logit_dtype)

    @property
    def class_axis(self) -> int:
        return 0 if self.is_transposed else 1

    def classes(self, weight: Any) -> int:
        """On one device."""
        return weight.shape[self.class_axis] // shard_count(weight, self.class_axis)

    def chunk_tokens(self, weight: Any) -> int | None:
        """The most on one device, unless the vocabulary is symbolic."""
        if not isinstance(classes := self.classes(weight), int):
            return None
        fewest, most = self.tuning.head_chunk_tokens
        return min(max(self.tuning.head_logit_bytes // max(classes * self.logit_dtype.itemsize, 1), fewest), most)

    def in_jnp(self, x: Array, weight: Array, labels: Array, temperature: Array | None) -> tuple[Array, Array | None]:
        """Each token's loss and entropy, under ordinary autodiff. `x` may be wider than its dtype."""
        wide = (weight.T if self.is_transposed else weight).astype(accumulator(self.dtype))

        def step(x: Array, labels: Array, temperature: Array | None) -> Any:
            logits, given = self._logits(without_ignored(x, labels), wide), 1 if temperature is None else temperature
            results = reference.softmax_cross_entropy(logits, labels, temperature=given, **vars(self.options))
            return results if self.options.return_entropy else (results, None)

        chunks = Strided.of(labels.shape, self.chunk_tokens(weight), devices_along(jax.typeof(x), AxisType.Auto))
        return chunks.scan(step, x, labels, temperature)

    def _logits(self, x: Array, matrix: Array) -> Array:
        if not self.has_float16:
            x, matrix = rounded_if(self.rounds, (x.astype(self.dtype), matrix.astype(self.dtype)))
            return reference.linear(x, matrix, self.precision, self.logit_dtype)
        dtype = jnp.bfloat16 if self.rounds else self.dtype
        factors = float16.rounded(dtype, x.astype(matrix.dtype)), float16.rounded(dtype, matrix)
        return float16.rounded(self.logit_dtype, reference.linear(*factors, self.precision))


def without_ignored(x: Array, labels: Array) -> Array:
    """A NaN in an ignored token would otherwise reach the weight's gradient."""
    return jnp.where(labels[..., None] >= 0, x, 0)
