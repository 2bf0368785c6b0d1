"""`paged_attention` on the flat queries of many sequences, and without causality."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import assert_output_accurate, in_float64, normal
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import P
from jax.sharding import AxisType
from meshes import each_kind, make_mesh, run_sharded
from operations import assert_close
from paged_cases import check_paged, paged_attention, random_call

import oajax
from oajax import reference
from oajax.reference.query_tiles import query_tiles, tile_size

BOTH = pytest.mark.parametrize("implementation", ["cuda", "xla"])


def flat_call(lengths, starts, rows, **sizes):
    """Rows of no sequence hold NaN."""
    call = random_call(lengths, rows, **sizes)
    query = call.query[0]
    query[: starts[0]] = query[starts[-1] :] = np.nan
    return call._replace(query=query)


def by_padding(attend, starts, query, *cache, **options):
    """The same call on padded queries, which shares no code with the tiles."""
    counts = np.diff(starts)
    padded = jnp.asarray(query)[np.minimum(starts[:-1, None] + np.arange(max(counts.max(), 1)), len(query) - 1)]
    out = attend(padded, *cache, query_lengths=counts, **options)[
        np.nonzero(np.arange(padded.shape[1]) < counts[:, None])
    ]
    return jnp.pad(out, [(starts[0], len(query) - starts[-1]), (0, 0), (0, 0)])


def check_flat(call, starts, **options):
    ours = functools.partial(paged_attention, query_starts=starts, **options)
    theirs = functools.partial(by_padding, reference.paged_attention, starts, **options)
    return assert_output_accurate(ours, theirs, call, tf32=call.query.dtype == np.float32)


@pytest.mark.usefixtures("each_tier")
class TestEachTier:
    @pytest.mark.parametrize(
        "sizes", [{}, {"heads": 7, "key_heads": 1, "dtype": "float16"}, {"dim": 9, "page": 5, "dtype": "float32"}]
    )
    def test_prefill_beside_decoding(self, sizes):
        """Of the last two sequences, one has no query, and the other more queries than keys."""
        starts = np.array([2, 3, 132, 196, 197, 197, 217])
        out = check_flat(flat_call([100, 140, 64, 1, 50, 7], starts, 220, **sizes), starts)
        assert not out[:2].any() and not out[197:210].any() and not out[217:].any()

    def test_functions_get_the_sequence_and_its_positions(self):
        starts, prefixes, slopes = np.array([0, 70, 71, 80]), jnp.array([10, 100, 0]), jnp.array([0.1, 0.0, -0.02])
        check_flat(
            flat_call([150, 130, 90], starts, 80),
            starts,
            local_window_size=(120, None),
            softcap=5.0,
            sinks=normal(4, (4,)),
            mask_fn=lambda b, n, i, j: (j < prefixes[b]) | (i - j < 20 + n),
            score_fn=lambda logit, b, n, i, j: logit + slopes.astype(logit.dtype)[b] * (j - i).astype(logit.dtype),
        )

    def test_a_latent_cache(self):
        starts = np.array([0, 1, 12])
        check_flat(flat_call([70, 90], starts, 12, heads=16, key_heads=1, dim=320, value_dim=0), starts, value_dim=256)

    def test_inside_batch_invariant_the_bits_are_those_of_padded_queries(self):
        starts = np.array([0, 1, 71, 74])
        call = flat_call([300, 200, 3], starts, 75)
        with oajax.batch_invariant():
            flat, padded = paged_attention(*call, query_starts=starts), by_padding(paged_attention, starts, *call)
        np.testing.assert_array_equal(flat, padded)

    def test_without_causality_every_query_sees_every_key(self):
        call, counts = random_call([200, 3, 0], 9), np.array([4, 9, 9])
        out = check_paged(call, query_lengths=counts, is_causal=False)
        key, value = reference.paged.gather_cache(*jax.device_put(call[1:4]), None, call.query)
        lengths = {"query_seq_lengths": counts, "key_value_seq_lengths": call.lengths}
        assert_close(
            out.astype("f4"), reference.dot_product_attention(call.query, key, value, **lengths).astype("f4"), 0.02
        )
        starts = np.array([1, 71, 80])
        check_flat(flat_call([100, 3], starts, 80), starts, is_causal=False)

    @pytest.mark.parametrize("options", [{}, {"scale": -0.2, "is_causal": False}, {"sinks": normal(4, (4,))}])
    def test_the_log_sum_exp(self, options):
        starts = np.array([1, 6, 7, 9])
        call = flat_call([700, 0, 1], starts, 10)
        options = options | {"query_starts": starts, "return_lse": True}
        _, lse = paged_attention(*call, **options)
        assert lse.dtype == np.float32
        np.testing.assert_allclose(
            lse, in_float64(functools.partial(reference.paged_attention, **options), *call)[1], atol=1e-4
        )
        np.testing.assert_allclose(
            lse[np.array([0, 6, 9])], np.broadcast_to(options.get("sinks", -np.inf), (3, 4)), atol=1e-6
        )


def test_any_starts_are_safe_and_compile_nothing():
    call = random_call([40, 70, 9], 12, dtype="float32", dim=16)
    call = call._replace(query=call.query[0])
    ours = jax.jit(lambda starts: paged_attention(*call, query_starts=starts, precision="highest"))
    padded = jax.jit(functools.partial(reference.paged_attention, precision="highest"))

    @settings(max_examples=20)
    @given(st.lists(st.integers(-1, 13) | st.sampled_from([-(2**31), 2**31 - 1]), min_size=4, max_size=4))
    def check(drawn):
        starts, expected = np.maximum.accumulate(np.clip(drawn, 0, 12)), np.zeros_like(call.query)
        queries = np.stack([np.roll(call.query, -start, 0) for start in starts[:-1]])
        outs = padded(queries, *call[1:], query_lengths=np.diff(starts))
        for out, first, end in zip(np.asarray(outs), starts, starts[1:], strict=False):
            expected[first:end] = out[: end - first]
        assert_close(ours(np.int32(drawn)), expected)

    check()
    assert ours._cache_size() == 1


@pytest.mark.parametrize(("rows", "sequences", "size"), [(9, 3, 1), (9, 3, 2), (9, 3, 4), (9, 3, 9), (2, 3, 2)])
def test_the_tiles_hold_every_row_once_whatever_the_starts(rows, sequences, size):
    starts = np.sort(np.indices((rows + 1,) * (sequences + 1)).reshape(sequences + 1, -1).T)
    starts = np.unique(starts, axis=0).astype("i4")
    all_tiles = jax.device_get(jax.vmap(lambda starts: query_tiles(starts, rows, size))(starts))
    for own, *fields in zip(starts, *all_tiles, strict=True):
        tiles = type(all_tiles)(*fields)
        is_real = np.arange(size) < tiles.counts[:, None]
        assert list(tiles.rows[is_real]) == list(range(own[0], own[-1]))
        assert list(tiles.places[own[0] : own[-1]]) == list(np.flatnonzero(is_real))
        assert not is_real.ravel()[np.delete(tiles.places, slice(own[0], own[-1]))].any()
        used = tiles.counts > 0
        np.testing.assert_array_equal(
            (tiles.rows[:, 0] + tiles.counts + tiles.rows_after)[used], own[1:][tiles.sequences[used]]
        )


@pytest.mark.parametrize(("rows", "sequences"), [(1, 1), (64, 64), (1087, 64), (8192, 8), (512, 256), (16, 1024)])
def test_the_padding_is_a_small_multiple_of_the_rows(rows, sequences):
    size = tile_size(rows, sequences, group=2)
    tiles = jax.eval_shape(lambda starts: query_tiles(starts, rows, size), np.zeros(sequences + 1, "i4"))
    assert tiles.rows.size <= 6 * rows


@BOTH
def test_vmap_a_shared_table_and_empty_sizes(implementation):
    attend = functools.partial(oajax.paged_attention, precision="highest", implementation=implementation)
    call = flat_call([30, 30], [0, 6], 6, dim=16, dtype="float32")
    starts = np.array([[0, 2, 6], [1, 1, 4]], "u1")
    mapped = jax.vmap(lambda starts: attend(*call[:3], call.page_table[0], 30, query_starts=starts))(starts)
    for got, own in zip(mapped, starts.astype("i4"), strict=True):
        assert_close(got, by_padding(attend, own, *call._replace(page_table=call.page_table[[0, 0]])))
    assert attend(*call._replace(query=call.query[:0]), query_starts=starts[0]).shape == (0, 4, 16)
    assert not attend(*call[:3], call.page_table[:0], call.lengths[:0], query_starts=starts[0, :1]).any()


@each_kind
@pytest.mark.usefixtures("host_executor")
def test_heads_stay_sharded(kind):
    starts = np.array([0, 1, 7, 8, 8])
    call = flat_call([100, 9, 77, 50], starts, 8, heads=8, key_heads=4, dim=16, dtype="float32")
    attend = functools.partial(paged_attention, query_starts=starts, precision="highest", return_lse=True)
    pools, mesh = [P(None, None, "model")] * 2, make_mesh(kind, kind)
    result, _, collectives = run_sharded(attend, tuple(call), mesh, (P(None, "model"), *pools, P(), P()))
    assert_close(result, attend(*call))
    assert not collectives
    if kind is AxisType.Explicit:
        assert_close(run_sharded(attend, tuple(call), mesh, (P("data"), *pools, P("data"), P("data")))[0], result)


CALL = flat_call([5, 9], [0, 3], 3)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"query": CALL.query[None]}, ValueError, r"query must have shape \[Q, N, H\] with query_starts"),
        ({"query_starts": np.array([0, 1])}, ValueError, "query_starts must have one more entry than lengths"),
        ({"query_starts": np.zeros((1, 3), "i4")}, ValueError, r"query_starts must have shape \[B \+ 1\]"),
        ({"query_starts": np.zeros(0, "i4")}, ValueError, r"query_starts must have shape \[B \+ 1\]"),
        ({"query_starts": np.zeros(3)}, TypeError, "query_starts must have an integer dtype"),
        ({"query_starts": np.zeros(5, "i4")}, ValueError, r"page_table must broadcast to \[..., M\] = \(4, 2\)"),
        ({"query_starts": None}, ValueError, r"Pass query as \[B, T, N, H\], or pass query_starts"),
        ({"query_lengths": np.ones(2, "i4")}, ValueError, "query_lengths must be None with query_starts"),
        ({"key_pages": CALL.key_pages[0]}, ValueError, "key_pages must have shape"),
        ({"mask_fn": lambda i, j: True}, TypeError, r"mask_fn must take the arguments \(b, n, i, j\)"),
        ({"score_fn": 3}, TypeError, "score_fn must be a function"),
        (
            {"is_causal": False, "local_window_size": 3},
            ValueError,
            "local_window_size must be None with is_causal=False",
        ),
        ({"is_causal": False, "mask_fn": lambda *_: True}, ValueError, "mask_fn must be None with is_causal=False"),
        ({"is_causal": False, "score_fn": lambda s, *_: s}, ValueError, "score_fn must be None with is_causal=False"),
        ({"is_causal": None}, TypeError, "is_causal must be True or False"),
        ({"return_lse": 1}, TypeError, "return_lse must be True or False"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        oajax.paged_attention(**CALL._asdict() | {"query_starts": np.array([0, 1, 3])} | changes)
