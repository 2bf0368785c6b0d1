"""The passes of `moe_experts`. Each is a grouped GEMM, with the work before and after it fused in.

Each fallback says how its pass follows from those of the five steps.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import Precision

from oajax._ops.gemm.algorithms import choose_gemm, plan_gemm
from oajax._ops.gemm.factors import factors_obstacle
from oajax._ops.gemm.problem import Gather, Gemm
from oajax._ops.moe.activation import Activation
from oajax._ops.moe.grouped import GroupedGemm, GroupedWeightGradient
from oajax._ops.moe.padded import group_of_each
from oajax._ops.sums import plan_sum
from oajax._runtime import Buffer, LaunchPlan, Pass, ceil_div
from oajax.reference._arrays import accumulator
from oajax.reference.experts import Plan, moe_dispatch, to_routes, to_rows


class Routes(NamedTuple):
    plan: Any
    of_row: Any  # `[T * K]`, the inverse of `plan.rows`, which only the kernels need

    @property
    def without_sizes(self) -> Any:
        """The plan as `Dispatch` and `Combine` take it."""
        return self.plan._replace(group_sizes=None)

    def gather(self, operand: str) -> Gather:
        return Gather(operand, self.of_row, self.plan.rows.core[1])


@dataclasses.dataclass(frozen=True)
class ExpertPass(Pass):
    """Its first operands are the routes and two factors."""

    precision: Precision

    def extents(self, routes: Routes, left: Any, right: Any, *_: Any) -> tuple[int, ...]:
        return *routes.plan.rows.shape, *routes.plan.group_sizes.shape, *left.shape, *right.shape

    def obstacle(self, routes: Routes, left: Buffer, right: Buffer, *_: Any) -> str | None:
        return factors_obstacle(routes.of_row, left, right)


@dataclasses.dataclass(frozen=True)
class Up(ExpertPass):
    """Gives the activations `[T * K, F]`, and with `saves` the pre-activations `[T * K, inputs, F]`."""

    name = "moe_experts"
    activation: Any  # an `Activation`; the fallback takes the user's function too
    inputs: int
    saves: bool

    def fallback(self, routes: Routes, x: Array, up: Array, bias: Array | None) -> tuple[Array, Array | None]:
        pre = Down(self.precision).fallback(routes, moe_dispatch(x, routes.plan), up, bias)
        pre = pre.reshape(len(pre), self.inputs, up.shape[-1] // self.inputs)
        hidden = _in_groups(self.activation(*_inputs_from(pre, routes.plan)), routes.plan)
        return hidden.astype(x.dtype), pre if self.saves else None

    def plan(self, plan: LaunchPlan, results: Any, routes: Routes, x: Buffer, up: Buffer, bias: Buffer | None) -> None:
        hidden, pre = results
        epilogue = self.activation.forward_epilogue(x.dtype, plan.each_batched(pre=pre))
        sizes, gather = routes.plan.group_sizes, routes.gather("a")
        plan_gemm(Gemm(plan, self.precision, hidden, x, up, sizes, bias=bias, gather=gather, epilogue=epilogue))


class Down(ExpertPass):
    """The grouped GEMM with a bias."""

    name = "moe_experts"

    def fallback(self, routes: Routes, rows: Array, matrices: Array, bias: Array | None) -> Array:
        sizes = routes.plan.group_sizes
        out = GroupedGemm(rows.dtype, self.precision).fallback(rows, matrices, sizes)
        if bias is None or len(sizes) == 0:
            return out
        # This gives the bias any axis that `vmap` adds to the routes, without which JAX cannot shard the lookup.
        bias = jnp.where(sizes[:, None] > 0, bias, 0)
        of_row = bias[group_of_each(len(rows), jnp.cumsum(sizes))]
        acc = out.astype(bias.dtype) + _in_groups(of_row, routes.plan)
        # XLA may skip a cast when it fuses the activation, and the bits would then depend on what is saved.
        return jax.lax.reduce_precision(acc, jnp.finfo(acc.dtype).nexp, jnp.finfo(out.dtype).nmant).astype(out.dtype)

    def plan(self, plan: LaunchPlan, out: Buffer, routes: Routes, rows: Buffer, matrices: Buffer, bias: Any) -> None:
        plan_gemm(Gemm(plan, self.precision, out, rows, matrices, routes.plan.group_sizes, bias=bias))


@dataclasses.dataclass(frozen=True)
class ActivationGradient(ExpertPass):
    """Gives the gradient of the pre-activations, the activations times their weights, and the weights' gradient."""

    name = "moe_experts's gradient"
    activation: Activation

    def fallback(self, routes: Routes, dout: Array, down: Array, pre: Array, weights: Array) -> Any:
        plan, dtype = routes.plan, dout.dtype
        # Before it has its weight, a gradient may pass float16's range.
        gemm = GroupedGemm(weights.dtype if dtype == jnp.float16 else dtype, self.precision, transposed=True)
        dhidden = gemm.fallback(moe_dispatch(dout, plan), down, plan.group_sizes).astype(weights.dtype)
        outputs = self.activation.run(self.activation.with_slopes, _inputs_from(pre, plan))
        hidden, *slopes = (_in_groups(x, plan) for x in outputs)
        of_row = to_rows(weights[..., None], plan)
        dpre = jnp.stack([(of_row * dhidden * slope).astype(dtype) for slope in slopes], 1)
        dweights = to_routes((dhidden * hidden).sum(1, keepdims=True), plan)[..., 0]
        return dpre, (of_row * hidden).astype(dtype), dweights

    def plan(
        self, plan: LaunchPlan, results: Any, routes: Routes, dout: Buffer, down: Buffer, pre: Buffer, weights: Buffer
    ) -> None:
        dpre, weighted, dweights = results
        members = plan.each_batched(pre=pre, dpre=dpre, routes=routes.of_row, weights=weights)
        epilogue = self.activation.backward_epilogue(dout.dtype, members)
        sizes, gather = routes.plan.group_sizes, routes.gather("a")
        gemm = Gemm(
            plan, self.precision, weighted, dout, down, sizes, transposes_b=True, gather=gather, epilogue=epilogue
        )
        algorithm = choose_gemm(gemm)
        tiles = ceil_div(gemm.global_columns, algorithm.epilogue_columns(gemm))
        partials = dweights if tiles == 1 else plan.scratch((tiles, *dweights.core), jnp.float32)
        epilogue = dataclasses.replace(epilogue, members=members | plan.each_batched(dweights=partials))
        algorithm.emit(dataclasses.replace(gemm, epilogue=epilogue))
        if tiles > 1:
            plan_sum(plan, partials, dweights, inner_axes=2)


@dataclasses.dataclass(frozen=True)
class WeightGradient(ExpertPass):
    """For each expert, the sum of the outer products of its rows. Factor "a" or "b" is given as `tokens`."""

    name = "moe_experts's gradient"
    tokens: str
    dtype: Any

    def fallback(self, routes: Routes, a: Array, b: Array) -> Array:
        a, b = (moe_dispatch(x, routes.plan) if name == self.tokens else x for name, x in (("a", a), ("b", b)))
        return GroupedWeightGradient(self.dtype, self.precision).fallback(a, b, routes.plan.group_sizes)

    def plan(self, plan: LaunchPlan, out: Buffer, routes: Routes, a: Buffer, b: Buffer) -> None:
        sizes, gather = routes.plan.group_sizes, routes.gather(self.tokens)
        plan_gemm(Gemm(plan, self.precision, out, a, b, sizes, is_weight_gradient=True, gather=gather))


def _inputs_from(pre: Array, plan: Plan) -> list[Array]:
    """Masking the rows in no group keeps what an activation does at 0 out of the derivatives."""
    return [_in_groups(x.astype(accumulator(pre.dtype)), plan) for x in jnp.unstack(pre, axis=1)]


def _in_groups(rows: Array, plan: Plan) -> Array:
    return jnp.where(jnp.arange(len(rows), dtype=jnp.int32)[:, None] < plan.group_sizes.sum(dtype=jnp.int32), rows, 0)
