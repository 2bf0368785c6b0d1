"""How many threads share a softmax line, and where they hold it. kernels/softmax/slice.cuh explains the terms.

docs/architecture.md has the classes as a table.
"""

import dataclasses
import math

from oajax._ops.sizes import next_power_of_two, round_up, vector_width
from oajax._runtime import ceil_div

_THREADS = 256
# The backward pass holds two arrays, and 512 threads get 128 registers each.
_MAX_THREADS, _MAX_VALUES = 512, 32
_MAX_CLUSTER = 16
PORTABLE_CLUSTER = 8  # A device with clusters may refuse larger ones.
# Shared memory for a block. With three on an SM, some load while others reduce or store. It is a little over
# 64 KiB, so that a ragged line of 64 KiB fits. Blocks that need not hold a whole line take half.
_STAGED_BYTES = 72 * 1024
_SPLIT_BYTES = _STAGED_BYTES // 2
_FEW_BYTES = 8 << 20
_HALF_AN_SM = 112 << 10
_MOST_PICKED = 64  # single values for a thread, or twice as many where that saves reading a line twice
_SECTOR = 32
_LONGEST_PACKED, _PACKED_VALUES = 256, 24  # In shorter lines, too many vectors are cut by an end.


@dataclasses.dataclass(frozen=True)
class Lines:
    length: int
    inner: int
    itemsize: int
    arrays: int  # that the pass reads
    can_stage: bool  # whether the values are used as they lie in memory
    can_be_ragged: bool  # whether a line lies equally far into a vector in every array
    can_pack: bool  # whether the pass needs nothing but these arrays
    has_clusters: bool
    shared_bytes: int  # that a block may have
    count: int  # on all devices
    is_invariant: bool = False
    can_fold: bool = False  # whether the pass has no array of its own for each line or position

    @property
    def can_start_early(self) -> bool:
        """Whether vectors may be aligned in memory and not in the line, which moves values between threads."""
        return self.can_be_ragged and not self.is_invariant

    @property
    def is_ragged(self) -> bool:
        return self.length * self.itemsize % 16 != 0

    @property
    def vectors(self) -> int:
        """The most runs of 16 bytes that a line touches."""
        return ceil_div((self.length - self.is_ragged) * self.itemsize, 16) + self.is_ragged

    @property
    def bytes(self) -> int:
        return 16 * self.vectors * self.arrays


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
    packed: bool = False
    width: int = 0
    fold: int = 1

    def splits(self, length: int) -> int:
        span = self.along * self.steps * (1 if self.inner else self.vector)
        return max(ceil_div(length + self.ragged * (self.vector - 1), span), self.cluster)

    def with_spare_registers(self) -> "SizeClass":
        """Twice the threads share a line that would fill their registers, for a kernel that needs those for more."""
        if self.staged or self.packed or self.cluster > 1 or 2 * self.steps * self.vector <= _MAX_VALUES:
            return self
        along = min(2 * self.along, _MAX_THREADS)
        steps = ceil_div(self.steps * self.along, along)
        return dataclasses.replace(self, steps=steps, along=along, across=max(_THREADS // along, 1))

    @property
    def lines_per_block(self) -> int:
        return self.across * (self.vector if self.inner else 1)

    @property
    def config(self) -> dict[str, int]:
        return {f"k{name.title()}": value for name, value in dataclasses.asdict(self).items()}


def size_class(lines: Lines) -> SizeClass:
    if lines.inner > 1:
        return _interleaved(lines) or _staged_side_by_side(lines) or _strided(lines)
    if not lines.is_ragged:
        return _staged(lines) if lines.can_stage and lines.length > _THREADS * _MAX_VALUES else _in_registers(lines)
    if lines.length <= _LONGEST_PACKED:
        return _packed(lines) if lines.can_pack and lines.can_be_ragged else _in_registers(lines)
    return _staged(lines) if lines.can_stage and lines.can_start_early else _in_registers(lines)


def _packed(lines: Lines) -> SizeClass:
    along = next_power_of_two(ceil_div(lines.length, _PACKED_VALUES))
    steps = ceil_div(lines.length, along)
    return SizeClass(
        True, next_power_of_two(_PACKED_VALUES // steps + 1) // 2, steps, along, _THREADS // along, packed=True
    )


def _in_registers(lines: Lines) -> SizeClass:
    vector = vector_width(lines.length, lines.itemsize)
    vectors, most_steps = lines.length // vector, min(_MAX_VALUES // vector, 16)
    if vectors > _MAX_THREADS * most_steps:
        cluster = next_power_of_two(ceil_div(vectors, _THREADS * most_steps))
        if lines.has_clusters and cluster <= _MAX_CLUSTER:
            return SizeClass(False, vector, ceil_div(vectors, cluster * _THREADS), _THREADS, 1, cluster)
        return SizeClass(False, vector, most_steps, _THREADS, 1)
    # Short lines share a warp, and need no shared memory. Two loads in flight per thread cover the latency.
    steps = 1 if vectors < 4 else min(max(next_power_of_two(vectors) // 32, 2), most_steps)
    along = next_power_of_two(ceil_div(vectors, steps))
    return SizeClass(False, vector, ceil_div(vectors, along), along, max(_THREADS // along, 1))


def _staged(lines: Lines) -> SizeClass:
    vector, vectors = 16 // lines.itemsize, lines.vectors
    cluster = min(next_power_of_two(ceil_div(lines.bytes, _STAGED_BYTES)), _MAX_CLUSTER) if lines.has_clusters else 1
    if lines.bytes <= cluster * _STAGED_BYTES:
        # A few ragged lines take as long as a thread does, so more threads share each.
        room = _SPLIT_BYTES // 2 if lines.is_ragged and lines.count * lines.bytes < _FEW_BYTES else _SPLIT_BYTES
        along = min(next_power_of_two(ceil_div(lines.bytes * _THREADS, room)), _THREADS)
        steps = ceil_div(vectors, cluster * along)
        return SizeClass(False, vector, steps, along, _THREADS // along, cluster, lines.arrays, lines.is_ragged)
    if cluster > 1 and lines.arrays == 2 and lines.itemsize == 4 and lines.bytes <= 2 * cluster * _STAGED_BYTES:
        # The second array goes to registers, where 16-bit values would take twice the room.
        steps = ceil_div(vectors, cluster * _MAX_THREADS)
        return SizeClass(False, vector, steps, _MAX_THREADS, 1, cluster, 1, lines.is_ragged)
    return split_class(lines)


def split_class(lines: Lines) -> SizeClass:
    """For a pass that does not have to hold whole lines."""
    if lines.bytes <= _SPLIT_BYTES or (lines.is_ragged and not lines.can_start_early):
        return size_class(dataclasses.replace(lines, has_clusters=False))
    steps = ceil_div(lines.vectors, ceil_div(lines.bytes, _SPLIT_BYTES) * _THREADS)
    return SizeClass(False, 16 // lines.itemsize, steps, _THREADS, 1, 1, lines.arrays, lines.is_ragged)


def _interleaved(lines: Lines) -> SizeClass | None:
    """Blocks that shared out a few lines would each write parts of the same sectors."""
    row_bytes = lines.inner * lines.itemsize
    is_awkward = row_bytes % _SECTOR != 0 and lines.inner <= _MAX_THREADS and lines.length * row_bytes >= 8192
    if not (is_awkward and lines.can_stage and lines.can_be_ragged):
        return None
    # Threads that share a line lie a power of two apart. With more lines than threads, none do.
    across = next_power_of_two(lines.inner) if lines.inner <= _THREADS else round_up(lines.inner, 32)
    position_bytes = row_bytes * lines.arrays
    few, many = max(_THREADS // across, 1), _MAX_THREADS // across
    for along, room in ((few, _SPLIT_BYTES), (many, min(_HALF_AN_SM, lines.shared_bytes - 8192))):
        if lines.length * position_bytes <= room and lines.length <= 2 * _MOST_PICKED * along:
            return SizeClass(
                True, 1, ceil_div(lines.length, along), along, across, staged=lines.arrays, width=lines.inner
            )
    steps = min(_SPLIT_BYTES // (few * position_bytes), _MOST_PICKED)
    return SizeClass(True, 1, steps, few, across, staged=lines.arrays, width=lines.inner)


def _staged_side_by_side(lines: Lines) -> SizeClass | None:
    """In registers, 16-bit values take the room of floats, and a block would hold too few bytes of each position."""
    if not lines.can_stage or lines.itemsize != 2 or lines.inner % 16 or lines.length <= 256:
        return None
    # Runs of 64 bytes matter more than a second block on the SM.
    for across, room in (
        (8, _STAGED_BYTES),
        (4, min(2 * _STAGED_BYTES, lines.shared_bytes - 8192)),
        (2, _STAGED_BYTES),
    ):
        along = _THREADS // across
        steps = ceil_div(lines.length, along)
        if across <= lines.inner // 8 and 16 * _THREADS * steps * lines.arrays <= room:
            return SizeClass(True, 8, steps, along, across, staged=lines.arrays)
    return None


def _strided(lines: Lines) -> SizeClass:
    vector = vector_width(lines.inner, 4)
    most_steps = min(_MAX_VALUES // vector, 16)
    along = next_power_of_two(ceil_div(lines.length, most_steps))
    # Memory moves in sectors of 32 bytes, so fewer lines than that side by side would waste it.
    across = max(_THREADS // along, _SECTOR // (vector * lines.itemsize), 4)
    if along * across > _MAX_THREADS:
        fold = math.gcd(lines.length, 4 // vector) if lines.can_fold and lines.itemsize == 2 else 1
        if fold > 1:  # `fold` positions of W lines are one position of `fold` W lines, which has wider vectors.
            return SizeClass(True, vector * fold, _MAX_VALUES // (vector * fold), 4, 64, fold=fold)
        across = 64 if lines.inner * lines.itemsize % _SECTOR else 16  # so that few sectors are shared between blocks
        return SizeClass(True, vector, most_steps, _MAX_THREADS // across, across)
    return SizeClass(True, vector, ceil_div(lines.length, along), along, across)
