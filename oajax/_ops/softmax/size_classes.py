"""How many threads share a softmax line, and where they hold it. kernels/softmax/slice.cuh explains the terms.

| A line of | Goes to | Held in |
|---|---|---|
| up to 32 vectors | part of a warp | registers |
| up to 1,024 values | a warp | registers |
| up to 8,192 values | a block | registers |
| up to 64 KiB | a block | shared memory |
| up to 1 MiB, on Hopper | a cluster | shared memory |
| more | several blocks, which read it twice | shared memory |

The bytes are those of all of a pass's inputs. Lines that are no whole number of vectors go to shared memory sooner.
"""

import dataclasses

from oajax._ops.sizes import next_power_of_two, vector_width
from oajax._runtime import ceil_div

_THREADS = 256
# The backward pass holds two arrays, and 512 threads get 128 registers each.
_MAX_THREADS, _MAX_VALUES = 512, 32
_MAX_CLUSTER = 16
# Shared memory for a block. With several blocks on a processor, some load while others reduce or store. The most is a
# little over 64 KiB, so that a ragged line of 64 KiB fits.
_STAGED_BYTES, _MAX_STAGED_BYTES = 36 * 1024, 72 * 1024
_SHORTEST_RAGGED = 100  # Below it, too many vectors are cut by an end of their line.


@dataclasses.dataclass(frozen=True)
class Lines:
    length: int
    inner: int
    itemsize: int
    arrays: int  # that the pass reads
    can_stage: bool  # whether the values are used as they lie in memory
    can_be_ragged: bool  # whether a line lies equally far into a vector in every array
    has_clusters: bool


@dataclasses.dataclass(frozen=True)
class SizeClass:
    inner: bool
    vector: int
    steps: int
    along: int
    across: int
    cluster: int = 1
    staged: int = 0
    ragged: bool = False

    def parts(self, length: int) -> int:
        span = self.along * self.steps * (1 if self.inner else self.vector)
        return max(ceil_div(length + self.ragged * (self.vector - 1), span), self.cluster)

    @property
    def lines_per_block(self) -> int:
        return self.across * (self.vector if self.inner else 1)

    @property
    def config(self) -> dict[str, int]:
        return {f"k{name.title()}": value for name, value in dataclasses.asdict(self).items()}


def size_class(lines: Lines) -> SizeClass:
    if lines.inner > 1:
        return _strided(lines)
    is_ragged = lines.length * lines.itemsize % 16 != 0
    if lines.can_stage and (
        lines.can_be_ragged and lines.length >= _SHORTEST_RAGGED if is_ragged else lines.length > _THREADS * _MAX_VALUES
    ):
        return _staged(lines, is_ragged)
    return _in_registers(lines)


def _in_registers(lines: Lines) -> SizeClass:
    vector = vector_width(lines.length, lines.itemsize)
    vectors, most_steps = lines.length // vector, min(_MAX_VALUES // vector, 16)
    if vectors > _MAX_THREADS * most_steps:
        cluster = next_power_of_two(ceil_div(vectors, _THREADS * most_steps))
        if lines.has_clusters and cluster <= _MAX_CLUSTER:
            return SizeClass(False, vector, ceil_div(vectors, cluster * _THREADS), _THREADS, 1, cluster)
        return SizeClass(False, vector, most_steps, _THREADS, 1)
    # Short lines share a warp, and need no shared memory. 32 bytes in flight for each thread cover the latency.
    steps = min(max(next_power_of_two(vectors) // 32, 32 // (vector * lines.itemsize)), most_steps)
    along = next_power_of_two(ceil_div(vectors, steps))
    return SizeClass(False, vector, ceil_div(vectors, along), along, max(_THREADS // along, 1))


def _staged(lines: Lines, is_ragged: bool) -> SizeClass:
    vector = 16 // lines.itemsize
    vectors = ceil_div(lines.length + is_ragged * (vector - 1), vector)
    size, steps = 16 * vectors * lines.arrays, _STAGED_BYTES // (16 * _THREADS * lines.arrays)
    cluster = min(next_power_of_two(ceil_div(size, _STAGED_BYTES)), _MAX_CLUSTER) if lines.has_clusters else 1
    if size <= _MAX_STAGED_BYTES:
        cluster = 1
    if size <= cluster * _MAX_STAGED_BYTES:
        along = min(next_power_of_two(ceil_div(vectors, steps)), _THREADS)
        steps = ceil_div(vectors, cluster * along)
        return SizeClass(False, vector, steps, along, _THREADS // along, cluster, lines.arrays, is_ragged)
    if cluster > 1 and lines.arrays == 2 and not is_ragged and lines.length <= cluster * _MAX_THREADS * _MAX_VALUES:
        # The second array goes to registers.
        return SizeClass(False, vector, ceil_div(vectors, cluster * _MAX_THREADS), _MAX_THREADS, 1, cluster, 1)
    return cut_class(lines)


def cut_class(lines: Lines) -> SizeClass:
    """For a pass that does not have to hold whole lines."""
    vector, is_ragged = 16 // lines.itemsize, lines.length * lines.itemsize % 16 != 0
    vectors = ceil_div(lines.length + is_ragged * (vector - 1), vector)
    if 16 * vectors * lines.arrays <= _STAGED_BYTES or (is_ragged and not lines.can_be_ragged):
        return size_class(dataclasses.replace(lines, has_clusters=False))
    parts = ceil_div(16 * vectors * lines.arrays, _STAGED_BYTES)
    return SizeClass(False, vector, ceil_div(vectors, parts * _THREADS), _THREADS, 1, 1, lines.arrays, is_ragged)


def _strided(lines: Lines) -> SizeClass:
    vector = vector_width(lines.inner, 4)
    most_steps = min(_MAX_VALUES // vector, 16)
    along = next_power_of_two(ceil_div(lines.length, most_steps))
    # Memory moves in sectors of 32 bytes, so fewer lines than that side by side would waste it.
    across = max(_THREADS // along, 32 // (vector * lines.itemsize), 4)
    if along * across > _MAX_THREADS:
        return SizeClass(True, vector, most_steps, _MAX_THREADS // 16, 16)
    return SizeClass(True, vector, ceil_div(lines.length, along), along, across)
