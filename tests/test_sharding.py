"""Every operation on four CPU devices. The host executor gives real kernels the local shards."""

import re

import host
import jax
import numpy as np
import pytest
from jax import NamedSharding, P
from jax.sharding import AxisType
from operations import OPERATIONS, assert_close, gradient_of

pytestmark = [
    pytest.mark.usefixtures("host_executor"),
    pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS),
]


def make_mesh(kind):
    return jax.make_mesh((4,), ("data",), (kind,), devices=jax.devices("cpu"))


def run_sharded(function, inputs, mesh, spec):
    """The result, the leading size of each call's first buffer, and the collectives in the program."""
    placed = [jax.device_put(x, NamedSharding(mesh, own)) for x, own in zip(inputs, (spec, P()), strict=True)]
    with jax.set_mesh(mesh):
        compiled = jax.jit(function).lower(*placed).compile()
        host.take_calls()
        result = jax.device_get(compiled(*placed))
    sizes = {shapes[0][0] for _, shapes in host.take_calls()}
    return (result, sizes, set(re.findall(r" (all-gather|all-reduce|all-to-all)(?:-start)?\(", compiled.as_text())))


def expected(operation, inputs, argnums=(0, 1)):
    return jax.jit(gradient_of(operation.on("xla"), argnums))(*inputs)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_the_batch_shards_with_no_gather(operation, kind):
    inputs = operation.inputs(8)
    result, sizes, collectives = run_sharded(gradient_of(operation.on("cuda"), 0), inputs, make_mesh(kind), P("data"))
    assert_close(result, expected(operation, inputs, 0))
    assert (sizes, collectives) == ({2}, {"all-reduce"})


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_the_gradients_of_shared_weights_are_summed(operation, kind):
    inputs = operation.inputs(8)
    result, _, _ = run_sharded(gradient_of(operation.on("cuda")), inputs, make_mesh(kind), P("data"))
    assert_close(result, expected(operation, inputs))


def test_shard_map(operation):
    inputs, mesh = operation.inputs(8), make_mesh(AxisType.Explicit)
    mapped = jax.shard_map(operation.on("cuda"), mesh=mesh, in_specs=(P("data"), P()), out_specs=P("data"))
    result, sizes, collectives = run_sharded(gradient_of(mapped), inputs, mesh, P("data"))
    assert_close(result, expected(operation, inputs))
    assert (sizes, collectives) == ({2}, {"all-reduce"})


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
    result, _, _ = run_sharded(gradient_of(mapped), inputs, mesh, P("data"))
    assert_close(result, jax.jit(gradient_of(twice("xla")))(*inputs))


def test_uneven_shards(operation):
    inputs, mesh = operation.inputs(6), make_mesh(AxisType.Auto)

    def function(batched, shared):
        return operation.on("cuda")(jax.lax.with_sharding_constraint(batched, P("data")), shared)

    assert_close(run_sharded(gradient_of(function), inputs, mesh, P())[0], expected(operation, inputs))


def test_sharding_an_axis_that_a_kernel_needs_whole(operation):
    inputs, mesh = operation.inputs(2), make_mesh(AxisType.Auto)

    def function(batched, shared):
        last = [jax.lax.with_sharding_constraint(x, P(*[None] * (np.ndim(x) - 1), "data")) for x in batched]
        return operation.on("cuda")(last, shared)

    assert_close(run_sharded(gradient_of(function), inputs, mesh, P())[0], expected(operation, inputs))
