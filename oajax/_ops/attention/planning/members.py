"""A kernel's members, from a named tuple of buffers and the axes that it declares."""

from collections.abc import Callable
from typing import Any

from oajax._runtime import Buffer
from oajax._runtime.declarations import Axes, axes_of, may_be_shared


def array_members(operands: Any, batched: Callable[[Buffer | None], Any]) -> dict[str, Any]:
    """Each is named as its field, with a number if that holds several."""

    def member(buffer: Buffer | None, axes: Axes) -> Any:
        """A `Batched`, or a `PairArray` if its heads, rows and columns may be shared."""
        if buffer is None or not axes or not all(map(may_be_shared, axes)):
            return batched(buffer)
        heads, rows, columns = buffer.shape[-3:]
        return {
            "array": batched(buffer),
            "head_stride": rows * columns if heads > 1 else None,
            "query_stride": columns if rows > 1 else None,
            "varies_with_key": columns > 1,
        }

    members, declared = {}, axes_of(operands.__class__)
    for field, value in operands._asdict().items():
        if field not in declared:
            members[field] = value and array_members(value, batched)
        elif isinstance(value, tuple):
            members |= {f"{field}{number}": member(buffer, declared[field]) for number, buffer in enumerate(value)}
        else:
            members[field] = member(value, declared[field])
    return members
