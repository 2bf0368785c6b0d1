"""NVRTC compiles a covering set of variants for each architecture, within the card's shared memory."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy import with_gradients
from attention_cases import push_attention
from mamba3_cases import bind, random_inputs

import oajax
from oajax._runtime import compiler, lowering
from oajax._runtime.architecture import Architecture

SHARED_BYTES = {"sm_80": 166_912, "sm_89": 101_376, "sm_90a": 232_448, "sm_100": 232_448, "sm_120": 101_376}
Shaped = jax.ShapeDtypeStruct
run_nvrtc_once = functools.cache(compiler.run_nvrtc)  # Variants have kernels in common.


def attention(queries, keys, dim, dtype, *extra, **options):
    qkv = [Shaped((2, length, heads, dim), dtype) for length, heads in ((queries, 4), (keys, 2), (keys, 2))]
    return functools.partial(oajax.dot_product_attention, **options), *qkv, *extra


def tangent(*sizes, **options):
    """Its gradient is the second derivative."""
    function, *qkv = attention(*sizes, **options)
    return push_attention(function), tuple(qkv), tuple(qkv)


IDS = np.zeros((2, 512), int)


def experts(x, matrices):
    plan = oajax.moe_plan(IDS[:, :8], len(matrices))
    return oajax.moe_combine(oajax.ragged_dot(oajax.moe_dispatch(x, plan), matrices, plan.group_sizes), x[:, :8], plan)


def expert_layer():
    def layer(x, up, down, up_bias, down_bias):
        return oajax.moe_experts(x, x[:, :8], jnp.zeros((4096, 8), int), up, down, up_bias=up_bias, down_bias=down_bias)

    shapes = [(4096, 512), (8, 512, 1024), (8, 512, 512), (8, 1024), (8, 512)]
    return layer, *(Shaped(shape, "bfloat16") for shape in shapes)


def dense_layer(x, up, down):
    return oajax.moe_experts(x, x[:, :1], jnp.zeros((len(x), 1), int), up, down)


def tied_head(x, embedding):
    return oajax.linear_token_loss(lambda p, h, _: p * h, x, embedding.T, x.argmax(1), temperature=0.7)


def programmable(q, k, v, table):
    options = {
        "mask_fn": lambda b, n, i, j: j // 3 <= i,
        "score_fn": lambda x, b, n, i, j: jnp.tanh(x) + table[n, i - j],
    }
    dropout = {"dropout_rate": 0.1, "dropout_rng": jax.random.key(0)}
    return oajax.dot_product_attention(q, k, v, np.ones((512, 512), "f4"), IDS[0] == 0, **options, **dropout)


def learned(q, k, v, table):
    return oajax.dot_product_attention(
        q, k, v, is_causal=True, score_fn=lambda x, b, n, i, j: x + table[n, jnp.clip(i - j, 0, 127)]
    )


def learned_scale(q, k, v, scale):
    return oajax.dot_product_attention(q, k, v, scale=scale, is_causal=True)


def shared_axes(q, bias):
    """The bias is shared along the middle one of three batch axes."""
    return oajax.dot_product_attention(q, q, q, bias)


def paged(queries, heads, dim, dtype, page=16, *, is_invariant=False, **options):
    """It has no gradient."""

    def attend(query, pages):
        with oajax.batch_invariant(is_invariant):
            values = None if "value_dim" in options else pages
            return oajax.paged_attention(query, pages, values, IDS, IDS[:, 0], **options)

    return attend, Shaped((2, queries, heads, dim), dtype), Shaped((9, page, 1, dim), dtype)


def sample(logits):
    return oajax.sample(jax.random.key(0), logits, top_k=50, top_p=0.9, min_p=0.01).log_prob


def eight_bits(x, pages):
    """A cache and experts, whose few rows widen them in the kernels."""
    pool, matrices = oajax.quantize(pages, (128,)), jax.lax.stop_gradient(pages).reshape(-1, 128, 256)
    heads = oajax.paged_attention(jax.lax.stop_gradient(x).reshape(2, 1, -1, 128), pool, pool, IDS, IDS[:, 0])
    up, down = oajax.quantize(matrices, (128, 128)), oajax.quantize(matrices[..., :128], (128, 1))
    return oajax.moe_experts(x + heads.reshape(x.shape), x[:, :2], jnp.zeros((len(x), 2), int), up, down)


VARIANTS = {
    "attention": attention(512, 512, 128, "bfloat16", is_causal=True, segment_ids=IDS),
    "attention, widest documents": (
        oajax.batch_invariant()(attention(512, 512, 256, "float16", segment_ids=IDS, mask=IDS[0] == 0)[0]),
        *attention(512, 512, 256, "float16", Shaped((512, 512), "float32"))[1:],
    ),
    "attention, dim 64": attention(512, 512, 64, "float16", softcap=30.0, query_seq_lengths=IDS[:, 0]),
    "attention, dim 128": attention(4096, 4096, 128, "bfloat16", softcap=30.0, is_causal=True),
    "attention, dim 256": attention(512, 512, 256, "bfloat16", softcap=30.0),
    "attention, dim 80": attention(4096, 4096, 80, "bfloat16", is_causal=True),
    "attention, dim 160": attention(512, 512, 160, "bfloat16"),
    "attention, decoding": attention(1, 4096, 72, "float16", softcap=30.0, sinks=np.ones(4)),
    "attention, widest": attention(512, 512, 256, "float32", Shaped((512, 512), "float32")),
    "attention, narrowed": attention(4096, 4096, 64, "float32", is_causal=True),
    "attention, narrowed and widest": attention(4096, 4096, 256, "float32", Shaped((4096, 4096), "float32")),
    "attention, highest and widest": attention(4096, 4096, 256, "float32", precision="highest"),
    "attention, learned scale": (learned_scale, *attention(4096, 4096, 128, "float32", Shaped((), "float32"))[1:]),
    "attention, highest": attention(20, 20, 16, "float32", precision="highest"),
    "attention, programmable": (programmable, *attention(512, 512, 128, "bfloat16", Shaped((4, 9), "float32"))[1:]),
    "attention, learned distances": (learned, *attention(4096, 4096, 128, "bfloat16", Shaped((4, 128), "float32"))[1:]),
    "attention, shared axes": (
        shared_axes,
        Shaped((2, 3, 2, 200, 2, 64), "bfloat16"),
        Shaped((2, 1, 2, 2, 200, 200), "bfloat16"),
    ),
    "tangent": tangent(512, 512, 128, "bfloat16", is_causal=True),
    "tangent, dim 64": tangent(512, 512, 64, "float16", sinks=np.ones(4)),
    "tangent, narrowed": tangent(4096, 4096, 128, "float32"),
    "tangent, widest": tangent(512, 512, 256, "float32", mask=IDS[0] == 0, bias=np.ones((512, 512), "f4")),
    "tangent, widest second derivative": tangent(512, 512, 128, "float32", bias=np.ones((512, 512), "f4")),
    "paged, mixed": paged(100, 7, 128, "bfloat16", query_lengths=IDS[:, 0]),
    "paged, latent": paged(1, 16, 576, "bfloat16", value_dim=512),
    "paged, widest": paged(9, 16, 576, "float32", page=3, value_dim=512),
    "paged, invariant and widest": paged(1, 16, 576, "float16", is_invariant=True, value_dim=512),
    "linear": (oajax.linear, Shaped((8, 4096), "bfloat16"), Shaped((4096, 4096), "bfloat16")),
    "rms_norm": (oajax.rms_norm, Shaped((8, 4096), "bfloat16"), Shaped((4096,), "float32")),
    "mamba3": (bind(oajax.mamba3_mimo), random_inputs(600, state=128, dim=64, angles=64)),
    "mamba3, two blocks": (
        bind(oajax.mamba3_mimo, lengths=IDS[:, 0]),
        random_inputs(99, rank=1, state=128, dim=128, angles=64),
    ),
    "mamba3, widest": (bind(oajax.mamba3_mimo), random_inputs(64, rank=1, state=256, dim=128, dtype="float32")),
    "mamba3, split": (bind(oajax.mamba3_mimo, return_state=True), random_inputs(600, rank=1, dtype="float16")),
    "mamba3_step": (bind(oajax.mamba3_step, state=None), random_inputs(2, batch=(), rank=1)),
    "softmax, cut": (oajax.softmax, Shaped((4, 100_000), "float16")),
    "softmax, inner": (functools.partial(oajax.softmax, axis=1), Shaped((4, 1024, 64), "float32")),
    "softmax, widest inner": (functools.partial(oajax.softmax, axis=1), Shaped((4, 1024, 64), "bfloat16")),
    "softmax, widest interleaved": (functools.partial(oajax.softmax, axis=1), Shaped((4, 2000, 27), "float16")),
    "masked_softmax": (oajax.masked_softmax, Shaped((4, 32, 32), "bfloat16"), Shaped((32, 32), "float32")),
    "softmax, cluster": (
        functools.partial(oajax.log_softmax, where=np.ones(50257, bool)),
        Shaped((4, 50257), "float32"),
    ),
    "softmax, packed": (oajax.softmax, Shaped((4, 33), "bfloat16")),
    "cross-entropy": (functools.partial(oajax.softmax_cross_entropy, labels=IDS[0]), Shaped((512, 50257), "bfloat16")),
    "router": (
        lambda x: oajax.moe_route(x, 8, groups=1024, top_groups=9, normalize=False)[0],
        Shaped((9, 1024), "float32"),
    ),
    "experts": (experts, Shaped((2, 256), "bfloat16"), Shaped((16384, 256, 256), "bfloat16")),
    "expert layer": expert_layer(),
    "dense layer": (dense_layer, *(Shaped(x, "bfloat16") for x in [(8192, 512), (1, 512, 4096), (1, 2048, 512)])),
    "head": (tied_head, Shaped((8192, 512), "bfloat16"), Shaped((50257, 512), "bfloat16")),
    "odd widths": (
        functools.partial(oajax.ragged_dot, group_sizes=IDS[:, 0]),
        Shaped((4096, 515), "float16"),
        Shaped((2, 515, 514), "float16"),
    ),
    "cross-entropy with options": (
        functools.partial(oajax.softmax_cross_entropy, labels=IDS[0], softcap=30.0, z_loss=1e-4, label_smoothing=0.1),
        Shaped((512, 50257), "bfloat16"),
    ),
    "route weights": (lambda p: oajax.moe_route_weights(p, jnp.zeros((9, 8), int)), Shaped((9, 128), "float32")),
    "layer_norm": (oajax.layer_norm, Shaped((8, 65536), "bfloat16")),
    "layer_norm, many rows": (oajax.layer_norm, Shaped((4096, 768), "bfloat16"), Shaped((768,), "float32")),
    "eight bits, widest": (eight_bits, Shaped((8, 128), "bfloat16"), Shaped((1024, 16, 1, 128), "bfloat16")),
    "sample": (sample, Shaped((32, 151936), "bfloat16")),
    "sample, widest whole row": (sample, Shaped((32, 9001), "float32")),
}


# The portable kernels have the same source everywhere, so each variant takes one architecture in turn. The widest,
# whose tiles depend on the card, take each size of shared memory. Those with kernels of another tier take sm_90a too.
IN_TURN = dict(zip(VARIANTS, itertools.cycle(["sm_80", "sm_89", "sm_100", "sm_120"])))


def architectures_for(variant):
    function, *inputs = VARIANTS[variant]
    with oajax.plan_for("sm_90"):
        has_own_kernels = any(call.tier != "portable" for call in oajax.explain(function, *inputs))
    if "widest" in variant:
        return ["sm_80", "sm_89", "sm_90a"]
    return [IN_TURN[variant], *["sm_90a"] * has_own_kernels]


def assert_compiles(variant, planned, compiled, monkeypatch):
    """Returns ptxas's reports."""
    binaries, reports = [], []

    def run_and_keep_report(*arguments):
        symbol, image, report = run_nvrtc_once(*arguments)
        reports.append(report)
        return symbol, image, report

    def compile_and_keep(source, _local):
        binaries.append(compiler.compile_kernel.__wrapped__(source, Architecture.parse(compiled)))
        return binaries[-1]

    monkeypatch.setattr(compiler.cache, "read", lambda _key: None)  # A cached kernel has no report.
    monkeypatch.setattr(compiler, "run_nvrtc", run_and_keep_report)
    monkeypatch.setitem(vars(lowering.CUDA), "compile", compile_and_keep)
    function, *inputs = VARIANTS[variant]
    with oajax.plan_for(planned):
        if "paged" in variant:
            traced = jax.jit(function).trace(*inputs)
        else:
            traced = jax.jit(with_gradients(function)).trace(inputs, jax.eval_shape(function, *inputs))
        traced.lower(lowering_platforms=("cuda",))
    assert len(binaries) >= 2
    assert all(binary.image.startswith(b"\x7fELF") for binary in binaries)
    assert max(binary.shared_bytes for binary in binaries) <= SHARED_BYTES[compiled]
    # Spills take less. A kernel whose members the compiler failed to fold takes more.
    assert max(map(int, re.findall(r"(\d+) bytes stack frame", "".join(reports)))) < 2048
    gemms = "".join(report for report in reports if re.search("hopper_(gemm|experts|logits|accumulate)", report))
    assert max(map(int, re.findall(r"(\d+) bytes stack frame", gemms)), default=0) < 256
    # ptxas then waits for each product before it starts the next, which no result shows. With every option at once, the
    # backward pass has too few registers to avoid that.
    assert variant == "attention, programmable" or "serialized" not in "".join(reports)
    return reports


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_variant(variant, monkeypatch):
    for architecture in architectures_for(variant):
        assert_compiles(variant, architecture, architecture, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("queries", [128, 8192], ids=["split", "whole"])
def test_the_widest_forward_pass_spills_nothing(queries, monkeypatch):
    monkeypatch.setitem(VARIANTS, "wide", attention(queries, 8192, 256, "bfloat16"))
    (report,) = (text for text in assert_compiles("wide", "sm_90a", "sm_90a", monkeypatch) if "hopper_forward" in text)
    assert " 0 bytes spill stores" in report


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["sm_100", "sm_120"])
def test_later_architectures_can_compile_the_cluster_tier(architecture, monkeypatch):
    assert_compiles("softmax, cluster", "sm_90", architecture, monkeypatch)
