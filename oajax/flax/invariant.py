"""Puts `oajax.linear` and oajax's norms into Flax's layers, whose products and sums are otherwise XLA's."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import DTypeLike

import oajax
from oajax._runtime import Implementation, is_batch_invariant
from oajax._values import with_numbers


def dot_general(
    lhs: Array,
    rhs: Array,
    dimension_numbers: jax.lax.DotDimensionNumbers,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: Any = None,
) -> Array:
    """`jax.lax.dot_general` on `oajax.linear`, without batch dimensions.

    It is the `dot_general` argument of NNX's `Linear` and `LinearGeneral`, and of Linen's `Dense` and `DenseGeneral`.
    """
    (left, right), batch = dimension_numbers
    if any(map(len, batch)):
        raise ValueError(f"dimension_numbers must have no batch dimensions, got {batch}")
    x = jax.lax.collapse(jnp.moveaxis(lhs, left, range(-len(left), 0)), lhs.ndim - len(left))
    weight = jnp.moveaxis(rhs, right, range(len(right)))
    features = weight.shape[len(right) :]
    matrix = weight.reshape(math.prod(weight.shape[: len(right)]), math.prod(features))
    out = oajax.linear(x, matrix, precision, preferred_element_type).reshape(*x.shape[:-1], *features)
    return out if out_sharding is None else jax.reshard(out, out_sharding)


def layers_dot(implementation: Implementation) -> Callable[..., Array]:
    """The product of oajax's own layers, which is XLA's outside `batch_invariant`."""
    return functools.partial(oajax.linear, implementation=implementation) if is_batch_invariant() else jnp.dot


class RMSNorm(nnx.RMSNorm):
    """`nnx.RMSNorm` on `oajax.rms_norm`, with the same arguments and parameters. It serves the last axis alone."""

    __init__ = with_numbers(nnx.RMSNorm.__init__)

    def __call__(self, x: Array, mask: Array | None = None) -> Array:
        _check_norm(self, x, mask)
        x, scale = self.promote_dtype((x, None if self.scale is None else self.scale[...]), dtype=self.dtype)
        return oajax.rms_norm(x, scale, eps=self.epsilon)


class LayerNorm(nnx.LayerNorm):
    """`nnx.LayerNorm` on `oajax.layer_norm`, with the same arguments and parameters. It serves the last axis alone."""

    __init__ = with_numbers(nnx.LayerNorm.__init__)

    def __call__(self, x: Array, *, mask: Array | None = None) -> Array:
        _check_norm(self, x, mask)
        scale, bias = (None if parameter is None else parameter[...] for parameter in (self.scale, self.bias))
        x, scale, bias = self.promote_dtype((x, scale, bias), dtype=self.dtype)
        return oajax.layer_norm(x, scale, bias, eps=self.epsilon)


def _check_norm(norm: RMSNorm | LayerNorm, x: Array, mask: Array | None) -> None:
    axes = {axis % x.ndim for axis in jax.tree.leaves((norm.reduction_axes, norm.feature_axes))}
    if axes != {x.ndim - 1} or mask is not None or norm.axis_name is not None:
        raise ValueError(f"oajax's {type(norm).__name__} normalises the last axis alone, with no mask and no axis_name")


class LoRA(nnx.LoRA):
    """`nnx.LoRA` on `oajax.linear`, with the same arguments and parameters."""

    def __call__(self, x: Array, **keywords: Any) -> Array:
        x, down, up = self.promote_dtype((x, self.lora_a[...], self.lora_b[...]), dtype=self.dtype)
        update = oajax.linear(oajax.linear(x, down), up)
        return update if self.base_module is None else update + self.base_module(x, **keywords)  # type: ignore[operator]


class Embed(nnx.Embed):
    """`nnx.Embed` whose `attend` runs on `oajax.linear`, with the same arguments and parameters."""

    def attend(self, query: Array, out_sharding: Any = None) -> Array:
        query, table = self.promote_dtype((query, self.embedding[...]), dtype=self.dtype)
        return dot_general(query, table, (((query.ndim - 1,), (1,)), ((), ())), out_sharding=out_sharding)
