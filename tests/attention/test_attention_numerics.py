"""Inputs like those of trained models, caches and scaled losses, on both tiers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import in_float64, normal, on_cpu, with_gradients
from attention_cases import attention, check_attention, random_qkv, with_shared_parts

import oajax
from oajax import reference

pytestmark = pytest.mark.usefixtures("each_tier")


@pytest.mark.parametrize(("dtype", "dim"), [("bfloat16", 64), ("bfloat16", 256), ("float16", 128), ("float32", 64)])
@pytest.mark.usefixtures("large_attention")
def test_keys_that_share_a_large_part(dtype, dim):
    q, k, v = random_qkv(128, 128, dim=dim, batch=(1,), dtype=dtype)
    check_attention(with_shared_parts(q * q.dtype.type(4), k, v), is_causal=True)


@pytest.mark.parametrize("key_part", [0, 30])
def test_values_that_share_a_large_part_under_even_weights(key_part):
    """The rounding of such an output is large beside the differences that make the gradient.

    What is left in dq is one error for each row times its anchor key, so its largest value varies much more than jnp's.
    """
    qkv = with_shared_parts(*random_qkv(70, 1100, 1, dim=64, batch=()), key_part=key_part)
    cotangent, exact = normal(3, qkv[0].shape, "bfloat16"), with_gradients(reference.dot_product_attention)
    results = (
        with_gradients(attention)(qkv, cotangent),
        on_cpu(exact, qkv, cotangent),
        in_float64(exact, qkv, cotangent),
    )
    for ours, plain, truth in zip(*map(jax.tree.leaves, results), strict=True):
        assert np.linalg.norm(np.asarray(ours, "f8") - truth) < 2 * np.linalg.norm(plain.astype("f8") - truth)


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.usefixtures("large_attention")
def test_shared_parts_where_a_row_does_not_sum_to_zero(dim):
    q, k, v = random_qkv(130, 200, 2, 1, dim, batch=())
    check_attention(with_shared_parts(q, k, v), {"sinks": normal(3, (2,))}, with_lse=True, softcap=50.0)


@pytest.mark.parametrize("softcap", [0.5, 6.0, 1e6])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.usefixtures("large_attention")
def test_logits_far_below_the_cap_and_far_above(dtype, softcap):
    q, k, v = random_qkv(130, 200, 1, dim=128, batch=(), dtype=dtype)
    q[64:] *= 4
    check_attention((q, k, v), softcap=softcap, precision="highest")


@pytest.mark.usefixtures("large_attention")
def test_a_row_near_the_cap_changes_no_bit_of_its_neighbours():
    """Their warp then takes another path through the tanh."""
    q, k, v = random_qkv(130, 130, 1, dim=64, batch=())
    run = jax.jit(functools.partial(oajax.attention_with_lse, softcap=20.0, implementation="cuda"))
    before = jax.device_get(run(q, k, v))
    q[::2] *= 16
    for ours, earlier in zip(run(q, k, v), before, strict=True):
        np.testing.assert_array_equal(ours[1::2], earlier[1::2])


@pytest.mark.parametrize("hide", [{"is_causal": True}, {"segment_ids": np.arange(130) // 129}], ids=["later", "apart"])
@pytest.mark.usefixtures("large_attention")
def test_a_huge_hidden_key_changes_no_bit_of_other_rows(hide):
    q, k, v = with_shared_parts(*random_qkv(130, 130, 1, dim=64, batch=()))
    run, cotangent = jax.jit(with_gradients(functools.partial(attention, **hide))), normal(3, q.shape)
    before = run((q, k, v), cotangent)[1][0]
    k[-1] = 1e30
    np.testing.assert_array_equal(run((q, k, v), cotangent)[1][0][:-1], before[:-1])


@pytest.mark.parametrize(("queries", "keys", "dim"), [(33, 1, 152), (70, 70, 152), (70, 70, 64)])
@pytest.mark.usefixtures("large_attention")
def test_one_key_beside_a_weak_sink(queries, keys, dim):
    qkv = random_qkv(queries, keys, 6, 3, dim, batch=(1,))
    check_attention(qkv, {"sinks": np.full(6, -6, "f4")}, key_value_seq_lengths=np.array([1]))


@pytest.mark.parametrize("spread", [1, 40], ids=["usual", "huge logits"])
def test_later_tokens_change_no_earlier_bit(spread):
    q, k, v = random_qkv(600, 600, 1, dim=64, batch=(1,))
    q = q * q.dtype.type(spread)
    run = jax.jit(functools.partial(attention, is_causal=True))
    before = run(q, k, v)
    for x in (q, k, v):
        x[:, 584:] *= x.dtype.type(16)
    np.testing.assert_array_equal(run(q, k, v)[:, :584], before[:, :584])


def test_differentiating_changes_no_bit_of_the_output():
    qkv = random_qkv(130, 600, 1, dim=64, batch=())
    np.testing.assert_array_equal(jax.vjp(attention, *qkv)[0], attention(*qkv))


@pytest.mark.parametrize("implementation", ["cuda", "xla"])
def test_a_stale_entry_beside_the_only_key(implementation):
    q, k, v = np.ones((1, 1, 1), "f4"), np.ones((2, 1, 1), "f4"), np.array([np.nan, 1], "f4").reshape(2, 1, 1)
    assert attention(q, k, v, local_window_size=(0, 0), query_offset=1, implementation=implementation) == 1


@pytest.mark.parametrize(
    ("queries", "dim", "offset"), [(3, 64, np.array(150)), (70, 64, 150), (70, 256, np.array(150))]
)
def test_stale_entries_on_both_sides_of_the_window(queries, dim, offset):
    q, k, v = random_qkv(queries, 400, 1, dim=dim, batch=())
    for x in (k, v):
        x[:141] = x[150 + queries :] = np.nan
    out, gradients = check_attention((q, k, v), is_causal=True, local_window_size=(9, None), query_offset=offset)
    assert all(np.isfinite(x).all() for x in (out, *gradients[:3]))


@pytest.mark.parametrize("precision", [None, "highest"])
def test_the_largest_float_does_not_round_to_infinity(precision):
    q, k = np.ones((1, 1, 1), "f4"), np.ones((2, 1, 1), "f4")
    v = np.array([1, np.finfo("f4").max], "f4").reshape(2, 1, 1)
    assert attention(q, k, v, mask=np.array([True, False]), precision=precision) == 1
    np.testing.assert_allclose(attention(q, k, v, mask=np.array([False, True]), precision=precision), v[1:], 1e-3)


@pytest.mark.parametrize("implementation", ["cuda", "xla"])
def test_a_scaled_loss_whose_gradients_fit_in_float16(implementation):
    q, k, v = np.full((1, 1, 64), 0.125, "f2"), np.zeros((2, 1, 64), "f2"), np.full((2, 1, 64), 64, "f2")
    k[0, 0, 0], v[1] = 0.125, -64
    function = functools.partial(attention, implementation=implementation)
    _, (dq, dk, _) = with_gradients(function)((q, k, v), np.full(q.shape, 64))
    np.testing.assert_allclose(dq[0, 0], [2048] + [0] * 63, rtol=2e-3)
    np.testing.assert_allclose(dk[:, 0], [[2048] * 64, [-2048] * 64], rtol=2e-3)


@pytest.mark.parametrize("dim", [64, 256])
@pytest.mark.parametrize("power", [-6, 13])
@pytest.mark.usefixtures("large_attention")
def test_scaling_a_float16_loss_by_a_power_of_two_only_scales_its_gradients(power, dim):
    q, k, v = random_qkv(130, 130, 1, dim=dim, batch=(), dtype="float16")
    qkv, cotangent = (q / 64, k / 64, v * 16), np.rint(8 * normal(3, q.shape)) / 8
    run = jax.jit(with_gradients(functools.partial(attention, is_causal=True)))
    for plain, scaled in zip(run(qkv, cotangent)[1][:2], run(qkv, cotangent * 2.0**power)[1][:2], strict=True):
        assert jnp.isfinite(scaled).all()
        np.testing.assert_allclose(
            np.asarray(scaled, "f8"), np.asarray(plain, "f8") * 2.0**power, 0, 2**-24 * max(2**power, 1)
        )
