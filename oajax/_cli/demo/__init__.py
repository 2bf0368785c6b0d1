"""`oajax demo`: trains the hybrid model on text, and samples from it."""

import functools
import pathlib
import time
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tqdm
from jax import Array

import oajax
from oajax._cli.demo.model import BYTES, Model, Parameters
from oajax._cli.demo.text import load_text

_REPORTS, _PROMPT, _SAMPLE, _TEMPERATURE = 10, 32, 224, 0.6
# XLA picks its own matrix products by timing them, so two runs could otherwise round differently.
_REPRODUCIBLE_XLA = {"xla_gpu_autotune_level": 0}


def run(text: pathlib.Path | None, steps: int | None, implementation: Literal["cuda", "xla"] | None) -> None:
    status = oajax.status()
    if implementation == "cuda" and status.implementation != "cuda":
        raise SystemExit(f"oajax: the kernels cannot run: {status.reason}")
    if jax.default_backend() == "cpu":
        model, batch, length, steps = Model(64, 16, jnp.float32, implementation), 8, 128, steps or 200
    else:
        model, batch, length, steps = Model(256, 64, jnp.bfloat16, implementation), 32, 512, steps or 1000
    data = load_text(text, least=length + 1)
    parameters = model.initialize(seed=0)
    print(f"{sum(x.size for x in jax.tree.leaves(parameters)):,} parameters, {len(data):,} bytes of text")
    reason = "as asked" if implementation else status.reason
    print(f"implementation: {implementation or status.implementation} on {status.device} ({reason})")

    parameters = _train(model, parameters, data, batch, length, steps)
    sample = bytes(np.asarray(_sample(model, parameters, jnp.asarray(data[:_PROMPT], jnp.int32)), np.uint8))
    # A model can emit any byte, and a terminal would obey a control character.
    print("\nsample:\n" + "".join(c if c.isprintable() or c == "\n" else " " for c in sample.decode(errors="replace")))


def loss_of(model: Model, parameters: Parameters, windows: Array) -> Array:
    """The mean cross-entropy of each byte of `windows [B, T + 1]`, given those before it."""
    logits = model.logits(parameters, windows[:, :-1])
    return optax.softmax_cross_entropy(logits, jax.nn.one_hot(windows[:, 1:], BYTES, dtype=jnp.float32)).mean()


def _train(model: Model, parameters: Parameters, data: np.ndarray, batch: int, length: int, steps: int) -> Parameters:
    schedule = optax.warmup_cosine_decay_schedule(0, 0.8 / model.width, steps // 20, steps, 0.08 / model.width)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))

    @functools.partial(jax.jit, donate_argnums=(0, 1), compiler_options=_REPRODUCIBLE_XLA)
    def step(parameters: Parameters, state: Any, windows: Array) -> tuple[Any, Any, Array]:
        loss, gradients = jax.value_and_grad(functools.partial(loss_of, model))(parameters, windows)
        updates, state = optimizer.update(gradients, state, parameters)
        return optax.apply_updates(parameters, updates), state, loss

    random, state, losses = np.random.default_rng(0), optimizer.init(parameters), []
    windows = np.lib.stride_tricks.sliding_window_view(data, length + 1)
    compiled = step.lower(parameters, state, jax.ShapeDtypeStruct((batch, length + 1), jnp.int32)).compile()
    since = time.perf_counter()
    for done in tqdm.trange(1, steps + 1, disable=None, leave=False, unit="step"):
        chosen = windows[random.integers(len(windows), size=batch)].astype(np.int32)
        parameters, state, loss = compiled(parameters, state, chosen)
        losses.append(loss)
        if done * _REPORTS % steps < _REPORTS:
            mean = np.mean(jax.device_get(losses))
            rate = len(losses) * batch * length / (time.perf_counter() - since)
            tqdm.tqdm.write(f"step {done:5}  loss {mean:.6f}  {rate:12,.0f} tokens/s")
            losses, since = [], time.perf_counter()
    return parameters


@functools.partial(jax.jit, static_argnums=0, compiler_options=_REPRODUCIBLE_XLA)
def _sample(model: Model, parameters: Parameters, prompt: Array) -> Array:
    def extend(position: Array, tokens: Array) -> Array:
        logits = model.logits(parameters, tokens[None])[0, position - 1]
        key = jax.random.fold_in(jax.random.key(0), position)
        return tokens.at[position].set(jax.random.categorical(key, logits / _TEMPERATURE))

    return jax.lax.fori_loop(_PROMPT, _PROMPT + _SAMPLE, extend, jnp.pad(prompt, (0, _SAMPLE)))
