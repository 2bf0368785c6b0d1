"""Traces a user's function for `explain` or `check_invariant`, with notes that only those two read."""

import contextlib
import re
from collections.abc import Callable
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name

from oajax._runtime import unstable

DERIVATIVE = "the derivative of an oajax operation", "Check a function that returns forward values alone"
_takes_notes = jax.make_user_context(False)  # It is in `jit`'s cache key, so no program that runs holds a note.


def trace_with_notes(function: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
    """The closed jaxpr. Arrays and `jax.ShapeDtypeStruct`s are traced, and other leaves are passed as they are."""
    leaves, structure = jax.tree.flatten((arguments, keywords))
    arrays = {index: x for index, x in enumerate(leaves) if hasattr(x, "shape") and not isinstance(x, type)}

    def of_arrays(traced: dict[int, Any]) -> Any:
        arguments, keywords = jax.tree.unflatten(structure, [traced.get(index, x) for index, x in enumerate(leaves)])
        return function(*arguments, **keywords)

    with _takes_notes(True):
        return jax.make_jaxpr(of_arrays)(arrays)


def note_jnp(operation: str, reason: str) -> None:
    """Shows `explain` a call that never reaches the primitive. The callback only keeps the note from being dropped."""
    if _takes_notes.value:
        jax.debug.callback(lambda _: None, checkpoint_name(0, f"oajax:{operation}:{reason}"))


def jnp_note_of(equation: Any) -> list[str] | None:
    """The operation and the reason."""
    is_note = equation.primitive.name == "name" and equation.params["name"].startswith("oajax:")
    return equation.params["name"].split(":", 2)[1:] if is_note else None


def without_promise(what: str, advice: str, *, applies: bool = True) -> contextlib.AbstractContextManager[Any]:
    """Tells `check_invariant` that the promise does not cover what is traced within."""
    is_noted = applies and _takes_notes.value
    return jax.named_scope(f"oajax<{what}|{advice}>") if is_noted else contextlib.nullcontext()


def promise_note_of(equation: Any) -> tuple[str, ...] | None:
    """What it is, and the advice."""
    found = re.search(r"oajax<(.+?)\|(.+?)>", unstable.scopes_of(equation))
    return found.groups() if found else None
