"""A plan and its kernels as attributes of a custom call. kernels/launcher/plan.h reads them."""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from oajax._runtime.compiler import Binary
from oajax._runtime.expression import Constant, Integer, words
from oajax._runtime.plan import Buffer, Launch, LaunchPlan, PlanStep, TensorMap, Zero

FORMAT = 2
"""Part of the custom call's name, so that a stored program never meets a launcher that would misread it."""

_ZERO, _LAUNCH, _ALIASES, _IF_IT_FITS = range(4)
_POINTER, _SCALAR, _TENSOR_MAP = range(3)
_TENSOR_MAP_TYPES = {"uint32": 2, "float16": 6, "float32": 7, "bfloat16": 9}  # CUtensorMapDataType
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}  # CUtensorMapSwizzle


def encode(plan: LaunchPlan, binaries: Sequence[Binary]) -> dict[str, Any]:
    """`binaries` has one entry for each of `launches_in(plan.steps)`."""
    distinct = list(dict.fromkeys(binaries))
    program = [*_aliases(plan), *_steps(plan.steps, map(distinct.index, binaries))]

    table, images = [], b""
    for binary in distinct:
        digest = int.from_bytes(hashlib.sha256(binary.image).digest()[:8], "little", signed=True)
        parts = [f"{binary.name}\0".encode(), f"{binary.symbol}\0".encode(), binary.image]
        offsets = itertools.accumulate(map(len, parts[:-1]), initial=len(images))
        table += [digest, *offsets, len(binary.image), binary.threads, binary.shared_bytes]
        images += b"".join(parts)
    return {"steps": np.array(program, np.int64), "kernels": np.array(table, np.int64), "images": images}


def _aliases(plan: LaunchPlan) -> Iterator[int]:
    yield from (_ALIASES, len(plan.aliases))
    for operand, result in plan.aliases.items():
        yield from (operand, result.index)


def _steps(steps: Sequence[PlanStep], kernels: Iterator[int]) -> Iterator[int]:
    for step in steps:
        if isinstance(step, Zero):
            yield from (_ZERO, step.buffer.index)
        elif isinstance(step, Launch):
            yield from _launch(step, next(kernels))
        else:
            launch, otherwise = list(_launch(step.launch, next(kernels))), list(_steps(step.otherwise, kernels))
            yield from (_IF_IT_FITS, len(launch), len(otherwise), *launch, *otherwise)


def _launch(launch: Launch, kernel: int) -> Iterator[int]:
    passed = [value for value in launch.arguments.values() if not isinstance(value, bool | Constant)]
    yield from (_LAUNCH, kernel, launch.cluster, *words(launch.blocks), len(passed))
    for value in passed:
        yield from _argument(value)


def _argument(value: Buffer | TensorMap | Integer | float) -> Iterator[int]:
    if isinstance(value, Buffer):
        yield from (_POINTER, value.index)
    elif isinstance(value, TensorMap):
        element = _TENSOR_MAP_TYPES[value.buffer.dtype.name]
        yield from (_TENSOR_MAP, value.buffer.index, element, _SWIZZLES[value.swizzle_bytes], len(value.sizes))
        for size in (*value.sizes, *value.byte_strides):
            yield from words(size)
        yield from value.box
    else:
        yield from (_SCALAR, *words(int(np.float32(value).view(np.uint32)) if isinstance(value, float) else value))
