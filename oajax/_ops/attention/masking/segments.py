"""The lowest and highest segment id in each run of 32 tokens, by which the kernels skip unrelated tiles."""

import jax.numpy as jnp
from jax import Array

from oajax._ops.attention.operands import Inputs
from oajax._runtime import ceil_div

_IDS_PER_RANGE = 32  # `kIdsPerRange` of kernels/attention/masking/visibility.cuh
_ONE_TILE = 64  # Up to here there is too little to skip to pay for finding it.


def with_id_ranges(inputs: Inputs) -> Inputs:
    """XLA computes them, so all passes and layers with the same ids share one computation."""
    if inputs.query_ids is None:
        return inputs
    lengths = inputs.query_ids.shape[-1], inputs.key_ids.shape[-1]
    if all(isinstance(length, int) and length <= _ONE_TILE for length in lengths):
        return inputs
    return inputs._replace(query_ranges=_ranges(inputs.query_ids), key_ranges=_ranges(inputs.key_ids))


def _ranges(ids: Array) -> Array:
    *batch, length = ids.shape
    count = ceil_div(length, _IDS_PER_RANGE)
    both = jnp.stack([ids, ~ids], -1)  # The least complement is that of the highest id.
    padding = [(0, 0)] * len(batch) + [(0, count * _IDS_PER_RANGE - length), (0, 0)]
    padded = jnp.pad(both, padding, constant_values=jnp.iinfo(ids.dtype).max)
    return padded.reshape(*batch, count, _IDS_PER_RANGE, 2).min(-2)
