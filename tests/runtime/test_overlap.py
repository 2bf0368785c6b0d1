"""A result never lies on top of an operand that the kernel still reads."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import normal
from attention_cases import attention
from probes import FILE, run_plan

import oajax
from oajax._runtime import encoding


def add_in_place():
    def steps(plan, x, y):
        plan.overwrite(x, y)
        plan.launch(f"{FILE}:AddToEven", {"kThreads": 32}, {"y": y, "value": 2}, blocks=plan.batch)

    return run_plan(steps, np.ones((3, 64), "f4"))


def test_a_declared_overlap_works_in_place():
    np.testing.assert_array_equal(add_in_place(), np.tile([3, 1], (3, 32)))


def test_the_launcher_refuses_an_overlap_that_the_plan_does_not_declare(monkeypatch):
    monkeypatch.setattr(encoding, "_aliases", lambda plan: (encoding._ALIASES, 0))
    with pytest.raises(Exception, match="oajax_add_to_even: XLA put result 0 on top of operand 0"):
        add_in_place()


ON_A_SLICE = {
    "attention": (lambda x: attention(x, x, x), (2, 4096, 8, 128)),
    "softmax": (functools.partial(oajax.softmax, implementation="cuda"), (64, 600_000)),
    "ragged_dot": (
        lambda x: oajax.ragged_dot(
            x, jnp.eye(1024, dtype=x.dtype)[None, ::-1], np.array([8192]), implementation="cuda"
        ),
        (8192, 1024),
    ),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", ON_A_SLICE)
def test_a_result_that_replaces_its_operand_in_a_stack(name):
    function, shape = ON_A_SLICE[name]
    stack = jnp.asarray(normal(0, (2, *shape), "bfloat16"))
    expected = jnp.stack([jax.jit(function)(x) for x in stack])

    def replace(index, stack):
        return jax.lax.dynamic_update_index_in_dim(stack, function(stack[index]), index, 0)

    assert (jax.jit(lambda x: x.at[1].set(function(x[1])))(stack)[1] == expected[1]).all()
    assert (jax.jit(lambda x: jax.lax.fori_loop(0, 2, replace, x))(stack) == expected).all()
