"""Runs a function on four CPU devices."""

import host
import jax
import pytest
from jax import NamedSharding
from jax.sharding import AxisType
from operations import collectives_in

each_kind = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)


def make_mesh(*kinds):
    shape, names = ((4,), ("data",)) if len(kinds) == 1 else ((2, 2), ("data", "model"))
    return jax.make_mesh(shape, names, kinds, devices=jax.devices("cpu"))


def place(inputs, mesh, specs):
    return jax.tree.map(lambda spec, x: jax.device_put(x, NamedSharding(mesh, spec)), specs, inputs)


def run_sharded(function, inputs, mesh, specs):
    """The result, the shapes that the handler got, and the collectives in the program."""
    placed = place(inputs, mesh, specs)
    with jax.set_mesh(mesh):
        compiled = jax.jit(function).lower(*placed).compile()
        host.take_calls()
        result = jax.device_get(compiled(*placed))
    return result, host.take_calls(), collectives_in(compiled)
