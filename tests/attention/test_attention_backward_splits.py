"""The backward pass where blocks add to dq in turn, and where several split one head."""

import functools

import jax
import numpy as np
import pytest
from accuracy import in_float64, normal, on_cpu, with_gradients
from attention_cases import attention, check_attention, random_qkv, with_shared_parts
from jax import P
from jax.sharding import AxisType
from meshes import make_mesh, run_sharded

import oajax
from oajax import reference
from oajax._ops.attention.planning.backward_scheduler import MOST_FLOAT16_PARTIALS

pytestmark = pytest.mark.usefixtures("each_tier")


@pytest.fixture
def whole_heads(tune):
    """The plan of a large batch, on inputs that are small enough to test."""
    tune(partial_gradient_bytes=0, wave_key_tiles=4)


def sums_of_partials(qkv):
    *_, backward = oajax.explain(with_gradients(attention), qkv, normal(0, (*qkv[0].shape[:-1], qkv[2].shape[-1])))
    return backward.kernels.count("oajax_sum_parts")


@pytest.mark.parametrize(
    ("queries", "keys", "dim", "value_dim", "sums"),
    [
        (70, 1100, 32, 32, 1),
        (2100, 70, 64, 64, 2),
        (70, 1100, 256, 256, 1),
        (1100, 70, 192, 128, 2),
        (3, 1100, 24, 8, 1),
    ],
)
def test_the_long_side_is_split(queries, keys, dim, value_dim, sums):
    qkv = with_shared_parts(*random_qkv(queries, keys, 1, 1, dim, value_dim, batch=()))
    assert sums_of_partials(qkv) == sums
    check_attention(qkv, {"sinks": normal(4, (1,))}, with_lse=True)


@pytest.mark.parametrize(
    ("queries", "keys", "heads", "dim"),
    [(70, 4200, 1, 64), (4200, 70, 1, 64), (4200, 20, 1, 24), (70, 4200, 1, 256), (4200, 70, 1, 256)]
    + [(300, 300, MOST_FLOAT16_PARTIALS + more, 64) for more in (0, 1)],
)
def test_many_partials_of_a_subnormal_gradient(queries, keys, heads, dim):
    qkv = random_qkv(queries, keys, heads, 1, dim, batch=(), dtype="float16")
    dout = normal(3, qkv[0].shape, "float16", scale=2**-16)
    ours = with_gradients(attention)(qkv, dout)[1]
    exact = in_float64(with_gradients(reference.dot_product_attention), qkv, dout)[1]
    for gradient, truth in zip(ours, exact, strict=True):
        rounding = np.linalg.norm(truth.astype("float16") - truth)
        assert np.linalg.norm(np.float64(gradient) - truth) < 3 * rounding


@pytest.mark.parametrize("dim", [32, 128])
def test_both_sides_in_splits_that_masks_leave_empty(dim):
    q, k, v = random_qkv(1030, 1100, 2, 1, dim, batch=())
    assert sums_of_partials((q, k, v)) == 3
    q[900:] = k[650:] = v[650:] = np.nan
    lengths = {"query_seq_lengths": np.array([900]), "key_value_seq_lengths": np.array([650])}
    ids = np.arange(1030) // 400, np.arange(1100) // 400
    check_attention((q, k, v), with_lse=True, is_causal=True, segment_ids=ids, **lengths)


@pytest.mark.usefixtures("host_executor")
def test_splits_of_sharded_heads():
    qkv, mesh = random_qkv(520, 520, 4, 2, batch=(1,)), make_mesh(AxisType.Auto, AxisType.Auto)
    assert sums_of_partials(qkv) == 3
    run, heads = with_gradients(attention), P(None, None, "model")
    sharded, _, collectives = run_sharded(run, (qkv, qkv[0]), mesh, (heads, heads))
    jax.tree.map(np.testing.assert_array_equal, sharded, on_cpu(run, qkv, qkv[0]))
    assert not collectives


@pytest.mark.parametrize("tokens", [50, 300])
def test_ids_that_change_at_every_token(tokens):
    ids = np.random.default_rng(0).integers(-3, 20, (2, tokens))
    check_attention(random_qkv(tokens, tokens, 3, 1), segment_ids=ids, local_window_size=(200, 30))


@pytest.mark.usefixtures("whole_heads")
@pytest.mark.parametrize(
    ("queries", "heads", "dim", "dtype", "options"),
    [
        (390, 3, 128, "bfloat16", {"is_causal": True}),
        (520, 2, 20, "float16", {"softcap": 3.0, "local_window_size": (300, 0)}),
        (20, 3, 80, "bfloat16", {"softcap": 3.0, "mask": normal(5, (3, 20, 390)) > 0}),
        (140, 2, 64, "float32", {"is_causal": True, "query_offset": 200}),
        (70, 1, 256, "float32", {"precision": "highest"}),
    ],
)
def test_chains_of_whole_heads(queries, heads, dim, dtype, options):
    check_attention(with_shared_parts(*random_qkv(queries, 390, heads, 1, dim, dtype=dtype), key_part=5), **options)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("are_whole", [False, True])
def test_the_order_in_which_blocks_run_changes_no_bit(is_causal, are_whole, request):
    """The host executor interleaves the blocks of each launch differently."""
    if are_whole:
        request.getfixturevalue("whole_heads")
    qkv = random_qkv(130, 640, 1, dim=128, batch=())
    run = jax.jit(with_gradients(functools.partial(attention, is_causal=is_causal, query_offset=510)))
    first = run(qkv, qkv[0])
    for _ in range(4):
        jax.tree.map(np.testing.assert_array_equal, run(qkv, qkv[0]), first)
