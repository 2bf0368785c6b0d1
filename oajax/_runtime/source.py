"""The CUDA source of one launch: an entry point that fills a kernel's struct and runs it."""

import dataclasses
import functools
import pathlib
import re
from typing import Any

import numpy as np

from oajax._runtime.expression import Constant
from oajax._runtime.plan import Argument, Buffer, Launch, Struct, TensorMap

_PACKAGE = pathlib.Path(__file__).parents[1]
# A wheel holds the kernels inside the package; a checkout holds them beside it.
KERNEL_ROOT = _PACKAGE / "kernels" if (_PACKAGE / "kernels").is_dir() else _PACKAGE.parent / "kernels"

C_TYPES = {
    "bool": "bool",
    "int32": "int",
    "uint32": "uint32",
    "int64": "int64",
    "uint64": "uint64",
    "float8_e4m3fn": "e4m3",
    "float16": "f16",
    "bfloat16": "bf16",
    "float32": "float",
}

_ENTRY = """\
#include "{file}"
using namespace oajax;

struct Config {{
{config}
}};
using Kernel = {struct}<Config>;

template <int kThreads, int kSharedBytes>
__global__ void __launch_bounds__(kThreads, {blocks_per_sm}) {name}({parameters}) {{
  Kernel kernel{{}};
{assignments}
  kernel.run(*static_cast<Kernel::Shared*>(dynamic_shared_memory()));
}}
"""


@dataclasses.dataclass(frozen=True)
class KernelSource:
    name: str
    file: str
    text: str

    @property
    def instance(self) -> str:
        """The entry point. Its mangled name tells the block size and shared memory that the kernel declares."""
        return f"{self.name}<Kernel::kThreads, sizeof(Kernel::Shared)>"

    @property
    def headers(self) -> dict[str, str]:
        return _read_with_includes(self.file)


def entry_name(launch: Launch) -> str:
    return "oajax" + re.sub("[A-Z]", lambda capital: "_" + capital[0].lower(), launch.struct)


def generate(launch: Launch) -> KernelSource:
    name = entry_name(launch)
    parameters: list[str] = []
    assignments = []
    for member, value in launch.arguments.items():
        if isinstance(value, bool | Constant):
            assignments.append(f"  kernel.{member} = {int(value) if isinstance(value, bool) else value.value};")
            continue
        parameter = f"a{len(parameters)}"
        parameters.append(f"{_parameter_type(value)} {parameter}")
        assignments.append(f"  kernel.{member} = {'&' * isinstance(value, TensorMap)}{parameter};")
    text = _ENTRY.format(
        file=launch.file,
        config="\n".join(_declare(*item) for item in launch.config.items()),
        struct=launch.struct,
        blocks_per_sm=launch.blocks_per_sm,
        name=name,
        parameters=", ".join(parameters),
        assignments="\n".join(assignments),
    )
    return KernelSource(name, launch.file, text)


def _parameter_type(value: Argument) -> str:
    if isinstance(value, Buffer):
        return f"{'' if value.writable else 'const '}{C_TYPES[value.dtype.name]}*"
    if isinstance(value, TensorMap):
        return "const __grid_constant__ TensorMap"
    return "float" if isinstance(value, float) else "int64"


def _declare(name: str, value: Any) -> str:
    if isinstance(value, Struct):
        return "\n".join([f"  struct {name} {{", *(f"    {line}" for line in value.lines), "  };"])
    if isinstance(value, int):
        return f"  static constexpr {type(value).__name__} {name} = {str(value).lower()};"
    return f"  using {name} = {value if isinstance(value, str) else C_TYPES[np.dtype(value).name]};"


@functools.cache
def _read_with_includes(file: str) -> dict[str, str]:
    files = {file: (KERNEL_ROOT / file).read_text(encoding="utf-8")}
    for included in re.findall(r'^#include "(.+)"', files[file], re.MULTILINE):
        files |= _read_with_includes(included)
    return files
