"""The lengths at which the softmax family changes its size class."""

import functools

import jax.numpy as jnp
from thresholds import changes

from oajax._ops.softmax.size_classes import Lines, size_class


def class_edges(dtype, has_clusters, choose=size_class):
    """The lengths on both sides of each change in who shares a line or where it is held, in either pass."""
    itemsize = jnp.dtype(dtype).itemsize

    def kind(arrays, length):
        chosen = choose(Lines(length, 1, itemsize, arrays, True, True, True, has_clusters, 101_376, count=length))
        return (
            chosen.along >= 32,
            chosen.along > 32,
            chosen.staged,
            chosen.packed,
            chosen.cluster > 1,
            chosen.splits(length) > chosen.cluster,
        )

    whole_vectors, ragged = range(8, 2**20, 8), range(1, 2**20, 2)
    kinds = [functools.partial(kind, arrays) for arrays in (1, 2)]
    return sorted({edge for kind in kinds for lengths in (whole_vectors, ragged) for edge in changes(kind, lengths)})
