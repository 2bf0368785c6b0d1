"""Compiles for several H100s that are not there, and prints what tests/devices/test_traffic.py checks."""

import functools
import json

import jax
import numpy as np
from absent_h100 import H100
from jax import P
from jax.experimental import topologies
from jax.sharding import AxisType
from meshes import traffic

import oajax

TOKENS, WIDTH, HEADS, KEY_HEADS, DIM, CLASSES, EXPERTS, HIDDEN = 8192, 1024, 8, 2, 128, 32768, 16, 512
BY_TOKENS, BY_CLASSES = P("x"), P(None, "x")


def report_on(function, *operands, constants=(), devices=4, kind=AxisType.Explicit, has_gradient=True):
    """Each operand is a shape and a spec, and perhaps a dtype. The result is its own cotangent."""
    cards = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology=f"1x1x{devices}").devices
    mesh = jax.sharding.Mesh(np.array(cards), "x", axis_types=kind)

    def placed(shape, spec, dtype="bfloat16"):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, spec))

    def run(inputs, constants):
        def bound(*inputs):
            return function(*inputs, *constants)

        out, pull = jax.vjp(bound, *inputs) if has_gradient else (bound(*inputs), None)
        return out, pull and pull(out)

    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        traced = jax.jit(run).trace(*([placed(*x) for x in group] for group in (operands, constants)))
        compiled = traced.lower(lowering_platforms=("cuda",)).compile()
    assert "oajax_launch" in compiled.as_text()
    return {"traffic": traffic(compiled), "temporaries": compiled.memory_analysis().temp_size_in_bytes}


def qkv(tokens=TOKENS):
    return [((tokens, heads, DIM), BY_TOKENS) for heads in (HEADS, KEY_HEADS, KEY_HEADS)]


def ring(**options):
    attend = functools.partial(oajax.ring_attention, axis_name="x", **options)
    return lambda *qkv: jax.shard_map(attend, in_specs=BY_TOKENS, out_specs=BY_TOKENS)(*qkv)


def experts(of_experts, **options):
    def layer(x, weights, up, down, indices):
        return oajax.moe_experts(x, weights, indices, up, down)

    tokens = ((TOKENS, WIDTH), BY_TOKENS), ((TOKENS, 2), BY_TOKENS, "float32")
    matrices = ((EXPERTS, WIDTH, 2 * HIDDEN), of_experts), ((EXPERTS, HIDDEN, WIDTH), of_experts)
    return report_on(layer, *tokens, *matrices, constants=[((TOKENS, 2), BY_TOKENS, "int32")], **options)


def head(x, embedding, labels):
    return oajax.linear_cross_entropy(x, embedding.T, labels, reduction="mean")


def token_loss(x, embedding, labels):
    def f(log_prob, entropy, _):
        return log_prob + entropy

    return oajax.linear_token_loss(f, x, embedding.T, labels, temperature=0.7)


def draw(logits):
    return oajax.sample(jax.random.key(0), logits, top_p=0.9)


LABELS, FACTORS = [((TOKENS,), P(), "int32")], (((TOKENS, WIDTH), P()), ((CLASSES, WIDTH), P("x")))
PROGRAMS = {
    "ring": lambda: report_on(ring(), *qkv()),
    "causal ring": lambda: report_on(ring(is_causal=True), *qkv()),
    "causal ring of eight": lambda: report_on(ring(is_causal=True), *qkv(2 * TOKENS), devices=8),
    "window": lambda: report_on(ring(is_causal=True, local_window_size=1024), *qkv()),
    "queries": lambda: report_on(functools.partial(oajax.dot_product_attention, is_causal=True), *qkv()),
    "logits": lambda: report_on(oajax.softmax_cross_entropy, ((TOKENS, CLASSES), BY_CLASSES), constants=LABELS),
    "head": lambda: report_on(head, *FACTORS, constants=LABELS),
    "token loss": lambda: report_on(token_loss, *FACTORS, constants=LABELS),
    "sample": lambda: report_on(draw, ((32, CLASSES), BY_CLASSES), has_gradient=False),
    "experts": lambda: experts(P("x")),
    "tokens on an Auto mesh": lambda: experts(P(), kind=AxisType.Auto),
}

if __name__ == "__main__":
    print(json.dumps({name: program() for name, program in PROGRAMS.items()}))
