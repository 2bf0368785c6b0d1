"""The values that XLA computes for a kernel: each for all combinations of the arguments that it depends on.

Their gradients are summed in a fixed order. A combination that only hidden pairs use has a cotangent of 0, and adds
nothing to them even if its derivative is NaN.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from oajax._ops.scalar.traced import CAPTURED, Value
from oajax._ops.scalar.walks import Memoized
from oajax._ops.sums import take_reproducibly
from oajax._runtime import push_through, unstable
from oajax._runtime.differentiable import with_forward_mode

# A cotangent of 0 passes through these as it is.
_LINEAR = {"add", "sub", "neg", "select_n", "convert_element_type", "reduce_sum", "pvary", "psum", "psum_invariant"}
_LINEAR |= {"broadcast_in_dim", "concatenate", "reshape", "slice", "squeeze", "stack", "transpose"}


def evaluator(ranges: Mapping[str, Array]) -> Callable[[Value], Array]:
    """A result has one leading axis for each argument that it depends on, in the order of `ranges`."""

    def compute(value: Value) -> Array:
        if value.equation is None:
            return value.constant if value.argument is None else ranges[value.argument]
        inputs = list(map(evaluate, value.inputs))

        def on_all(apply: Callable[..., Array] = _apply) -> Callable[..., Array]:
            apply = functools.partial(apply, value)
            for name in reversed([name for name in ranges if name in value.depends_on]):
                apply = jax.vmap(apply, tuple(0 if name in x.depends_on else None for x in value.inputs))
            return apply

        if not _is_float(value.type) or CAPTURED not in value.depends_on or value.primitive in _LINEAR:
            return on_all()(*inputs)
        if value.primitive in ("gather", "dynamic_slice"):
            return _gather(on_all(), on_all(_find_places), *inputs)
        if value.depends_on == {CAPTURED} or value.equation.effects:
            return on_all()(*inputs)
        return _matmul(on_all(), *inputs) if value.primitive == "dot_general" else on_all(_apply_sparingly)(*inputs)

    evaluate = Memoized(compute)
    return evaluate


def _is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def _apply(value: Value, *inputs: Array, **changed: Any) -> Array:
    return unstable.apply_equation(value.equation, inputs, **changed)[value.result]


def _find_places(value: Value, *inputs: Array) -> Array:
    """The same gather from an array of places. It gives -1 where JAX would drop the gradient."""
    if value.primitive != "gather":
        return _apply(value, *inputs)
    modes = jax.lax.GatherScatterMode
    mode = modes.CLIP if value.equation.params["mode"] == modes.CLIP else modes.FILL_OR_DROP
    return _apply(value, *inputs, mode=mode, fill_value=-1)


def _gather(gather: Callable[..., Array], find_places: Callable[..., Array], source: Array, *indices: Array) -> Array:
    """The usual gradient of a gather is a scatter, whose sums have no fixed order on a GPU."""
    places = jnp.zeros_like(source, jnp.int32) + jnp.arange(source.size, dtype=jnp.int32).reshape(source.shape)
    places = find_places(places, *indices)
    outside = gather(jax.lax.stop_gradient(source), *indices)
    return jnp.where(places < 0, outside, take_reproducibly(source.ravel(), jnp.maximum(places, 0)))


def _matmul(multiply: Callable[..., Array], *factors: Array) -> Array:
    """`_apply_sparingly` would hold a gradient of a whole matrix for each combination."""
    whole = multiply(*map(jax.lax.stop_gradient, factors))
    return jnp.where(jnp.isfinite(whole), multiply(*(jnp.where(jnp.isfinite(x), x, 0) for x in factors)), whole)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _apply_with_own_gradient(value: Value, *inputs: Array) -> Array:
    return _apply(value, *inputs)


def _pull_back_sparingly(value: Value, inputs: tuple[Array, ...], cotangent: Array) -> tuple[Array | None, ...]:
    """Only NaN is replaced, so that second derivatives still see a cotangent that happens to be 0."""
    gradients = jax.vjp(functools.partial(_apply, value), *inputs)[1](cotangent)
    is_unused = (cotangent == 0).all()
    return tuple(jnp.where(is_unused & jnp.isnan(x), 0, x) if _is_float(x) else None for x in gradients)


def _push_forward(value: Value, inputs: tuple[Array, ...], *tangents: Array | None) -> Array:
    return push_through(functools.partial(_apply, value), inputs, tangents)


_apply_with_own_gradient.defvjp(lambda value, *inputs: (_apply(value, *inputs), inputs), _pull_back_sparingly)
_apply_sparingly = with_forward_mode(_apply_with_own_gradient, _push_forward)
