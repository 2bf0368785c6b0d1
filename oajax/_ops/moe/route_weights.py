"""The weights of each token's chosen experts."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike

from oajax import reference
from oajax._ops import checks
from oajax._ops.sizes import next_power_of_two
from oajax._runtime import Buffer, Implementation, Kernel, Plan, Target, align, call, ceil_div, current_target
from oajax.reference._arrays import accumulator, clip_to_int32
from oajax.reference.moe import chosen_probabilities, renormalize

RESIDUAL_NAME = "oajax_moe"
_THREADS = 256


def moe_route_weights(
    probabilities: ArrayLike, expert_indices: ArrayLike, *, implementation: Implementation = None
) -> Array:
    """Renormalises the probabilities of each token's chosen experts: `w_j = p[e_j] / Σ_i p[e_i]`.

    A slot whose index is outside `[0, E)` gets 0 and is left out of the sum; negative indices do not wrap.
    Unless the sum is positive, the row and its gradient are 0. A repeated expert counts once per slot.

    Args:
        probabilities: `[..., E]`.
        expert_indices: Integers `[..., K]`.
        implementation: As for `softmax`.

    Returns:
        `[..., K]`, in the dtype of the probabilities.
    """
    target = current_target(implementation)
    probabilities = checks.array("probabilities", probabilities, "float")
    indices = checks.array("expert_indices", expert_indices, "integer")
    checks.rank("probabilities", probabilities, "E")
    checks.rank("expert_indices", indices, "K")
    checks.shape("expert_indices", indices, "..., K", (*probabilities.shape[:-1], indices.shape[-1]))
    if implementation == "xla":
        return reference.moe_route_weights(probabilities, indices)
    return _route_weights(
        target, probabilities.shape[-1], *align(indices.ndim - 1, (probabilities, clip_to_int32(indices)))
    )


@dataclasses.dataclass(frozen=True)
class Forward(Kernel):
    name = "moe_route_weights"
    saves_chosen: bool

    def twin(self, probabilities: Array, indices: Array) -> tuple[Array, Array | None]:
        chosen = chosen_probabilities(probabilities, indices)
        return renormalize(chosen), chosen if self.saves_chosen else None

    def plan(self, plan: Plan, results: tuple[Buffer, Any], probabilities: Buffer, indices: Buffer) -> None:
        arguments = {"probabilities": plan.batched(probabilities), "weights": results[0], "chosen": results[1]}
        _launch(plan, "RouteWeightsForward", probabilities, indices, arguments)


@dataclasses.dataclass(frozen=True)
class Backward(Kernel):
    name = "moe_route_weights's gradient"
    experts: int

    def twin(self, chosen: Array, indices: Array, dweights: Array) -> Array:
        wide = accumulator(chosen.dtype)
        (dchosen,) = jax.vjp(renormalize, chosen.astype(wide))[1](dweights.astype(wide))
        routes = indices[:, None] == jnp.arange(self.experts, dtype=indices.dtype)[None]
        return jnp.where(routes, dchosen[:, None], 0).sum(0).astype(chosen.dtype)

    def plan(self, plan: Plan, gradient: Buffer, chosen: Buffer, indices: Buffer, dweights: Buffer) -> None:
        arguments = {"chosen": plan.batched(chosen), "dweights": plan.batched(dweights), "dprobabilities": gradient}
        _launch(plan, "RouteWeightsBackward", gradient, indices, arguments)


def _launch(plan: Plan, struct: str, dense: Buffer, indices: Buffer, arguments: dict[str, Any]) -> None:
    (experts,), (slots,) = dense.core, indices.core
    lanes = min(next_power_of_two(slots), 32)
    plan.launch(
        f"moe/route_weights.cu:{struct}",
        {"T": dense.dtype, "kThreads": _THREADS, "kLanes": lanes, "kOneSlotPerLane": slots <= lanes},
        {"indices": plan.batched(indices), "tokens": plan.batch, "experts": experts, "slots": slots, **arguments},
        blocks=ceil_div(plan.batch, _THREADS // lanes),
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _route_weights(target: Target, experts: int, probabilities: Array, indices: Array) -> Array:
    return call(Forward(saves_chosen=False), target, indices.ndim - 1, probabilities, indices)[0]


def _forward(target: Target, experts: int, probabilities: Array, indices: Array) -> tuple[Array, tuple[Array, Array]]:
    results = call(Forward(saves_chosen=True), target, indices.ndim - 1, probabilities, indices)
    weights, chosen = (checkpoint_name(result, RESIDUAL_NAME) for result in results)
    return weights, (chosen, indices)


def _backward(target: Target, experts: int, saved: tuple[Array, Array], dweights: Array) -> tuple[Array, None]:
    return call(Backward(experts), target, dweights.ndim - 1, *saved, dweights), None


_route_weights.defvjp(_forward, _backward)
