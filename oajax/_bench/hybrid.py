"""A training step of the hybrid model. Most of its peer is our own jnp."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from oajax._bench.measure import Measure
from oajax._bench.peers import jax_nn_cudnn
from oajax._bench.steps import OPTIMIZER, measure_steps, start_and_windows
from oajax._models.hybrid import Model
from oajax._models.hybrid_layers import Attention, Common, Mamba3Mixer
from oajax._models.llama import Sizes
from oajax._models.training import REPRODUCIBLE_XLA, training_step
from oajax.flax import MoE

_REPEATED_STEPS = 100


class _CudnnAttention(Attention):
    def attend(self, q: Array, k: Array, v: Array) -> Array:
        return jax_nn_cudnn(q, k, v, is_causal=True)


def build(sizes: Sizes, stock: bool) -> Model:
    """Stock JAX is cuDNN's attention and our jnp forms: chunked Mamba-3, and experts as padded batched GEMMs."""
    common = Common(
        dtype=jnp.bfloat16, implementation="xla" if stock else "cuda", rngs=nnx.Rngs(jax.random.key(0, impl="rbg"))
    )

    def block(index: int) -> tuple[Any, MoE]:
        attention = _CudnnAttention if stock else Attention
        mixer = attention(sizes.width, sizes.dim, common) if index % 4 == 3 else Mamba3Mixer(sizes.width, **common)
        return mixer, MoE(sizes.width, sizes.hidden, sizes.experts, sizes.slots, **common)

    return Model(sizes.vocabulary, sizes.width, [block(index) for index in range(sizes.layers)], common)


def prepare(sizes: Sizes) -> Measure:
    start, windows = start_and_windows(lambda sizes: nnx.state(build(sizes, stock=False)), sizes)

    def compile_step(stock: bool) -> Any:
        graph = nnx.graphdef(nnx.eval_shape(lambda: build(sizes, stock)))
        options = None if stock else REPRODUCIBLE_XLA
        step = training_step(lambda own, windows: nnx.merge(graph, own).loss(windows), OPTIMIZER, options)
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
