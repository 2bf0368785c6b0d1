"""The host executor: runs the shipped kernels, through the shipped launch plans, on a CPU.

Once installed, it serves `implementation="cuda"` on XLA's CPU back end. Other calls still get the jnp fallback.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import pathlib
import platform
import subprocess

import filelock
import jax

from oajax._runtime import compiler, lowering, unstable
from oajax._runtime.primitive import call_p
from oajax._runtime.source import KERNEL_ROOT

HERE = pathlib.Path(__file__).parent
BUILD = HERE.parents[1] / "build" / "host"
TARGET = "oajax_host_execute"
FLAGS = ["-std=c++20", "-shared", "-fPIC", "-fno-strict-aliasing", "-ffp-contract=off", "-w", f"-I{HERE}/include"]
FLAGS += ["-mavx2", "-mf16c", "-mfma"] * (platform.machine() == "x86_64")
QUICK_TO_BUILD = ["-Og", "-pipe", "-nostdlib", "-fno-exceptions", "-fno-asynchronous-unwind-tables"]
QUICK_TO_BUILD += ["-fwhole-program", "-finline-functions-called-once"]
# Most kernels run for less time than these passes take. With -O0 they would be too slow.
QUICK_TO_BUILD += ["-fno-tree-fre", "-fno-forward-propagate", "-fno-cprop-registers", "-fno-dce", "-fno-dse"]
QUICK_TO_BUILD += ["-fno-guess-branch-probability", "-fira-algorithm=priority", "-fira-region=one"]
QUICK_TO_BUILD += ["-fno-ira-share-spill-slots", "-fno-ira-share-save-slots", "-fno-thread-jumps", "-fno-tree-ccp"]
QUICK_TO_BUILD += ["-fdisable-rtl-combine", "-fdisable-rtl-postreload", "-fdisable-rtl-cse1"]
KERNEL_FLAGS = [*QUICK_TO_BUILD, "-fvisibility-inlines-hidden", "-fno-gnu-unique", f"-I{KERNEL_ROOT}"]

ENTRY = """
extern "C" [[gnu::externally_visible]] void entry(void** arguments) {{ host::invoke({instance}, arguments); }}
extern "C" [[gnu::externally_visible]] const int requirements[] = {{Kernel::kThreads, sizeof(Kernel::Shared)}};
"""


@functools.cache
def install():
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(executor()[TARGET]), platform="cpu")
    jax.ffi.register_ffi_target_as_batch_partitionable(TARGET)

    def lower(context, *operands, call):
        if call.target.implementation == "cuda":
            return lowering.lower_to_kernels(lowering.Backend(TARGET, compile_kernel), context, *operands, call=call)
        return lowering.lower_without_gpu(context, *operands, call=call)

    unstable.define_lowering(call_p, lower, platform="cpu")


def seed(value):
    """Sets the order in which blocks run from now on."""
    executor().oajax_host_seed(value)


@contextlib.contextmanager
def clusters_of_at_most(blocks):
    executor().oajax_host_limit_clusters(blocks)
    try:
        yield
    finally:
        executor().oajax_host_limit_clusters(16)


def take_calls():
    """The calls run since the last time: each one's first kernel, and the shapes of its buffers."""
    take = executor().oajax_host_take_log
    take.restype = ctypes.c_char_p
    lines = (line.split(" ") for line in take().decode().splitlines())
    return [(name, [tuple(map(int, shape.split(",")[:-1])) for shape in shapes]) for name, *shapes in lines]


@functools.cache
def executor():
    inputs = [*sorted(HERE.glob("*.cc")), *sorted(HERE.glob("*.h")), *sorted(KERNEL_ROOT.glob("launcher/*.h"))]
    arguments = [
        "-O3",
        "-flto",
        "-fno-semantic-interposition",
        f"-I{KERNEL_ROOT}",
        f"-I{jax.ffi.include_dir()}",
        *sorted(HERE.glob("*.cc")),
        "-ldl",
    ]
    library = build("executor", arguments, "", [jax.__version__, *(path.read_text() for path in inputs)])
    return ctypes.CDLL(str(library), mode=ctypes.RTLD_GLOBAL)


@functools.cache
def compile_kernel(source, architecture):
    _, _, entry = source.text.partition("\n")  # The first line includes the kernel's file.
    text = entry + ENTRY.format(instance=source.instance)
    arguments = [*KERNEL_FLAGS, "-Wl,-Bsymbolic", "-include", precompile(source), "-xc++", "-"]
    library = build(source.name, arguments, text, source.headers)
    threads, shared_bytes = (ctypes.c_int * 2).in_dll(ctypes.CDLL(str(library)), "requirements")
    return compiler.Binary(source.name, "entry", bytes(library), threads, shared_bytes)


def precompile(source):
    """The name under which to include the kernel's file. Its variants then share the parsing."""
    arguments = [*KERNEL_FLAGS, "-include", "cuda_builtins.h", "-xc++-header", KERNEL_ROOT / source.file]
    return build("header", arguments, "", source.headers, ".gch").with_suffix("")


@functools.cache
def host_headers():
    return [path.read_text() for path in sorted(HERE.glob("include/**/*.*"))]


def build(name, arguments, text, dependencies, suffix=".so"):
    """Compiles once per content, however many workers ask."""
    key = hashlib.sha256(repr((FLAGS, arguments, text, dependencies, host_headers())).encode()).hexdigest()
    library = BUILD / f"{name}-{key[:20]}{suffix}"
    BUILD.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(library.with_suffix(".lock")):
        if not library.exists():
            draft = library.with_suffix(".partial")
            command = [os.environ.get("CXX", "c++"), *FLAGS, *arguments, "-o", draft]
            result = subprocess.run(command, input=text, capture_output=True, text=True)
            if result.returncode:
                raise compiler.CompileError(f"{name} did not compile for the host:\n{result.stderr}")
            draft.replace(library)
    return library
