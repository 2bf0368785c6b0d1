"""Every operation under JAX's transformations, against its jnp form."""

import concurrent.futures

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from operations import OPERATIONS, assert_close, gradient_of

import oajax
from oajax._runtime import launcher

pytestmark = pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)


def compare(operation, transform, inputs, implementation="cuda"):
    assert_close(*(jax.jit(transform(operation.on(name)))(*inputs) for name in (implementation, "xla")))


def launches(function, *inputs):
    return jax.jit(function).trace(*inputs).lower(lowering_platforms=("cuda",)).as_text().count(launcher.TARGET)


def test_the_default_implementation(operation):
    compare(operation, gradient_of, operation.inputs(2), implementation=None)


def test_eager_calls_give_the_bits_of_jitted_ones(operation):
    function, inputs = operation.on("cuda"), operation.inputs(2)
    np.testing.assert_array_equal(function(*inputs), jax.jit(function)(*inputs))


def test_lowering_for_cuda_has_a_custom_call_in_each_pass(operation):
    function, inputs = operation.on(None), operation.inputs(2)
    assert launches(function, *inputs) == 1
    assert launches(gradient_of(function, argnums=0), *inputs) == 2
    assert launches(gradient_of(operation.on("xla")), *inputs) == 0


def test_vmap_of_grad_with_unmapped_operands(operation):
    (first, *others), shared = operation.inputs(2)

    def transform(function):
        return jax.vmap(lambda x: gradient_of(function)([x, *others], shared), in_axes=1)

    stacked = np.stack([first, 2 * first, first[::-1]], 1)
    compare(operation, transform, [stacked])
    assert launches(jax.vmap(lambda x: operation.on(None)([x, *others], shared), in_axes=1), stacked) == 1


def test_grad_of_nested_vmap(operation):
    batched, shared = operation.inputs(6)
    batched = [x.reshape(3, 2, *x.shape[1:]) for x in batched]
    compare(operation, lambda f: gradient_of(jax.vmap(jax.vmap(f, (0, None)), (0, None))), (batched, shared))


def test_jacrev(operation):
    compare(operation, lambda f: jax.jacrev(lambda *xs: f(*xs).ravel()[-3:], (0, 1)), operation.inputs(2))


def test_a_checkpoint_that_saves_the_residuals_runs_one_forward(operation):
    policy = jax.checkpoint_policies.save_only_these_names(operation.residual_name)

    def transform(function, policy=policy):
        def scanned(batched, shared):
            body = jax.checkpoint(lambda _, xs: (None, jnp.sin(function(xs, shared))), policy=policy)
            return jax.lax.scan(body, None, batched)[1]

        return gradient_of(scanned, argnums=0)

    inputs = operation.inputs(2)
    compare(operation, transform, inputs)
    assert launches(transform(operation.on(None)), *inputs) == 2


def test_export_round_trip(operation):
    function, (leaves, structure) = operation.on(None), jax.tree.flatten(operation.inputs(2))
    flat = jax.jit(lambda *leaves: function(*structure.unflatten(leaves)))
    exported = jax.export.export(flat, platforms=("cpu", "cuda"), disabled_checks=oajax.export_checks())(*leaves)
    assert launcher.TARGET in exported.mlir_module()
    np.testing.assert_array_equal(exported.call(*leaves), flat(*leaves))


def test_calls_from_several_threads_give_equal_bits(operation):
    function, inputs = jax.jit(gradient_of(operation.on("cuda"))), operation.inputs(2)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(lambda _: jax.device_get(function(*inputs)), range(8))
    for other in others:
        jax.tree.map(np.testing.assert_array_equal, first, other)
