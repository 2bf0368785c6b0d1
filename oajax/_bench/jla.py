"""The Hopper kernels of jax-linear-attention (JLA), which is a peer if it is installed."""

import functools
import importlib.util

import jax
from jax import Array

from oajax._bench.case import Function
from oajax._bench.peers import has_pallas_gemms

_KERNELS = "mosaic_gpu"  # Its default would run as jnp where they cannot.


def can_run() -> bool:
    """Its head refuses to run beside a second device."""
    if importlib.util.find_spec("jla") is None or not has_pallas_gemms() or jax.device_count() > 1:
        return False
    # It loads them on the first call, and a call in another thread meanwhile finds none.
    importlib.import_module("jla.ops.mosaic_gpu")
    return True


def mamba3_mimo(z: Array, weights: dict[str, Array], angles: Array, *tokens: Array) -> Array:
    from jla.layers.mamba3_mimo import mamba3_mimo

    arguments = (*tokens, weights["q_bias"], weights["k_bias"], angles, weights["mimo_v"])
    mixing = {name: weights[name] for name in ("mimo_z", "mimo_o")}
    return mamba3_mimo(*arguments, **mixing, d=weights["skip"], z=z, impl=_KERNELS)[0]


def mamba3_siso(z: Array, weights: dict[str, Array], angles: Array, *tokens: Array) -> Array:
    from jla.layers.ssm import mamba3_siso

    return mamba3_siso(*tokens, weights["q_bias"], weights["k_bias"], angles, d=weights["skip"], z=z, impl=_KERNELS)[0]


def ragged_dots(lhs: Array, rhs: Array, sizes: Array) -> dict[str, Function]:
    """Its default schedule and its warp-specialised one, if they take these shapes. Every row must be in a group."""
    from jla.ops.mosaic_gpu.ragged_dot import PERSISTENT, PERSISTENT_WS, ragged_dot, supports

    return {
        name: functools.partial(ragged_dot, full_groups=True, config=config)
        for name, config in {"JLA": PERSISTENT, "JLA specialised": PERSISTENT_WS}.items()
        if supports(lhs, rhs, sizes, config)
    }


def mean_loss(x: Array, embedding: Array, labels: Array) -> Array:
    """Of the logits `x @ embedding.T`."""
    from jla.ops.cross_entropy import linear_cross_entropy_objective

    return linear_cross_entropy_objective(x, embedding, labels, impl=_KERNELS).objective_sum / len(labels)
