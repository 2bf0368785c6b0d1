"""What a benchmark row consists of."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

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


def normal(seed: int, shape: tuple[int, ...], dtype: Any = jnp.float32) -> Array:
    return _normal(seed, shape, jnp.dtype(dtype))  # Each way to spell a dtype would compile again.


@functools.partial(jax.jit, static_argnums=(1, 2))
def _normal(seed: int, shape: tuple[int, ...], dtype: Any) -> Array:
    return jax.random.normal(jax.random.key(seed, impl="rbg"), shape).astype(dtype)
