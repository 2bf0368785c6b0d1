"""Mamba-3 rows, at the shape for which the authors' kernel is tuned.

The scan's jnp form is only their judge. It is far slower than the peers, and XLA can fault the GPU while it tunes it.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import oajax
from oajax._bench import jla
from oajax._bench.case import Case, Function, beside_jnp, with_implementations
from oajax._bench.row import row_named
from oajax._models.arrays import normal

RANK, STATE, DIM, ANGLES, CHANNELS = 4, 128, 64, 32, 2048
# The authors' kernel needs PyTorch and TileLang, and compiles for nearly four minutes.
_RECORDED = {"mamba3 8x2048 bfloat16": {"authors": (1.117e-3, 8.85e-3)}}


@dataclasses.dataclass(frozen=True)
class Mamba3:
    batch: int
    length: int
    dtype: str = "bfloat16"
    rank: int = RANK  # At 1 the pairs are interleaved, as in the authors' SISO models.
    dim: int = DIM
    filled: int | None = None  # the length of each sequence, if the rest is padding
    precision: str | None = None

    @property
    def name(self) -> str:
        changes = f" rank {self.rank}" * (self.rank != RANK) + f" head dim {self.dim}" * (self.dim != DIM)
        changes += f" filled to {self.filled}" * (self.filled is not None)
        precision = f" {self.precision}" * (self.precision is not None)
        return f"mamba3 {self.batch}x{self.length}{changes} {self.dtype}{precision}"

    def build(self) -> Case:
        def function(z: Array, *inputs: Any, **options: Any) -> Array:
            lengths = None if self.filled is None else jnp.full(self.batch, self.filled)
            rotary: Any = "interleaved" if self.rank == 1 else "half"
            return oajax.mamba3_mimo(*inputs, z=z, rotary=rotary, lengths=lengths, **options)

        ours = functools.partial(function, precision=self.precision, implementation="cuda")
        judge = _in_float32(functools.partial(function, implementation="xla"))
        inputs = _inputs((self.batch, self.length), CHANNELS // self.dim, self.dtype, self.rank, self.dim)
        return Case(ours, {}, inputs, judge=judge, recorded=_RECORDED.get(self.name, {}))


@row_named("mamba3 core MIMO {batch}x{length} bfloat16")
def mimo_core(batch: int, length: int) -> Case:
    z, q, k, *tokens, rate, weights = _inputs((batch, length), CHANNELS // DIM, "bfloat16")
    learned = {name: x for name, x in weights._asdict().items() if name != "norm"}
    return _beside_jla(_mimo_core, jla.mamba3_mimo, (z, learned, normal(6, rate.shape), q, k, *tokens))


@row_named("mamba3 core SISO {batch}x{length} bfloat16")
def siso_core(batch: int, length: int) -> Case:
    """It has no axis of ranks, and no weights for one."""
    z, q, k, *tokens, rate, weights = _inputs((batch, length), CHANNELS // DIM, "bfloat16", rank=1)
    learned = {"q_bias": weights.q_bias[:, 0], "k_bias": weights.k_bias[:, 0], "skip": weights.skip}
    inputs = (z, learned, normal(6, rate.shape), q[:, :, 0], k[:, :, 0], *tokens)
    return _beside_jla(_siso_core, jla.mamba3_siso, inputs)


def _beside_jla(core: Function, theirs: Function, inputs: tuple[Any, ...]) -> Case:
    ours, plain = with_implementations(core)
    return Case(ours, {"JLA": theirs} if jla.can_run() else {}, inputs, judge=_in_float32(plain))


def _mimo_core(z: Array, learned: Any, angles: Array, *tokens: Array, **options: Any) -> Array:
    """What JLA's kernels compute, on their inputs: it has no norm, and takes the angles before `π tanh`."""
    operands: Any = (*tokens, jnp.pi * jnp.tanh(angles), oajax.Mamba3Weights(**learned))
    return oajax.mamba3_mimo(*operands, z=z, **options)


def _siso_core(z: Array, learned: Any, angles: Array, q: Array, k: Array, *tokens: Array, **options: Any) -> Array:
    q, k = q[:, :, None], k[:, :, None]
    ones = dict.fromkeys(("mimo_v", "mimo_o", "mimo_z"), jnp.ones((CHANNELS // DIM, 1, DIM), jnp.float32))
    learned = learned | ones | {name: learned[name][:, None] for name in ("q_bias", "k_bias")}
    return _mimo_core(z, learned, angles, q, k, *tokens, rotary="interleaved", **options)


@row_named("mamba3_step {batch}x{heads} bfloat16")
def step(batch: int, heads: int) -> Case:
    def function(state: oajax.Mamba3State, z: Array, *inputs: Any, implementation: Any) -> Any:
        return oajax.mamba3_step(state, *inputs, z=z, implementation=implementation)

    cores = [(ANGLES,), (DIM, STATE), (RANK, STATE), (DIM,)]
    state = oajax.Mamba3State(*(0.3 * normal(20 + seed, (batch, heads, *core)) for seed, core in enumerate(cores)))
    constants, moved = _inputs((batch,), heads, "bfloat16"), 2 * sum(part.nbytes for part in state)
    return beside_jnp(function, (state,), constants, backward=False, carries=True, bytes=(moved, 0))


def _in_float32(plain: Function) -> Function:
    """A judge whose own rounding errors do not count against ours."""
    return lambda z, *inputs: plain(*jax.tree.map(lambda x: x.astype(jnp.float32), (z, *inputs))).astype(z.dtype)


def _inputs(tokens: tuple[int, ...], heads: int, dtype: str, rank: int = RANK, dim: int = DIM) -> tuple[Any, ...]:
    q, k = (normal(seed, (*tokens, rank, 1, STATE), dtype) for seed in (0, 1))
    v, z = (normal(seed, (*tokens, heads, dim), dtype) for seed in (2, 3))
    dt, trap_logit = 0.01 * jnp.exp(normal(4, (*tokens, heads))), normal(5, (*tokens, heads))
    angle_rate = jnp.pi * jnp.tanh(normal(6, (*tokens, heads, ANGLES)))
    shapes = [(heads, rank, STATE)] * 2 + [(heads, rank, dim)] * 3 + [(heads,), (heads, dim)]
    weights = oajax.Mamba3Weights(*(1 + 0.3 * normal(7 + seed, shape) for seed, shape in enumerate(shapes)))
    return z, q, k, v, -dt, dt, trap_logit, angle_rate, weights


ROWS = [
    Mamba3(8, 2048),
    Mamba3(8, 2048, rank=1),
    Mamba3(8, 2048, rank=2),
    Mamba3(8, 2048, dim=128),
    Mamba3(8, 2048, filled=512),
    Mamba3(1, 16384),
    Mamba3(8, 2048, "float32"),
    Mamba3(8, 2048, "float32", precision="BF16_BF16_F32"),
    mimo_core(8, 2048),
    siso_core(8, 2048),
    step(128, 64),
]
