"""A bfloat16 AdamW step of a Llama-style transformer, dense or with experts, on oajax and on the best stock JAX."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from oajax._bench import peers
from oajax._bench.measure import Measure, in_threads
from oajax._bench.steps import OPTIMIZER, measure_steps, start_and_windows
from oajax._models.flax_block import packed_block
from oajax._models.llama import Operations, Sizes, causal_block, features_of, initialize, swiglu
from oajax._models.training import training_step

_CAPACITY = 1.25  # of a padded expert, over the mean load. Routes past it are dropped.


def prepare(sizes: Sizes) -> Measure:
    steps = in_threads(lambda operations: lower_step(sizes, operations).compile(), contenders(sizes))
    return lambda: [measure_steps(steps, *start_and_windows(initialize, sizes))]


def loss(parameters: Any, windows: Array, sizes: Sizes, operations: Operations) -> Array:
    block = (packed_block if sizes.documents else causal_block)(sizes, operations)
    features = features_of(parameters, windows[:, :-1], block, sizes, operations)
    return operations.head(features, parameters["readout"], windows[:, 1:])


def lower_step(sizes: Sizes, operations: Operations) -> Any:
    step = training_step(lambda parameters, windows: (loss(parameters, windows, sizes, operations),) * 2, OPTIMIZER)
    start, windows = start_and_windows(initialize, sizes)
    return step.lower(jax.eval_shape(start), windows)


def contenders(sizes: Sizes) -> dict[str, Operations]:
    def optax_loss(x: Array, readout: Array, labels: Array) -> Array:
        return optax.softmax_cross_entropy_with_integer_labels((x @ readout).astype(jnp.float32), labels).mean()

    chosen = {
        "oajax": Operations(),
        "stock": Operations(peers.jax_nn_cudnn, optax_loss, functools.partial(stock_experts, padded=True)),
    }
    if sizes.experts and peers.has_pallas_gemms():
        chosen["Pallas"] = Operations(peers.jax_nn_cudnn, optax_loss, functools.partial(stock_experts, padded=False))
    return chosen


def stock_experts(x: Array, logits: Array, up: Array, down: Array, slots: int, padded: bool) -> Array:
    """On cuBLAS's batched GEMM with padded experts, or else on Pallas's grouped GEMM."""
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

    def gemm(lhs: Array, rhs: Array) -> Array:
        if padded:
            return (lhs.reshape(len(rhs), -1, lhs.shape[1]) @ rhs).reshape(rows, -1)
        return peers.pallas_ragged_dot(lhs, rhs, jnp.diff(bounds))

    hidden = swiglu(gemm(_gather(x, route_of_row // slots, row_of_route.reshape(-1, slots)), up))
    outputs = _gather(gemm(hidden, down), row_of_route, route_of_row[:, None]).reshape(len(x), slots, -1)
    return (outputs.astype(jnp.float32) * jax.nn.softmax(chosen)[..., None]).sum(1).astype(x.dtype)


@jax.custom_vjp
def _gather(x: Array, sources: Array, uses: Array) -> Array:
    """`uses` lists where each row of `x` goes, so the gradient is a gather too: much faster than XLA's scatter."""
    return x.at[sources].get(mode="fill", fill_value=0)


_gather.defvjp(
    lambda x, sources, uses: (_gather(x, sources, uses), uses),
    lambda uses, dout: (dout.at[uses].get(mode="fill", fill_value=0).sum(1), None, None),
)
