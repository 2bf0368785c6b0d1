"""Each operation as a function of arrays with one leading batch axis, for tests that apply to all."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from accuracy import normal
from mamba3_cases import random_inputs

import oajax


@dataclasses.dataclass(frozen=True)
class Operation:
    function: Callable  # (batched arrays, shared arrays, implementation)
    inputs: Callable  # batch size -> (batched, shared)
    residual_name: str

    def on(self, implementation):
        return functools.partial(self.function, implementation=implementation)


def gradient_of(function, argnums=(0, 1)):
    return jax.value_and_grad(lambda *inputs: jnp.sin(3 * function(*inputs)).sum(), argnums)


def assert_close(ours, theirs):
    def one(x, y):
        np.testing.assert_allclose(x, y, rtol=0, atol=1e-4 * max(np.abs(y).max(), 1), equal_nan=False)

    jax.tree.map(one, *jax.device_get((ours, theirs)))


def _attention(batched, shared, implementation):
    options = {"is_causal": True, "precision": "highest", "implementation": implementation}
    return oajax.dot_product_attention(*batched, shared[0], sinks=shared[1], **options)


def _attention_inputs(batch):
    qkv = [normal(seed, (batch, 20, heads, 16)) for seed, heads in enumerate((4, 2, 2))]
    return qkv, [normal(3, (20, 20)), normal(4, (4,))]


def _mamba3(batched, weights, implementation):
    return oajax.mamba3_mimo(*batched[1:], weights, z=batched[0], precision="highest", implementation=implementation)


def _mamba3_inputs(batch):
    inputs = random_inputs(10, batch=(batch,), rank=2, state=8, dim=4, angles=2, dtype="float32")
    return [inputs[name] for name in ("z", "q", "k", "v", "log_decay", "dt", "trap_logit", "angle_rate")], inputs[
        "weights"
    ]


def _route_weights(batched, shared, implementation):
    indices = (100 * batched[0][..., :3]).astype(int) % 8
    return oajax.moe_route_weights(batched[0], indices, implementation=implementation)


OPERATIONS = {
    "attention": Operation(_attention, _attention_inputs, "oajax_attention"),
    "mamba3": Operation(_mamba3, _mamba3_inputs, "oajax_mamba3"),
    "softmax": Operation(
        lambda batched, shared, implementation: oajax.softmax(batched[0], -2, implementation=implementation),
        lambda batch: ([normal(0, (batch, 6, 4))], []),
        "oajax_softmax",
    ),
    "masked_softmax": Operation(
        lambda batched, shared, implementation: oajax.masked_softmax(*batched, *shared, implementation=implementation),
        lambda batch: ([normal(0, (batch, 6, 8))], [normal(1, (6, 8))]),
        "oajax_softmax",
    ),
    "moe_route_weights": Operation(_route_weights, lambda batch: ([np.exp(normal(0, (batch, 5, 8)))], []), "oajax_moe"),
}
