"""Checks Mamba-3's arguments, and sorts them into arrays and static options."""

from typing import Any

from jax import Array
from jax.lax import PrecisionLike

from oajax._ops import checks
from oajax._ops.mamba3.operands import Inputs, Options
from oajax._ops.tensor_cores import resolve_precision
from oajax._runtime.declarations import Axes, axes_of
from oajax.reference._arrays import accumulator, clip_to_int32
from oajax.reference.mamba3 import Mamba3State, Mamba3Weights, Rotary


def check_arguments(
    given: Inputs, rotary: Rotary, eps: float, precision: PrecisionLike, *, is_step: bool = False
) -> tuple[Inputs, Options]:
    def axes(field: str) -> Axes:
        return axes_of(Inputs)[field][1:] if is_step else axes_of(Inputs)[field]

    def with_its_rank(field: str) -> Array:
        x = checks.array(field, getattr(given, field), "float")
        checks.rank(field, x, ", ".join(axes(field)))
        return x

    q, v, angle_rate = map(with_its_rank, ("q", "v", "angle_rate"))
    batch = q.shape[: -len(axes("q"))]
    sizes = dict(zip(axes("q"), q.shape[len(batch) :], strict=True))
    sizes |= {"H": v.shape[-2], "P": v.shape[-1], "A": angle_rate.shape[-1]}
    options = _check_options(rotary, eps, precision, sizes)

    def per_token(field: str) -> Array:
        x = checks.array(field, getattr(given, field), "float")
        checks.declared(field, x, axes(field), sizes, batch)
        return x

    def like_q(field: str) -> Array:
        x = per_token(field)
        checks.same_dtype(field, x, "q", q)
        return x

    wide = accumulator(q.dtype)
    inputs = Inputs(
        q=q,
        k=like_q("k"),
        v=like_q("v"),
        z=None if given.z is None else like_q("z"),
        log_decay=per_token("log_decay").astype(wide),
        dt=per_token("dt").astype(wide),
        trap_logit=per_token("trap_logit").astype(wide),
        angle_rate=per_token("angle_rate").astype(wide),
        weights=_check_weights(given.weights, sizes, wide, has_gate=given.z is not None),
    )
    return inputs, options


def _check_options(rotary: Rotary, eps: float, precision: PrecisionLike, sizes: dict[str, int]) -> Options:
    heads, groups, state = sizes["H"], sizes["G"], sizes["N"]
    if groups == 0 or heads % groups:
        raise ValueError(f"v's heads must be a multiple of q's groups, got H = {heads} and G = {groups}")
    checks.choice("rotary", rotary, "half", "interleaved")
    if rotary == "half" and state % 2:
        raise ValueError(f'rotary="half" needs an even state size, got N = {state}')
    eps = checks.non_negative("eps", eps)
    if 2 * sizes["A"] > state:
        raise ValueError(f"angle_rate may have at most N / 2 = {state // 2} angles, got {sizes['A']}")
    return Options(rotary, eps, resolve_precision(precision))


def _check_weights(weights: Any, sizes: dict[str, int], dtype: Any, *, has_gate: bool) -> Mamba3Weights:
    if not isinstance(weights, Mamba3Weights):
        raise TypeError(f"weights must be an oajax.Mamba3Weights, got {type(weights).__name__}")
    if has_gate and weights.mimo_z is None:
        raise ValueError("weights.mimo_z is needed with z, got None")
    checked = _check_group("weights", Mamba3Weights, weights, sizes, dtype)
    return checked if has_gate else checked._replace(mimo_z=None)


def check_state(name: str, state: Any, batch: tuple[int, ...], inputs: Inputs) -> Mamba3State:
    if not isinstance(state, Mamba3State):
        raise TypeError(f"{name} must be an oajax.Mamba3State or None, got {type(state).__name__}")
    heads, rank, size = inputs.weights.k_bias.shape
    sizes = {"H": heads, "R": rank, "N": size, "P": inputs.v.shape[-1], "A": inputs.angles}
    return _check_group(name, Mamba3State, state, sizes, inputs.dt.dtype, batch)


def _check_group(
    name: str, kind: type, group: Any, sizes: dict[str, int], dtype: Any, batch: tuple[int, ...] | None = None
) -> Any:
    checked = {}
    for field, axes in axes_of(kind).items():
        if getattr(group, field) is not None or field not in group._field_defaults:
            x = checks.array(f"{name}.{field}", getattr(group, field), "float")
            checks.declared(f"{name}.{field}", x, axes, sizes, batch)
            checked[field] = x.astype(dtype)
    return kind(**checked)


def check_segment_ids(segment_ids: Any, tokens: tuple[int, ...]) -> Array:
    ids = checks.array("segment_ids", segment_ids, "integer")
    if ids.shape[-1:] != tokens[-1:]:
        checks.shape("segment_ids", ids, "..., L", tokens)
    return checks.broadcastable("segment_ids", ids, "..., L", tokens)


def check_lengths(lengths: Any, batch: tuple[int, ...], capacity: int) -> Array:
    lengths = checks.array("lengths", lengths, "integer")
    checks.shape("lengths", lengths, "...", batch)
    return clip_to_int32(lengths).clip(0, capacity)
