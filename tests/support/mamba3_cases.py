"""Mamba-3 inputs with the sizes that a layer produces, and the check that the tests share."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from accuracy import accuracy_check, normal

import oajax
from oajax import Mamba3State, Mamba3Weights, reference

mamba3 = functools.partial(oajax.mamba3_mimo, implementation="cuda")


def random_inputs(
    length,
    *,
    batch=(2,),
    heads=2,
    groups=1,
    rank=4,
    state=32,
    dim=16,
    angles=8,
    angle_heads=None,
    dtype="bfloat16",
    options=("z", "skip", "norm"),
    seed=0,
):
    """The keyword arguments of `mamba3_mimo`."""
    tokens, random, seeds = ((*batch, length), np.random.default_rng(seed), iter(range(seed * 20, seed * 20 + 20)))

    def around(mean, shape, spread=0.3):
        return mean + normal(next(seeds), shape, scale=spread)

    dt = np.exp(random.uniform(np.log(0.001), np.log(0.3), (*tokens, heads))).astype("f4")
    weights = Mamba3Weights(
        around(1, (heads, rank, state)),
        around(1, (heads, rank, state)),
        around(1, (heads, rank, dim)) / rank,
        around(1, (heads, rank, dim)) / rank,
        around(1, (heads, rank, dim)) if "z" in options else None,
        around(1, (heads,)) if "skip" in options else None,
        around(1, (heads, dim)) if "norm" in options else None,
    )
    return {
        "q": normal(next(seeds), (*tokens, rank, groups, state), dtype),
        "k": normal(next(seeds), (*tokens, rank, groups, state), dtype),
        "v": normal(next(seeds), (*tokens, heads, dim), dtype),
        "z": normal(next(seeds), (*tokens, heads, dim), dtype) if "z" in options else None,
        "log_decay": -dt * random.uniform(0.1, 2, dt.shape).astype("f4"),
        "dt": dt,
        "trap_logit": around(0, dt.shape, 1),
        "angle_rate": np.pi * np.tanh(around(0, (*tokens, angle_heads or heads, angles), 1)),
        "weights": weights,
    }


def bind(function, **options):
    return lambda inputs, **keywords: function(**inputs, **keywords, **options)


def random_state(inputs):
    (*batch, _, heads, dim), (_, rank, size) = inputs["v"].shape, inputs["weights"].k_bias.shape
    cores = [(inputs["angle_rate"].shape[-1],), (dim, size), (rank, size), (dim,)]
    return Mamba3State(*(normal(50 + seed, (*batch, heads, *core)) for seed, core in enumerate(cores)))


def check_mamba3(inputs, **options):
    return mamba3_check(inputs["v"].dtype, **options)(inputs)


def mamba3_check(dtype, **options):
    """An `accuracy_check` that also holds every result to 2% of its largest value."""
    check = accuracy_check(
        bind(mamba3, **options),
        bind(reference.mamba3_mimo, **options),
        plain=bind(oajax.mamba3_mimo, implementation="xla", **options),
        tf32=dtype != jnp.bfloat16 and options.get("precision") != "highest",
    )

    def run(inputs, **keywords):
        ours, exact = check((inputs,), **keywords)
        for got, truth in zip(jax.tree.leaves(ours), jax.tree.leaves(exact), strict=True):
            assert np.abs(got.astype("f8") - truth).max(initial=0) <= 0.02 * np.abs(truth).max(initial=1e-15)
        return ours

    return run
