import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import assert_accurate, normal, on_cpu, with_gradients
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.test_util import check_grads
from operations import assert_close

import oajax
from oajax import reference

ragged_dot = functools.partial(oajax.ragged_dot, implementation="cuda")


def operands(rows, groups, depth, width, dtype="bfloat16"):
    return normal(0, (rows, depth), dtype), normal(1, (groups, depth, width), dtype)


def check(inputs, sizes, function=ragged_dot, **options):
    ours, theirs = (
        functools.partial(f, group_sizes=np.array(sizes), **options) for f in (function, reference.ragged_dot)
    )
    tf32 = inputs[0].dtype == jnp.float32 and options.get("precision") != "highest"
    return assert_accurate(ours, theirs, inputs, tf32=tf32)[0]


@pytest.mark.usefixtures("each_tier")
@pytest.mark.parametrize(("depth", "width", "dtype"), [(136, 264, "bfloat16"), (72, 40, "float16")])
def test_groups_that_cut_tiles(depth, width, dtype):
    check(operands(400, 5, depth, width, dtype), [130, 0, 1, 200, 64])


@pytest.mark.parametrize(
    ("depth", "width", "dtype", "options"),
    [
        (70, 133, "bfloat16", {}),
        (36, 20, "float32", {}),
        (200, 7, "float32", {"precision": "highest"}),
        (16, 24, "float16", {"preferred_element_type": jnp.float32}),
    ],
)
def test_odd_sizes_and_dtypes(depth, width, dtype, options):
    check(operands(150, 3, depth, width, dtype), [9, 135, 3], **options)


@pytest.mark.usefixtures("each_tier")
def test_a_float32_result_keeps_its_digits():
    lhs, rhs = operands(70, 2, 72, 40)
    out = ragged_dot(lhs, rhs, np.array([3, 67]), preferred_element_type=jnp.float32)
    assert_close(
        out, np.concatenate([lhs[:3].astype("f4") @ rhs[0].astype("f4"), lhs[3:].astype("f4") @ rhs[1].astype("f4")])
    )


@pytest.mark.usefixtures("each_tier")
def test_empty_experts_beside_a_huge_one():
    sizes = np.zeros(64, int)
    sizes[[3, 40, 63]] = 2, 290, 8
    _, (_, drhs) = check(operands(300, 64, 72, 40, "float16"), sizes)
    assert not drhs[sizes == 0].any()


@pytest.mark.usefixtures("each_tier")
def test_a_few_small_matrices_split_the_sums_of_their_gradients(tune):
    tune(split_k_rows=32)
    inputs, sizes = operands(400, 3, 72, 40), np.array([330, 0, 65])
    assert "oajax_sum_parts" in kernels_of(inputs, sizes)
    check(inputs, sizes)


@pytest.mark.usefixtures("hopper_tier")
@pytest.mark.parametrize(("depth", "width"), [(72, 138), (67, 41)])
def test_large_products_of_odd_widths_get_hoppers_kernel(depth, width, tune):
    tune(aligned_copy_size=32)
    inputs, sizes = operands(151, 3, depth, width), np.array([9, 135, 3])
    assert kernels_of(inputs, sizes) == {"oajax_schedule_groups", "oajax_widen_rows", "oajax_hopper_gemm"}
    check(inputs, sizes)


def kernels_of(inputs, sizes):
    gradient = jax.grad(lambda *inputs: ragged_dot(*inputs, sizes).var(), (0, 1))
    return {kernel for call in oajax.explain(gradient, *inputs) for kernel in call.kernels}


@pytest.mark.usefixtures("portable_tier")
@pytest.mark.parametrize("groups", [300, 400], ids=["scanned", "cut"])
def test_more_groups_than_a_block_has_threads(groups):
    lhs, rhs = operands(20, groups, 4, 4, "float32")
    sizes = np.bincount([0, 255, 256, 256, groups - 1], minlength=groups) * 3
    assert ("oajax_schedule_groups" in oajax.explain(ragged_dot, lhs, rhs, sizes)[0].kernels) == (groups == 400)
    assert_close(*(f(lhs, rhs, sizes, "highest") for f in (ragged_dot, reference.ragged_dot)))


@functools.cache
def compiled(architecture, implementation, _groups):
    def run(inputs, sizes, cotangent):
        with oajax.plan_for(architecture):
            function = functools.partial(ragged_dot, group_sizes=sizes, implementation=implementation)
            return with_gradients(function)(inputs, cotangent)

    return jax.jit(run)


SIZES = st.lists(st.integers(-3, 140) | st.sampled_from([0, 2**31 - 1, -(2**31)]), min_size=4, max_size=4)


@pytest.mark.usefixtures("hopper_tier")
@pytest.mark.parametrize("empty_groups", [0, 381], ids=["scanned", "cut"])
@settings(max_examples=20)
@given(SIZES, st.sampled_from([("sm_89", "cuda"), ("sm_90", "cuda"), ("sm_89", "xla")]), st.integers(0, 3))
def test_any_sizes_give_exact_sums_and_nan_stays_in_its_group(empty_groups, sizes, backend, poisoned):
    random, sizes = np.random.default_rng(0), sizes + [0] * empty_groups
    lhs, rhs, dout = (
        random.integers(-2, 3, shape).astype("f2") for shape in ((200, 72), (len(sizes), 72, 40), (200, 40))
    )
    bounds = np.minimum(np.cumsum([0, *np.maximum(sizes, 0)]), 200)
    groups = list(map(slice, bounds, bounds[1:]))
    for rows in (groups[poisoned], slice(bounds[-1], None)):
        lhs[rows] = dout[rows] = np.nan
    out, dlhs, drhs = np.zeros_like(dout), np.zeros_like(lhs), np.zeros_like(rhs)
    for group, rows in enumerate(groups):
        out[rows], dlhs[rows], drhs[group] = lhs[rows] @ rhs[group], dout[rows] @ rhs[group].T, lhs[rows].T @ dout[rows]
    run = compiled(*backend, len(sizes))
    jax.tree.map(np.testing.assert_array_equal, run((lhs, rhs), np.array(sizes, "i4"), dout), (out, (dlhs, drhs)))
    assert run._cache_size() == 1


@pytest.mark.parametrize("implementation", ["cuda", "xla", None])
def test_it_matches_jax(implementation):
    inputs, options = (
        operands(50, 3, 200, 7, "float32"),
        {"group_sizes": np.array([9, 0, 30], "i4"), "precision": "highest"},
    )
    ours = with_gradients(functools.partial(ragged_dot, implementation=implementation, **options))
    theirs = with_gradients(functools.partial(jax.lax.ragged_dot, **options))
    assert_close(jax.jit(ours)(inputs, normal(2, (50, 7))), on_cpu(theirs, inputs, normal(2, (50, 7))))


@pytest.mark.usefixtures("hopper_tier")
def test_vmap_with_shared_matrices():
    lhs, rhs = operands(140, 2, 72, 40, "float16")
    lhs, sizes = lhs.reshape(2, 70, 72), np.array([[3, 60], [70, 0]], "i4")
    ours, theirs = (jax.vmap(f, (0, None, 0)) for f in (ragged_dot, reference.ragged_dot))
    assert_accurate(lambda *xs: ours(*xs, sizes), lambda *xs: theirs(*xs, sizes), (lhs, rhs))


def test_gradients_against_differences():
    function = jax.jit(functools.partial(ragged_dot, group_sizes=np.array([2, 3]), precision="highest"))
    check_grads(function, jax.device_put(operands(6, 2, 4, 4, "float32")), order=2, modes=["rev"], eps=1e-2)


@pytest.mark.parametrize("sizes", [(0, 2, 3, 4), (5, 0, 3, 4), (5, 2, 0, 4), (5, 2, 3, 0)])
def test_empty(sizes):
    function = with_gradients(functools.partial(ragged_dot, group_sizes=np.ones(sizes[1], int)))
    out, gradients = jax.jit(function)(operands(*sizes, "float32"), np.ones((sizes[0], sizes[3]), "f4"))
    assert out.shape == (sizes[0], sizes[3]) and not any(map(np.any, (out, *gradients)))


@pytest.mark.gpu
def test_scratch_does_not_grow_with_experts_times_rows():
    lhs, rhs = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((131072, 256), (128, 256, 256)))
    run = jax.jit(with_gradients(functools.partial(ragged_dot, group_sizes=np.full(128, 1024))))
    assert run.lower((lhs, rhs), lhs).compile().memory_analysis().temp_size_in_bytes < 2**17


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"lhs": np.ones((2, 5, 3))}, ValueError, r"lhs must have shape \[M, D\]"),
        ({"rhs": np.ones((2, 4, 4))}, ValueError, r"rhs must have shape \[E, D, F\] = \(2, 3, 4\)"),
        ({"lhs": np.ones((5, 3), int), "rhs": np.ones((2, 3, 4), int)}, TypeError, "lhs must have a float dtype"),
        ({"group_sizes": np.ones(3, int)}, ValueError, r"group_sizes must have shape \[E\] = \(2,\)"),
        ({"group_sizes": np.ones(2)}, TypeError, "group_sizes must have an integer dtype"),
        ({"preferred_element_type": jnp.int32}, TypeError, "preferred_element_type must be a float dtype"),
        ({"precision": "exact"}, ValueError, "precision must be"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        ragged_dot(**{"lhs": np.ones((5, 3)), "rhs": np.ones((2, 3, 4)), "group_sizes": np.ones(2, int)} | changes)


@pytest.mark.parametrize(
    "dtypes", [("bfloat16", "float32"), ("float32", "float16"), ("float16", "bfloat16"), ("bfloat16", "int8")]
)
def test_operands_are_promoted_as_by_lax(dtypes):
    lhs, rhs = (
        np.rint(normal(0, shape)).astype(jnp.dtype(x)) for shape, x in zip([(9, 8), (2, 8, 8)], dtypes, strict=True)
    )

    def run(function):
        out, pull = jax.vjp(lambda lhs: function(lhs, rhs, np.array([4, 5], "i4")), lhs)
        return out, *pull(jnp.ones_like(out))

    ours = run(functools.partial(oajax.ragged_dot, implementation="cuda"))
    with jax.numpy_dtype_promotion("standard"), jax.default_device(jax.devices("cpu")[0]):
        jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), ours, run(jax.lax.ragged_dot))
