"""Greedy decoding inside `batch_invariant`, beside the same outside it on XLA's GEMMs and norms."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from oajax._bench.invariant_model import compile_modes, start_and_request
from oajax._bench.measure import Measure
from oajax._bench.steps import measure_steps
from oajax._models import llama, sampling

_STEPS = 8  # in one program, since Python takes long to pass a deep model's arrays


def prepare(sizes: llama.Sizes) -> Measure:
    start, request = start_and_request(sizes, sizes.batch, shortest=sizes.length // 4)
    request = request._replace(lengths=jnp.minimum(request.lengths, sizes.length - _STEPS))

    def lower(sizes: llama.Sizes, operations: llama.Operations) -> Any:
        decode = jax.jit(lambda state, request: _decode(state, request, sizes, operations), donate_argnums=0)
        return decode.lower(jax.eval_shape(start), request)

    def measure() -> list[dict[str, Any]]:
        result = measure_steps(programs, start, request)
        return [result | {"pass": "decode", "seconds": {who: time / _STEPS for who, time in result["seconds"].items()}}]

    programs = compile_modes(lower, sizes)
    return measure


def _decode(state: Any, request: sampling.Request, sizes: llama.Sizes, operations: llama.Operations) -> Any:
    """The next state, and the first step's mean largest logit to check. Later steps may follow different tokens."""
    parameters, pools = state

    def step(carry: Any, _: None) -> tuple[Any, Array]:
        pools, request = carry
        logits, pools = sampling.extend(parameters, pools, request, sizes, operations)
        tokens = logits.argmax(-1, keepdims=True)
        request = request._replace(tokens=tokens, lengths=request.lengths + 1)
        return (pools, request), jnp.take_along_axis(logits, tokens, -1)

    (pools, _), largest = jax.lax.scan(step, (pools, request), length=_STEPS)
    return (parameters, pools), largest[0].astype(jnp.float32).mean()
