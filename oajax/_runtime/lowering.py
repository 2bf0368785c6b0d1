"""Lowers the primitive: to the launcher on an NVIDIA GPU, and to the jnp twin elsewhere."""

import concurrent.futures
import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir

from oajax._runtime import compiler, encoding, launcher, partitioning
from oajax._runtime.architecture import Architecture
from oajax._runtime.axes import SplitAxis
from oajax._runtime.explicit import mesh_of
from oajax._runtime.expression import Extent
from oajax._runtime.partitioning import View
from oajax._runtime.plan import Buffer, LaunchPlan, launches_in
from oajax._runtime.primitive import Call, call_p
from oajax._runtime.source import C_TYPES, Source, generate
from oajax._runtime.target import Target

Cuts = Sequence[tuple[SplitAxis, int]]
"""The axes that XLA may cut, each with its number of pieces."""


class FallbackWarning(UserWarning):
    """An NVIDIA GPU is the target, but no kernel can serve the call, so it runs as jnp."""


@dataclasses.dataclass(frozen=True)
class Backend:
    """What runs a plan: a custom call's name, and the compiler for its kernels."""

    target_name: str
    compile: Callable[[Source, Architecture], compiler.Binary]


CUDA = Backend(launcher.TARGET, compiler.compile_kernel)


def setup_obstacle(target: Target) -> str | None:
    """Why no kernel at all can run, if none can."""
    oldest = min(target.planned.capability, target.compiled.capability)
    if oldest < 80:
        return f"the kernels need compute capability 8.0 or later, and the target has {oldest / 10}"
    if not target.compiled.can_run_plans_for(target.planned):
        return f"kernels planned for {target.planned.name} use instructions that {target.compiled.name} lacks"
    return launcher.register() or compiler.obstacle()


def lower_to_kernels(backend: Backend, ctx: Any, *operands: Any, call: Call) -> Any:
    if any(0 in x.shape for x in (*ctx.avals_in, *ctx.avals_out)):
        return _lower_twin(ctx, *operands, call=call)  # There is nothing to compute.
    if mesh_of(ctx.avals_in) is not None:
        return mlir.lower_fun(functools.partial(call.on_each_shard, functools.partial(call_p.bind, call=call)))(
            ctx, *operands
        )
    client = ctx.module_context.backend  # None in an export
    call = dataclasses.replace(call, target=call.target.on(client.devices() if client else ()))
    cause = _operand_obstacle(call, ctx.avals_in) or setup_obstacle(call.target)
    if cause is None:
        return _lower_launch(backend, ctx, operands, call)
    if call.target.implementation == "cuda":
        raise ValueError(f'{call.kernel.name} cannot run with implementation="cuda": {cause}')
    warnings.warn(f"{call.kernel.name} runs as jnp: {cause}", FallbackWarning, stacklevel=1)
    return _lower_twin(ctx, *operands, call=call)


def lower_without_gpu(ctx: mlir.LoweringRuleContext, *operands: Any, call: Call) -> Any:
    if call.target.implementation == "cuda":
        platforms = ", ".join(ctx.platforms or ctx.module_context.platforms)
        raise ValueError(
            f'{call.kernel.name} cannot run with implementation="cuda": it needs an NVIDIA GPU, '
            f"and the platform is {platforms}"
        )
    return _lower_twin(ctx, *operands, call=call)


def _lower_twin(ctx: mlir.LoweringRuleContext, *operands: Any, call: Call) -> Any:
    return mlir.lower_fun(call.twin)(ctx, *operands)


def _buffers(call: Call, operands: Sequence[Any], results: Sequence[Any] = (), cuts: Cuts = ()) -> list[Buffer]:
    buffers = []
    for index, x in enumerate((*operands, *results)):
        dims = list(x.shape)
        for cut, (axis, pieces) in enumerate(cuts):
            if (place := axis.places[index]) is not None:
                dims[place] = Extent.of(dims[place], cut, pieces)
        buffers.append(Buffer(index, tuple(dims), np.dtype(x.dtype), call.nbatch, writable=index >= len(operands)))
    return buffers


def _operand_obstacle(call: Call, operands: Sequence[Any]) -> str | None:
    for x in operands:
        if x.dtype.name not in C_TYPES:
            return f"the kernels take float32, bfloat16 and float16, not {x.dtype.name}"
        if not all(isinstance(size, int) for size in x.shape):
            return f"the kernels need concrete shapes, not {x.shape}"
    return call.kernel.obstacle(*call.operands.unflatten(_buffers(call, operands)))


def _lower_launch(backend: Backend, ctx: Any, operands: Sequence[Any], call: Call) -> list[Any]:
    count, axes, devices = len(operands), call.split_axes(ctx.avals_in), partitioning.count_devices(ctx)
    pieces = partitioning.choose_pieces(axes, (*ctx.avals_in, *ctx.avals_out), count, devices)
    cuts = [cut for cut in zip(axes, pieces, strict=True) if cut[1] > 1]
    buffers = _buffers(call, ctx.avals_in, ctx.avals_out, cuts)
    plan, cut_into = LaunchPlan(call.target.planned, buffers), tuple(number for _, number in cuts)
    for result in buffers[count:]:
        if View.of(result, cut_into).copies:  # Kernels write only the first, and all are summed.
            plan.zero(result)
    results = jax.tree.unflatten(jax.tree.structure(call.results(ctx.avals_in)), buffers[count:])
    call.kernel.plan(plan, results, *call.operands.unflatten(buffers[:count]))

    # Scratch is an extra result, so that CUDA graphs can capture the call.
    views = [View.of(buffer, cut_into) for buffer in plan.buffers]
    seen = [jax.core.ShapedArray(view.seen_shape, x.dtype) for view, x in zip(views, plan.buffers, strict=True)]
    layouts = [view.memory_order[::-1] for view in views]
    rule = jax.ffi.ffi_lowering(
        backend.target_name,
        operand_layouts=layouts[:count],
        result_layouts=layouts[count:],
        operand_output_aliases={operand: result.index - count for operand, result in plan.aliases.items()},
        extra_attributes=partitioning.attributes(views[:count], views[count:]) if devices > 1 else {},
    )
    attributes = encoding.encode(plan, _compile(backend, plan, call.target.compiled))
    if cuts:
        operands = _lower_each(ctx, [view.enter for view in views[:count]], operands, ctx.avals_in, seen[:count])
    values: Any = rule(ctx.replace(avals_in=seen[:count], avals_out=seen[count:]), *operands, **attributes)
    kept = slice(count, len(buffers))
    guards = [_guard(result, buffers[:count], plan) for result in buffers[kept]]
    values = _lower_each(ctx, guards, values[: len(guards)], seen[kept], seen[kept])
    return _lower_each(ctx, [view.leave for view in views[kept]], values, seen[kept], ctx.avals_out) if cuts else values


def _guard(result: Buffer, operands: Sequence[Buffer], plan: LaunchPlan) -> Callable[[Any], Any]:
    """Keeps XLA from putting a result on top of an operand.

    It fuses `x.at[i].set(op(x[i]))` into one call that reads and writes the same slice of x. A barrier on the result
    prevents that, at the cost of a copy where the result goes straight into a slice. A barrier on the operands would
    copy each layer's weights or cache out of a stack instead.
    """
    could_be_one_array = any(operand.dtype.itemsize == result.dtype.itemsize for operand in operands)
    return jax.lax.optimization_barrier if could_be_one_array and result not in plan.aliases.values() else lambda x: x


def _lower_each(ctx: Any, functions: Sequence[Any], values: Sequence[Any], before: Any, after: Any) -> list[Any]:
    rule = mlir.lower_fun(lambda *xs: [function(x) for function, x in zip(functions, xs, strict=True)])
    return list(rule(ctx.replace(avals_in=before, avals_out=after), *values))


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


mlir.register_lowering(call_p, lower_without_gpu)
mlir.register_lowering(call_p, functools.partial(lower_to_kernels, CUDA), platform="cuda")
launcher.register()  # At import, because a program loaded from an export is never lowered.
