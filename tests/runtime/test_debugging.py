"""JAX's switches that look for NaN and inf, and sizes that int32 indices cannot reach."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_cases import random_qkv
from operations import OPERATIONS, gradient_of

import oajax


@pytest.mark.parametrize("implementation", ["cuda", None])
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_nan_or_inf_in_a_result_is_reported(transform, implementation):
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="nan"):
        transform(functools.partial(oajax.softmax, implementation=implementation))(np.array([np.inf, 1], "f4"))
    with jax.debug_infs(True), pytest.raises(FloatingPointError, match="inf"):
        transform(functools.partial(oajax.log_softmax, implementation=implementation))(np.array([-np.inf, 1], "f4"))


NOTHING = np.zeros(8, bool)
WITH_EMPTY_ROWS = {
    "attention": lambda x, **options: oajax.dot_product_attention(
        x, x, x, query_seq_lengths=np.array([1, 4]), **options
    ),
    "masked_softmax": lambda x, **options: oajax.masked_softmax(x, NOTHING, **options),
    "softmax": lambda x, **options: oajax.softmax(x, where=NOTHING, **options),
    "cross-entropy": lambda x, **options: oajax.softmax_cross_entropy(x, np.full(x.shape[:-1], -100), **options),
    "route weights": lambda x, **options: oajax.moe_route_weights(x, np.full(x.shape, -1), **options),
}


@pytest.mark.parametrize("implementation", ["cuda", None])
@pytest.mark.parametrize("name", WITH_EMPTY_ROWS)
def test_an_empty_row_is_no_fault(name, implementation):
    x = random_qkv(4, 4, dim=8, dtype="float32")[0]
    with jax.debug_nans(True), jax.debug_infs(True):
        out, pull = jax.vjp(functools.partial(WITH_EMPTY_ROWS[name], implementation=implementation), x)
        assert not np.any(out[0, -1]) and np.isfinite(pull(jnp.ones_like(out))[0]).all()


@pytest.mark.parametrize("name", OPERATIONS)
def test_eager_gradients_raise_no_false_alarm(name):
    with jax.debug_nans(True), jax.debug_infs(True):
        value, _ = gradient_of(OPERATIONS[name].on("cuda"))(*OPERATIONS[name].inputs(2))
    assert np.isfinite(value)


HUGE = 2**31 + 8


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


def integers(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.int32)


@pytest.mark.parametrize(
    ("function", "arguments", "axis"),
    [
        (oajax.softmax_cross_entropy, (floats(1, HUGE), integers(1)), "classes V"),
        (oajax.dot_product_attention, (floats(1, 1, 8), *[floats(HUGE, 1, 8)] * 2), r"T \+ S"),
        (oajax.moe_route_weights, (floats(1, HUGE), integers(1, 2)), "E"),
        (oajax.moe_balance_loss, (floats(1, HUGE), integers(1, 2)), "E"),
        (functools.partial(oajax.moe_route, k=2), (floats(1, HUGE),), "E"),
        (functools.partial(oajax.moe_plan, num_experts=HUGE), (integers(1, 2),), "num_experts"),
        (functools.partial(oajax.moe_plan, num_experts=2), (integers(HUGE // 2, 2),), "expert_indices"),
        (oajax.ragged_dot, (floats(HUGE, 2), floats(2, 2, 2), integers(2)), "M"),
        (oajax.ragged_dot, (floats(2, 2), floats(HUGE, 2, 2), integers(HUGE)), "E"),
    ],
)
def test_an_axis_past_int32_is_refused_by_name(function, arguments, axis):
    with pytest.raises(ValueError, match=rf"{axis} must be below 2\^31"):
        jax.eval_shape(function, *arguments)
