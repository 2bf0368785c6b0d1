"""The gradients of the arrays that a `score_fn` reads, and float16 gradients under its slope."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import accuracy_check, normal, with_gradients
from attention_cases import attention, check_functions, random_qkv, with_shared_parts
from thresholds import around, draws, label

from oajax import reference
from oajax._ops import fixed_point
from oajax._ops.attention.planning import tiles

TILES = tiles.CAPTURED["16-bit"][128]


@pytest.fixture(autouse=True)
def as_users_write_functions():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def check_each_head(qkv, arrays, functions_of, cotangent=None, **options):
    """The arrays have a row for each head, and the rule gets them apart, so that no head hides another's error."""

    def bind(function):
        def run(q, k, v, rows):
            return function(q, k, v, **functions_of(**{name: jnp.stack(x) for name, x in rows.items()}), **options)

        return run

    check = accuracy_check(bind(attention), bind(reference.dot_product_attention), tf32=qkv[0].dtype == np.float32)
    (_, gradients), (_, exact) = check((*qkv, {name: list(x) for name, x in arrays.items()}), cotangent)
    return (jax.tree.map(np.stack, x[-1], is_leaf=lambda x: isinstance(x, list)) for x in (gradients, exact))


FORGET_GATES = {
    "two sides": lambda c: {"score_fn": lambda s, b, n, i, j: s + c[n, i] - c[n, j]},
    "a side and a table": lambda c: {"score_fn": lambda s, b, n, i, j: s + c[n, i] - c[n, jnp.minimum(i, j)]},
    "a table and a side": lambda c: {"score_fn": lambda s, b, n, i, j: s + c[n, jnp.maximum(i, j)] - c[n, j]},
    "a table twice": lambda c: {
        "score_fn": lambda s, b, n, i, j: s + c[n, jnp.maximum(i, j)] - c[n, jnp.minimum(i, j)]
    },
    "a bias and a side": lambda c: {"bias": c[:, :, None], "score_fn": lambda s, b, n, i, j: s - c[n, j]},
}


def check_forget_gate(form, length, heads, **options):
    """The running sum adds up whatever fails to cancel between the query's term and the key's."""
    gates = normal(3, (heads, length))

    def functions_of(bias):
        return FORGET_GATES[form](jnp.cumsum(jax.nn.log_sigmoid(gates + bias[:, None]), -1))

    qkv = random_qkv(length, length, heads, dim=64, batch=(1,))
    ours, exact = check_each_head(qkv, {"bias": np.full(heads, 3, "f4")}, functions_of, is_causal=True, **options)
    # The rule is lenient with one number whose terms cancel.
    assert np.linalg.norm(ours["bias"] - exact["bias"]) < 0.01 * np.linalg.norm(exact["bias"])


@pytest.mark.usefixtures("each_tier")
def test_a_forget_gate():
    check_forget_gate("two sides", 2048, 4)


@pytest.mark.parametrize("form", list(FORGET_GATES)[1:])
def test_a_forget_gate_however_it_is_written(form):
    check_forget_gate(form, 1024, 2)


@pytest.mark.gpu
@pytest.mark.usefixtures("each_tier")
def test_a_long_forget_gate():
    """The rule's programs would take minutes on a CPU, so the GPU computes the truth."""
    gates, (*qkv, cotangent) = normal(3, (2, 8192)), (normal(seed, (8192, 2, 64), "bfloat16") for seed in range(4))

    def gradient(function, dtype):
        def attend(bias):
            functions = FORGET_GATES["two sides"](jnp.cumsum(jax.nn.log_sigmoid(gates + bias[:, None]), -1))
            return function(*(jnp.asarray(x, dtype) for x in qkv), is_causal=True, **functions)

        return np.asarray(with_gradients(attend)((jnp.full(2, 3.0),), cotangent)[1][0])

    with jax.enable_x64():
        exact = gradient(reference.dot_product_attention, "float64")
    assert np.linalg.norm(gradient(attention, "bfloat16") - exact) < 0.01 * np.linalg.norm(exact)


@pytest.mark.parametrize("is_causal", [True, False])
@pytest.mark.parametrize("sums_up", [False, True], ids=["plain", "running sum"])
def test_a_table_whose_last_entries_hold_most_of_the_weight(sums_up, is_causal):
    """They would get all of the error in delta, which is large where the values share a part."""

    def functions_of(table):
        table = jnp.cumsum(table, -1) if sums_up else table
        return {"score_fn": lambda s, b, n, i, j: s + table[n, jnp.clip(i - j, -16, 15) + 16]}

    qkv = with_shared_parts(*random_qkv(100, 2048, 1, dim=64, batch=()), key_part=0)
    options = {"is_causal": is_causal, "query_offset": 1948 if is_causal else 1000}
    check_each_head(qkv, {"table": normal(3, (1, 32), scale=0.1)}, functions_of, **options)


@pytest.mark.parametrize(
    "draw",
    draws(queries=around(16, TILES.owned), keys=around(TILES.streamed, 2 * TILES.streamed), bucket=[1, 64, 128]),
    ids=label,
)
@pytest.mark.usefixtures("each_tier")
def test_sides_and_tables_across_the_edges_of_tiles(draw):
    """A tile's pairs read many entries of the table, or all read one."""
    queries, keys = draw["queries"], draw["keys"]

    def functions_of(table, of_queries, of_keys):
        bucket = jnp.asarray(draw["bucket"] * np.ones(2, "i4"))
        return {"score_fn": lambda s, b, n, i, j: s * of_queries[n, i] + of_keys[n, j] + table[n, j // bucket[n]]}

    shapes = {"table": (2, keys), "of_queries": (2, queries), "of_keys": (2, keys)}
    arrays = {name: normal(seed, shape) for seed, (name, shape) in enumerate(shapes.items(), 3)}
    check_each_head(random_qkv(queries, keys, dim=64, batch=()), arrays, functions_of, is_causal=True, query_offset=99)


def by_distance(table):
    return {"score_fn": lambda s, b, n, i, j: s + table[n, i - j]}


# Beyond that many entries, the sums have no bins.
@pytest.mark.parametrize("entries", [fixed_point.MOST_BINNED // 2, fixed_point.MOST_BINNED // 2 + 1])
def test_no_outlier_blurs_a_table(entries):
    """One is hidden. The others lie in the first head, and in a short sequence that reads few of the entries."""
    (q, k, v), cotangent = random_qkv(200, 200, dim=64), normal(4, (2, 200, 2, 64), "bfloat16")
    v[:, 70] = 1e20
    v[0, 3, 0] = cotangent[0, 150, 0] = v[1, 2] = cotangent[1, 5] = 1e12
    options = {"mask": np.arange(200) != 70, "query_seq_lengths": np.array([200, 9]), "is_causal": True}
    check_each_head((q, k, v), {"table": normal(3, (2, entries))}, by_distance, cotangent, **options)


@pytest.mark.gpu
def test_no_outlier_blurs_a_long_table():
    (q, k, v), cotangent = random_qkv(16384, 16384, dim=64, batch=()), normal(4, (16384, 2, 64), "bfloat16")
    table = normal(3, (2, 16384))
    run = jax.jit(with_gradients(lambda v, table: attention(q, k, v, is_causal=True, **by_distance(table))))
    before = run((v, table), cotangent)[1][1]
    v[5, 0], cotangent[9000, 0] = 1000, 1000 * cotangent[9000, 0]
    np.testing.assert_array_equal(run((v, table), cotangent)[1][1][1], before[1])


def test_tables_that_are_added_and_that_multiply_each_get_their_own_terms():
    def functions_of(near, far, heat):
        def score_fn(s, b, n, i, j):
            return s * jnp.exp(heat[n, (i + j) % 5]) + near[n, i - j] - 3 * far[n, (i - j) // 8] + near[n, i ^ j]

        return {"score_fn": score_fn}

    arrays = {"near": normal(3, (2, 70)), "far": normal(4, (2, 9)), "heat": normal(5, (2, 5), scale=0.3)}
    check_each_head(random_qkv(70, 70, dtype="float32"), arrays, functions_of, is_causal=True)


@pytest.mark.parametrize("mode", [None, "clip", "fill"])
def test_an_index_past_the_end_has_the_gradient_that_jax_gives_it(mode):
    def functions_of(table, of_keys):
        def read(x, index):
            return x.at[index[None]].get(mode=mode, fill_value=0.5 if mode == "fill" else None)[0]

        return {"score_fn": lambda s, b, n, i, j: s + read(table, i + j) + read(of_keys, j)}

    arrays = {"table": normal(3, (9,)), "of_keys": normal(4, (5,))}
    check_functions(random_qkv(12, 12, dim=16, dtype="float32"), arrays, functions_of, precision="highest")


@pytest.mark.parametrize("implementation", ["cuda", None])
def test_a_hidden_pair_reaches_no_gradient(implementation):
    """Each head has keys of its own that a weight of 0 hides, and what lies past the length is NaN."""
    qkv, is_real = random_qkv(20, 20, dim=16, dtype="float32"), np.arange(20) < 15
    arrays = {
        "w": np.where(normal(3, (2, 20)) < 0.5, 1 + abs(normal(4, (2, 20))), 0).astype("f4"),
        "a": normal(5, (2,)),
        "x": np.where(is_real, normal(6, (20,)), np.nan).astype("f4"),
        "features": np.where(is_real[:, None], normal(7, (20, 3)), np.nan).astype("f4"),
        "matrix": normal(8, (3, 4)),
    }

    def attend(function, arrays):
        w, a, x, features, matrix = map(arrays.get, ["w", "a", "x", "features", "matrix"])

        def score_fn(s, b, n, i, j):
            return (
                s
                + jnp.log(w[n, j])
                + jax.nn.softplus(a[n] * x[j])
                + jnp.dot(features[j], matrix, precision="highest").max()
            )

        return function(*qkv, score_fn=score_fn, key_value_seq_lengths=np.array([15, 9]), precision="highest")

    ours, theirs = (
        jax.jit(with_gradients(functools.partial(attend, function)))((arrays,), qkv[0])
        for function in (functools.partial(attention, implementation=implementation), reference.dot_product_attention)
    )
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5, equal_nan=False), ours, theirs)


def test_a_visible_pair_keeps_its_infinite_derivative():
    qkv = random_qkv(5, 5, dim=16, dtype="float32")
    gradient = jax.grad(lambda w: attention(*qkv, score_fn=lambda s, b, n, i, j: s + jnp.sqrt(w[j])).sum())
    np.testing.assert_array_equal(np.isinf(gradient(jnp.arange(5.0))), np.arange(5) == 0)


@pytest.mark.usefixtures("each_tier")
@pytest.mark.parametrize("slope", [1 / 128, 4000])
def test_float16_under_a_slope(slope):
    """The slope is traced, so only the device knows it."""
    q, k, v = random_qkv(256, 8192, 1, dim=128, batch=(), dtype="float16")
    q = q * np.float16(min(1, 0.25 / slope))
    v[77, 0, 0] = 250

    def functions_of(slope):
        return {"score_fn": lambda s, b, n, i, j: s * jax.lax.stop_gradient(slope)}

    cotangent = normal(3, q.shape, "float16", scale=1 / 16), np.zeros((256, 1), "f4")
    (_, ours), (_, exact) = check_functions((q, k, v), {"slope": np.float32(slope)}, functions_of, cotangent, scale=1.0)
    assert np.linalg.norm(ours[0] - exact[0]) < 1e-3 * np.linalg.norm(exact[0])
