"""Long float32 calls run on float16 copies. They must be as accurate as TF32, over all of float32's range."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import in_float64, normal, with_gradients
from attention_cases import (
    attention,
    attention_check,
    attention_with_lse,
    check_attention,
    check_derivatives,
    check_functions,
    derivative_check,
    push_attention,
    random_qkv,
    tangents_like,
    with_shared_parts,
)
from thresholds import TUNING, planned_launches

import oajax
from oajax import reference
from oajax._runtime import LaunchPlan

LENGTH = 200
each_precision = pytest.mark.parametrize("precision", ["default", "highest"])
narrowed = pytest.mark.usefixtures("narrowed_attention")


def floats(queries=LENGTH, keys=LENGTH, heads=2, key_heads=1, dim=32, value_dim=None, batch=(1,)):
    return random_qkv(queries, keys, heads, key_heads, dim, value_dim, batch, "float32")


def by_token(x, sizes):
    return (x * np.asarray(sizes)[:, None, None]).astype("f4")


def with_token(x, token, size):
    return by_token(x, np.where(np.arange(x.shape[-3]) == token, size / abs(x[..., token, :, :]).max(), 1))


def hard_inputs():
    """By name, (q, k, v) and a cotangent."""
    q, k, v = floats()
    dout = normal(99, q.shape)
    rising = np.geomspace(1e-12, 1e12, LENGTH)
    shuffled = np.random.default_rng(0).permutation(rising)
    channels = np.where(np.arange(q.shape[-1]) % 2, 1e6, 1e-6).astype("f4")
    unweighted = k.copy()
    unweighted[:, 70] = -1e12
    for name, sizes in {"rising": rising, "falling": rising[::-1], "shuffled": shuffled}.items():
        yield f"{name} values", (q, k, by_token(v, sizes)), dout
        yield f"{name} cotangents", (q, k, v), by_token(dout, sizes)
    yield "tiny queries on huge keys", (q * 1e-12, k * 1e12, v), dout
    yield "queries of every size", (by_token(q, rising), k * 1e-12, v), dout
    yield "keys of every size", (q * 1e-12, by_token(k, rising), v), dout
    yield "tiny cotangents", (q, k, v), dout * 1e-22
    yield "huge cotangents", (q, k, v), dout * 1e22
    yield "cotangents past every unit", (q, k, v * 1e3), dout * 5e-30
    for largest in (2.0**49, 2.0**51, 2.0**70):
        yield f"cotangents up to {largest}", (q, k, v), by_token(dout, np.repeat([largest, 1 / largest], LENGTH // 2))
    yield "a cotangent on one token", (q, k, v), by_token(dout, np.arange(LENGTH) == 150)
    yield "a huge key without weight", (abs(q), unweighted, with_token(v, 70, 1e12)), dout
    yield "opposite channels", (q * channels, k / channels, v), dout
    yield "small values", (q, k, v * 1e-3), dout
    yield "a trained model's", with_shared_parts(q, k, v), dout
    for size in (0.9 * 2.0**-12, 1.1 * 2.0**-12, 0.9 * 2.0**15, 1.1 * 2.0**15, 7e4):
        yield f"a value of {size}", (q, k, with_token(v, 0, size)), dout
    for size in (0.9 * 2.0**12, 1.1 * 2.0**12):
        yield f"a key of {size}", (q * 1e-3, with_token(k, 5, size), v), dout


@narrowed
@each_precision
@pytest.mark.usefixtures("each_tier")
def test_the_whole_range(precision):
    check = attention_check(np.float32, is_causal=True, precision=precision)
    for name, qkv, cotangent in hard_inputs():
        print(name)
        check((*qkv, {}), cotangent)


@narrowed
@each_precision
@pytest.mark.usefixtures("hopper_tier")
def test_each_token_and_channel_keeps_its_own_digits(precision):
    """The rule judges neighbouring tokens together, and all channels."""
    q, k, v = floats()
    dout, tolerance = normal(99, q.shape), 0.02 if precision == "default" else 2e-5
    ours = jax.jit(with_gradients(functools.partial(attention, is_causal=True, precision=precision)))
    theirs = with_gradients(functools.partial(reference.dot_product_attention, is_causal=True))

    def assert_close(qkv, cotangent, axis):
        for got, truth in zip(ours(qkv, cotangent)[1], in_float64(theirs, qkv, cotangent)[1], strict=True):
            errors, sizes = (abs(x[:, 4:]).max(axis) for x in (np.asarray(got, "f8") - truth, truth))
            assert (errors <= tolerance * sizes).all()

    for largest in (1e2, 1e3, 1e12):
        sizes = np.random.default_rng(1).permutation(np.geomspace(1 / largest, largest, LENGTH))
        assert_close((q, k, v), by_token(dout, sizes), axis=(2, 3))
    for faint in (1e-3, 1e-5, 1e-12):
        channels = np.where(np.arange(q.shape[-1]) == 3, faint, 1).astype("f4")
        assert_close((q * channels[::-1], k * channels, v), dout, axis=1)


@narrowed
@each_precision
@pytest.mark.usefixtures("hopper_tier")
def test_weights_below_the_range_of_float16(precision):
    """Keys whose gradients are tiny, and values so large that they count all the same."""
    q, k, v = floats(keys=256)
    check = attention_check(np.float32, precision=precision)
    for gap, ratio in ((40, 1), (22, 2.0**14), (25, 2.0**22)):
        bias = np.where(np.arange(256) < 64, 0, -gap).astype("f4")
        values = by_token(v, np.where(bias < 0, ratio, 1) * 2.0**-10)
        check((q, k, values, {}), bias=bias)


@narrowed
@each_precision
@pytest.mark.parametrize("hiding", ["is_causal", "mask", "bias"])
@pytest.mark.usefixtures("hopper_tier")
def test_a_later_token_changes_no_earlier_bit(hiding, precision):
    qkv, is_earlier = floats(), np.tri(LENGTH, dtype=bool)
    option = {"is_causal": True, "mask": is_earlier, "bias": np.where(is_earlier, 0, -1e30).astype("f4")}[hiding]
    run = jax.jit(functools.partial(attention_with_lse, **{hiding: option}, precision=precision))
    expected = run(*qkv)
    channels = np.where(np.arange(32) % 2, 1e6, 1e-6)
    for factors in ((1e12, 1, 1), (1, 1e12, 1), (1, 1, 1e12), (1e-12,) * 3, (channels, 1 / channels, 1), (1, 1, 5e-4)):
        changed = [x.copy() for x in qkv]
        for x, factor in zip(changed, factors, strict=True):
            x[:, 150] *= np.float32(factor)
        changed[2][:, 151] *= 1000
        for got, before in zip(run(*changed), expected, strict=True):
            np.testing.assert_array_equal(got[:, :150], before[:, :150])


@narrowed
@each_precision
@pytest.mark.usefixtures("hopper_tier")
def test_huge_logits_have_the_same_bits_in_every_kernel(precision):
    """Each row's weight is on one key, so dv counts the rows of each key. One token sends the head to the repairs."""
    q, k, v = floats()
    qkv = q * 500, k * 500, with_token(v, LENGTH - 1, 1e9)
    run = with_gradients(functools.partial(attention, is_causal=True, precision=precision))
    _, (_, _, dvalue) = jax.jit(run)(qkv, np.ones_like(q))
    np.testing.assert_allclose(dvalue.sum(1), 2 * LENGTH, rtol=1e-4)


IDS = np.arange(LENGTH)[None] // 70
OPTIONS = {
    "window and sinks": ({"dim": 64}, {"sinks": normal(4, (2,))}, {"local_window_size": (90, 3)}),
    "cap and scale": ({"dim": 128, "heads": 1}, {"scale": np.float32(-0.1)}, {"softcap": 3.0, "is_causal": True}),
    "bias and ids": ({"dim": 40}, {"bias": normal(3, (2, LENGTH, LENGTH))}, {"segment_ids": IDS}),
    "dropout and lse": ({}, {}, {"dropout_rate": 0.2, "dropout_rng": np.uint32([1, 2]), "with_lse": True}),
    "wide": ({"dim": 192, "value_dim": 128, "queries": 70}, {}, {"with_lse": True}),
    "widest": ({"dim": 256, "queries": 70, "keys": 130}, {"scale": np.float32(0.05)}, {}),
    "split keys": ({"queries": 66, "keys": 1100, "heads": 1}, {}, {}),
}


@narrowed
@each_precision
@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.usefixtures("each_tier")
def test_options_with_and_without_repairs(name, precision):
    sizes, differentiable, options = OPTIONS[name]
    q, k, v = floats(**sizes)
    check = attention_check(np.float32, precision=precision, **options)
    check((q, k, v, differentiable))
    check((q, k, with_token(v, 100, 1e-9), differentiable))


@narrowed
@pytest.mark.usefixtures("hopper_tier")
def test_a_cotangent_that_the_log_sum_exp_outweighs():
    qkv, check = floats(), attention_check(np.float32, with_lse=True)
    for size in (0, 1e-12, 1e-7, 1e7):
        check((*qkv, {}), (normal(98, qkv[0].shape, scale=size), normal(99, qkv[0].shape[:-1])))


@narrowed
@pytest.mark.usefixtures("each_tier")
def test_padding_never_matters():
    q, k, v = floats(batch=(2,))
    q[0, 150:] = k[1, 99:] = v[1, 99:] = np.nan
    check_attention((q, k, v), query_seq_lengths=np.array([150, 200]), key_value_seq_lengths=np.array([200, 99]))


@narrowed
@pytest.mark.usefixtures("hopper_tier")
def test_a_learned_score_with_a_steep_slope():
    q, k, v = floats()

    def functions(table):
        return {"score_fn": lambda s, b, n, i, j: 4000 * s + table[jnp.clip(i - j, 0, 15)]}

    check_functions((q / 64, k / 64, v), {"table": normal(5, (16,))}, functions)


@narrowed
@each_precision
@pytest.mark.usefixtures("each_tier")
def test_the_tangent_and_its_gradient(precision):
    qkv = q, k, v = floats()
    tangents = tangents_like(qkv)
    check = derivative_check(np.float32, is_causal=True, with_lse=True, precision=precision)
    rising = np.geomspace(1e-12, 1e12, LENGTH)
    check((qkv, tangents))
    check((qkv, tuple(x * 1e-20 for x in tangents)))
    check((qkv, tuple(by_token(x, rising) for x in tangents)))
    check(((q * 1e6, k * 1e-6, v), (tangents[0] * 1e6, tangents[1] * 1e-6, tangents[2])))


@narrowed
@pytest.mark.parametrize("varied", range(3))
@pytest.mark.usefixtures("hopper_tier")
def test_the_tangent_of_one_operand(varied):
    qkv = floats(dim=64)
    check_derivatives(qkv, tuple(x if index == varied else None for index, x in enumerate(tangents_like(qkv))))


@each_precision
@pytest.mark.usefixtures("hopper_tier", "narrowed_attention")
def test_usual_inputs_need_no_repairs(precision, monkeypatch, tune):
    """Among them are padding of zeros, and cotangents that differ as those of a real loss do."""
    is_real = np.arange(LENGTH) < 140
    qkv = tuple(by_token(x, is_real) for x in with_shared_parts(*floats(), key_part=3))
    dout = by_token(normal(99, qkv[0].shape), is_real * np.exp(normal(5, (LENGTH,)) - 20))
    options = {"is_causal": True, "precision": precision}

    def run():
        gradients = jax.jit(with_gradients(functools.partial(attention, **options)))(qkv, dout)
        return gradients, jax.jit(push_attention(attention, **options))(qkv, tangents_like(qkv))

    expected, launch = run(), LaunchPlan.launch

    def launch_unless_a_repair(plan, kernel, *arguments, **keywords):
        if "repair" not in kernel:
            launch(plan, kernel, *arguments, **keywords)

    monkeypatch.setattr(LaunchPlan, "launch", launch_unless_a_repair)
    tune(narrowed_tokens=2)  # so that no plan comes from a cache
    jax.tree.map(np.testing.assert_array_equal, run(), expected)


@pytest.mark.parametrize(
    ("batch", "queries", "keys", "dim", "options", "is_narrowed"),
    [
        (64, TUNING.narrowed_tokens, TUNING.narrowed_tokens, 64, {}, True),
        (64, TUNING.narrowed_tokens - 1, 4096, 64, {}, False),
        (64, 4096, TUNING.narrowed_tokens - 1, 64, {}, False),
        (TUNING.narrowed_products // (1024 * 1024 * 64), 1024, 1024, 64, {}, True),
        (TUNING.narrowed_products // (1024 * 1024 * 64), 1024, 1023, 64, {}, False),
        (64, 4096, 4096, 64, {"local_window_size": 16}, False),
        (64, 2 * TUNING.narrowed_tokens, 4096, 32, {}, True),
        (64, 2 * TUNING.narrowed_tokens - 1, 4096, 32, {}, False),
        (64, 4096, 4096, 60, {}, False),
    ],
)
@pytest.mark.usefixtures("hopper_tier")
def test_which_calls_are_narrowed(batch, queries, keys, dim, options, is_narrowed):
    q, k = (jax.ShapeDtypeStruct((batch, length, 1, dim), "float32") for length in (queries, keys))

    def narrows():
        return planned_launches(functools.partial(attention, **options), q, k, k)[0].struct == "AttentionNarrow"

    assert narrows() == is_narrowed
    with oajax.batch_invariant():
        assert not narrows()
