"""Mixture-of-experts rows."""

import dataclasses

import jax

import oajax
from oajax._cli.bench.case import Case, normal, with_implementations


@dataclasses.dataclass(frozen=True)
class RouteWeights:
    tokens: int
    experts: int
    slots: int

    @property
    def name(self) -> str:
        return f"moe_route_weights {self.tokens}x{self.experts} top {self.slots}"

    def build(self) -> Case:
        probabilities = jax.nn.softmax(normal(0, (self.tokens, self.experts)))
        ours, plain = with_implementations(oajax.moe_route_weights)
        return Case(ours, {"xla": plain}, (probabilities,), (jax.lax.top_k(probabilities, self.slots)[1],))


ROWS = [RouteWeights(65536, 128, 8), RouteWeights(65536, 256, 8)]
