"""Gradients in a trained model, EleutherAI's Pythia-14m, whose keys share a part many times the size of the rest."""

import functools
import itertools
import pydoc_data.topics

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import in_float64, with_gradients
from attention_cases import attention, attention_check, derivative_check
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from oajax import reference

pytestmark = pytest.mark.slow

LAYERS, HEADS, DIM, TURNED, LENGTH = 6, 4, 32, 8, 512
exact = functools.partial(reference.dot_product_attention, is_causal=True)


def in_bfloat16(q, k, v):
    """Zeros widen the heads to a size that both tiers serve."""
    wide = (jnp.pad(x.astype(jnp.bfloat16), [(0, 0), (0, 0), (0, 64 - DIM)]) for x in (q, k, v))
    return attention(*wide, is_causal=True, scale=DIM**-0.5)[..., :DIM].astype(q.dtype)


def loss(weights, tokens, attend):
    """`attend(layer, q, k, v)`. GPT-NeoX adds attention and the MLP of one input."""

    def linear(name, x):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"][None]

    def norm(name, x):
        return jax.nn.standardize(x, epsilon=1e-5) * weights[f"{name}.weight"][None] + weights[f"{name}.bias"][None]

    def rotate(x):
        angles = np.outer(np.arange(len(x)), 1e4 ** -np.arange(0, 1, 2 / TURNED))[:, None]
        cos, sin = np.cos(angles).astype(x.dtype), np.sin(angles).astype(x.dtype)
        first, second, rest = jnp.split(x, [TURNED // 2, TURNED], -1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], -1)

    x = weights["gpt_neox.embed_in.weight"][tokens[:-1]]
    for layer in range(LAYERS):
        name = f"gpt_neox.layers.{layer}"
        qkv = linear(f"{name}.attention.query_key_value", norm(f"{name}.input_layernorm", x))
        q, k, v = jnp.split(qkv.reshape(len(x), HEADS, -1), 3, -1)
        hidden = linear(f"{name}.mlp.dense_h_to_4h", norm(f"{name}.post_attention_layernorm", x))
        x += linear(f"{name}.attention.dense", attend(layer, rotate(q), rotate(k), v).reshape(x.shape))
        x += linear(f"{name}.mlp.dense_4h_to_h", jax.nn.gelu(hidden, approximate=False))
    logits = norm("gpt_neox.final_layer_norm", x) @ weights["embed_out.weight"].T
    return reference.softmax_cross_entropy(logits, tokens[1:]).mean()


@functools.cache
def pythia():
    download = functools.partial(hf_hub_download, "EleutherAI/pythia-14m")
    text = pydoc_data.topics.topics["execmodel"]
    tokens = np.array(Tokenizer.from_file(download("tokenizer.json")).compile().encode(text).ids[: LENGTH + 1])
    return {name: x.astype("f4") for name, x in load_file(download("model.safetensors")).items()}, tokens


@functools.cache
def activations(dtype="bfloat16"):
    """Each layer's q, k and v, and the cotangent of its output."""

    def run(nudges, weights, tokens):
        seen = []

        def attend(layer, *qkv):
            seen.append(qkv)
            return exact(*qkv) + nudges[layer]

        return loss(weights, tokens, attend), seen

    with jax.default_matmul_precision("highest"):
        cotangents, seen = jax.jit(jax.grad(run, has_aux=True))(
            [np.zeros((LENGTH, HEADS, DIM), "f4")] * LAYERS, *pythia()
        )
    return jax.tree.map(lambda x: np.asarray(x).astype(dtype), list(zip(seen, cotangents, strict=True)))


def relative_error(ours, truth):
    ours, truth = (np.concatenate([np.ravel(x).astype("f8") for x in jax.tree.leaves(tree)]) for tree in (ours, truth))
    return np.linalg.norm(ours - truth) / np.linalg.norm(truth)


@pytest.mark.usefixtures("each_tier")
def test_each_layers_gradients_are_within_2_percent():
    run = jax.jit(with_gradients(in_bfloat16))
    for layer, (qkv, cotangent) in enumerate(activations()):
        pairs = zip(run(qkv, cotangent)[1], in_float64(with_gradients(exact), qkv, cotangent)[1], strict=True)
        errors = [relative_error(*pair) for pair in pairs]
        assert max(errors) < 0.02, f"layer {layer}: dq, dk and dv are off by {errors}"


@pytest.mark.usefixtures("each_tier")
def test_each_layers_tangent_and_second_derivative():
    """The direction is from each token to the one before, which has the sizes of the activations."""
    check = derivative_check(jnp.bfloat16, is_causal=True)
    for qkv, cotangent in activations():
        check((qkv, tuple(np.roll(x, 1, 0) - x for x in qkv)), cotangent)


ONE_LOGIT = pytest.mark.xfail(
    raises=AssertionError,
    reason="Head 0's logits reach 14,000, and one rounding decides a group of dk. On some CPUs, jnp's is luckier "
    "than ours by more than the rule allows.",
)


@functools.cache
def float32_check(precision):
    return attention_check(np.float32, is_causal=True, precision=precision)


@pytest.mark.parametrize(
    ("precision", "layer"),
    [
        pytest.param(*case, marks=[ONE_LOGIT] * (case == ("highest", 4)))
        for case in itertools.product(["default", "highest"], range(LAYERS))
    ],
)
@pytest.mark.usefixtures("hopper_tier", "narrowed_attention")
def test_each_layer_in_float32(precision, layer):
    qkv, cotangent = activations("float32")[layer]
    float32_check(precision)((*qkv, {}), cotangent)


def whole_gradient(backward):
    """The forward pass stays exact: its logits are so large that any rounding there gives another model."""

    @jax.custom_vjp
    def attend(*qkv):
        return exact(*qkv)

    attend.defvjp(lambda *qkv: (exact(*qkv), qkv), lambda qkv, cotangent: jax.vjp(backward, *qkv)[1](cotangent))
    weights, tokens = pythia()

    def on_rounded_inputs(_, *qkv):
        return attend(*(x + jax.lax.stop_gradient(jax.lax.reduce_precision(x, 8, 7) - x) for x in qkv))

    with jax.default_matmul_precision("highest"):
        return jax.jit(jax.grad(lambda weights: loss(weights, tokens, on_rounded_inputs)))(weights)


@pytest.mark.usefixtures("each_tier")
def test_the_whole_gradient_is_within_1_percent():
    assert relative_error(whole_gradient(in_bfloat16), whole_gradient(exact)) < 0.01
