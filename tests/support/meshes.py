"""Runs a function on four CPU devices."""

import collections
import math
import re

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


def traffic(compiled):
    """For each kind of collective, the bytes of its results on one device. A loop counts for all its steps."""
    bodies = dict(re.findall(r"^(ENTRY|%\S+) [^\n]*\{\n(.*?)^\}", compiled.as_text(), re.MULTILINE | re.DOTALL))
    kinds = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"

    def of(name):
        found = collections.Counter()
        for results, kind in re.findall(rf" = (.*?) ({kinds})(?:-done)?\(", bodies[name]):
            for bits, shape in re.findall(r"[a-z](\d+)\[([\d,]*)\]", results.replace("pred", "u8")):
                found[kind] += int(bits) // 8 * math.prod(map(int, re.findall(r"\d+", shape)))
        for inner, rest in re.findall(r" (?:body|calls|to_apply)=(%[\w.-]+)(.*)", bodies[name]):
            steps = re.search(r'known_trip_count":\{"n":"(\d+)', rest)
            found.update({kind: size * (int(steps[1]) if steps else 1) for kind, size in of(inner).items()})
        return found

    return dict(of("ENTRY"))


def run_on_shards(function, inputs, mesh, specs):
    """The result, still sharded, and the traffic."""
    placed = place(inputs, mesh, specs)
    with jax.set_mesh(mesh):
        compiled = jax.jit(function).lower(*placed).compile()
    return compiled(*placed), traffic(compiled)
