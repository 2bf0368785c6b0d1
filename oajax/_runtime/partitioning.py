"""Automatic partitioning, where XLA chooses the shards after lowering.

XLA can shard a custom call only along leading axes that all its arrays have. So each split axis of size n is viewed as
`[shards, n / shards]`, and the axes of shards are moved to the front, with layouts that leave memory as it was. An
array without that axis gets a copy for each shard, of which kernels use the first on their device.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from oajax._runtime.axes import SplitAxis
from oajax._runtime.expression import Extent
from oajax._runtime.plan import Buffer


def choose_shards(axes: Sequence[SplitAxis], arrays: Sequence[Any], operands: int, devices: int) -> list[int]:
    """For each axis; 1 keeps it whole.

    Copies are free along an axis that XLA does shard, and wasted along one that it does not. The first axis is taken to
    be sharded, as in data parallelism. Along the others, an array is copied only while it stays the smaller one.
    One that must stay in place is never copied.
    """
    sizes = [math.prod(x.shape) for x in arrays]
    limit, shards = max(sizes), []
    for index, axis in enumerate(axes):
        sharers = [array for array, place in enumerate(axis.places) if place is None]
        count = math.gcd(axis.size, devices) if sharers else axis.size
        # An uneven shard holds padding, which a kernel would add into a summed result.
        if devices == 1 or (devices.bit_count() > 1 and any(array >= operands for array in sharers)):
            count = 1
        if any(array < axis.fixed for array in sharers):
            count = 1
        if index > 0:
            fitting = (n for n in range(1, count + 1) if all(sizes[array] * n <= limit for array in sharers))
            count = max(n for n in fitting if count % n == 0) if sharers else count
            sizes = [size * count if array in sharers else size for array, size in enumerate(sizes)]
        shards.append(count)
    return shards


@dataclasses.dataclass(frozen=True)
class View:
    """An array of `shape` as XLA sees it. `places` says which of its axes have these numbers of `shards`."""

    shape: tuple[int, ...]
    places: tuple[int | None, ...]
    shards: tuple[int, ...]

    @classmethod
    def of(cls, buffer: Buffer, shards: tuple[int, ...]) -> "View":
        places = {size.axis: axis for axis, size in enumerate(buffer.dims) if isinstance(size, Extent)}
        return cls(buffer.shape, tuple(map(places.get, range(len(shards)))), shards)

    @property
    def copies(self) -> tuple[int, ...]:
        return tuple(count for count, place in zip(self.shards, self.places, strict=True) if place is None)

    @property
    def seen_shape(self) -> tuple[int, ...]:
        shards_at = dict(zip(self.places, self.shards, strict=True))
        return (*self.shards, *(size // shards_at.get(axis, 1) for axis, size in enumerate(self.shape)))

    @property
    def memory_order(self) -> list[int]:
        """The axes of `seen_shape`, slowest first."""
        order = [index for index, place in enumerate(self.places) if place is None]
        for axis in range(len(self.shape)):
            order += [*(index for index, place in enumerate(self.places) if place == axis), len(self.shards) + axis]
        return order

    def enter(self, x: Array) -> Array:
        in_memory = [self.seen_shape[axis] for axis in self.memory_order]
        x = jnp.broadcast_to(x.reshape(in_memory[len(self.copies) :]), in_memory)
        return x.transpose(np.argsort(self.memory_order).tolist())

    def leave(self, x: Array) -> Array:
        x = x.transpose(self.memory_order)
        return (x.sum(range(len(self.copies))) if self.copies else x).reshape(self.shape)
