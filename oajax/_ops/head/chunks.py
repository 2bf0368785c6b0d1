"""Divides tokens into chunks whose logits fit in a fixed amount of memory."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from oajax._runtime import ceil_div
from oajax._runtime.recomputed import recomputed
from oajax._runtime.tuning import Tuning


@dataclasses.dataclass(frozen=True)
class Chunks:
    """Chunk c holds the tokens c, c + count, c + 2 count and so on, along `axis`.

    It thus has a part of every device's shard, and stays sharded as the tokens are.
    """

    axis: int
    length: int
    count: int

    @classmethod
    def of(cls, x: Array, classes: int, tuning: Tuning) -> "Chunks":
        """For `x [..., D]` with at least one axis of tokens."""
        tokens = x.shape[:-1]
        if not all(isinstance(size, int) for size in (*tokens, classes)):
            return cls(0, tokens[0], 1)
        # XLA shards an Auto mesh later. The tokens are taken to be spread over it, as in data parallelism.
        mesh = jax.typeof(x).sharding.mesh
        devices = math.prod(mesh.shape[name] for name in mesh.auto_axes)
        fitting = tuning.head_logit_bytes // max(classes * x.dtype.itemsize, 1)
        length, (fewest, most) = max(tokens), tuning.head_chunk_tokens
        needed = ceil_div(math.prod(tokens), devices * min(max(fitting, fewest), most))
        needed = max(min(needed, length), 1)
        # Padding would move tokens between shards, so a few more chunks are better.
        other_axes_fill_the_mesh = math.prod(tokens) // max(length, 1) % devices == 0
        shard = length if other_axes_fill_the_mesh else length // math.gcd(length, devices)
        even = (count for count in range(needed, needed + needed // 2 + 2) if shard % count == 0)
        return cls(tokens.index(length), length, next(even, needed))

    def scan(self, step: Callable[..., Any], *arrays: Array | None) -> Any:
        """Calls `step(*chunks)` on each chunk, and puts its results for each token back in order.

        No derivative saves what a step computes.
        """
        step = jax.checkpoint(step)
        if self.count == 1:
            return step(*arrays)
        chunks = jax.tree.map(self._divide, arrays)
        return jax.tree.map(self._join, recomputed(lambda: jax.lax.map(lambda chunk: step(*chunk), chunks)))

    def scan_and_sum(self, step: Callable[..., tuple[Array, Any]], *arrays: Array | None) -> tuple[Array, Any]:
        """The same for a step that gives `(term, results)`. It also returns the sum of the terms."""
        if self.count == 1:
            return step(*arrays)
        chunks = jax.tree.map(self._divide, arrays)

        def add(total: Array, chunks: Any) -> tuple[Array, Any]:
            term, results = step(*chunks)
            return total + term, results

        # Starting from the first term saves writing zeros. The barrier frees that chunk's logits before the loop.
        total, first = jax.lax.optimization_barrier(step(*jax.tree.map(lambda x: x[0], chunks)))
        total, others = jax.lax.scan(add, total, jax.tree.map(lambda x: x[1:], chunks))
        return total, jax.tree.map(lambda x, xs: self._join(jnp.concatenate([x[None], xs])), first, others)

    def _divide(self, x: Array) -> Array:
        """Added tokens get the label -1, and are ignored. Their floats are 1, which is safe to divide by."""
        added = [(0, -self.length % self.count * (axis == self.axis)) for axis in range(x.ndim)]
        x = jnp.pad(x, added, constant_values=-1 if x.dtype == jnp.int32 else 1)
        x = x.reshape(*x.shape[: self.axis], ceil_div(self.length, self.count), self.count, *x.shape[self.axis + 1 :])
        return jnp.moveaxis(x, self.axis + 1, 0)

    def _join(self, x: Array) -> Array:
        x = jax.lax.collapse(jnp.moveaxis(x, 0, self.axis + 1), self.axis, self.axis + 2)
        return jax.lax.slice_in_dim(x, 0, self.length, axis=self.axis)
