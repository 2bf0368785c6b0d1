"""Mamba-3 across calls: segments, states, steps, and sequences split along their length."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import assert_accurate, in_float64, on_cpu, with_gradients
from folders import DATA
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.test_util import check_grads
from mamba3_cases import bind, check_mamba3, mamba3, mamba3_check, random_inputs, random_state
from operations import assert_close

import oajax
from oajax import Mamba3Weights, reference

step = functools.partial(oajax.mamba3_step, implementation="cuda")


def tokens(inputs, index):
    return {name: x if name == "weights" or x is None else x[:, index] for name, x in inputs.items()}


def with_state(inputs):
    return inputs | {"initial_state": random_state(inputs)}


@pytest.mark.parametrize("implementation", ["cuda", "xla"])
def test_the_authors_final_state(implementation):
    x = dict(np.load(DATA / "mamba3_r2_g2_z_d.npz"))
    weights = Mamba3Weights(*map(x.get, ["q_bias", "k_bias", "mimo_v", "mimo_o", "mimo_z", "D"]))
    function = functools.partial(mamba3, return_state=True, precision="highest", implementation=implementation)
    _, state = jax.jit(function)(
        x["q"], x["k"], x["v"], x["adt"], x["dt"], x["trap"], np.pi * np.tanh(x["angles"]), weights, z=x["z"]
    )
    assert_close(
        (np.exp(1j * np.asarray(state.theta)), *state[1:]),
        (np.exp(1j * x["final_theta"]), x["final_S"], x["final_k"], x["final_v"]),
    )


@pytest.mark.parametrize(("rotary", "dtype"), [("half", "float32"), ("interleaved", "bfloat16")])
def test_gradients_flow_into_and_out_of_states(rotary, dtype):
    check_mamba3(with_state(random_inputs(75, dtype=dtype)), return_state=True, rotary=rotary)


def test_segments_of_one_token_and_an_id_seen_before():
    ids = np.stack([np.repeat([3, 1, 3, 0, 3], [30, 1, 1, 37, 1]), np.zeros(70, int)])
    check_mamba3(with_state(random_inputs(70)), segment_ids=ids, return_state=True)


@pytest.mark.parametrize("implementation", ["cuda", "xla", "reference"])
@pytest.mark.parametrize("has_state", [True, False])
def test_padded_sequences_give_what_each_gives_alone(implementation, has_state):
    inputs = random_inputs(21, batch=(4,), dtype="float32", options=("skip", "norm"))
    inputs, lengths = with_state(inputs) if has_state else inputs, np.array([13, -2, 99, 13])
    ids, is_real = np.arange(21) // np.array([[5], [5], [30], [13]]), np.arange(21) < lengths[:, None]
    options = {"return_state": True, "precision": "highest"}

    def one_by_one(inputs):
        results = []
        for row, length in enumerate(np.clip(lengths, 0, 21)):
            own = {name: x if name == "weights" else jax.tree.map(lambda x: x[row], x) for name, x in inputs.items()}  # noqa: B023
            own |= {name: x[:length] for name, x in own.items() if isinstance(x, jax.Array)}
            y, state = reference.mamba3_mimo(**own, segment_ids=ids[row, :length], **options)
            results.append((jnp.pad(y, [(0, 21 - length), (0, 0), (0, 0)]), state))
        return jax.tree.map(lambda *rows: jnp.stack(rows), *results)

    function = functools.partial(mamba3, implementation=implementation)
    function = reference.mamba3_mimo if implementation == "reference" else function
    ours = with_gradients(bind(function, segment_ids=ids, lengths=lengths, **options))
    poisoned = inputs | {name: x.copy() for name, x in inputs.items() if isinstance(x, np.ndarray)}
    cotangent = (inputs["v"].copy(), random_state(inputs))
    expected = on_cpu(with_gradients(one_by_one), (inputs,), cotangent)
    for x in (*poisoned.values(), cotangent[0]):
        if isinstance(x, np.ndarray):
            x[~is_real] = np.nan
    assert_close(jax.jit(ours)((poisoned,), cotangent), expected)


def test_a_long_sequence_is_split():
    inputs = with_state(random_inputs(1100, heads=1, dtype="float32"))
    inputs["log_decay"] /= 30  # so that a state lasts over several splits
    one_segment_and_three = np.arange(1100) * np.array([[1], [3]]) // 1100
    options = {"segment_ids": one_segment_and_three, "return_state": True, "precision": "highest"}
    run = [with_gradients(bind(function, **options)) for function in (mamba3, reference.mamba3_mimo)]
    cotangent = (inputs["z"], inputs["initial_state"])
    assert_close(jax.jit(run[0])((inputs,), cotangent), on_cpu(run[1], (inputs,), cotangent))


@pytest.mark.parametrize("implementation", ["cuda", "xla", None])
def test_one_call_two_calls_and_steps_agree(implementation):
    inputs = random_inputs(45, dtype="float32", angle_heads=1)
    run = jax.jit(functools.partial(mamba3, return_state=True, precision="highest", implementation=implementation))
    whole = run(**inputs)
    first, state = run(**tokens(inputs, slice(19)))
    nothing, state = run(**tokens(inputs, slice(0)), initial_state=state)
    second, state = run(**tokens(inputs, slice(19, None)), initial_state=state)
    assert_close((np.concatenate([first, nothing, second], 1), state), whole)

    one, state, steps = jax.jit(functools.partial(step, implementation=implementation), donate_argnums=0), None, []
    for t in range(45):
        y, state = one(state, **tokens(inputs, t))
        steps.append(y)
    assert_close((np.stack(steps, 1), state), whole)


@pytest.mark.parametrize(
    ("sizes", "rotary"),
    [
        ({"state": 128, "dim": 64, "angles": 32}, "half"),
        ({"state": 33, "dim": 5, "rank": 3, "angles": 0, "options": (), "dtype": "float16"}, "interleaved"),
        ({"state": 256, "dim": 128, "rank": 8, "angles": 128, "heads": 4, "groups": 2}, "half"),
    ],
)
def test_a_step_and_its_gradients(sizes, rotary):
    inputs = random_inputs(1, **sizes)
    functions = (bind(function, rotary=rotary) for function in (step, reference.mamba3_step))
    assert_accurate(*functions, (tokens(inputs, 0) | {"state": random_state(inputs)},))


def test_a_donated_state_is_updated_in_place():
    inputs = random_inputs(1, state=128, dim=64)
    state = jax.tree.map(lambda x: jnp.asarray(x) + 0, random_state(inputs))  # NumPy's memory cannot be donated.
    compiled = jax.jit(step, donate_argnums=0).lower(state, **tokens(inputs, 0)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < state.ssm.nbytes
    address = state.ssm.unsafe_buffer_pointer()
    assert compiled(state, **tokens(inputs, 0))[1].ssm.unsafe_buffer_pointer() == address


def test_angles_stay_accurate_over_100_000_tokens():
    inputs = random_inputs(100_000, batch=(1,), heads=1, rank=1, state=4, dim=2, angles=2, dtype="float32", options=())
    inputs["angle_rate"] = np.abs(inputs["angle_rate"])
    y, state = jax.jit(bind(mamba3, return_state=True, precision="highest"))(inputs)
    true_y, true_state = in_float64(bind(reference.mamba3_mimo, return_state=True), inputs)
    # The angles pass 9,000, where neighbouring floats are 1e-3 apart.
    np.testing.assert_allclose(y, true_y, atol=2e-6 * np.abs(true_y).max())
    np.testing.assert_allclose(np.exp(1j * np.asarray(state.theta)), np.exp(1j * true_state.theta), atol=5e-4)


@pytest.mark.parametrize(
    "sizes",
    [
        {"length": 33, "rank": 3, "dim": 48, "options": ("z",)},
        {"length": 139, "rank": 1, "heads": 4, "groups": 2, "angle_heads": 1},
        {"length": 70, "rank": 8, "state": 10, "angles": 0, "options": ("norm",)},
    ],
    ids=str,
)
def test_random_segments(sizes):
    check = mamba3_check(jnp.bfloat16, return_state=True)

    @settings(max_examples=3)
    @given(st.integers(0, 2**16))
    def draw(seed):
        ids = np.cumsum(np.random.default_rng(seed).random((2, sizes["length"])) < 0.03, 1) % 2
        check(with_state(random_inputs(seed=seed, **sizes)), segment_ids=ids)

    draw()


def test_gradients_of_states_against_differences():
    inputs = jax.tree.map(jnp.asarray, with_state(random_inputs(3, rank=2, state=4, dim=4, angles=2, dtype="float32")))
    state = inputs.pop("initial_state")

    @jax.jit
    def function(state, inputs):
        _, state = mamba3(**inputs, initial_state=state, return_state=True, precision="highest")
        return step(state, **tokens(inputs, 0))

    check_grads(function, (state, inputs), order=1, modes=["rev"], eps=1e-3, atol=2e-2, rtol=2e-2)


def test_bad_states_and_ids():
    inputs = random_inputs(3)
    state = random_state(inputs)
    with pytest.raises(ValueError, match=r"initial_state.ssm must have shape \[..., H, P, N\]"):
        mamba3(**inputs, initial_state=state._replace(ssm=state.k))
    with pytest.raises(TypeError, match=r"state must be an oajax\.Mamba3State"):
        step(tuple(state), **tokens(inputs, 0))
    with pytest.raises(ValueError, match=r"dt must have shape \[..., H\]"):
        step(state, **tokens(inputs, 0) | {"dt": inputs["dt"]})
    with pytest.raises(ValueError, match=r"lengths must have shape \[...\] = \(2,\)"):
        mamba3(**inputs, lengths=np.zeros(3, int))
    with pytest.raises(ValueError, match="segment_ids must have shape"):
        mamba3(**inputs, segment_ids=np.zeros((2, 4), int))
