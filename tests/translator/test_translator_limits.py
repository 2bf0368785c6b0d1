"""A function that the kernels cannot reproduce exactly, or that is too large, runs as jnp and says why."""

import dataclasses
import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import normal, on_cpu, with_gradients
from attention_cases import attention, random_qkv
from operations import assert_close

import oajax
from oajax import reference
from oajax._ops.attention.masking.functions import PairDomain
from oajax._ops.scalar.program import MOST_OPERATIONS, MOST_READS, UntranslatableError

QKV = random_qkv(6, 6, dim=16, dtype="float32")
TABLE = normal(3, (6, 32), scale=0.3)
EXPERTS = (normal(0, (5, 8)), normal(1, (5, 2)), normal(2, (3, 8, 8), scale=0.5), normal(3, (3, 8, 8), scale=0.5))


@pytest.fixture(autouse=True)
def as_users_write_functions():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@jax.custom_vjp
def clip_gradient(x):
    return x


clip_gradient.defvjp(lambda x: (x, None), lambda _, cotangent: (jnp.clip(cotangent, -0.01, 0.01),))


def scored(function, score_of, table, *qkv, **options):
    return function(*qkv, score_fn=functools.partial(score_of, table), precision="highest", **options)


def experts(function, activation, x, weights, up, down, **options):
    indices = np.arange(10).reshape(5, 2) % 3
    return function(x, weights, indices, up, down, activation=activation, precision="highest", **options)


def reason_for_jnp(function, *inputs):
    with oajax.plan_for("sm_89"):
        return next(
            (call.passed_over["kernels"] for call in oajax.explain(function, *inputs) if call.tier == "jnp"), ""
        )


def assert_same_gradients(ours, theirs, inputs):
    cotangent = normal(9, jax.eval_shape(theirs, *inputs).shape)
    assert_close(jax.jit(with_gradients(ours))(inputs, cotangent), on_cpu(with_gradients(theirs), inputs, cotangent))


def prints(t, s, b, n, i, j):
    jax.debug.callback(lambda _: None, s)
    return s


def multiplies_into_int32(t, s, b, n, i, j):
    small = (100 + i - j).astype(np.int8)
    return s + jax.lax.mul(small, small, out_dtype=np.int32) / 1000


UNSERVED = {
    "custom_vjp": (lambda t, s, b, n, i, j: clip_gradient(s), "a custom_vjp"),
    "custom_vjp of a side": (lambda t, s, b, n, i, j: s + clip_gradient(t[j, 0]), "a custom_vjp"),
    "custom_vjp in a branch": (
        lambda t, s, b, n, i, j: s + jax.lax.cond(j > 2, clip_gradient, jnp.sin, t[j, 0]),
        "a custom_vjp",
    ),
    "out_dtype": (multiplies_into_int32, "the primitive mul with out_dtype"),
    "effect": (prints, "the side effect of the primitive debug_callback"),
    "many reads": (lambda t, s, b, n, i, j: s - jnp.square(t[i] - t[j]).sum(), f"limit of {MOST_READS} reads"),
}


@pytest.mark.parametrize(("score_of", "reason"), UNSERVED.values(), ids=UNSERVED)
def test_a_score_that_falls_back(score_of, reason):
    ours, theirs = (functools.partial(scored, module.dot_product_attention, score_of) for module in (oajax, reference))
    assert reason in reason_for_jnp(ours, TABLE, *QKV)
    assert_close(*(on_cpu(with_gradients(function), (TABLE, *QKV), QKV[0]) for function in (ours, theirs)))


def test_a_collective_in_a_score_falls_back():
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2])

    def on_shards(module):
        def attend(*qkv):
            return module.dot_product_attention(*qkv, score_fn=lambda s, b, n, i, j: jax.lax.psum(s, "data"))

        return jax.shard_map(attend, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"))

    assert "the primitive psum" in reason_for_jnp(on_shards(oajax), *QKV)
    q, k, v = QKV
    logits = np.einsum("btnh,bsnh->nts", q, k) / 4
    assert_close(jax.jit(on_shards(oajax))(*QKV), np.einsum("nts,bsnh->btnh", jax.nn.softmax(logits), v))


SERVED = {
    "ties of three values": lambda t, s, b, n, i, j: s * (s + jnp.round(t[j, :3]) + without_value(t[j, :3])).max(),
    "a logit less itself": lambda t, s, b, n, i, j: s + jax.lax.stop_gradient(jnp.sqrt(s - jnp.minimum(s, 9))),
    "no gradient behind floor": lambda t, s, b, n, i, j: s + jnp.floor(jnp.sqrt(jax.nn.relu(s) * 0)),
    "custom_vjp of a whole array": lambda t, s, b, n, i, j: s + clip_gradient(t)[j, n],
}


def without_value(x):
    return x - jax.lax.stop_gradient(x)


@pytest.mark.parametrize("score_of", SERVED.values(), ids=SERVED)
def test_a_score_that_the_kernels_reproduce(score_of):
    ours, theirs = (functools.partial(scored, f, score_of) for f in (attention, reference.dot_product_attention))
    # A scale that is no power of two rounds the logit.
    assert_same_gradients(functools.partial(ours, scale=0.3), functools.partial(theirs, scale=0.3), (TABLE, *QKV))


def test_python_floats_under_x64_count_as_float32():
    def score_of(t, s, b, n, i, j):
        return s + 0.25 * (j - i) + jnp.exp(-0.5 * j) + jnp.where(i > j, 1.0, 0.0) + t[i - j, n]

    ours, theirs = (functools.partial(scored, f, score_of) for f in (attention, reference.dot_product_attention))
    with jax.enable_x64():
        assert_same_gradients(ours, theirs, (TABLE, *QKV))
        in_doubles = functools.partial(scored, oajax.dot_product_attention, score_of)
        assert "float64" in reason_for_jnp(in_doubles, TABLE.astype("f8"), *QKV)


@pytest.mark.skipif(not hasattr(jax.config, "jax_custom_jvp3"), reason="this JAX has no such setting")
def test_the_coming_form_of_custom_derivatives():
    def score_of(t, s, b, n, i, j):
        return jax.nn.softplus(s) + jax.nn.relu(s + t[i - j, n]) + jax.nn.softplus(t[j, n])

    settings = {name: getattr(jax.config, name) for name in ("jax_custom_jvp3", "jax_custom_vjp3")}
    try:
        for name in settings:
            jax.config.update(name, True)
        ours, theirs = (functools.partial(scored, f, score_of) for f in (attention, reference.dot_product_attention))
        assert_same_gradients(ours, theirs, (TABLE, *QKV))
        assert not reason_for_jnp(functools.partial(experts, oajax.moe_experts, lambda h: jax.nn.relu(h)), *EXPERTS)
        assert "a custom_vjp" in reason_for_jnp(functools.partial(experts, oajax.moe_experts, clip_gradient), *EXPERTS)
    finally:
        for name, value in settings.items():
            jax.config.update(name, value)


def reason_for(**functions):
    return reason_for_jnp(functools.partial(oajax.dot_product_attention, **functions), *QKV)


def test_both_sides_of_each_limit():
    def chain(count):
        """i, j and their product come first, and the comparison last."""
        return lambda b, n, i, j: functools.reduce(operator.mul, [i] * count, i * j) > j

    def reads(count):
        return lambda s, b, n, i, j: s + (jnp.asarray(TABLE)[j, :count] * s).sum()

    assert not reason_for(mask_fn=chain(MOST_OPERATIONS - 4))
    assert f"limit of {MOST_OPERATIONS} operations" in reason_for(mask_fn=chain(MOST_OPERATIONS - 3))
    assert not reason_for(score_fn=reads(MOST_READS))
    assert f"limit of {MOST_READS} reads" in reason_for(score_fn=reads(MOST_READS + 1))


def test_functions_that_are_deep_or_that_reuse_their_values():
    """A walk that recursed would overflow on these, and one that visited a value twice would never end."""

    def residual(s, b, n, i, j):
        s += jnp.asarray(TABLE)[0, (i - j) % 32]
        for _ in range(40):
            s += 0.1 * jnp.tanh(s)
        return s

    def long_side(b, n, i, j):
        return functools.reduce(lambda x, _: jax.lax.add(x, x), range(1200), n) < i - j

    def chained(b, n, i, j):
        return functools.reduce(operator.or_, [i - j == 3 * step for step in range(600)])

    def nested_sums(s, b, n, i, j):
        return functools.reduce(lambda x, _: x.sum(0), range(6), jnp.sin(jnp.broadcast_to(s, (32,) * 6)))

    assert not reason_for(score_fn=residual)
    assert not reason_for(mask_fn=long_side)
    assert f"limit of {MOST_OPERATIONS} operations" in reason_for(mask_fn=chained)
    with pytest.raises(UntranslatableError, match="limit"):
        pairs = PairDomain(QKV[0], 6, 0)
        pairs.translate(pairs.check("score_fn", nested_sums))


@pytest.mark.parametrize(
    ("activation", "reason"),
    [(clip_gradient, "a custom_vjp"), (lambda h: h * jnp.arange(2.0)[(h > 0).astype(int)], "an array that it indexes")],
)
def test_an_activation_that_falls_back(activation, reason):
    ours, theirs = (functools.partial(experts, module.moe_experts, activation) for module in (oajax, reference))
    assert reason in reason_for_jnp(ours, *EXPERTS)
    assert_close(*(on_cpu(with_gradients(function), EXPERTS, EXPERTS[0]) for function in (ours, theirs)))


@pytest.mark.parametrize("implementation", ["cuda", "xla"])
def test_an_activation_is_traced_again_at_each_call(implementation):
    @dataclasses.dataclass
    class Swish:
        """It cannot be hashed."""

        beta: float

        def __call__(self, h):
            return h * jax.nn.sigmoid(self.beta * h)

    swish = Swish(1.0)
    activations = [swish, lambda h: swish(h)]
    for swish.beta in (1.0, 3.0):
        expected = experts(reference.moe_experts, Swish(swish.beta), *EXPERTS)
        for activation in activations:
            assert_close(experts(oajax.moe_experts, activation, *EXPERTS, implementation=implementation), expected)
