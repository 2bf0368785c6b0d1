"""Routing, the experts and their products are right on both sides of each tile edge and threshold."""

import functools

import jax
import numpy as np
import pytest
from accuracy import assert_accurate, assert_output_accurate, normal
from thresholds import TUNING, across, around, changes, draws, label, planned_launches

import oajax
from oajax import reference
from oajax._ops.gemm import algorithms, tiles
from oajax._ops.moe import permute, route, sort
from oajax._ops.tensor_cores import ATOM_COLUMNS

TILES = [*tiles._HOPPER_TILES, *tiles._PORTABLE_TILES]
ROWS, COLUMNS = sorted({tile.rows for tile in TILES}), sorted({tile.columns for tile in TILES})
# The last fills the smallest tile's ring of stages, and the next step begins it again.
DEPTHS = [
    *sorted({tile.k for tile in TILES}),
    algorithms._STAGE_BYTES // (4 * ATOM_COLUMNS) // (2 * ATOM_COLUMNS) * 2 * ATOM_COLUMNS,
]
linear = functools.partial(oajax.linear, implementation="cuda")


def both(name, **options):
    ours = functools.partial(getattr(oajax, name), implementation="cuda", **options)
    return ours, functools.partial(getattr(reference, name), **options)


@pytest.mark.parametrize(
    "draw",
    draws(
        experts=[*across(4 * route._EXPERTS_PER_LANE, 32 * route._EXPERTS_PER_LANE), route.MAX_EXPERTS],
        k=[1, *across(route.MAX_SLOTS // 2), route.MAX_SLOTS],
        tokens=across(route._THREADS),
        normalize=[False, True],
    ),
    ids=label,
)
def test_the_router(draw):
    logits = normal(0, (draw["tokens"], draw["experts"]), scale=2)
    logits[::2, -1] = logits[::2].max(-1)  # so that the last expert ties with the best
    ours, theirs = both("moe_route", k=draw["k"], normalize=draw["normalize"])
    np.testing.assert_array_equal(ours(logits).expert_indices, np.argsort(-logits, kind="stable")[:, : draw["k"]])
    assert_accurate(lambda x: ours(x).weights, lambda x: theirs(x).weights, (logits,))


@pytest.mark.parametrize("experts", [*across(sort._TILE_LENGTH), sort.MAX_EXPERTS // 4 + 1])
def test_the_sort(experts):
    tile = -(-experts // sort._TILE_LENGTH) * sort._TILE_LENGTH
    for routes in (*across(tile), 4 * tile + 1):
        indices = np.random.default_rng(routes).integers(0, experts, (routes, 1))
        plan = oajax.moe_plan(indices, experts, implementation="cuda")
        np.testing.assert_array_equal(plan.group_sizes, np.bincount(indices[:, 0], minlength=experts))
        np.testing.assert_array_equal(plan.rows[:, 0], np.argsort(np.argsort(indices[:, 0], kind="stable")))


@pytest.mark.parametrize(
    "draw", draws(tokens=across(permute._FEW_TOKENS), width=across(4 * permute._THREADS, step=4)), ids=label
)
def test_dispatch_and_combine(draw):
    indices = np.random.default_rng(0).integers(-1, 3, (draw["tokens"], 2))
    plan = jax.jit(reference.moe_plan, static_argnums=1)(indices, 3)

    def there_and_back(dispatch, combine):
        return lambda x, weights: combine(dispatch(x), weights)

    functions = map(there_and_back, both("moe_dispatch", plan=plan), both("moe_combine", plan=plan))
    assert_accurate(*functions, (normal(0, (draw["tokens"], draw["width"])), normal(1, indices.shape)))


def check_ragged_dot(sizes, rows, depth, width):
    inputs = normal(0, (rows, depth), "bfloat16"), normal(1, (len(sizes), depth, width), "bfloat16")
    assert_accurate(*both("ragged_dot", group_sizes=np.array(sizes)), inputs)


@pytest.mark.usefixtures("each_tier")
class TestProducts:
    @pytest.mark.parametrize(
        "draw",
        draws(
            rows=[*across(*ROWS), 1],
            depth=[*across(*DEPTHS[:-1], step=8), DEPTHS[-1] + 8],
            width=[*across(*COLUMNS[1:3], step=8), COLUMNS[-1] + 8],
        ),
        ids=label,
    )
    def test_linear_at_the_edges_of_its_tiles(self, draw):
        rows, depth, width = draw.values()
        assert_accurate(*both("linear"), (normal(0, (rows, depth), "bfloat16"), normal(1, (depth, width), "bfloat16")))

    @pytest.mark.parametrize(
        "width",
        [16 * ATOM_COLUMNS + 8, pytest.param(32 * COLUMNS[-1] + 8, marks=pytest.mark.gpu)],
    )
    def test_linear_has_the_same_bits_wherever_its_plan_changes(self, width):
        weight = normal(1, (ATOM_COLUMNS + 8, width), "bfloat16")

        def tile(rows):
            (product,) = planned_launches(linear, jax.ShapeDtypeStruct((rows, len(weight)), weight.dtype), weight)
            return product.config["kRows"], product.config["kColumns"], "tickets" in product.arguments

        counts = changes(tile, range(1, 10 * ROWS[-1]))
        x = normal(0, (counts[-1], len(weight)), "bfloat16")
        whole = assert_output_accurate(*both("linear"), (x, weight))
        for rows in counts[:-1]:
            np.testing.assert_array_equal(linear(x[-rows:], weight), whole[-rows:], f"{rows} rows")

    def test_groups_that_end_at_the_edges_of_tiles(self):
        sizes = np.random.default_rng(0).permutation([0, 1, *around(*ROWS)])
        check_ragged_dot(sizes, sizes.sum() + 1, ATOM_COLUMNS + 8, ATOM_COLUMNS + 8)

    @pytest.mark.parametrize(
        ("groups", "rows"),
        [
            (algorithms._MOST_SCANNED_GROUPS, algorithms._MOST_SCANNED_ROWS),
            pytest.param(algorithms._MOST_SCANNED_GROUPS, algorithms._MOST_SCANNED_ROWS + 1, marks=pytest.mark.gpu),
            (algorithms._MOST_SCANNED_GROUPS + 1, algorithms._MOST_SCANNED_ROWS),
            (2, 4 * TUNING.split_k_rows - 1),
            (2, 4 * TUNING.split_k_rows),
        ],
    )
    def test_where_groups_are_cut_beforehand_and_sums_are_split(self, groups, rows):
        sizes = np.random.default_rng(0).multinomial(rows - 1, np.full(groups, 1 / groups))
        sizes[-1] += 1
        check_ragged_dot(sizes, rows, 8, 8)

    @pytest.mark.parametrize(
        "draw",
        draws(tokens=across(ROWS[-1]), width=across(ATOM_COLUMNS, step=8), hidden=across(ATOM_COLUMNS, step=8)),
        ids=label,
    )
    def test_the_experts(self, draw):
        """The first expert gets every token, so its rows end at the edge of a tile."""
        tokens, width, hidden = draw.values()
        indices = np.stack([np.zeros(tokens, int), np.random.default_rng(0).integers(1, 4, tokens)], 1)
        shapes = [(3, width, 2 * hidden), (3, hidden, width)]
        matrices = [normal(seed, shape, "bfloat16", shape[1] ** -0.5) for seed, shape in enumerate(shapes, 2)]
        functions = (lambda x, weights, *matrices, f=f: f(x, weights, indices, *matrices) for f in both("moe_experts"))
        assert_accurate(*functions, (normal(0, (tokens, width), "bfloat16"), normal(1, indices.shape), *matrices))
