"""Trains a small model whose sequence, experts and vocabulary are sharded over four CPU devices.

It takes the coordinator's address, the number of processes and this one's index, and prints each step's loss.
"""

import faulthandler
import functools
import sys

import host
import jax
import numpy as np
from jax import P

import oajax

SECONDS = 240
BOTH = ("outer", "inner")
WIDTH, HIDDEN, EXPERTS, CLASSES, LENGTH = 16, 8, 4, 32, 32
KERNELS = {"implementation": "cuda", "precision": "highest"}


def loss_of(weights, tokens, labels):
    @jax.shard_map(in_specs=P(BOTH), out_specs=P(BOTH))
    def attend(x):
        heads = x[:, None]
        return oajax.ring_attention(heads, heads, heads, axis_name=BOTH, is_causal=True, **KERNELS)[:, 0]

    x = tokens + attend(tokens @ weights["mix"])
    routing = oajax.moe_route(x @ weights["router"], 2, implementation="cuda")
    x += oajax.moe_experts(x, *routing, weights["up"], weights["down"], **KERNELS)
    return oajax.linear_cross_entropy(x, weights["head"], labels, reduction="mean", **KERNELS)


@jax.jit
def step(weights, tokens, labels):
    loss, gradients = jax.value_and_grad(loss_of)(weights, tokens, labels)
    return jax.tree.map(lambda weight, gradient: weight - 0.3 * gradient, weights, gradients), loss


def main(address, processes, index):
    faulthandler.dump_traceback_later(SECONDS, exit=True)  # A collective waits for ever if the other process dies.
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4 // processes)
    jax.config.update("jax_disable_most_optimizations", True)
    if processes > 1:
        jax.distributed.initialize(address, processes, index, coordinator_bind_address=address)
    host.install()
    # The host executor's kernels share its build folder. This one is NVRTC's, and goes into oajax's own cache.
    jax.jit(oajax.softmax).trace(np.zeros(8, "f4")).lower(lowering_platforms=("cuda",))
    mesh = jax.make_mesh((2, 2), BOTH, (jax.sharding.AxisType.Explicit,) * 2)
    random = np.random.default_rng(0)

    def place(x, *spec):
        return jax.make_array_from_callback(x.shape, jax.NamedSharding(mesh, P(*spec)), lambda index: x[index])

    normal = functools.partial(random.standard_normal, dtype="f4")
    weights = {
        "mix": place(normal((WIDTH, WIDTH)) / 4),
        "router": place(normal((WIDTH, EXPERTS))),
        "up": place(normal((EXPERTS, WIDTH, 2 * HIDDEN)) / 4, BOTH),
        "down": place(normal((EXPERTS, HIDDEN, WIDTH)) / 4, BOTH),
        "head": place(normal((WIDTH, CLASSES)) / 4, None, "outer"),
    }
    batch = place(normal((LENGTH, WIDTH)), BOTH), place(random.integers(0, CLASSES, LENGTH, "i4"), BOTH)
    with jax.set_mesh(mesh):
        for _ in range(4):
            weights, loss = step(weights, *batch)
            print("loss", float(loss))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
