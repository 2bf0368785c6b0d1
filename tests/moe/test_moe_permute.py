"""Sorting routes, and moving tokens along them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import assert_accurate, normal, with_gradients
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.test_util import check_grads

import oajax
from oajax import reference

make_plan, dispatch, combine = (
    functools.partial(function, implementation="cuda")
    for function in (oajax.moe_plan, oajax.moe_dispatch, oajax.moe_combine)
)


def sorted_by_numpy(indices, experts):
    is_valid = (indices >= 0) & (indices < experts)
    order = np.argsort(np.where(is_valid, indices, experts).ravel(), kind="stable")
    sizes = np.bincount(indices[is_valid], minlength=experts)
    return oajax.Plan(sizes.astype("i4"), np.argsort(order).reshape(indices.shape).astype("i4"), is_valid)


def random_plan(tokens, slots, experts=5):
    return sorted_by_numpy(np.random.default_rng(0).integers(-1, experts + 1, (tokens, slots)), experts)


@settings(max_examples=12)
@given(st.integers(0, 700), st.integers(1, 9), st.sampled_from([3, 127, 5000]), st.integers(0, 99))
def test_a_plan_is_a_stable_sort_of_any_indices(tokens, slots, experts, seed):
    random = np.random.default_rng(seed)
    pool = [*random.integers(0, experts, 1 + seed), -1, experts, 2**31 - 1, -(2**31)]
    indices = random.choice(pool, (tokens, slots)).astype("i4")
    for function in (make_plan, reference.moe_plan):
        plan = jax.jit(function, static_argnums=1)(indices, experts)
        jax.tree.map(
            functools.partial(np.testing.assert_array_equal, strict=True),
            jax.device_get(plan),
            sorted_by_numpy(indices, experts),
        )


def test_a_plan_of_more_tiles_than_a_block_has_threads():
    indices = np.random.default_rng(0).integers(0, 3, (9000, 8))
    jax.tree.map(np.testing.assert_array_equal, make_plan(indices, 3), sorted_by_numpy(indices, 3))


def test_dispatch_sorts_by_expert_token_and_slot():
    plan = make_plan(np.array([[2, 0], [7, 0], [2, 2]]), 3)
    assert plan.group_sizes.tolist() == [2, 0, 3]
    assert dispatch(np.array([[1], [2], [3]], "f4"), plan).ravel().tolist() == [1, 2, 1, 3, 3, 0]


@pytest.mark.parametrize(
    ("tokens", "slots", "width", "dtype"), [(37, 8, 520, "bfloat16"), (70, 3, 5, "float16"), (9, 11, 132, "float32")]
)
def test_accuracy(tokens, slots, width, dtype):
    plan, x, y = (
        random_plan(tokens, slots),
        normal(0, (tokens, width), dtype),
        normal(1, (tokens * slots, width), dtype),
    )

    def both(dispatch, combine):
        return lambda x, y, weights: (dispatch(x, plan), combine(y, weights, plan))

    inputs = (x, y, normal(2, (tokens, slots)))
    assert_accurate(both(dispatch, combine), both(reference.moe_dispatch, reference.moe_combine), inputs)


@pytest.mark.parametrize("implementation", ["cuda", "xla", None])
def test_routes_in_no_group_never_matter(implementation):
    plan, y, weights = random_plan(9, 3), normal(0, (27, 5)), normal(1, (9, 3))
    run = jax.jit(with_gradients(functools.partial(combine, plan=plan, implementation=implementation)))
    clean = run((y, weights), y[:9])
    dirty_y = np.where(np.arange(27)[:, None] < plan.group_sizes.sum(), y, np.nan)
    jax.tree.map(np.testing.assert_array_equal, run((dirty_y, np.where(plan.is_valid, weights, np.nan)), y[:9]), clean)
    assert not np.asarray(clean[1][1])[~plan.is_valid].any()


def test_a_forged_plan_stays_in_bounds():
    plan = oajax.Plan(np.zeros(2, "i4"), np.array([[0, 2**31 - 1], [-(2**31), 4]], "i4"), np.ones((2, 2), bool))
    np.testing.assert_array_equal(dispatch(np.ones((2, 5), "f4"), plan)[0], 1)
    np.testing.assert_array_equal(combine(np.ones((4, 5), "f4"), np.ones((2, 2), "f4"), plan)[:, 0], [1, 0])


def test_gradients_against_differences():
    plan = random_plan(4, 3)
    function = jax.jit(lambda x, weights: combine(jnp.sin(dispatch(x, plan)), weights, plan))
    check_grads(
        function, (jnp.array(normal(0, (4, 5))), jnp.array(normal(1, (4, 3)))), order=2, modes=["rev"], atol=1e-2
    )


@pytest.mark.parametrize(
    ("tokens", "slots", "width", "experts"), [(0, 2, 3, 2), (2, 0, 3, 2), (2, 2, 0, 2), (2, 2, 3, 0)]
)
def test_empty(tokens, slots, width, experts):
    def function(x, weights):
        plan = make_plan(np.zeros((tokens, slots), int), experts)
        return combine(dispatch(x, plan), weights, plan)

    x = np.ones((tokens, width), "f4")
    out, gradients = jax.jit(with_gradients(function))((x, np.ones((tokens, slots), "f4")), x)
    assert out.shape == x.shape and not any(map(np.any, (out, *gradients)))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda _: make_plan(np.ones(4, int), 2), ValueError, r"expert_indices must have shape \[T, K\]"),
        (lambda _: make_plan(np.ones((4, 2)), 2), TypeError, "expert_indices must have an integer dtype"),
        (lambda _: make_plan(np.ones((4, 2), int), -1), ValueError, "num_experts must be at least 0"),
        (lambda _: make_plan(np.ones((4, 2), int), 20000), ValueError, "serve E ≤ 16384"),
        (lambda plan: dispatch(np.ones((5, 3)), plan), ValueError, r"x must have shape \[T, D\] = \(4, 3\)"),
        (lambda plan: dispatch(np.ones((4, 3)), tuple(plan)), TypeError, "plan must be an oajax.Plan"),
        (lambda plan: combine(np.ones((4, 3)), np.ones((4, 2)), plan), ValueError, r"y must have shape \[T \* K, D\]"),
        (lambda plan: combine(np.ones((8, 3)), np.ones(8), plan), ValueError, "weights must have shape"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(random_plan(4, 2))
