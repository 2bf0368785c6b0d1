"""Checks Mamba-3's arguments, and sorts them into arrays and static options."""

import dataclasses
from typing import Any, NamedTuple

from jax import Array
from jax.lax import Precision, PrecisionLike

from oajax._ops import checks
from oajax._ops.tensor_cores import resolve_precision
from oajax.reference._arrays import accumulator
from oajax.reference.mamba3 import Mamba3State, Mamba3Weights, Rotary


class Inputs(NamedTuple):
    """Arrays, or a plan's buffers. Once checked, all but the first four are at least float32."""

    q: Any  # [L, R, G, N]
    k: Any
    v: Any  # [L, H, P]
    z: Any
    log_decay: Any  # [L, H]
    dt: Any
    trap_logit: Any
    angle_rate: Any  # [L, H or 1, A]; None if A is 0
    weights: Any
    initial_ssm: Any = None  # [H, P, N]; states.py says in which frame


@dataclasses.dataclass(frozen=True)
class Options:
    rotary: Rotary
    eps: float
    precision: Precision
    return_state: bool = False


def check_arguments(
    given: Inputs, rotary: Rotary, eps: float, precision: PrecisionLike, length: str = "L, "
) -> tuple[Inputs, Options]:
    """`length` is empty for one token, which has no such axis."""
    q, v = checks.array("q", given.q, "float"), checks.array("v", given.v, "float")
    checks.rank("q", q, f"{length}R, G, N")
    checks.rank("v", v, f"{length}H, P")
    tokens, (rank, groups, state), (heads, dim) = q.shape[:-3], q.shape[-3:], v.shape[-2:]
    if groups == 0 or heads % groups:
        raise ValueError(f"v's heads must be a multiple of q's groups, got H = {heads} and G = {groups}")
    if rotary not in ("half", "interleaved"):
        raise ValueError(f'rotary must be "half" or "interleaved", got {rotary!r}')
    if rotary == "half" and state % 2:
        raise ValueError(f'rotary="half" needs an even state size, got N = {state}')
    if (eps := checks.number("eps", eps)) < 0:
        raise ValueError(f"eps must not be negative, got {eps}")

    def like_q(name: str, value: Any, axes: str, shape: tuple[int, ...]) -> Array:
        x = checks.array(name, value, "float")
        checks.shape(name, x, axes, shape)
        checks.same_dtype(name, x, "q", q)
        return x

    def widened(name: str, value: Any, axes: str, *shapes: tuple[int, ...]) -> Array:
        x = checks.array(name, value, "float")
        checks.shape(name, x, axes, *shapes)
        return x.astype(accumulator(q.dtype))

    angle_rate = checks.array("angle_rate", given.angle_rate, "float")
    checks.rank("angle_rate", angle_rate, f"{length}H, A")
    angles = angle_rate.shape[-1]
    if 2 * angles > state:
        raise ValueError(f"angle_rate may have at most N / 2 = {state // 2} angles, got {angles}")
    angle_rate = widened(
        "angle_rate", angle_rate, f"..., {length}H or 1, A", (*tokens, heads, angles), (*tokens, 1, angles)
    )

    if not isinstance(given.weights, Mamba3Weights):
        raise TypeError(f"weights must be an oajax.Mamba3Weights, got {type(given.weights).__name__}")
    if given.z is not None and given.weights.mimo_z is None:
        raise ValueError("weights.mimo_z is needed with z, got None")
    sizes = {"H": heads, "R": rank, "N": state, "P": dim}
    layouts = ("HRN", "HRN", "HRP", "HRP", "HRP", "H", "HP")
    weights = {
        name: widened(f"weights.{name}", weight, ", ".join(axes), tuple(sizes[axis] for axis in axes))
        for (name, weight), axes in zip(given.weights._asdict().items(), layouts, strict=True)
        if weight is not None or name not in Mamba3Weights._field_defaults
    }
    if given.z is None:
        weights.pop("mimo_z", None)

    inputs = Inputs(
        q,
        like_q("k", given.k, f"..., {length}R, G, N", q.shape),
        like_q("v", v, f"..., {length}H, P", (*tokens, heads, dim)),
        None if given.z is None else like_q("z", given.z, f"..., {length}H, P", v.shape),
        widened("log_decay", given.log_decay, f"..., {length}H", (*tokens, heads)),
        widened("dt", given.dt, f"..., {length}H", (*tokens, heads)),
        widened("trap_logit", given.trap_logit, f"..., {length}H", (*tokens, heads)),
        angle_rate if angles else None,
        Mamba3Weights(**weights),
    )
    return inputs, Options(rotary, eps, resolve_precision(precision))


def check_state(name: str, state: Any, batch: tuple[int, ...], inputs: Inputs) -> Mamba3State:
    if not isinstance(state, Mamba3State):
        raise TypeError(f"{name} must be an oajax.Mamba3State or None, got {type(state).__name__}")
    (heads, rank, size), dim = inputs.weights.k_bias.shape, inputs.v.shape[-1]
    cores = {"A": (count_angles(inputs),), "P, N": (dim, size), "R, N": (rank, size), "P": (dim,)}
    parts = []
    for (field, value), (axes, core) in zip(state._asdict().items(), cores.items(), strict=True):
        parts.append(checks.array(f"{name}.{field}", value, "float").astype(inputs.dt.dtype))
        checks.shape(f"{name}.{field}", parts[-1], f"..., H, {axes}", (*batch, heads, *core))
    return Mamba3State(*parts)


def check_segment_ids(segment_ids: Any, tokens: tuple[int, ...]) -> Array:
    ids = checks.array("segment_ids", segment_ids, "integer")
    if ids.shape[-1:] != tokens[-1:]:
        checks.shape("segment_ids", ids, "..., L", tokens)
    return checks.broadcastable("segment_ids", ids, "..., L", tokens)


def count_angles(inputs: Inputs) -> int:
    return 0 if inputs.angle_rate is None else inputs.angle_rate.shape[-1]
