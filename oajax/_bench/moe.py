"""Mixture-of-experts rows. The "stock" peers are what one writes first in JAX; "xla" is our own jnp form."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import oajax
from oajax._bench import jla
from oajax._bench.case import Case, Function, beside_jnp, normals, with_implementations
from oajax._bench.peers import has_pallas_gemms, pallas_ragged_dot
from oajax._bench.row import row_named
from oajax._models.arrays import normal

# `lax.ragged_dot` makes a masked copy of its rows for each group.
_MOST_VALUES_FOR_LAX = 2**32


def _routes(tokens: int, experts: int, slots: int) -> Array:
    return jax.lax.top_k(normal(0, (tokens, experts)), slots)[1]


@row_named("moe_route_weights {tokens}x{experts} top {slots}")
def route_weights(tokens: int, experts: int, slots: int) -> Case:
    probabilities = jax.nn.softmax(normal(0, (tokens, experts)))
    return beside_jnp(oajax.moe_route_weights, (probabilities,), (_routes(tokens, experts, slots),))


@row_named("moe_route {tokens}x{experts} top {slots}")
def route(tokens: int, experts: int, slots: int) -> Case:
    def stock(logits: Array) -> Array:
        chosen = jax.lax.top_k(jax.nn.softmax(logits), slots)[0]
        return chosen / chosen.sum(-1, keepdims=True)

    # Two scores that differ in their last bit may be chosen in either order, so no logits are that close.
    order = jnp.argsort(normal(0, (tokens, experts))).astype(jnp.float32)
    ours, plain = with_implementations(lambda x, **options: oajax.moe_route(x, slots, **options).weights)
    return Case(ours, {"stock": stock, "xla": plain}, (order * 6 / experts,))


@row_named("moe_plan {tokens}x{experts} top {slots}")
def sort(tokens: int, experts: int, slots: int) -> Case:
    def stock(indices: Array) -> tuple[Array, Array]:
        rows = jnp.argsort(jnp.argsort(indices.ravel()))
        return jnp.bincount(indices.ravel(), length=experts), rows.reshape(indices.shape)

    ours, plain = with_implementations(lambda indices, **options: oajax.moe_plan(indices, experts, **options)[:2])
    return Case(ours, {"stock": stock, "xla": plain}, (), (_routes(tokens, experts, slots),), backward=False)


@row_named("moe_dispatch {tokens}x{width} top {slots} bfloat16")
def dispatch(tokens: int, slots: int, width: int, experts: int = 128) -> Case:
    plan, x = oajax.moe_plan(_routes(tokens, experts, slots), experts), normal(1, (tokens, width), jnp.bfloat16)
    ours, plain = with_implementations(lambda x, plan, _, **options: oajax.moe_dispatch(x, plan, **options))
    peers: dict[str, Function] = {"stock": lambda x, _, tokens: x[tokens], "xla": plain}
    token_of_row, moved = jnp.argsort(plan.rows.ravel()) // slots, (1 + slots) * x.nbytes
    return Case(ours, peers, (x,), (plan, token_of_row), bytes=(moved, 2 * moved))


@row_named("moe_combine {tokens}x{width} top {slots} bfloat16")
def combine(tokens: int, slots: int, width: int, experts: int = 128) -> Case:
    def stock(y: Array, weights: Array, plan: oajax.Plan) -> Array:
        return (y[plan.rows].astype(weights.dtype) * weights[..., None]).sum(1).astype(y.dtype)

    plan, y = oajax.moe_plan(_routes(tokens, experts, slots), experts), normal(1, (tokens * slots, width), jnp.bfloat16)
    ours, plain = with_implementations(oajax.moe_combine)
    inputs, moved = (y, normal(2, plan.rows.shape)), y.nbytes + y.nbytes // slots
    return Case(ours, {"stock": stock, "xla": plain}, inputs, (plan,), bytes=(moved, 2 * moved + y.nbytes))


@row_named("ragged_dot {rows} rows in {groups}, {k} to {width} bfloat16")
def ragged_dot(rows: int, groups: int, k: int, width: int) -> Case:
    """Our groups have Dirichlet(4) shares. The batched GEMM does the same work in equal groups."""
    random = np.random.default_rng(0)
    sizes = jnp.asarray(random.multinomial(rows, random.dirichlet(np.full(groups, 4))), jnp.int32)
    lhs, rhs = normals([(rows, k), (groups, k, width)], jnp.bfloat16)

    def batched(lhs: Array, rhs: Array, _sizes: Array) -> Array:
        return (lhs.reshape(groups, -1, k) @ rhs).reshape(rows, width)

    ours, plain = with_implementations(oajax.ragged_dot)
    has_pallas = has_pallas_gemms() and width % 8 == 0  # It refuses other widths.
    peers: dict[str, Function] = {"Pallas": pallas_ragged_dot} if has_pallas else {}
    peers |= jla.ragged_dots(lhs, rhs, sizes) if jla.can_run() else {}
    peers |= {"xla": plain, "batched": batched}
    if groups * lhs.size <= _MOST_VALUES_FOR_LAX:
        peers["lax"] = jax.lax.ragged_dot
    flops = 2 * lhs.size * width
    return Case(ours, peers, (lhs, rhs), (sizes,), flops=(flops, 3 * flops))


ROWS = [
    *(step(65536, experts, 8) for step in (route_weights, route, sort) for experts in (128, 256)),
    dispatch(16384, 8, 2048),
    combine(16384, 8, 2048),
    ragged_dot(32768, 8, 4096, 4096),
    ragged_dot(16384, 64, 2048, 1536),
    ragged_dot(131072, 128, 2048, 1536),
    ragged_dot(16384, 4, 256, 256),
    ragged_dot(8192, 8, 1024, 2730),
]
