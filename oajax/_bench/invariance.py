"""Rows inside `batch_invariant`, beside the default mode and XLA's GEMMs and norms."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import oajax
from oajax._bench.attention import PACKED, Attention
from oajax._bench.case import Case, beside_jnp, normals, with_implementations
from oajax._bench.row import row_named
from oajax._bench.serving import Decoding


@row_named("invariant {row.name}")
def invariant(row: Any) -> Case:
    """Another row, beside itself outside the context."""
    case = row.build()
    inside = oajax.batch_invariant()(case.ours)
    peers = {"default": case.ours} | {who: peer for who, peer in case.peers.items() if who == "cuDNN packed"}
    return dataclasses.replace(case, ours=inside, peers=peers, judge=None, recorded={})


@row_named("invariant linear {rows}x{k}x{width} bfloat16")
def linear(rows: int, k: int, width: int, backward: bool = False) -> Case:
    inputs = normals([(rows, k), (k, width)], "bfloat16")
    flops = 2.0 * rows * k * width
    rate: Any = {"flops": (flops, 3 * flops)} if backward else {"bytes": (inputs[1].nbytes, 0)}
    return Case(with_implementations(oajax.linear)[0], {"jnp.dot": jnp.dot}, inputs, backward=backward, **rate)


@row_named("invariant {name} {rows}x{width} bfloat16")
def norm(name: str, rows: int, width: int) -> Case:
    """The layer norm's peer takes its two sums in one pass, as Flax does."""
    x, weight, bias = normals([(rows, width), (width,), (width,)], "bfloat16")
    rate: Any = {"bytes": (2 * x.nbytes, 5 * x.nbytes)}
    if name == "rms_norm":
        return beside_jnp(oajax.rms_norm, (x, weight), **rate)

    def stock(x: Array, weight: Array, bias: Array) -> Array:
        return jax.nn.standardize(x.astype(jnp.float32)).astype(x.dtype) * weight[None] + bias[None]

    return Case(with_implementations(oajax.layer_norm)[0], {"jax.nn": stock}, (x, weight, bias), **rate)


ROWS = [
    invariant(Attention(4, 4096, 16, 16, 128)),
    *map(invariant, PACKED),
    *(invariant(Decoding(batch, 8192, uneven=True)) for batch in (64, 8, 1)),
    invariant(Decoding(1, 32768)),
    linear(16384, 4096, 4096, backward=True),
    linear(8, 4096, 14336),
    linear(8, 14336, 4096),
    linear(128, 4096, 4096),
    *(norm(name, 65536, 4096) for name in ("rms_norm", "layer_norm")),
]
