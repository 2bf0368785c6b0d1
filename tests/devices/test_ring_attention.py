"""Ring attention on four CPU devices, with real kernels on the host executor."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import assert_accurate, normal, on_cpu, with_gradients
from attention_cases import with_shared_parts
from jax import P
from meshes import make_mesh, run_on_shards
from operations import assert_close, gradient_of

import oajax
from oajax import reference
from oajax._ops.attention.ring.schedule import choose_ring, position

pytestmark = pytest.mark.usefixtures("host_executor")
IDS = np.repeat([3, 1, 3, 0], [5, 30, 1, 12])[None]


def on_ring(devices, implementation="cuda", ids=None, **options):
    """A function of whole arrays: query, key, value and perhaps the scale."""
    mesh = jax.make_mesh((devices,), ("ring",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:devices])
    ring = functools.partial(oajax.ring_attention, axis_name="ring", implementation=implementation, **options)
    mapped = jax.shard_map(
        lambda qkv, ids, scale: ring(*qkv, segment_ids=ids, scale=scale),
        mesh=mesh,
        in_specs=(P(None, "ring"), P(None, "ring"), P()),
        out_specs=P(None, "ring"),
    )
    return lambda q, k, v, scale=None: mapped((q, k, v), ids, scale)


def random_qkv(length, dim=16, dtype="float32"):
    return tuple(normal(seed, (1, length, heads, dim), dtype) for seed, heads in enumerate((4, 2, 2)))


@pytest.mark.parametrize(
    ("implementation", "is_causal", "ids"),
    [("cuda", True, IDS), ("cuda", False, None), (None, True, IDS), ("xla", True, IDS)],
)
def test_it_equals_attention_on_the_whole_sequence(implementation, is_causal, ids):
    options, inputs = {"is_causal": is_causal, "precision": "highest"}, (*random_qkv(48), np.float32(0.4))

    def whole(q, k, v, scale):
        return reference.dot_product_attention(q, k, v, scale=scale, segment_ids=ids, **options)

    ours = jax.jit(gradient_of(on_ring(4, implementation, ids, **options), range(4)))(*inputs)
    assert_close(ours, on_cpu(gradient_of(whole, range(4)), *inputs))


@pytest.mark.parametrize("size", [1, 1e-9])
@pytest.mark.usefixtures("narrowed_attention")
def test_float32_on_float16_copies(size):
    """The first shard's values are of that size, and so may not fit."""
    q, k, v = random_qkv(140, 32)
    v[:, :70] *= size
    whole = functools.partial(reference.dot_product_attention, is_causal=True)
    with oajax.plan_for("sm_90"):
        assert_accurate(on_ring(2, is_causal=True), whole, (q, k, v), tf32=True)


@pytest.mark.usefixtures("large_attention")
def test_bfloat16_on_the_hopper_tier():
    with oajax.plan_for("sm_90"):
        whole = functools.partial(reference.dot_product_attention, is_causal=True)
        assert_accurate(on_ring(2, is_causal=True), whole, random_qkv(140, 64, "bfloat16"))


@pytest.mark.parametrize(("architecture", "dtype"), [("sm_89", "float16"), ("sm_90", "bfloat16")])
@pytest.mark.usefixtures("large_attention")
def test_keys_and_values_that_share_a_large_part(architecture, dtype):
    whole = functools.partial(reference.dot_product_attention, is_causal=True)
    with oajax.plan_for(architecture):
        assert_accurate(on_ring(2, is_causal=True), whole, with_shared_parts(*random_qkv(140, 64, dtype)))


@pytest.mark.parametrize("implementation", ["cuda", None])
def test_its_tangent_and_second_derivatives(implementation):
    options, qkv = {"is_causal": True, "precision": "highest"}, random_qkv(48)

    def derivatives(function):
        def push(function):
            return lambda *qkv: jax.jvp(function, qkv, qkv)[1]

        return lambda *qkv: (gradient_of(push(function), range(3))(*qkv), push(gradient_of(function, range(3)))(*qkv))

    whole = functools.partial(reference.dot_product_attention, segment_ids=IDS, **options)
    ours = jax.jit(derivatives(on_ring(4, implementation, IDS, **options)))(*qkv)
    assert_close(ours, on_cpu(derivatives(whole), *qkv))


def with_everything(attention, table):
    """A function of the query, the key, the value, the sinks, a table of distances and a gate for each key."""
    prefix = jnp.asarray(np.arange(64) % 5 == 0)

    def function(q, k, v, sinks, distances, gates):
        return attention(
            q,
            k,
            v,
            sinks=sinks,
            softcap=3.0,
            mask_fn=lambda b, n, i, j: (i - j < 20 + n) | prefix[j],
            score_fn=lambda logit, b, n, i, j: (
                logit + distances[n, jnp.clip(i - j, -4, 4) + 4] + jnp.where(i % 3 > 0, gates[j], 0)
            ),
        )

    return function, (normal(4, (4,)), normal(5, (4, 9)), normal(6, (table,)))


def ring_of(devices, **fixed):
    """Like `dot_product_attention` on whole arrays. Its other arrays are closed over."""

    def attention(*qkv, **options):
        return on_ring(devices, **fixed, **options)(*qkv)

    return attention


@pytest.mark.parametrize(("implementation", "devices", "length"), [("cuda", 4, 48), ("cuda", 3, 33), (None, 3, 33)])
def test_every_option_at_once(implementation, devices, length):
    options = {"is_causal": True, "precision": "highest"}
    ours, others = with_everything(ring_of(devices, implementation=implementation, **options), length)
    whole, _ = with_everything(functools.partial(reference.dot_product_attention, **options), length)
    inputs = (*random_qkv(length), *others)
    assert_close(jax.jit(gradient_of(ours, range(6)))(*inputs), on_cpu(gradient_of(whole, range(6)), *inputs))


def test_the_tangent_of_every_option():
    ours, others = with_everything(ring_of(3, implementation=None, is_causal=True), 33)
    whole, _ = with_everything(functools.partial(reference.dot_product_attention, is_causal=True), 33)
    inputs = (*random_qkv(33), *others)
    assert_close(*(on_cpu(lambda *xs, f=f: jax.jvp(f, xs, xs), *inputs) for f in (ours, whole)))


@pytest.mark.parametrize(("architecture", "dtype"), [("sm_89", "float16"), ("sm_90", "bfloat16")])
@pytest.mark.usefixtures("large_attention")
def test_a_cap_and_sinks_beside_keys_that_share_a_large_part(architecture, dtype):
    def function(attention):
        return lambda q, k, v, sinks: attention(q, k, v, sinks=sinks, softcap=30.0, is_causal=True)

    inputs = (*with_shared_parts(*random_qkv(280, 64, dtype)), normal(4, (4,)))
    with oajax.plan_for(architecture):
        assert_accurate(function(ring_of(2)), function(reference.dot_product_attention), inputs)


def test_learned_slopes_in_bfloat16():
    def function(attention):
        return lambda q, k, v, slopes: attention(
            q, k, v, score_fn=lambda logit, b, n, i, j: logit + slopes[n] * (j - i).astype(logit.dtype), is_causal=True
        )

    inputs = (*random_qkv(280, 32, "bfloat16"), np.float32([0.5, 0.1, 0.01, 0]))
    assert_accurate(function(ring_of(4)), function(reference.dot_product_attention), inputs)


@pytest.mark.parametrize(
    ("implementation", "window", "keys"),
    [
        ("cuda", (14, 3), 48),
        (None, (30, 30), 48),
        (None, (None, -13), 48),
        (None, (5, 0), 24),
        (None, (40, -2), 48),
        ("cuda", "traced", 48),
    ],
    ids=str,
)
def test_windows(implementation, window, keys):
    def function(attention):
        def with_side(q, k, v, side):
            sides = (side, side) if window == "traced" else window
            return attention(q, k, v, local_window_size=sides, is_causal=window == "traced", precision="highest")

        return jax.jit(gradient_of(with_side, range(3)))(random_qkv(48)[0], *random_qkv(keys)[1:], 7)

    assert_close(function(ring_of(4, implementation=implementation)), function(reference.dot_product_attention))


@pytest.mark.parametrize("window", [(None, -7), (5, -2)], ids=["balanced", "plain"])
def test_keys_that_the_window_hides_from_every_query_may_hold_nan(window):
    q, k, v = random_qkv(24)
    k[:, window[1] :] = v[:, window[1] :] = np.nan
    options = {"local_window_size": window, "precision": "highest"}
    whole = gradient_of(functools.partial(reference.dot_product_attention, **options), range(3))
    assert_close(jax.jit(gradient_of(on_ring(4, **options), range(3)))(q, k, v), on_cpu(whole, q, k, v))


@pytest.mark.parametrize(
    ("axes", "spec", "dtype"),
    [
        (("model", "data"), P(None, ("model", "data")), "float32"),
        ("model", P("data", "model"), "bfloat16"),
        ("model", P(None, "model", "data"), "float16"),
    ],
    ids=["two axes in another order", "beside an Explicit batch", "beside Explicit heads"],
)
def test_on_a_mesh_of_two_axes(axes, spec, dtype):
    mesh = make_mesh(*[jax.sharding.AxisType.Explicit] * 2)
    ring = functools.partial(oajax.ring_attention, axis_name=axes, is_causal=True, implementation="cuda")
    names, along = set(jax.tree.leaves(axes)), P(None, axes)
    mapped = jax.shard_map(ring, mesh=mesh, in_specs=along, out_specs=along, axis_names=names)
    qkv = [np.concatenate([x, x[:, ::-1]]) for x in random_qkv(16, dtype=dtype)]
    whole = functools.partial(reference.dot_product_attention, is_causal=True)
    ours, _ = run_on_shards(with_gradients(mapped), (tuple(qkv), qkv[0]), mesh, spec)
    expected = on_cpu(with_gradients(whole), tuple(qkv), qkv[0])
    assert_close(*jax.tree.map(np.float32, (ours, expected)), 0.02)


@pytest.mark.parametrize(("queries", "keys"), [(0, 8), (8, 0), (0, 0)])
def test_empty_shards(queries, keys):
    qkv = random_qkv(queries)[0], *random_qkv(keys)[1:]
    out, gradients = jax.jit(with_gradients(on_ring(2, is_causal=True)))(qkv, qkv[0])
    assert not any(np.any(x) for x in (out, *gradients)) and [x.shape for x in gradients] == [x.shape for x in qkv]


def test_a_function_that_the_kernels_cannot_run():
    def mask_fn(b, n, i, j):
        return jnp.sort(jnp.stack([i, j]))[0] == j

    with pytest.raises(ValueError, match="the kernels cannot run mask_fn, because it uses the primitive sort"):
        jax.jit(on_ring(2, mask_fn=mask_fn))(*random_qkv(8))


def test_huge_logits_keep_the_count_of_keys():
    q, k, v = random_qkv(8)
    out, (_, _, dv) = jax.jit(with_gradients(on_ring(4, precision="highest")))(
        (0 * q + 2**15, 0 * k + 2**15, v), 0 * q + 1
    )
    assert_close((out[:, :, ::2], dv), (np.broadcast_to(v.mean(1, keepdims=True), v.shape), np.full_like(v, 2)))


def test_second_derivatives():
    def curvature(implementation):
        first = gradient_of(on_ring(2, implementation, is_causal=True, precision="highest"), 1)
        return jax.jit(gradient_of(lambda *qkv: first(*qkv)[1], range(3)))(*random_qkv(8))

    assert_close(curvature("cuda"), curvature("xla"))


@pytest.mark.parametrize("devices", [2, 3, 8])
@pytest.mark.parametrize("length", [6, 7])
def test_a_causal_ring_visits_each_pair_once_and_its_devices_work_alike_in_every_step(devices, length):
    ring, index = choose_ring("ring", devices, length, length, (None, 0)), jnp.arange(length)

    def pairs_of(block):
        """The positions of the queries and the keys, and what the kernels let them see."""
        i, j = index[:, None], index[None]
        sees = (j - i <= block.query_offset) & (i < block.query_length) & (j < block.key_length)
        return position(block.queries, i), position(block.keys, j), sees

    def steps(_):
        hops = [[ring.block_with((ring.device - hop) % devices)] for hop in range(1, devices)]
        return [list(map(pairs_of, blocks)) for blocks in (ring.own_blocks(), *hops)]

    visits, causal = np.zeros((devices * length,) * 2, int), np.tri(devices * length, dtype=int)
    for blocks in jax.device_get(jax.jit(jax.vmap(steps, axis_name="ring"))(np.zeros(devices))):
        for queries, keys, sees in blocks:
            np.add.at(visits, (queries, keys), sees)
        assert np.ptp(sum(sees.sum((1, 2)) for *_, sees in blocks)) <= length % 2 * length
    np.testing.assert_array_equal(visits, causal)


@pytest.mark.parametrize(
    ("band", "legs"),
    [
        ((0, 0), []),
        ((-1, 0), [(1, 1, False)]),
        ((-16, 16), [(1, 1, False), (-1, 1, False)]),
        ((-17, 0), [(1, 2, False)]),
        ((-3, 17), [(1, 1, False), (-1, 2, False)]),
        ((-47, 0), [(1, 3, False)]),
        ((-48, 0), [(1, 3, True)]),
        ((-17, 17), [(1, 3, True)]),
        ((-(2**70), 2**70), [(1, 3, True)]),
    ],
    ids=str,
)
def test_keys_go_only_as_far_as_the_window_reaches(band, legs):
    assert list(choose_ring("ring", 4, 16, 16, band).legs) == legs


def test_the_next_shard_leaves_without_waiting_for_the_kernel():
    def equations(jaxpr):
        for equation in jaxpr.eqns:
            yield equation
            for inner in equation.params.values():
                if hasattr(inner, "eqns"):
                    yield from equations(inner)

    traced = jax.make_jaxpr(with_gradients(on_ring(4)))(random_qkv(8), random_qkv(8)[0])
    loops = [equation.params["jaxpr"].jaxpr for equation in equations(traced) if equation.primitive.name == "scan"]
    assert len(loops) == 2
    for body in loops:
        sent = [x for equation in body.eqns if equation.primitive.name == "ppermute" for x in equation.invars]
        assert len(sent) >= 2 and set(sent) <= set(body.invars)


def on_mapped_shards(q, k, v, ids=None, wrap=lambda f: f, **options):
    @wrap
    def ring(q, k, v, ids):
        return oajax.ring_attention(q, k, v, axis_name="ring", segment_ids=ids, implementation="cuda", **options)

    shards = jax.tree.map(lambda x: x.reshape(1, 4, -1, *x.shape[2:]), (q, k, v, ids))
    return jax.vmap(ring, 1, 1, axis_name="ring")(*shards).reshape(q.shape)


@pytest.mark.parametrize(
    ("dtype", "wrap"),
    [("float32", jax.jit), ("bfloat16", jax.checkpoint), ("float16", lambda f: f), ("float16", jax.vmap)],
)
def test_a_gradient_outside_a_vmap_over_the_shards(dtype, wrap):
    whole = functools.partial(reference.dot_product_attention, is_causal=True, segment_ids=IDS)
    mapped = functools.partial(on_mapped_shards, ids=IDS, wrap=wrap, is_causal=True)
    assert_accurate(mapped, whole, random_qkv(48, dtype=dtype), tf32=dtype == "float32")


@pytest.mark.gpu
@pytest.mark.usefixtures("each_tier", "large_attention")
@pytest.mark.parametrize(("dtype", "dim"), [("bfloat16", 128), ("float16", 64), ("float32", 64)])
@pytest.mark.parametrize("options", [{"is_causal": True}, {"local_window_size": (700, 90)}], ids=["causal", "window"])
def test_a_ring_under_vmap_on_a_gpu(dtype, dim, options):
    """Only one of a ring's blocks has the sinks, and the others get -inf."""

    def function(attention):
        return lambda q, k, v, sinks: attention(q, k, v, sinks=sinks, softcap=30.0, **options)

    inputs = (*random_qkv(1200, dim, dtype), normal(4, (4,)))
    ring, whole = function(on_mapped_shards), function(reference.dot_product_attention)
    assert_accurate(ring, whole, inputs, tf32=dtype == "float32")


@pytest.mark.filterwarnings("error")
def test_shards_of_one_query_draw_no_warning():
    q, (_, k, v) = random_qkv(4)[0], random_qkv(8)
    for ring in (on_ring(4, is_causal=True), functools.partial(on_mapped_shards, is_causal=True)):
        assert jax.eval_shape(ring, q, k, v).shape == q.shape


def test_outside_shard_map():
    with pytest.raises(ValueError, match="axis_name must be an axis of an enclosing shard_map or vmap, got 'ring'"):
        oajax.ring_attention(*random_qkv(4), axis_name="ring")


@pytest.mark.gpu
def test_a_ring_of_one_gpu():
    ring = functools.partial(oajax.ring_attention, axis_name="ring", is_causal=True, implementation="cuda")
    mapped = jax.shard_map(
        ring, mesh=jax.sharding.Mesh(jax.devices()[:1], "ring"), in_specs=P(None, "ring"), out_specs=P(None, "ring")
    )
    assert_accurate(
        mapped, functools.partial(reference.dot_product_attention, is_causal=True), random_qkv(300, 64, "bfloat16")
    )
