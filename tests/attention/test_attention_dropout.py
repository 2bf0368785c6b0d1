"""Dropout on attention's weights."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import on_cpu
from attention_cases import attention, attention_with_lse, check_attention, ramp, random_qkv

from oajax import reference

KEY = jax.random.key(7)


def weights_of(function, queries, keys, heads=2, batch=2, **options):
    """`[batch, N, T, S]`, times S. One-hot values show each weight."""
    q, k, v = (np.zeros_like(x) for x in random_qkv(queries, keys, heads, 1, keys, batch=(batch,)))
    v += np.eye(keys, dtype=v.dtype)[:, None]
    return np.asarray(function(q, k, v, **options), "f4").swapaxes(1, 2) * keys


def definition(*arguments, **options):
    return on_cpu(functools.partial(reference.dot_product_attention, **options), *arguments)


@pytest.mark.parametrize(
    ("tier", "sizes"),
    [
        ("portable_tier", {"queries": 70, "keys": 90, "heads": 3, "key_heads": 1}),
        ("portable_tier", {"queries": 40, "keys": 20}),
        ("hopper_tier", {"queries": 140, "keys": 150, "dim": 64, "batch": (1,)}),
        ("hopper_tier", {"queries": 70, "keys": 70, "key_heads": 1, "dim": 160, "batch": ()}),
    ],
    ids=str,
)
@pytest.mark.usefixtures("large_attention")
def test_both_passes_drop_what_the_reference_drops(tier, sizes, request):
    request.getfixturevalue(tier)
    check_attention(random_qkv(**sizes), with_lse=True, dropout_rate=0.3, dropout_rng=KEY)


@pytest.mark.parametrize("rate", [0.001, 0.1, 0.5, 0.999])
def test_the_rate_and_the_mean(rate):
    weights = weights_of(definition, 1024, 256, dropout_rate=rate, dropout_rng=KEY)
    rate = min(rate, 255 / 256)
    assert abs((weights == 0).mean() - rate) < 0.002 + 0.001  # and the sample's own error
    assert abs(weights.mean() - 1) < max(0.005, 3 * np.sqrt(rate / (1 - rate) / weights.size))


@pytest.mark.usefixtures("each_tier")
@pytest.mark.usefixtures("large_attention")
def test_a_rate_above_255_in_256_counts_as_that():
    q, k, v = random_qkv(256, 256, dim=64, dtype="bfloat16")
    highest, above, below = (
        np.asarray(attention(0 * q, k, np.ones_like(v), dropout_rate=rate, dropout_rng=KEY), "f4")
        for rate in (255 / 256, 0.999, 254 / 256)
    )
    np.testing.assert_array_equal(above, highest)
    assert abs(above.mean() - 1) < 0.1 and (below != highest).any()


def test_weights_are_dropped_independently():
    kept = np.sign(weights_of(definition, 512, 256, 4, dropout_rate=0.5, dropout_rng=KEY)) * 2 - 1
    for shift in [(1, 0, 0, 0), (0, 1, 0, 0), *((0, 0, i, j) for i in (0, 1, 8, 16) for j in (0, 1, 2, 8, 16))]:
        assert abs((kept * np.roll(kept, shift, range(4))).mean()) < 0.004 or not any(shift), shift
    assert 0.9 < kept.sum(-1).var() / 256 < 1.1 and 0.9 < kept.sum(-2).var() / 512 < 1.1


def test_only_the_key_and_the_indices_matter():
    def kept(queries=40, heads=2, batch=2, **options):
        return weights_of(definition, queries, 24, heads, batch, dropout_rate=0.5, **{"dropout_rng": KEY} | options) > 0

    usual = kept()
    np.testing.assert_array_equal(kept(50, 3, 3, query_offset=5)[:2, :2, :40], usual)
    np.testing.assert_array_equal(kept(dropout_rng=jax.random.PRNGKey(7)), usual)
    np.testing.assert_array_equal(kept(broadcast_dropout=True), np.broadcast_to(usual[0, 0], usual.shape))
    assert (kept(dropout_rng=jax.random.key(7, impl="rbg")) != kept(dropout_rng=jax.random.key(8, impl="rbg"))).any()


def test_the_log_sum_exp_is_that_without_dropout():
    qkv = random_qkv(40, 20)
    _, lse = attention_with_lse(*qkv, dropout_rate=0.3, dropout_rng=KEY)
    np.testing.assert_array_equal(lse, attention_with_lse(*qkv)[1])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dropout_rate": 1.0, "dropout_rng": KEY}, ValueError, "dropout_rate must be at least 0 and below 1"),
        ({"dropout_rate": jnp.full(2, 0.1), "dropout_rng": KEY}, TypeError, "dropout_rate must be a number"),
        ({"dropout_rate": 0.1}, ValueError, "dropout_rng is needed"),
        ({"dropout_rate": 0.1, "dropout_rng": 3}, TypeError, "dropout_rng must be one key .* got int"),
        ({"dropout_rate": 0.1, "dropout_rng": jax.random.split(KEY)}, TypeError, "dropout_rng must be one key"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        attention(*ramp(4, 4), **options)
