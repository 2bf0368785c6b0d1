"""Eight-bit weights and caches give the bits of their dequantized arrays."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import assert_accurate, normal, with_gradients
from paged_cases import paged_attention, random_call
from thresholds import TUNING

import oajax
from oajax import Quantized, quantize, reference
from oajax._runtime.linear_map import live_equations
from oajax._runtime.primitive import call_p
from oajax.reference.quantization import FLOAT8

assert_equal = np.testing.assert_array_equal
linear, ragged_dot, moe_experts = (
    functools.partial(function, implementation="cuda")
    for function in (oajax.linear, oajax.ragged_dot, oajax.moe_experts)
)
each_tier = pytest.mark.usefixtures("each_tier")


def random_quantized(seed, shape, block):
    """Its scales differ from block to block, and are no powers of two."""
    rounded = quantize(normal(seed, shape, scale=shape[-2] ** -0.5), block)
    factors = np.random.default_rng(seed).uniform(0.3, 3, rounded.scales.shape).astype("f4")
    return Quantized(rounded.values, rounded.scales * factors, block)


def assert_like_dequantized(function, inputs, *matrices):
    """`function(*inputs, *matrices)`, with the gradients of the inputs."""

    @jax.jit
    def run(inputs, matrices):
        out, pull = jax.vjp(lambda *inputs: function(*inputs, *matrices), *inputs)
        return function(*inputs, *matrices), pull(normal(9, out.shape, out.dtype))

    dtype = inputs[0].dtype
    wide = [x.dequantize(dtype) if isinstance(x, Quantized) else x.astype(dtype) for x in matrices]
    (out, (dx, *others)), (expected, (expected_dx, *expected_others)) = run(inputs, matrices), run(inputs, wide)
    assert_equal(out, expected)
    assert_equal(dx, expected_dx)
    for ours, theirs in zip(others, expected_others, strict=True):  # These are sums over the tiles.
        np.testing.assert_allclose(*(np.asarray(x, "f4") for x in (ours, theirs)), rtol=0.01, atol=1e-3)


class TestQuantize:
    def test_by_hand(self):
        x = np.float32([[448, -17, 1e-9], [449, 19, 0], [0, 0, 2.0**-120], [np.inf, 1, 2], [3, np.nan, 3e38]])
        rounded = quantize(x, (2,))
        assert (rounded.shape, rounded.ndim, rounded.block, rounded.values.dtype) == ((5, 3), 2, (2,), FLOAT8)
        powers = [[0, -38], [1, -100], [-100, -100], [np.nan, -7], [np.nan, 120]]
        assert_equal(rounded.scales, np.exp2(powers).astype("f4"))
        assert_equal(
            rounded.dequantize("f4")[:4], [[448, -16, 9 * 2.0**-33], [448, 20, 0], [0] * 3, [np.nan, np.nan, 2]]
        )

    def test_a_round_trip_in_one_program_still_rounds(self):
        values = np.arange(127, dtype=np.uint8).view(FLOAT8).astype("f4")
        ties = (values[:-1] + values[1:]) / 2
        sizes = np.concatenate([values, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
        x = np.append(sizes, -sizes)
        assert_equal(jax.jit(lambda x: quantize(x, x.shape).dequantize("f4"))(x), x.astype(FLOAT8).astype("f4"))

    @pytest.mark.parametrize("block", [(), (7,), (128, 128), (300, 1), (2, 5, 999)])
    def test_each_value_keeps_four_digits_beside_its_block(self, block):
        x = normal(0, (3, 200, 130), "bfloat16")
        rounded = jax.jit(quantize, static_argnums=1)(x, block)
        scales = Quantized(jnp.ones(x.shape, FLOAT8), rounded.scales, block).dequantize("f4")
        error = abs(rounded.dequantize("f4") - x.astype("f4"))
        assert (error <= np.maximum(abs(x.astype("f4")) / 16, scales * 2**-10)).all()
        assert 224 <= abs(rounded.values.astype("f4")).max() <= 448

    def test_it_stops_gradients_and_a_trainer_passes_them_on(self):
        def rounded(x):
            return quantize(x, (8,)).dequantize(x.dtype)

        x = normal(0, (4, 8))
        assert not jax.grad(lambda x: rounded(x).sum())(x).any()
        out, slope = jax.jvp(lambda x: rounded(x) + (x - jax.lax.stop_gradient(x)), (x,), (x,))
        assert_equal(out, rounded(x))
        assert_equal(slope, x)


@each_tier
class TestWeights:
    @pytest.mark.parametrize(
        ("rows", "shape", "block", "dtype"),
        [
            (5, (700, 304), (128, 128), "bfloat16"),
            (20, (136, 520), (128, 128), "bfloat16"),
            (1, (64, 1100), (64, 1), "bfloat16"),
            (70, (264, 40), (264, 1), "float16"),
            (3, (37, 51), (5, 7), "bfloat16"),
            (9, (72, 136), (32,), "float32"),
        ],
    )
    def test_linear(self, rows, shape, block, dtype, tune):
        """On so few SMs, these widths get each kind of tile."""
        tune(sms=8)
        inputs = normal(0, (rows, shape[0]), dtype), normal(2, shape[1:])
        assert_like_dequantized(lambda x, bias, w: linear(x, w, bias=bias), inputs, random_quantized(1, shape, block))

    def test_every_code(self):
        """A NaN spreads along its column, so each code has a column of its own."""
        codes = np.zeros((16, 256), "u1")
        codes[3] = np.arange(256)
        bare = codes.view(FLOAT8)
        assert_equal(linear(np.eye(16, dtype=jnp.bfloat16)[3], bare).astype("f4"), bare[3].astype("f4"))

    def test_ragged_dot(self):
        sizes, rhs = np.array([70, 0, 9]), random_quantized(1, (3, 136, 272), (128, 128))
        assert_like_dequantized(lambda lhs, rhs: ragged_dot(lhs, rhs, sizes), (normal(0, (90, 136), "bfloat16"),), rhs)

    @pytest.mark.parametrize(("experts", "hidden", "inputs"), [(3, 144, 2), (3, 72, 2), (2, 40, 1), (1, 64, 2)])
    def test_moe_experts(self, experts, hidden, inputs, tune):
        tune(sms=8)
        indices = np.random.default_rng(0).integers(-1, experts, (11, 2))
        up = random_quantized(1, (experts, 264, inputs * hidden), (128, 128))
        down = random_quantized(2, (experts, hidden, 264), (hidden, 1))
        given = normal(0, (11, 264), "bfloat16"), normal(3, (11, 2)), normal(4, (experts, inputs * hidden))

        def layer(x, weights, bias, up, down):
            return moe_experts(x, weights, indices, up, down, up_bias=bias)

        assert_like_dequantized(layer, given, up, down)


@pytest.mark.parametrize("implementation", ["cuda", None, "xla"])
def test_the_accuracy_rule_with_many_rows_and_with_few(implementation, tune):
    tune(dequantizing_rows=8)
    up, down = random_quantized(1, (2, 32, 32), (16, 16)), random_quantized(2, (2, 16, 32), (16, 16))

    def model(ops, x, **options):
        indices = np.arange(len(x))[:, None] % 2
        x = ops.moe_experts(x, np.ones(indices.shape, "f4"), indices, up, down.values, **options)
        x = ops.ragged_dot(x, up, np.array([3, len(x) - 3]), **options)
        return ops.linear(x, jax.tree.map(lambda x: x[0], up), **options)

    for rows in (7, 70):
        ours = functools.partial(model, oajax, implementation=implementation)
        assert_accurate(ours, functools.partial(model, reference), (normal(0, (rows, 32), scale=0.01),), tf32=True)


def widens(function, *arguments):
    """Whether a pass gets the eight-bit values themselves."""
    calls = [x for x in live_equations(jax.make_jaxpr(function)(*arguments)) if x.primitive is call_p]
    return any(x.aval.dtype == FLOAT8 for call in calls for x in call.invars)


def test_when_a_copy_is_made(tune):
    rows, weight = TUNING.dequantizing_rows, quantize(np.ones((16, 16), "f4"), (16, 16))
    assert widens(linear, np.ones((rows - 1, 16), "f4"), weight)
    assert not widens(linear, np.ones((rows, 16), "f4"), weight)
    pool = quantize(np.ones((16, 16, 1, 8), "f4"), (8,))
    for queries in (255, 256):
        call = np.ones((queries, 2, 8), "f4"), pool, pool, np.arange(16), 256
        assert widens(paged_attention, *call) == (queries == 255)
    for limit in (1023, 1024):
        tune(dequantized_bytes=limit)
        assert widens(lambda *x: linear(*x), np.ones((rows, 16), "f4"), weight) == (limit == 1023)


def quantized_call(*sizes, **options):
    """The slots that are not in use have NaN values and scales."""
    query, *pools, table, lengths = random_call(*sizes, **options)
    sizes = np.exp2(np.random.default_rng(0).integers(-2, 3, (*pools[0].shape[:-1], 1))).astype("f4")
    pools = [quantize(pool.astype("f4") * sizes, pool.shape[-1:]) for pool in pools]
    return query, *pools, table, lengths


def widened(call):
    return tuple(x.dequantize(call[0].dtype) if isinstance(x, Quantized) else x for x in call)


@each_tier
class TestCaches:
    @pytest.mark.parametrize(
        ("queries", "sizes", "options"),
        [
            (1, {"dim": 128}, {}),
            (40, {"dim": 72, "value_dim": 40, "page": 5, "dtype": "float16"}, {"local_window_size": (200, 0)}),
            (2, {"dim": 256}, {"softcap": 5.0, "mask_fn": lambda b, n, i, j: j // 150 != 1}),
            (3, {"dim": 21, "dtype": "float32"}, {"is_causal": False, "return_lse": True}),
            (300, {"dim": 32}, {}),
        ],
    )
    @oajax.batch_invariant()
    def test_the_bits_of_the_dequantized_pools(self, queries, sizes, options):
        call = quantized_call([330, 0, 129], queries, **sizes)
        jax.tree.map(assert_equal, paged_attention(*call, **options), paged_attention(*widened(call), **options))

    def test_split_keys_flat_queries_and_bare_pools(self, tune):
        tune(sms=8, hopper_split_keys=512, resident_warps=16)
        query, keys, values, *others = quantized_call([1200, 0, 129, 700, 3], 1, dim=64)
        flat = normal(7, (50, *query.shape[2:]), query.dtype)
        for call, options in [
            ((query, keys, values, *others), {}),
            ((flat, keys, values, *others), {"query_starts": np.array([0, 1, 1, 45, 46, 48])}),
            ((query, keys.values, values.values, *others), {"scale": 1e-3}),
        ]:
            ours, theirs = (np.asarray(f(*call, **options), "f4") for f in (paged_attention, reference.paged_attention))
            np.testing.assert_allclose(ours, theirs, atol=0.01 * abs(theirs).max())


@pytest.mark.usefixtures("host_executor")
class TestTransformations:
    X, WEIGHTS = normal(0, (4, 2, 32), "bfloat16"), normal(1, (4, 32, 32))

    def test_vmap_scan_and_the_tangent(self):
        weights = quantize(self.WEIGHTS, (16, 8))
        expected = jax.vmap(linear)(self.X, weights.dequantize("bfloat16"))
        assert_equal(jax.vmap(linear)(self.X, weights), expected)
        assert_equal(jax.lax.map(lambda pair: jax.checkpoint(linear)(*pair), (self.X, weights)), expected)
        assert_equal(jax.jvp(lambda x: jax.vmap(linear)(x, weights), (self.X,), (self.X,))[1], expected)

    def test_export(self):
        weight = quantize(self.WEIGHTS[0], (16, 8))
        exported = jax.export.export(jax.jit(oajax.linear), disabled_checks=oajax.export_checks())(self.X, weight)
        assert_equal(jax.export.deserialize(exported.serialize()).call(self.X, weight), oajax.linear(self.X, weight))

    @pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
    @pytest.mark.parametrize(("block", "rows"), [((16, 8), 256), ((16, 24), 256), ((32, 32), 256), ((16, 8), 1)])
    def test_sharded_rows_columns_and_heads(self, kind, block, rows, tune):
        tune(dequantizing_rows=rows)
        query, *pools, table, lengths = random_call([20, 9], 1, dim=16)

        def run(x, weight, query, pools):
            product = with_gradients(lambda x: linear(x, quantize(weight, block)).astype("f4").sum(-1))((x,), x[..., 0])
            return product, paged_attention(query, *(quantize(pool, (16,)) for pool in pools), table, lengths)

        with jax.default_device(jax.devices("cpu")[0]):
            expected = jax.jit(run)(self.X, self.WEIGHTS[0], query, pools)
        with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"), (kind, kind), devices=jax.devices("cpu"))):
            heads = jax.P(None, None, "b")
            x = jax.device_put(self.X, jax.P("a"))
            others = jax.device_put((self.WEIGHTS[0], query, pools), (jax.P(None, "b"), heads, heads))
            results = jax.jit(lambda x, *others: run(x, *others))(x, *others)
        for ours, theirs in zip(*map(jax.tree.leaves, (results, expected)), strict=True):
            np.testing.assert_allclose(np.asarray(ours, "f4"), np.asarray(theirs, "f4"), atol=0.1)


VALUES, SCALES = np.zeros((4, 6), FLOAT8), np.ones((2, 2), "f4")


@pytest.mark.parametrize(
    ("weight", "error", "message"),
    [
        (Quantized(VALUES, SCALES, (2, 2)), ValueError, r"scales of weight must have shape \(2, 3\) for values of"),
        (Quantized(VALUES, SCALES.astype("f2"), (2, 3)), TypeError, "scales of weight must be an array of float32"),
        (Quantized(VALUES.astype("i1"), SCALES, (2, 3)), TypeError, "values of weight .* float8_e4m3fn, got int8"),
        (Quantized(VALUES, None, (2, 3)), TypeError, "scales of weight must be an array of float32, got NoneType"),
        (Quantized(VALUES, SCALES, (1, 2, 3)), ValueError, "block of weight must have at most the 2 axes"),
    ],
)
def test_a_bad_quantized(weight, error, message):
    with pytest.raises(error, match=message):
        oajax.linear(np.ones(4, "f4"), weight)


def test_other_bad_input():
    weight = Quantized(VALUES, SCALES, (2, 3))
    with pytest.raises(TypeError, match="weight has eight bits, so it has no derivative"):
        jax.grad(lambda weight: oajax.linear(np.ones(4, "f4"), weight).sum())(weight)
    with pytest.raises(TypeError, match="a Quantized has eight bits, so it has no derivative"):
        jax.grad(lambda weight: weight.dequantize("f4").sum())(weight)
    with pytest.raises(TypeError, match="x must be an array, got a Quantized"):
        quantize(weight, (2, 2))
    with pytest.raises(TypeError, match="x must have a float dtype of 16 bits or more"):
        oajax.linear(np.ones(4, "i4"), weight)
    with pytest.raises(TypeError, match="block must be a tuple of ints"):
        quantize(SCALES, 128)
    with pytest.raises(ValueError, match="block must have positive sizes"):
        quantize(SCALES, (0,))
    with pytest.raises(TypeError, match="x must have a float dtype"):
        quantize(np.ones(3, "i4"), (3,))
    query, keys, values, *others = quantized_call([9], 1, dim=16)
    with pytest.raises(TypeError, match="must both have eight bits"):
        oajax.paged_attention(query, keys, values.dequantize(query.dtype), *others)


def test_what_no_kernel_serves_is_named_and_right():
    query, keys, values, *others = random_call([16], 1, dim=16)
    keys, values = (np.nan_to_num(pool.astype("f4")) for pool in (keys, values))
    experts = normal(0, (4, 8), "bfloat16"), quantize(normal(1, (2, 8, 8)), (2, 8, 8)), np.array([1, 3])
    for name, arguments, options, cause in [
        ("paged_attention", (query, quantize(keys, (8,)), quantize(values, (16,)), *others), {}, r"block of \(8,\)"),
        ("paged_attention", (query, *(quantize(keys, (3, 4, 1, 16)),) * 2, *others), {}, r"block of \(3, 4, 1, 16\)"),
        ("paged_attention", (query, quantize(keys, (16,)), None, *others), {"value_dim": 8}, "no latent cache"),
        ("ragged_dot", experts, {}, r"block of \(2, 8, 8\)"),
    ]:
        function = jax.jit(functools.partial(getattr(oajax, name), **options))
        with pytest.warns(oajax.FallbackWarning, match=cause):
            function.trace(*arguments).lower(lowering_platforms=("cuda",))
        with warnings.catch_warnings(action="ignore", category=oajax.FallbackWarning):
            ours = function(*arguments).astype("f4")
        np.testing.assert_allclose(ours, getattr(reference, name)(*arguments, **options).astype("f4"), atol=0.05)
