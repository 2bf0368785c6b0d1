"""A training step of a hybrid model, built from the demo's layers. Most of its peer is our own jnp."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

from oajax._cli.bench.measure import Measure
from oajax._cli.bench.steps import measure_steps
from oajax._cli.demo.layers import Attention, Common, Mamba3Mixer
from oajax._cli.demo.model import Model
from oajax._cli.demo.training import REPRODUCIBLE_XLA, training_step
from oajax.flax import MoE

_REPEATED_STEPS = 100


class _CudnnAttention(Attention):
    def attend(self, q: Array, k: Array, v: Array) -> Array:
        return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn")


def build(row: Any, stock: bool) -> Model:
    """Stock JAX is cuDNN's attention and our jnp forms: chunked Mamba-3, and experts as padded batched products."""
    common = Common(
        dtype=jnp.bfloat16, implementation="xla" if stock else "cuda", rngs=nnx.Rngs(jax.random.key(0, impl="rbg"))
    )

    def block(index: int) -> tuple[Any, MoE]:
        attention = _CudnnAttention if stock else Attention
        mixer = attention(row.width, 128, common) if index % 4 == 3 else Mamba3Mixer(row.width, **common)
        return mixer, MoE(row.width, row.width, row.experts, 4, **common)

    return Model(row.vocabulary, row.width, [block(index) for index in range(row.blocks)], common)


def prepare(row: Any) -> Measure:
    optimizer = optax.adamw(1e-4)
    windows = jnp.asarray(
        np.random.default_rng(0).integers(row.vocabulary, size=(row.batch, row.length + 1)), jnp.int32
    )

    def start() -> Any:
        parameters = nnx.state(build(row, stock=False))
        return parameters, optimizer.init(parameters)

    def compile_step(stock: bool) -> Any:
        graph = nnx.graphdef(nnx.eval_shape(lambda: build(row, stock)))
        step: Any = training_step(graph, optimizer, None if stock else REPRODUCIBLE_XLA)
        return step.lower(jax.eval_shape(start), windows).compile()

    steps = {"oajax": compile_step(stock=False), "stock": compile_step(stock=True)}

    def trained() -> Any:
        state = start()
        for _ in range(_REPEATED_STEPS):
            state, _ = steps["oajax"](state, windows)
        return state[0]

    def measure() -> list[dict[str, Any]]:
        result = measure_steps(steps, start, windows)
        is_repeatable = all(jax.tree.leaves(jax.tree.map(jnp.array_equal, trained(), trained())))
        return [result | {"is_repeatable": is_repeatable}]

    return measure
