"""The public Mamba-3 functions."""

import dataclasses
from typing import Any

from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from oajax import reference
from oajax._ops import checks
from oajax._ops.mamba3.arguments import check_arguments, check_lengths, check_segment_ids, check_state
from oajax._ops.mamba3.gradients import run_sequence, run_step
from oajax._ops.mamba3.operands import Inputs
from oajax._ops.rounding import may_round, rounded_if
from oajax._runtime import Implementation
from oajax._runtime.notes import without_promise
from oajax.reference.mamba3 import Mamba3State, Mamba3Weights, Rotary, segment_starts, zero_state

_WHOLE_SEQUENCES = "Give mamba3_mimo each whole sequence in a row of its own"


def mamba3_mimo(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    log_decay: ArrayLike,
    dt: ArrayLike,
    trap_logit: ArrayLike,
    angle_rate: ArrayLike,
    weights: Mamba3Weights,
    *,
    z: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    initial_state: Mamba3State | None = None,
    return_state: bool = False,
    rotary: Rotary = "half",
    eps: float = 1e-5,
    precision: PrecisionLike = None,
    lengths: ArrayLike | None = None,
    implementation: Implementation = None,
) -> Any:
    """The Mamba-3 MIMO recurrence with its output stage, differentiable in every input, weight and state.

    q, k, v and z share a dtype; the others may be float32 beside them. The kernels serve R ≤ 8, N ≤ 256,
    P ≤ 128 and any length.

    Args:
        q: `[..., L, R, G, N]`. Head h reads group `h // (H / G)`.
        k: Like q.
        v: `[..., L, H, P]`.
        log_decay: `[..., L, H]`, at most 0. It may be -inf, which forgets the past.
        dt: `[..., L, H]`, the step size.
        trap_logit: `[..., L, H]`. Its sigmoid is the share of the step given to this token, not the last.
        angle_rate: `[..., L, H, A]` or `[..., L, 1, A]` with 2A ≤ N. The angles are the running sum of dt times it.
        weights: See `Mamba3Weights`.
        z: Like v; turns the SiLU gate on.
        segment_ids: Integers `[..., L]`. The state resets wherever they change, also to an id seen before.
        initial_state: Of the first segment; zero by default.
        return_state: Also return the last segment's final `Mamba3State`.
        rotary: Angle a turns channels `(a, a + N/2)` with "half", and `(2a, 2a + 1)` with "interleaved".
        eps: Of the RMS norm.
        precision: For float32, "highest" gives float32 accuracy; otherwise products use TF32.
            "BF16_BF16_F32" allows bfloat16, as docs/precision.md describes.
        lengths: Integers `[...]`, clamped to `[0, L]`. Later tokens never matter, even NaN. Their output and gradients
            are 0, and the final state is that after the last real token.
        implementation: As for `softmax`.

    Returns:
        An array like v, or that and the state.
    """
    given = Inputs(q, k, v, z, log_decay, dt, trap_logit, angle_rate, weights)
    inputs, options = check_arguments(given, rotary, eps, precision)
    target = checks.target("mamba3_mimo", implementation)
    options = dataclasses.replace(options, return_state=checks.flag("return_state", return_state))
    batch, length = inputs.v.shape[:-3], inputs.v.shape[-3]
    starts = None if segment_ids is None else segment_starts(check_segment_ids(segment_ids, (*batch, length)))
    if initial_state is not None:
        initial_state = check_state("initial_state", initial_state, batch, inputs)
    if lengths is not None:
        inputs = inputs._replace(lengths=check_lengths(lengths, batch, length))
    if length == 0:
        y, state = inputs.v, initial_state or zero_state(inputs.v.sum(-3), inputs.angles, inputs.weights)
    else:
        q, k, v, z = rounded_if(may_round(precision, inputs.v), (inputs.q, inputs.k, inputs.v, inputs.z))
        is_a_part = initial_state is not None or segment_ids is not None
        with without_promise("mamba3_mimo in chunks or on packed documents", _WHOLE_SEQUENCES, applies=is_a_part):
            y, state = run_sequence(options, target, inputs._replace(q=q, k=k, v=v, z=z), starts, initial_state)
        y = y.astype(inputs.v.dtype)
    return (y, state) if return_state else y


def mamba3_step(
    state: Mamba3State | None,
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    log_decay: ArrayLike,
    dt: ArrayLike,
    trap_logit: ArrayLike,
    angle_rate: ArrayLike,
    weights: Mamba3Weights,
    *,
    z: ArrayLike | None = None,
    rotary: Rotary = "half",
    eps: float = 1e-5,
    implementation: Implementation = None,
) -> tuple[Array, Mamba3State]:
    """One token of `mamba3_mimo`, in one kernel and in float32. A donated state is updated in place.

    Args:
        state: From an earlier step or from `mamba3_mimo`; None to start.
        q: `[..., R, G, N]`. It and the other arguments are those of `mamba3_mimo` without the L axis.

    Returns:
        An array like v, `[..., H, P]`, and the new state.
    """
    given = Inputs(q, k, v, z, log_decay, dt, trap_logit, angle_rate, weights)
    inputs, options = check_arguments(given, rotary, eps, "highest", is_step=True)
    target = checks.target("mamba3_step", implementation)
    batch = inputs.v.shape[:-2]
    if state is None:
        state = zero_state(inputs.v, inputs.angles, inputs.weights)
    state = check_state("state", state, batch, inputs)
    if implementation == "xla":
        return reference.mamba3_step(
            state, q, k, v, log_decay, dt, trap_logit, angle_rate, weights, z=z, rotary=rotary, eps=eps
        )
    with without_promise("mamba3_step", _WHOLE_SEQUENCES):
        return run_step(options, target, inputs, state)
