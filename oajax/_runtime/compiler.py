"""CUDA source to a cubin, with NVRTC through CuPy. It needs no GPU, driver or toolkit."""

import dataclasses
import functools
import hashlib
import importlib.metadata
import importlib.util
import re
import threading
from typing import Any

from oajax._runtime import cache
from oajax._runtime.architecture import Architecture
from oajax._runtime.source import Source

_OPTIONS = ("-std=c++20", "-default-device", "-frandom-seed=0", "--ptxas-options=-v")

_LOADING = threading.Lock()


class CompileError(RuntimeError):
    """A kernel did not compile. The message names it and carries the compiler's log."""


@dataclasses.dataclass(frozen=True)
class Binary:
    name: str
    symbol: str
    image: bytes
    threads: int
    shared_bytes: int


def obstacle() -> str | None:
    if importlib.util.find_spec("cupy") is None or nvrtc_version() is None:
        return "CuPy or NVRTC is missing: install oajax's cuda13 extra, or pip install cupy-cuda13x nvidia-cuda-nvrtc"
    return None


@functools.cache
def nvrtc_version() -> str | None:
    """From the package's metadata, because importing CuPy takes seconds and a warm cache does not need it."""
    return next((found.version for found in importlib.metadata.distributions(name="nvidia-cuda-nvrtc")), None)


@functools.cache
def compile_kernel(source: Source, architecture: Architecture) -> Binary:
    identity = (source.text, source.headers, _OPTIONS, architecture.name, nvrtc_version())
    key = hashlib.sha256(repr(identity).encode()).hexdigest()
    payload = cache.read(key)
    if payload is None:
        symbol, image, _ = run_nvrtc(source, architecture)
        payload = symbol.encode() + b"\0" + image
        cache.write(key, payload)
    name, _, image = payload.partition(b"\0")
    threads, shared_bytes = map(int, re.findall(rb"Li(\d+)E", name)[:2])
    return Binary(source.name, name.decode(), image, threads, shared_bytes)


def run_nvrtc(source: Source, architecture: Architecture) -> tuple[str, bytes, str]:
    """The entry's symbol, the cubin, and the log with ptxas's report of registers and spills."""
    with _LOADING:
        nvrtc = _load_nvrtc()
    names, texts = ([part.encode() for part in column] for column in zip(*source.headers.items(), strict=True))
    program = nvrtc.createProgram(source.text, f"{source.name}.cu", texts, names)
    try:
        nvrtc.addNameExpression(program, source.instance)
        nvrtc.compileProgram(program, [f"-arch={architecture.name}", *_OPTIONS])
        image = nvrtc.getCUBIN(program) + b"\0"  # CuPy drops the last byte, as if it ended a string.
        return nvrtc.getLoweredName(program, source.instance), image, nvrtc.getProgramLog(program)
    except nvrtc.NVRTCError as error:
        log = nvrtc.getProgramLog(program)
        raise CompileError(f"{source.name} did not compile for {architecture.name}: {error}\n{log}") from None
    finally:
        nvrtc.destroyProgram(program)


@functools.cache
def _load_nvrtc() -> Any:
    """CuPy loads NVRTC on first use, and NVRTC its built-ins. Two threads that both come first can fail."""
    from cupy.cuda import nvrtc

    program = nvrtc.createProgram("", "empty.cu", [], [])
    nvrtc.compileProgram(program, [])
    nvrtc.destroyProgram(program)
    return nvrtc
