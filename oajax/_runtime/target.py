"""What a call is planned for: the implementation asked for, and the GPU architecture."""

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable, Iterable
from typing import Any, Literal, ParamSpec, TypeVar

import jax

from oajax._runtime.architecture import Architecture
from oajax._runtime.tuning import Tuning
from oajax._values import as_number, brief

Implementation = Literal["cuda", "xla"] | None
_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


@dataclasses.dataclass(frozen=True)
class Target:
    """Read when an op is traced, so that its backward pass and `jit`'s cache see the same settings."""

    implementation: Implementation
    requested: Architecture | None
    card: Architecture | None = None  # that the program is compiled for, which only lowering knows
    is_invariant: bool = False
    requested_tuning: Tuning | None = None

    @property
    def insistence(self) -> str | None:
        """What makes a fallback to jnp on a GPU an error, if anything does."""
        if self.implementation == "cuda":
            return 'with implementation="cuda"'
        return "inside batch_invariant()" if self.is_invariant else None

    def on(self, devices: Iterable[Any]) -> "Target":
        """For a program that is compiled for `devices`, or for the local GPUs if none of those is an NVIDIA GPU."""
        cards = _architectures(devices) or local_architectures()
        if len(cards) <= 1:
            return dataclasses.replace(self, card=next(iter(cards), None))
        if self.requested in cards:
            return dataclasses.replace(self, card=self.requested)
        # JAX does not tell a lowering on which of its devices the program will run.
        raise ValueError(
            f"oajax compiles for one GPU architecture, and JAX sees {' and '.join(sorted(x.name for x in cards))}. "
            "Hide the others with CUDA_VISIBLE_DEVICES, or name the one that runs this program with oajax.plan_for."
        )

    @property
    def planned(self) -> Architecture:
        return self.requested or self.card or Architecture(80)

    @property
    def compiled(self) -> Architecture:
        return self.card or self.planned

    @property
    def tuning(self) -> Tuning:
        return self.requested_tuning or self.planned.tuning

    def obstacle(self) -> str | None:
        """Why no kernel at all can run there, if none can."""
        oldest = min(self.planned.capability, self.compiled.capability)
        if oldest < 80:
            return f"the kernels need compute capability 8.0 or later, and the target has {oldest / 10}"
        if not self.compiled.can_run_plans_for(self.planned):
            return f"kernels planned for {self.planned.name} use instructions that {self.compiled.name} lacks"
        return None


_requested = jax.make_user_context(os.environ.get("OAJAX_PLAN_FOR") or None)
_invariant = jax.make_user_context(os.environ.get("OAJAX_BATCH_INVARIANT", "0") not in ("", "0"))
_tuning = jax.make_user_context(None)


class Setting:
    """Gives one of the variables above a value, in a `with` block or as a decorator."""

    def __init__(self, variable: Any, value: Any) -> None:
        self._new_context = functools.partial(variable, value)
        self._context = self._new_context()

    def __enter__(self) -> None:
        self._context.__enter__()

    def __exit__(self, *exception: Any) -> None:
        self._context.__exit__(*exception)

    def __call__(self, function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
        runs_later = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
        if any(is_kind(function) for is_kind in (*runs_later, inspect.isclass)):
            raise TypeError(
                f"the code of {brief(function)} would run after the call, outside this context. "
                "Decorate a plain function that it calls, or use a `with` block inside it."
            )

        @functools.wraps(function)
        def within(*arguments: _Parameters.args, **keywords: _Parameters.kwargs) -> _Result:
            with self._new_context():  # A context remembers one earlier value, and calls may nest or run in threads.
                return function(*arguments, **keywords)

        return within


def plan_for(architecture: str) -> Setting:
    """Within this context, ops choose their kernels and tiles as for `architecture`, such as "sm_89".

    Kernels are still compiled for the GPU that will run them if there is one, so a large card can run
    what a small one would. The environment variable `OAJAX_PLAN_FOR` sets the default. It also works as a
    decorator.
    """
    return Setting(_requested, Architecture.parse(architecture).name)


def batch_invariant(enabled: bool = True) -> Setting:
    """Within this context, a token's forward bits depend only on the values and positions that it sees.

    They do not depend on the batch, on a cache's capacity or pages, or on how a sequence is divided into calls. So
    decoding gives the bits of the training pass. On a GPU, a call that no kernel serves is then an error.

    It is read when an op is traced, and is part of `jit`'s cache key. `OAJAX_BATCH_INVARIANT=1` makes it the default,
    which `enabled=False` turns off again. `@batch_invariant()` puts every call of a function in the context.
    """
    enabled = as_number(enabled)
    if callable(enabled):
        raise TypeError("batch_invariant needs parentheses as a decorator: @oajax.batch_invariant()")
    if not isinstance(enabled, bool):
        raise TypeError(f"enabled must be True or False, got {brief(enabled)}")
    return Setting(_invariant, enabled)


def with_tuning(tuning: Tuning) -> Setting:
    """Within this context, plans follow `tuning` in place of the architecture's own."""
    return Setting(_tuning, tuning)


def is_batch_invariant() -> bool:
    return _invariant.value


def current_target(implementation: Implementation) -> Target:
    if not isinstance(implementation, str | None) or implementation not in (None, "cuda", "xla"):
        raise ValueError(f'implementation must be None, "cuda" or "xla", got {brief(implementation)}')
    requested = _requested.value and Architecture.parse(_requested.value)
    return Target(implementation, requested, is_invariant=_invariant.value, requested_tuning=_tuning.value)


def is_nvidia(device: Any) -> bool:
    return "cuda" in device.client.platform_version.lower()


@functools.cache
def local_architectures() -> frozenset[Architecture]:
    try:
        return _architectures(jax.local_devices(backend="cuda"))
    except RuntimeError:  # JAX's way to say that it has no such back end
        return frozenset()


def _architectures(devices: Iterable[Any]) -> frozenset[Architecture]:
    capabilities = (str(getattr(device, "compute_capability", "")).replace(".", "") for device in devices)
    return frozenset(Architecture(int(digits)) for digits in capabilities if digits.isdecimal())
