"""Which blocks of queries and keys each device attends to, and what it sends to the others.

With a causal mask on contiguous shards, the last of n devices would do nearly twice the mean work, and all would wait
for it. So device d swaps the second half of its shard with device n - 1 - d. It then holds an early and a late part of
the sequence. Whichever device's keys visit it, its late queries see their early keys, its early queries see none of
their late keys, and exactly one of the other two blocks is visible.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from oajax._runtime import ceil_div
from oajax._runtime.explicit import mesh_axes


class Part(NamedTuple):
    """A run of tokens, in int32 scalars."""

    place: Array  # in the stack that its device holds
    start: Array  # in the sequence


class Block(NamedTuple):
    queries: Part
    keys: Part
    is_first: Any = False  # of the blocks that hold these queries


class Leg(NamedTuple):
    """Keys pass this many times from device d to device d + direction."""

    direction: int
    hops: int
    wraps: bool = False  # Otherwise the first devices get zeros, in the place of keys that the window hides from them.


class Terms(NamedTuple):
    """What a block gives, or all blocks together. The first two then have a leading axis of parts."""

    of_queries: Any
    of_keys: Any = None
    shared: Any = None


@dataclasses.dataclass(frozen=True)
class Ring:
    axis_name: Hashable
    devices: int
    queries: int  # of a shard
    keys: int
    parts: int  # into which a shard is divided
    legs: tuple[Leg, ...]

    @classmethod
    def of(cls, axis_name: Hashable, devices: int, queries: int, keys: int, band: tuple[Any, Any]) -> Self:
        """`band` has bounds on the visible `key - query` that hold whatever is traced. None is no bound."""
        ring = functools.partial(cls, axis_name, devices, queries, keys)
        whole, (lowest, highest) = (Leg(1, devices - 1, wraps=True),) * (devices > 1), band
        if not (isinstance(queries, int) and isinstance(keys, int)):
            return ring(1, whole)
        is_causal = highest is not None and highest <= 0 and (lowest is None or lowest <= (1 - devices) * queries)
        if is_causal and queries == keys and devices > 1:
            return ring(2, whole)

        seer, seen = np.indices((devices, devices))
        distance, sees = seen * keys - seer * queries, np.ones((devices, devices), bool)
        if lowest is not None:
            sees &= distance + keys > lowest
        if highest is not None:
            sees &= distance - queries < highest
        legs = [Leg(sign, int((sign * (seer - seen)).max(where=sees, initial=0))) for sign in (1, -1)]
        return ring(1, whole if sum(leg.hops for leg in legs) >= devices else tuple(leg for leg in legs if leg.hops))

    @property
    def device(self) -> Array:
        return jax.lax.axis_index(self.axis_name)

    def permute(self, arrays: Any, pairs: list[tuple[int, int]]) -> Any:
        """Along several axes, `ppermute` numbers the devices in the mesh's order, and `axis_index` in the one given."""
        mesh, names = jax.sharding.get_abstract_mesh(), mesh_axes(self.axis_name)
        ordered = tuple(sorted(names, key=mesh.axis_names.index))
        numbers = np.arange(self.devices).reshape([mesh.shape[name] for name in ordered])
        numbers = numbers.transpose([ordered.index(name) for name in names]).ravel()
        return jax.lax.ppermute(arrays, ordered, [(int(numbers[a]), int(numbers[b])) for a, b in pairs])

    def divide(self, x: Array, axis: int) -> Array:
        """A shard as the stack of this device's parts. A second half that is shorter than the first is padded."""
        if self.parts == 1:
            return x[None]
        padding = [(0, x.shape[axis] % 2 * (each == x.ndim + axis)) for each in range(x.ndim)]
        return jnp.stack(self._swap(*jnp.split(jnp.pad(x, padding), 2, axis)))

    def join(self, x: Array) -> Array:
        """The inverse, for `[parts, ..., T, N, Hv]`."""
        if self.parts == 1:
            return x[0]
        return jnp.concatenate(self._swap(*x), -3)[..., : self.queries, :, :]

    def length_of(self, part: Part) -> Array | None:
        """If any part is padded."""
        return (self.queries + 1 - part.place) // 2 if self.parts == 2 and self.queries % 2 else None

    def go_round(self, keys: Any, visit: Callable[[Block, Any], Terms], merge: Callable[[Any, Any], Any]) -> Terms:
        """Calls `visit` with each block and its keys. It merges the terms of the queries, and adds up the others.

        A shard leaves for the next device before the work on it starts. The sums for its keys follow a step behind.
        """
        visit = jax.jit(visit)  # All blocks then share one copy of the kernels.

        def with_blocks(totals: Terms, blocks: list[Block], keys: Any) -> Terms:
            for block in blocks:
                terms = visit(block, take(keys, block.keys))
                totals = Terms(
                    _update(totals.of_queries, block.queries, merge, terms.of_queries),
                    _update(totals.of_keys, block.keys, add, terms.of_keys),
                    add(totals.shared, terms.shared),
                )
            return totals

        def passed_on(totals: Terms, distance: int) -> Terms:
            return totals._replace(of_keys=self._shift(totals.of_keys, distance))

        def work(leg: Leg, totals: Terms, keys: Any, hop: Any) -> Terms:
            source = (self.device - leg.direction * hop) % self.devices
            return with_blocks(passed_on(totals, leg.direction), self.blocks_with(source), keys)

        def advance(leg: Leg, carry: tuple[Terms, Any], hop: Array) -> tuple[Any, None]:
            totals, keys = carry
            upcoming = self._shift(keys, leg.direction, leg.wraps)
            return (work(leg, totals, keys, hop), upcoming), None

        diagonal, others = self.own_blocks()
        stacks = jax.tree.map(lambda *x: jnp.stack(x), *(visit(block, take(keys, block.keys)) for block in diagonal))
        totals = with_blocks(stacks._replace(shared=jax.tree.map(lambda x: x.sum(0), stacks.shared)), others, keys)
        for leg in self.legs:
            carry, hops = (totals, self._shift(keys, leg.direction, leg.wraps)), np.arange(1, leg.hops, dtype=np.int32)
            totals, last = jax.lax.scan(functools.partial(advance, leg), carry, hops)[0] if hops.size else carry
            totals = passed_on(work(leg, totals, last, leg.hops), -leg.direction * leg.hops)
        return totals

    def own_blocks(self) -> tuple[list[Block], list[Block]]:
        """Each part with its own keys, and the other blocks that need no other device's."""
        diagonal = [
            Block(self._part(self.device, place, self.queries), self._part(self.device, place, self.keys), True)
            for place in range(self.parts)
        ]
        return diagonal, self.blocks_with(self.device)[: self.parts - 1]

    def blocks_with(self, source: Array) -> list[Block]:
        """Those in which this device's queries may see keys of another device."""
        if self.parts == 1:
            return [Block(self._part(self.device, 0, self.queries), self._part(source, 0, self.keys))]
        (early, late), (early_keys, late_keys) = self._in_order(self.device), self._in_order(source)
        choose = functools.partial(jnp.where, early.start > early_keys.start)
        return [Block(late, early_keys), Block(*jax.tree.map(choose, (early, early_keys), (late, late_keys)))]

    def _part(self, device: Array, place: Any, size: int) -> Part:
        swapped = (self.devices - 1 - device) * size + ceil_div(size, 2)
        return Part(jnp.zeros_like(device) + place, jnp.where(place == 0, device * size, swapped))

    def _in_order(self, device: Array) -> tuple[Part, Part]:
        early = (2 * device >= self.devices).astype(jnp.int32)
        return self._part(device, early, self.queries), self._part(device, 1 - early, self.queries)

    def _swap(self, first: Array, second: Array) -> tuple[Array, Array]:
        return first, self.permute(second, [(device, self.devices - 1 - device) for device in range(self.devices)])

    def _shift(self, arrays: Any, distance: int, wraps: bool = True) -> Any:
        sources = (device for device in range(self.devices) if wraps or 0 <= device + distance < self.devices)
        return self.permute(arrays, [(source, (source + distance) % self.devices) for source in sources])


def add(first: Any, second: Any) -> Any:
    return jax.tree.map(jnp.add, first, second)


def take(stacks: Any, part: Part) -> Any:
    return jax.tree.map(lambda x: jax.lax.dynamic_index_in_dim(x, part.place, keepdims=False), stacks)


def _update(stacks: Any, part: Part, combine: Callable[[Any, Any], Any], terms: Any) -> Any:
    put = functools.partial(jax.lax.dynamic_update_index_in_dim, index=part.place, axis=0)
    return jax.tree.map(put, stacks, combine(take(stacks, part), terms))
