"""Lowers the primitive: to the launcher on an NVIDIA GPU, and to the jnp fallback elsewhere."""

import concurrent.futures
import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from oajax._runtime import compiler, encoding, launcher, planning, toolchain, unstable
from oajax._runtime.architecture import Architecture
from oajax._runtime.explicit import mesh_of
from oajax._runtime.partitioning import View
from oajax._runtime.passes import Composite
from oajax._runtime.plan import Buffer, LaunchPlan, launches_in
from oajax._runtime.primitive import Call, call_p
from oajax._runtime.source import KernelSource, generate
from oajax._runtime.target import Target
from oajax._runtime.unstable import LoweringContext


class FallbackWarning(UserWarning):
    """An NVIDIA GPU is the target, but no kernel can serve the call, so it runs as jnp."""


@dataclasses.dataclass(frozen=True)
class Backend:
    """What runs a plan: a custom call's name, and the compiler for its kernels."""

    target_name: str
    compile: Callable[[KernelSource, Architecture], compiler.Binary]


CUDA = Backend(launcher.TARGET, compiler.compile_kernel)


def installation_obstacle(target: Target) -> str | None:
    return launcher.register() or toolchain.obstacle(target.compiled)


def lower_to_kernels(backend: Backend, context: LoweringContext, *operands: Any, call: Call) -> list[Any]:
    if not call.has_work(context.operands):
        return context.emit(call.fallback, operands)
    if isinstance(call.op_pass, Composite):
        return _expand(context, operands, dataclasses.replace(call, target=call.target.on(context.devices)))
    if mesh_of(context.operands) is not None:
        return context.emit(call.bind_on_each_shard, operands)
    call = dataclasses.replace(call, target=call.target.on(context.devices))
    cause = planning.obstacle(call, context.operands) or installation_obstacle(call.target)
    if cause is None:
        plan = planning.plan_call(call, context.operands, context.results, context.automatic_devices)
        return _lower_plan(backend, context, operands, plan, _compile(backend, plan, call.target.compiled))
    if call.target.insistence:
        raise ValueError(f"{call.op_pass.name} cannot run {call.target.insistence}: {cause}")
    warnings.warn(f"{call.op_pass.name} runs as jnp: {cause}", FallbackWarning, stacklevel=1)
    return context.emit(call.fallback, operands)


def lower_without_gpu(context: LoweringContext, *operands: Any, call: Call) -> list[Any]:
    if call.target.implementation == "cuda":
        raise ValueError(
            f'{call.op_pass.name} cannot run with implementation="cuda": it needs an NVIDIA GPU, '
            f"and the platform is {', '.join(context.platforms)}"
        )
    if isinstance(call.op_pass, Composite) and call.has_work(context.operands):
        return _expand(context, operands, call)
    return context.emit(call.fallback, operands)


def _expand(context: LoweringContext, operands: Sequence[Any], call: Call) -> list[Any]:
    return context.emit(functools.partial(call.expansion, context.automatic_devices), operands)


def _lower_plan(
    backend: Backend,
    context: LoweringContext,
    operands: Sequence[Any],
    plan: LaunchPlan,
    binaries: Sequence[compiler.Binary],
) -> list[Any]:
    """The custom call sees no empty array, and sees the others through their views."""
    count = sum(not buffer.writable for buffer in plan.buffers)
    views = [View.of(buffer, plan.shards) for buffer in plan.buffers]
    seen = [jax.ShapeDtypeStruct(view.seen_shape, x.dtype) for view, x in zip(views, plan.buffers, strict=True)]
    layouts = [view.memory_order[::-1] for view in views]

    def enter(*arrays: Array) -> list[Array]:
        return [view.enter(x) for view, x in zip(views[:count], (x for x in arrays if x.size), strict=True)]

    def leave(*arrays: Array) -> list[Array]:
        """Scratch is an extra result, so that CUDA graphs can capture the call. It is dropped here."""
        written = zip(arrays, plan.buffers[count:], views[count:], strict=True)
        filled = (view.leave(_guard(x, buffer, plan)) for x, buffer, view in written)
        return [next(filled) if x.size else jnp.zeros(x.shape, x.dtype) for x in context.results]

    partitioning = {}
    if context.automatic_devices > 1:
        shapes = [view.seen_shape for view in views]
        partitioning = unstable.partitioning_attributes(shapes[:count], shapes[count:], len(plan.shards))
    values = context.between(context.operands, seen[:count]).emit(enter, operands)
    values = context.between(seen[:count], seen[count:]).emit_custom_call(
        backend.target_name,
        values,
        encoding.encode(plan, binaries),
        operand_layouts=layouts[:count],
        result_layouts=layouts[count:],
        operand_output_aliases={operand: result.index - count for operand, result in plan.aliases.items()},
        extra_attributes=partitioning,
    )
    return context.between(seen[count:], context.results).emit(leave, values)


def _guard(x: Array, result: Buffer, plan: LaunchPlan) -> Array:
    """Keeps XLA from putting a result on top of an operand.

    It fuses `x.at[i].set(op(x[i]))` into one call that reads and writes the same slice of x. A barrier on the result
    prevents that, at the cost of a copy where the result goes straight into a slice. A barrier on the operands would
    copy each layer's weights or cache out of a stack instead.
    """
    operands = [buffer for buffer in plan.buffers if not buffer.writable]
    could_be_one_array = any(operand.dtype.itemsize == result.dtype.itemsize for operand in operands)
    return jax.lax.optimization_barrier(x) if could_be_one_array and result not in plan.aliases.values() else x


def _compile(backend: Backend, plan: LaunchPlan, architecture: Architecture) -> list[compiler.Binary]:
    sources = [generate(launch) for launch in launches_in(plan.steps)]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        jobs = {source: pool.submit(backend.compile, source, architecture) for source in dict.fromkeys(sources)}
    binaries = [jobs[source].result() for source in sources]
    for binary in binaries:
        if binary.shared_bytes > architecture.shared_bytes:
            raise ValueError(
                f"{binary.name}, planned for {plan.architecture.name}, needs {binary.shared_bytes} bytes of "
                f"shared memory, and {architecture.name} has {architecture.shared_bytes}"
            )
    return binaries


unstable.define_lowering(call_p, lower_without_gpu)
unstable.define_lowering(call_p, functools.partial(lower_to_kernels, CUDA), platform="cuda")
launcher.register()  # At import, because a program loaded from an export is never lowered.
