"""The one JAX primitive behind every operation, and its transformation rules."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from oajax._runtime.kernel import Kernel
from oajax._runtime.target import Target

call_p = Primitive("oajax")
call_p.multiple_results = True


@dataclasses.dataclass(frozen=True, repr=False)
class Call:
    """The primitive's static parameter."""

    kernel: Kernel
    target: Target
    operands: Any  # their tree structure
    nbatch: int

    def __repr__(self) -> str:
        return f"{self.kernel!r}, nbatch={self.nbatch}"

    def results(self, operands: Sequence[Any]) -> Any:
        """The types of one batch element's results, as a pytree."""
        cores = tuple(jax.ShapeDtypeStruct(x.shape[self.nbatch :], x.dtype) for x in operands)
        return _result_types(self.kernel, self.operands, cores)

    def twin(self, *operands: Array) -> list[Array]:
        def element(*leaves: Array) -> list[Array]:
            return jax.tree.leaves(self.kernel.twin(*self.operands.unflatten(leaves)))

        function: Callable[..., list[Array]] = element
        for _ in range(self.nbatch):
            function = functools.partial(_map_sharing, function)
        return function(*operands)


def call(kernel: Kernel, target: Target, nbatch: int, *operands: Any) -> Any:
    """Runs `kernel` on every element of the operands' first `nbatch` axes."""
    leaves, structure = jax.tree.flatten(align(nbatch, operands))
    record = Call(kernel, target, structure, nbatch)
    return jax.tree.unflatten(jax.tree.structure(record.results(leaves)), call_p.bind(*leaves, call=record))


def call_twin(kernel: Kernel, nbatch: int, *operands: Any) -> Any:
    """The same results in jnp, under ordinary autodiff."""
    leaves, structure = jax.tree.flatten(operands)
    record = Call(kernel, Target("xla", None), structure, nbatch)
    return jax.tree.unflatten(jax.tree.structure(record.results(leaves)), record.twin(*leaves))


def align(nbatch: int, operands: Any) -> Any:
    """Gives all operands one batch sharding and one set of varying mesh axes.

    Call it outside a `custom_vjp` too: its transpose is what sums a shared weight's gradient over devices.
    """
    types = [jax.typeof(x) for x in jax.tree.leaves(operands)]
    varying = frozenset().union(*(t.manual_axis_type.varying for t in types))
    mesh = next((t.sharding.mesh for t in types if any(t.sharding.spec)), None)
    spec = _batch_spec(types, nbatch)

    def one(x: Array) -> Array:
        if missing := varying - jax.typeof(x).manual_axis_type.varying:
            x = jax.lax.pcast(x, tuple(missing), to="varying")
        if mesh is None:
            return x
        own = (None if size == 1 else axis for size, axis in zip(x.shape, spec, strict=False))
        return jax.reshard(x, jax.NamedSharding(mesh, jax.P(*own)))

    return jax.tree.map(one, operands)


def _batch_spec(types: Sequence[Any], nbatch: int) -> list[Any]:
    return [next(filter(None, (t.sharding.spec[axis] for t in types)), None) for axis in range(nbatch)]


def _map_sharing(function: Callable[..., list[Array]], *operands: Array) -> list[Array]:
    """`vmap` over the first axis, where an operand of size 1 is shared."""
    (size,) = jnp.broadcast_shapes(*(x.shape[:1] for x in operands))
    axes = tuple(0 if len(x) == size else None for x in operands)
    return jax.vmap(function, axes)(*(x if len(x) == size else x[0] for x in operands))


@functools.lru_cache(maxsize=1024)
def _result_types(kernel: Kernel, structure: Any, cores: tuple[jax.ShapeDtypeStruct, ...]) -> Any:
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return jax.eval_shape(kernel.twin, *structure.unflatten(cores))


@functools.lru_cache(maxsize=1024)
def _jitted(call: Call) -> Callable[..., Any]:
    return jax.jit(functools.partial(call_p.bind, call=call))


@call_p.def_impl
def _run_eagerly(*operands: Array, call: Call) -> Any:
    with jax.disable_jit(False):
        return _jitted(call)(*operands)


@call_p.def_abstract_eval
def _abstract_eval(*types: Any, call: Call) -> list[Any]:
    batch = jnp.broadcast_shapes(*(t.shape[: call.nbatch] for t in types))
    sharding = types[0].sharding.update(spec=jax.P(*_batch_spec(types, call.nbatch)))
    return [
        types[0].update(shape=batch + core.shape, dtype=core.dtype, sharding=sharding, weak_type=False)
        for core in jax.tree.leaves(call.results(types))
    ]


def _batch(_: Any, operands: Sequence[Array], axes: Sequence[int | None], *, call: Call) -> tuple[Any, Any]:
    """The mapped axis becomes one more batch axis: one launch, and an unmapped operand is not copied."""
    if all(axis is None for axis in axes):
        results = call_p.bind(*operands, call=call)
        return results, [None] * len(results)
    moved = [x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(operands, axes, strict=True)]
    call = dataclasses.replace(call, nbatch=call.nbatch + 1)
    results = call_p.bind(*align(call.nbatch, moved), call=call)
    return results, [0] * len(results)


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, call: Call) -> tuple[Any, Any]:
    """Reached only by second derivatives, since each op has a `custom_vjp`."""
    live = [not isinstance(tangent, ad.Zero) for tangent in tangents]

    def of_live(*values: Array) -> list[Array]:
        replacements = iter(values)
        return call.twin(*(next(replacements) if is_live else x for x, is_live in zip(primals, live, strict=True)))

    points, directions = (tuple(itertools.compress(xs, live)) for xs in (primals, tangents))
    _, pushed = jax.jvp(of_live, points, directions)
    return call_p.bind(*primals, call=call), pushed


batching.fancy_primitive_batchers[call_p] = _batch
ad.primitive_jvps[call_p] = _jvp
