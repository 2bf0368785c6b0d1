"""Attention's tangent, and the gradient of that tangent. cuDNN has neither."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import oajax
from oajax._bench.case import Case, Function, normals
from oajax._bench.row import row_named


@row_named("attention {work} {shape} bfloat16")
def derivative(work: str, shape: tuple[int, int, int, int]) -> Case:
    """Without a mask, and with tangents of the query, the key and the value."""
    is_second = work != "jvp"

    def push(attention: Function, *arrays: Array) -> Any:
        out, tangent = jax.jvp(attention, arrays[:3], arrays[3:])
        return tangent if is_second else (out, tangent)

    ours = functools.partial(push, functools.partial(oajax.dot_product_attention, implementation="cuda"))
    plain = functools.partial(push, functools.partial(jax.nn.dot_product_attention, implementation="xla"))
    return Case(ours, {"xla": plain}, normals([shape] * 6, jnp.bfloat16), forward=not is_second, backward=is_second)


ROWS = [derivative(work, shape) for shape in ((2, 4096, 16, 128), (64, 256, 16, 64)) for work in ("jvp", "grad of jvp")]
