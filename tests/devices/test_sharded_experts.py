"""`moe_experts` with its experts, or only its tokens, on several devices."""

import functools

import jax
import numpy as np
import pytest
from accuracy import assert_accurate, normal, on_cpu
from jax import P
from jax.sharding import AxisType
from meshes import make_mesh, place, run_on_shards
from operations import assert_close, gradient_of

import oajax
from oajax import reference

pytestmark = pytest.mark.usefixtures("host_executor")
EXPERTS, WIDTH, HIDDEN = 4, 16, 64
BOTH = ("data", "model")


def layer_inputs(tokens, dtype="float32"):
    """Some routes are out of range, and most go to the last expert."""
    shapes = [(EXPERTS, WIDTH, 2 * HIDDEN), (EXPERTS, HIDDEN, WIDTH), (EXPERTS, 2 * HIDDEN), (EXPERTS, WIDTH)]
    experts = [normal(seed, shape, dtype, 0.2) for seed, shape in enumerate(shapes, 2)]
    indices = np.random.default_rng(0).choice(np.int32([-(2**31), -1, 0, 1, 2, 3, 3, 3, 3, 4]), (*tokens, 3))
    return [normal(0, (*tokens, WIDTH), dtype), normal(1, (*tokens, 3))], experts, indices


def layer_of(function, **options):
    def layer(tokens, experts, indices):
        return function(*tokens, indices, *experts[:2], up_bias=experts[2], down_bias=experts[3], **options)

    return layer


@pytest.mark.parametrize(
    ("implementation", "tokens", "of_tokens", "of_experts"),
    [
        ("cuda", (12,), P(BOTH), "model"),
        ("cuda", (6,), P("model"), BOTH),
        (None, (2, 3), P("data"), "model"),
        (None, (4, 2), P("model", "data"), BOTH),
        (None, (), P(), BOTH),
        ("xla", (12,), P("data"), "data"),
    ],
    ids=str,
)
def test_sharded_experts_stay_where_they_are(implementation, tokens, of_tokens, of_experts):
    def derivatives(layer):
        def run(*floats, indices):
            return gradient_of(layer)(*floats, indices), jax.jvp(lambda *xs: layer(*xs, indices), floats, floats)

        return lambda tokens, experts, indices: run(tokens, experts, indices=indices)

    inputs, mesh = layer_inputs(tokens), make_mesh(AxisType.Explicit, AxisType.Explicit)
    ours = derivatives(layer_of(oajax.moe_experts, precision="highest", implementation=implementation))
    result, traffic = run_on_shards(ours, inputs, mesh, (of_tokens, P(of_experts), P()))
    assert_close(result, on_cpu(derivatives(layer_of(reference.moe_experts)), *inputs))
    assert result[1][0].sharding.spec[: len(of_tokens)] == tuple(of_tokens)
    assert traffic["all-gather"] < inputs[1][1].nbytes / 4


def test_bfloat16_is_accurate_and_a_tokens_bits_do_not_depend_on_the_batch():
    (tokens, experts, indices), mesh = layer_inputs((128,), "bfloat16"), make_mesh(AxisType.Explicit)
    layer = oajax.batch_invariant()(layer_of(oajax.moe_experts, implementation="cuda"))

    def ours(*inputs):
        return jax.reshard(layer(*inputs, indices), jax.NamedSharding(mesh, P()))

    theirs = functools.partial(layer_of(reference.moe_experts), indices=indices)
    (y, _), _ = assert_accurate(ours, theirs, place((tokens, experts), mesh, P("data")))
    few = [x[77:80] for x in tokens], experts, indices[77:80]
    np.testing.assert_array_equal(run_on_shards(layer, few, mesh, (P(), P("data"), P()))[0], y[77:80])
    oajax.check_invariant(layer, *place(few, mesh, (P(), P("data"), P())))


@pytest.mark.parametrize("block", [(16, 16), (3, 16, 16)], ids=str)
def test_eight_bit_experts(block):
    tokens, experts, indices = layer_inputs((4,))
    experts[:2] = (
        oajax.quantize(x * 4.0 ** -np.arange(EXPERTS, dtype="f4")[:, None, None], block) for x in experts[:2]
    )
    layer, mesh = layer_of(oajax.moe_experts), make_mesh(AxisType.Explicit, AxisType.Explicit)
    result, _ = run_on_shards(layer, (tokens, experts, indices), mesh, (P(), P("model"), P()))
    assert_close(result, on_cpu(layer, tokens, experts, indices))


@pytest.mark.parametrize(("tokens", "of_tokens"), [((12,), P(BOTH)), ((4, 3), P("model")), ((2, 6), P(*BOTH))], ids=str)
def test_tokens_stay_where_they_are_on_an_auto_mesh(tokens, of_tokens):
    inputs, mesh = layer_inputs(tokens), make_mesh(AxisType.Auto, AxisType.Auto)
    ours = gradient_of(layer_of(oajax.moe_experts, precision="highest", implementation="cuda"))
    result, traffic = run_on_shards(ours, inputs, mesh, (of_tokens, P(), of_tokens))
    assert_close(result, on_cpu(gradient_of(layer_of(reference.moe_experts)), *inputs))
    assert set(traffic) == {"all-reduce"}


def test_no_tokens():
    inputs, mesh = layer_inputs((0,)), make_mesh(AxisType.Explicit)
    (_, (_, of_experts)), _ = run_on_shards(gradient_of(layer_of(oajax.moe_experts)), inputs, mesh, P("data"))
    assert not any(map(np.any, of_experts))
    y = jax.eval_shape(layer_of(oajax.moe_experts), *place(inputs, mesh, P("data")))
    assert y.sharding.spec == P("data", None)


def test_vmap_over_a_sharded_axis():
    (tokens, experts, indices), mesh = layer_inputs((2, 6)), make_mesh(AxisType.Explicit, AxisType.Explicit)

    def mapped(function):
        return gradient_of(jax.vmap(layer_of(function, precision="highest"), (0, None, 0)))

    specs = P(*BOTH), P("model"), P(*BOTH)
    result, _ = run_on_shards(mapped(oajax.moe_experts), (tokens, experts, indices), mesh, specs)
    assert_close(result, on_cpu(mapped(reference.moe_experts), tokens, experts, indices))
