"""The expert layer and the output head, beside their steps and beside their bare matrix products."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import oajax
from oajax._bench import jla
from oajax._bench.case import Case
from oajax._models.arrays import normal
from oajax._models.llama import swiglu


def five_steps(x: Array, weights: Array, indices: Array, up: Array, down: Array) -> Array:
    plan = oajax.moe_plan(indices, len(up))
    hidden = swiglu(oajax.ragged_dot(oajax.moe_dispatch(x, plan), up, plan.group_sizes))
    return oajax.moe_combine(oajax.ragged_dot(hidden, down, plan.group_sizes), weights, plan)


@dataclasses.dataclass(frozen=True)
class Experts:
    """With fewer routes than experts it is a decoding step, whose rate counts the chosen experts' bytes."""

    tokens: int
    width: int
    hidden: int
    experts: int = 128
    slots: int = 8

    @property
    def name(self) -> str:
        return f"moe_experts {self.tokens}x{self.width}, {self.experts} of {self.hidden}, top {self.slots} bfloat16"

    def build(self) -> Case:
        weights, indices = oajax.moe_route(normal(0, (self.tokens, self.experts)), self.slots)
        up = normal(1, (self.experts, self.width, 2 * self.hidden), jnp.bfloat16) * self.width**-0.5
        down = normal(2, (self.experts, self.hidden, self.width), jnp.bfloat16) * self.hidden**-0.5

        def with_indices_last(layer: Any) -> Any:
            return lambda x, weights, up, down, indices: layer(x, weights, indices, up, down)

        case = Case(
            with_indices_last(functools.partial(oajax.moe_experts, implementation="cuda")),
            {"five steps": with_indices_last(five_steps)},
            (normal(3, (self.tokens, self.width), jnp.bfloat16), weights, up, down),
            (indices,),
        )
        if indices.size < self.experts:
            read = len(jnp.unique(indices)) * (up.nbytes + down.nbytes) // self.experts
            return dataclasses.replace(case, backward=False, bytes=(read, read))

        rows = [normal(4, (self.experts, indices.size // self.experts, x.shape[1]), jnp.bfloat16) for x in (up, down)]
        products = Case(lambda rows, hidden, up, down: (rows @ up, hidden @ down), {}, (*rows, up, down))
        flops = 6 * indices.size * self.width * self.hidden
        return dataclasses.replace(case, others={"bare products": products}, flops=(flops, 3 * flops))


@dataclasses.dataclass(frozen=True)
class Head:
    tokens: int
    width: int
    vocabulary: int
    reduction: Any

    @property
    def name(self) -> str:
        return f"linear_cross_entropy {self.tokens}x{self.width}x{self.vocabulary} {self.reduction} bfloat16"

    def build(self) -> Case:
        weight = normal(1, (self.width, self.vocabulary), jnp.bfloat16) * self.width**-0.5
        inputs = (normal(0, (self.tokens, self.width), jnp.bfloat16), weight)
        labels = jax.random.randint(jax.random.key(0), (self.tokens,), 0, self.vocabulary)

        def two_calls(x: Array, weight: Array, labels: Array) -> Array:
            losses = oajax.softmax_cross_entropy(x @ weight, labels)
            return losses.mean() if self.reduction == "mean" else losses

        ours = functools.partial(oajax.linear_cross_entropy, reduction=self.reduction, implementation="cuda")
        others, flops = {"bare products": Case(jnp.dot, {}, inputs)}, 2 * self.tokens * weight.size
        if self.reduction == "mean" and jla.can_run():
            others["JLA"] = Case(jla.mean_loss, {}, (inputs[0], weight.T), (labels,))
        return Case(ours, {"two calls": two_calls}, inputs, (labels,), others=others, flops=(flops, 3 * flops))


ROWS = [
    Experts(16384, 2048, 768),
    Experts(24576, 1536, 256),
    Experts(1, 2048, 768),
    Experts(8, 2048, 768),
    Head(16384, 2048, 128256, "mean"),
    Head(16384, 2048, 128256, "none"),
    Head(16384, 768, 50257, "mean"),
]
