import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import cotangent_like, float64_program, with_gradients
from folders import DATA
from jax.test_util import check_grads
from mamba3_cases import bind, check_mamba3, mamba3, random_inputs

import oajax
from oajax import Mamba3Weights, reference

GOLDEN = sorted((DATA).glob("mamba3_r*.npz"))


@pytest.mark.parametrize("implementation", ["cuda", "xla", "reference"])
@pytest.mark.parametrize("path", GOLDEN, ids=lambda path: path.stem)
def test_the_authors_outputs_and_gradients(path, implementation):
    golden = dict(np.load(path))
    arrays = {name: golden[name] for name in golden if f"grad_{name}" in golden}
    function = functools.partial(oajax.mamba3_mimo, implementation=implementation)
    function = reference.mamba3_mimo if implementation == "reference" else function

    def run(x):
        weights = Mamba3Weights(*map(x.get, ["q_bias", "k_bias", "mimo_v", "mimo_o", "mimo_z", "D", "norm_weight"]))
        tokens = (x["q"], x["k"], x["v"], x["adt"], x["dt"], x["trap"], jnp.pi * jnp.tanh(x["angles"]))
        return function(*tokens, weights, z=x.get("z"), precision="highest")

    out, (gradients,) = jax.jit(with_gradients(run))((arrays,), golden["dout"])
    assert len(gradients) >= 11
    for name, got in {"out": out, **{f"grad_{name}": x for name, x in gradients.items()}}.items():
        np.testing.assert_allclose(got, golden[name], rtol=0, atol=1e-5 * np.abs(golden[name]).max(), err_msg=name)


@pytest.mark.parametrize(
    ("dtype", "precision"), [("bfloat16", None), ("float16", None), ("float32", None), ("float32", "highest")]
)
def test_dtypes(dtype, precision):
    check_mamba3(random_inputs(100, dtype=dtype, state=128, dim=64, angles=32, batch=(1,)), precision=precision)


@pytest.mark.parametrize(
    "sizes",
    [
        {"length": 1},
        {"length": 65, "batch": (2, 2), "heads": 4, "groups": 2, "angle_heads": 1},
        {"length": 40, "dim": 48, "rank": 3, "options": ("skip", "norm")},
        {"length": 20, "dim": 20, "rank": 6},
        {"length": 150, "rank": 1, "groups": 2, "batch": (), "options": ()},
        {"length": 40, "angles": 0, "options": ("z",)},
        {"length": 40, "state": 70, "dim": 5, "rank": 2, "angles": 35},
    ],
    ids=str,
)
def test_sizes_and_optional_parts(sizes):
    check_mamba3(random_inputs(**sizes))


def test_interleaved_pairs_in_an_odd_state():
    check_mamba3(random_inputs(40, state=129, angles=64), rotary="interleaved")


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_largest_sizes_fit_a_consumer_card(dtype):
    with oajax.plan_for("sm_89"):
        check_mamba3(random_inputs(37, heads=1, rank=8, state=256, dim=128, angles=128, batch=(), dtype=dtype))


def test_rounding_errors_do_not_gather_along_the_sequence():
    check_mamba3(random_inputs(3000, heads=1, batch=()))


@pytest.mark.usefixtures("each_tier")
@pytest.mark.parametrize("length", [1, 40])
def test_gradients_that_the_norm_cancels_where_a_token_sees_only_itself(length):
    """They are far smaller than their terms."""
    ours = jax.jit(with_gradients(bind(mamba3)))
    definition = float64_program(with_gradients(bind(reference.mamba3_mimo)))
    for seed in range(12):
        inputs = random_inputs(length, state=128, dim=64, angles=32, batch=(1,), seed=seed)
        inputs["log_decay"] -= 12
        cotangent = cotangent_like(inputs["v"])
        _, (got,) = jax.device_get(ours((inputs,), cotangent))
        _, (exact,) = definition((inputs,), cotangent)
        for x, truth in zip(*((g["dt"], g["trap_logit"], g["weights"].skip) for g in (got, exact)), strict=True):
            np.testing.assert_allclose(x, truth, rtol=0, atol=0.04 * np.abs(truth).max(), err_msg=f"seed {seed}")


@pytest.mark.usefixtures("each_tier")
@pytest.mark.parametrize(
    "sizes",
    [{"rank": 1}, {"rank": 2, "dim": 128}, {"rank": 4}, {"rank": 1, "dtype": "float16"}],
    ids=str,
)
def test_the_gradients_of_q_and_k_that_the_norm_cancels(sizes):
    """At higher ranks they cancel if the ranks' values are parallel, as they are in a new layer."""
    inputs = random_inputs(128, **{"state": 128, "dim": 64, "angles": 32, "batch": (1,)} | sizes)
    inputs["log_decay"] -= 6
    inputs["weights"].mimo_v[:] = 1 / sizes["rank"]
    check_mamba3(inputs)


@pytest.mark.usefixtures("each_tier")
def test_rank_one_under_a_strong_decay():
    ours = jax.jit(with_gradients(bind(mamba3)))
    definition = float64_program(with_gradients(bind(reference.mamba3_mimo)))
    for seed in range(4):
        inputs = with_a_decay(12, 128, rank=1, state=128, dim=64, angles=32, seed=seed)
        got, exact = (run((inputs,), cotangent_like(inputs["v"]))[1][0] for run in (ours, definition))
        for name in ("q", "k", "dt", "trap_logit"):
            bound = 0.025 * np.abs(exact[name]).max()
            np.testing.assert_allclose(np.array(got[name], "f4"), exact[name], rtol=0, atol=bound, err_msg=name)


def assert_gradient_of_angles(draws, bound, **options):
    ours = jax.jit(with_gradients(bind(mamba3, **options)))
    definition = float64_program(with_gradients(bind(reference.mamba3_mimo)))
    for inputs in draws:
        got, exact = (run((inputs,), cotangent_like(inputs["v"]))[1][0]["angle_rate"] for run in (ours, definition))
        np.testing.assert_allclose(got, exact, rtol=0, atol=bound * np.abs(exact).max())


def with_a_decay(decay, length, **sizes):
    inputs = random_inputs(length, batch=(1,), **sizes)
    return inputs | {"log_decay": inputs["log_decay"] - decay}


@pytest.mark.usefixtures("each_tier")
def test_under_a_strong_decay_the_angles_gather_no_rounding_errors():
    assert_gradient_of_angles([with_a_decay(12, 101, state=128, dim=64, angles=32)], 0.02)


@pytest.mark.usefixtures("each_tier")
def test_a_large_gradient_at_a_chunks_edge_leaves_no_error_in_earlier_angles():
    draws = (with_a_decay(8, 197, state=128, dim=64, angles=32, seed=seed) for seed in range(6))
    assert_gradient_of_angles(draws, 0.02)


@pytest.mark.usefixtures("each_tier")
def test_the_errors_of_small_steps_do_not_swamp_the_angles_of_large_ones():
    draws = [random_inputs(128, state=128, dim=64, angles=32, batch=(1,), seed=seed) for seed in range(6)]
    for inputs in draws:
        inputs["log_decay"] -= 10 * (np.log(1000 * inputs["dt"]) / np.log(300).astype("f4")) ** 2
    assert_gradient_of_angles(draws, 0.04)


@pytest.mark.parametrize("options", [("z", "skip"), ("z", "skip", "norm")], ids=["plain", "norm"])
@pytest.mark.parametrize(
    ("decay", "length", "sizes"),
    [(6, 197, {"state": 128, "dim": 64, "angles": 32}), (6, 197, {"rank": 1}), (0, 4000, {"heads": 1})],
    ids=str,
)
def test_the_jnp_forms_gradient_of_the_angles_in_bfloat16(decay, length, sizes, options):
    assert_gradient_of_angles([with_a_decay(decay, length, options=options, **sizes)], 0.01, implementation="xla")


def test_a_decay_of_minus_infinity_and_a_step_of_zero():
    inputs = random_inputs(70, dtype="float32")
    inputs["log_decay"][:, [0, 9, 10, 32, 69]] = -np.inf
    inputs["log_decay"][:, 50] = -1e30
    inputs["dt"][:, [3, 31, 40]] = 0
    _, (gradients,) = check_mamba3(inputs, precision="highest")
    assert not gradients["log_decay"][:, [0, 9, 10, 32, 50, 69]].any()


@pytest.mark.usefixtures("each_tier")
def test_a_turn_that_is_not_finite_spoils_its_head_from_that_token_on():
    ours = jax.jit(with_gradients(bind(mamba3)))
    for token, angle, value in [(0, 0, np.nan), (31, 39, np.inf), (37, 5, -np.inf), (299, 33, np.nan)]:
        inputs = random_inputs(300, state=128, dim=64, angles=40, batch=(), options=())
        inputs["angle_rate"][token, 1, angle] = value
        y, (gradients,) = ours((inputs,), cotangent_like(inputs["v"]))
        is_spoiled = (np.arange(300) >= token)[:, None, None] & (np.arange(2) == 1)[:, None]
        np.testing.assert_array_equal(np.isnan(y), np.broadcast_to(is_spoiled, y.shape))
        assert np.isnan(gradients["v"][: token + 1, 1]).all()
        assert np.isfinite(gradients["v"][:, 0]).all()


def test_a_state_beyond_the_range_of_float16():
    inputs = random_inputs(40, dtype="float16")
    inputs["k"] *= 3000
    inputs["v"] *= 3000
    ours, theirs = (bind(f)(inputs).astype("f4") for f in (mamba3, reference.mamba3_mimo))
    np.testing.assert_allclose(ours, theirs, atol=0.01 * np.abs(theirs).max(), equal_nan=False)


@pytest.mark.parametrize("sizes", [{"length": 0}, {"length": 3, "batch": (0,)}])
def test_empty(sizes):
    inputs = random_inputs(**sizes)
    y, (gradients,) = with_gradients(bind(mamba3))((inputs,), inputs["v"])
    assert y.shape == inputs["v"].shape
    assert not any(np.any(x) for x in jax.tree.leaves(gradients))


def test_gradients_against_differences():
    inputs = jax.tree.map(jnp.asarray, random_inputs(6, rank=2, state=4, dim=4, angles=2, dtype="float32", batch=()))
    inputs["dt"] += 0.3
    function = jax.jit(bind(mamba3, precision="highest"))
    check_grads(function, (inputs,), order=2, modes=["rev"], eps=1e-3, atol=2e-2, rtol=2e-2)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": np.ones((4, 1, 32))}, ValueError, r"q must have shape \[..., L, R, G, N\]"),
        ({"k": np.ones((2, 5, 4, 1, 30))}, ValueError, "k must have shape"),
        ({"v": np.ones((2, 6, 2, 16))}, ValueError, "v must have shape"),
        ({"z": np.ones((2, 5, 2, 16), "f2")}, TypeError, "z must have the dtype of q"),
        ({"q": np.ones((2, 5, 4, 3, 32))}, ValueError, "H = 2 and G = 3"),
        ({"dt": np.ones((2, 5, 1))}, ValueError, "dt must have shape"),
        ({"angle_rate": np.ones((2, 5, 2, 17))}, ValueError, "at most N / 2 = 16 angles"),
        ({"angle_rate": np.ones((2, 5, 3, 4))}, ValueError, "angle_rate must have shape"),
        ({"weights": {}}, TypeError, "weights must be an oajax.Mamba3Weights"),
        ({"mimo_z": None}, ValueError, "weights.mimo_z is needed with z"),
        ({"mimo_v": None}, TypeError, "weights.mimo_v must be an array"),
        ({"norm": np.ones(32)}, ValueError, r"weights.norm must have shape \[H, P\] = \(2, 16\)"),
        ({"rotary": "full"}, ValueError, "rotary must be"),
        ({"q": np.ones((2, 5, 4, 1, 33))}, ValueError, "needs an even state size"),
        ({"eps": -1}, ValueError, "eps must not be negative"),
    ],
)
def test_bad_arguments(changes, error, message):
    arguments = random_inputs(5, dtype="float32")
    if changes.keys() <= set(Mamba3Weights._fields):
        changes = {"weights": arguments["weights"]._replace(**changes)}
    with pytest.raises(error, match=message):
        mamba3(**arguments | changes)


def test_the_reference_refuses_a_gate_without_its_weight():
    inputs = random_inputs(2, options=())
    with pytest.raises(ValueError, match="mimo_z is needed with z"):
        reference.mamba3_mimo(**inputs | {"z": inputs["v"]})
