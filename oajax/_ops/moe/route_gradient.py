"""The adjoint that `moe_route` and `moe_route_weights` share."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from oajax._ops.sizes import next_power_of_two, vector_width
from oajax._runtime import Buffer, LaunchPlan, Pass, ceil_div
from oajax.reference._arrays import accumulator
from oajax.reference.moe import Score, renormalize

SCORE_TYPES = {"softmax": "SoftmaxScore", "sigmoid": "SigmoidScore", None: "GivenScore"}
_THREADS, _LEAST_TOKENS = 128, 8  # The rows of 8 tokens start on 16 bytes.


@dataclasses.dataclass(frozen=True)
class RouteGradient(Pass):
    """`dense` is the logits and their normalizer where the experts that were not chosen get a gradient too."""

    name = "the gradient of a router"
    experts: int
    dtype: np.dtype
    score: Score | None = None
    normalize: bool = True
    scale: float = 1.0

    def fallback(self, chosen: Array, indices: Array, dweights: Array, dense: tuple[Array, Array] | None) -> Array:
        wide = accumulator(chosen.dtype)
        chosen, terms = chosen.astype(wide), dweights.astype(wide) * self.scale
        if self.normalize:
            (terms,) = jax.vjp(renormalize, chosen)[1](terms)
            chosen = jnp.where(chosen.sum() > 0, chosen, 0)
        if self.score:
            terms *= chosen if self.score == "softmax" else chosen * (1 - chosen)
        routes = indices[:, None] == jnp.arange(self.experts, dtype=indices.dtype)[None]
        gradient = jnp.where(routes, terms[:, None], 0).sum(0)
        if dense is not None:
            logits, (largest, inverse_sum) = dense
            gradient -= terms.sum() * jnp.exp(logits.astype(wide) - largest) * inverse_sum
        return gradient.astype(self.dtype)

    def plan(
        self, plan: LaunchPlan, gradient: Buffer, chosen: Buffer, indices: Buffer, dweights: Buffer, dense: Any
    ) -> None:
        logits, normalizers = dense or (None, None)
        launch_on_routes(
            plan,
            "route_gradient.cu:RouteGradient",
            gradient,
            indices,
            plan.each_batched(chosen=chosen, dweights=dweights, logits=logits, normalizers=normalizers)
            | {"gradient": gradient, "normalize": self.normalize, "scale": self.scale},
            Weight=chosen.dtype,
            Score=SCORE_TYPES[self.score],
            kVector=vector_width(self.experts, self.dtype.itemsize) if dense else 1,
        )


def launch_on_routes(
    plan: LaunchPlan, kernel: str, dense: Buffer, indices: Buffer, arguments: dict[str, Any], **config: Any
) -> None:
    """Launches a `RoutedTokens`, whose `dense` array is `[E]` for each token."""
    (experts,), (slots,) = dense.core, indices.core
    lanes = min(next_power_of_two(slots), 32)
    threads = max(_THREADS, _LEAST_TOKENS * lanes)
    plan.launch(
        f"moe/{kernel}",
        {"T": dense.dtype, "kThreads": threads, "kLanes": lanes, "kOneSlotPerLane": slots <= lanes, **config},
        {"indices": plan.batched(indices), "tokens": plan.batch, "experts": experts, "slots": slots, **arguments},
        blocks=ceil_div(plan.batch, threads // lanes),
    )
