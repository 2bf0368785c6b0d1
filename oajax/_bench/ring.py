"""The balance of a causal ring. One GPU runs each device's work in turn, beside one plain call on the sequence."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import oajax
from oajax._bench.case import Case, Function, normals
from oajax._bench.peers import cudnn_attention
from oajax._bench.row import row_named
from oajax._ops.attention.arguments import Arguments
from oajax._ops.attention.ring.api import attend_on_ring
from oajax._ops.attention.ring.schedule import BalancedRing, Ring, choose_ring
from oajax._runtime import current_target


def _work_of(index: int, devices: int, *qkv: Array) -> Array:
    """All that this device does but for sending. It gets back what it would send, so the result means nothing."""

    class Alone(BalancedRing):
        @property
        def device(self) -> Array:
            return jax.lax.optimization_barrier(jnp.int32(index))

        def permute(self, arrays: Any, _pairs: Any) -> Any:
            return jax.lax.optimization_barrier(arrays)

    def ring_of(*sizes: Any) -> Ring:
        return Alone(**vars(choose_ring(None, devices, *sizes)))

    return attend_on_ring(ring_of, current_target("cuda"), Arguments(*qkv, is_causal=True))


@row_named("ring of {devices} on {shape} bfloat16")
def balance(devices: int, shape: tuple[int, int, int, int], peer: Function = cudnn_attention) -> Case:
    """Its own time is the plain call's."""
    plain = functools.partial(oajax.dot_product_attention, is_causal=True, implementation="cuda")
    case = Case(plain, {"cuDNN": functools.partial(peer, is_causal=True)}, normals([shape] * 3, jnp.bfloat16))
    shard = tuple(x[:, : shape[1] // devices] for x in case.inputs)
    each = {f"device {index}": Case(functools.partial(_work_of, index, devices), {}, shard) for index in range(devices)}
    return dataclasses.replace(case, others=each)


ROWS = [balance(8, (1, 131072, 16, 128))]
