"""Sorts routes by expert."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from oajax import reference
from oajax._ops import checks
from oajax._ops.residuals import Residual
from oajax._ops.sizes import round_up
from oajax._runtime import Buffer, Implementation, LaunchPlan, Pass, call, ceil_div
from oajax.reference._arrays import clip_to_int32

MAX_EXPERTS = 16384  # A warp keeps a counter for each in shared memory.
_TILE_LENGTH = 256  # routes; a warp places 32 at a time, so a longer tile takes longer


def moe_plan(expert_indices: ArrayLike, num_experts: int, *, implementation: Implementation = None) -> reference.Plan:
    """Sorts routes by expert, then token, then slot, for `moe_dispatch` and `moe_combine`.

    Routes whose index is outside `[0, E)` come last and are in no group. The kernels serve E ≤ 16,384.

    Args:
        expert_indices: Integers `[T, K]`.
        num_experts: E.
        implementation: As for `softmax`.

    Returns:
        A `Plan`, whose `group_sizes [E]` go to `ragged_dot`.
    """
    target = checks.target("moe_plan", implementation)
    indices = checks.array("expert_indices", expert_indices, "integer")
    checks.exact_rank("expert_indices", indices, "T, K")
    checks.indexable("the number of routes in expert_indices", indices.size)
    experts = checks.count("num_experts", num_experts)
    checks.indexable("num_experts", experts)
    if implementation == "xla":
        return reference.moe_plan(indices, experts)
    plan, _ = call(Sort(experts), target, 0, clip_to_int32(indices))
    return Residual.MOE.tag(plan)


@dataclasses.dataclass(frozen=True)
class Sort(Pass):
    """Gives the plan, and if it `inverts` the route of each row."""

    name = "moe_plan"
    experts: int
    inverts: bool = False

    def fallback(self, indices: Array) -> tuple[reference.Plan, Array | None]:
        plan = reference.moe_plan(indices, self.experts)
        return plan, jnp.argsort(plan.rows.ravel()).astype(jnp.int32) if self.inverts else None

    def extents(self, indices: Any) -> tuple[int, ...]:
        return *indices.shape, self.experts

    def obstacle(self, _indices: Buffer) -> str | None:
        return f"the kernels serve E ≤ {MAX_EXPERTS}, got {self.experts}" if self.experts > MAX_EXPERTS else None

    def plan(self, plan: LaunchPlan, results: Any, indices: Buffer) -> None:
        # A tile is at least as long as its counts, so those never outgrow the routes.
        routes, bins, tile_length = math.prod(indices.core), self.experts + 1, round_up(self.experts, _TILE_LENGTH)
        tiles, warps = ceil_div(routes, tile_length), 4 if self.experts <= MAX_EXPERTS // 4 else 1
        config, blocks = {"kExperts": self.experts, "kWarps": warps}, ceil_div(plan.batch * tiles, warps)
        (places, route_of_row), is_alone = results, tiles == 1
        counts = {"counts": None if is_alone else plan.scratch((bins, tiles), jnp.uint32), "tiles": tiles}
        in_tiles = counts | {
            "indices": plan.batched(indices),
            "batches": plan.batch,
            "routes": routes,
            "tile_length": tile_length,
        }
        if not is_alone:
            plan.launch("moe/sort.cu:CountRoutes", config, in_tiles, blocks=blocks)
            sizes = {"group_sizes": places.group_sizes}
            plan.launch("moe/sort.cu:SumCounts", config, counts | sizes, blocks=plan.batch * bins)
        written = places._asdict() | {"route_of_row": route_of_row, "is_alone": is_alone}
        plan.launch("moe/sort.cu:PlaceRoutes", config, in_tiles | written, blocks=blocks)
