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

route = functools.partial(oajax.moe_route, implementation="cuda")
ROUTERS = [route, reference.moe_route, functools.partial(oajax.moe_route, implementation=None)]
DEEPSEEK = {"score": "sigmoid", "groups": 8, "top_groups": 4, "scale": 2.5}


def weights_of(function, k, **options):
    return lambda logits: function(logits, k, **options).weights


def choose_by_sorting(ranks, k, groups, top_groups):
    """One token's experts, in plain Python."""

    def best_first(values):
        return sorted(range(len(values)), key=lambda i: (np.isnan(values[i]), -np.nan_to_num(float(values[i]))))

    with np.errstate(invalid="ignore"):
        kept = best_first([group[best_first(group)[:2]].sum() for group in ranks.reshape(groups, -1)])[:top_groups]
    return [expert for expert in best_first(ranks) if expert * groups // len(ranks) in kept][:k]


@pytest.mark.parametrize(
    ("experts", "k", "dtype", "options"),
    [
        (8, 2, "bfloat16", {}),
        (128, 8, "float32", {}),
        (1000, 1, "float16", {"normalize": False, "scale": 3}),
        (256, 8, "float32", DEEPSEEK | {"selection_bias": normal(1, (256,), scale=0.1)}),
        (1024, 32, "float32", {"score": "sigmoid", "normalize": False}),
        (7, 7, "float32", {"normalize": False}),
        (1, 1, "float32", {}),
    ],
)
def test_accuracy(experts, k, dtype, options):
    logits = normal(0, (3, 7, experts), dtype, scale=2)
    ours, theirs = (jax.jit(lambda x, f=f: f(x, k, **options))(logits) for f in (route, reference.moe_route))
    assert (ours.weights.dtype, ours.expert_indices.dtype) == (jnp.float32, jnp.int32)
    np.testing.assert_array_equal(ours.expert_indices, theirs.expert_indices)
    assert_accurate(*(weights_of(f, k, **options) for f in (route, reference.moe_route)), (logits,))


@settings(max_examples=40)
@given(st.data(), st.sampled_from([(12, 3, 1, 1), (12, 5, 4, 2), (12, 4, 12, 5)]), st.sampled_from(ROUTERS[:2]))
def test_ties_infinities_and_nan_choose_as_a_stable_sort_does(data, sizes, function):
    experts, k, groups, top_groups = sizes
    values = st.sampled_from([-np.inf, -1, -0.5, 0, 0.25, np.inf, np.nan])
    bias = np.array(data.draw(st.lists(values, min_size=experts, max_size=experts)), "f4")
    routing = jitted_sigmoid_router(function, k, groups, top_groups)(np.zeros(experts, "f4"), selection_bias=bias)
    assert routing.expert_indices.tolist() == choose_by_sorting(bias + np.float32(0.5), k, groups, top_groups)


@functools.cache
def jitted_sigmoid_router(function, k, groups, top_groups):
    return jax.jit(functools.partial(function, k=k, score="sigmoid", groups=groups, top_groups=top_groups))


@pytest.mark.parametrize("function", ROUTERS, ids=["kernel", "reference", "default"])
@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_degenerate_rows_leave_other_tokens_alone(function, score):
    logits = np.array([np.full(8, 0.5), np.full(8, -np.inf), np.full(8, np.nan), np.arange(8)], "f4")
    assert jax.jit(lambda x: function(x, 3, score=score))(logits)[1].tolist() == [[0, 1, 2]] * 3 + [[7, 6, 5]]
    run = jax.jit(with_gradients(weights_of(function, 3, score=score)))
    weights, (gradient,) = jax.device_get(run((logits,), normal(0, (4, 3))))
    np.testing.assert_allclose(weights.sum(-1), [1, 0, 0, 1], atol=1e-6)
    assert not gradient[1:3].any() and np.isfinite(gradient).all() and gradient[3].any()


@pytest.mark.parametrize("function", ROUTERS[:2], ids=["kernel", "reference"])
def test_a_nan_that_is_not_chosen_does_not_matter_to_a_sigmoid(function):
    run = jax.jit(with_gradients(weights_of(function, 2, score="sigmoid")))
    with_nan, without = (run((np.array([x, 1, 0, -9], "f4"),), normal(0, (2,))) for x in (np.nan, -20))
    jax.tree.map(np.testing.assert_array_equal, with_nan, without)


def test_excluded_groups_lose_even_to_negative_ranks():
    bias = np.array([-3, -4, -9, -9.5], "f4")
    assert route(np.zeros(4, "f4"), 2, selection_bias=bias, groups=2).expert_indices.tolist() == [0, 1]


@pytest.mark.parametrize("function", ROUTERS, ids=["kernel", "reference", "default"])
def test_a_group_may_rank_by_its_best_alone(function):
    logits = np.array([[2.9, 2.8, 0, 3, -1, -2], [np.nan, 1, 0, 0.9, 0.9, 0.9]], "f4")
    options = {"groups": 2, "score": "sigmoid"}
    assert function(logits, 2, group_score="max", **options).expert_indices.tolist() == [[3, 4], [1, 2]]
    assert function(logits, 2, **options).expert_indices.tolist() == [[0, 1], [3, 4]]


def test_the_bias_has_no_gradient():
    gradient = jax.grad(lambda bias: route(normal(0, (5, 8)), 2, selection_bias=bias).weights[:, 0].sum())
    np.testing.assert_array_equal(jax.jit(gradient)(normal(1, (8,))), np.zeros(8))


@pytest.mark.parametrize("options", [{}, {"normalize": False}, {"score": "sigmoid", "scale": 2}], ids=str)
def test_gradients_against_differences(options):
    check_grads(jax.jit(weights_of(route, 2, **options)), (jnp.array([0.3, -1, 2, 1]),), order=2, modes=["rev"])


@pytest.mark.parametrize(("tokens", "k"), [(0, 2), (3, 0)])
def test_empty(tokens, k):
    weights, (gradient,) = jax.jit(with_gradients(weights_of(route, k)))(
        (np.ones((tokens, 4), "f4"),), np.ones((tokens, k))
    )
    assert weights.shape == (tokens, k)
    np.testing.assert_array_equal(gradient, np.zeros((tokens, 4)))


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_the_balance_loss(score):
    loss = jax.jit(functools.partial(oajax.moe_balance_loss, score=score))
    np.testing.assert_allclose(loss(np.full((2, 4), -200, "f4"), np.array([[0, 1], [2, 3]])), 1, rtol=1e-6)
    logits = np.log([[3, 1], [3, 1]]) if score == "softmax" else np.log([[3, 1 / 3]] * 2)
    np.testing.assert_allclose(loss(logits.astype("f4"), np.array([[0, -1], [0, 2]])), 1.5, rtol=1e-6)
    assert loss(np.ones((0, 4), "f4"), np.ones((0, 2), int)) == 0


def test_the_balance_loss_leaves_out_tokens_outside_where():
    logits, where = normal(0, (2, 5, 4)), np.arange(5) < np.array([[2], [4]])
    indices = np.argsort(logits)[..., :2]
    loss = jax.jit(jax.value_and_grad(oajax.moe_balance_loss))
    value, gradient = loss(np.where(where[..., None], logits, np.nan), indices, where=where)
    expected = loss(logits[where], indices[where])
    np.testing.assert_allclose(value, expected[0], rtol=1e-6)
    np.testing.assert_allclose(gradient[where], expected[1], atol=1e-7)
    assert not gradient[~where].any() and loss(logits, indices, where=np.zeros(5, bool))[0] == 0
    with pytest.raises(ValueError, match="where must broadcast"):
        loss(logits, indices, where=np.ones(3, bool))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"logits": np.ones(8, int)}, TypeError, "logits must have a float dtype"),
        ({"logits": np.ones(())}, ValueError, "logits must have shape"),
        ({"k": 9}, ValueError, "k must be at least 0 and at most 8, got 9"),
        ({"k": 2.0}, TypeError, "k must be an int"),
        ({"k": 3, "groups": 4}, ValueError, "k must be .* at most 2, got 3"),
        ({"groups": 3}, ValueError, "groups must divide the 8 experts"),
        ({"top_groups": 2}, ValueError, "top_groups must be .* at most 1"),
        ({"score": "relu"}, ValueError, "score must be"),
        ({"selection_bias": np.ones(4)}, ValueError, r"selection_bias must have shape \[E\] = \(8,\)"),
        ({"group_score": "mean"}, ValueError, "group_score must be"),
        ({"normalize": 1}, TypeError, "normalize must be True or False"),
        ({"scale": np.inf}, ValueError, "scale must be finite"),
        ({"logits": np.ones(1025)}, ValueError, "serve E ≤ 1024"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        route(**{"logits": np.ones((2, 8)), "k": 2} | changes)
