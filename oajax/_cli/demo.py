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
from flax import nnx
from jax import Array

import oajax
from oajax._cli.text import load_text
from oajax._models.hybrid import Model, byte_model
from oajax._models.hybrid_layers import Common
from oajax._models.training import REPRODUCIBLE_XLA, training_step

_REPORTS, _PROMPT, _SAMPLE, _TEMPERATURE = 10, 32, 224, 0.6


def run(text: pathlib.Path | None, steps: int | None, implementation: Literal["cuda", "xla"] | None) -> None:
    status = oajax.status()
    if implementation == "cuda" and status.implementation != "cuda":
        raise SystemExit(f"oajax: the kernels cannot run: {status.reason}")
    on_cpu = jax.default_backend() == "cpu"
    width, state, batch, length, usual_steps = (64, 16, 8, 128, 200) if on_cpu else (256, 64, 32, 512, 1000)
    data = load_text(text, least=length + 1)
    dtype = jnp.float32 if on_cpu else jnp.bfloat16
    model = nnx.jit(
        lambda: byte_model(width, state, Common(dtype=dtype, implementation=implementation, rngs=nnx.Rngs(0)))
    )()
    print(f"{sum(x.size for x in jax.tree.leaves(model)):,} parameters, {len(data):,} bytes of text")
    reason = "as asked" if implementation else status.reason
    print(f"implementation: {implementation or status.implementation} on {status.device} ({reason})")

    model = _train(model, data, batch, length, steps or usual_steps, peak_rate=0.8 / width)
    sample = bytes(np.asarray(_sample(model, jnp.asarray(data[:_PROMPT], jnp.int32)), np.uint8))
    # A model can emit any byte, and a terminal would obey a control character.
    print("\nsample:\n" + "".join(c if c.isprintable() or c == "\n" else " " for c in sample.decode(errors="replace")))


def _train(model: Model, data: np.ndarray, batch: int, length: int, steps: int, peak_rate: float) -> Model:
    schedule = optax.warmup_cosine_decay_schedule(0, peak_rate, steps // 20, steps, peak_rate / 10)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))
    graph, parameters = nnx.split(model)
    random, state, losses = np.random.default_rng(0), (parameters, jax.jit(optimizer.init)(parameters)), []
    windows = np.lib.stride_tricks.sliding_window_view(data, length + 1)
    step = training_step(lambda own, windows: nnx.merge(graph, own).loss(windows), optimizer, REPRODUCIBLE_XLA)
    compiled = step.lower(state, jax.ShapeDtypeStruct((batch, length + 1), jnp.int32)).compile()
    since = time.perf_counter()
    for done in tqdm.trange(1, steps + 1, disable=None, leave=False, unit="step"):
        chosen = windows[random.integers(len(windows), size=batch)].astype(np.int32)
        state, loss = compiled(state, chosen)
        losses.append(loss)
        if done * _REPORTS % steps < _REPORTS:
            mean = np.mean(jax.device_get(losses))
            rate = len(losses) * batch * length / (time.perf_counter() - since)
            tqdm.tqdm.write(f"step {done:5}  loss {mean:.6f}  {rate:12,.0f} tokens/s")
            losses, since = [], time.perf_counter()
    return nnx.merge(graph, state[0])


@functools.partial(jax.jit, compiler_options=REPRODUCIBLE_XLA)
def _sample(model: Model, prompt: Array) -> Array:
    """Every token, the prompt's too, is one step through the attention caches and the Mamba-3 state."""

    def extend(position: Array, carry: tuple[Array, Any]) -> tuple[Array, Any]:
        tokens, caches = carry
        logits, caches = model.step(caches, tokens[position][None], position)
        key = jax.random.fold_in(jax.random.key(0), position)
        drawn = oajax.sample(key, logits[0], temperature=_TEMPERATURE, implementation=model.implementation).token
        return tokens.at[position + 1].set(jnp.where(position + 1 < _PROMPT, tokens[position + 1], drawn)), caches

    tokens = jnp.pad(prompt, (0, _SAMPLE))
    return jax.lax.fori_loop(0, len(tokens) - 1, extend, (tokens, model.start(1, len(tokens))))[0]
