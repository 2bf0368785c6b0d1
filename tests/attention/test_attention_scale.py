"""A traced scale runs on the kernels of a static one, gives its bits, and has a gradient."""

import functools

import jax
import numpy as np
import pytest
from accuracy import cotangent_like, with_gradients
from attention_cases import attention, attention_with_lse, check_attention, random_qkv, with_shared_parts

import oajax

pytestmark = pytest.mark.usefixtures("large_attention")


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"queries": 140, "keys": 270, "dim": 128}, {"is_causal": True, "query_offset": 130}),
        ({"queries": 3, "keys": 700, "dim": 64}, {}),
        ({"queries": 70, "keys": 70, "dim": 32}, {"softcap": 5.0}),
    ],
    ids=["causal", "split keys", "soft cap"],
)
@pytest.mark.usefixtures("each_tier")
def test_a_traced_scale_has_the_bits_of_the_same_float(sizes, options):
    qkv = random_qkv(**sizes, heads=1, batch=())

    def run(scale):
        function = functools.partial(attention_with_lse, scale=scale, **options)
        return with_gradients(function)(qkv, jax.tree.map(cotangent_like, jax.eval_shape(function, *qkv)))

    traced = jax.jit(run)
    for scale in (0.11, -0.11, 0.0):
        jax.tree.map(np.testing.assert_array_equal, traced(scale), jax.jit(run, static_argnums=0)(scale))


@pytest.mark.parametrize(("dim", "dtype"), [(24, "bfloat16"), (64, "float16"), (128, "bfloat16"), (192, "bfloat16")])
@pytest.mark.usefixtures("each_tier")
def test_the_gradient_of_a_scale_of_either_sign(dim, dtype):
    qkv = with_shared_parts(*random_qkv(140, 520, 2, 1, dim, batch=(1,), dtype=dtype), key_part=3)
    lengths = {"query_seq_lengths": np.array([133]), "key_value_seq_lengths": np.array([500])}
    qkv[0][:, 133:] = np.nan
    check_attention(qkv, {"scale": np.float32(-0.1 if dim % 64 else 0.1)}, **lengths)


@pytest.mark.parametrize("power", [-65, -63, 63, 65])
@pytest.mark.usefixtures("hopper_tier")
def test_both_sides_of_an_extreme_scale(power):
    q, k, v = random_qkv(70, 70, 1, batch=())
    smaller = 2.0 ** (-power // 2 - 1)
    qkv = (q.astype("f4") * smaller).astype(q.dtype), (k.astype("f4") * smaller).astype(k.dtype), v
    check_attention(qkv, {"scale": np.float32(2.0**power)}, with_lse=True, is_causal=True)


@pytest.mark.usefixtures("hopper_tier")
def test_a_learned_scale_runs_on_hopper():
    qkv = random_qkv(300, 300, dim=128)
    gradient = jax.grad(lambda scale: attention(*qkv, scale=scale).astype("f4").sum())
    assert [call.tier for call in oajax.explain(gradient, np.float32(0.1))] == ["hopper", "hopper"]
