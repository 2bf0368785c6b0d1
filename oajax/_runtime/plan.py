"""Launch plans: which kernels run for one call, on which grids, with which arguments and scratch."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from oajax._runtime.architecture import PORTABLE, Tier
from oajax._runtime.expression import Constant, Integer, global_size, product
from oajax._runtime.target import Target

MAX_RUNS = 4
"""Of `IndexMap` in kernels/common/batched.cuh."""


@dataclasses.dataclass(frozen=True)
class Buffer:
    """An operand, result or scratch array in row-major order.

    `dims` is what a device holds of it, for grids, arguments and scratch. `shape` is global: it may choose kernels
    and tiles.
    """

    index: int
    dims: tuple[Integer, ...]
    dtype: np.dtype
    nbatch: int
    writable: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(global_size, self.dims))

    @property
    def core_dims(self) -> tuple[Integer, ...]:
        return self.dims[self.nbatch :]

    @property
    def core(self) -> tuple[int, ...]:
        return self.shape[self.nbatch :]


@dataclasses.dataclass(frozen=True)
class TensorMap:
    """A view of a buffer for the tensor memory accelerator, innermost axis first."""

    buffer: Buffer
    sizes: tuple[Integer, ...]
    byte_strides: tuple[Integer, ...]  # of every axis but the innermost
    box: tuple[int, ...]
    swizzle_bytes: int = 0


@dataclasses.dataclass(frozen=True)
class Struct:
    """A generated type, for a launch's `config`."""

    lines: tuple[str, ...]


Argument = Buffer | TensorMap | Integer | float | bool | Constant


@dataclasses.dataclass(frozen=True)
class Launch:
    file: str
    struct: str
    config: Mapping[str, Any]
    arguments: Mapping[str, Argument]  # by path of the struct's member
    blocks: Integer
    cluster: int
    blocks_per_sm: int


@dataclasses.dataclass(frozen=True)
class Zero:
    buffer: Buffer


@dataclasses.dataclass(frozen=True)
class IfItFits:
    """A launch whose clusters a device may refuse, and what that device runs in its place."""

    launch: Launch
    otherwise: tuple["PlanStep", ...]


PlanStep = Launch | Zero | IfItFits


def launches_in(steps: Sequence[PlanStep]) -> Iterator[Launch]:
    for step in steps:
        if isinstance(step, IfItFits):
            yield from launches_in((step.launch, *step.otherwise))
        elif isinstance(step, Launch):
            yield step


class LaunchPlan:
    """Collects the steps of one call. XLA may divide its split axes into these numbers of `shards`."""

    def __init__(self, target: Target, buffers: Sequence[Buffer], shards: tuple[int, ...]) -> None:
        self.architecture = target.planned
        self.tuning = target.tuning
        self.is_invariant = target.is_invariant
        self.buffers = list(buffers)
        self.shards = shards
        self.steps: list[PlanStep] = []
        self.aliases: dict[int, Buffer] = {}
        self.tier = PORTABLE
        self.passed_over: dict[Tier, str] = {}
        self._result = buffers[-1]

    @property
    def batch(self) -> Integer:
        """The number of batch elements on the device."""
        return product(self._result.dims[: self._result.nbatch])

    @property
    def global_batch(self) -> int:
        return math.prod(self._result.shape[: self._result.nbatch])

    def try_tier(self, tier: Tier, objection: str | None = None) -> bool:
        """Takes `tier` if the architecture has it and there is no objection. `explain` reports either outcome."""
        reason = self.architecture.obstacle_to(tier) or objection
        if reason is None:
            self.tier = tier
            self.passed_over.pop(tier, None)
        elif tier is not PORTABLE:
            self.passed_over[tier] = reason
        return reason is None

    def scratch(self, core: Sequence[Integer], dtype: DTypeLike) -> Buffer:
        """Uninitialised memory for each batch element."""
        nbatch = self._result.nbatch
        dims = (*self._result.dims[:nbatch], *core)
        self.buffers.append(Buffer(len(self.buffers), dims, np.dtype(dtype), nbatch, writable=True))
        return self.buffers[-1]

    def batched(self, buffer: Buffer | None, like: Buffer | None = None, rank: int = 0) -> dict[str, Any] | None:
        """The members of a `Batched<T>`, which reads a batch axis of size 1 with stride 0.

        The batch is the call's, or the first `rank` axes of `like`.
        """
        if buffer is None:
            return None
        if like is None:
            like, rank = self._result, self._result.nbatch
        return {"data": buffer, "offset": _batch_map(buffer, like, rank, len(buffer.shape)), "present": True}

    def each_batched(self, **buffers: Buffer | None) -> dict[str, Any]:
        return {member: self.batched(buffer) for member, buffer in buffers.items()}

    def batch_map(self, buffer: Buffer) -> dict[str, Any]:
        """The members of an `IndexMap` from the call's batch elements to the buffer's own."""
        return _batch_map(buffer, self._result, buffer.nbatch, buffer.nbatch)

    def overwrite(self, operand: Buffer, result: Buffer) -> None:
        """Puts `result` where `operand` is, unless that is shared. XLA copies an operand that is still needed."""
        if operand.shape == result.shape:
            self.aliases[operand.index] = result

    def zero(self, buffer: Buffer) -> None:
        self.steps.append(Zero(buffer))

    @contextlib.contextmanager
    def where_refused(self) -> Iterator[None]:
        """Steps added within replace the last launch, on a device that has no room for one of its clusters."""
        *earlier, launch = self.steps
        assert isinstance(launch, Launch)
        self.steps = []
        yield
        self.steps = [*earlier, IfItFits(launch, tuple(self.steps))]

    def launch(
        self,
        kernel: str,
        config: Mapping[str, Any],
        arguments: Mapping[str, Any],
        *,
        blocks: Integer,
        cluster: int = 1,
        blocks_per_sm: int = 1,
    ) -> None:
        """Adds a launch of `kernel`, given as "file:Struct".

        `config` becomes the struct's template argument: ints and bools are constants, and dtypes, strings and
        `Struct`s are types. `arguments` sets its members, nested as they are. None leaves a member at its default and
        a bool or a `Constant` is compiled in, so an unused feature costs nothing. All else is passed at launch.
        """
        file, struct = kernel.split(":")
        members = dict(_flatten("", arguments))
        self.steps.append(Launch(file, struct, config, members, blocks, cluster, blocks_per_sm))


def adjacent_axes(shape: Sequence[int], flags: Sequence[bool]) -> Iterator[tuple[bool, slice]]:
    """Groups the flagged axes into runs of one flag. Axes of size 1 fit in any run."""
    for flag, group in itertools.groupby((axis for axis in range(len(flags)) if shape[axis] != 1), flags.__getitem__):
        axes = list(group)
        yield flag, slice(axes[0], axes[-1] + 1)


def index_map(runs: Sequence[tuple[Integer, Integer | None]]) -> dict[str, Any]:
    """The members of an `IndexMap`, from each run's extent and stride, slowest first. A stride of None is 0."""
    extents = tuple(extent for extent, _ in runs)
    members = [
        {
            "divisor": product(extents[index + 1 :]) if index + 1 < len(runs) else None,
            "extent": extent if index else None,
            "stride": stride,
        }
        for index, (extent, stride) in enumerate(runs)
        if stride is not None
    ]
    if len(members) > MAX_RUNS:
        raise ValueError(
            f"an operand's batch axes alternate between shared and not more than {MAX_RUNS} times: broadcast it first"
        )
    return {f"runs[{index}]": member for index, member in enumerate(members)}


def _batch_map(buffer: Buffer, like: Buffer, rank: int, unit_from: int) -> dict[str, Any]:
    """Counts in units of the buffer's axes from `unit_from` on."""
    own = [buffer.shape[axis] == like.shape[axis] for axis in range(rank)]
    runs = adjacent_axes(like.shape, own)
    return index_map(
        [
            (product(like.dims[axes]), product(buffer.dims[axes.stop : unit_from]) if is_own else None)
            for is_own, axes in runs
        ]
    )


def _flatten(prefix: str, arguments: Mapping[str, Any]) -> Iterator[tuple[str, Argument]]:
    for name, value in arguments.items():
        if isinstance(value, Mapping):
            yield from _flatten(f"{prefix}{name}.", value)
        elif value is not None:
            yield prefix + name, value
