"""Compiles, checks and times one row."""

import concurrent.futures
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from oajax._bench.case import Case, Function
from oajax._bench.timing import time_in_turns
from oajax._models.arrays import normal

# Far above rounding in bfloat16, and far below any mistake. The tests hold the real accuracy rule.
_TOLERANCE = 0.04
_NOT_TIMED: dict[str, Any] = {"xla_gpu_autotune_level": 0}


class WrongResult(Exception):
    pass


Measure = Callable[[], list[dict[str, Any]]]
"""Checks and times a row whose programs are compiled. It gives a result for each pass."""


class Contender:
    """One compiled pass, callable with no arguments."""

    def __init__(self, case: Case, compiled: Any) -> None:
        self.case, self.compiled = case, compiled
        self.inputs = jax.tree.map(jnp.copy, case.inputs) if case.carries else case.inputs
        (_, _, cotangent), _ = compiled.args_info
        self.cotangent = jax.tree.map(lambda x: normal(99, x.shape, x.dtype), cotangent)

    def __call__(self) -> Any:
        result = self.compiled(self.inputs, self.case.constants, self.cotangent)
        if self.case.carries:
            self.inputs = result[1:]
        return result


class CompiledPass:
    """The programs of one pass. They hold none of the row's arrays, so many rows can wait for their turn."""

    def __init__(self, case: Case, name: str) -> None:
        self.name = name
        functions = {who: (case, function) for who, function in {"oajax": case.ours, **case.peers}.items()}
        functions |= {who: (other, other.ours) for who, other in case.others.items()}
        with concurrent.futures.ThreadPoolExecutor() as pool:
            jobs = {who: pool.submit(self._compile, *given) for who, given in functions.items()}
            judge = case.judge and pool.submit(self._compile, case, case.judge, _NOT_TIMED)
        self.refused = [who for who in case.peers if case.peers_may_refuse and jobs[who].exception()]
        self.programs = {who: job.result() for who, job in jobs.items() if who not in self.refused}
        peer = next((who for who in case.peers if who in self.programs), None)
        if peer is None and (judge is None or self.refused):
            raise WrongResult(f"{name}: no peer can run it, so there is nothing to check against")
        self.judge_name, self.judge = ("jnp", judge.result()) if judge else (peer, self.programs[str(peer)])
        results = (self.programs["oajax"].out_info, self.judge.out_info)
        self.compare = _relative_errors.lower(*results).compile(_NOT_TIMED)

    def _compile(self, case: Case, function: Function, options: dict[str, Any] | None = None) -> Any:
        def run(inputs: Any, constants: Any, cotangent: Array | None) -> Any:
            if cotangent is None:
                return function(*inputs, *constants)
            out, pull = jax.vjp(lambda *inputs: function(*inputs, *constants), *inputs)
            return out, pull(cotangent)

        out = jax.eval_shape(function, *case.inputs, *case.constants) if self.name == "f+b" else None
        jitted = jax.jit(run, donate_argnums=(0,) * case.carries)
        return jitted.lower(case.inputs, case.constants, out).compile(options)

    def measure(self, case: Case) -> dict[str, Any]:
        calls = {who: Contender(case.others.get(who, case), program) for who, program in self.programs.items()}
        errors = self.compare(calls["oajax"](), Contender(case, self.judge)())
        _require_small(errors, f"{self.name}, against {self.judge_name}")
        index = self.name == "f+b"
        rates = {"flops": case.flops and case.flops[index], "bytes": case.bytes and case.bytes[index]}
        recorded = {who: seconds[index] for who, seconds in case.recorded.items()}
        notes = {"recorded_seconds": recorded, "refused_by": self.refused}
        return time_pass(self.name, calls) | rates | {key: note for key, note in notes.items() if note}


def prepare_case(build: Callable[[], Case]) -> Measure:
    case = build()
    names = ["forward"] * case.forward + ["f+b"] * case.backward
    passes = in_threads(functools.partial(CompiledPass, case), {name: name for name in names})

    def measure() -> list[dict[str, Any]]:
        case = build()
        return [each.measure(case) for each in passes.values()]

    return measure


def in_threads(function: Callable[[Any], Any], items: dict[str, Any]) -> dict[str, Any]:
    with concurrent.futures.ThreadPoolExecutor() as pool:
        return dict(zip(items, pool.map(function, items.values()), strict=True))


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
    _require_small(_relative_errors(ours, theirs), label)


def _require_small(errors: list[Array], label: str) -> None:
    for index, error in enumerate(jax.device_get(errors)):
        if not error <= _TOLERANCE:
            raise WrongResult(f"{label}: result {index} is off by {error:.2g} of its largest value")


@jax.jit
def _relative_errors(ours: Any, theirs: Any) -> list[Array]:
    def one(x: Array, y: Array) -> Array:
        x, y = x.astype(jnp.float32), y.astype(jnp.float32)
        return jnp.abs(x - y).max() / jnp.abs(y).max()

    return jax.tree.leaves(jax.tree.map(one, ours, theirs))
