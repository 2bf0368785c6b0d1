"""A byte-level hybrid language model that uses all five core operations.

Tokens are mixed within blocks of 32 by `masked_softmax`, then by Mamba-3, then by attention. After each of the
last two comes a layer of experts, routed by `softmax` and `moe_route_weights`.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

import oajax
from oajax.flax import Mamba3

Parameters = dict[str, Any]
BYTES, BLOCK = 256, 32


@dataclasses.dataclass(frozen=True)
class Model:
    width: int
    state: int
    dtype: Any
    implementation: Literal["cuda", "xla"] | None
    head_dim: int = 32
    rank: int = 2
    experts: int = 4
    chosen: int = 2

    @property
    def heads(self) -> int:
        return self.width // self.head_dim

    def initialize(self, seed: int) -> Parameters:
        random, width, heads = np.random.default_rng(seed), self.width, self.heads

        def dense(*shape: int) -> Any:
            return random.standard_normal(shape) / np.sqrt(shape[-2])

        def experts() -> Parameters:
            up, down = dense(self.experts, width, width), dense(self.experts, width, width)
            return {"router": dense(width, self.experts), "up": up, "down": down}

        parameters = {
            "embedding": random.standard_normal((BYTES, width)),
            "blocks": {
                "in": dense(width, 3 * width),
                "out": dense(width, width),
                "distance": -np.outer(2.0 ** -np.arange(heads), np.arange(BLOCK)),
            },
            "mamba3": nnx.state(self._mamba3_layer(seed)),
            "attention": {"in": dense(width, 3 * width), "out": dense(width, width)},
            "experts": [experts(), experts()],
            "readout": dense(width, BYTES) / 4,
        }
        return jax.tree.map(lambda x: jnp.array(x, jnp.float32), parameters)

    def logits(self, parameters: Parameters, tokens: Array) -> Array:
        """`[B, T]` to `[B, T, 256]`, where 32 divides T."""
        # A product, because the gradient of a gather is a scatter, whose sums have no fixed order on a GPU.
        x = self._project(jax.nn.one_hot(tokens, BYTES, dtype=self.dtype), parameters["embedding"])
        layers: list[tuple[Callable[[Parameters, Array], Array], Parameters]] = [
            (self._mix_blocks, parameters["blocks"]),
            (self._mamba3, parameters["mamba3"]),
            (self._experts, parameters["experts"][0]),
            (self._attention, parameters["attention"]),
            (self._experts, parameters["experts"][1]),
        ]
        for layer, own in layers:
            x += layer(own, _rms_norm(x))
        return self._project(_rms_norm(x), parameters["readout"]).astype(jnp.float32)

    def _project(self, x: Array, matrix: Array) -> Array:
        return x @ matrix.astype(self.dtype)

    def _mix_blocks(self, parameters: Parameters, x: Array) -> Array:
        blocks = self._project(x, parameters["in"]).reshape(len(x), -1, BLOCK, 3, self.heads, self.head_dim)
        q, k, v = jnp.unstack(blocks, axis=3)
        distance = jax.nn.one_hot(np.subtract.outer(np.arange(BLOCK), np.arange(BLOCK)), BLOCK, dtype=jnp.float32)
        weights = oajax.masked_softmax(
            jnp.einsum("bctnh,bcsnh->bcnts", q, k),
            jnp.einsum("nd,tsd->nts", parameters["distance"], distance),
            scale=self.head_dim**-0.5,
            is_causal=True,
            implementation=self.implementation,
        )
        return self._project(jnp.einsum("bcnts,bcsnh->bctnh", weights, v).reshape(x.shape), parameters["out"])

    def _mamba3_layer(self, seed: int) -> Mamba3:
        sizes: dict[str, Any] = {"d_state": self.state, "head_dim": self.head_dim, "expand": 1, "rank": self.rank}
        return Mamba3(
            self.width, **sizes, norm=True, dtype=self.dtype, implementation=self.implementation, rngs=nnx.Rngs(seed)
        )

    def _mamba3(self, parameters: Any, x: Array) -> Array:
        return nnx.merge(nnx.graphdef(nnx.eval_shape(lambda: self._mamba3_layer(0))), parameters)(x)

    def _attention(self, parameters: Parameters, x: Array) -> Array:
        q, k, v = jnp.unstack(self._project(x, parameters["in"]).reshape(*x.shape[:2], 3, self.heads, -1), axis=2)
        y = oajax.dot_product_attention(q, k, v, is_causal=True, implementation=self.implementation)
        return self._project(y.reshape(x.shape), parameters["out"])

    def _experts(self, parameters: Parameters, x: Array) -> Array:
        """Every expert runs, and the routes weigh them: at this size that is quicker than sorting tokens."""
        logits = self._project(x, parameters["router"]).astype(jnp.float32)
        probabilities = oajax.softmax(logits, implementation=self.implementation)
        indices = jax.lax.top_k(jax.lax.stop_gradient(probabilities), self.chosen)[1]
        weights = oajax.moe_route_weights(probabilities, indices, implementation=self.implementation)
        gates = (weights[..., None] * jax.nn.one_hot(indices, self.experts, dtype=jnp.float32)).sum(-2)
        hidden = jax.nn.silu(jnp.einsum("btd,edf->btef", x, parameters["up"].astype(self.dtype)))
        gated = hidden * gates[..., None].astype(self.dtype)
        return jnp.einsum("btef,efd->btd", gated, parameters["down"].astype(self.dtype))


def _rms_norm(x: Array) -> Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-5)).astype(x.dtype)
