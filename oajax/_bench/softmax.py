"""Softmax rows."""

import dataclasses
import functools
import importlib.util

import jax
import jax.numpy as jnp

import oajax
from oajax._bench.case import Case, Function, beside_jnp, normals, with_implementations
from oajax._models.arrays import normal


@dataclasses.dataclass(frozen=True)
class Softmax:
    shape: tuple[int, ...]
    dtype: str

    @property
    def name(self) -> str:
        return f"softmax {'x'.join(map(str, self.shape))} {self.dtype}"

    def build(self) -> Case:
        x = normal(0, self.shape, self.dtype)
        ours, plain = with_implementations(functools.partial(oajax.softmax, axis=1))
        peers: dict[str, Function] = {"xla": plain, "jax.nn": functools.partial(jax.nn.softmax, axis=1)}
        return Case(ours, peers, (x,), bytes=(2 * x.nbytes, 5 * x.nbytes))


@dataclasses.dataclass(frozen=True)
class MaskedSoftmax:
    """Causal, with a full float mask that is not differentiated."""

    shape: tuple[int, ...]
    dtype: str = "float32"

    @property
    def name(self) -> str:
        return f"masked_softmax {'x'.join(map(str, self.shape))} {self.dtype}"

    def build(self) -> Case:
        x, mask = normals([self.shape] * 2, self.dtype)
        return beside_jnp(functools.partial(oajax.masked_softmax, scale=0.125, is_causal=True), (x,), (mask,))


@dataclasses.dataclass(frozen=True)
class CrossEntropy:
    rows: int
    vocabulary: int

    @property
    def name(self) -> str:
        return f"softmax_cross_entropy {self.rows}x{self.vocabulary} bfloat16"

    def build(self) -> Case:
        logits = normal(0, (self.rows, self.vocabulary), "bfloat16")
        labels = jax.random.randint(jax.random.key(0), (self.rows,), 0, self.vocabulary)
        ours, plain = with_implementations(oajax.softmax_cross_entropy)
        peers: dict[str, Function] = {"xla": plain}
        if importlib.util.find_spec("optax"):
            loss = importlib.import_module("optax").softmax_cross_entropy_with_integer_labels
            peers["optax"] = lambda logits, labels: loss(logits.astype("float32"), labels)
        return Case(ours, peers, (logits,), (labels,), bytes=(logits.nbytes, 3 * logits.nbytes))


@dataclasses.dataclass(frozen=True)
class RowLength:
    """A point of the sweep over row lengths."""

    length: int
    dtype: str

    @property
    def name(self) -> str:
        return f"sweep {self.length} {self.dtype}"

    def build(self) -> Case:
        x = normal(0, (_SWEEP_BYTES // jnp.dtype(self.dtype).itemsize // self.length, self.length), self.dtype)
        ours, plain = with_implementations(oajax.softmax)
        peers: dict[str, Function] = {"jax.nn": jax.nn.softmax}
        return Case(ours, peers, (x,), judge=plain, forward=False, bytes=(2 * x.nbytes, 5 * x.nbytes))


_SWEEP_BYTES = 2**28
SWEEP = [
    RowLength(length, dtype)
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
    MaskedSoftmax((131072, 32, 32)),
    MaskedSoftmax((262144, 20, 20)),
    MaskedSoftmax((32, 2048, 2048)),
    MaskedSoftmax((32, 2048, 2048), "bfloat16"),
    CrossEntropy(8192, 131072),
    *(Softmax(shape, dtype) for dtype in ("float32", "bfloat16") for shape in _SHAPES),
]
