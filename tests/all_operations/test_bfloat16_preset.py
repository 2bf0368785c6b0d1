"""The preset BF16_BF16_F32 runs float32 operands on the bfloat16 kernels, and touches nothing else."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import accuracy_check, normal
from flax import nnx
from mamba3_cases import random_inputs
from paged_cases import random_call

import oajax
import oajax.flax
from oajax import reference

PRESET = "BF16_BF16_F32"
ROWS = 128
INDICES = np.stack([np.arange(ROWS) % 2, 1 - np.arange(ROWS) % 2], 1).astype("i4")
X = normal(0, (ROWS, 64))
WEIGHT = normal(1, (64, 128), scale=0.125)
QKV = tuple(normal(seed, (1, ROWS, 2, 64)) for seed in range(3))

# Each takes the module that holds the operation.
OPERATIONS = {
    "attention": (lambda of, *qkv, **options: of.attention_with_lse(*qkv, is_causal=True, **options), QKV),
    "mamba3": (
        lambda of, inputs, **options: of.mamba3_mimo(**inputs, **options),
        (random_inputs(64, batch=(), state=128, dim=64, angles=32, dtype="float32"),),
    ),
    "linear": (lambda of, *factors, **options: of.linear(*factors, **options), (X, WEIGHT)),
    "ragged_dot": (
        lambda of, *factors, **options: of.ragged_dot(*factors, np.int32([100, 156]), **options),
        (normal(0, (2 * ROWS, 64)), normal(1, (2, 64, 64))),
    ),
    "experts": (
        lambda of, x, weights, *matrices, **options: of.moe_experts(x, weights, INDICES, *matrices, **options),
        (X, normal(2, (ROWS, 2)), normal(3, (2, 64, 128), scale=0.125), normal(4, (2, 64, 64), scale=0.125)),
    ),
    "head": (
        lambda of, *factors, **options: of.linear_cross_entropy(*factors, np.arange(ROWS, dtype="i4") - 1, **options),
        (X, WEIGHT),
    ),
}
each_operation = pytest.mark.parametrize("name", OPERATIONS)


def operation(name, module=oajax, **options):
    function, inputs = OPERATIONS[name]
    return functools.partial(function, module, **options), inputs


def with_gradient(function):
    def run(*inputs):
        out, pull = jax.vjp(function, *inputs)
        return out, pull(out)

    return run


def program_of(function, *inputs):
    """As jnp, which holds no kernel and warns of no fallback."""
    return jax.jit(function).trace(*inputs).lower(lowering_platforms=("cpu",)).as_text()


def tiers(function, *inputs):
    return {call.tier for call in oajax.explain(function, *inputs)}


@pytest.mark.parametrize("name", ["linear", "ragged_dot", "head"])
@pytest.mark.usefixtures("hopper_tier", "large_attention")
def test_only_the_factors_are_rounded(name):
    ours, inputs = operation(name, precision=jax.lax.DotAlgorithmPreset.BF16_BF16_F32, implementation="cuda")
    exact, _ = operation(name, reference, precision=PRESET)
    accuracy_check(ours, exact, bfloat16=True)(inputs)


@pytest.mark.parametrize("name", ["attention", "mamba3", "experts"])
@pytest.mark.usefixtures("hopper_tier", "large_attention")
def test_it_is_as_accurate_as_jnp_on_rounded_operands(name):
    ours, inputs = operation(name, precision=PRESET, implementation="cuda")
    exact, _ = operation(name, reference, precision=PRESET)
    in_jnp, _ = operation(name, implementation="xla")

    def plain(*inputs):
        if name == "mamba3":
            narrow = [inputs[0] | {field: inputs[0][field].astype(jnp.bfloat16) for field in "qkvz"}]
        else:
            narrow = [x if x.shape == INDICES.shape else x.astype(jnp.bfloat16) for x in inputs]
        return jax.tree.map(lambda x: x.astype(jnp.float32), in_jnp(*narrow))

    accuracy_check(ours, exact, plain=plain)(inputs)


@each_operation
@pytest.mark.usefixtures("hopper_tier", "large_attention")
def test_the_context_gives_the_kernels_of_bfloat16(name):
    function, inputs = operation(name)
    jitted = jax.jit(with_gradient(function))
    with oajax.batch_invariant(name == "head"):  # Its products are XLA's otherwise.
        assert "hopper" not in tiers(jitted, *inputs)
        with jax.default_matmul_precision(PRESET):
            assert "hopper" in tiers(jitted, *inputs)
        assert "hopper" not in tiers(jitted, *inputs)


@each_operation
def test_every_transformation_gives_float32(name):
    function, inputs = operation(name, precision=PRESET)

    def loss(*inputs):
        return jnp.sin(jax.tree.leaves(function(*inputs))[0]).sum()

    def transformed(*inputs):
        second = jax.grad(lambda *inputs: jax.tree.leaves(jax.grad(loss)(*inputs))[0].sum(), range(len(inputs)))
        mapped = jax.vmap(function)(*jax.tree.map(lambda x: x[None], inputs))
        return jax.jvp(function, inputs, inputs), mapped, second(*inputs)

    assert {x.dtype.name for x in jax.tree.leaves(jax.eval_shape(transformed, *inputs))} == {"float32"}


@each_operation
def test_the_jnp_form_takes_it(name):
    function, inputs = operation(name, implementation="xla")
    got, wanted = (jax.jit(functools.partial(function, precision=x))(*inputs) for x in (PRESET, "highest"))
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        assert x.dtype == y.dtype and 0 < np.abs(x - y).max() < 0.03 * np.abs(y).max()


@each_operation
@pytest.mark.parametrize(("module", "dtype"), [(oajax, "float16"), (oajax, "float64"), (reference, "float64")])
def test_other_dtypes_keep_their_program(name, module, dtype):
    function, inputs = operation(name, module)
    inputs = jax.tree.map(lambda x: x.astype(dtype), inputs)
    with jax.enable_x64():
        plain = program_of(function, *inputs)
        with jax.default_matmul_precision(PRESET):
            assert program_of(function, *inputs) == plain


@each_operation
def test_the_backward_pass_follows_the_forward_pass_and_not_its_own_context(name):
    function, inputs = operation(name)

    def program(forward, backward):
        def run(*inputs):
            with jax.default_matmul_precision(forward):
                out, pull = jax.vjp(function, *inputs)
            with jax.default_matmul_precision(backward):
                return pull(out)

        return program_of(run, *inputs)

    unrounded = program(None, PRESET)
    assert "bf16" not in unrounded and PRESET not in unrounded
    assert "bf16" in program(PRESET, None)


@pytest.mark.usefixtures("hopper_tier", "large_attention")
def test_what_few_rows_read_is_not_copied():
    (query, key, value), (_, weights, up, down) = QKV, OPERATIONS["experts"][1]
    stored = {
        lambda: oajax.dot_product_attention(query[:, :1], key, value): "portable",
        lambda: oajax.ragged_dot(X[:4], up, np.int32([2, 2])): "hopper",
        lambda: oajax.moe_experts(X[:1], weights[:1], INDICES[:1], up, down): "hopper",
        lambda: oajax.paged_attention(*random_call([300], queries=ROWS, dtype="float32")): "portable",
    }
    with jax.default_matmul_precision(PRESET):
        for function, invariant_tier in stored.items():
            assert tiers(function) == {"portable"}
            with oajax.batch_invariant():
                assert invariant_tier in tiers(function)
        assert tiers(oajax.linear, X[:1], WEIGHT) == {"hopper"}
        assert tiers(oajax.linear, X, WEIGHT.astype(jnp.bfloat16)) == {"hopper"}
        assert tiers(oajax.linear, X, WEIGHT.astype("float16")) == {"portable"}


@pytest.mark.usefixtures("hopper_tier", "large_attention")
def test_batch_invariance_holds():
    (query, key, value), labels, options = QKV, np.arange(ROWS, dtype="i4"), {"implementation": "cuda"}
    with jax.default_matmul_precision(PRESET), oajax.batch_invariant():
        whole = oajax.dot_product_attention(*QKV, is_causal=True, **options)
        pools = (x.reshape(8, 16, 2, 64) for x in (key, value))
        step = oajax.paged_attention(query[:, -1:], *pools, labels[None, :8], np.int32([ROWS]), **options)
        np.testing.assert_array_equal(step, whole[:, -1:])
        losses = oajax.softmax_cross_entropy(oajax.linear(X, WEIGHT, **options), labels, **options)
        np.testing.assert_array_equal(oajax.linear_cross_entropy(X[:2], WEIGHT, labels[:2], **options), losses[:2])


@pytest.mark.usefixtures("hopper_tier", "large_attention")
def test_the_ring_rounds():
    mesh = jax.make_mesh((2,), ("ring",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2])
    ring = functools.partial(oajax.ring_attention, axis_name="ring", precision=PRESET)
    run = with_gradient(jax.shard_map(ring, mesh=mesh, in_specs=jax.P(None, "ring"), out_specs=jax.P(None, "ring")))
    inputs = [jax.ShapeDtypeStruct((1, 4096, 2, 64), "float32")] * 3
    assert tiers(run, *inputs) == {"hopper"}
    assert {x.dtype.name for x in jax.tree.leaves(jax.eval_shape(run, *inputs))} == {"float32"}


@pytest.mark.usefixtures("hopper_tier", "large_attention")
def test_the_flax_layers_follow_the_context_but_the_router_does_not():
    rngs, x = nnx.Rngs(0), jax.ShapeDtypeStruct((1, ROWS, 64), "float32")
    layers = nnx.eval_shape(
        lambda rngs: (
            oajax.flax.MoE(64, 64, 2, 2, rngs=rngs),
            oajax.flax.Mamba3(64, rngs=rngs),
            nnx.MultiHeadAttention(1, 64, decode=False, attention_fn=oajax.flax.attention_fn, rngs=rngs),
            oajax.flax.Mamba3(64, dtype="float16", rngs=rngs),
        ),
        rngs,
    )
    with jax.default_matmul_precision(PRESET), jax.numpy_rank_promotion("allow"):
        for layer in layers[:3]:
            assert "hopper" in tiers(lambda layer, x: layer(x), layer, x)
        assert "bf16" not in program_of(lambda layer, x: layer(x), layers[3], x)
        for is_invariant in (False, True):
            with oajax.batch_invariant(is_invariant):
                assert "bf16" not in program_of(oajax.flax.MoE.route, layers[0], x)


@pytest.mark.parametrize(
    ("precision", "is_accurate"),
    [
        ("BF16_BF16_F32_X3", True),
        ("TF32_TF32_F32_X3", True),
        ("float32", True),
        ("TF32_TF32_F32", False),
        ("high", False),
    ],
)
def test_a_precision_with_more_digits_than_tf32_gets_them(precision, is_accurate):
    x, weight = normal(0, (16, 64)), normal(1, (64, 16))
    error = abs(np.asarray(oajax.linear(x, weight, precision, implementation="cuda")) - x.astype("f8") @ weight).max()
    assert (error < 1e-4) == is_accurate
