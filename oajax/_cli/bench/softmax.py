"""Softmax rows."""

import dataclasses
import functools

import jax

import oajax
from oajax._cli.bench.case import Case, Function, normal, with_implementations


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
        ours, plain = with_implementations(functools.partial(oajax.masked_softmax, scale=0.125, is_causal=True))
        return Case(ours, {"xla": plain}, (normal(0, self.shape, self.dtype),), (normal(1, self.shape, self.dtype),))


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
    *(Softmax(shape, dtype) for dtype in ("float32", "bfloat16") for shape in _SHAPES),
]
