"""How many threads share a softmax line, by its length. kernels/softmax/slice.cuh explains the terms."""

import dataclasses

from oajax._ops.sizes import next_power_of_two, vector_width

_THREADS = 256
# The backward pass holds two arrays, and 512 threads get 128 registers each.
_MAX_THREADS, _MAX_VALUES = 512, 32


@dataclasses.dataclass(frozen=True)
class SizeClass:
    inner: bool
    vector: int
    steps: int
    along: int
    across: int

    @property
    def span(self) -> int:
        """The positions of a line that one block holds."""
        return self.along * self.steps * (1 if self.inner else self.vector)

    @property
    def lines_per_block(self) -> int:
        return self.across * (self.vector if self.inner else 1)

    @property
    def config(self) -> dict[str, int]:
        return {f"k{name.title()}": value for name, value in dataclasses.asdict(self).items()}


def size_class(length: int, inner: int, itemsize: int) -> SizeClass:
    return _contiguous(length, itemsize) if inner == 1 else _strided(length, inner, itemsize)


def _contiguous(length: int, itemsize: int) -> SizeClass:
    vector = vector_width(length, itemsize)
    vectors = next_power_of_two(length // vector)
    most_steps = min(_MAX_VALUES // vector, 16)
    if vectors > _MAX_THREADS * most_steps:
        return SizeClass(False, vector, most_steps, _THREADS, 1)
    # Short rows share a warp, and need no shared memory. Two loads in flight per thread cover the latency.
    steps = 1 if vectors < 4 else min(max(vectors // 32, 2), most_steps)
    along = vectors // steps
    return SizeClass(False, vector, steps, along, max(_THREADS // along, 1))


def _strided(length: int, inner: int, itemsize: int) -> SizeClass:
    vector = vector_width(inner, 4)
    positions = next_power_of_two(length)
    steps = min(positions, _MAX_VALUES // vector, 16)
    along = positions // steps
    # Memory moves in sectors of 32 bytes, so fewer lines than that side by side would waste it.
    across = max(_THREADS // along, 32 // (vector * itemsize), 4)
    if along * across > _MAX_THREADS:
        return SizeClass(True, vector, steps, _MAX_THREADS // 16, 16)
    return SizeClass(True, vector, steps, along, across)
