"""Measures what eight bits cost SmolLM2-135M on one page of English.

pip install huggingface_hub safetensors "tokenizers>=1"
hf download HuggingFaceTB/SmolLM2-135M config.json model.safetensors tokenizer.json --local-dir smollm2
python eight_bit_quality.py smollm2
"""

import argparse
import functools
import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from safetensors.flax import load_file
from tokenizers import Tokenizer

import oajax

Arrays = dict[str, jax.Array]
Layer = dict[str, Any]  # A matrix is an array or a Quantized.
HEAD_DIM = 64
CASES = {"nothing": (False, False), "cache": (True, False), "weights": (False, True), "both": (True, True)}


def load_layer(arrays: Arrays, index: int, eight_bits: bool) -> Layer:
    prefix = f"model.layers.{index}."
    # transformers stores a matrix as [F, D], and oajax takes [D, F].
    layer = {name.split(".")[-2]: x.T for name, x in arrays.items() if name.startswith(prefix)}
    return {name: oajax.quantize(x, (128, 128)) if eight_bits and x.ndim == 2 else x for name, x in layer.items()}


def rope(x: jax.Array, theta: float) -> jax.Array:
    # In float32, because bfloat16 cannot tell positions past 256 apart.
    angles = jnp.arange(len(x))[:, None, None] * theta ** (-jnp.arange(0, HEAD_DIM, 2) / HEAD_DIM)
    cos = jnp.cos(angles)
    sin = jnp.sin(angles)
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


@functools.partial(jax.jit, static_argnames=("eps", "theta", "eight_bit_cache"))
def apply_layer(x: jax.Array, layer: Layer, eps: float, theta: float, eight_bit_cache: bool) -> jax.Array:
    h = oajax.rms_norm(x, layer["input_layernorm"], eps=eps)
    q, k, v = (oajax.linear(h, layer[f"{name}_proj"]).reshape(len(x), -1, HEAD_DIM) for name in "qkv")
    q = rope(q, theta)
    k = rope(k, theta)
    if eight_bit_cache:
        # These are the numbers that paged_attention would read, so we need not decode token by token.
        k = oajax.quantize(k, (HEAD_DIM,)).dequantize(k.dtype)
        v = oajax.quantize(v, (HEAD_DIM,)).dequantize(v.dtype)
    attended = oajax.dot_product_attention(q, k, v, is_causal=True)
    x = x + oajax.linear(attended.reshape(x.shape), layer["o_proj"])
    h = oajax.rms_norm(x, layer["post_attention_layernorm"], eps=eps)
    hidden = jax.nn.silu(oajax.linear(h, layer["gate_proj"])) * oajax.linear(h, layer["up_proj"])
    return x + oajax.linear(hidden, layer["down_proj"])


def predict(arrays: Arrays, config: dict[str, Any], tokens: jax.Array, cache: bool, weights: bool) -> jax.Array:
    """The float32 log-probabilities of each next token, with eight bits in the cache, the weights, or both."""
    eps = config["rms_norm_eps"]
    embedding = arrays["model.embed_tokens.weight"]
    x = embedding[tokens]
    for index in range(config["num_hidden_layers"]):
        x = apply_layer(x, load_layer(arrays, index, weights), eps, config["rope_theta"], cache)
    x = oajax.rms_norm(x, arrays["model.norm.weight"], eps=eps)
    # Logits in bfloat16 would tie, and blur the top choice.
    return oajax.log_softmax(oajax.linear(x, embedding.T, preferred_element_type=jnp.float32))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="the directory of the model")
    directory = parser.parse_args().model
    config = json.loads((directory / "config.json").read_text())
    arrays = {name: x.astype(jnp.bfloat16) for name, x in load_file(directory / "model.safetensors").items()}
    text = Path(__file__).with_suffix(".txt").read_text(encoding="utf-8")
    tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json")).compile()
    tokens = jnp.array(tokenizer.encode(text).ids)
    count = len(tokens) - 1
    results = {name: predict(arrays, config, tokens[:-1], *case) for name, case in CASES.items()}
    baseline = results["nothing"]
    losses = {name: -log_p[jnp.arange(count), tokens[1:]] for name, log_p in results.items()}
    print(f"{count} predicted tokens. Losses and KL are in nats, and +- is one standard error.")
    print("Quantized  Loss    Change             KL      Same top token")
    for name, log_p in results.items():
        change = losses[name] - losses["nothing"]
        error = change.std(ddof=1) / count**0.5  # One page is a small sample, so show how small.
        kl = (jnp.exp(baseline) * (baseline - log_p)).sum(-1).mean()
        same = (log_p.argmax(-1) == baseline.argmax(-1)).mean()
        print(f"{name:9}  {losses[name].mean():.4f}  {change.mean():+.4f} +- {error:.4f}  {kl:.4f}  {same:.1%}")


if __name__ == "__main__":
    main()
