"""The layer of experts, and its steps."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from oajax._values import as_number, brief
from oajax.reference._arrays import accumulator, clip_to_int32, without_bfloat16
from oajax.reference.quantization import Quantized, as_array


class Plan(NamedTuple):
    """Where each route goes when routes are sorted by expert, then token, then slot."""

    group_sizes: Array
    """`[E]`, int32: the number of routes to each expert."""
    rows: Array
    """`[T, K]`, int32: a permutation of the `T * K` rows."""
    is_valid: Array
    """`[T, K]`, bool: whether the route's index is in `[0, E)`. The others come last, and are in no group."""


def swiglu(gate: Array, linear: Array) -> Array:
    return jax.nn.silu(gate) * linear


DEFAULT_ACTIVATIONS: dict[int, Callable[..., Array]] = {1: jax.nn.gelu, 2: swiglu}
"""By their number of inputs."""


def activation_inputs(up: Array, down: Array) -> int:
    return 2 if up.shape[2] == 2 * down.shape[1] else 1


def moe_experts(
    x: ArrayLike,
    weights: ArrayLike,
    expert_indices: ArrayLike,
    up: ArrayLike | Quantized,
    down: ArrayLike | Quantized,
    *,
    activation: Callable[..., Array] | None = None,
    up_bias: ArrayLike | None = None,
    down_bias: ArrayLike | None = None,
    precision: PrecisionLike = None,
) -> Array:
    """The definition of `oajax.moe_experts`. Every slot gets a copy of its matrices, so it suits small sizes."""
    x, indices = jnp.asarray(x), clip_to_int32(expert_indices)
    up, down = as_array(up, x), as_array(down, x)
    wide, is_valid = accumulator(x.dtype), (indices >= 0) & (indices < len(up))

    def of_each_slot(array: ArrayLike) -> Array:
        """An invalid slot gets one more expert, which is 0."""
        array = jnp.asarray(array).astype(wide)
        return jnp.pad(array, [(0, 1)] + [(0, 0)] * (array.ndim - 1))[jnp.where(is_valid, indices, len(up))]

    def product(rows: Array, matrices: Array, bias: ArrayLike | None) -> Array:
        rows = jnp.where(is_valid[..., None], rows.astype(x.dtype).astype(wide), 0)
        sums = jnp.einsum("...d,...df->...f", rows, of_each_slot(matrices), precision=without_bfloat16(precision))
        return (sums if bias is None else sums + of_each_slot(bias)).astype(x.dtype).astype(wide)

    inputs = activation_inputs(up, down)
    function = DEFAULT_ACTIVATIONS[inputs] if activation is None else activation
    y = product(function(*jnp.split(product(x[..., None, :], up, up_bias), inputs, -1)), down, down_bias)
    return (jnp.where(is_valid, jnp.asarray(weights).astype(wide), 0)[..., None] * y).sum(-2).astype(x.dtype)


def moe_plan(expert_indices: ArrayLike, num_experts: int) -> Plan:
    """The definition of `oajax.moe_plan`."""
    indices, num_experts = clip_to_int32(expert_indices), as_number(num_experts)
    is_valid = (indices >= 0) & (indices < num_experts)
    bins = jnp.where(is_valid, indices, num_experts).ravel()
    order = jnp.argsort(bins, stable=True)
    rows = jnp.zeros_like(bins).at[order].set(jnp.arange(bins.size, dtype=jnp.int32), unique_indices=True)
    return Plan(jnp.zeros(num_experts, jnp.int32).at[bins].add(1, mode="drop"), rows.reshape(indices.shape), is_valid)


def moe_dispatch(x: ArrayLike, plan: Plan) -> Array:
    """The definition of `oajax.moe_dispatch`."""
    x = jnp.asarray(x)
    return to_rows(x.astype(accumulator(x.dtype))[:, None], plan).astype(x.dtype)


def moe_combine(y: ArrayLike, weights: ArrayLike, plan: Plan) -> Array:
    """The definition of `oajax.moe_combine`."""
    y = jnp.asarray(y)
    wide = accumulator(y.dtype)
    weights = jnp.where(plan.is_valid, jnp.asarray(weights).astype(wide), 0)
    return (weights[..., None] * to_routes(y, plan).astype(wide)).sum(1).astype(y.dtype)


def to_rows(routes: Array, plan: Plan) -> Array:
    """From `[T, K or 1, D]` to `[T * K, D]`, with 0 for invalid routes."""
    routes = jnp.where(plan.is_valid[..., None], routes, 0).reshape(plan.rows.size, routes.shape[-1])
    return jnp.zeros_like(routes).at[plan.rows.ravel()].set(routes, unique_indices=True, mode="drop")


def to_routes(rows: Array, plan: Plan) -> Array:
    """From `[T * K, D]` to `[T, K, D]`, with 0 for invalid routes."""
    if rows.size == 0:
        return rows.reshape(*plan.rows.shape, rows.shape[-1])
    return jnp.where(plan.is_valid[..., None], rows.at[plan.rows].get(unique_indices=True, mode="clip"), 0)


def ragged_dot(
    lhs: ArrayLike,
    rhs: ArrayLike | Quantized,
    group_sizes: ArrayLike,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: None = None,
    out_sharding: None = None,
) -> Array:
    """The definition of `oajax.ragged_dot`. Every group multiplies all rows, so it suits small sizes."""
    only_none(group_offset=group_offset, out_sharding=out_sharding)
    lhs, rhs = promote_factors(jnp.asarray(lhs), as_array(rhs, jnp.asarray(lhs)))
    starts, ends = group_bounds(group_sizes, len(lhs))
    rows = jnp.arange(len(lhs), dtype=jnp.int32)[None, :, None]
    member = (starts[:, None, None] <= rows) & (rows < ends[:, None, None])
    wide = accumulator(lhs.dtype)
    factors = jnp.where(member, lhs[None], 0).astype(wide), rhs.astype(wide)
    products = jnp.einsum("emd,edf->emf", *factors, precision=without_bfloat16(precision))
    return jnp.where(member, products, 0).sum(0).astype(preferred_element_type or lhs.dtype)


def only_none(**options: object) -> None:
    """For the options of `jax.lax.ragged_dot` that callers may pass on, and that ours does not serve."""
    for name, value in options.items():
        if value is not None:
            raise ValueError(f"{name} must be None, because oajax's ragged_dot does not serve it, got {brief(value)}")


def promote_factors(lhs: Array, rhs: Array) -> tuple[Array, Array]:
    """`lax`'s products have a rule of their own, by which bfloat16 and float16 give bfloat16."""
    if lhs.dtype == rhs.dtype:
        return lhs, rhs
    dtype = jax.eval_shape(jax.lax.dot, *(jax.ShapeDtypeStruct((1,), x.dtype) for x in (lhs, rhs))).dtype
    return lhs.astype(dtype), rhs.astype(dtype)


def group_bounds(group_sizes: ArrayLike, rows: int) -> tuple[Array, Array]:
    """Each group's first row and its end. The sum saturates at `rows`, so no size can overflow it."""
    sizes = jnp.clip(clip_to_int32(group_sizes), 0, rows)
    ends = jax.lax.associative_scan(lambda a, b: a + jnp.minimum(b, rows - a), sizes)
    return jnp.pad(ends, (1, 0))[:-1], ends
