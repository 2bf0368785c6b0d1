"""A bfloat16 AdamW step of a Llama-style transformer, dense or with experts, on oajax and on the best stock JAX."""

import concurrent.futures
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from oajax._cli.bench import peers
from oajax._cli.bench.flax_block import packed_block
from oajax._cli.bench.layers import swiglu
from oajax._cli.bench.llama import Operations, causal_block, features_of, initialize
from oajax._cli.bench.measure import Measure
from oajax._cli.bench.steps import measure_steps

_OPTIMIZER = optax.adamw(1e-4)
_CAPACITY = 1.25  # of a padded expert, over the mean load. Routes past it are dropped.


def prepare(row: Any) -> Measure:
    chosen = contenders(row)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        steps = list(pool.map(lambda operations: lower_step(row, operations).compile(), chosen.values()))
    return lambda: [measure_steps(dict(zip(chosen, steps, strict=True)), *start_and_windows(row))]


def start_and_windows(row: Any) -> tuple[Callable[[], Any], Array]:
    def start() -> Any:
        parameters = initialize(row)
        return parameters, _OPTIMIZER.init(parameters)

    tokens = np.random.default_rng(0).integers(row.vocabulary, size=(row.batch, row.length + 1))
    return start, jnp.asarray(tokens, jnp.int32)


def loss(parameters: Any, windows: Array, row: Any, operations: Operations) -> Array:
    block = (packed_block if row.documents else causal_block)(row, operations)
    features = features_of(parameters, windows[:, :-1], block, row, operations)
    return operations.head(features, parameters["readout"], windows[:, 1:])


def lower_step(row: Any, operations: Operations) -> Any:
    def step(state: Any, windows: Array) -> tuple[Any, Array]:
        parameters, moments = state
        value, gradients = jax.value_and_grad(loss)(parameters, windows, row, operations)
        updates, moments = _OPTIMIZER.update(gradients, moments, parameters)
        return (optax.apply_updates(parameters, updates), moments), value

    start, windows = start_and_windows(row)
    return jax.jit(step, donate_argnums=0).lower(jax.eval_shape(start), windows)


def contenders(row: Any) -> dict[str, Operations]:
    def optax_loss(x: Array, readout: Array, labels: Array) -> Array:
        return optax.softmax_cross_entropy_with_integer_labels((x @ readout).astype(jnp.float32), labels).mean()

    cudnn = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")
    chosen = {
        "oajax": Operations(),
        "stock": Operations(cudnn, optax_loss, functools.partial(stock_experts, padded=True)),
    }
    if row.experts and peers.has_pallas_products():
        chosen["Pallas"] = Operations(cudnn, optax_loss, functools.partial(stock_experts, padded=False))
    return chosen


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

    hidden = swiglu(product(_gather(x, route_of_row // slots, row_of_route.reshape(-1, slots)), up))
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
