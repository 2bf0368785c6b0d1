"""What each oajax call in a function would run, and why."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.sharding import AxisType

from oajax._runtime import planning, unstable
from oajax._runtime.explicit import devices_along, mesh_of
from oajax._runtime.linear_map import live_equations
from oajax._runtime.lowering import installation_obstacle
from oajax._runtime.notes import jnp_note_of, trace_with_notes
from oajax._runtime.passes import Composite
from oajax._runtime.plan import IfItFits, Launch
from oajax._runtime.primitive import Call, call_p
from oajax._runtime.source import entry_name
from oajax._runtime.target import is_nvidia


@dataclasses.dataclass(frozen=True)
class ExplainedCall:
    """One pass of one operation.

    Attributes:
        operation: Its name, such as "dot_product_attention's gradient".
        operands: The dtype and shape of its first operands, such as "bfloat16[8,512,16,64]".
        tier: "hopper", "cluster" or "portable" for kernels, "jnp" without them, or "error" if it would raise one.
        kernels: Their names as a profiler shows them, in the order of their launches.
        passed_over: For each faster tier that does not run, or for "kernels" if none does, the reason.
    """

    operation: str
    operands: tuple[str, ...]
    tier: str
    kernels: tuple[str, ...]
    passed_over: dict[str, str]

    def __str__(self) -> str:
        lines = [f"{self.operation}({', '.join(self.operands)}): {self.tier}"]
        lines += [f"  runs {kernel}" for kernel in self.kernels]
        lines += [f"  not {choice}: {reason}" for choice, reason in self.passed_over.items()]
        return "\n".join(lines)


class Explanation(tuple[ExplainedCall, ...]):
    """What `explain` returns: a tuple of `ExplainedCall` that prints as a report."""

    def __repr__(self) -> str:
        return "\n".join(map(str, self)) or "no oajax calls"


def explain(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Explanation:
    """Lists the oajax calls in `function(*arguments, **keywords)`, with the kernels of each and why none is faster.

    The function is traced, and nothing is compiled or run. Explain its `jax.grad` to see the backward passes.
    The answer is for the local GPU. Without one, call this inside `plan_for` to get the answer for that architecture.

    Args:
        function: Anything that `jax.jit` could trace.
        arguments: Pytrees. Arrays and `jax.ShapeDtypeStruct`s are traced, and other leaves are passed as they are.
        keywords: The same.

    Returns:
        The calls that the results depend on, in order. A call in a loop is listed once, and so is each branch's.
        So is each kind of derivative that runs as jnp.
    """
    return Explanation(_calls_in(trace_with_notes(function, arguments, keywords)))


def _calls_in(program: Any) -> Iterator[ExplainedCall]:
    listed = set()
    for equation in live_equations(program):
        if scope := re.search(r"oajax\[(.+?): (.+?)\]", unstable.scopes_of(equation)):  # from `jnp_scope`
            if scope[0] not in listed:
                listed.add(scope[0])
                yield ExplainedCall(scope[1], (), "jnp", (), {"kernels": scope[2]})
        elif equation.primitive is call_p:
            yield from _explain_call(equation.params["call"], [x.aval for x in equation.invars])
        elif note := jnp_note_of(equation):
            operation, reason = note
            yield ExplainedCall(operation, (), "jnp", (), {"kernels": reason})


def _explain_call(call: Call, operands: Sequence[Any]) -> Iterator[ExplainedCall]:
    """Decides as lowering does."""
    if call.has_work(operands) and isinstance(call.op_pass, Composite):
        # The first step of a loop may stand before it.
        yield from {str(part): part for part in _calls_in(expanded(call, operands))}.values()
        return
    if call.has_work(operands) and mesh_of(operands) is not None:
        yield from _calls_in(unstable.trace(call.bind_on_each_shard, operands))
        return
    shown = tuple(f"{x.dtype}[{','.join(map(str, x.shape))}]" for x in operands[:3])
    call = dataclasses.replace(call, target=call.target.on(jax.local_devices()))
    if not call.has_work(operands):
        yield ExplainedCall(call.op_pass.name, shown, "jnp", (), {"kernels": "there is nothing to compute"})
    elif cause := _obstacle(call, operands):
        is_for_gpu = call.target.requested or is_nvidia(jax.local_devices()[0])
        tier = "error" if call.target.implementation == "cuda" or (is_for_gpu and call.target.is_invariant) else "jnp"
        yield ExplainedCall(call.op_pass.name, shown, tier, (), {"kernels": cause})
    else:
        plan = planning.plan_call(call, operands, jax.tree.leaves(call.result_shapes(operands)))
        first_choices = [step.launch if isinstance(step, IfItFits) else step for step in plan.steps]
        kernels = tuple(entry_name(step) for step in first_choices if isinstance(step, Launch))
        passed_over = {tier.name: reason for tier, reason in plan.passed_over.items()}
        yield ExplainedCall(call.op_pass.name, shown, plan.tier.name, kernels, passed_over)


def expanded(call: Call, operands: Sequence[Any]) -> Any:
    """The closed jaxpr of a `Composite`, for the local GPU and the mesh that the operands show."""
    call = dataclasses.replace(call, target=call.target.on(jax.local_devices()))
    devices = devices_along(operands[0], AxisType.Auto, AxisType.Explicit)
    return unstable.trace(functools.partial(call.expansion, devices), operands)


def _obstacle(call: Call, operands: Sequence[Any]) -> str | None:
    device = jax.local_devices()[0]
    if is_nvidia(device):
        return planning.obstacle(call, operands) or installation_obstacle(call.target)
    if call.target.requested:
        return planning.obstacle(call, operands)
    return f"JAX's default platform is {device.platform}; use oajax.plan_for to see what a GPU would run"
