"""CUDA source to a cubin, with NVRTC through CuPy. It needs no GPU, driver or toolkit."""

import contextlib
import ctypes
import dataclasses
import functools
import hashlib
import os
import re
from typing import Any

from oajax._runtime import cache, toolchain
from oajax._runtime.architecture import Architecture
from oajax._runtime.source import KernelSource

_OPTIONS = ("-std=c++20", "-default-device", "--ptxas-options=-v")
# Without it, a cubin's inner names change with every compile, and JAX's compilation cache then misses.
_SEED, _FIRST_WITH_SEED = "-frandom-seed=0", (12, 9)


class CompileError(RuntimeError):
    """A kernel did not compile. The message names it and carries the compiler's log."""


@dataclasses.dataclass(frozen=True)
class Binary:
    name: str
    symbol: str
    image: bytes
    threads: int
    shared_bytes: int


@functools.cache
def compile_kernel(source: KernelSource, architecture: Architecture) -> Binary:
    nvrtc = _found_nvrtc()
    identity = (source.text, source.headers, _options(architecture), nvrtc.version, nvrtc.file_bytes)
    key = hashlib.sha256(repr(identity).encode()).hexdigest()
    payload = cache.read(key)
    if payload is None:
        symbol, image, _ = run_nvrtc(source, architecture)
        payload = symbol.encode() + b"\0" + image
        cache.write(key, payload)
    name, _, image = payload.partition(b"\0")
    threads, shared_bytes = map(int, re.findall(rb"Li(\d+)E", name)[:2])
    return Binary(source.name, name.decode(), image, threads, shared_bytes)


def run_nvrtc(source: KernelSource, architecture: Architecture) -> tuple[str, bytes, str]:
    """The entry's symbol, the cubin, and the log with ptxas's report of registers and spills."""
    with toolchain.LOADING:
        nvrtc = _load_nvrtc()
    names, texts = ([part.encode() for part in column] for column in zip(*source.headers.items(), strict=True))
    program = nvrtc.createProgram(source.text, f"{source.name}.cu", texts, names)
    try:
        nvrtc.addNameExpression(program, source.instance)
        nvrtc.compileProgram(program, _options(architecture))
        image = nvrtc.getCUBIN(program) + b"\0"  # CuPy drops the last byte, as if it ended a string.
        return nvrtc.getLoweredName(program, source.instance), image, nvrtc.getProgramLog(program)
    except nvrtc.NVRTCError as error:
        log = nvrtc.getProgramLog(program)
        raise CompileError(f"{source.name} did not compile for {architecture.name}: {error}\n{log}") from None
    finally:
        nvrtc.destroyProgram(program)


def _options(architecture: Architecture) -> list[str]:
    seed = [_SEED] if _found_nvrtc().version >= _FIRST_WITH_SEED else []
    return [f"-arch={architecture.name}", *_OPTIONS, *seed]


def _found_nvrtc() -> toolchain.Nvrtc:
    nvrtc = toolchain.find_nvrtc()
    assert nvrtc is not None, "lowering asks `toolchain.obstacle` first"
    return nvrtc


@functools.cache
def _load_nvrtc() -> Any:
    """Importing CuPy takes seconds, so it waits for the first kernel that is not in the cache."""
    found = _found_nvrtc()
    # NVRTC 13.0 from pip does not look beside itself for its built-ins.
    for built_ins in found.path.parent.glob(f"libnvrtc-builtins.so.{toolchain.dotted(found.version)}"):
        ctypes.CDLL(str(built_ins))
    _give_cupy_a_folder()
    from cupy.cuda import nvrtc

    program = nvrtc.createProgram("", "empty.cu", [], [])
    nvrtc.compileProgram(program, [])
    nvrtc.destroyProgram(program)
    return nvrtc


def _give_cupy_a_folder() -> None:
    """CuPy cannot be imported unless its own cache folder exists or can be made. We write nothing there."""
    own = os.environ.get("CUPY_CACHE_DIR", os.path.expanduser("~/.cupy/kernel_cache"))
    for folder in (own, str(cache.directory()), os.sep):
        with contextlib.suppress(OSError):
            os.makedirs(folder, exist_ok=True)
            if folder != own:
                os.environ["CUPY_CACHE_DIR"] = folder
            return
