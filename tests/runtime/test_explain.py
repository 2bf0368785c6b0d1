"""`oajax.explain`, and through it the choice of tiers."""

import functools
import re

import host
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import with_gradients
from jax import P
from mamba3_cases import random_inputs
from operations import OPERATIONS, gradient_of

import oajax
import oajax.flax
from oajax._runtime import compiler
from oajax._runtime.architecture import Architecture
from oajax._runtime.target import Target


def floats(*shape, dtype="bfloat16", **options):
    return jax.ShapeDtypeStruct(shape, dtype, **options)


def attention(queries=200, dim=64, dtype="bfloat16", **options):
    x = floats(2, 200, 4, dim, dtype=dtype)
    return functools.partial(oajax.dot_product_attention, floats(2, queries, 4, dim, dtype=dtype), x, x, **options)


def mamba3(**sizes):
    return functools.partial(oajax.mamba3_mimo, **random_inputs(20, **{"state": 128, "dim": 64, "angles": 32} | sizes))


def ragged_dot(width):
    return functools.partial(oajax.ragged_dot, floats(300, 64), floats(3, 64, width), np.ones(3, int))


def explain(call):
    return oajax.explain(call.func, *call.args, **call.keywords)


LONG_SOFTMAX = functools.partial(oajax.softmax, floats(4, 131072))


@pytest.mark.usefixtures("hopper_tier")
@pytest.mark.parametrize(
    ("call", "tier", "passed_over"),
    [
        (attention(is_causal=True), "hopper", {}),
        (attention(scale=np.ones(())), "hopper", {}),
        (attention(dtype="float32"), "portable", {"hopper": "float32 only in long calls"}),
        (attention(dim=36), "portable", {"hopper": "multiples of 8, got H = 36"}),
        (attention(queries=1), "hopper", {}),
        (attention(dim=264), "jnp", {"kernels": "head dims up to 256"}),
        (attention(dim=264, implementation="cuda"), "error", {"kernels": "head dims up to 256"}),
        (attention(implementation="xla"), "jnp", {"kernels": 'implementation="xla"'}),
        (attention(queries=0), "jnp", {"kernels": "nothing to compute"}),
        (mamba3(), "hopper", {}),
        (mamba3(rank=3), "portable", {"hopper": "R to be 1 or 2 or 4, got 3"}),
        (mamba3(dtype="float16"), "portable", {"hopper": "dtype to be bfloat16, got float16"}),
        (ragged_dot(64), "hopper", {}),
        (ragged_dot(60), "portable", {"hopper": "multiples of 8, got 60"}),
        (LONG_SOFTMAX, "cluster", {}),
        (functools.partial(oajax.softmax, floats(4, 100)), "portable", {}),
    ],
)
@pytest.mark.usefixtures("large_attention")
def test_the_tier_and_the_reasons_on_hopper(call, tier, passed_over):
    (explained,) = explain(call)
    assert (explained.tier, explained.passed_over.keys()) == (tier, passed_over.keys())
    assert all(reason in explained.passed_over[choice] for choice, reason in passed_over.items())
    assert bool(explained.kernels) == (tier not in ("jnp", "error"))


@pytest.mark.parametrize(
    ("architecture", "call", "passed_over"),
    [
        ("sm_86", attention(), {"hopper": "sm_86 has no TMA or wgmma"}),
        ("sm_89", LONG_SOFTMAX, {"cluster": "sm_89 has no clusters"}),
        ("sm_100", mamba3(), {"hopper": "sm_100 has no wgmma"}),
        ("sm_100", LONG_SOFTMAX, {"cluster": "these kernels have not been tested on sm_100"}),
        ("sm_121", LONG_SOFTMAX, {"cluster": "these kernels have not been tested on sm_121"}),
    ],
)
def test_other_architectures_get_the_portable_tier(architecture, call, passed_over):
    with oajax.plan_for(architecture):
        (explained,) = explain(call)
    assert (explained.tier, explained.passed_over) == ("portable", passed_over)


@pytest.mark.parametrize(
    ("planned", "card", "runs"), [(90, 89, False), (90, 100, False), (100, 89, True), (89, 90, True)]
)
def test_which_card_runs_another_architectures_plans(planned, card, runs):
    assert (Target(None, Architecture(planned), Architecture(card)).obstacle() is None) == runs


@pytest.mark.usefixtures("hopper_tier")
@pytest.mark.usefixtures("large_attention")
def test_the_report_of_a_gradient_needs_no_compiler(monkeypatch):
    monkeypatch.delattr(compiler, "run_nvrtc")
    x = floats(2, 200, 4, 64)
    assert str(oajax.explain(with_gradients(oajax.dot_product_attention), (x, x, x), x)).splitlines() == [
        "dot_product_attention(bfloat16[2,200,4,64], bfloat16[2,200,4,64], bfloat16[2,200,4,64]): hopper",
        "  runs oajax_attention_hopper_forward",
        "dot_product_attention's gradient(bfloat16[2,200,4,64], bfloat16[2,200,4,64], bfloat16[2,200,4,64]): hopper",
        "  runs oajax_attention_backward_preprocess",
        "  runs oajax_attention_hopper_backward",
    ]
    assert str(oajax.explain(jnp.sin, x)) == "no oajax calls"


@pytest.mark.usefixtures("portable_tier", "host_executor")
@pytest.mark.parametrize("name", OPERATIONS)
def test_it_lists_what_lowering_launches(name):
    function = gradient_of(OPERATIONS[name].on("cuda"), argnums=0)
    inputs = jax.device_put(OPERATIONS[name].inputs(2), jax.devices("cpu")[0])
    lowered = jax.jit(function).lower(*inputs).as_text()
    explained = oajax.explain(function, *inputs)
    assert len(explained) == lowered.count(host.TARGET)
    assert {kernel for call in explained for kernel in call.kernels} == set(
        re.findall(r"(oajax_\w+)\\00entry", lowered)
    )


@pytest.mark.usefixtures("portable_tier")
@pytest.mark.parametrize("name", OPERATIONS)
def test_calls_on_jnp_are_listed_even_in_a_cached_trace(name):
    function, inputs = jax.jit(OPERATIONS[name].on("xla")), OPERATIONS[name].inputs(2)
    before = str(function.trace(*inputs).jaxpr)
    explained = oajax.explain(jax.grad(lambda *xs: function(*xs).sum()), *inputs)
    assert [call.tier for call in explained] == ["jnp"] * (4 if name == "experts" else 1)
    assert str(function.trace(*inputs).jaxpr) == before


@pytest.mark.usefixtures("portable_tier")
def test_calls_inside_transformations_and_on_shards():
    mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu"))

    def model(x):
        oajax.log_softmax(x)  # Nothing needs it.
        x = jax.lax.scan(jax.checkpoint(lambda x, _: (oajax.softmax(x), None)), x, length=3)[0]
        return jax.shard_map(jax.vmap(oajax.masked_softmax), mesh=mesh, out_specs=P("data"))(x)

    explained = oajax.explain(model, floats(8, 3, 5, sharding=jax.NamedSharding(mesh, P("data"))))
    assert [(call.operation, call.operands) for call in explained] == [
        ("softmax", ("bfloat16[2,3,5]",)),
        ("masked_softmax", ("bfloat16[2,3,5]",)),
    ]


def test_flaxs_own_attention_is_listed():
    x = floats(2, 9, 2, 8)
    with pytest.warns(oajax.FallbackWarning), jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        (explained,) = oajax.explain(oajax.flax.attention_fn, x, x, x, einsum_dot_general=jax.lax.dot_general)
    assert (explained.tier, explained.passed_over) == (
        "jnp",
        {"kernels": "einsum_dot_general needs Flax's own attention"},
    )


def test_without_a_plan_it_describes_this_machine():
    (explained,) = explain(LONG_SOFTMAX)
    assert (explained.tier == "jnp") == (oajax.status().implementation == "xla")
    assert explained.kernels or "oajax.plan_for" in explained.passed_over["kernels"]
