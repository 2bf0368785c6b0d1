"""Forward mode and higher derivatives of every operation, against its jnp form and against finite differences."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import DTYPES, assert_output_accurate, in_float64, normal, on_cpu
from jax import P
from jax.sharding import AxisType
from jax.test_util import check_grads
from meshes import each_kind, make_mesh, run_sharded
from operations import (
    ONE_OF_EACH_FAMILY,
    OPERATIONS,
    assert_close,
    each_family,
    each_operation,
    gradient_of,
    largest_float_array,
)

import oajax
from oajax import reference

BY_BATCH = (P("data"), P())


def tangent_of(function):
    """Along a direction that depends on the inputs, so that its gradient reaches both of a tangent's arguments."""
    return lambda *inputs: jax.jvp(function, inputs, jax.tree.map(jnp.cos, inputs))[1]


def in_the_batch(transform):
    """The shared arrays get no tangents, which leaves all of attention's derivatives to its kernels."""
    return lambda function: lambda batched, shared: transform(lambda batched: function(batched, shared))(batched)


def both_second_derivatives(function):
    return lambda *inputs: (
        gradient_of(tangent_of(function), 0)(*inputs),
        tangent_of(gradient_of(function, 0))(*inputs),
    )


@functools.cache
def in_jnp(transform, operation, batch):
    return on_cpu(transform(operation.on("xla")), *operation.inputs(batch))


SECOND_IN_THE_BATCH = in_the_batch(both_second_derivatives)


@pytest.mark.parametrize("name", [name for name in OPERATIONS if name != "attention_on_hopper"])  # That is float16.
@pytest.mark.parametrize("implementation", ["cuda", "xla"])
def test_check_grads_at_order_2(name, implementation):
    # The table makes labels from hundredths of its inputs, which no step may change.
    inputs = jax.tree.map(lambda x: (np.floor(100 * x) + 0.5) / 100, OPERATIONS[name].inputs(1))
    check_grads(jax.jit(OPERATIONS[name].on(implementation)), inputs, order=2, eps=1e-3, atol=2e-2, rtol=2e-2)


@each_operation
def test_linearize_and_its_transpose(operation):
    def transform(function):
        def run(*inputs):
            out, push = jax.linearize(function, *inputs)
            return push(*jax.tree.map(jnp.cos, inputs)), jax.linear_transpose(push, *inputs)(jnp.cos(out))

        return run

    operation.assert_close(
        jax.jit(transform(operation.on("cuda")))(*operation.inputs(2)), in_jnp(transform, operation, 2)
    )


@each_operation
@each_kind
@pytest.mark.usefixtures("host_executor")
def test_a_tangent_and_its_gradient_on_a_mesh(operation, kind):
    result, _, collectives = run_sharded(
        gradient_of_tangent(operation.on("cuda")), operation.inputs(4), make_mesh(kind), BY_BATCH
    )
    operation.assert_close(result, in_jnp(gradient_of_tangent, operation, 4))
    # The router's second derivative chooses the experts again in jnp, and XLA gathers the rows of a `top_k`.
    assert collectives == {"all-reduce"} or operation is OPERATIONS["moe_route"]


@each_family
@pytest.mark.usefixtures("host_executor")
def test_a_vmap_over_an_explicit_axis(operation):
    def mapped(batched, shared):
        return jax.vmap(lambda xs: operation.on("cuda")([x[None] for x in xs], shared)[0])(batched)

    result, _, _ = run_sharded(gradient_of_tangent(mapped), operation.inputs(4), make_mesh(AxisType.Explicit), BY_BATCH)
    operation.assert_close(result, in_jnp(gradient_of_tangent, operation, 4))


def gradient_of_tangent(function):
    return gradient_of(tangent_of(function))


@pytest.mark.parametrize("name", ["attention", "programmable"])
@each_kind
@pytest.mark.usefixtures("host_executor")
def test_attentions_kernels_shard_by_batch_and_heads(name, kind):
    operation = OPERATIONS[name]
    function, specs = SECOND_IN_THE_BATCH(operation.on("cuda")), operation.specs("data", "model")
    result, calls, collectives = run_sharded(function, operation.inputs(4), make_mesh(kind, kind), specs)
    operation.assert_close(result, in_jnp(SECOND_IN_THE_BATCH, operation, 4))
    assert collectives == {"all-reduce"}
    assert {np.prod(shapes[0]) for kernel, shapes in calls if "tangent" in kernel} == {operation.inputs(1)[0][0].size}


@each_family
@pytest.mark.usefixtures("host_executor")
def test_inside_shard_map(operation):
    mesh = make_mesh(AxisType.Auto)
    mapped = jax.shard_map(operation.on("cuda"), mesh=mesh, in_specs=BY_BATCH, out_specs=P("data"))
    result, _, _ = run_sharded(SECOND_IN_THE_BATCH(mapped), operation.inputs(4), mesh, BY_BATCH)
    operation.assert_close(result, in_jnp(SECOND_IN_THE_BATCH, operation, 4))


@each_family
def test_inside_scan_checkpoint_and_vmap(operation):
    def looped(batched, shared):
        pairs = [x.reshape(2, 2, 1, *x.shape[1:]) for x in batched]
        body = jax.checkpoint(jax.vmap(lambda xs: operation.on("cuda")(xs, shared)))
        return jax.lax.collapse(jax.lax.map(body, pairs), 0, 3)

    result = jax.jit(SECOND_IN_THE_BATCH(looped))(*operation.inputs(4))
    operation.assert_close(result, in_jnp(SECOND_IN_THE_BATCH, operation, 4))


@each_family
def test_a_third_derivative_and_a_tangent_of_a_tangent(operation):
    @in_the_batch
    def transform(function):
        return jax.value_and_grad(lambda batched: jnp.square(tangent_of(tangent_of(function))(batched)).sum())

    operation.assert_close(
        jax.jit(transform(operation.on("cuda")))(*operation.inputs(1)), in_jnp(transform, operation, 1)
    )


@each_family
def test_an_export(operation):
    inputs = operation.inputs(4)
    exported = jax.export.export(
        jax.jit(SECOND_IN_THE_BATCH(operation.on(None))), disabled_checks=oajax.export_checks()
    )(*inputs)
    operation.assert_close(exported.call(*inputs), in_jnp(SECOND_IN_THE_BATCH, operation, 4))


WHERE = np.arange(300) % 7 > 0
REUSING = {
    "softmax": ("softmax", [(5, 300)], {"where": WHERE}),
    "log_softmax": ("log_softmax", [(5, 300)], {"where": WHERE}),
    "log_softmax, long": ("log_softmax", [(2, 600_001)], {}),
    "log_softmax, inner": ("log_softmax", [(70, 33)], {"axis": 0}),
    "masked_softmax": ("masked_softmax", [(2, 40, 40)], {"scale": 0.5, "is_causal": True}),
    "layer_norm": ("layer_norm", [(5, 300), (300,), (300,)], {}),
    "rms_norm": ("rms_norm", [(5, 300), (300,)], {}),
    "linear": ("linear", [(70, 40), (40, 72)], {"precision": "highest"}),
    "ragged_dot": ("ragged_dot", [(70, 40), (2, 40, 72)], {"group_sizes": np.array([9, 50]), "precision": "highest"}),
}


@pytest.mark.parametrize(("case", "dtype"), list(zip([*REUSING] * 2, DTYPES * 6, strict=False)))
def test_these_tangents_reuse_their_kernels(case, dtype):
    name, shapes, options = REUSING[case]
    inputs = [normal(seed, shape, dtype) for seed, shape in enumerate(shapes * 2)]

    def push(function):
        return lambda *xs: jax.jvp(functools.partial(function, **options), xs[: len(shapes)], xs[len(shapes) :])[1]

    ours = push(functools.partial(getattr(oajax, name), implementation="cuda"))
    assert_output_accurate(ours, push(getattr(reference, name)), inputs)
    with oajax.plan_for("sm_80"):
        assert {call.tier for call in oajax.explain(ours, *inputs)} == {"portable"}


def test_a_float32_mask_keeps_its_digits_in_a_tangent():
    inputs = normal(0, (2, 40, 40), "bfloat16"), normal(1, (40, 40)), 1000 + normal(2, (40, 40))

    def push(function):
        return lambda scores, mask, of_mask: jax.jvp(functools.partial(function, scores), (mask,), (of_mask,))[1]

    ours = functools.partial(oajax.masked_softmax, implementation="cuda")
    assert_output_accurate(push(ours), push(reference.masked_softmax), inputs)


@each_operation
def test_explain_lists_each_derivative_that_runs_as_jnp(operation):
    def tiers(function):
        with oajax.plan_for("sm_80"):
            return {call.tier for call in oajax.explain(function, *operation.inputs(2))}

    assert "jnp" not in tiers(gradient_of(operation.on(None)))
    assert ("jnp" in tiers(tangent_of(operation.on(None)))) == (operation not in IN_KERNELS)


@each_operation
def test_the_gradient_of_a_result_beside_a_fixed_tangent_keeps_its_kernels(operation):
    """As in MeanFlow, whose layers may be in a loop."""

    def beside_a_tangent(function):
        def run(batched, shared):
            layers = functools.partial(jax.lax.map, jax.checkpoint(lambda xs: function(xs, shared)))
            out, tangent = jax.jvp(layers, (batched,), (batched,))
            return out + jax.lax.stop_gradient(tangent)

        return lambda *inputs: gradient_of(run)(*inputs)[1]

    inputs = operation.inputs(2)
    with oajax.plan_for("sm_80"):
        plain = oajax.explain(gradient_of(operation.on(None)), *inputs)
        beside = oajax.explain(beside_a_tangent(operation.on(None)), *inputs)
    assert {call.operation for call in plain} <= {call.operation for call in beside if call.kernels}
    if operation in map(OPERATIONS.get, ONE_OF_EACH_FAMILY):
        ours = jax.jit(beside_a_tangent(operation.on("cuda")))(*inputs)
        operation.assert_close(ours, on_cpu(beside_a_tangent(operation.on("xla")), *inputs))


def test_a_gradient_saves_no_result_twice_and_no_argument_that_it_does_not_read():
    def saved_shapes(layer):
        def layers(x, weights):
            return jax.lax.scan(lambda x, weight: (layer(x, weight), None), x, weights)[0]

        pull = jax.eval_shape(lambda *xs: jax.vjp(layers, *xs)[1], np.ones((5, 8), "f4"), np.ones((3, 8, 8), "f4"))
        return [x.shape for x in jax.tree.leaves(pull)].count((3, 5, 8))

    def layer(x, weight):
        return oajax.linear(oajax.softmax(oajax.linear(x, weight)), weight)

    policy = jax.checkpoint_policies.save_only_these_names("oajax_linear", "oajax_softmax")
    assert saved_shapes(layer) == saved_shapes(jax.checkpoint(layer, policy=policy)) == 2  # x, and the softmax


IN_KERNELS = [OPERATIONS[name] for name in ("softmax", "log_softmax", "linear", "rms_norm", "layer_norm")]


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_no_derivative_of_the_head_holds_all_the_logits(reduction, tune):
    tokens, classes = 4096, 2048
    tune(head_chunk_tokens=(64, 64))

    def head(x, weight):
        return oajax.linear_cross_entropy(x, weight, np.arange(tokens) % classes, reduction=reduction)

    def gradient_of_gradient(x, weight):
        return gradient_of(lambda *xs: gradient_of(head)(*xs)[1][0])(x, weight)

    inputs = normal(0, (tokens, 8)), normal(1, (8, classes))
    third = jax.grad(lambda *xs: gradient_of_gradient(*xs)[1][0].sum())
    for function in (both_second_derivatives(head), gradient_of_gradient, third):
        assert largest_float_array(function, *inputs) < tokens * classes // 4


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_the_heads_derivatives_across_chunks(reduction, tune):
    tune(head_chunk_tokens=(4, 4))
    options = {"labels": np.arange(11) - 1, "reduction": reduction, "z_loss": 0.1, "precision": "highest"}
    ours = functools.partial(oajax.linear_cross_entropy, **options, implementation="cuda")
    inputs = normal(0, (11, 8)), normal(1, (8, 9), scale=0.5)
    expected = on_cpu(both_second_derivatives(functools.partial(reference.linear_cross_entropy, **options)), *inputs)
    assert_close(jax.jit(both_second_derivatives(ours))(*inputs), expected)


def all_derivatives(function, x, direction):
    def loss(x):
        return jnp.sin(function(x)).sum()

    def push(function):
        return lambda x: jax.jvp(function, (x,), (direction,))[1]

    grad_of_grad = jax.vjp(jax.grad(loss), x)[1](direction)[0]
    return push(function)(x), push(jax.grad(loss))(x), jax.grad(push(loss))(x), grad_of_grad


HIDDEN = np.array([[0, 0, 1, 0], [1, 1, 1, 1]], bool)
WITH_HIDDEN_ENTRIES = {
    "softmax": (functools.partial(oajax.softmax, where=~HIDDEN), HIDDEN),
    "log_softmax": (lambda x, **o: jnp.where(HIDDEN, 0, oajax.log_softmax(x, where=~HIDDEN, **o)), HIDDEN),
    "masked_softmax": (functools.partial(oajax.masked_softmax, mask=~HIDDEN), HIDDEN),
    "cross-entropy": (functools.partial(oajax.softmax_cross_entropy, labels=np.array([1, -9])), HIDDEN[:, :1]),
    "head": (lambda x, **o: oajax.linear_cross_entropy(x, normal(2, (4, 8)), np.array([1, -9]), **o), HIDDEN[:, :1]),
}


@pytest.mark.parametrize("name", WITH_HIDDEN_ENTRIES)
def test_hidden_entries_reach_no_derivative(name):
    function, hidden = WITH_HIDDEN_ENTRIES[name]
    run = jax.jit(functools.partial(all_derivatives, functools.partial(function, implementation="cuda")))
    x, direction = normal(0, (2, 4)), normal(1, (2, 4))
    for filler in (np.nan, -np.inf):
        assert_close(run(np.where(hidden, filler, x), np.where(hidden, np.nan, direction)), run(x, direction), 0)


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_the_heads_second_derivative_keeps_its_range_in_float16(reduction):
    x, weight, labels = normal(0, (512, 16), "float16"), normal(1, (16, 512), "float16", 0.1), np.arange(512)

    def run(function, x, weight, direction):
        gradient = jax.grad(lambda x: function(x, weight, labels, reduction=reduction).mean())
        return jax.jvp(gradient, (x,), (direction,))[1], jax.vjp(gradient, x)[1](direction)[0]

    ours = jax.jit(functools.partial(run, functools.partial(oajax.linear_cross_entropy, implementation="cuda")))
    for size in (4, 3000):
        inputs = x, weight, normal(2, x.shape, "float16", size)
        exact, _ = in_float64(functools.partial(run, reference.linear_cross_entropy), *inputs)
        for result in ours(*inputs):
            np.testing.assert_allclose(result, exact, atol=2e-3 * np.abs(exact).max())


def test_transposing_a_pullback_says_what_to_use():
    y, pull = jax.vjp(oajax.softmax, normal(0, (8,)))
    with pytest.raises(NotImplementedError, match=r"softmax's gradient.*jax\.linearize"):
        jax.linear_transpose(pull, y)((y,))
