"""Softmax rows."""

import functools
import importlib.util

import jax
import jax.numpy as jnp

import oajax
from oajax._bench.case import Case, Function, beside_jnp, normals, with_implementations
from oajax._bench.row import row_named
from oajax._models.arrays import normal


@row_named("softmax {shape} {dtype}")
def softmax(shape: tuple[int, ...], dtype: str) -> Case:
    x = normal(0, shape, dtype)
    ours, plain = with_implementations(functools.partial(oajax.softmax, axis=1))
    peers: dict[str, Function] = {"xla": plain, "jax.nn": functools.partial(jax.nn.softmax, axis=1)}
    return Case(ours, peers, (x,), bytes=(2 * x.nbytes, 5 * x.nbytes))


@row_named("masked_softmax {shape} {dtype}")
def masked_softmax(shape: tuple[int, ...], dtype: str = "float32") -> Case:
    """Causal, with a full float mask that is not differentiated."""
    x, mask = normals([shape] * 2, dtype)
    return beside_jnp(functools.partial(oajax.masked_softmax, scale=0.125, is_causal=True), (x,), (mask,))


@row_named("softmax_cross_entropy {rows}x{vocabulary} bfloat16")
def cross_entropy(rows: int, vocabulary: int) -> Case:
    logits = normal(0, (rows, vocabulary), "bfloat16")
    labels = jax.random.randint(jax.random.key(0), (rows,), 0, vocabulary)
    ours, plain = with_implementations(oajax.softmax_cross_entropy)
    peers: dict[str, Function] = {"xla": plain}
    if importlib.util.find_spec("optax"):
        loss = importlib.import_module("optax").softmax_cross_entropy_with_integer_labels
        peers["optax"] = lambda logits, labels: loss(logits.astype("float32"), labels)
    return Case(ours, peers, (logits,), (labels,), bytes=(logits.nbytes, 3 * logits.nbytes))


@row_named("sweep {length} {dtype}")
def row_length(length: int, dtype: str) -> Case:
    """A point of the sweep over row lengths."""
    x = normal(0, (_SWEEP_BYTES // jnp.dtype(dtype).itemsize // length, length), dtype)
    ours, plain = with_implementations(oajax.softmax)
    return Case(ours, {"jax.nn": jax.nn.softmax}, (x,), judge=plain, forward=False, bytes=(2 * x.nbytes, 5 * x.nbytes))


_SWEEP_BYTES = 2**28
SWEEP = [
    row_length(length, dtype)
    for dtype in ("float32", "bfloat16")
    for length in sorted({2**power + step for power in range(1, 21) for step in (-1, 0, 1)} - {1})
]
_SHAPES = [
    (4194304, 32),
    (131072, 1024),
    (16384, 8192),
    (4096, 32768),
    (2048, 50257),
    (1024, 131072),
    (512, 262144),
    (128, 1024, 1024),
    (64, 21, 65536),
    (4, 4194304),
]
ROWS = [
    masked_softmax((131072, 32, 32)),
    masked_softmax((262144, 20, 20)),
    masked_softmax((32, 2048, 2048)),
    masked_softmax((32, 2048, 2048), "bfloat16"),
    cross_entropy(8192, 131072),
    *(softmax(shape, dtype) for dtype in ("float32", "bfloat16") for shape in _SHAPES),
]
