"""A GRPO step with AdamW on padded rollouts: on oajax, inside `batch_invariant`, and on stock JAX."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import oajax
from oajax._bench.measure import Measure, in_threads
from oajax._bench.steps import OPTIMIZER, measure_steps
from oajax._models import grpo, llama, sampling
from oajax._models.training import training_step

_STOCK_ATTENTION = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")
CONTENDERS = {
    "oajax": llama.Operations(head=grpo.our_loss),
    "invariant": llama.INVARIANT._replace(head=grpo.our_loss),
    "stock": llama.Operations(_STOCK_ATTENTION, grpo.stock_loss),
}


class Rollouts(NamedTuple):
    tokens: Any
    lengths: Any
    labels: Any  # -1 in the prompts and the padding
    data: Any  # each token's old log-probability and advantage


def prepare(sizes: llama.Sizes) -> Measure:
    start, rollouts = start_and_rollouts(sizes)

    def compile_step(name: str) -> Any:
        step = training_step(lambda *arguments: (loss(*arguments, sizes, CONTENDERS[name]),) * 2, OPTIMIZER)  # type: ignore[call-arg]
        with oajax.batch_invariant(name == "invariant"):
            lowered = step.lower(jax.eval_shape(start), rollouts)
        return lowered.compile(sampling.COMPILER_OPTIONS if name == "invariant" else None)

    steps = in_threads(compile_step, {name: name for name in CONTENDERS})
    return lambda: [measure_steps(steps, start, rollouts)]


def loss(parameters: Any, rollouts: Rollouts, sizes: llama.Sizes, operations: llama.Operations) -> Array:
    def attend(_: int, *qkv: Array) -> Array:
        lengths = dict.fromkeys(("query_seq_lengths", "key_value_seq_lengths"), rollouts.lengths)
        return operations.attend(*qkv, is_causal=True, **lengths)

    block = llama.attention_block(attend, None, sizes, operations)
    features = llama.scanned_features_of(parameters, rollouts.tokens, block, sizes, operations)
    total = operations.head(features, parameters["embedding"], rollouts.labels, rollouts.data)
    return total / (rollouts.labels >= 0).sum().astype(total.dtype)


def start_and_rollouts(sizes: llama.Sizes) -> tuple[Callable[[], Any], Rollouts]:
    """A prompt takes an eighth of the capacity, and a rollout from a quarter of it to all."""

    def start() -> Any:
        parameters = llama.initialize(sizes)
        layers = jax.tree.map(lambda *xs: jnp.stack(xs), *parameters["layers"])
        parameters = {"embedding": parameters["embedding"] * sizes.width**-0.5, "layers": layers}
        return parameters, OPTIMIZER.init(parameters)

    random, shape = np.random.default_rng(0), (sizes.batch, sizes.length)
    tokens, lengths = (
        random.integers(sizes.vocabulary, size=shape),
        np.linspace(sizes.length // 4, sizes.length, sizes.batch),
    )
    following = np.arange(1, sizes.length + 1)
    is_sampled = (following >= sizes.length // 8) & (following < lengths.astype(int)[:, None])
    old_log_probs = np.full(shape, -math.log(sizes.vocabulary), "f4")
    advantages = np.broadcast_to(random.standard_normal((sizes.batch, 1), "f4"), shape)
    labels = np.where(is_sampled, np.roll(tokens, -1, 1), -1)
    return start, jax.device_put(Rollouts(tokens, lengths.astype("i4"), labels, (old_log_probs, advantages)))
