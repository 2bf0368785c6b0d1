"""In GRPO with LoRA, rollouts that are sampled from pages and then packed keep the bits of their log-probabilities."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import oajax
from oajax._models import grpo, llama, sampling

# Two rollouts pass 128 and 256 tokens while they decode, and one has passed both in its prompt.
PROMPTS, NEW = np.array([3, 115, 290, 37, 241, 70], np.int32), np.array([11, 24, 18, 7, 23, 2], np.int32)
LENGTHS = PROMPTS + NEW - 1  # The last token is only a label.
# Each document's row and start. The first row ends with padding, and the second begins with it.
PLACES, ROW = [(0, 0), (0, 13), (0, 151), (1, 106), (1, 149), (1, 412)], 483
CAPACITY, RANK, TOP_P, LEARNING_RATE = 320, 8, 0.9, 0.1


@dataclasses.dataclass(frozen=True)
class Model:
    sizes: llama.Sizes
    like_pythia: bool  # It has LayerNorms, biases, GELU and a parallel residual, and rotates a quarter of each head.
    eight_bit_cache: bool = False


COMMON = {"layers": 2, "heads": 4, "hidden": 384, "length": CAPACITY}
MODELS = {
    "pythia": Model(llama.Sizes(**COMMON, key_heads=4, dim=32, width=128, vocabulary=2048), like_pythia=True),
    "llama": Model(llama.Sizes(**COMMON, key_heads=2, dim=64, width=256, vocabulary=1001), like_pythia=False),
}
MODELS["llama with an eight-bit cache"] = dataclasses.replace(MODELS["llama"], eight_bit_cache=True)


def initialize(model):
    """The frozen weights and the adapters. No adapter starts at 0, so that they matter in the first step too."""
    sizes, seeds = model.sizes, itertools.count()
    shapes = {
        "qkv": (sizes.width, (sizes.heads + 2 * sizes.key_heads) * sizes.dim),
        "out": (sizes.heads * sizes.dim, sizes.width),
        "up": (sizes.width, sizes.hidden if model.like_pythia else 2 * sizes.hidden),
        "down": (sizes.hidden, sizes.width),
    }

    def draw(shape, scale, mean=0):
        return np.random.default_rng(next(seeds)).normal(mean, scale, shape).astype(np.float32)

    def norm():
        return draw(sizes.width, 0.2, mean=1), draw(sizes.width, 0.2) if model.like_pythia else None

    def projection(inputs, outputs):
        return draw((inputs, outputs), inputs**-0.5), draw(outputs, 0.2) if model.like_pythia else None

    def adapter(inputs, outputs):
        return draw((inputs, RANK), inputs**-0.5), draw((RANK, outputs), 0.1)

    def each_matrix(make):
        return {name: make(*shape) for name, shape in shapes.items()}

    weights = {
        "embedding": draw((sizes.vocabulary, sizes.width), 1),
        "layers": [each_matrix(projection) | {"norms": (norm(), norm())} for _ in range(sizes.layers)],
        "norm": norm(),
        "head": draw((sizes.width, sizes.vocabulary), 2 * sizes.width**-0.5),
    }
    adapters = [each_matrix(adapter) for _ in range(sizes.layers)]
    return jax.tree.map(lambda x: x.astype(jnp.bfloat16), weights), adapters


def features(model, weights, adapters, tokens, positions, attend):
    """Of `tokens [B, T]`. `attend` takes a layer's number, and its queries, keys and values."""
    sizes = model.sizes
    rotated = dataclasses.replace(sizes, dim=sizes.dim // 4) if model.like_pythia else sizes

    def norm(x, weight, bias):
        return oajax.layer_norm(x, weight, bias) if model.like_pythia else oajax.rms_norm(x, weight)

    def rotate(x):
        return jnp.concatenate([llama.rotate(x[..., : rotated.dim], positions, rotated), x[..., rotated.dim :]], -1)

    def project(index, name, x):
        weight, bias = weights["layers"][index][name]
        a, b = (factor.astype(x.dtype) for factor in adapters[index][name])
        return oajax.linear(x, weight, bias=bias) + oajax.linear(oajax.linear(x, a), b)

    x = weights["embedding"][tokens]
    for index, layer in enumerate(weights["layers"]):
        attention_norm, mlp_norm = layer["norms"]
        q, k, v = llama.split_heads(project(index, "qkv", norm(x, *attention_norm)), sizes)
        attended = x + project(index, "out", jax.lax.collapse(attend(index, rotate(q), rotate(k), v), 2))
        if model.like_pythia:
            hidden = jax.nn.gelu(project(index, "up", norm(x, *mlp_norm)), approximate=False)
        else:
            hidden = llama.swiglu(project(index, "up", norm(attended, *mlp_norm)))
        x = attended + project(index, "down", hidden)
    return norm(x, *weights["norm"])


def sample(model, weights, adapters, prompts, key):
    """The tokens `[B, NEW.max()]` that follow the prompts, and their log-probabilities."""
    count = len(prompts)
    table = np.random.default_rng(0).permutation(count * CAPACITY // sampling.PAGE).reshape(count, -1)
    table = jnp.asarray(table, jnp.int32)

    def stored(rows):
        return oajax.quantize(rows, rows.shape[-1:]) if model.eight_bit_cache else rows

    def extend(pools, tokens, starts, counts, keys):
        """Of each row of `tokens`, the first `counts` are real. Decoding overwrites the keys of the others."""
        pools, positions = list(pools), starts[:, None] + jnp.arange(tokens.shape[1])[None]
        places = jnp.take_along_axis(table, positions // sampling.PAGE, 1), positions % sampling.PAGE

        def attend(index, query, *new):
            pools[index] = jax.tree.map(lambda pool, x: pool.at[places].set(x), pools[index], list(map(stored, new)))
            return oajax.paged_attention(query, *pools[index], table, starts + counts, query_lengths=counts)

        x = features(model, weights, adapters, tokens, positions, attend)[np.arange(count), counts - 1]
        return pools, oajax.sample(keys, oajax.linear(x, weights["head"]), temperature=grpo.TEMPERATURE, top_p=TOP_P)

    def decode(carry, keys):
        pools, tokens, positions = carry
        pools, drawn = extend(pools, tokens[:, None], positions, np.ones_like(PROMPTS), keys)
        return (pools, drawn.token, positions + 1), drawn

    keys = jax.random.split(key, (NEW.max(), count))
    pools = jax.tree.map(stored, sampling.empty_pools(model.sizes, table.size, jnp.bfloat16))
    pools, first = extend(pools, prompts, np.zeros_like(PROMPTS), PROMPTS, keys[0])
    _, others = jax.lax.scan(decode, (pools, first.token, PROMPTS), keys[1:])
    return jax.tree.map(lambda first, others: jnp.vstack([first, others]).T, first, others)


def pack(prompts, drawn):
    """The padding has the id 0, and each rollout another."""
    tokens, positions, ids = np.zeros((3, 2, ROW), np.int32)
    labels = np.full((2, ROW), -100, np.int32)
    log_probs, advantages = np.zeros((2, 2, ROW), np.float32)
    rewards = (drawn.token % 2).mean(1)
    for rollout, (row, start) in enumerate(PLACES):
        prompt, new, end = PROMPTS[rollout], NEW[rollout], start + LENGTHS[rollout]
        assert not ids[row, start:end].any(), "the documents should not overlap"
        tokens[row, start:end] = np.append(prompts[rollout, :prompt], drawn.token[rollout, : new - 1])
        positions[row, start:end] = np.arange(end - start)
        ids[row, start:end] = rollout + 1
        labels[row, end - new : end] = drawn.token[rollout, :new]
        log_probs[row, end - new : end] = drawn.log_prob[rollout, :new]
        advantages[row, end - new : end] = (rewards[rollout] - rewards.mean()) / (rewards.std() + 1e-6)
    return {"tokens": tokens, "positions": positions, "ids": ids, "labels": labels, "data": (log_probs, advantages)}


def train(model, weights, adapters, batch):
    """The adapters after one step, and the log-probabilities before it."""

    def as_cached(rows):
        return oajax.quantize(rows, rows.shape[-1:]).dequantize(rows.dtype) + (rows - jax.lax.stop_gradient(rows))

    def attend(_, query, *new):
        new = map(as_cached, new) if model.eight_bit_cache else new
        return oajax.dot_product_attention(query, *new, is_causal=True, segment_ids=batch["ids"])

    def objective(log_prob, entropy, data):
        return grpo.token_loss(log_prob, entropy, data) / int(NEW.sum()), log_prob

    def loss(adapters):
        x = features(model, weights, adapters, batch["tokens"], batch["positions"], attend)
        return oajax.linear_token_loss(
            objective, x, weights["head"], batch["labels"], batch["data"], has_aux=True, temperature=grpo.TEMPERATURE
        )

    gradients, log_probs = jax.grad(loss, has_aux=True)(adapters)
    return jax.tree.map(lambda x, gradient: x - LEARNING_RATE * gradient, adapters, gradients), log_probs


def random_prompts(model):
    return np.random.default_rng(0).integers(0, model.sizes.vocabulary, (len(PROMPTS), PROMPTS.max()), np.int32)


@pytest.mark.gpu
@pytest.mark.usefixtures("each_tier")
@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
@oajax.batch_invariant()
def test_packed_rollouts_have_the_log_probabilities_of_their_sampler(model):
    jit = functools.partial(jax.jit, compiler_options=sampling.COMPILER_OPTIONS)
    sampler, trainer = jit(functools.partial(sample, model)), jit(functools.partial(train, model))
    weights, adapters = jax.device_put(initialize(model))
    prompts, history = random_prompts(model), []
    for step in range(2):
        batch = pack(prompts, jax.device_get(sampler(weights, adapters, prompts, jax.random.key(0))))
        adapters, log_probs = trainer(weights, adapters, batch)
        sampled, trained = (np.asarray(x)[batch["labels"] >= 0] for x in (batch["data"][0], log_probs))
        assert len(sampled) == NEW.sum() and np.isfinite(sampled).all() and sampled.max() < 0
        np.testing.assert_array_equal(sampled, trained, err_msg=f"step {step}")
        history.append(sampled)
    assert (history[0] != history[1]).mean() > 0.5, "with the same key, only the step can change the samples"


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_the_sampler_and_the_trainer_pass_check_invariant(model):
    (weights, adapters), prompts = initialize(model), random_prompts(model)
    tokens = prompts[:, : NEW.max()]
    batch = pack(prompts, oajax.Sample(tokens, np.zeros(tokens.shape)))
    oajax.check_invariant(functools.partial(sample, model), weights, adapters, prompts, jax.random.key(0))
    oajax.check_invariant(lambda *arguments: train(model, *arguments)[1], weights, adapters, batch)
