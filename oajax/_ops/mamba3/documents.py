"""Keeps a NaN or an infinity, a *fault*, within its document.

A product over a chunk gives the tokens of other documents a weight of 0, which does not stop a NaN. So the scan runs on
finite stand-ins, and NaN is then put back in every result that depends on a fault, for a whole token of a head.
This file does that in jnp, and repair.py plans it for the kernels.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from oajax._ops.mamba3.operands import Inputs, Outputs
from oajax.reference.mamba3 import spread_groups

# Far enough past these, a decay is 0 and a sigmoid is 0 or 1, even in float64.
_RESET, _SATURATED = -1000.0, 1000.0
# A decay may be a document's reset. Inputs of 0 would give the norm nothing to divide by.
STAND_INS = dict.fromkeys(("q", "k", "v", "z", "dt", "trap_logit", "angle_rate", "initial_ssm"), 1.0) | {
    "log_decay": _RESET
}


def with_documents(inputs: Inputs, starts: Array) -> Inputs:
    """Resets the state at `starts`. The infinities that are allowed become finite, so that all others are faults."""
    tokens = jax.lax.broadcasted_iota(jnp.int32, starts.shape, starts.ndim - 1)
    log_decay = jnp.where(starts[..., None], inputs.log_decay + _RESET, inputs.log_decay)
    return inputs._replace(
        log_decay=jnp.maximum(log_decay, _RESET),
        trap_logit=jnp.clip(inputs.trap_logit, -_SATURATED, _SATURATED),
        document_starts=jax.lax.cummax(jnp.where(starts, tokens, 0), starts.ndim - 1),
    )


def with_stand_ins(inputs: Inputs) -> Inputs:
    present = {name: x for name in STAND_INS if (x := getattr(inputs, name)) is not None}
    return inputs._replace(**{name: jnp.where(jnp.isfinite(x), x, STAND_INS[name]) for name, x in present.items()})


def isolated(scan: Callable[[Inputs], Outputs], inputs: Inputs) -> Outputs:
    """The jnp form, for one sequence. A mark is 0 or NaN, and ordinary autodiff takes it to the derivatives."""
    heads = inputs.v.shape[1]

    def mark(x: Array | None, kept_axes: int = 2) -> Any:
        return 0 if x is None else (0 * x.astype(inputs.dt.dtype)).sum(range(kept_axes, x.ndim))

    def within_a_document(earlier: tuple[Array, Array], later: tuple[Array, Array]) -> tuple[Array, Array]:
        return later[0], later[1] + jnp.where(earlier[0] == later[0], earlier[1], 0)

    starts = inputs.document_starts[:, None]
    writes = sum(map(mark, (spread_groups(inputs.k, heads), inputs.v, inputs.angle_rate)))
    writes += sum(map(mark, (inputs.log_decay, inputs.dt, inputs.trap_logit)))
    writes += sum(mark(weight, 1)[None] for weight in jax.tree.leaves(inputs.weights))
    if inputs.initial_ssm is not None:
        writes += jnp.where(starts == 0, mark(inputs.initial_ssm, 1)[None], 0)
    _, states = jax.lax.associative_scan(within_a_document, (starts, writes))
    results = states + mark(spread_groups(inputs.q, heads)) + mark(inputs.z)

    # The slope of a square is NaN where the mark is.
    y, final = _linear(scan(_with_finite_tangents(with_stand_ins(inputs))), _same, transpose=_without_faults)
    y = (y.astype(results.dtype) + jnp.square(results)[..., None]).astype(y.dtype)
    return Outputs(y, None if final is None else final + jnp.square(states[-1])[:, None, None])


def _with_finite_tangents(inputs: Inputs) -> Inputs:
    present = {name: x for name in STAND_INS if (x := getattr(inputs, name)) is not None}
    return inputs._replace(**_linear(present, _without_faults, transpose=_same))


def _linear(arrays: Any, function: Callable[[Any], Any], transpose: Callable[[Any], Any]) -> Any:
    """`function(arrays)`, which JAX applies to their tangents too. Their cotangents get `transpose`."""
    return jax.lax.custom_linear_solve(_same, arrays, lambda _, x: function(x), lambda _, x: transpose(x))


def _without_faults(arrays: Any) -> Any:
    return jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0), arrays)


def _same(arrays: Any) -> Any:
    return arrays
