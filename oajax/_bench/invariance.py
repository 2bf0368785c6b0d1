"""Rows inside `batch_invariant`, beside the default mode and XLA's GEMMs and norms."""

import dataclasses
from typing import Any

import jax.numpy as jnp

import oajax
from oajax._bench.attention import Attention
from oajax._bench.case import Case, beside_jnp, normals, with_implementations
from oajax._bench.serving import Decoding


@dataclasses.dataclass(frozen=True)
class Invariant:
    """Another row, beside itself outside the context."""

    row: Any

    @property
    def name(self) -> str:
        return f"invariant {self.row.name}"

    def build(self) -> Case:
        case = self.row.build()
        inside = oajax.batch_invariant()(case.ours)
        return dataclasses.replace(case, ours=inside, peers={"default": case.ours}, judge=None, recorded={})


@dataclasses.dataclass(frozen=True)
class Linear:
    rows: int
    k: int
    width: int
    backward: bool = False

    @property
    def name(self) -> str:
        return f"invariant linear {self.rows}x{self.k}x{self.width} bfloat16"

    def build(self) -> Case:
        inputs = normals([(self.rows, self.k), (self.k, self.width)], "bfloat16")
        flops = 2.0 * self.rows * self.k * self.width
        case = Case(with_implementations(oajax.linear)[0], {"jnp.dot": jnp.dot}, inputs, backward=self.backward)
        if self.backward:
            return dataclasses.replace(case, flops=(flops, 3 * flops))
        return dataclasses.replace(case, bytes=(inputs[1].nbytes, 0))


@dataclasses.dataclass(frozen=True)
class RmsNorm:
    rows: int
    width: int

    @property
    def name(self) -> str:
        return f"invariant rms_norm {self.rows}x{self.width} bfloat16"

    def build(self) -> Case:
        x, weight = normals([(self.rows, self.width), (self.width,)], "bfloat16")
        return beside_jnp(oajax.rms_norm, (x, weight), bytes=(2 * x.nbytes, 5 * x.nbytes))


ROWS = [
    Invariant(Attention(4, 4096, 16, 16, 128)),
    *(Invariant(Decoding(batch, 8192, uneven=True)) for batch in (64, 8, 1)),
    Invariant(Decoding(1, 32768)),
    Linear(16384, 4096, 4096, backward=True),
    Linear(8, 4096, 14336),
    Linear(8, 14336, 4096),
    Linear(128, 4096, 4096),
    RmsNorm(65536, 4096),
]
