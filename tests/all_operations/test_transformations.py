"""Every operation under JAX's transformations, against its jnp form."""

import concurrent.futures
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import on_cpu
from operations import OPERATIONS, each_family, each_operation, gradient_of

import oajax
from oajax._runtime.primitive import call_p


def compare(operation, transform, inputs, implementation="cuda"):
    ours = jax.jit(transform(operation.on(implementation)))
    operation.assert_close(ours(*inputs), on_cpu(transform(operation.on("xla")), *inputs))
    operation.assert_tier(ours, *inputs)


def launches(function, *inputs):
    with oajax.plan_for("sm_80"):
        return sum(bool(call.kernels) for call in oajax.explain(function, *inputs))


@each_operation
def test_the_default_implementation(operation):
    compare(operation, gradient_of, operation.inputs(2), implementation=None)


@each_operation
def test_eager_calls_give_the_bits_of_jitted_ones(operation):
    function, inputs = operation.on("cuda"), operation.inputs(2)
    np.testing.assert_array_equal(function(*inputs), jax.jit(function)(*inputs))


@each_operation
def test_a_second_eager_call_enters_no_record(operation, monkeypatch):
    function, inputs = operation.on("cuda"), operation.inputs(2)
    first = function(*inputs)
    entered, bind = [], call_p.bind
    monkeypatch.setattr(call_p, "bind", lambda *xs, call: entered.append(call.op_pass.name) or bind(*xs, call=call))
    np.testing.assert_array_equal(function(*inputs), first)
    assert set(entered) <= {"moe_plan"}  # It has no gradient, and so no rule to trace.


@each_operation
def test_a_gpu_gets_kernels_in_each_pass(operation):
    function, inputs = operation.on(None), operation.inputs(2)
    assert launches(function, *inputs) == operation.launches[0]
    assert launches(gradient_of(function, argnums=0), *inputs) == sum(operation.launches)
    assert launches(gradient_of(operation.on("xla")), *inputs) == 0


@pytest.mark.usefixtures("hopper_tier")
def test_the_table_reaches_hoppers_attention_in_both_passes():
    operation = OPERATIONS["attention_on_hopper"]
    calls = oajax.explain(gradient_of(operation.on("cuda"), argnums=0), *operation.inputs(1))
    assert tuple(call.operation for call in calls) == operation.hopper_passes
    assert "oajax_attention_hopper_forward" in calls[0].kernels
    assert "oajax_attention_hopper_backward" in calls[1].kernels


@each_operation
def test_vmap_of_grad_with_unmapped_operands(operation):
    (first, *others), shared = operation.inputs(2)

    def transform(function):
        return jax.vmap(lambda x: gradient_of(function)([x, *others], shared), in_axes=1)

    stacked = np.stack([first, 2 * first, first[::-1]], 1)
    compare(operation, transform, [stacked])
    assert (
        launches(jax.vmap(lambda x: operation.on(None)([x, *others], shared), in_axes=1), stacked)
        == operation.launches[0]
    )


@each_operation
def test_vmap_over_numpy_constants_under_jit(operation):
    batched, shared = operation.inputs(6)
    batched = [x.reshape(3, 2, *x.shape[1:]) for x in batched]
    compare(operation, lambda f: lambda: jax.vmap(jax.vmap(f, (0, None)), (0, None))(batched, shared), ())


@each_family
def test_grad_of_nested_vmap(operation):
    batched, shared = operation.inputs(6)
    batched = [x.reshape(3, 2, *x.shape[1:]) for x in batched]
    compare(operation, lambda f: gradient_of(jax.vmap(jax.vmap(f, (0, None)), (0, None))), (batched, shared))


@each_family
def test_jacrev_and_jacfwd(operation):
    batched, shared = operation.inputs(2)

    def along(implementation, direction):
        return lambda t: operation.on(implementation)([batched[0] + t * direction, *batched[1:]], shared).ravel()[-3:]

    direction = np.cos(batched[0] * 9)
    expected = on_cpu(jax.jacfwd(along("xla", direction)), 0.0)
    for jacobian in (jax.jacrev, jax.jacfwd):
        ours = jax.jit(jacobian(along("cuda", direction)))
        operation.assert_tier(ours, 0.0)
        operation.assert_close(ours(0.0), expected)


@each_operation
def test_hessian_and_grad_of_grad(operation):
    def transform(function):
        def of_two_scales(scales, batched, shared):
            return jnp.sin(
                function([scales[0] * batched[0], *batched[1:-1], *(scales[1] * x for x in batched[1:][-1:])], shared)
            ).sum()

        slope = jax.grad(lambda *arguments: jax.grad(of_two_scales)(*arguments)[0])
        return lambda *inputs: (jax.hessian(of_two_scales)(jnp.ones(2), *inputs), slope(jnp.ones(2), *inputs))

    compare(operation, transform, operation.inputs(2))


@each_family
def test_cond_while_and_donation(operation):
    def transform(function):
        def run(batched, shared):
            branch = gradient_of(
                lambda *xs: jax.lax.cond(xs[0][0].sum() < 1e9, function, lambda *xs: 0 * function(*xs), *xs)
            )
            start = (0, jax.tree.map(jnp.zeros_like, jax.eval_shape(branch, batched, shared)))
            step = lambda carry: (carry[0] + 1, jax.tree.map(jnp.add, carry[1], branch(batched, shared)))  # noqa: E731
            return jax.lax.while_loop(lambda carry: carry[0] < 2, step, start)[1]

        return run

    inputs = operation.inputs(2)
    result = jax.jit(transform(operation.on("cuda")), donate_argnums=0)(*jax.tree.map(jnp.array, inputs))
    operation.assert_tier(transform(operation.on("cuda")), *inputs)
    operation.assert_close(
        jax.tree.map(lambda x: x / 2, jax.device_get(result)), on_cpu(gradient_of(operation.on("xla")), *inputs)
    )


@pytest.mark.gpu
@each_operation
def test_command_buffers_change_no_bit(operation):
    on = {"xla_gpu_graph_min_graph_size": 1, "xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL"}
    runs = [
        jax.jit(gradient_of(operation.on("cuda")), compiler_options=x)
        for x in (on, {"xla_gpu_enable_command_buffer": ""})
    ]
    for factor in (1, 2, 1):  # A captured graph must follow its buffers to new addresses.
        inputs = jax.tree.map(functools.partial(np.multiply, factor), operation.inputs(2))
        jax.tree.map(np.testing.assert_array_equal, *(run(*inputs) for run in runs))


@each_operation
def test_a_checkpoint_that_saves_the_residuals_runs_one_forward(operation):
    policy = jax.checkpoint_policies.save_only_these_names(operation.residual_name)

    def transform(function, policy=policy):
        def scanned(batched, shared):
            body = jax.checkpoint(lambda _, xs: (None, jnp.sin(function(xs, shared))), policy=policy)
            return jax.lax.scan(body, None, batched)[1]

        return gradient_of(scanned, argnums=0)

    inputs = operation.inputs(2)
    compare(operation, transform, inputs)
    assert launches(transform(operation.on(None)), *inputs) == sum(operation.launches)


@each_family
def test_calls_from_several_threads_give_equal_bits(operation):
    function, inputs = jax.jit(gradient_of(operation.on("cuda"))), operation.inputs(2)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(lambda _: jax.device_get(function(*inputs)), range(8))
    for other in others:
        jax.tree.map(np.testing.assert_array_equal, first, other)
