"""`sample`: its distribution, its thresholds and ties, and that the kernels and jnp draw the same tokens."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from accuracy import normal
from jax import P
from jax.sharding import AxisType
from meshes import each_kind, make_mesh, run_sharded
from softmax_cases import class_edges
from thresholds import draws, label

import oajax
from oajax import reference
from oajax._ops.softmax.size_classes import split_class
from oajax.reference.sampling import exponentials, row_seeds

sample = functools.partial(oajax.sample, implementation="cuda")
BOTH = pytest.mark.parametrize("implementation", ["cuda", "xla"])
DTYPES = ["float32", "bfloat16", "float16"]
KEY = jax.random.key(0)
WHOLE, SPLIT = 1000, 20011  # A block holds all of the first row, and a part of the second.


def probabilities(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, softcap=None):
    """Of one row, straight from the docstring."""
    logits = np.float64(logits)
    tempered = (softcap * np.tanh(logits / softcap) if softcap else logits) / temperature
    weights = np.where(logits == -np.inf, 0, np.exp(tempered - tempered.max()))
    falling = np.argsort(-logits)
    if top_k > 0:
        weights[logits < logits[falling[:top_k][-1]]] = 0
    if top_p < 1:
        weights[logits < logits[falling[np.argmax(weights[falling].cumsum() >= top_p * weights.sum())]]] = 0
    weights[weights < min(min_p, 1)] = 0
    return weights / weights.sum()


def assert_distributed(tokens, expected):
    counts, is_kept = np.bincount(np.ravel(tokens), minlength=len(expected)), expected > 0
    np.testing.assert_array_equal(counts > 0, is_kept)
    assert is_kept.sum() == 1 or scipy.stats.chisquare(counts[is_kept], expected[is_kept] * counts.sum()).pvalue > 1e-3


TIED = np.float32([1, -0.0, 2, -np.inf, 1, 0, 1.5, -1, 1, 0.5, -0.5])


@pytest.mark.parametrize(("implementation", "count"), [("cuda", 1500), ("xla", 50_000)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 2.0, "softcap": 1.5},
        {"top_k": 3},  # with two more that tie with the third
        {"top_k": 7},  # -0 and 0 tie
        {"top_k": 99},
        {"top_p": 0.4},
        {"top_p": 0.5},
        {"top_p": 0.0},
        {"top_k": 2, "top_p": 0.6},  # renormalised, the largest alone reaches it
        {"top_p": 0.9, "min_p": 0.3},  # min-p renormalises nothing for top-p
        {"min_p": 7.0},
    ],
    ids=label,
)
def test_the_distribution(implementation, count, options):
    drawn = oajax.sample(KEY, np.tile(TIED, (count, 1)), **options, implementation=implementation)
    assert_distributed(drawn.token, probabilities(TIED, **options))


def test_draws_are_even_and_independent_among_many_tokens():
    """A weak hash would favour some tokens, or tie the winner to its neighbours or to the next row's."""
    times = np.asarray(exponentials(row_seeds(KEY, (16384,)), 512))
    winners, seconds = np.argsort(times)[:, :2].T
    assert_distributed(winners, np.full(512, 1 / 512))
    assert_distributed((seconds - winners) % 512, np.sign(np.arange(512)) / 511)
    assert_distributed(np.diff(winners) % 512, np.full(512, 1 / 512))
    assert scipy.stats.kstest(512 * times.min(1), "expon").pvalue > 1e-3


@BOTH
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [WHOLE, SPLIT])
def test_the_thresholds_are_exact(implementation, dtype, size):
    """The token that wins if it is kept gets a chosen rank, and the filter then ends just before it or at it."""
    keys = jax.random.split(KEY, 3)
    winners = np.argmin(exponentials(row_seeds(keys, (3,)), size), 1)
    logits, temperature = normal(0, (3, size), dtype), 4000.0
    counts, masses = [], []
    for row, winner, rank in zip(logits, winners, (5, size // 2, size - 9), strict=True):
        other = np.argsort(-row.astype("f4"))[rank]
        row[[winner, other]] = row[[other, winner]]
        weights = probabilities(row, temperature)
        counts.append((row > row[winner]).sum())
        masses.append(weights[row > row[winner]].sum())

    def wins(**options):
        return (
            oajax.sample(keys, logits, temperature=temperature, **options, implementation=implementation).token
            == winners
        )

    assert wins(top_k=np.int32(counts) + 1).all() and not wins(top_k=np.int32(counts)).any()
    assert wins(top_p=np.float32(masses) + 0.1 / size).all() and not wins(top_p=np.float32(masses) - 0.1 / size).any()


def mixed_options(rows):
    """Each row has other filters on, and one is greedy."""
    options = {
        "temperature": np.float32([0.7, 1, 0, 3, 1e-3]),
        "top_k": np.int32([0, 40, -1, 700, 2**31 - 1, 3]),
        "top_p": np.float32([0.9, 0.8, 0.5, 1]),
        "min_p": np.float32([0, 0, 0.01]),
    }
    return {name: np.resize(values, rows) for name, values in options.items()}


SIZES = [
    draw | {"dtype": dtype}
    for dtype in ("float32", "bfloat16")
    for draw in draws(size=[1, 2, *class_edges(dtype, False, split_class)], softcap=[None, 5.0])
]


@pytest.mark.parametrize("draw", [*SIZES, {"size": 151936, "softcap": None, "dtype": "float16"}], ids=label)
def test_kernels_and_jnp_draw_the_same_tokens(draw):
    logits, options = normal(1, (8, draw["size"]), draw["dtype"], 2.0), mixed_options(8) | {"softcap": draw["softcap"]}
    ours, theirs = (jax.jit(functools.partial(f, **options))(KEY, logits) for f in (sample, reference.sample))
    assert (ours.token.dtype, ours.log_prob.dtype) == (np.int32, np.float32)
    np.testing.assert_array_equal(ours.token, theirs.token)
    np.testing.assert_allclose(ours.log_prob, theirs.log_prob, rtol=1e-4, atol=2e-3)


@BOTH
@pytest.mark.parametrize("size", [WHOLE, SPLIT])
class TestEdges:
    def test_greedy_takes_the_lowest_index_on_ties(self, implementation, size):
        logits = normal(0, (3, size), "bfloat16")
        logits[0, [size - 1, size // 2, size // 2 + 1]], logits[1], logits[2, -1] = 9, -3, 8
        drawn = oajax.sample(KEY, logits, temperature=0, top_p=0.5, implementation=implementation)
        assert list(drawn.token) == [size // 2, 0, size - 1]
        np.testing.assert_allclose(drawn.log_prob, -reference.softmax_cross_entropy(logits, drawn.token), atol=1e-5)

    def test_extreme_logits_and_temperatures(self, implementation, size):
        logits = np.full((5, size), -np.inf, "f4")
        logits[:, [3, size - 2]] = [[-3e38, 3e38], [1e30, 1.1e30], [-np.inf, -3e38], [0, np.inf], [1, 1 + 2**-23]]
        temperature = np.float32([1, 1e-30, np.inf, 1, 1e-30])
        assert set(
            oajax.sample(KEY, logits, temperature=temperature, implementation=implementation).token.tolist()
        ) == {size - 2}

    @pytest.mark.parametrize("softcap", [None, 2.0])
    def test_no_value_gives_a_token_out_of_range(self, implementation, size, softcap):
        logits = normal(0, (10, size), "bfloat16")
        logits[0], logits[1], logits[2], logits[3, 5], logits[4, ::2] = np.nan, -np.inf, np.inf, np.nan, -np.inf
        options = {
            "temperature": np.float32([1, 1, 1, 1, 1, -1, np.nan, 1, 1, 1]),
            "top_k": np.resize(np.int32([5, -(2**31), 2**31 - 1]), 10),
            "top_p": np.resize(np.float32([0.5, np.nan, -np.inf, np.inf]), 10),
            "min_p": np.resize(np.float32([np.nan, 0.1, np.inf, -np.inf, 0]), 10),
        }
        token, log_prob = oajax.sample(KEY, logits, **options, softcap=softcap, implementation=implementation)
        np.testing.assert_array_equal(token, reference.sample(KEY, logits, **options, softcap=softcap).token)
        assert 0 <= token.min() <= token.max() < size and token[4] % 2
        assert list(np.flatnonzero(np.isnan(log_prob))) == [0, 1, 2, 3, 5, 6]


@BOTH
@pytest.mark.parametrize("kind", ["threefry2x32", "rbg"])
def test_with_its_own_key_a_row_is_drawn_alike_anywhere(implementation, kind):
    draw = functools.partial(oajax.sample, implementation=implementation)
    keys, logits, options = jax.random.split(jax.random.key(0, impl=kind), 6), normal(0, (6, 301)), mixed_options(6)
    tokens = draw(keys, logits, **options).token
    np.testing.assert_array_equal(draw(jax.random.key_data(keys), logits, **options).token, tokens)
    np.testing.assert_array_equal(jax.vmap(draw)(keys, logits, **options).token, tokens)
    turned = jax.tree.map(lambda x: x[::-1].reshape(2, 3, *x.shape[1:]), (keys, logits, options))
    np.testing.assert_array_equal(draw(*turned[:2], **turned[2]).token.ravel()[::-1], tokens)
    assert draw(keys[3], logits[3], **{name: x[3] for name, x in options.items()}).token == tokens[3]


@pytest.mark.parametrize("size", [301, SPLIT])
def test_vmap_over_keys_shares_the_logits(size):
    keys, logits = jax.random.split(KEY, 3), normal(0, (2, size), "bfloat16")
    ours, theirs = (
        jax.vmap(lambda key, f=f: f(key, logits, top_p=0.9).token)(keys) for f in (sample, reference.sample)
    )
    np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("temperature", [1.0, 0.7, np.float32([0.7, 1, 2])], ids=str)
def test_the_log_probability_has_the_bits_of_the_cross_entropy(temperature):
    logits, options = normal(0, (3, SPLIT), "bfloat16"), {"temperature": temperature, "softcap": 30.0}
    with oajax.batch_invariant():
        token, log_prob = jax.jit(lambda: sample(KEY, logits, top_k=5, **options))()
        loss = oajax.softmax_cross_entropy(logits, token, **options, implementation="cuda")
    np.testing.assert_array_equal(log_prob, -loss)


@pytest.mark.parametrize("function", [sample, functools.partial(oajax.sample, implementation="xla"), reference.sample])
def test_the_gradient_is_zero(function):
    total = lambda logits, t: function(KEY, logits, temperature=t, top_p=t).log_prob.sum()  # noqa: E731
    assert not any(x.any() for x in jax.grad(total, (0, 1))(normal(0, (2, 9)), 0.5))


@BOTH
def test_debug_nans_and_no_rows(implementation):
    with jax.debug_nans(), jax.debug_infs():
        token = oajax.sample(KEY, normal(0, (2, 9)), temperature=0.0, top_k=2, implementation=implementation).token
    assert list(token) == list(normal(0, (2, 9)).argmax(1))
    assert oajax.sample(KEY, np.ones((0, 9), "f4"), top_p=0.5, implementation=implementation).log_prob.shape == (0,)


@each_kind
@pytest.mark.usefixtures("host_executor")
@pytest.mark.parametrize("keys", [KEY, jax.random.split(KEY, 8)], ids=["one key", "own keys"])
def test_sharded_rows_stay_where_they_are(kind, keys):
    inputs = jax.random.key_data(keys), normal(0, (8, SPLIT), "bfloat16"), np.linspace(0, 1, 8, dtype="f4")
    draw = lambda keys, logits, top_p: sample(keys, logits, top_p=top_p)  # noqa: E731
    specs = P("data") if keys.ndim else P(), P("data"), P("data")
    drawn, calls, collectives = run_sharded(draw, inputs, make_mesh(kind), specs)
    np.testing.assert_array_equal(drawn.token, reference.sample(*inputs[:2], top_p=inputs[2]).token)
    assert not collectives and {np.prod(shapes[0]) for _, shapes in calls} == {2 * SPLIT}


@pytest.mark.usefixtures("host_executor")
@pytest.mark.parametrize("implementation", [None, "cuda", "xla"])
@pytest.mark.parametrize("spec", [P("data"), P("data", "model")], ids=str)
def test_options_need_not_be_sharded_like_the_logits(implementation, spec):
    logits, options = normal(0, (8, 100)), mixed_options(8)
    draw = functools.partial(oajax.sample, KEY, **options, implementation=implementation)
    drawn, _, _ = run_sharded(draw, (logits,), make_mesh(AxisType.Explicit, AxisType.Explicit), (spec,))
    np.testing.assert_array_equal(drawn.token, reference.sample(KEY, logits, **options).token)


def test_an_export_that_returns_a_sample_can_be_stored():
    draw, logits = jax.jit(functools.partial(oajax.sample, KEY, top_k=3)), normal(0, (2, 9))
    stored = jax.export.export(draw, disabled_checks=oajax.export_checks())(logits).serialize()
    np.testing.assert_array_equal(jax.export.deserialize(stored).call(logits).token, draw(logits).token)


def test_a_number_that_turns_a_filter_off_saves_its_launches():
    def launches(**options):
        with oajax.plan_for("sm_80"):
            (call,) = oajax.explain(
                lambda x: sample(KEY, x, **options).token, jax.ShapeDtypeStruct((2, SPLIT), "bfloat16")
            )
        return len(call.kernels)

    assert launches() == launches(top_k=0, top_p=1, min_p=0) == launches(top_k=2**40) == 3
    assert (launches(top_k=1), launches(top_p=0.99), launches(top_k=1, top_p=0.99)) == (5, 5, 7)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"key": 0}, TypeError, "key must be one key from jax.random.key.*got int"),
        ({"key": np.zeros(2, "i4")}, TypeError, r"key must be one key.*got int32\[2\]"),
        ({"key": jax.random.split(KEY, 2)}, TypeError, r"or one for each row of \[...\] = \(3,\), got key<fry>\[2\]"),
        ({"logits": np.ones((3, 9), "i4")}, TypeError, "logits must have a float dtype"),
        ({"logits": np.float32(1)}, ValueError, r"logits must have shape \[..., V\]"),
        ({"logits": np.ones((3, 0), "f4")}, ValueError, "logits must have at least one token"),
        ({"temperature": -1}, ValueError, "temperature must not be negative"),
        ({"temperature": None}, TypeError, "temperature must be a number or an array"),
        ({"temperature": np.ones((3, 1))}, ValueError, "temperature must broadcast"),
        ({"top_k": 0.9}, TypeError, "top_k must be an int"),
        ({"top_k": np.ones(3)}, TypeError, "top_k must have an integer dtype"),
        ({"top_p": np.nan}, ValueError, "top_p must be finite"),
        ({"top_p": [0.5] * 3}, TypeError, "top_p must be an array"),
        ({"min_p": np.ones(9)}, ValueError, "min_p must broadcast"),
        ({"softcap": 0}, ValueError, "softcap must be positive"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        oajax.sample(**{"key": KEY, "logits": jnp.ones((3, 9))} | changes)
