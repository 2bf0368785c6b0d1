"""Lowers the primitive: to the launcher on an NVIDIA GPU, and to the jnp twin elsewhere."""

import concurrent.futures
import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.mlir import lower_with_sharding_in_types
from jax.interpreters import mlir

from oajax._runtime import compiler, encoding, launcher, partitioning
from oajax._runtime.plan import Buffer, Launch, Plan
from oajax._runtime.primitive import Call, call_p
from oajax._runtime.source import C_TYPES, Source, generate
from oajax._runtime.target import Architecture, Target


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
    if target.planned.capability == 90 != target.compiled.capability:
        return f"kernels planned for sm_90 use instructions that {target.compiled.name} lacks"
    return launcher.register() or compiler.obstacle()


def lower_to_kernels(backend: Backend, ctx: Any, *operands: Any, call: Call) -> Any:
    if any(0 in x.shape for x in (*ctx.avals_in, *ctx.avals_out)):
        return _lower_twin(ctx, *operands, call=call)  # There is nothing to compute.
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


def make_plan(call: Call, operands: Sequence[Any], results: Sequence[Any]) -> Plan:
    buffers = _buffers(call, operands, results)
    plan = Plan(call.target.planned, buffers)
    outputs = jax.tree.unflatten(jax.tree.structure(call.results(operands)), buffers[len(operands) :])
    call.kernel.plan(plan, outputs, *call.operands.unflatten(buffers[: len(operands)]))
    return plan


def _lower_twin(ctx: mlir.LoweringRuleContext, *operands: Any, call: Call) -> Any:
    return mlir.lower_fun(call.twin)(ctx, *operands)


def _buffers(call: Call, operands: Sequence[Any], results: Sequence[Any] = ()) -> list[Buffer]:
    return [
        Buffer(index, x.shape, np.dtype(x.dtype), call.nbatch, writable=index >= len(operands))
        for index, x in enumerate((*operands, *results))
    ]


def _operand_obstacle(call: Call, operands: Sequence[Any]) -> str | None:
    for x in operands:
        if x.dtype.name not in C_TYPES:
            return f"the kernels take float32, bfloat16 and float16, not {x.dtype.name}"
        if not all(isinstance(size, int) for size in x.shape):
            return f"the kernels need concrete shapes, not {x.shape}"
    return call.kernel.obstacle(*call.operands.unflatten(_buffers(call, operands)))


def _lower_launch(backend: Backend, ctx: Any, operands: Sequence[Any], call: Call) -> list[Any]:
    splittable = None
    if partitioning.is_partitioned(ctx):
        splittable, shapes = partitioning.splittable_shapes([x.shape for x in ctx.avals_in], call.nbatch)
        ctx, operands = _broadcast(ctx, operands, shapes)

    plan = make_plan(call, ctx.avals_in, ctx.avals_out)
    sources = [generate(step) for step in plan.steps if isinstance(step, Launch)]
    architecture = call.target.compiled
    with concurrent.futures.ThreadPoolExecutor() as pool:
        binaries = list(pool.map(lambda source: backend.compile(source, architecture), sources))
    for binary in binaries:
        if binary.shared_bytes > architecture.shared_bytes:
            raise ValueError(
                f"{binary.name}, planned for {plan.architecture.name}, needs {binary.shared_bytes} bytes of "
                f"shared memory, and {architecture.name} has {architecture.shared_bytes}"
            )

    # Scratch is an extra result, so that CUDA graphs can capture the call.
    results = [jax.core.ShapedArray(buffer.shape, buffer.dtype) for buffer in plan.buffers[len(operands) :]]
    extra = {} if splittable is None else partitioning.attributes(ctx.avals_in, results, splittable)
    aliases = {operand: result.index - len(operands) for operand, result in plan.aliases.items()}
    rule = jax.ffi.ffi_lowering(backend.target_name, operand_output_aliases=aliases, extra_attributes=extra)
    values = rule(ctx.replace(avals_out=results), *operands, **encoding.encode(plan.steps, binaries))
    return [lower_with_sharding_in_types(ctx, x, aval) for x, aval in zip(values, ctx.avals_out, strict=False)]


def _broadcast(ctx: Any, operands: Sequence[Any], shapes: Sequence[tuple[int, ...]]) -> tuple[Any, list[Any]]:
    types = [x.update(shape=shape) for x, shape in zip(ctx.avals_in, shapes, strict=True)]
    rule = mlir.lower_fun(lambda *xs: list(map(jnp.broadcast_to, xs, shapes)))
    return ctx.replace(avals_in=types), rule(ctx.replace(avals_out=types), *operands)


mlir.register_lowering(call_p, lower_without_gpu)
mlir.register_lowering(call_p, functools.partial(lower_to_kernels, CUDA), platform="cuda")
launcher.register()  # At import, because a program loaded from an export is never lowered.
