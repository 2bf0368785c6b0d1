"""Divides tokens into chunks whose logits fit in a fixed amount of memory."""

import abc
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from oajax._ops.sizes import round_up
from oajax._runtime import ceil_div
from oajax._runtime.recomputed import recomputed

_TILE_ROWS = 128  # of the GEMM's largest tiles


class Chunks(abc.ABC):
    count: int
    needed: Any  # The chunks from this one on hold only ignored tokens.

    @abc.abstractmethod
    def reader(self, x: Array, added: int = 1) -> Callable[[Any], Array]:
        """Gives x's chunk at an index. Tokens that only fill a chunk are `added`, which is safe to divide by."""

    @abc.abstractmethod
    def join(self, x: Array) -> Array: ...

    def scan_and_sum(
        self, step: Callable[..., tuple[Any, Any]], steps: Any, labels: Array, *arrays: Any
    ) -> tuple[Any, Any]:
        """Runs `total, results = step(total, labels, *arrays)` on the first `steps` chunks, starting from None.

        Barriers keep XLA from fusing a slice into a kernel's call, which might then no longer work in place.
        """
        readers = (self.reader(labels, -1), *jax.tree.map(self.reader, arrays))

        def run(index: Any, total: Any) -> tuple[Any, Any]:
            return step(total, *jax.lax.optimization_barrier(jax.tree.map(lambda read: read(index), readers)))

        def add(index: Array, state: Any) -> Any:
            total, results = run(index, state[0])
            return total, jax.tree.map(
                lambda xs, x: jax.lax.dynamic_update_index_in_dim(xs, x, index, 0), state[1], results
            )

        # Starting from the first term saves writing zeros. The barrier frees that chunk's logits before the loop.
        total, first = jax.lax.optimization_barrier(run(0, None))
        results = jax.tree.map(lambda x: jnp.pad(x[None], [(0, self.count - 1)] + [(0, 0)] * x.ndim), first)
        if self.count > 1:
            total, results = jax.lax.fori_loop(1, steps, add, (total, results))
        return jax.lax.optimization_barrier(total), jax.tree.map(self.join, results)


class ValidFirst(Chunks):
    """For one device. The tokens with a label come first, in their order, and the others get results of 0."""

    def __init__(self, labels: Array, most: int) -> None:
        self.count = ceil_div(labels.size, most)
        even = round_up(ceil_div(labels.size, self.count), _TILE_ROWS)
        self.size, self.is_valid = min(even, most, labels.size), labels >= 0
        flat = self.is_valid.ravel()
        self.valid, self.order = flat.sum(dtype=jnp.int32), jnp.argsort(~flat, stable=True)
        places = jnp.maximum(jnp.cumsum(flat, dtype=jnp.int32) - 1, 0).reshape(labels.shape)
        self.places = jax.lax.optimization_barrier(places)  # XLA would finish the running sum again for each channel.
        self.needed = _most_of_batch((self.valid + self.size - 1) // self.size)

    def reader(self, x: Array, added: int = 1) -> Callable[[Any], Array]:
        """Each step gathers its own tokens, so no reordered copy of x is held. Ignored tokens are `added` too."""
        order = jnp.pad(self.order, (0, self.count * self.size - len(self.order))).reshape(self.count, self.size)
        is_valid = jnp.arange(order.size, dtype=jnp.int32).reshape(order.shape) < self.valid
        tokens = jax.lax.collapse(x, 0, self.is_valid.ndim)
        return lambda index: _where(is_valid[index], _take(tokens, order[index]), added)

    def join(self, x: Array) -> Array:
        return _where(self.is_valid, _take(jax.lax.collapse(x, 0, 2), self.places), 0)


@dataclasses.dataclass
class Strided(Chunks):
    """Chunk c holds the tokens c, c + count, c + 2 count and so on, along `axis`.

    It thus has a part of every device's shard, and stays sharded as the tokens are.
    """

    axis: int
    length: int
    count: int

    @classmethod
    def of(cls, tokens: tuple[int, ...], most: int | None, devices: int) -> "Strided":
        """The tokens are taken to be spread over all `devices`, as in data parallelism."""
        if most is None or not all(isinstance(size, int) for size in tokens):
            return cls(0, tokens[0], 1)
        length = max(tokens)
        needed = max(min(ceil_div(math.prod(tokens), devices * most), length), 1)
        # Padding would move tokens between shards, so a few more chunks are better.
        other_axes_fill_the_mesh = math.prod(tokens) // max(length, 1) % devices == 0
        shard = length if other_axes_fill_the_mesh else length // math.gcd(length, devices)
        even = (count for count in range(needed, needed + needed // 2 + 2) if shard % count == 0)
        return cls(tokens.index(length), length, next(even, needed))

    def __post_init__(self) -> None:
        self.needed = self.count

    def scan(self, step: Callable[..., Any], x: Array, labels: Array, temperature: Array | None) -> Any:
        """Calls `step` on each chunk, and puts its results for each token back in order.

        No derivative saves what a step computes.
        """
        step = jax.checkpoint(step)
        if self.count == 1:
            return step(x, labels, temperature)
        chunks = self.divide(x), self.divide(labels, -1), jax.tree.map(self.divide, temperature)
        return jax.tree.map(self.join, recomputed(lambda: jax.lax.map(lambda chunk: step(*chunk), chunks)))

    def reader(self, x: Array, added: int = 1) -> Callable[[Any], Array]:
        return self.divide(x, added).__getitem__

    def divide(self, x: Array, added: int = 1) -> Array:
        """Into `[count, ...]`."""
        widths = [(0, -self.length % self.count * (axis == self.axis)) for axis in range(x.ndim)]
        x = jnp.pad(x, widths, constant_values=x.dtype.type(added))
        x = x.reshape(*x.shape[: self.axis], ceil_div(self.length, self.count), self.count, *x.shape[self.axis + 1 :])
        return jnp.moveaxis(x, self.axis + 1, 0)

    def join(self, x: Array) -> Array:
        x = jax.lax.collapse(jnp.moveaxis(x, 0, self.axis + 1), self.axis, self.axis + 2)
        return jax.lax.slice_in_dim(x, 0, self.length, axis=self.axis)


@jax.custom_batching.custom_vmap
def _most_of_batch(steps: Array) -> Array:
    """Under `vmap`, a loop whose length differed between elements would copy its sums in each step."""
    return steps


_most_of_batch.def_vmap(lambda _size, _is_mapped, steps: (_most_of_batch(steps.max()), False))


def _take(x: Array, places: Array) -> Array:
    return x.at[places].get(mode="promise_in_bounds")


def _where(keeps: Array, x: Array, other: int) -> Array:
    return jnp.where(keeps.reshape(keeps.shape + (1,) * (x.ndim - keeps.ndim)), x, x.dtype.type(other))
