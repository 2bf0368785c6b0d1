"""Finds what takes a function's results out of the promise of `batch_invariant`."""

import dataclasses
import functools
import itertools
import math
import pathlib
import re
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from oajax import reference
from oajax._runtime import planning, unstable
from oajax._runtime.explain import expanded
from oajax._runtime.linear_map import is_inexact, linear_p
from oajax._runtime.notes import DERIVATIVE, promise_note_of, trace_with_notes
from oajax._runtime.passes import Composite
from oajax._runtime.primitive import call_p
from oajax._runtime.target import batch_invariant
from oajax._runtime.unstable import Frame
from oajax.reference._arrays import ANY_ORDER

_FRAMEWORKS = ("jax", "oajax", "flax", "equinox", "haiku", "keras", "optax", "chex", "jaxtyping", "einops")

_SUM = "a float sum", "Within a token, use oajax's norms or softmax, or oajax.linear with a column of ones"
_ELSEWHERE = "Compute it outside the function, or from elementwise operations"
# By the name of a primitive: what it is, and what to use in its place.
_UNORDERED = {
    "dot_general": ("a matrix product", "Use oajax.linear, or oajax.dot_product_attention for attention"),
    "ragged_dot_general": ("a grouped product", "Use oajax.ragged_dot or oajax.moe_experts"),
    "conv_general_dilated": ("a convolution", "Add shifted copies of the input, or use oajax.linear on its patches"),
    "dot_product_attention_fwd_wrapper": ("cuDNN's attention", "Use oajax.dot_product_attention"),
    **dict.fromkeys(("reduce_sum", "reduce"), _SUM),
    **dict.fromkeys(("reduce_prod", "cumprod"), ("a product along an axis", _ELSEWHERE)),
    **dict.fromkeys(("cumsum", "cumlogsumexp"), ("a running float sum", "Sum integers, or add in a jax.lax.scan")),
    **dict.fromkeys(("reduce_window_sum", "reduce_window"), ("a sum over windows", "Add shifted copies of the input")),
    **dict.fromkeys(
        ("scatter-add", "scatter-sub", "scatter-mul"),
        ("a scatter that accumulates", "Use oajax.moe_combine, or pass unique_indices=True if that holds"),
    ),
    **dict.fromkeys(
        ("psum", "psum_invariant", "reduce_scatter"),
        ("a float sum over devices", "Gather the terms, and add them one by one"),
    ),
    **dict.fromkeys(
        ("fft", "triangular_solve", "cholesky", "lu", "qr", "geqrf", "svd", "eigh"),
        ("a library routine that adds floats", _ELSEWHERE),
    ),
}
# By the name of any framework's function that holds the primitive. The first match counts.
_REPLACEMENTS = {
    r"^(Linear|Dense|EinsumDense|LoRA|Embed)\w*\.": "Use oajax.linear",
    r"^RMSNorm": "Use oajax.rms_norm",
    r"^LayerNorm": "Use oajax.layer_norm",
    r"[Aa]ttention": "Use oajax.dot_product_attention",
    r"softmax|logsumexp": "Use oajax.softmax, oajax.log_softmax or oajax.softmax_cross_entropy",
}
_OVER_TOKENS = ("linear_cross_entropy", "linear_token_loss", "moe_balance_loss")


def check_invariant(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> None:
    """Raises a `ValueError` if the results of `function(*arguments, **keywords)` are not batch invariant.

    It traces the function inside `batch_invariant`, and compiles and runs nothing. On any platform, it judges oajax's
    calls as a GPU would run them. The error lists each of XLA's float products, convolutions and sums on which a result
    depends, and each oajax call that the promise does not cover, with your line and what to use in its place.

    Args:
        function: Anything that `jax.jit` could trace. Return each token's values, and not their mean.
        arguments: As for `explain`.
        keywords: The same.
    """
    with batch_invariant():
        program = trace_with_notes(function, arguments, keywords)
        caller = [Frame(x.filename, x.lineno or 0, x.name) for x in reversed(traceback.extract_stack()[:-1])]
        findings = dict.fromkeys(_findings(unstable.live_jaxpr(program), caller))
    if findings:
        raise ValueError("\n  ".join(["the results depend on operations that are not batch invariant:", *findings]))


def _findings(jaxpr: Any, callers: Sequence[Frame]) -> Iterator[str]:
    for equation in unstable.equations_behind_results(jaxpr):
        stack = [*unstable.own_frames(equation), *callers]
        types = [x.aval for x in equation.invars]
        if note := promise_note_of(equation):
            yield _finding(stack, *note)
        elif equation.primitive is linear_p:
            yield _finding(stack, *DERIVATIVE)
        elif equation.primitive is call_p:
            yield from _findings_in_call(equation.params["call"], types, stack)
        elif equation.primitive.name in _UNORDERED and not _is_exact(equation, types):
            yield _finding(stack, *_in_context(stack, *_UNORDERED[equation.primitive.name]))
        else:
            for inner in unstable.jaxprs_within(equation):
                yield from _findings(inner, stack)


def _findings_in_call(call: Any, types: Sequence[Any], stack: Sequence[Frame]) -> Iterator[str]:
    if not call.has_work(types):
        return
    if isinstance(call.op_pass, Composite):
        yield from _findings(unstable.live_jaxpr(expanded(call, types)), stack)
    elif cause := planning.obstacle(dataclasses.replace(call, target=call.target.on(jax.local_devices())), types):
        yield _finding(stack, f"{call.op_pass.name} without kernels", f"The cause is that {cause}")
    elif not call.target.is_invariant:
        yield _finding(stack, f"{call.op_pass.name} inside batch_invariant(False)", "Remove that context")


def _is_exact(equation: Any, types: Sequence[Any]) -> bool:
    """Whether the order of its terms cannot matter."""
    name, parameters = equation.primitive.name, equation.params
    if not any(map(is_inexact, types)) or ANY_ORDER in unstable.scopes_of(equation):
        return True
    shape = types[0].shape
    if name == "dot_general":  # An outer product, as of rotary angles, adds nothing.
        return math.prod(shape[axis] for axis in parameters["dimension_numbers"][0][0]) <= 1
    if name in ("reduce_sum", "reduce_prod"):
        return math.prod(shape[axis] for axis in parameters["axes"]) <= 2
    if name in ("reduce", "reduce_window"):
        return not any(x.primitive.name in ("add", "mul") for x in parameters["jaxpr"].eqns)
    return name.startswith("scatter") and (parameters["unique_indices"] or math.prod(types[1].shape[:-1]) <= 1)


def _finding(stack: Sequence[Frame], what: str, advice: str) -> str:
    users = next((frame for frame in stack if _owner(frame.file) is None), stack[-1])
    return f"{users.file}:{users.line}: {what}. {advice}."


def _in_context(stack: Sequence[Frame], what: str, advice: str) -> tuple[str, str]:
    """The same, with what the layer or the function that the user's line calls tells about them."""
    called = [(_owner(x.file), x.function) for x in itertools.takewhile(lambda x: _owner(x.file), stack)]
    for owner, name in reversed(called):
        if owner == "oajax" and name in reference.__all__:
            of_ours = "Return each token's values" if name in _OVER_TOKENS else "Call the kernels, and not the jnp form"
            return f"{what} in oajax's {name}", of_ours
    matches = (text for pattern, text in _REPLACEMENTS.items() for _, name in called if re.search(pattern, name))
    for owner, name in called:
        if owner not in ("jax", "python") and name.endswith((".__call__", ".call")):
            hint = ", or oajax.flax.use_invariant_layers on an NNX model" * (owner == "flax")
            return f"{what} in {owner}'s {name.partition('.')[0]}", next(matches, advice) + hint
    return what, next(matches, advice)


@functools.cache
def _owner(file: str) -> str | None:
    """The framework that a file belongs to, "python" for the standard library, or None if it is the user's."""
    path = pathlib.Path(file)
    for name in _FRAMEWORKS:
        if any(path.is_relative_to(folder) for folder in getattr(sys.modules.get(name), "__path__", ())):
            return name
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return "python" if path.is_relative_to(sysconfig.get_path("stdlib")) and not is_installed else None
