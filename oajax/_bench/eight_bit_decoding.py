"""The steps of decoding.py with top-p, on layers and a cache in eight bits. Its peers have both in bfloat16."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import oajax
from oajax._bench import decoding
from oajax._bench.eight_bits import WEIGHT_BLOCK
from oajax._bench.measure import Measure, in_threads
from oajax._models import llama, sampling


def _dot(x: Array, weight: Any) -> Array:
    """The embedding stays in bfloat16, as it does in eight-bit checkpoints."""
    return oajax.linear(x, weight) if isinstance(weight, oajax.Quantized) else jnp.dot(x, weight)


_CONTENDERS = {
    "oajax": llama.Operations(dot=_dot),
    "bfloat16": decoding.CONTENDERS["oajax"],
    "stock": decoding.CONTENDERS["stock"],
}


def prepare(sizes: llama.Sizes) -> Measure:
    start_in_bfloat16, request = decoding.start_and_steps_request(sizes)

    def start() -> dict[bool, Any]:
        """Both states, by whether they are quantized. Each is donated, so they share no array."""
        parameters, pools = start_in_bfloat16()
        layers = jax.tree.map(lambda x: oajax.quantize(x, WEIGHT_BLOCK), parameters["layers"])
        pools = jax.tree.map(lambda x: oajax.quantize(x, (sizes.dim,)), pools)
        return {True: (parameters | {"layers": layers}, pools), False: start_in_bfloat16()}

    def decode(name: str, states: dict[bool, Any], request: sampling.Request) -> tuple[Any, Array]:
        state, largest = decoding.decode(sizes, _CONTENDERS[name], False, states[name == "oajax"], request)
        return states | {name == "oajax": state}, largest

    def compile_steps(name: str) -> Any:
        steps = jax.jit(functools.partial(decode, name), donate_argnums=0)
        return steps.lower(jax.eval_shape(start), request).compile()

    def measure() -> list[dict[str, Any]]:
        result = decoding.measure_one_step("top-p", programs, start, request)
        del result["peak_bytes"]  # It would count both states.
        return [result]

    programs = in_threads(compile_steps, {name: name for name in _CONTENDERS})
    return measure
