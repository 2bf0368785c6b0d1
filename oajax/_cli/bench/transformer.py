"""A bfloat16 AdamW step of a Llama-style transformer, dense or with experts, on oajax and on the best stock JAX."""

import concurrent.futures
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import oajax
from oajax._cli.bench import peers
from oajax._cli.bench.case import normal
from oajax._cli.bench.steps import measure_steps

_CAPACITY = 1.25  # of a padded expert, over the mean load. Routes past it are dropped.


class Operations(NamedTuple):
    """All in which the contenders differ."""

    attend: Callable[..., Array]
    cross_entropy: Callable[..., Array]
    experts: Callable[..., Array]


def measure(row: Any) -> list[dict[str, Any]]:
    optimizer = optax.adamw(1e-4)
    tokens = np.random.default_rng(0).integers(row.vocabulary, size=(row.batch, row.length + 1))
    windows = jnp.asarray(tokens, jnp.int32)

    def start() -> Any:
        parameters = initialize(row)
        return parameters, optimizer.init(parameters)

    def compile_step(operations: Operations) -> Any:
        def step(state: Any, windows: Array) -> tuple[Any, Array]:
            parameters, moments = state
            value, gradients = jax.value_and_grad(loss)(parameters, windows, row, operations)
            updates, moments = optimizer.update(gradients, moments, parameters)
            return (optax.apply_updates(parameters, updates), moments), value

        return jax.jit(step, donate_argnums=0).lower(jax.eval_shape(start), windows).compile()

    chosen = contenders(row)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        steps = dict(zip(chosen, pool.map(compile_step, chosen.values()), strict=True))
    return [measure_steps(steps, start, windows)]


def contenders(row: Any) -> dict[str, Operations]:
    def optax_loss(logits: Array, labels: Array) -> Array:
        return optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), labels)

    cudnn = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")
    chosen = {
        "oajax": Operations(oajax.dot_product_attention, oajax.softmax_cross_entropy, our_experts),
        "stock": Operations(cudnn, optax_loss, functools.partial(stock_experts, padded=True)),
    }
    if row.experts and peers.has_pallas_products():
        chosen["Pallas"] = Operations(cudnn, optax_loss, functools.partial(stock_experts, padded=False))
    return chosen


def initialize(row: Any) -> dict[str, Any]:
    experts = (row.experts,) if row.experts else ()
    layer = {
        "qkv": (row.width, (row.heads + 2 * row.key_heads) * row.dim),
        "out": (row.heads * row.dim, row.width),
        "up": (*experts, row.width, 2 * row.hidden),
        "down": (*experts, row.hidden, row.width),
        **({"router": (row.width, row.experts)} if experts else {}),
    }
    seeds = iter(range(2**16))

    def matrix(shape: tuple[int, ...]) -> Array:
        return normal(next(seeds), shape, jnp.bfloat16) * shape[-2] ** -0.5

    return {
        "embedding": normal(next(seeds), (row.vocabulary, row.width), jnp.bfloat16),
        "layers": [{name: matrix(shape) for name, shape in layer.items()} for _ in range(row.layers)],
        "readout": matrix((row.width, row.vocabulary)),
    }


def loss(parameters: dict[str, Any], windows: Array, row: Any, operations: Operations) -> Array:
    x = parameters["embedding"][windows[:, :-1]]
    for layer in parameters["layers"]:
        heads = (_rms_norm(x) @ layer["qkv"]).reshape(*x.shape[:2], -1, row.dim)
        q, k, v = jnp.split(heads, [row.heads, row.heads + row.key_heads], 2)
        x += operations.attend(_rotate(q), _rotate(k), v, is_causal=True).reshape(*x.shape[:2], -1) @ layer["out"]
        tokens = _rms_norm(x).reshape(-1, row.width)
        if row.experts:
            logits = jnp.dot(tokens, layer["router"], preferred_element_type=jnp.float32)
            x += operations.experts(tokens, logits, layer["up"], layer["down"], row.slots).reshape(x.shape)
        else:
            x += (_swiglu(tokens @ layer["up"]) @ layer["down"]).reshape(x.shape)
    return operations.cross_entropy(_rms_norm(x) @ parameters["readout"], windows[:, 1:]).mean()


def our_experts(x: Array, logits: Array, up: Array, down: Array, slots: int) -> Array:
    weights, indices = oajax.moe_route(logits, slots)
    plan = oajax.moe_plan(indices, len(up))
    hidden = _swiglu(oajax.ragged_dot(oajax.moe_dispatch(x, plan), up, plan.group_sizes))
    return oajax.moe_combine(oajax.ragged_dot(hidden, down, plan.group_sizes), weights, plan)


def stock_experts(x: Array, logits: Array, up: Array, down: Array, slots: int, padded: bool) -> Array:
    """On cuBLAS's batched product with padded experts, or else on Pallas's grouped product."""
    chosen, indices = jax.lax.top_k(logits, slots)
    experts, routes = indices.ravel(), jnp.arange(indices.size, dtype=jnp.int32)
    order = jnp.argsort(experts)
    bounds = jnp.searchsorted(experts[order], jnp.arange(len(up) + 1, dtype=jnp.int32), method="compare_all")
    row_of_route, rows = jnp.zeros_like(routes).at[order].set(routes, unique_indices=True), len(routes)
    if padded:
        capacity, rank = math.ceil(_CAPACITY * len(routes) / len(up)), row_of_route - bounds[experts]
        rows = len(up) * capacity
        row_of_route = jnp.where(rank < capacity, experts * capacity + rank, rows)
    route_of_row = jnp.full(rows, len(routes), jnp.int32).at[row_of_route].set(routes, mode="drop")

    def product(lhs: Array, rhs: Array) -> Array:
        if padded:
            return (lhs.reshape(len(rhs), -1, lhs.shape[1]) @ rhs).reshape(rows, -1)
        return peers.pallas_ragged_dot(lhs, rhs, jnp.diff(bounds))

    hidden = _swiglu(product(_gather(x, route_of_row // slots, row_of_route.reshape(-1, slots)), up))
    outputs = _gather(product(hidden, down), row_of_route, route_of_row[:, None]).reshape(len(x), slots, -1)
    return (outputs.astype(jnp.float32) * jax.nn.softmax(chosen)[..., None]).sum(1).astype(x.dtype)


@jax.custom_vjp
def _gather(x: Array, sources: Array, uses: Array) -> Array:
    """`uses` lists where each row of `x` goes, so the gradient is a gather too: much faster than XLA's scatter."""
    return x.at[sources].get(mode="fill", fill_value=0)


_gather.defvjp(
    lambda x, sources, uses: (_gather(x, sources, uses), uses),
    lambda uses, dout: (dout.at[uses].get(mode="fill", fill_value=0).sum(1), None, None),
)


def _swiglu(x: Array) -> Array:
    gate, linear = jnp.split(x, 2, -1)
    return jax.nn.silu(gate) * linear


def _rms_norm(x: Array) -> Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-5)).astype(x.dtype)


def _rotate(x: Array) -> Array:
    length, half = x.shape[1], x.shape[-1] // 2
    angles = np.outer(np.arange(length), 1e4 ** (-np.arange(half) / half))[None, :, None]
    cos, sin = jnp.asarray(np.cos(angles), x.dtype), jnp.asarray(np.sin(angles), x.dtype)
    first, second = jnp.split(x, 2, -1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)
