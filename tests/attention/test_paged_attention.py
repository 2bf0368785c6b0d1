"""Attention on paged caches."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import normal
from attention_cases import attention
from hypothesis import given, settings
from hypothesis import strategies as st
from paged_cases import check_paged, paged_attention, random_call

import oajax
from oajax import reference

BOTH = pytest.mark.parametrize("implementation", ["cuda", "xla"])


def test_the_definition_by_hand():
    """With zero logits and value j + 1 at slot j, an output is the mean of the slots that it sees."""
    values = np.arange(1, 9, dtype="f4").reshape(4, 2, 1, 1)
    table, lengths = np.array([[3, 0], [3, 9], [-5, 1]]), np.array([3, 99, 1])
    out = reference.paged_attention(
        np.zeros((3, 2, 1, 1), "f4"), 0 * values, values, table, lengths, query_lengths=np.array([2, 1, 7])
    )
    np.testing.assert_allclose(out[..., 0, 0], [[7.5, 16 / 3], [7.5, 0], [0, 1]], rtol=1e-6)


@pytest.mark.usefixtures("each_tier")
class TestEachTier:
    @pytest.mark.parametrize("page", [1, 5, 8, 16, 48, 256])
    def test_page_sizes(self, page):
        check_paged(random_call([300, 0, 77, 128], page=page))

    @pytest.mark.parametrize(
        ("heads", "key_heads", "dim", "value_dim", "dtype"),
        [
            (7, 1, 128, 128, "float16"),
            (2, 2, 256, 256, "bfloat16"),
            (6, 2, 72, 40, "bfloat16"),
            (4, 2, 9, 5, "float32"),
        ],
    )
    def test_prefill_beside_decoding(self, heads, key_heads, dim, value_dim, dtype):
        call = random_call([200, 131, 20, 90], 70, 16, heads, key_heads, dim, value_dim, dtype)
        query_lengths = np.array([70, 1, 33, 0])
        is_padding = np.arange(70) >= query_lengths[:, None]
        call.query[is_padding] = np.nan
        out = check_paged(call, query_lengths=query_lengths)
        assert not out[is_padding].any()
        assert not out[2, :13].any(), "rows at negative positions"

    @pytest.mark.parametrize(
        ("heads", "queries", "dim", "value_dim", "dtype"),
        [
            (16, 1, 576, 512, "bfloat16"),
            (128, 1, 576, 512, "float16"),
            (24, 5, 320, 264, "bfloat16"),
            (8, 2, 96, 64, "bfloat16"),
            (4, 1, 576, 512, "float32"),
        ],
    )
    def test_latent_caches(self, heads, queries, dim, value_dim, dtype):
        check_paged(random_call([270, 3], queries, 32, heads, 1, dim, 0, dtype), value_dim=value_dim)

    @pytest.mark.parametrize(("dim", "value_dim"), [(64, 64), (320, 256)])
    def test_a_mask_leaves_some_splits_no_key(self, dim, value_dim):
        check_paged(random_call([900], 1, 16, 4, 1, dim, 0), value_dim=value_dim, mask_fn=lambda b, n, i, j: j < 20)

    def test_a_latent_block_takes_several_items(self):
        call = random_call(np.arange(140) % 70, 1, 64, 2, 1, 320, 0)
        check_paged(call, value_dim=256, sinks=normal(3, (2,)))

    def test_wide_values_of_their_own(self):
        check_paged(random_call([70, 9], 2, 16, 2, 1, 576, 512, "float32"), precision="highest")

    def test_pages_outside_the_window_may_be_freed(self):
        call = random_call([500, 333], 3, page=16)
        for sequence, first_seen in enumerate(call.lengths - 3 - 99):
            for pages in call[1:3]:
                pages[call.page_table[sequence, first_seen // 16], : first_seen % 16] = np.nan
                pages[call.page_table[sequence, : first_seen // 16]] = np.nan
            call.page_table[sequence, : first_seen // 16] = -1
        check_paged(call, local_window_size=(99, 0))

    def test_every_option_at_once(self):
        slopes, prefixes = normal(5, (6,), scale=0.05), jnp.array([10, 150])
        check_paged(
            random_call([260, 190], 9, heads=6),
            query_lengths=np.array([9, 4]),
            scale=0.2,
            softcap=5.0,
            sinks=normal(4, (6,)),
            mask_fn=lambda b, n, i, j: (j < prefixes[b]) | (i - j < 20 + n),
            score_fn=lambda logit, b, n, i, j: (
                logit + jnp.asarray(slopes, logit.dtype)[n] * (j - i).astype(logit.dtype)
            ),
        )

    def test_shared_pages_and_a_shared_table(self):
        call = random_call([200, 200, 200])
        check_paged(call._replace(page_table=call.page_table[1], lengths=np.array([200, 17, 129])))

    def test_pages_give_the_bits_of_the_same_keys_in_a_row(self):
        call = random_call([600, 257], 2, page=8, spare=5)
        key, value = reference.paged.gather_cache(*jax.device_put(call[1:4]), None, call.query)
        options = {"is_causal": True, "query_offset": call.lengths - 2, "key_value_seq_lengths": call.lengths}
        np.testing.assert_array_equal(paged_attention(*call), attention(call.query, key, value, **options))

    @pytest.mark.parametrize("page", [3, 16])
    def test_any_lengths_and_any_table_are_safe(self, page):
        """The host executor stops at an access out of bounds."""
        query, pages = normal(0, (2, 3, 4, 64), "bfloat16"), normal(1, (5, page, 2, 64), "bfloat16")
        entries = 288 // page
        integer = st.one_of(st.integers(-2, 300), st.sampled_from([-(2**31), 2**31 - 1]))
        ours, theirs = jax.jit(functools.partial(paged_attention)), jax.jit(reference.paged_attention)

        @settings(max_examples=15)
        @given(st.lists(integer, min_size=9, max_size=9))
        def check(drawn):
            drawn = np.int32(drawn)
            arguments = (query, pages, pages, np.resize(drawn[4:], (2, entries)), drawn[:2])
            got, expected = (run(*arguments, query_lengths=drawn[2:4]).astype("f4") for run in (ours, theirs))
            np.testing.assert_allclose(got, expected, atol=0.03)

        check()
        assert ours._cache_size() == 1


@BOTH
def test_batch_axes_vmap_and_wide_integers(implementation):
    call = random_call([[40, 70, 3], [9, 1, 66]], dtype="float32")
    attend = functools.partial(oajax.paged_attention, precision="highest", implementation=implementation)
    expected = reference.paged_attention(*call, precision="highest")
    by_sequence = jax.vmap(jax.vmap(attend, (0, None, None, 0, 0)), (0, None, None, 0, 0))
    by_pool = jax.vmap(attend, (None, 0, 0, None, None))(call[0], *(np.stack([x, x]) for x in call[1:3]), *call[3:])
    with jax.enable_x64():
        wide = attend(*call[:3], call.page_table.astype("i8"), call.lengths.astype("u1"))
    for got in (attend(*call), by_sequence(*call), by_pool[1], wide):
        np.testing.assert_allclose(got, expected, atol=1e-5)


@BOTH
def test_empty_sizes(implementation):
    call = random_call([5, 9])
    attend = functools.partial(oajax.paged_attention, implementation=implementation)
    assert attend(*call._replace(query=call.query[:, :0])).shape == (2, 0, 4, 64)
    assert attend(call.query[:0], *call[1:3], call.page_table[:0], call.lengths[:0]).shape == (0, 1, 4, 64)
    assert not attend(*call._replace(page_table=call.page_table[:, :0])).any()


@BOTH
@pytest.mark.parametrize("varied", ["query", "value_pages", "score_fn"])
def test_differentiating_points_to_dot_product_attention(implementation, varied):
    call = random_call([5], dtype="float32")

    def total(x):
        if varied == "score_fn":
            return oajax.paged_attention(*call, score_fn=lambda s, *_: s * x, implementation=implementation).sum()
        arguments = call._replace(**{varied: x * getattr(call, varied)})
        return oajax.paged_attention(*arguments, implementation=implementation).sum()

    for transformed in (jax.grad(total), jax.jacfwd(total), jax.grad(jax.jit(total))):
        with pytest.raises(TypeError, match=r"no derivative.*dot_product_attention"):
            jax.eval_shape(transformed, 1.0)
    assert jax.eval_shape(jax.grad(lambda x: x * total(jax.lax.stop_gradient(x))), 1.0).shape == ()


CALL = random_call([5, 9])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"key_pages": CALL.key_pages[0]}, ValueError, r"key_pages must have shape \[P, page, K, H\]"),
        ({"key_pages": CALL.key_pages[..., :8]}, ValueError, "key_pages must have shape"),
        ({"key_pages": CALL.key_pages[:0]}, ValueError, "at least one page"),
        ({"value_pages": CALL.value_pages[:, :8]}, ValueError, "value_pages must have shape"),
        ({"value_pages": CALL.value_pages.astype("f4")}, TypeError, "value_pages must have the dtype of query"),
        ({"value_pages": None}, ValueError, "value_dim is needed"),
        ({"value_pages": None, "value_dim": 65}, ValueError, "value_dim must be at least 0 and at most 64"),
        ({"value_dim": 32}, ValueError, "value_dim must be None or the Hv of value_pages"),
        ({"query": CALL.query[:, :, :3]}, ValueError, "multiple of key's"),
        ({"page_table": CALL.page_table.astype("f4")}, TypeError, "page_table must have an integer dtype"),
        ({"page_table": np.zeros((3, 2), "i4")}, ValueError, "page_table must broadcast"),
        ({"lengths": None}, TypeError, "lengths must be an array"),
        ({"lengths": np.zeros(3, "i4")}, ValueError, "lengths must broadcast"),
        ({"query_lengths": np.ones(2)}, TypeError, "query_lengths must have an integer dtype"),
        ({"implementation": "fast"}, ValueError, "implementation must be"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        oajax.paged_attention(**CALL._asdict() | changes)


def test_head_dims_past_the_limit_are_refused():
    with pytest.raises(Exception, match="H up to 576 and Hv up to 512"):
        paged_attention(*random_call([5], dim=640, value_dim=0), value_dim=512)
