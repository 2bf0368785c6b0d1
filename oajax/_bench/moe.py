"""Mixture-of-experts rows. The "stock" peers are what one writes first in JAX; "xla" is our own jnp form."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import oajax
from oajax._bench import jla
from oajax._bench.case import Case, Function, beside_jnp, with_implementations
from oajax._bench.peers import has_pallas_gemms, pallas_ragged_dot
from oajax._models.arrays import normal

# `lax.ragged_dot` makes a masked copy of its rows for each group.
_MOST_VALUES_FOR_LAX = 2**32


def _routes(tokens: int, experts: int, slots: int) -> Array:
    return jax.lax.top_k(normal(0, (tokens, experts)), slots)[1]


@dataclasses.dataclass(frozen=True)
class Router:
    operation: str
    tokens: int
    experts: int
    slots: int

    @property
    def name(self) -> str:
        return f"{self.operation} {self.tokens}x{self.experts} top {self.slots}"

    def build(self) -> Case:
        logits, indices = normal(0, (self.tokens, self.experts)), _routes(self.tokens, self.experts, self.slots)
        if self.operation == "moe_route_weights":
            return beside_jnp(oajax.moe_route_weights, (jax.nn.softmax(logits),), (indices,))
        if self.operation == "moe_plan":
            ours, plain = with_implementations(self._plan)
            return Case(ours, {"stock": self._stock_plan, "xla": plain}, (), (indices,), backward=False)
        # Two scores that differ in their last bit may be chosen in either order, so no logits are that close.
        order = jnp.argsort(logits).astype(jnp.float32)
        ours, plain = with_implementations(lambda x, **options: oajax.moe_route(x, self.slots, **options).weights)
        return Case(ours, {"stock": self._stock_route, "xla": plain}, (order * 6 / self.experts,))

    def _stock_route(self, logits: Array) -> Array:
        chosen = jax.lax.top_k(jax.nn.softmax(logits), self.slots)[0]
        return chosen / chosen.sum(-1, keepdims=True)

    def _plan(self, indices: Array, implementation: Any) -> tuple[Array, Array]:
        return oajax.moe_plan(indices, self.experts, implementation=implementation)[:2]

    def _stock_plan(self, indices: Array) -> tuple[Array, Array]:
        rows = jnp.argsort(jnp.argsort(indices.ravel()))
        return jnp.bincount(indices.ravel(), length=self.experts), rows.reshape(indices.shape)


@dataclasses.dataclass(frozen=True)
class Permute:
    operation: str
    tokens: int
    slots: int
    width: int
    experts: int = 128

    @property
    def name(self) -> str:
        return f"{self.operation} {self.tokens}x{self.width} top {self.slots} bfloat16"

    def build(self) -> Case:
        plan = oajax.moe_plan(_routes(self.tokens, self.experts, self.slots), self.experts)
        x, y = (normal(1, (self.tokens * copies, self.width), jnp.bfloat16) for copies in (1, self.slots))
        moved = x.nbytes + y.nbytes
        if self.operation == "moe_dispatch":
            ours, plain = with_implementations(lambda x, plan, _, **options: oajax.moe_dispatch(x, plan, **options))
            peers: dict[str, Function] = {"stock": lambda x, _, tokens: x[tokens], "xla": plain}
            token_of_row = jnp.argsort(plan.rows.ravel()) // self.slots
            return Case(ours, peers, (x,), (plan, token_of_row), bytes=(moved, 2 * moved))

        def stock(y: Array, weights: Array, plan: oajax.Plan) -> Array:
            return (y[plan.rows].astype(weights.dtype) * weights[..., None]).sum(1).astype(y.dtype)

        ours, plain = with_implementations(oajax.moe_combine)
        inputs = (y, normal(2, plan.rows.shape))
        return Case(ours, {"stock": stock, "xla": plain}, inputs, (plan,), bytes=(moved, 2 * moved + y.nbytes))


@dataclasses.dataclass(frozen=True)
class RaggedDot:
    """Our groups have Dirichlet(4) shares. The batched GEMM does the same work in equal groups."""

    rows: int
    groups: int
    k: int
    width: int

    @property
    def name(self) -> str:
        return f"ragged_dot {self.rows} rows in {self.groups}, {self.k} to {self.width} bfloat16"

    def build(self) -> Case:
        random = np.random.default_rng(0)
        sizes = jnp.asarray(random.multinomial(self.rows, random.dirichlet(np.full(self.groups, 4))), jnp.int32)
        lhs = normal(0, (self.rows, self.k), jnp.bfloat16)
        rhs = normal(1, (self.groups, self.k, self.width), jnp.bfloat16)

        def batched(lhs: Array, rhs: Array, _sizes: Array) -> Array:
            return (lhs.reshape(self.groups, -1, self.k) @ rhs).reshape(self.rows, self.width)

        ours, plain = with_implementations(oajax.ragged_dot)
        has_pallas = has_pallas_gemms() and self.width % 8 == 0  # It refuses other widths.
        peers: dict[str, Function] = {"Pallas": pallas_ragged_dot} if has_pallas else {}
        peers |= jla.ragged_dots(lhs, rhs, sizes) if jla.can_run() else {}
        peers |= {"xla": plain, "batched": batched}
        if self.groups * lhs.size <= _MOST_VALUES_FOR_LAX:
            peers["lax"] = jax.lax.ragged_dot
        flops = 2 * lhs.size * self.width
        return Case(ours, peers, (lhs, rhs), (sizes,), flops=(flops, 3 * flops))


ROWS = [
    *(
        Router(name, 65536, experts, 8)
        for name in ("moe_route_weights", "moe_route", "moe_plan")
        for experts in (128, 256)
    ),
    Permute("moe_dispatch", 16384, 8, 2048),
    Permute("moe_combine", 16384, 8, 2048),
    RaggedDot(32768, 8, 4096, 4096),
    RaggedDot(16384, 64, 2048, 1536),
    RaggedDot(131072, 128, 2048, 1536),
    RaggedDot(16384, 4, 256, 256),
    RaggedDot(8192, 8, 1024, 2730),
]
