"""Attention's two passes meet the accuracy rule on both sides of each tile edge and threshold."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import assert_accurate, normal, with_gradients
from attention_cases import attention, attention_check, check_attention, random_qkv
from thresholds import TUNING, across, around, draws, label

import oajax
from oajax import reference
from oajax._ops.attention.masking import segments, tile_maps
from oajax._ops.attention.planning import portable_backward, preferences, problem, tiles
from oajax._ops.tensor_cores import ATOM_COLUMNS, WARPGROUP_ROWS

TABLES = [tiles.FORWARD, tiles.QUERY, tiles.KEY_VALUE, tiles.ALL_THREE, tiles.BIAS]
ENTRIES = [entry for table in TABLES for by_dim in table.values() for entry in by_dim.items()]
DIMS = sorted({dim for dim, _ in ENTRIES if dim < problem.WIDEST_ACCUMULATOR})
EDGES = sorted({side for _, tile in ENTRIES for side in (tile.owned, tile.streamed)})
QUERIES = [*EDGES, portable_backward.MOST_PACKED_QUERIES]
KEYS = [*EDGES, portable_backward.NARROWEST_TILE, portable_backward.ONE_TILE, preferences.FEW_KEYS]
FEATURES = ["none", "causal", "window", "bias", "segments"]


def check_draw(queries, keys, dim, dtype, group, feature):
    ids = tuple(np.arange(length) * 3 // length for length in (queries, keys))
    options = {
        "causal": {"is_causal": True, "query_offset": keys - queries},
        "window": {
            "local_window_size": (segments._IDS_PER_RANGE, segments._IDS_PER_RANGE + 1),
            "query_offset": (keys - queries) // 2,
        },
        "segments": {"segment_ids": ids},
    }
    bias = {"bias": normal(3, (queries, keys), dtype)} if feature == "bias" else {}
    qkv = random_qkv(queries, keys, group, 1, dim, batch=(), dtype=dtype)
    check_attention(qkv, bias, **options.get(feature, {}))


def tiers_of(qkv):
    return {call.tier for call in oajax.explain(with_gradients(attention), qkv, qkv[0])}


@pytest.mark.usefixtures("portable_tier")
@pytest.mark.parametrize(
    "draw",
    draws(
        queries=across(*QUERIES),
        keys=across(*KEYS),
        dim=across(*DIMS),
        dtype=["bfloat16", "float16", "float32"],
        group=[1, 2, 3],
        feature=FEATURES,
    ),
    ids=label,
)
def test_the_portable_tiles(draw):
    check_draw(**draw)


@pytest.mark.usefixtures("hopper_tier")
@pytest.mark.parametrize(
    "draw",
    draws(
        queries=[WARPGROUP_ROWS + 1, *across(2 * WARPGROUP_ROWS, 4 * WARPGROUP_ROWS)],
        keys=[WARPGROUP_ROWS + 1, *across(2 * WARPGROUP_ROWS, 4 * WARPGROUP_ROWS)],
        dim=[ATOM_COLUMNS + 8, *across(2 * ATOM_COLUMNS, 3 * ATOM_COLUMNS, step=8)],
        dtype=["bfloat16", "float16"],
        group=[1, 2, 3],
        feature=FEATURES,
    ),
    ids=label,
)
def test_the_hopper_tiles(draw):
    assert tiers_of(random_qkv(draw["queries"], draw["keys"], draw["group"], 1, draw["dim"], batch=())) == {"hopper"}
    check_draw(**draw)


@pytest.mark.usefixtures("hopper_tier")
@pytest.mark.parametrize(
    ("batch", "queries", "keys", "tiers"),
    [
        (1, WARPGROUP_ROWS, WARPGROUP_ROWS + 1, {"hopper", "portable"}),
        (TUNING.small_call_rows // (2 * WARPGROUP_ROWS), 2 * WARPGROUP_ROWS, WARPGROUP_ROWS + 1, {"portable"}),
        (TUNING.small_call_rows // (WARPGROUP_ROWS + 1) + 1, WARPGROUP_ROWS + 1, WARPGROUP_ROWS + 1, {"hopper"}),
        pytest.param(TUNING.sms + 1, WARPGROUP_ROWS + 1, WARPGROUP_ROWS + 1, {"hopper"}, marks=pytest.mark.gpu),
    ],
    ids=["few queries", "small", "not small", "more heads than processors"],
)
def test_where_the_tier_changes(batch, queries, keys, tiers):
    qkv = random_qkv(queries, keys, 1, 1, ATOM_COLUMNS, batch=(batch,))
    assert tiers_of(qkv) == tiers
    check_attention(qkv)


@pytest.mark.usefixtures("each_tier")
def test_lengths_and_diagonals_that_only_the_device_knows():
    sizes = around(*EDGES)
    qkv = random_qkv(sizes[-1], sizes[-1], 1, 1, ATOM_COLUMNS, batch=(1,))
    check = attention_check(qkv[0].dtype, is_causal=True)
    for draw in draws(query_seq_lengths=sizes, key_value_seq_lengths=sizes, query_offset=[-1, 0, *sizes]):
        q, k, v = map(np.copy, qkv)
        q[:, draw["query_seq_lengths"] :] = np.nan
        k[:, draw["key_value_seq_lengths"] :] = v[:, draw["key_value_seq_lengths"] :] = np.nan
        check((q, k, v, {}), **{name: np.array([size]) for name, size in draw.items()})


@pytest.mark.usefixtures("each_tier")
@pytest.mark.parametrize("draw", draws(queries=across(tile_maps._BLOCK), keys=across(tile_maps._BLOCK)), ids=label)
def test_a_mask_at_the_edges_of_its_cells_and_blocks(draw):
    """A lone pair, visible or hidden, decides whether its tile is skipped or masked."""
    shape = draw["queries"], draw["keys"]
    qkv = random_qkv(*shape, 1, 1, ATOM_COLUMNS + 8, batch=())
    check = attention_check(qkv[0].dtype)
    check((*qkv, {}), mask=normal(3, shape) > 0)
    rows, columns = ([*across(tile_maps._CELL, 3 * tile_maps._CELL), size] for size in shape)
    for pair in draws(row=rows, column=columns):
        lone = np.zeros(shape, bool)
        lone[pair["row"] - 1, pair["column"] - 1] = True
        check((*qkv, {}), mask=lone)
        check((*qkv, {}), mask=~lone)


@pytest.mark.gpu
@pytest.mark.usefixtures("each_tier")
@pytest.mark.parametrize("precision", ["default", "highest"])
@pytest.mark.parametrize("dim", [64, 128, 160, 256])
def test_float32_on_both_sides_of_narrowing(dim, precision):
    """One sequence is judged. Copies of it make the call long."""
    length = 2 * TUNING.narrowed_tokens + 1
    qkv, options = random_qkv(length, length, 1, 1, dim, batch=(1,), dtype="float32"), {"precision": precision}

    def last_of(copies, *qkv):
        return attention(*(jnp.repeat(x, copies, 0) for x in qkv), is_causal=True, **options)[-1:]

    theirs = functools.partial(reference.dot_product_attention, is_causal=True, **options)
    for copies in across(TUNING.narrowed_products // (length * length * dim)):
        assert_accurate(functools.partial(last_of, copies), theirs, qkv, tf32=precision == "default")
