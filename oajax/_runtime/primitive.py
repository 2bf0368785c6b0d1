"""The JAX primitive behind every pass, and its transformation rules."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive

from oajax._runtime import unstable
from oajax._runtime.axes import SplitAxis, split_axes
from oajax._runtime.explicit import align, choose_specs, mesh_of, on_each_shard
from oajax._runtime.linear_map import leaves_at, push_through
from oajax._runtime.passes import Composite, Pass
from oajax._runtime.target import Target

call_p = Primitive("oajax")
call_p.multiple_results = True
NO_KERNEL = "no kernel computes it"


@dataclasses.dataclass(frozen=True, repr=False)
class Call:
    """The primitive's static parameter."""

    op_pass: Pass
    target: Target
    operands: Any  # their tree structure
    nbatch: int

    def __repr__(self) -> str:
        return f"{self.op_pass!r}, nbatch={self.nbatch}"

    def cores(self, operands: Sequence[Any]) -> tuple[jax.ShapeDtypeStruct, ...]:
        """The types of one batch element's operands."""
        return tuple(jax.ShapeDtypeStruct(x.shape[self.nbatch :], x.dtype) for x in operands)

    def results(self, operands: Sequence[Any]) -> Any:
        """The types of one batch element's results, as a pytree."""
        return _result_types(self.op_pass, self.operands, self.cores(operands))

    def has_work(self, operands: Sequence[Any]) -> bool:
        has_results = any(0 not in x.shape for x in jax.tree.leaves(self.result_shapes(operands)))
        return has_results and 0 not in self.op_pass.extents(*self.operands.unflatten(self.cores(operands)))

    def result_shapes(self, operands: Sequence[Any]) -> Any:
        batch = jnp.broadcast_shapes(*(x.shape[: self.nbatch] for x in operands))
        return jax.tree.map(lambda core: jax.ShapeDtypeStruct(batch + core.shape, core.dtype), self.results(operands))

    def split_axes(self, operands: Sequence[Any]) -> list[SplitAxis]:
        return split_axes(self.op_pass, self.nbatch, self.operands.unflatten(operands), self.result_shapes(operands))

    def result_specs(self, operands: Sequence[Any]) -> list[jax.P]:
        ranks = [x.ndim for x in (*operands, *jax.tree.leaves(self.result_shapes(operands)))]
        return choose_specs(self.split_axes(operands), operands, ranks)[len(operands) :]

    def on_each_shard(self, function: Callable[..., Any], *operands: Array) -> list[Array]:
        """Under an Explicit mesh the shards are known, so `function` never sees one."""
        types = list(map(jax.typeof, operands))
        if mesh_of(types) is None or isinstance(self.op_pass, Composite):
            return function(*operands)
        return on_each_shard(function, operands, self.result_specs(types))

    def bind_on_each_shard(self, *operands: Array) -> list[Array]:
        return self.on_each_shard(functools.partial(call_p.bind, call=self), *operands)

    def fallback(self, *operands: Array) -> list[Array]:
        if any(0 in x.shape for x in operands):  # XLA cannot compile every `shard_map` of empty arrays.
            return self.fallback_on_auto_axes(*operands)
        return self.on_each_shard(self._on_each_element, *operands)

    def fallback_on_auto_axes(self, *operands: Array) -> list[Array]:
        """A derivative may be traced inside a `vmap` over an Explicit axis, where `shard_map` cannot take that axis."""
        types = list(map(jax.typeof, operands))
        if (mesh := mesh_of(types)) is None or isinstance(self.op_pass, Composite):
            return self._on_each_element(*operands)
        with jax.sharding.use_abstract_mesh(mesh):
            specs = self.result_specs(types)
            return jax.sharding.auto_axes(self._on_each_element, axes=mesh.explicit_axes, out_sharding=specs)(*operands)

    def expansion(self, devices: int, *operands: Array) -> list[Array]:
        assert isinstance(self.op_pass, Composite)
        return self._map(functools.partial(self.op_pass.expand, self.target, devices), operands)

    def _on_each_element(self, *operands: Array) -> list[Array]:
        return self._map(self.op_pass.fallback, operands)

    def _map(self, of_element: Callable[..., Any], operands: Sequence[Array]) -> list[Array]:
        def element(*leaves: Array) -> list[Array]:
            return jax.tree.leaves(of_element(*self.operands.unflatten(leaves)))

        function: Callable[..., list[Array]] = element
        for _ in range(self.nbatch):
            function = functools.partial(_map_sharing, function)
        return function(*operands)


def call(op_pass: Pass, target: Target, nbatch: int, *operands: Any) -> Any:
    """Runs the pass on every element of the operands' first `nbatch` axes."""
    return _apply(op_pass, target, nbatch, operands, lambda call, *leaves: call_p.bind(*leaves, call=call))


def call_fallback(op_pass: Pass, nbatch: int, *operands: Any) -> Any:
    """The same results in jnp, under ordinary autodiff."""
    return _apply(op_pass, Target("xla", None), nbatch, operands, Call.fallback)


def tangents_in_jnp(op_pass: Pass, nbatch: int, operands: Any, tangents: Any, reason: str = NO_KERNEL) -> Any:
    """Those of the pass's results, by ordinary autodiff of its fallback. A tangent of None is zero."""

    def fallback(*operands: Any) -> Any:
        return _apply(op_pass, Target("xla", None), nbatch, operands, Call.fallback_on_auto_axes)

    with jnp_scope(f"the derivative of {op_pass.name}", reason):
        return push_through(fallback, operands, tangents)


@dataclasses.dataclass(frozen=True)
class Linearization:
    """A call under a derivative, with its arrays as pytrees. A tangent of None is zero."""

    call: Call
    operands: Any
    tangents: Any
    results: Any

    @property
    def target(self) -> Target:
        return self.call.target

    def in_jnp(self, reason: str) -> Any:
        return tangents_in_jnp(self.call.op_pass, self.call.nbatch, self.operands, self.tangents, reason)


@functools.singledispatch
def push_forward(_op_pass: Pass, at: Linearization) -> Any:
    """The tangents of a pass's results. It is reached by differentiating an operation's own rules.

    A pass whose derivative has kernels registers a function here.
    """
    return at.in_jnp(NO_KERNEL)


def jnp_scope(operation: str, reason: str) -> Any:
    """Marks a derivative that runs as jnp, for `explain` and for a profiler."""
    return jax.named_scope(f"oajax[{operation}: {reason}]")


def _apply(op_pass: Pass, target: Target, nbatch: int, operands: Any, run: Callable[..., Any]) -> Any:
    leaves, structure = jax.tree.flatten(_aligned(nbatch, operands, op_pass))
    call = Call(op_pass, target, structure, nbatch)
    return jax.tree.unflatten(jax.tree.structure(call.results(leaves)), run(call, *leaves))


def _aligned(nbatch: int, operands: Any, op_pass: Pass) -> Any:
    return operands if isinstance(op_pass, Composite) else align(nbatch, operands, op_pass)


def _map_sharing(function: Callable[..., list[Array]], *operands: Array) -> list[Array]:
    """`vmap` over the first axis, where an operand of size 1 is shared."""
    (size,) = jnp.broadcast_shapes(*(x.shape[:1] for x in operands))
    axes = tuple(0 if x.shape[0] == size else None for x in operands)
    return jax.vmap(function, axes)(*(x if x.shape[0] == size else x[0] for x in operands))


@functools.lru_cache(maxsize=1024)
def _result_types(op_pass: Pass, structure: Any, cores: tuple[jax.ShapeDtypeStruct, ...]) -> Any:
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return op_pass.result_types(*structure.unflatten(cores))


@functools.lru_cache(maxsize=1024)
def _jitted(call: Call) -> Callable[..., Any]:
    return jax.jit(functools.partial(call_p.bind, call=call))


@call_p.def_impl
def _run_eagerly(*operands: Array, call: Call) -> Any:
    # On finding a NaN, `jit` looks for its source by running each primitive eagerly, which would come back here.
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        results = _jitted(call)(*operands)
    for kind, switch, is_invalid in (("nan", jax.debug_nans, jnp.isnan), ("inf", jax.debug_infs, jnp.isinf)):
        if switch.value and any(is_invalid(x).any() for x in results):
            raise FloatingPointError(f"invalid value ({kind}) encountered in oajax's {call.op_pass.name}")
    return results


@call_p.def_abstract_eval
def _abstract_eval(*types: Any, call: Call) -> list[Any]:
    results = jax.tree.leaves(call.result_shapes(types))
    specs = [jax.P()] * len(results) if mesh_of(types) is None else call.result_specs(types)
    return [unstable.array_type(types[0], x.shape, x.dtype, spec) for x, spec in zip(results, specs, strict=True)]


def _batch(_axis: Any, operands: Sequence[Array], axes: Sequence[int | None], *, call: Call) -> tuple[Any, Any]:
    """The mapped axis becomes one more batch axis: one launch, and an unmapped operand is not copied."""
    moved = [x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(operands, axes, strict=True)]
    call = dataclasses.replace(call, nbatch=call.nbatch + 1)
    results = call_p.bind(
        *jax.tree.leaves(_aligned(call.nbatch, call.operands.unflatten(moved), call.op_pass)), call=call
    )
    return results, [0] * len(results)


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, call: Call) -> tuple[Any, Any]:
    results, structure = call_p.bind(*primals, call=call), jax.tree.structure(call.results(primals))
    operands, of_operands = call.operands.unflatten(primals), call.operands.unflatten(tangents)
    at = Linearization(call, operands, of_operands, jax.tree.unflatten(structure, results))
    return results, leaves_at(structure, push_forward(call.op_pass, at))


def _for_only(used: list[bool], operands: Sequence[Any], *, call: Call) -> dict[str, Any]:
    if not isinstance(call.op_pass, Composite):
        return {"call": call}
    op_pass = call.op_pass.for_only(jax.tree.unflatten(jax.tree.structure(call.results(operands)), used))
    return {"call": dataclasses.replace(call, op_pass=op_pass)}


def _refuse_transpose(*_: Any, call: Call) -> NoReturn:
    raise NotImplementedError(
        f"jax.linear_transpose cannot transpose {call.op_pass.name}. "
        "For the transpose of a pullback, use jax.linearize or jax.jvp on the function itself."
    )


unstable.define_transpose(call_p, _refuse_transpose)
unstable.define_batching(call_p, _batch)
unstable.define_jvp(call_p, _jvp)
unstable.define_pruning(call_p, _for_only)
