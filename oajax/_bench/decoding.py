"""Steps of decoding, greedy and with top-p: on oajax, inside `batch_invariant`, and on stock JAX."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import oajax
from oajax._bench import sample
from oajax._bench.invariant_model import start_and_request
from oajax._bench.measure import Measure, in_threads
from oajax._bench.peers import jax_nn_cudnn
from oajax._bench.steps import measure_steps
from oajax._models import llama, sampling

_STEPS = 8  # in one program, since Python takes long to pass a deep model's arrays


def _stock_attention(query: Array, keys: Array, values: Array, _table: Array, lengths: Array, **_: Any) -> Array:
    """Each sequence's pages lie in a row, so the pools are contiguous caches."""
    caches = (pool.reshape(len(query), -1, *pool.shape[2:]) for pool in (keys, values))
    return jax_nn_cudnn(query, *caches, key_value_seq_lengths=lengths)


CONTENDERS = {
    "oajax": llama.Operations(),
    "invariant": llama.INVARIANT,
    "stock": llama.Operations(attend_to_pages=_stock_attention),
}


def start_and_steps_request(sizes: llama.Sizes) -> tuple[Callable[[], Any], sampling.Request]:
    start, request = start_and_request(sizes, sizes.batch, shortest=sizes.length // 4)
    return start, request._replace(lengths=jnp.minimum(request.lengths, sizes.length - _STEPS))


def measure_one_step(name: str, programs: dict[str, Any], start: Callable[[], Any], request: Any) -> dict[str, Any]:
    result = measure_steps(programs, start, request)
    return result | {"pass": name, "seconds": {who: time / _STEPS for who, time in result["seconds"].items()}}


def prepare(sizes: llama.Sizes) -> Measure:
    start, request = start_and_steps_request(sizes)

    def compile_steps(is_greedy: bool, name: str) -> Any:
        steps = jax.jit(functools.partial(decode, sizes, CONTENDERS[name], is_greedy), donate_argnums=0)
        with oajax.batch_invariant(name == "invariant"):
            lowered = steps.lower(jax.eval_shape(start), request)
        return lowered.compile(sampling.COMPILER_OPTIONS if name == "invariant" else None)

    def compile_contenders(is_greedy: bool) -> dict[str, Any]:
        return in_threads(functools.partial(compile_steps, is_greedy), {name: name for name in CONTENDERS})

    programs = in_threads(compile_contenders, {"greedy": True, "top-p": False})
    return lambda: [measure_one_step(name, contenders, start, request) for name, contenders in programs.items()]


def decode(
    sizes: llama.Sizes, operations: llama.Operations, is_greedy: bool, state: Any, request: sampling.Request
) -> Any:
    """The next state, and the first step's mean largest logit to check. Later steps may follow different tokens."""
    parameters, pools = state
    is_stock = operations is CONTENDERS["stock"]
    if is_stock:
        request = request._replace(table=jnp.arange(request.table.size, dtype=jnp.int32).reshape(request.table.shape))
    draw = sample.stock_top_p if is_stock else functools.partial(sample.ours, top_p=sample.TOP_P)

    def step(carry: Any, key: Array) -> tuple[Any, Array]:
        pools, request = carry
        logits, pools = sampling.extend(parameters, pools, request, sizes, operations)
        tokens = logits.argmax(-1) if is_greedy else draw(logits, key)[0]
        return (pools, request._replace(tokens=tokens[:, None], lengths=request.lengths + 1)), logits.max(-1)

    (pools, _), largest = jax.lax.scan(step, (pools, request), jax.random.split(jax.random.key(0), _STEPS))
    return (parameters, pools), largest[0].astype(jnp.float32).mean()
