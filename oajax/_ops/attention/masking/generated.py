"""The C++ structs of `mask_fn` and `score_fn`.

kernels/attention/masking/pair_arrays.cuh has the types that they use.
"""

from oajax._ops.attention.masking.clipping import FAR, clipped_distances
from oajax._ops.attention.operands import Captured, PairFunction
from oajax._ops.scalar import cuda
from oajax._runtime.plan import Struct
from oajax._runtime.source import C_TYPES


def mask_struct(function: PairFunction | None, captured: Captured | None) -> Struct | str:
    if function is None or captured is None:
        return "NoMaskFn"
    (result,) = function.program.outputs
    return _struct(function, captured, [], "(const Pair& pair) -> bool", f"v{result}")


def score_struct(function: PairFunction | None, captured: Captured | None) -> Struct | str:
    if function is None or captured is None:
        return "NoScoreFn"
    outputs = function.split([f"v{number}" for number in function.program.outputs])
    least, most = clipped_distances(function.program)
    constants = [
        f"static constexpr bool kHasSlope = {str(function.has_slope).lower()};",
        f"static constexpr int kSides = {len(function.sides)}, kReads = {len(function.reads)};",
        f"static constexpr bool kClips = {str((least, most) != (-FAR, FAR)).lower()};",
        f"static constexpr int kLeastDistance = {least}, kMostDistance = {most};",
    ]
    lists = (f"{{{', '.join(names)}}}" for names in (outputs.of_sides, outputs.of_reads, outputs.places))
    result = f"{{{outputs.value}, {outputs.slope}, {', '.join(lists)}}}"
    return _struct(
        function, captured, constants, "(const Pair& pair, float dot, float factor) -> Score<kSides, kReads>", result
    )


def _struct(function: PairFunction, captured: Captured, constants: list[str], signature: str, result: str) -> Struct:
    arguments: cuda.Arguments = {
        "logit": ("dot", "factor"),
        "i": "pair.query",
        "j": "pair.key",
        "distance": "pair.distance",
    }
    body = cuda.statements(function.program, arguments, "side{}[pair]", "table{}[{index}]")
    captures = [f"side{number} = sides{number}[batch]" for number in range(len(captured.sides))]
    captures += [f"table{number} = tables{number}[batch]" for number in range(len(captured.tables))]
    lines = (
        "static constexpr bool kExists = true;",
        *constants,
        *(f"PairArray<{C_TYPES[x.dtype.name]}> sides{number};" for number, x in enumerate(captured.sides)),
        *(f"Batched<const {C_TYPES[x.dtype.name]}> tables{number};" for number, x in enumerate(captured.tables)),
        "DEVICE auto operator[](int64 batch) const {",
        f"  return [{', '.join(captures)}]{signature} {{",
        *(f"    {statement}" for statement in body),
        f"    return {result};",
        "  };",
        "}",
    )
    return Struct(lines)
