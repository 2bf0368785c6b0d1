"""GRPO's objective for each token, and its sum through oajax's head or in plain JAX."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import oajax

TEMPERATURE, CLIP, ENTROPY_BONUS = 0.8, 0.2, 0.01


def token_loss(log_prob: Array, entropy: Array, data: tuple[Array, Array]) -> Array:
    old_log_prob, advantage = data
    ratio = jnp.exp(log_prob - old_log_prob)
    return -jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - CLIP, 1 + CLIP) * advantage) - ENTROPY_BONUS * entropy


def our_loss(x: Array, embedding: Array, labels: Array, data: Any) -> Array:
    return oajax.linear_token_loss(token_loss, x, embedding.T, labels, data, temperature=TEMPERATURE)


def stock_loss(x: Array, embedding: Array, labels: Array, data: Any) -> Array:
    log_probs = jax.nn.log_softmax((x @ embedding.T).astype(jnp.float32) / TEMPERATURE)
    chosen = jnp.take_along_axis(log_probs, jnp.maximum(labels, 0)[..., None], -1)[..., 0]
    entropy = -(jnp.exp(log_probs) * log_probs).sum(-1)
    return jnp.where(labels >= 0, token_loss(chosen, entropy, data), 0).sum()
