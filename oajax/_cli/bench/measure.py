"""Compiles, checks and times one row."""

import concurrent.futures
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from oajax._cli.bench.case import Case, Function, normal
from oajax._cli.bench.timing import time_in_turns

# Far above rounding in bfloat16, and far below any mistake. The tests hold the real accuracy rule.
_TOLERANCE = 0.04


class WrongResult(Exception):
    pass


class Contender:
    """One compiled pass, callable with no arguments."""

    def __init__(self, case: Case, function: Function, with_gradients: bool) -> None:
        def run(inputs: Any, constants: Any, cotangent: Array | None) -> Any:
            if not with_gradients:
                return function(*inputs, *constants)
            out, pull = jax.vjp(lambda *inputs: function(*inputs, *constants), *inputs)
            return out, pull(cotangent)

        out = jax.eval_shape(function, *case.inputs, *case.constants)
        self.case, self.inputs = case, jax.tree.map(jnp.copy, case.inputs) if case.carries else case.inputs
        self.cotangent = jax.tree.map(lambda x: normal(99, x.shape, x.dtype), out) if with_gradients else None
        jitted = jax.jit(run, donate_argnums=(0,) * case.carries)
        self.compiled: Any = jitted.lower(self.inputs, case.constants, self.cotangent).compile()

    def __call__(self) -> Any:
        result = self.compiled(self.inputs, self.case.constants, self.cotangent)
        if self.case.carries:
            self.inputs = result[1:]
        return result


def compile_passes(case: Case) -> dict[str, dict[str, Contender]]:
    functions = {who: (case, function) for who, function in {"oajax": case.ours, **case.peers}.items()}
    functions |= {who: (floor, floor.ours) for who, floor in case.floors.items()}
    with concurrent.futures.ThreadPoolExecutor() as pool:
        jobs = {
            name: {who: pool.submit(Contender, *given, name == "f+b") for who, given in functions.items()}
            for name in ["forward"] * case.forward + ["f+b"] * case.backward
        }

    def has_refused(who: str, job: concurrent.futures.Future[Contender]) -> bool:
        return case.peers_may_refuse and who in case.peers and job.exception() is not None

    return {
        name: {who: job.result() for who, job in of_pass.items() if not has_refused(who, job)}
        for name, of_pass in jobs.items()
    }


def measure_case(case: Case) -> list[dict[str, Any]]:
    results = []
    for name, calls in compile_passes(case).items():
        refused = [who for who in case.peers if who not in calls]
        peer, index = next((who for who in case.peers if who in calls), None), name == "f+b"
        if peer is None:
            raise WrongResult(f"{name}: no peer can run it, so there is nothing to check against")
        judge = Contender(case, case.judge, name == "f+b") if case.judge else calls[peer]
        check(calls["oajax"](), judge(), f"{name}, against {'jnp' if case.judge else peer}")
        rates = {"flops": case.flops and case.flops[index], "bytes": case.bytes and case.bytes[index]}
        recorded: dict[str, Any] = {"recorded_seconds": {who: seconds[index] for who, seconds in case.recorded.items()}}
        notes = (recorded if case.recorded else {}) | ({"refused_by": refused} if refused else {})
        results.append(time_pass(name, calls) | rates | notes)
    return results


def time_pass(name: str, calls: dict[str, Any]) -> dict[str, Any]:
    """Times callables that each have a `compiled` program."""
    seconds, clock = time_in_turns(calls)
    temporaries = {who: call.compiled.memory_analysis().temp_size_in_bytes for who, call in calls.items()}
    return {
        "pass": name,
        "clock": clock,
        "seconds": seconds,
        "temporary_bytes": temporaries,
        "flops": None,
        "bytes": None,
    }


def check(ours: Any, theirs: Any, label: str) -> None:
    for index, error in enumerate(jax.device_get(_relative_errors(ours, theirs))):
        if not error <= _TOLERANCE:
            raise WrongResult(f"{label}: result {index} is off by {error:.2g} of its largest value")


@jax.jit
def _relative_errors(ours: Any, theirs: Any) -> list[Array]:
    def one(x: Array, y: Array) -> Array:
        x, y = x.astype(jnp.float32), y.astype(jnp.float32)
        return jnp.abs(x - y).max() / jnp.abs(y).max()

    return jax.tree.leaves(jax.tree.map(one, ours, theirs))
