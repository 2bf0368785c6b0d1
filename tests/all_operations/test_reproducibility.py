"""The same inputs give the same bits."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import cotangent_like, normal, with_gradients
from attention_cases import attention, random_qkv
from mamba3_cases import bind, random_inputs, random_state

import oajax


def assert_repeatable(function, inputs, repeats=100):
    inputs = jax.device_put(inputs)
    run = jax.jit(with_gradients(function))
    cotangent = jax.device_put(cotangent_like(jax.eval_shape(function, *inputs)))
    first = run(inputs, cotangent)
    equal = jax.jit(lambda a, b: jnp.stack(jax.tree.leaves(jax.tree.map(jnp.array_equal, a, b))).all())
    assert all(jax.device_get([equal(first, run(inputs, cotangent)) for _ in range(repeats)]))


def ragged_attention(queries, keys, dim, dtype="bfloat16", *extra):
    options = {"key_value_seq_lengths": np.array([keys - 9, 3]), "query_offset": keys - queries, "is_causal": True}
    ids = (np.arange(keys - queries, keys) // 200, np.arange(keys) // 200)
    qkv = random_qkv(queries, keys, 2, 1, dim, dtype=dtype)
    return functools.partial(attention, **options, segment_ids=ids), (*qkv, *extra)


def experts(x, logits, matrices):
    weights, indices = oajax.moe_route(logits, 3, groups=4, top_groups=3, implementation="cuda")
    plan = oajax.moe_plan(indices - 1, len(matrices), implementation="cuda")
    rows = oajax.ragged_dot(
        oajax.moe_dispatch(x, plan, implementation="cuda"), matrices, plan.group_sizes, implementation="cuda"
    )
    return oajax.moe_combine(rows, weights, plan, implementation="cuda")


def expert_inputs(tokens, width, dtype="bfloat16"):
    return normal(0, (tokens, width), dtype), normal(1, (tokens, 8)), normal(2, (8, width, width), dtype)


def expert_layer(x, logits, up):
    routing, biases = oajax.moe_route(logits, 3), {"up_bias": up[:, 0], "down_bias": up[:, 1]}
    return oajax.moe_experts(x, *routing, up, up.mT, **biases, implementation="cuda")


def cross_entropy(logits):
    return oajax.softmax_cross_entropy(logits, np.arange(len(logits)) * 99 - 1, implementation="cuda")


softmax = functools.partial(oajax.softmax, implementation="cuda")
SMALL = {
    "experts": (experts, expert_inputs(101, 136)),
    "experts, float32": (experts, expert_inputs(37, 21, "float32")),
    "expert layer": (expert_layer, expert_inputs(37, 72)),
    "cross-entropy": (cross_entropy, (normal(0, (3, 20001)),)),
    "softmax, ragged": (softmax, (normal(0, (3, 20001)),)),
    "softmax, ragged in registers": (softmax, (normal(0, (3, 150001)),)),
    "softmax, packed": (softmax, (normal(0, (300, 33), "bfloat16"),)),
    "mamba3, hopper": (
        bind(oajax.mamba3_mimo, implementation="cuda"),
        (random_inputs(70, state=128, dim=64, angles=32),),
    ),
    "attention, dim 64": ragged_attention(150, 270, 64),
    "attention, dim 128": ragged_attention(150, 270, 128),
    "attention, dim 256": ragged_attention(150, 270, 256),
    "attention, bias": ragged_attention(70, 75, 24, "float32", np.ones((70, 75), "f4")),
    "attention, decoding": ragged_attention(1, 700, 64),
    "mamba3": (bind(oajax.mamba3_mimo, implementation="cuda"), (random_inputs(70, rank=3, dim=48),)),
    "mamba3, split": (
        lambda inputs: bind(oajax.mamba3_mimo, implementation="cuda")(inputs | {"initial_state": random_state(inputs)}),
        (random_inputs(530, batch=(), rank=1),),
    ),
    "mamba3_step": (
        lambda inputs: bind(oajax.mamba3_step, state=None, implementation="cuda")(inputs)[0],
        (random_inputs(3, batch=(), dim=48),),
    ),
    "softmax": (functools.partial(oajax.softmax, axis=1, implementation="cuda"), (normal(0, (2, 3000, 6)),)),
    "masked_softmax": (
        functools.partial(oajax.masked_softmax, implementation="cuda"),
        (normal(0, (3, 5, 21)), normal(1, (21,))),
    ),
    "route weights": (
        lambda p: oajax.moe_route_weights(p, np.arange(111).reshape(37, 3) % 9 - 1, implementation="cuda"),
        (np.exp(normal(0, (37, 7))),),
    ),
}


@pytest.mark.parametrize("case", SMALL)
def test_small(case):
    """These reach every kernel with ragged sizes and need no reference, so they also serve compute-sanitizer."""
    assert_repeatable(*SMALL[case], repeats=1)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [{}, {"local_window_size": (300, 0)}, {"segment_ids": np.arange(2048) // 300}],
    ids=["causal", "window", "packed"],
)
def test_attention(options):
    qkv = random_qkv(2048, 2048, 16, 4, 128)
    assert_repeatable(functools.partial(attention, is_causal=True, **options), qkv, repeats=100 if options else 1000)


@pytest.mark.gpu
def test_attention_with_a_shared_bias():
    assert_repeatable(attention, (*random_qkv(256, 256, 4, batch=(64,)), jnp.ones((4, 256, 256))))


@pytest.mark.gpu
def test_attention_with_a_sparse_mask_and_learned_scores():
    kinds, layout = jnp.arange(2048) % 5, jnp.asarray(normal(5, (8, 16, 16)) > 0)

    def function(q, k, v, table, of_kinds):
        def score_fn(logit, b, n, i, j):
            return logit + table[n, jnp.clip(i - j, -64, 63) + 64] + of_kinds[kinds[j]]

        return attention(q, k, v, mask_fn=lambda b, n, i, j: layout[n, i // 128, j // 128], score_fn=score_fn)

    assert_repeatable(function, (*random_qkv(2048, 2048, 8, 4, 128), normal(3, (8, 128)), normal(4, (5,))))


@pytest.mark.gpu
def test_mamba3():
    inputs = random_inputs(512, batch=(8,), heads=32, state=128, dim=64, angles=32)
    assert_repeatable(bind(oajax.mamba3_mimo, implementation="cuda"), (inputs,))


@pytest.mark.gpu
@pytest.mark.parametrize("function", [softmax, cross_entropy])
@pytest.mark.parametrize("length", [50_257, 600_000])
def test_softmax_on_long_lines(function, length):
    assert_repeatable(function, (jax.random.normal(jax.random.key(0), (64, length)),))


@pytest.mark.gpu
def test_experts():
    assert_repeatable(experts, expert_inputs(8192, 1024))


@pytest.mark.gpu
def test_attention_finishes_while_other_work_holds_the_processors():
    """XLA runs independent branches of a CUDA graph at once, so each call gets only some of its blocks resident."""
    qkv = jax.device_put(random_qkv(2048, 2048, 8, 8, 128))
    run = with_gradients(functools.partial(attention, is_causal=True))
    options = {"xla_gpu_graph_min_graph_size": 1, "xla_gpu_command_buffer_scheduling_mode": "CONCURRENT"}
    together = jax.jit(lambda copies: [run(qkv, qkv[0]) for qkv in copies], compiler_options=options)
    alone = jax.device_get(jax.jit(run)(qkv, qkv[0]))
    for result in [together([qkv] * 4) for _ in range(10)][-1]:
        jax.tree.map(np.testing.assert_array_equal, result, alone)


@pytest.mark.usefixtures("each_tier")
@pytest.mark.parametrize("sizes", [{"state": 128, "dim": 64, "angles": 32}, {"rank": 1}], ids=["rank 4", "rank 1"])
def test_later_tokens_change_no_earlier_bit_of_mamba3(sizes):
    inputs, others = (random_inputs(70, seed=seed, **sizes) for seed in (0, 1))
    run = jax.jit(bind(oajax.mamba3_mimo, implementation="cuda"))
    before = run(inputs)
    for name in inputs.keys() - {"weights"}:
        inputs[name][:, 41:] = others[name][:, 41:] * inputs[name].dtype.type(16)
    np.testing.assert_array_equal(run(inputs)[:, :41], before[:, :41])
