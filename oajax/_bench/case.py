"""What a benchmark row consists of."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from jax import Array

from oajax._models.arrays import normal

Function = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Case:
    """Each function takes `*inputs, *constants`, and is differentiated with respect to the inputs."""

    ours: Function
    peers: dict[str, Function]
    inputs: tuple[Any, ...]
    constants: tuple[Any, ...] = ()
    judge: Function | None = None  # what our result is checked against; by default the first peer
    # Timed like peers, on inputs of their own: a peer with other layouts, or a part of the work that none can skip.
    others: dict[str, "Case"] = dataclasses.field(default_factory=dict)
    peers_may_refuse: bool = False  # A peer that cannot compile a pass is then named in the result, and left out.
    forward: bool = True
    backward: bool = True
    carries: bool = False  # The one input is a state: each call gets it donated, and returns (y, the next state).
    # By pass, for a rate: floating-point operations, or the bytes of each input and output once.
    flops: tuple[float, float] | None = None
    bytes: tuple[float, float] | None = None
    # By peer and pass, the seconds on an H100 of what cannot run here.
    recorded: dict[str, tuple[float, float]] = dataclasses.field(default_factory=dict)


def with_implementations(function: Function) -> tuple[Function, Function]:
    """`function` on the kernels, and on jnp."""
    return functools.partial(function, implementation="cuda"), functools.partial(function, implementation="xla")


def beside_jnp(function: Function, inputs: tuple[Any, ...], constants: tuple[Any, ...] = (), **options: Any) -> Case:
    """The case of `function` on the kernels, with its jnp form as the only peer."""
    ours, plain = with_implementations(function)
    return Case(ours, {"xla": plain}, inputs, constants, **options)


def normals(shapes: Sequence[tuple[int, ...]], dtype: Any) -> tuple[Array, ...]:
    return tuple(normal(seed, shape, dtype) for seed, shape in enumerate(shapes))
