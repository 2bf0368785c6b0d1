"""Masks whose tiles are skipped, `mask_fn` and `score_fn`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import in_float64, normal, on_cpu, with_gradients
from attention_cases import attention, attention_check, check_attention, check_functions, ramp, random_qkv
from operations import assert_close

import oajax
from oajax import reference
from oajax._ops.attention.masking.functions import PairDomain
from oajax._ops.attention.masking.tile_maps import FindTiles, MaskOperands
from oajax._runtime import call, call_fallback, current_target


def blocky_mask(seed, shape):
    """Tiles of 128 are hidden, wholly visible or random."""
    random = np.random.default_rng(seed)
    shares = random.choice([0, 0, 0.5, 1], (*shape[:-2], *(-(-size // 128) for size in shape[-2:])))
    return random.random(shape) < shares.repeat(128, -2).repeat(128, -1)[..., : shape[-2], : shape[-1]]


@pytest.mark.parametrize("shape", [(2, 1, 300, 176), (1, 2, 1, 333), (1, 1, 131, 1)])
def test_the_map_of_a_dense_mask(shape):
    arguments = (
        FindTiles(None, *shape[-2:], by_key=True),
        1,
        MaskOperands(blocky_mask(1, shape) | (np.arange(shape[-1]) == 130)),
    )
    ours = call(arguments[0], current_target("cuda"), *arguments[1:])
    jax.tree.map(np.testing.assert_array_equal, ours, jax.jit(call_fallback, static_argnums=(0, 1))(*arguments))


@pytest.mark.parametrize(("architecture", "dim"), [("sm_89", 32), ("sm_90", 64), ("sm_90", 128), ("sm_90", 192)])
def test_hidden_tiles_are_never_read_and_the_others_are_right(architecture, dim, request):
    request.getfixturevalue("hopper_tier" if architecture == "sm_90" else "portable_tier")
    check = attention_check(jnp.bfloat16, with_lse=True)
    q, k, v = random_qkv(270, 400, 2, 1, dim, batch=(1,))
    for seed in range(2):
        mask = blocky_mask(seed, (1, 2, 270, 400))
        mask[..., 128:256] = False
        (ours, _), _ = check((q, k, v, {}), mask=mask)
    v[:, 128:256] = np.nan  # A weight of 0 would not hide these.
    np.testing.assert_array_equal(jax.jit(attention)(q, k, v, mask=mask), ours[0])


@pytest.mark.usefixtures("hopper_tier")
@pytest.mark.parametrize(
    ("dim", "keys", "dtype", "softcap"),
    [(64, 152, "bfloat16", None), (128, 148, "float32", 9.0), (136, 150, "float16", None)],
)
@pytest.mark.usefixtures("large_attention")
def test_a_bias_and_a_padding_mask_on_hopper(dim, keys, dtype, softcap):
    qkv, bias = random_qkv(140, keys, 2, 1, dim), normal(3, (2, 140, keys), dtype)
    bias[:, -1] += 120  # The rows past the last repeat it, and must not overflow.
    bias[:, :, 5] = -np.inf
    mask = (np.arange(keys) < np.array([[keys], [60]]))[:, None, None]
    assert oajax.explain(attention, *qkv, bias, mask)[-1].tier == "hopper"
    check_attention(qkv, {"bias": bias}, mask=mask, softcap=softcap)


@pytest.mark.usefixtures("each_tier")
def test_a_prefix_mask_and_learned_scores_of_every_kind():
    prefix, kinds = jnp.array([150, 7]), jnp.arange(300) % 3

    def functions_of(table, slopes, of_kinds):
        def score_fn(logit, b, n, i, j):
            return logit + table[n, jnp.clip(i - j, -8, 7) + 8] - slopes[n] * abs(i - j) / 64 + of_kinds[b, kinds[j]]

        return {"mask_fn": lambda b, n, i, j: (j <= i) | (j < prefix[b]), "score_fn": score_fn}

    arrays = {"table": normal(3, (2, 16)), "slopes": normal(4, (2,)), "of_kinds": normal(5, (2, 3), "bfloat16")}
    check_functions(random_qkv(140, 300, 2, 1, 64), arrays, functions_of, query_offset=np.array([160, 0]))


@pytest.mark.parametrize(("architecture", "dtype", "dim"), [("sm_89", "float32", 16), ("sm_90", "float16", 128)])
def test_a_score_that_is_nan_where_hidden_beside_every_other_option(architecture, dtype, dim, request):
    request.getfixturevalue("hopper_tier" if architecture == "sm_90" else "portable_tier")

    def functions_of(heat, bias, sinks):
        def score_fn(logit, b, n, i, j):
            score = jax.nn.softplus(logit * heat[i]) * jnp.sqrt(1.0 + i - j) / 8
            return jnp.where(j % 11 == 3, -jnp.inf, score)

        return {"score_fn": score_fn, "bias": bias, "sinks": sinks}

    check_functions(
        random_qkv(133, 140, 2, 1, dim, batch=(), dtype=dtype),
        {"heat": 1 + normal(3, (140,), scale=0.2), "bias": normal(4, (133, 140)), "sinks": normal(5, (2,))},
        functions_of,
        mask=normal(6, (133, 140)) < 1,
        mask_fn=lambda b, n, i, j: (i - j) % 5 != n + 1,
        is_causal=True,
        query_offset=7,
        key_value_seq_lengths=np.array([135]),
        segment_ids=(np.arange(133) // 90, np.arange(140) // 97),
        softcap=5.0,
        dropout_rate=0.2,
        dropout_rng=jax.random.key(1),
    )


def test_the_gradient_of_a_slope_over_long_distances():
    """All of a row's distances share 3,000, which cancels."""

    def functions_of(slope):
        return {"score_fn": lambda logit, b, n, i, j: logit + slope * (j - i)}

    def ours(q, k, v, slope):
        return attention(q, k, v, query_offset=3000, **functions_of(slope))

    def exact(q, k, v, slope):
        return reference.dot_product_attention(q, k, v, query_offset=3000, **functions_of(slope))

    inputs = (*random_qkv(70, 70, 1, dim=16, batch=()), np.float32(0.01))
    with jax.numpy_dtype_promotion("standard"):
        got = jax.jit(with_gradients(ours))(inputs, inputs[0])[1][-1]
        np.testing.assert_allclose(got, in_float64(with_gradients(exact), inputs, inputs[0])[1][-1], rtol=2e-3)


@pytest.mark.parametrize("implementation", ["cuda", None, "xla"])
def test_known_answers(implementation):
    def rows(**options):
        return attention(*ramp(3, 4), implementation=implementation, **options)[0, :, 0, 0]

    weights = jnp.array([1, 0, 3, 4.0])
    options = {"score_fn": lambda x, b, n, i, j: x + jnp.log(weights[j]), "query_offset": 1}
    ours = rows(mask_fn=lambda b, n, i, j: (j <= i) & (i != 1), **options)
    np.testing.assert_allclose(ours, [0, 10 / 4, 26 / 8], rtol=1e-3)


def test_the_reference_agrees_with_dense_arrays():
    (q, k, v), table = random_qkv(9, 12, dim=8, dtype="float32"), jnp.asarray(normal(3, (2, 5)))
    b, n, i, j = np.ogrid[:2, :2, 3:12, :12]

    def dense(table):
        return reference.dot_product_attention(q, k, v, table[n, np.clip(i - j, 0, 4)], j <= i - b)

    def functions(table):
        def score_fn(logit, b, n, i, j):
            return logit + table[n, jnp.minimum(i - j, 4)] / (j <= i).astype(logit.dtype)

        options = {"mask_fn": lambda b, n, i, j: j <= i - b, "query_offset": 3}
        return reference.dot_product_attention(q, k, v, score_fn=score_fn, **options)

    assert_close(*(on_cpu(with_gradients(function), (table,), q) for function in (functions, dense)))


def test_a_tables_gradient_keeps_its_bits_and_its_infinities():
    qkv, table = random_qkv(70, 70, 1, dim=16, batch=(3,), dtype="float32"), normal(3, (1, 9))

    def relative(table):
        return attention(*qkv, is_causal=True, score_fn=lambda x, b, n, i, j: x + table[n, i - j])

    run = jax.jit(lambda dout: with_gradients(relative)((table,), dout)[1][0])
    dout = normal(4, qkv[0].shape)
    first = run(dout)
    for power in (0, -60, 60):
        np.testing.assert_array_equal(run(dout * 2.0**power), first * 2.0**power)
    dout[0, 0] = np.inf
    np.testing.assert_array_equal(np.isfinite(run(dout)), [np.arange(9) > 0])


@pytest.mark.usefixtures("portable_tier")
def test_new_values_and_a_fresh_function_give_the_same_program():
    def program(seed, offset):
        table, pairs = jnp.asarray(normal(seed, (2, 9))), PairDomain(jnp.zeros((2, 5, 2, 8)), 5, offset)
        return pairs.translate(pairs.check("score_fn", lambda x, b, n, i, j: x + table[n, i - j] * table[0, b]))[0]

    assert program(0, 3) == program(1, 4)


def test_memory_stays_far_below_the_pairs(each_tier):
    query = jax.ShapeDtypeStruct((1, 131072, 16, 128), jnp.bfloat16)
    function = functools.partial(attention, mask_fn=lambda b, n, i, j: abs(i - j) < 1000 * (n + 1))
    memory = jax.jit(with_gradients(function)).lower((query,) * 3, query).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 5 * query.size * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask_fn": np.ones((4, 4), bool)}, r"mask_fn must be a function of \(b, n, i, j\), got ndarray"),
        ({"mask_fn": lambda i, j: j <= i}, r"mask_fn must take the arguments \(b, n, i, j\)"),
        ({"mask_fn": lambda b, n, i, j: i - j}, "mask_fn must return a bool, got int32"),
        ({"mask_fn": lambda b, n, i, j: None}, "mask_fn must return one scalar"),
        ({"score_fn": lambda b, n, i, j: i}, r"score_fn must take the arguments \(logit, b, n, i, j\)"),
        ({"score_fn": lambda x, b, n, i, j: x > 0}, "score_fn must return a float, got bool"),
        ({"score_fn": lambda x, b, n, i, j: x[None]}, r"score_fn must return one scalar, got \(1,\)"),
    ],
)
@pytest.mark.parametrize("implementation", [None, "xla"])
def test_bad_functions(options, message, implementation):
    with pytest.raises(TypeError, match=message):
        attention(*ramp(4, 4), implementation=implementation, **options)


def test_a_function_that_the_kernels_cannot_run_falls_back_by_name():
    qkv = random_qkv(5, 5, dtype="float32")
    options = {"score_fn": lambda x, b, n, i, j: jax.lax.lgamma(abs(x) + 1)}
    function = functools.partial(oajax.dot_product_attention, **options)
    with pytest.warns(oajax.FallbackWarning, match="score_fn, because it uses the primitive lgamma"):
        jax.jit(function).trace(*qkv).lower(lowering_platforms=("cuda",))
    with pytest.raises(ValueError, match="lgamma"):
        attention(*qkv, **options)
    definition = functools.partial(reference.dot_product_attention, **options)
    assert_close(*(on_cpu(with_gradients(f), qkv, qkv[0]) for f in (function, definition)))
