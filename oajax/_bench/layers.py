"""The expert layer and the output head, beside their steps and beside their bare matrix products."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jax import Array

import oajax
from oajax._bench import jla
from oajax._bench.case import Case
from oajax._bench.row import row_named
from oajax._models import grpo
from oajax._models.arrays import normal
from oajax._models.llama import swiglu
from oajax.reference.layers import Reduction


def _five_steps(x: Array, weights: Array, up: Array, down: Array, indices: Array) -> Array:
    plan = oajax.moe_plan(indices, len(up))
    hidden = swiglu(oajax.ragged_dot(oajax.moe_dispatch(x, plan), up, plan.group_sizes))
    return oajax.moe_combine(oajax.ragged_dot(hidden, down, plan.group_sizes), weights, plan)


@row_named("moe_experts {tokens}x{width}, {experts} of {hidden}, top {slots} bfloat16")
def expert_layer(tokens: int, width: int, hidden: int, experts: int = 128, slots: int = 8) -> Case:
    """With fewer routes than experts it is a decoding step, whose rate counts the chosen experts' bytes."""
    weights, indices = oajax.moe_route(normal(0, (tokens, experts)), slots)
    up = normal(1, (experts, width, 2 * hidden), jnp.bfloat16) * width**-0.5
    down = normal(2, (experts, hidden, width), jnp.bfloat16) * hidden**-0.5

    def ours(x: Array, weights: Array, up: Array, down: Array, indices: Array) -> Array:
        return oajax.moe_experts(x, weights, indices, up, down, implementation="cuda")

    inputs = (normal(3, (tokens, width), jnp.bfloat16), weights, up, down)
    case = Case(ours, {"five steps": _five_steps}, inputs, (indices,))
    if indices.size < experts:
        read = len(jnp.unique(indices)) * (up.nbytes + down.nbytes) // experts
        return dataclasses.replace(case, backward=False, bytes=(read, read))

    rows = [normal(4, (experts, indices.size // experts, x.shape[1]), jnp.bfloat16) for x in (up, down)]
    products = Case(lambda rows, hidden, up, down: (rows @ up, hidden @ down), {}, (*rows, up, down))
    flops = 6 * indices.size * width * hidden
    return dataclasses.replace(case, others={"bare products": products}, flops=(flops, 3 * flops))


@row_named("moe_experts {tokens}x{width}, {experts} of {hidden}, top {slots} float32 BF16_BF16_F32")
def rounded_expert_layer(tokens: int, width: int, hidden: int, experts: int = 128, slots: int = 8) -> Case:
    """Beside the same call without the preset, and beside the layer whose arrays are bfloat16 already."""
    narrow = expert_layer(tokens, width, hidden, experts, slots).build()

    def ours(*arguments: Array) -> Array:
        with jax.default_matmul_precision("BF16_BF16_F32"):
            return narrow.ours(*arguments)

    inputs = tuple(x.astype(jnp.float32) for x in narrow.inputs)
    return Case(ours, {"TF32": narrow.ours}, inputs, narrow.constants, others={"bfloat16": narrow}, flops=narrow.flops)


@row_named("moe_experts {tokens}x{width}, one of {hidden} bfloat16")
def dense_layer(tokens: int, width: int, hidden: int) -> Case:
    """jnp gets the gate and the linear half side by side, and apart."""
    up = normal(1, (width, 2 * hidden), jnp.bfloat16) * width**-0.5
    x, down = normal(0, (tokens, width), jnp.bfloat16), normal(2, (hidden, width), jnp.bfloat16) * hidden**-0.5

    def ours(x: Array, up: Array, down: Array) -> Array:
        routes = jnp.ones((tokens, 1)), jnp.zeros((tokens, 1), int)
        return oajax.moe_experts(x, *routes, up[None], down[None], implementation="cuda")

    apart = Case(
        lambda x, gate, up, down: (jax.nn.silu(x @ gate) * (x @ up)) @ down, {}, (x, *jnp.split(up, 2, 1), down)
    )
    peers, flops = {"jnp": lambda x, up, down: swiglu(x @ up) @ down}, 6 * tokens * width * hidden
    return Case(ours, peers, (x, up, down), others={"jnp apart": apart}, flops=(flops, 3 * flops))


@row_named("linear_cross_entropy {tokens}x{width}x{vocabulary} {reduction} bfloat16")
def head(tokens: int, width: int, vocabulary: int, reduction: Reduction) -> Case:
    weight = normal(1, (width, vocabulary), jnp.bfloat16) * width**-0.5
    inputs = (normal(0, (tokens, width), jnp.bfloat16), weight)
    labels = jax.random.randint(jax.random.key(0), (tokens,), 0, vocabulary)

    def two_calls(x: Array, weight: Array, labels: Array) -> Array:
        losses = oajax.softmax_cross_entropy(x @ weight, labels)
        return losses.mean() if reduction == "mean" else losses

    ours = functools.partial(oajax.linear_cross_entropy, reduction=reduction, implementation="cuda")
    others, flops = {"bare products": Case(jnp.dot, {}, inputs)}, 2 * tokens * weight.size
    if reduction == "mean" and jla.can_run():
        others["JLA"] = Case(jla.mean_loss, {}, (inputs[0], weight.T), (labels,))
    return Case(ours, {"two calls": two_calls}, inputs, (labels,), others=others, flops=(flops, 3 * flops))


@row_named("linear_token_loss {tokens}x{width}x{vocabulary} with {valid} valid bfloat16")
def token_loss(tokens: int, width: int, vocabulary: int, valid: int) -> Case:
    """GRPO's objective on a tied head."""
    inputs, labels, bare = _tied_head(tokens, width, vocabulary)
    labels = jnp.where(jax.random.permutation(jax.random.key(1), tokens) < valid, labels, -1)
    data = jnp.full(tokens, -math.log(vocabulary)), normal(2, (tokens,))
    return Case(grpo.our_loss, {"stock": grpo.stock_loss}, inputs, (labels, data), forward=False, others=bare)


@row_named("linear_cross_entropy {tokens}x{width}x{vocabulary} none frozen bfloat16")
def frozen_head(tokens: int, width: int, vocabulary: int) -> Case:
    (x, embedding), labels, bare = _tied_head(tokens, width, vocabulary)

    def ours(x: Array, embedding: Array, labels: Array) -> Array:
        return oajax.linear_cross_entropy(x, embedding.T, labels, implementation="cuda")

    peers = {"two calls": lambda x, embedding, labels: oajax.softmax_cross_entropy(x @ embedding.T, labels)}
    return Case(ours, peers, (x,), (embedding, labels), forward=False, others=bare)


def _tied_head(tokens: int, width: int, vocabulary: int) -> tuple[tuple[Array, Array], Array, dict[str, Case]]:
    """x and the embedding, the labels, and the three products."""
    inputs = normal(0, (tokens, width), jnp.bfloat16), normal(1, (vocabulary, width), jnp.bfloat16) * width**-0.5
    labels = jax.random.randint(jax.random.key(0), (tokens,), 0, vocabulary)
    return inputs, labels, {"bare products": Case(lambda x, embedding: x @ embedding.T, {}, inputs)}


ROWS = [
    expert_layer(16384, 2048, 768),
    expert_layer(24576, 1536, 256),
    expert_layer(1, 2048, 768),
    expert_layer(8, 2048, 768),
    rounded_expert_layer(16384, 2048, 768),
    dense_layer(16384, 2048, 8192),
    head(16384, 2048, 128256, "mean"),
    head(16384, 2048, 128256, "none"),
    head(16384, 768, 50257, "mean"),
    frozen_head(8192, 2048, 151936),
    token_loss(8192, 2048, 151936, valid=8192),
    token_loss(8192, 2048, 151936, valid=2048),
]
