"""Attention with the length of its queries on an Explicit axis."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import normal, on_cpu
from jax import P
from jax.sharding import AxisType
from meshes import make_mesh, place, run_on_shards
from operations import assert_close, gradient_of

import oajax
from oajax import reference

pytestmark = pytest.mark.usefixtures("host_executor")
BY_LENGTH = P("data", "model")


@pytest.fixture
def mesh():
    return make_mesh(AxisType.Explicit, AxisType.Explicit)


def random_qkv(length, dtype="float32"):
    return [normal(seed, (2, length, heads, 16), dtype) for seed, heads in enumerate((4, 2, 2))]


def with_every_option(attention, **options):
    def function(qkv, learned):
        bias, sinks, table = learned
        length = bias.shape[-1]
        out, lse = attention(
            *qkv,
            bias,
            np.random.default_rng(0).random((length, length)) < 0.9,
            is_causal=True,
            query_offset=np.int32([0, 3]),
            local_window_size=(20, None),
            query_seq_lengths=np.int32([length - 3, 5]),
            segment_ids=np.arange(length) // 19,
            sinks=sinks,
            softcap=4.0,
            mask_fn=lambda b, n, i, j: (i + b + n) % 7 != j % 7,
            score_fn=lambda logit, b, n, i, j: logit + table[n, jnp.clip(i - j, 0, 6)],
            dropout_rate=0.25,
            dropout_rng=jax.random.key(0),
            precision="highest",
            **options,
        )
        return out + lse[..., None]

    return function


@pytest.mark.parametrize(("implementation", "length"), [("cuda", 32), (None, 32), (None, 24)])
def test_every_option(mesh, implementation, length):
    """Dropout needs shards of a multiple of 16 queries, and gathers others."""
    inputs = random_qkv(length), [normal(3, (length, length)), normal(4, (4,)), normal(5, (4, 7))]
    ours = gradient_of(with_every_option(oajax.attention_with_lse, implementation=implementation))
    result, _ = run_on_shards(ours, inputs, mesh, (BY_LENGTH, P()))
    assert_close(result, on_cpu(gradient_of(with_every_option(reference.attention_with_lse)), *inputs))


def test_only_keys_and_values_are_gathered_and_the_bits_are_those_of_one_device(mesh):
    attend = functools.partial(oajax.dot_product_attention, is_causal=True, implementation="cuda")
    attend = oajax.batch_invariant()(functools.partial(attend, segment_ids=np.arange(200) // 77))
    qkv = random_qkv(200, "float16")
    out, traffic = run_on_shards(attend, qkv, mesh, [BY_LENGTH] * 3)
    np.testing.assert_array_equal(out, on_cpu(attend, *qkv))
    assert out.sharding.spec[:2] == tuple(BY_LENGTH)
    assert traffic == {"all-gather": qkv[1].nbytes}


def test_tangents_and_second_derivatives(mesh):
    def derivatives(attention):
        attend = functools.partial(attention, is_causal=True, precision="highest")
        return lambda *qkv: (jax.jvp(attend, qkv, qkv), jax.jvp(gradient_of(attend, range(3)), qkv, qkv))

    ours = derivatives(functools.partial(oajax.dot_product_attention, implementation="cuda"))
    result, _ = run_on_shards(ours, random_qkv(12), mesh, [P(None, "data", "model"), P(), P(None, "data")])
    assert_close(result, on_cpu(derivatives(reference.dot_product_attention), *random_qkv(12)))


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_an_eager_call(mesh, implementation):
    out = oajax.dot_product_attention(
        *place(random_qkv(12), mesh, BY_LENGTH), is_causal=True, implementation=implementation
    )
    assert_close(out, on_cpu(functools.partial(reference.dot_product_attention, is_causal=True), *random_qkv(12)))
