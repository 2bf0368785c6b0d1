"""Attention's tangent and second derivative, by the accuracy rule."""

import functools

import host
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import DTYPES, assert_accurate, normal, on_cpu, with_gradients
from attention_cases import (
    attention,
    check_derivatives,
    push_attention,
    random_qkv,
    tangents_like,
    with_shared_parts,
)
from conftest import ON_GPU
from operations import assert_close, gradient_of, largest_float_array
from thresholds import around, draws, label, planned_launches

import oajax
from oajax import reference
from oajax._ops.attention.arguments import Arguments, check_arguments
from oajax._ops.attention.blockwise import BLOCK_QUERIES
from oajax._ops.attention.passes import Forward
from oajax._ops.attention.planning.derivatives import WIDEST_SECOND_DERIVATIVE
from oajax._runtime import call, current_target

QUERIES, KEYS = 140, 200
TABLE = normal(20, (4, 9))
OPTIONS = {
    "bands": {
        "is_causal": True,
        "local_window_size": (150, None),
        "query_offset": np.array([60, -20]),
        "query_seq_lengths": np.array([133, 90]),
        "key_value_seq_lengths": np.array([190, 70]),
    },
    "masks": {
        "mask": normal(21, (4, QUERIES, KEYS)) > -1,
        "mask_fn": lambda b, n, i, j: (j < 60) | (j > 130 + n),
        "segment_ids": (np.arange(QUERIES) // 90, np.arange(KEYS) // 135),
    },
    "bias, sinks and dropout": {
        "bias": normal(22, (4, QUERIES, KEYS)),
        "sinks": 4 + normal(23, (4,)),
        "dropout_rate": 0.25,
        "dropout_rng": np.array([1, 2], "u4"),
        "score_fn": lambda s, b, n, i, j: s + jnp.asarray(TABLE)[n, jnp.clip(i - j, 0, 8)],
    },
}
SLOPES = {
    "softcap": {"softcap": 500.0},
    "score_fn": {"score_fn": lambda s, b, n, i, j: s * jnp.asarray(TABLE)[n, 0], "bias": normal(22, (QUERIES, KEYS))},
}


def passes_of(function, *inputs):
    return [(x.operation.removeprefix("dot_product_attention"), x.tier) for x in oajax.explain(function, *inputs)]


def four_derivatives(function):
    def loss(*qkv):
        return jnp.sin(function(*qkv).astype("f4")).sum()

    def push(function):
        return lambda *qkv: jax.jvp(function, qkv, qkv)[1]

    gradient = jax.grad(loss, (0, 1, 2))
    return {
        "jvp": push(function),
        "grad of jvp": jax.grad(push(loss), (0, 1, 2)),
        "jvp of grad": push(gradient),
        "grad of grad": jax.grad(lambda *qkv: sum(jnp.sin(x.astype("f4")).sum() for x in gradient(*qkv)), (0, 1, 2)),
    }


@pytest.mark.parametrize(("options", "dtype"), list(zip(OPTIONS, ["bfloat16", "float16", "bfloat16"], strict=True)))
@pytest.mark.usefixtures("each_tier")
def test_every_option_on_keys_and_values_that_share_a_large_part(options, dtype):
    qkv = with_shared_parts(*random_qkv(QUERIES, KEYS, 4, 2, 48, 24, dtype=dtype))
    check_derivatives(qkv, with_shared_parts(*tangents_like(qkv), key_part=5), with_lse=True, **OPTIONS[options])


@pytest.mark.parametrize("options", SLOPES)
@pytest.mark.usefixtures("each_tier")
def test_slopes(options):
    check_derivatives(with_shared_parts(*random_qkv(QUERIES, KEYS, 4, 2, batch=(1,))), **SLOPES[options])


@pytest.mark.parametrize(
    "draw",
    draws(
        queries=[1, *around(16, 64, BLOCK_QUERIES), 300],
        keys=[1, 16, 17, *around(32, 64, 128), 300],
        dim=[3, 8, 64, 72, WIDEST_SECOND_DERIVATIVE, WIDEST_SECOND_DERIVATIVE + 1, 256],
        value_dim=[5, 32, 96, 128],
        dtype=DTYPES,
        group=[1, 3],
        is_causal=[False, True],
        architecture=["sm_89", "sm_90"],
    ),
    ids=label,
)
def test_sizes(draw, request):
    request.getfixturevalue("hopper_tier" if draw["architecture"] == "sm_90" else "portable_tier")
    queries, keys = draw["queries"], draw["keys"]
    qkv = random_qkv(queries, keys, draw["group"], 1, draw["dim"], draw["value_dim"], (1,), draw["dtype"])
    check_derivatives(qkv, is_causal=draw["is_causal"], query_offset=np.array([keys - queries]), precision="highest")


@pytest.mark.parametrize(("dim", "value_dim"), [(64, 64), (128, 128), (256, 256)])
@pytest.mark.usefixtures("hopper_tier")
def test_each_of_hoppers_tiles(dim, value_dim):
    check_derivatives(random_qkv(260, 260, 1, 1, dim, value_dim, batch=(1,)), is_causal=True)


@pytest.mark.parametrize(("dims", "launches"), [((64, 64), 1), ((256, 192), 1), ((256, 193), 2)])
@pytest.mark.usefixtures("portable_tier")
def test_tf32_up_to_the_widest_heads(dims, launches):
    qkv = random_qkv(40, 70, 1, 1, *dims, batch=(1,), dtype="float32")
    check_derivatives(qkv, bias=normal(9, (40, 70)))
    assert passes_of(four_derivatives(attention)["jvp"], *qkv).count(("'s tangent", "portable")) == launches


@pytest.mark.parametrize("varied", ["q", "k", "v", "qv"])
@pytest.mark.usefixtures("each_tier")
def test_a_tangent_of_zero_costs_no_gemm(varied):
    qkv = random_qkv(70, 70, 1, batch=(1,))
    tangents = tuple(x if name in varied else None for name, x in zip("qkv", tangents_like(qkv), strict=True))
    check_derivatives(qkv, tangents)
    launches = planned_launches(with_gradients(push_attention(attention)), (qkv, tangents), qkv[0])
    flags = {
        tuple(x.config[f"kVaries{name}"] for name in ("Query", "Key", "Value")) for x in launches if "deriv" in x.file
    }
    assert flags == {tuple(name in varied for name in "qkv")}


@pytest.mark.parametrize(("tangent_size", "cotangent_size"), [(1e-3, 1e-2), (300, 1e-3), (1e-2, 2000)])
def test_the_range_of_float16(tangent_size, cotangent_size):
    qkv = random_qkv(70, 600, 1, batch=(1,), dtype="float16")
    tangents = tuple((tangent_size * x.astype("f4")).astype("f2") for x in tangents_like(qkv))
    check_derivatives(qkv, tangents, cotangent=normal(9, qkv[0].shape, "float16", cotangent_size))


@pytest.mark.usefixtures("each_tier")
def test_peaked_rows():
    q, k, v = random_qkv(QUERIES, KEYS, 1, batch=(1,))
    check_derivatives(((20 * q.astype("f4")).astype(q.dtype), k, v))


@pytest.mark.usefixtures("each_tier")
def test_what_is_hidden_never_matters():
    qkv = random_qkv(QUERIES, KEYS, 1, batch=(1,))
    options = {
        "query_seq_lengths": np.array([100]),
        "key_value_seq_lengths": np.array([100]),
        "mask": np.arange(KEYS) != 7,
    }
    function = functools.partial(attention, **options)

    @jax.jit
    def run(qkv, tangents):
        out, pull = jax.vjp(lambda *qkv: jax.jvp(function, qkv, tangents)[1], *qkv)
        return out, pull(jnp.ones_like(out))[1:]

    clean = (qkv, tangents_like(qkv))
    spoiled = jax.tree.map(np.copy, clean)
    for x in jax.tree.leaves(spoiled):
        x[:, 100:] = np.nan
    spoiled[1][1][:, 7] = np.nan
    jax.tree.map(np.testing.assert_array_equal, run(*spoiled), run(*clean))


@pytest.mark.usefixtures("each_tier")
def test_all_three_second_derivatives_run_on_kernels_with_the_same_bits_each_time():
    qkv = random_qkv(QUERIES, KEYS, 2, 1, batch=(1,), dtype="float16")
    expected = four_derivatives(functools.partial(reference.dot_product_attention, is_causal=True))
    for name, derivative in four_derivatives(functools.partial(attention, is_causal=True)).items():
        passes = dict(passes_of(derivative, *qkv))
        assert "jnp" not in passes.values()
        assert ("'s second derivative" in passes) == (name != "jvp")
        run = jax.jit(derivative)
        first = jax.device_get(run(*qkv))
        assert_close(first, on_cpu(expected[name], *(x.astype("f4") for x in qkv)), 5e-3)
        for seed in range(1, 20 if ON_GPU else 2):
            ON_GPU or host.seed(seed)
            jax.tree.map(np.testing.assert_array_equal, run(*qkv), first)


@pytest.mark.parametrize(
    ("options", "dim", "reason"),
    [({"softcap": 9.0}, 8, "softcap"), ({}, WIDEST_SECOND_DERIVATIVE + 1, "head dims up to 128")],
)
@pytest.mark.usefixtures("portable_tier")
def test_explain_says_why_a_second_derivative_runs_as_jnp(options, dim, reason):
    derivatives, qkv = four_derivatives(functools.partial(attention, **options)), random_qkv(9, 9, dim=dim)
    assert "jnp" not in dict(passes_of(derivatives.pop("jvp"), *qkv)).values()
    for derivative in derivatives.values():
        (in_jnp,) = (x for x in oajax.explain(derivative, *qkv) if x.tier == "jnp")
        assert reason in in_jnp.passed_over["kernels"]


def with_everything(function, queries, untranslatable=False):
    """All that has a derivative, beside all that depends on a query's position."""

    def run(q, k, v, bias, sinks, scale, table, slopes):
        def score_fn(s, b, n, i, j):
            s = jax.lax.erf_inv(jnp.tanh(s) / 2) if untranslatable else s
            return s + table[jnp.clip(i - j, 0, 8)] + jnp.exp(slopes[n]) * (j - i) / 99

        options = {"score_fn": score_fn, "mask_fn": lambda b, n, i, j: (i + j) % 5 > 0, "sinks": sinks, "scale": scale}
        options |= {"is_causal": True, "query_offset": np.array([3]), "query_seq_lengths": np.array([queries - 2])}
        options |= {"dropout_rate": 0.25, "dropout_rng": jax.random.key(0), "segment_ids": np.arange(queries) // 100}
        return function(q, k, v, bias, **options, precision="highest")

    shapes = [(1, queries, 2, 4)] * 3 + [(1, queries), (2,), (), (9,), (2,)]
    return run, [normal(seed, shape) for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize(
    ("queries", "untranslatable"), [(BLOCK_QUERIES, False), (BLOCK_QUERIES + 1, False), (270, True)]
)
@pytest.mark.filterwarnings("ignore::oajax.FallbackWarning")
def test_tangents_of_all_other_arrays_run_by_blocks(queries, untranslatable):
    def push(function):
        run, inputs = with_everything(function, queries, untranslatable)
        return lambda *xs: jax.jvp(run, xs, xs)[1], inputs

    (ours, inputs), (theirs, _) = push(oajax.attention_with_lse), push(reference.attention_with_lse)
    with jax.numpy_dtype_promotion("standard"):
        assert_accurate(ours, theirs, inputs)


def test_a_forward_pass_that_saved_nothing_has_a_derivative():
    q, k, v = random_qkv(20, 20, dtype="float32")
    inputs, options, _ = check_arguments(Arguments(q, k, v, precision="highest"))

    def bare(q):
        return call(Forward(options), current_target("cuda"), 1, inputs._replace(query=q)).out

    expected = on_cpu(gradient_of(lambda q: reference.dot_product_attention(q, k, v), 0), q)
    assert_close(jax.jit(gradient_of(bare, 0))(q), expected)


def test_the_hessian_in_the_slopes():
    qkv = random_qkv(20, 20, dtype="float32")

    def hessian(function):
        def loss(slopes):
            return jnp.sin(
                function(*qkv, score_fn=lambda s, b, n, i, j: s + slopes[n] * (j - i), precision="highest")
            ).sum()

        with jax.numpy_dtype_promotion("standard"):
            return jax.jit(jax.hessian(loss))(normal(5, (2,), scale=0.1))

    assert_close(hessian(attention), hessian(reference.dot_product_attention))


@pytest.mark.parametrize("untranslatable", [False, True])
@pytest.mark.filterwarnings("ignore::oajax.FallbackWarning")
def test_no_derivative_holds_all_the_logits(untranslatable):
    length = 4099
    run, inputs = with_everything(oajax.dot_product_attention, length, untranslatable)
    _, _, _, bias, sinks, scale, table, slopes = jax.device_put(inputs)
    derivatives = four_derivatives(lambda q, k, table: run(q, k, k, bias, sinks, scale, table, slopes))
    third = jax.grad(lambda *xs: derivatives["grad of grad"](*xs)[0].sum())
    with jax.numpy_dtype_promotion("standard"):
        for name, derivative in (derivatives | {"third": third}).items():
            assert largest_float_array(derivative, *inputs[:2], table) < length**2, name
