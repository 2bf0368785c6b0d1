"""Eight-bit arrays with a scale for each block."""

import dataclasses
import functools
import json
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from oajax._values import brief

FLOAT8 = jnp.float8_e4m3fn
_LARGEST_MANTISSA, _LARGEST_EXPONENT = 0.875, 9  # of 448, as `frexp` gives them
_LEAST_POWER = -100  # The least value times it is still a normal bfloat16.


@functools.partial(jax.tree_util.register_dataclass, data_fields=["values", "scales"], meta_fields=["block"])
@dataclasses.dataclass(frozen=True, eq=False)
class Quantized:
    """An eight-bit array, in which an element stands for its value times the scale of its block.

    It is a pytree of two arrays.

    Attributes:
        values: `float8_e4m3fn`.
        scales: float32, with an entry for each block. The last block along an axis may be partial.
        block: The sizes of a block along the last axes. The other axes have blocks of 1. It is static.
    """

    values: Any
    scales: Any
    block: tuple[int, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "block", _as_block(self.block))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dequantize(self, dtype: DTypeLike) -> Array:
        """Each value times its scale, multiplied in float32 and rounded to `dtype`."""
        check_quantized("a Quantized", self)
        return dequantized(without_derivative("a Quantized", self), dtype)


jax.export.register_pytree_node_serialization(
    Quantized,
    serialized_name="oajax.Quantized",
    serialize_auxdata=lambda static: json.dumps(static[0]).encode(),
    deserialize_auxdata=lambda text: (tuple(json.loads(text)),),
)


def quantize(x: ArrayLike, block: Sequence[int]) -> Quantized:
    """Rounds an array to eight bits, with a power of two as the scale of each block. It stops gradients.

    A block's scale is the smallest, and at least 2^-100, that brings its largest size to 448 or less. A block that
    holds NaN or inf dequantizes to NaN. It is plain jnp, and a block's result does not depend on any other block.

    Args:
        x: A float array.
        block: The sizes of a block along the last axes, such as `(H,)` for a cache, `(128, 128)` for weights
            `[..., D, F]`, or `(D, 1)` for one scale in each column.
    """
    if isinstance(x, Quantized):
        raise TypeError("x must be an array, got a Quantized. To change its block, dequantize it first.")
    x, block = jnp.asarray(x), _as_block(block)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"x must have a float dtype, got {x.dtype}")
    sizes = _sizes_of_a_block("block", block, x.shape)
    values, scales = _quantize(jax.lax.stop_gradient(x), sizes)
    return Quantized(values, scales, block)


@functools.partial(jax.jit, static_argnums=1, inline=True)
def _quantize(x: Array, sizes: tuple[int, ...]) -> tuple[Array, Array]:
    counts = scales_shape(x.shape, sizes)

    def run(x: Array) -> tuple[Array, Array]:
        # The rounding that made x must happen, although XLA may fuse it with this cast.
        limits = jnp.finfo(x.dtype)
        wide = jax.lax.reduce_precision(x, limits.nexp, limits.nmant) if x.dtype == jnp.bfloat16 else x
        wide = wide.astype(jnp.float32)
        padded = jnp.pad(wide, [(0, count * size - n) for count, size, n in zip(counts, sizes, x.shape, strict=True)])
        blocks = padded.reshape([n for pair in zip(counts, sizes, strict=True) for n in pair])
        largest = jnp.where(jnp.isnan(blocks), jnp.inf, abs(blocks)).max(range(1, blocks.ndim, 2), initial=0)
        mantissa, exponent = jnp.frexp(jnp.maximum(largest, 2.0**_LEAST_POWER))
        power = jnp.maximum(
            exponent - _LARGEST_EXPONENT + (mantissa > _LARGEST_MANTISSA).astype(jnp.int32), _LEAST_POWER
        )
        inverses, scales = (jnp.where(largest < jnp.inf, _two_to(n), jnp.nan) for n in (-power, power))
        return _to_float8(wide * _for_each_value(inverses, sizes, x.shape)), scales

    return _sharded_like(x, run, (x.shape, counts))(x)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def without_derivative(_name: str, operand: Quantized) -> Quantized:
    return operand


@without_derivative.defjvp
def _refuse(name: str, *_: Any) -> NoReturn:
    raise TypeError(
        f"{name} has eight bits, so it has no derivative. Keep it out of the arguments that you differentiate, or "
        "pass it through jax.lax.stop_gradient. To train it, dequantize it outside the differentiated function."
    )


def is_quantized(x: Any) -> bool:
    return isinstance(x, Quantized)


def values_of(x: Any) -> Any:
    return x.values if is_quantized(x) else x


def dequantized(x: Any, dtype: DTypeLike) -> Array:
    """A checked `Quantized` in this dtype, where scales of None are 1. Any other array stays as it is."""
    if not isinstance(x, Quantized):
        return x
    if x.scales is None:
        return x.values.astype(dtype)
    sizes = _sizes_of_a_block("block", x.block, x.shape)

    def run(values: Array, scales: Array) -> tuple[Array]:
        return ((values.astype(jnp.float32) * _for_each_value(scales, sizes, x.shape)).astype(dtype),)

    return _sharded_like(x.values, run, (x.shape,))(jnp.asarray(x.values), jnp.asarray(x.scales))[0]


def as_array(x: Any, beside: Array) -> Array:
    """An operand of a reference, with eight-bit values in the dtype of the other operand."""
    if isinstance(x, Quantized):
        return x.dequantize(beside.dtype)
    x = jnp.asarray(x)
    return x.astype(beside.dtype) if is_bare_float8(x, beside) else x


def is_bare_float8(x: Any, beside: Array) -> bool:
    is_wider = jnp.issubdtype(beside.dtype, jnp.floating) and beside.dtype.itemsize > 1
    return getattr(x, "dtype", None) == FLOAT8 and is_wider


def check_quantized(name: str, x: Quantized) -> None:
    for field, dtype in {"values": FLOAT8, "scales": jnp.float32}.items():
        if (given := getattr(getattr(x, field), "dtype", None)) != dtype:
            got = given or type(getattr(x, field)).__name__
            raise TypeError(f"the {field} of {name} must be an array of {jnp.dtype(dtype)}, got {got}")
    expected = scales_shape(x.shape, _sizes_of_a_block(f"the block of {name}", x.block, x.shape))
    if x.scales.shape != expected:
        raise ValueError(
            f"the scales of {name} must have shape {expected} for values of {x.shape} in blocks of {x.block}, "
            f"got {x.scales.shape}"
        )


def scales_shape(shape: tuple[int, ...], sizes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(-(-n // size) for n, size in zip(shape, sizes, strict=True))


def _as_block(block: Any) -> tuple[int, ...]:
    is_sequence = isinstance(block, tuple | list)
    if not is_sequence or not all(isinstance(n, numbers.Integral) and not isinstance(n, bool) for n in block):
        raise TypeError(f"block must be a tuple of ints, such as (128,) or (128, 128), got {brief(block)}")
    if any(size < 1 for size in block):
        raise ValueError(f"block must have positive sizes, got {tuple(block)}")
    return tuple(map(int, block))


def _sizes_of_a_block(name: str, block: tuple[int, ...], shape: tuple[int, ...]) -> tuple[int, ...]:
    """Along every axis, and no larger than that axis."""
    if len(block) > len(shape):
        raise ValueError(f"{name} must have at most the {len(shape)} axes of its array {shape}, got {block}")
    sizes = (1,) * (len(shape) - len(block)) + block
    return tuple(min(size, max(n, 1)) if isinstance(n, int) else size for size, n in zip(sizes, shape, strict=True))


def _for_each_value(scales: Array, sizes: tuple[int, ...], shape: tuple[int, ...]) -> Array:
    pairs = list(zip(scales.shape, sizes, strict=True))
    blocks = jax.lax.broadcast_in_dim(scales, [n for pair in pairs for n in pair], range(0, 2 * scales.ndim, 2))
    return blocks.reshape([count * size for count, size in pairs])[tuple(map(slice, shape))]


def _to_float8(x: Array) -> Array:
    """Rounds before the cast, because XLA drops a cast that `dequantize` undoes in the same program."""
    limits = jnp.finfo(FLOAT8)
    step = float(limits.smallest_subnormal)
    normal = jax.lax.reduce_precision(x, jnp.finfo(x.dtype).nexp, limits.nmant)
    return jnp.where(abs(x) < float(limits.smallest_normal), jnp.round(x / step) * step, normal).astype(FLOAT8)


def _two_to(power: Array) -> Array:
    return jax.lax.bitcast_convert_type((power + 127) << 23, jnp.float32)


def _sharded_like(x: Any, function: Callable[..., Any], shapes: tuple[tuple[int, ...], ...]) -> Callable[..., Any]:
    """On an Explicit mesh, each result is sharded as `x` is, along the axes that the shards divide."""
    sharding = jax.typeof(x).sharding
    if not (mesh := sharding.mesh).explicit_axes:
        return function

    def spec_of(shape: tuple[int, ...]) -> jax.P:
        entries = zip(sharding.spec, shape, x.shape, sharding.shard_shape(x.shape), strict=True)
        return jax.P(*(entry if n * shard % max(whole, 1) == 0 else None for entry, n, whole, shard in entries))

    def run(*arrays: Array) -> Any:
        with jax.sharding.use_abstract_mesh(mesh):
            specs = tuple(map(spec_of, shapes))
            return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=specs)(*arrays)

    return jax.jit(run)
