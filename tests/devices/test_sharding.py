"""Every operation on four CPU devices. The host executor gives real kernels the local shards."""

import functools
import math

import host
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import normal, on_cpu
from jax import NamedSharding, P
from jax.sharding import AxisType
from mamba3_cases import random_inputs, random_state
from meshes import each_kind, make_mesh, place, run_sharded
from operations import OPERATIONS, assert_close, each_family, each_operation, gradient_of

import oajax

pytestmark = pytest.mark.usefixtures("host_executor")
BY_BATCH = (P("data"), P())


def first_sizes(calls):
    """Of each call's first buffer. For Mamba-3 that is v, since q and k are shared by the heads of a group.

    A mask that all sequences share has its whole tile map on each device.
    """
    return sorted({math.prod(shapes[2 * ("mamba3" in name)]) for name, shapes in calls if "find_tiles" not in name})


@functools.cache
def on_one_device(operation, batch):
    """The gradients in jnp, and the sizes that the kernels get."""
    inputs = jax.device_put(operation.inputs(batch), jax.devices("cpu")[0])
    host.take_calls()
    jax.block_until_ready(jax.jit(gradient_of(operation.on("cuda")))(*inputs))
    return jax.device_get(jax.jit(gradient_of(operation.on("xla")))(*inputs)), first_sizes(host.take_calls())


def assert_right_with_a_split_batch(operation, batch, mesh):
    """A constraint splits it, since `device_put` refuses uneven shards."""

    def function(batched, shared):
        return operation.on("cuda")(jax.lax.with_sharding_constraint(batched, P("data")), shared)

    result, _, _ = run_sharded(gradient_of(function), operation.inputs(batch), mesh, P())
    operation.assert_close(result, on_one_device(operation, batch)[0])


def assert_shards(operation, mesh, specs, function=None):
    """Each kernel gets a quarter of the work, and only sums travel."""
    function, (expected, whole_sizes) = function or operation.on("cuda"), on_one_device(operation, 8)
    result, calls, collectives = run_sharded(gradient_of(function), operation.inputs(8), mesh, specs)
    operation.assert_close(result, expected)
    with jax.set_mesh(mesh):
        operation.assert_tier(gradient_of(function), *place(operation.inputs(8), mesh, specs))
    assert collectives == {"all-reduce"}
    return [whole // size for whole, size in zip(whole_sizes, first_sizes(calls), strict=True)]


@each_operation
@each_kind
def test_the_batch_shards_and_shared_weights_get_summed_gradients(operation, kind):
    assert set(assert_shards(operation, make_mesh(kind), BY_BATCH)) == {4}


@pytest.mark.parametrize("name", [name for name, operation in OPERATIONS.items() if operation.heads])
@each_kind
def test_heads_and_tokens_shard_beside_the_batch(name, kind):
    shares = assert_shards(OPERATIONS[name], make_mesh(kind, kind), OPERATIONS[name].specs("data", "model"))
    assert set(shares) == {4}


@pytest.mark.parametrize("name", ["attention", "mamba3"])
@each_kind
def test_heads_shard_without_kernels_too(name, kind):
    operation = OPERATIONS[name]
    result, _, _ = run_sharded(
        gradient_of(operation.on(None)), operation.inputs(8), make_mesh(kind, kind), operation.specs("data", "model")
    )
    operation.assert_close(result, on_one_device(operation, 8)[0])


def test_a_mesh_of_both_kinds():
    operation = OPERATIONS["attention"]
    assert_shards(operation, make_mesh(AxisType.Explicit, AxisType.Auto), operation.specs("data", "model"))


@each_kind
def test_the_hopper_tiers_and_mamba3_states_shard_by_heads(kind):
    inputs = random_inputs(20, heads=4, groups=2, state=64, dim=128, angles=16)
    qkv = [normal(seed, (2, 70, heads, 64), "bfloat16") for seed, heads in enumerate((4, 2, 2))]

    def both(inputs, qkv):
        y, state = oajax.mamba3_mimo(
            **inputs, rotary="interleaved", lengths=np.array([20, 7]), return_state=True, implementation="cuda"
        )
        out = oajax.dot_product_attention(*qkv, is_causal=True, segment_ids=np.arange(70) // 40, implementation="cuda")
        return sum(jnp.sin(x.astype(jnp.float32)).sum() for x in (y, state.ssm, state.k, out))

    axes = dict.fromkeys(inputs, 2) | {"q": 3, "k": 3, "initial_state": 1}
    inputs["initial_state"] = random_state(inputs)
    specs = {name: P("data", *[None] * (axis - 1), "model") for name, axis in axes.items()} | {"weights": P("model")}
    with oajax.plan_for("sm_90"):
        result, _, collectives = run_sharded(
            jax.grad(both, (0, 1)), (inputs, qkv), make_mesh(kind, kind), (specs, P("data", None, "model"))
        )
        expected = on_cpu(jax.grad(both, (0, 1)), inputs, qkv)
    assert collectives == {"all-reduce"}
    for ours, theirs in zip(jax.tree.leaves(result), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours.astype("f4"), theirs.astype("f4"), atol=0.01 * np.abs(theirs).max())


@each_kind
def test_a_large_shared_bias_is_copied_once_for_each_device(kind):
    qkv, bias = [normal(seed, (8, 24, 2, 4)) for seed in range(3)], normal(3, (2, 24, 24))

    def function(qkv, bias, implementation="cuda"):
        return oajax.dot_product_attention(*qkv, bias, precision="highest", implementation=implementation)

    result, calls, collectives = run_sharded(gradient_of(function), (qkv, bias), make_mesh(kind), BY_BATCH)
    assert_close(result, on_cpu(gradient_of(functools.partial(function, implementation="xla")), qkv, bias))
    assert {(math.prod(shapes[0]), math.prod(shapes[3])) for _, shapes in calls} == {(qkv[0].size // 4, bias.size)}
    assert collectives == {"all-reduce"}


@each_kind
@pytest.mark.parametrize("key_heads", [1, 2])
def test_too_few_key_heads_stay_whole(kind, key_heads):
    qkv = [normal(seed, (2, 20, heads, 16)) for seed, heads in enumerate((4, key_heads, key_heads))]
    function = functools.partial(oajax.dot_product_attention, precision="highest")
    ours = gradient_of(functools.partial(function, implementation="cuda"))
    result, _, _ = run_sharded(ours, qkv, make_mesh(kind), [P(None, None, "data"), P(), P()])
    assert_close(result, on_cpu(gradient_of(function), *qkv))


@pytest.mark.parametrize("batch", [6, 4], ids=["even", "uneven"])
def test_a_gradient_that_a_kernel_sums_is_right_on_three_devices(batch):
    assert_right_with_a_split_batch(OPERATIONS["attention"], batch, jax.sharding.Mesh(jax.devices("cpu")[:3], "data"))


@each_operation
def test_shard_map(operation):
    mesh = make_mesh(AxisType.Explicit)
    mapped = jax.shard_map(operation.on("cuda"), mesh=mesh, in_specs=BY_BATCH, out_specs=P("data"))
    assert set(assert_shards(operation, mesh, BY_BATCH, mapped)) == {4}


@each_family
def test_as_the_carry_of_a_scan_inside_shard_map(operation):
    inputs, mesh = operation.inputs(8), make_mesh(AxisType.Explicit)

    def twice(implementation):
        def function(batched, shared):
            def body(first, _):
                out = operation.on(implementation)([first, *batched[1:]], shared)
                # Adds 0, so that the routes stay put, but the gradient flows through the carry.
                return first + (out[..., :1] - jax.lax.stop_gradient(out[..., :1])), out

            return jax.lax.scan(body, batched[0], length=2)[1][1]

        return function

    mapped = jax.shard_map(twice("cuda"), mesh=mesh, in_specs=(P("data"), P()), out_specs=P("data"))
    result, _, _ = run_sharded(gradient_of(mapped), inputs, mesh, BY_BATCH)
    operation.assert_close(result, jax.jit(gradient_of(twice("xla")))(*inputs))


@each_family
def test_uneven_shards(operation):
    assert_right_with_a_split_batch(operation, 6, make_mesh(AxisType.Auto))


@each_family
def test_sharding_an_axis_that_a_kernel_needs_whole(operation):
    inputs, mesh = operation.inputs(8), make_mesh(AxisType.Auto)

    def function(batched, shared):
        last = [jax.lax.with_sharding_constraint(x, P(*[None] * (np.ndim(x) - 1), "data")) for x in batched]
        return operation.on("cuda")(last, shared)

    operation.assert_close(
        run_sharded(gradient_of(function), inputs, mesh, P())[0], on_one_device(operation, len(inputs[0][0]))[0]
    )


@pytest.mark.parametrize("implementation", ["cuda", "xla"])
def test_eager_calls_on_an_explicit_mesh(implementation):
    operation, mesh = OPERATIONS["masked_softmax"], make_mesh(AxisType.Explicit)
    (scores,), shared = operation.inputs(8)
    result = operation.on(implementation)([jax.device_put(scores, NamedSharding(mesh, P("data")))], shared)
    assert result.sharding.spec[0] == "data"
    assert_close(result, operation.on("xla")([scores], shared))


@each_kind
@pytest.mark.parametrize("width", [64, 40])
def test_linear_over_tokens_and_columns(kind, width):
    """A share of 40 columns is too narrow for Hopper's copies."""
    inputs = normal(0, (4, 5, 16), "bfloat16"), normal(1, (16, width), "bfloat16")
    function = functools.partial(oajax.linear, preferred_element_type="float32", implementation="cuda")
    with oajax.plan_for("sm_90"):
        specs, mesh = (P("data"), P(None, "model")), make_mesh(kind, kind)
        out, calls, collectives = run_sharded(function, inputs, mesh, specs)
        gradients = run_sharded(gradient_of(function), inputs, mesh, specs)[0][1]
        np.testing.assert_array_equal(out, on_cpu(function, *inputs))
        for got, expected in zip(gradients, on_cpu(gradient_of(function), *inputs)[1], strict=True):
            np.testing.assert_allclose(got.astype("f4"), expected.astype("f4"), atol=0.02 * float(abs(expected).max()))
    assert not collectives
    assert {math.prod(shapes[2]) for _, shapes in calls} == {out.size // 4}
