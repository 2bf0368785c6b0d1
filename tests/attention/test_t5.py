"""The recipe for T5's buckets in docs/masks.md, with the weights of Google's T5-small."""

import functools
import pydoc_data.topics

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import assert_accurate
from attention_cases import attention
from huggingface_hub import hf_hub_download
from manual import EXAMPLES
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import oajax

pytestmark = pytest.mark.slow
download = functools.partial(hf_hub_download, "google-t5/t5-small")
TABLE = "{}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"


@pytest.fixture(scope="module")
def t5():
    """The weights, the recipe and a function from text to tokens."""
    namespace = {"jnp": jnp}
    exec(next(block for block in EXAMPLES["masks.md"] if "def t5_scores" in block).split("\n\n\n")[0], namespace)
    tokenizer = Tokenizer.from_file(download("tokenizer.json")).compile()
    with jax.numpy_dtype_promotion("standard"):
        yield (
            load_file(download("model.safetensors")),
            namespace["t5_scores"],
            lambda x: np.array(tokenizer.encode(x).ids),
        )


def norm(x, weight):
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight[None]


def project(weights, name, x, source):
    sources = {"q": x, "k": source, "v": source}
    return [(y @ weights[f"{name}.{part}.weight"].T).reshape(len(y), 8, 64) for part, y in sources.items()]


def run_stack(weights, side, tokens, t5_scores, encoded=None):
    scores = t5_scores(weights[TABLE.format(side)], side == "encoder")
    names = [name.split(".", 4)[4] for name in weights if name.startswith(f"{side}.block.1.")]
    blocks = {name: jnp.stack([weights[f"{side}.block.{n}.layer.{name}"] for n in range(6)]) for name in names}

    def block(x, own):
        def attend(name, source=None, **options):
            normed = norm(x, own[f"{name[0]}.layer_norm.weight"])
            qkv = project(own, name, normed, normed if source is None else source)
            return oajax.dot_product_attention(*qkv, scale=1.0, **options).reshape(x.shape) @ own[f"{name}.o.weight"].T

        x += attend("0.SelfAttention", score_fn=scores, is_causal=side == "decoder")
        if encoded is not None:
            x += attend("1.EncDecAttention", encoded)
        last = 1 if encoded is None else 2
        hidden = jax.nn.relu(norm(x, own[f"{last}.layer_norm.weight"]) @ own[f"{last}.DenseReluDense.wi.weight"].T)
        return x + hidden @ own[f"{last}.DenseReluDense.wo.weight"].T, None

    return norm(
        jax.lax.scan(block, weights["shared.weight"][tokens], blocks)[0], weights[f"{side}.final_layer_norm.weight"]
    )


def test_it_translates(t5):
    weights, t5_scores, encode = t5
    source = encode("translate English to German: The house is wonderful, and the garden is very small.")
    target = encode("Das Haus ist wunderbar, und der Garten ist sehr klein.")

    @jax.jit
    def next_tokens(weights):
        encoded = run_stack(weights, "encoder", source, t5_scores)
        decoded = run_stack(weights, "decoder", np.append(0, target[:-1]), t5_scores, encoded)
        return (decoded @ weights["shared.weight"].T).argmax(-1)

    np.testing.assert_array_equal(next_tokens(weights), target)


@pytest.mark.usefixtures("hopper_tier")
def test_the_kernels_on_its_first_layer(t5):
    """The peer has a dense bias. Its buckets start at these distances, for keys before the query and then after it."""
    weights, t5_scores, encode = t5
    tokens = encode(pydoc_data.topics.topics["execmodel"])[:200]
    x = norm(weights["shared.weight"][tokens], weights["encoder.block.0.layer.0.layer_norm.weight"])
    qkv = [
        np.asarray(y[:, :2]).astype(jnp.bfloat16)
        for y in project(weights, "encoder.block.0.layer.0.SelfAttention", x, x)
    ]
    distance = np.arange(200) - np.arange(200)[:, None]
    buckets = np.searchsorted([*range(1, 9), 12, 16, 23, 32, 46, 64, 91], abs(distance), "right") + 16 * (distance > 0)

    def ours(q, k, v, table):
        return attention(q, k, v, scale=1.0, score_fn=t5_scores(table, True))

    def dense(q, k, v, table):
        return oajax.reference.dot_product_attention(
            q, k, v, jnp.moveaxis(table[buckets.astype("i4")], -1, 0), scale=1.0
        )

    assert_accurate(ours, dense, (*qkv, weights[TABLE.format("encoder")][:, :2]))
