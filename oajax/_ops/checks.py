"""Trace-time checks. Each error names the argument, what was expected and what came."""

import itertools
import math
import numbers
import sys
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from oajax._runtime import Implementation, Target, current_target
from oajax._runtime.declarations import Axes, letter, may_be_shared
from oajax._runtime.notes import note_jnp
from oajax._runtime.unstable import is_traced, maps_over_numpy
from oajax._values import as_number, brief

_LIBRARIES = ("oajax", "jax", "flax")
_KINDS = {"float": jnp.floating, "integer": jnp.integer, "bool": jnp.bool_}


def target(operation: str, implementation: Implementation) -> Target:
    checked = current_target(implementation)
    if implementation == "xla":
        note_jnp(operation, 'it was called with implementation="xla"')
    return checked


def callers_level() -> int:
    """The `stacklevel` at which a warning points to the user's line."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return next((level for level, name in enumerate(modules, 1) if name.partition(".")[0] not in _LIBRARIES), 1)


def array(name: str, value: Any, *kinds: str) -> Array:
    """`value` as an array whose dtype is of one of `kinds`: "float", "integer" or "bool"."""
    if not isinstance(value, Array | np.ndarray | np.generic | numbers.Number) and not hasattr(value, "__jax_array__"):
        raise TypeError(f"{name} must be an array, got {type(value).__name__}")
    dtype = getattr(value, "dtype", None)
    if not isinstance(value, Array) and (dtype is None or jnp.issubdtype(dtype, jnp.number) or dtype == np.bool_):
        value = jnp.asarray(value)
    if not any(jnp.issubdtype(value.dtype, _KINDS[kind]) for kind in kinds):
        article = "an" if kinds[0] == "integer" else "a"
        raise TypeError(f"{name} must have {article} {' or '.join(kinds)} dtype, got {value.dtype}")
    # `vmap` wraps a NumPy array unconverted, and under `jit` JAX's `custom_vjp` then fails an assertion.
    return jax.device_put(value) if maps_over_numpy(value) else value


def rank(name: str, x: Array, axes: str) -> None:
    """`axes` names the trailing axes, as in "T, N, H"."""
    if x.ndim < len(axes.split(",")):
        raise ValueError(f"{name} must have shape [..., {axes}], got {x.shape}")


def exact_rank(name: str, x: Array, axes: str) -> None:
    if x.ndim != len(axes.split(",")):
        raise ValueError(f"{name} must have shape [{axes}], got {x.shape}")


def shape(name: str, x: Array, axes: str, *allowed: Sequence[int]) -> None:
    if x.shape not in map(tuple, allowed):
        expected = " or ".join(str(tuple(option)) for option in allowed)
        raise ValueError(f"{name} must have shape [{axes}] = {expected}, got {x.shape}")


def weight(x: Array, matrix: Array, columns: str) -> None:
    """`[D, columns]`, for `x [..., D]`."""
    rank("x", x, "D")
    exact_rank("weight", matrix, f"D, {columns}")
    if matrix.shape[0] != x.shape[-1]:
        hint = ". Pass an embedding as `embedding.T`" if matrix.shape[1] == x.shape[-1] else ""
        raise ValueError(f"weight must have shape [D, {columns}] with D = {x.shape[-1]}, got {matrix.shape}{hint}")


def same_dtype(name: str, x: Array, other_name: str, other: Array) -> None:
    if x.dtype != other.dtype:
        raise TypeError(f"{name} must have the dtype of {other_name}, {other.dtype}, got {x.dtype}")


def broadcastable(name: str, x: Array, axes: str, full: Sequence[int]) -> Array:
    """`x` with the rank of `full`, and not expanded."""
    if x.ndim > len(full) or any(own not in (1, size) for own, size in zip(x.shape[::-1], full[::-1], strict=False)):
        raise ValueError(f"{name} must broadcast to [{axes}] = {tuple(full)}, got {x.shape}")
    return jax.lax.broadcast_to_rank(x, len(full))


def declared(name: str, x: Array, axes: Axes, sizes: Mapping[str, int], batch: Sequence[int] | None = None) -> None:
    """Checks `x` against its declaration, given the size of each letter. With `batch`, it has those axes too."""
    choices = [(sizes[letter(axis)], 1) if may_be_shared(axis) else (sizes[axis],) for axis in axes]
    allowed = [(*(batch or ()), *core) for core in itertools.product(*choices)]
    shape(name, x, ", ".join(axes if batch is None else ("...", *axes)), *allowed)


def indexable(name: str, size: Any) -> None:
    """For an axis whose positions become int32 indices. A symbolic size passes."""
    if isinstance(size, int) and size >= 2**31:
        raise ValueError(f"{name} must be below 2^31, because indices are int32, got {size}")


def routes(expert_indices: Any, dense: Array) -> Array:
    """`expert_indices [..., K]` for the tokens of `dense [..., E]`."""
    indexable("E", dense.shape[-1])
    indices = array("expert_indices", expert_indices, "integer")
    rank("expert_indices", indices, "K")
    shape("expert_indices", indices, "..., K", (*dense.shape[:-1], indices.shape[-1]))
    return indices


def key(name: str, value: Any, rows: tuple[int, ...] = ()) -> Array:
    """A typed or a raw JAX key, or one for each of `rows`."""
    dtype = getattr(value, "dtype", None)
    is_typed = dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key)
    is_raw = dtype == jnp.uint32 and value.shape[-1:] in ((2,), (4,))
    if not (is_typed or is_raw) or value.shape[: value.ndim - is_raw] not in ((), rows):
        got = type(value).__name__ if dtype is None else f"{dtype}{list(value.shape)}"
        of_rows = f", or one for each row of [...] = {rows}" if rows else ""
        raise TypeError(f"{name} must be one key from jax.random.key or jax.random.PRNGKey{of_rows}, got {got}")
    return value


def choice(name: str, value: Any, *choices: str) -> None:
    if not isinstance(value, str) or value not in choices:
        *others, last = (f'"{one}"' for one in choices)
        raise ValueError(f"{name} must be {', '.join(others)} or {last}, got {brief(value)}")


def _static(name: str, value: Any) -> Any:
    if is_traced(value):
        raise TypeError(f"{name} is compiled in, so it must not be traced, got {brief(value)}")
    return as_number(value)


def count(name: str, value: Any, least: int = 0, most: int | None = None) -> int:
    value = _static(name, value)
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be an int, got {brief(value)}")
    if int(value) < least or (most is not None and int(value) > most):
        raise ValueError(
            f"{name} must be at least {least}{'' if most is None else f' and at most {most}'}, got {value}"
        )
    return int(value)


def flag(name: str, value: Any) -> bool:
    value = _static(name, value)
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {brief(value)}")
    return value


def number(name: str, value: Any) -> float:
    value = _static(name, value)
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {brief(value)}")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, got {value}")
    return float(value)


def non_negative(name: str, value: Any) -> float:
    if (checked := number(name, value)) < 0:
        raise ValueError(f"{name} must not be negative, got {checked}")
    return checked


def softcap(value: Any) -> float | None:
    if value is None:
        return None
    if (checked := number("softcap", value)) <= 0:
        raise ValueError(f"softcap must be positive or None, got {checked}")
    return checked


def temperature(value: Any, tokens: Sequence[int], dtype: Any) -> Array | None:
    """With the rank of `tokens`, and not expanded. It is None for the number 1."""
    value = as_number(value)
    if isinstance(value, numbers.Real):
        with np.errstate(over="ignore"):
            rounded = np.asarray(number("temperature", value), dtype)
        if not jnp.finfo(dtype).tiny <= rounded < np.inf:
            raise ValueError(f"temperature must be positive, and within the range of {dtype}, got {value}")
        return None if value == 1 else jnp.full((1,) * len(tokens), rounded)
    if value is None:
        raise TypeError("temperature must be a number or an array, got None. The default is 1")
    return broadcastable("temperature", array("temperature", value, "float", "integer"), "...", tokens).astype(dtype)


def scalar(name: str, value: Any) -> float | Array:
    """A number, which can be compiled in, or a traced 0-d array."""
    value = as_number(value)
    if isinstance(value, numbers.Real):
        return number(name, value)
    value = array(name, value, "float", "integer")
    if value.ndim:
        raise ValueError(f"{name} must be a scalar, got shape {value.shape}")
    return value
