"""A hybrid language model: blocks of one mixer and one layer of experts."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

import oajax
from oajax._models.hybrid_layers import Attention, BlockAttention, Cache, Common, DenseExperts, Mamba3Mixer, linear
from oajax.flax import MoE

BYTES = 256
_BALANCE_WEIGHT = 0.01
_rms_norm = functools.partial(oajax.reference.rms_norm, eps=1e-5)


class Model(nnx.Module):
    """A block's experts may be None."""

    def __init__(self, vocabulary: int, width: int, blocks: Sequence[tuple[Any, Any]], common: Common) -> None:
        self.dtype, self.implementation = common["dtype"], common["implementation"]
        self.embedding = nnx.Param(jax.random.normal(common["rngs"].params(), (vocabulary, width)))
        self.mixers, self.experts = (nnx.List(layers) for layers in zip(*blocks, strict=True))
        self.readout = linear(width, vocabulary, common)

    def __call__(self, tokens: Array) -> tuple[Array, Array]:
        """The logits of `tokens [B, T]`, and the sum of the balance losses."""
        x, balance = self._embed(tokens), jnp.zeros(())
        for mixer, experts in zip(self.mixers, self.experts, strict=True):
            x, loss = _add_experts(experts, x + mixer(_rms_norm(x)))
            balance += loss
        return self.readout(_rms_norm(x)), balance

    def loss(self, windows: Array) -> tuple[Array, Array]:
        """What training minimises on `windows [B, T + 1]`, and the mean cross-entropy alone."""
        logits, balance = self(windows[:, :-1])
        entropy = oajax.softmax_cross_entropy(logits, windows[:, 1:], implementation=self.implementation).mean()
        return entropy + _BALANCE_WEIGHT * balance, entropy

    def start(self, batch: int, length: int) -> list[Cache]:
        x = jnp.zeros((batch, self.embedding.shape[1]), self.dtype)
        return [mixer.start(x, length) for mixer in self.mixers]

    def step(self, caches: list[Cache], tokens: Array, position: Array) -> tuple[Array, list[Cache]]:
        """The logits after one more token `[B]`."""
        x, updated = self._embed(tokens), []
        for mixer, experts, cache in zip(self.mixers, self.experts, caches, strict=True):
            mixed, cache = mixer.step(cache, _rms_norm(x), position)
            x, _ = _add_experts(experts, x + mixed)
            updated.append(cache)
        return self.readout(_rms_norm(x)), updated

    def _embed(self, tokens: Array) -> Array:
        return _look_up(self.embedding[...].astype(self.dtype), tokens)


def byte_model(width: int, state: int, common: Common) -> Model:
    """The demo's, which uses all five core operations."""
    mamba3 = Mamba3Mixer(width, d_state=state, head_dim=32, expand=1, rank=2, norm=True, **common)
    blocks = [
        (BlockAttention(width, 32, common), None),
        (mamba3, DenseExperts(width, 4, 2, common)),
        (Attention(width, 32, common), MoE(width, width, 4, 2, **common)),
    ]
    return Model(BYTES, width, blocks, common)


def _add_experts(experts: Any, x: Array) -> tuple[Array, Any]:
    y, balance = (0, 0) if experts is None else experts(_rms_norm(x))
    return x + y, balance


@jax.custom_vjp
def _look_up(table: Array, tokens: Array) -> Array:
    return table[tokens]


def _look_up_backward(saved: tuple[Array, Array], drows: Array) -> tuple[Array, None]:
    """A GEMM, because the gradient of a gather is a scatter, whose sums have no fixed order on a GPU."""
    table, tokens = saved
    return jnp.einsum("...v,...d->vd", jax.nn.one_hot(tokens, len(table), dtype=drows.dtype), drows), None


_look_up.defvjp(lambda table, tokens: (table[tokens], (table, tokens)), _look_up_backward)
