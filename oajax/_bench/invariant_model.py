"""A transformer inside `batch_invariant`, beside the same outside it on XLA's GEMMs and norms."""

import concurrent.futures
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import oajax
from oajax._bench import transformer
from oajax._bench.measure import Measure, WrongResult, in_threads
from oajax._bench.steps import measure_steps, start_and_windows
from oajax._models import llama, sampling

_MODES = {"oajax": llama.INVARIANT, "default": llama.Operations()}
_DECODING_BATCH, _NEW_TOKENS, _SAMPLING_BATCHES, _SAMPLED_LENGTH = 64, 256, (8, 3, 1), 1536


def prepare(sizes: llama.Sizes) -> Measure:
    with concurrent.futures.ThreadPoolExecutor() as pool:
        shares = pool.map(functools.partial(_share_that_differs, sizes), _MODES.values())
        training, decoding = pool.map(
            lambda lower: _compile_modes(lower, sizes), (transformer.lower_step, _lower_decoding)
        )
    differing = dict(zip(_MODES, shares, strict=True))
    if differing["oajax"]:
        raise WrongResult(f"{differing['oajax']:.2%} of the sampler's log-probabilities differ from the trainer's")
    return lambda: [
        measure_steps(training, *start_and_windows(llama.initialize, sizes)),
        measure_steps(decoding, *start_and_request(sizes)) | {"pass": "decode", "differing_share": differing},
    ]


def _compile_modes(lower: Callable[..., Any], sizes: llama.Sizes) -> dict[str, Any]:
    def compile_mode(operations: llama.Operations) -> Any:
        with oajax.batch_invariant(operations is llama.INVARIANT):
            return lower(sizes, operations).compile(
                sampling.COMPILER_OPTIONS if operations is llama.INVARIANT else None
            )

    return in_threads(compile_mode, _MODES)


def _share_that_differs(sizes: llama.Sizes, operations: llama.Operations) -> float:
    sizes = dataclasses.replace(sizes, length=_SAMPLED_LENGTH)
    with oajax.batch_invariant(operations is llama.INVARIANT):
        sampled, trained = sampling.sample_and_train(
            llama.initialize(sizes), sizes, operations, _NEW_TOKENS, _SAMPLING_BATCHES
        )
    return float(np.mean(sampled != trained))


def start_and_request(
    sizes: llama.Sizes, batch: int = _DECODING_BATCH, shortest: int = 256
) -> tuple[Callable[[], Any], sampling.Request]:
    random = np.random.default_rng(0)
    table = random.permutation(batch * sizes.length // sampling.PAGE).reshape(batch, -1)
    tokens = random.integers(sizes.vocabulary, size=(batch, 1))
    lengths = random.integers(shortest, sizes.length, batch)

    def start() -> Any:
        return llama.initialize(sizes), sampling.empty_pools(sizes, table.size, jnp.bfloat16)

    return start, jax.device_put(sampling.Request(tokens, np.ones_like(lengths), lengths, table))


def _lower_decoding(sizes: llama.Sizes, operations: llama.Operations) -> Any:
    def step(state: Any, request: sampling.Request) -> tuple[Any, Array]:
        parameters, pools = state
        logits, pools = sampling.extend(parameters, pools, request, sizes, operations)
        return (parameters, pools), oajax.softmax_cross_entropy(logits, request.tokens[:, 0]).mean()

    start, request = start_and_request(sizes)
    return jax.jit(step, donate_argnums=0).lower(jax.eval_shape(start), request)
