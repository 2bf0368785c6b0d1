"""The layers of the hybrid model that `oajax.flax` does not have.

A mixer maps `[B, T, width]` to the same shape. To sample, `start` gives its empty cache and `step` runs one token.
"""

from typing import Any, Literal, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

import oajax
from oajax.flax import Mamba3

BLOCK = 32
Cache = Any


class Common(TypedDict):
    dtype: Any
    implementation: Literal["cuda", "xla"] | None
    rngs: nnx.Rngs


def linear(inputs: int, outputs: int, common: Common) -> nnx.Linear:
    return nnx.Linear(inputs, outputs, use_bias=False, dtype=common["dtype"], rngs=common["rngs"])


class Mamba3Mixer(Mamba3):
    def start(self, x: Array, length: int) -> Cache:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda x: self.step(None, x)[1], x))

    def step(self, state: Cache, u: Any, position: Array | None = None) -> tuple[Array, Cache]:
        return super().step(state, u)


class Attention(nnx.Module):
    """Causal attention, with a cache of keys and values."""

    def __init__(self, width: int, head_dim: int, common: Common) -> None:
        self.heads, self.implementation = width // head_dim, common["implementation"]
        self.query, self.key, self.value, self.out = (linear(width, width, common) for _ in range(4))

    def __call__(self, x: Array) -> Array:
        return self.out(self.attend(*self._project(x)).reshape(x.shape))

    def start(self, x: Array, length: int) -> Cache:
        return (jnp.zeros((len(x), length, self.heads, x.shape[-1] // self.heads), x.dtype),) * 2

    def step(self, cache: Cache, x: Array, position: Array) -> tuple[Array, Cache]:
        query, *new = self._project(x[:, None])
        keys, values = (
            jax.lax.dynamic_update_slice_in_dim(*pair, position, 1) for pair in zip(cache, new, strict=True)
        )
        return self.out(self.attend_at(query, keys, values, position).reshape(x.shape)), (keys, values)

    def attend(self, q: Array, k: Array, v: Array) -> Array:
        return self.attend_at(q, k, v, 0)

    def attend_at(self, q: Array, k: Array, v: Array, position: Any) -> Array:
        return oajax.dot_product_attention(
            q, k, v, is_causal=True, query_offset=position, implementation=self.implementation
        )

    def _project(self, x: Array) -> list[Array]:
        return [project(x).reshape(*x.shape[:2], self.heads, -1) for project in (self.query, self.key, self.value)]


class BlockAttention(Attention):
    """Causal attention within blocks of 32 tokens, by `masked_softmax` with a learned bias for each distance."""

    def __init__(self, width: int, head_dim: int, common: Common) -> None:
        super().__init__(width, head_dim, common)
        self.by_distance = nnx.Param(
            jnp.asarray(-np.outer(2.0 ** -np.arange(self.heads), np.arange(BLOCK)), jnp.float32)
        )

    def attend(self, q: Array, k: Array, v: Array) -> Array:
        q, k, v = (x.reshape(-1, BLOCK, *x.shape[2:]) for x in (q, k, v))
        return self._within_block(q, k, v, self._bias(jnp.arange(BLOCK)), is_causal=True)

    def attend_at(self, q: Array, k: Array, v: Array, position: Any) -> Array:
        row = position % BLOCK
        k, v = (jax.lax.dynamic_slice_in_dim(x, position - row, BLOCK, 1) for x in (k, v))
        hidden = (jnp.arange(BLOCK) > row)[None, None]
        return self._within_block(q, k, v, jnp.where(hidden, -jnp.inf, self._bias(row[None])), is_causal=False)

    def _bias(self, rows: Array) -> Array:
        distances = jax.nn.one_hot(rows[:, None] - jnp.arange(BLOCK)[None], BLOCK, dtype=jnp.float32)
        return jnp.einsum("nd,tsd->nts", self.by_distance[...], distances)

    def _within_block(self, q: Array, k: Array, v: Array, bias: Array, is_causal: bool) -> Array:
        scores, scale = jnp.einsum("btnh,bsnh->bnts", q, k), q.shape[-1] ** -0.5
        weights = oajax.masked_softmax(
            scores, bias, scale=scale, is_causal=is_causal, implementation=self.implementation
        )
        return jnp.einsum("bnts,bsnh->btnh", weights, v)


class DenseExperts(nnx.Module):
    """Experts routed by `softmax` and `moe_route_weights`. All of them run, and the routes weigh their outputs."""

    def __init__(self, width: int, experts: int, k: int, common: Common) -> None:
        self.k, self.implementation = k, common["implementation"]
        self.router = linear(width, experts, common)
        self.up, self.down = linear(width, experts * width, common), linear(experts * width, width, common)

    def __call__(self, x: Array) -> tuple[Array, Array]:
        logits = self.router(x).astype(jnp.float32)
        probabilities = oajax.softmax(logits, implementation=self.implementation)
        indices = jax.lax.top_k(jax.lax.stop_gradient(probabilities), self.k)[1]
        weights = oajax.moe_route_weights(probabilities, indices, implementation=self.implementation)
        gates = (weights[..., None] * jax.nn.one_hot(indices, logits.shape[-1], dtype=jnp.float32)).sum(-2)
        hidden = jax.nn.silu(self.up(x)).reshape(*gates.shape, -1) * gates[..., None].astype(x.dtype)
        return self.down(jax.lax.collapse(hidden, x.ndim - 1)), oajax.moe_balance_loss(logits, indices)
