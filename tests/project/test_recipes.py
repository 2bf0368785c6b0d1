"""The manual's layers for Equinox, Haiku and Keras, on the page's inputs and on others that the originals accept."""

import importlib.util
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from manual import EXAMPLES, framework_of, names_in, run

# The first query sees no key.
STRICTLY_EARLIER = np.tri(16, k=-1, dtype=np.float32)


@pytest.fixture(autouse=True)
def as_the_frameworks_expect(monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))  # Keras writes its settings there when it is imported.
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def recipe_for(framework):
    if jax.default_backend() == "gpu" and importlib.util.find_spec(framework) is None:
        pytest.skip(f"needs {framework}, which the `test` extra installs")
    (recipe,) = (example for example in EXAMPLES["existing-models.md"] if framework_of(example) == framework)
    return SimpleNamespace(**run(recipe, dict(names_in("existing-models.md"))))


def test_equinox_with_a_float_mask_and_heads_of_two_dtypes():
    page = recipe_for("equinox")

    def model(attention):
        layer = attention(2, 32, dtype=jnp.bfloat16, key=jax.random.key(0))
        return lambda x: layer(x, x, x, STRICTLY_EARLIER, process_heads=lambda q, k, v: (q.astype("f4"), k, v))

    page.check(model(page.EquinoxAttention), model(page.eqx.nn.MultiheadAttention), page.x[0].astype(jnp.bfloat16))


def test_haiku_with_a_memory_that_the_batch_shares():
    page = recipe_for("haiku")
    hk, x = page.hk, page.x

    def model(attention, mask=STRICTLY_EARLIER[None, None]):
        def forward(x):
            memory = x[:1].astype(jnp.bfloat16)
            return attention(2, 16, w_init=hk.initializers.VarianceScaling())(x, memory, memory, mask)

        return hk.without_apply_rng(hk.transform(forward))

    original = model(hk.MultiHeadAttention)
    parameters = original.init(jax.random.key(0), x)
    page.check(model(page.MultiHeadAttention).apply, original.apply, parameters, x)
    with pytest.raises(ValueError, match="The mask must be"):  # Its batch axis would pass for the two heads.
        model(page.MultiHeadAttention, np.ones((2, 16, 16))).apply(parameters, x)


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_keras_with_padding_that_a_later_layer_reads(dropout):
    page = recipe_for("keras")
    keras = page.keras

    def model(attention):
        tokens = keras.Input((16,), dtype="int32")
        embedded = keras.layers.Embedding(9, 32, mask_zero=True)(tokens)
        attended = attention(2, 16, dropout=dropout)(embedded, embedded)
        return keras.Model(tokens, keras.ops.mean(attended, 1))

    original, swapped = model(keras.layers.MultiHeadAttention), model(page.MultiHeadAttention)
    swapped.set_weights(original.get_weights())
    tokens = jnp.where(np.arange(16) < np.array([[5], [16]]), 1 + np.arange(16) % 8, 0)
    page.check(lambda tokens: swapped(tokens), lambda tokens: original(tokens), tokens)
