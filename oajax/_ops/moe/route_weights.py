"""The weights of each token's chosen experts."""

import dataclasses
from typing import Any

from jax import Array
from jax.typing import ArrayLike

from oajax import reference
from oajax._ops import checks
from oajax._ops.moe.route_gradient import RouteGradient, launch_on_routes
from oajax._ops.residuals import Residual
from oajax._runtime import Buffer, Implementation, LaunchPlan, Pass, Target, align, call, differentiable
from oajax.reference._arrays import clip_to_int32
from oajax.reference.moe import chosen_probabilities, renormalize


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
    target = checks.target("moe_route_weights", implementation)
    probabilities = checks.array("probabilities", probabilities, "float")
    checks.rank("probabilities", probabilities, "E")
    indices = checks.routes(expert_indices, probabilities)
    if implementation == "xla":
        return reference.moe_route_weights(probabilities, indices)
    operands = align(indices.ndim - 1, (probabilities, clip_to_int32(indices)))
    return _route_weights(target, probabilities.shape[-1], *operands)


@dataclasses.dataclass(frozen=True)
class Forward(Pass):
    name = "moe_route_weights"
    saves_chosen: bool

    def fallback(self, probabilities: Array, indices: Array) -> tuple[Array, Array | None]:
        chosen = chosen_probabilities(probabilities, indices)
        return renormalize(chosen), chosen if self.saves_chosen else None

    def extents(self, probabilities: Any, indices: Any) -> tuple[int, ...]:
        return *probabilities.shape, *indices.shape

    def plan(self, plan: LaunchPlan, results: tuple[Buffer, Any], probabilities: Buffer, indices: Buffer) -> None:
        arguments = {"probabilities": plan.batched(probabilities), "weights": results[0], "chosen": results[1]}
        launch_on_routes(plan, "route_weights.cu:RouteWeights", probabilities, indices, arguments)


def _primal(target: Target, experts: int, probabilities: Array, indices: Array) -> Array:
    return call(Forward(saves_chosen=False), target, indices.ndim - 1, probabilities, indices)[0]


def _forward(target: Target, experts: int, probabilities: Array, indices: Array) -> tuple[Array, tuple[Array, Array]]:
    results = call(Forward(saves_chosen=True), target, indices.ndim - 1, probabilities, indices)
    weights, chosen = Residual.MOE.tag(results)
    return weights, (chosen, indices)


def _backward(target: Target, experts: int, saved: tuple[Array, Array], dweights: Array) -> tuple[Array, None]:
    return call(RouteGradient(experts, dweights.dtype), target, dweights.ndim - 1, *saved, dweights, None), None


_route_weights = differentiable(_forward, _backward, static=2, primal=_primal)
