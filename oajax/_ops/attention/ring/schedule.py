"""Where each device's tokens lie, which of their pairs it attends to in each step, and what it sends to the others."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from oajax._ops.sums import add_tangents
from oajax._runtime.explicit import mesh_axes


class Run(NamedTuple):
    """Of tokens in the sequence."""

    start: Any
    length: Any


class Block(NamedTuple):
    """One call of attention on this device's queries and on one device's keys, in int32 scalars."""

    queries: tuple[Run, ...]  # as they lie in memory
    keys: tuple[Run, ...]
    query_offset: Array  # for the band alone
    query_length: Array | None = None
    key_length: Array | None = None
    has_sinks: Any = False


class Leg(NamedTuple):
    """Keys pass this many times from device d to device d + direction."""

    direction: int
    hops: int
    wraps: bool = False  # Otherwise the first devices get zeros, in the place of keys that the window hides from them.


class Terms(NamedTuple):
    """What a block gives, or all blocks together."""

    staying: Any
    of_keys: Any = None


@dataclasses.dataclass(frozen=True)
class Ring:
    """Each device keeps its own shard."""

    axis_name: Hashable
    devices: int
    queries: int  # of a shard
    keys: int
    legs: tuple[Leg, ...]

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

    def arrange(self, x: Array, axis: int, *, is_query: bool) -> Array:
        """From a shard to the tokens that this device holds."""
        return x

    def restore(self, out: Array) -> Array:
        """The inverse, for the output."""
        return out

    def own_blocks(self) -> list[Block]:
        return [self.block_with(self.device)._replace(has_sinks=True)]

    def block_with(self, source: Array) -> Block:
        queries, keys = Run(self.device * self.queries, self.queries), Run(source * self.keys, self.keys)
        return Block((queries,), (keys,), queries.start - keys.start)

    def go_round(self, keys: Any, visit: Callable[[Block, Any], Terms], merge: Callable[[Any, Any], Any]) -> Terms:
        """Calls `visit` with each block and its keys. It merges the terms that stay, and adds up those of the keys.

        A shard leaves for the next device before the work on it starts. The sums for its keys follow a step behind.
        """
        visit = jax.jit(visit)  # All blocks then share one copy of the kernels.

        def join(totals: Terms, terms: Terms) -> Terms:
            return Terms(merge(totals.staying, terms.staying), add_tangents(totals.of_keys, terms.of_keys))

        def passed_on(totals: Terms, distance: int) -> Terms:
            return totals._replace(of_keys=self._shift(totals.of_keys, distance))

        def work(leg: Leg, totals: Terms, keys: Any, hop: Any) -> Terms:
            source = (self.device - leg.direction * hop) % self.devices
            return join(passed_on(totals, leg.direction), visit(self.block_with(source), keys))

        def advance(leg: Leg, carry: tuple[Terms, Any], hop: Array) -> tuple[Any, None]:
            totals, keys = carry
            upcoming = self._shift(keys, leg.direction, leg.wraps)
            return (work(leg, totals, keys, hop), upcoming), None

        totals = functools.reduce(join, [visit(block, keys) for block in self.own_blocks()])
        for leg in self.legs:
            carry, hops = (totals, self._shift(keys, leg.direction, leg.wraps)), np.arange(1, leg.hops, dtype=np.int32)
            totals, last = jax.lax.scan(functools.partial(advance, leg), carry, hops)[0] if hops.size else carry
            totals = passed_on(work(leg, totals, last, leg.hops), -leg.direction * leg.hops)
        return totals

    def _shift(self, arrays: Any, distance: int, wraps: bool = True) -> Any:
        sources = (device for device in range(self.devices) if wraps or 0 <= device + distance < self.devices)
        return self.permute(arrays, [(source, (source + distance) % self.devices) for source in sources])


class BalancedRing(Ring):
    """For a causal mask, under which the last of many contiguous shards has nearly twice the mean work.

    Device d of n swaps the second half of its shard with device n - 1 - d, and then holds an early and a late run. Of
    another device's keys, either all its queries see the early run, or its late queries see both runs. So the late
    queries and the early keys come first in memory, and each step is one call in which a length hides half the pairs.
    """

    def arrange(self, x: Array, axis: int, *, is_query: bool) -> Array:
        kept, sent = jnp.split(x, [self._kept], axis)
        received = self._swap(sent)
        leads = self._keeps_the_early_run(self.device) != is_query
        return jnp.where(leads, jnp.concatenate([kept, received], axis), jnp.concatenate([received, kept], axis))

    def restore(self, out: Array) -> Array:
        orders = jnp.split(out, [self.queries - self._kept], -3)[::-1], jnp.split(out, [self._kept], -3)
        kept, received = jax.tree.map(functools.partial(jnp.where, self._keeps_the_early_run(self.device)), *orders)
        return jnp.concatenate([kept, self._swap(received)], -3)

    def own_blocks(self) -> list[Block]:
        early, late = self._runs(self.device)
        block, whole = functools.partial(Block, (late, early), (early, late)), early.length + late.length
        return [block(-late.length, whole, whole, has_sinks=True), block(early.length, late.length, whole)]

    def block_with(self, source: Array) -> Block:
        (early, late), keys = self._runs(self.device), self._runs(source)
        is_after, whole = early.start > keys[0].start, early.length + late.length
        lengths = jnp.where(is_after, whole, late.length), jnp.where(is_after, keys[0].length, whole)
        return Block((late, early), keys, whole, *lengths)

    @property
    def _kept(self) -> int:
        return (self.queries + 1) // 2

    def _keeps_the_early_run(self, device: Array) -> Array:
        return 2 * device < self.devices

    def _runs(self, device: Array) -> tuple[Run, Run]:
        """The early one and the late one."""
        kept = Run(device * self.queries, np.int32(self._kept))
        received = Run((self.devices - 1 - device) * self.queries + self._kept, np.int32(self.queries - self._kept))
        choose = functools.partial(jnp.where, self._keeps_the_early_run(device))
        return jax.tree.map(choose, (kept, received), (received, kept))

    def _swap(self, x: Array) -> Array:
        return self.permute(x, [(device, self.devices - 1 - device) for device in range(self.devices)])


def choose_ring(axis_name: Hashable, devices: int, queries: int, keys: int, band: tuple[Any, Any]) -> Ring:
    """`band` has bounds on the visible `key - query` that hold whatever is traced. None is no bound."""
    sizes, (lowest, highest) = (axis_name, devices, queries, keys), band
    whole = (Leg(1, devices - 1, wraps=True),) * (devices > 1)
    if not (isinstance(queries, int) and isinstance(keys, int)):
        return Ring(*sizes, whole)
    is_causal = highest is not None and highest <= 0 and (lowest is None or lowest <= (1 - devices) * queries)
    if is_causal and queries == keys > 1 and devices > 1:
        return BalancedRing(*sizes, whole)

    seer, seen = np.indices((devices, devices))
    distance, sees = seen * keys - seer * queries, np.ones((devices, devices), bool)
    if lowest is not None:
        sees &= distance + keys > lowest
    if highest is not None:
        sees &= distance - queries < highest
    legs = [Leg(sign, int((sign * (seer - seen)).max(where=sees, initial=0))) for sign in (1, -1)]
    return Ring(*sizes, whole if sum(leg.hops for leg in legs) >= devices else tuple(leg for leg in legs if leg.hops))


def position(runs: tuple[Run, ...], index: Array) -> Array:
    """In the sequence, of the token with this index in memory."""
    first, last = runs[0], runs[-1]
    return index + (
        first.start if len(runs) == 1 else jnp.where(index < first.length, first.start, last.start - first.length)
    )
