"""The accuracy rule: a kernel errs at most twice as much as plain jnp (gradients: three times), plus one rounding step
of the dtype. Errors are against the float64 reference, and each group of about 64 neighbouring rows is judged alone.

A gradient that cancels may also err by a share of the size of its terms: 1/256 of a rounding step, which is what the
kernels keep of a sum. It is a whole step where jnp's error says nothing, because the result cancels to 0 or because a
group has under 64 values, whose errors may all be small by luck.
"""

import contextlib
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from term_sizes import term_sizes

GROUP = 64
DTYPES = ["float32", "bfloat16", "float16"]
# Compiling is most of the time that a small reference takes.
QUICK_TO_COMPILE = {"xla_backend_optimization_level": 0}


def normal(seed, shape, dtype="float32", scale=1.0):
    return (scale * np.random.default_rng(seed).standard_normal(shape)).astype(jnp.dtype(dtype))


def cotangent_like(x):
    return normal(99, x.shape, x.dtype)


def with_gradients(function):
    """`function` as (inputs, cotangent) -> (output, gradient of each input)."""

    def run(inputs, cotangent):
        out, pull = jax.vjp(function, *inputs)
        return out, pull(jax.tree.map(lambda x, like: x.astype(like.dtype), cotangent, out))

    return run


def on_cpu(function, *arguments):
    return cpu_program(function)(*arguments)


def in_float64(function, *arguments):
    return float64_program(function)(*arguments)


def cpu_program(function):
    jitted = jax.jit(function, compiler_options=QUICK_TO_COMPILE)

    def run(*arguments):
        with jax.default_device(jax.devices("cpu")[0]):
            return jax.device_get(jitted(*jax.device_get(arguments)))

    return run


def float64_program(function):
    program = cpu_program(function)

    def run(*arguments):
        with jax.enable_x64():
            return program(*jax.tree.map(lambda x: np.asarray(x, "f8") if _is_float(x) else x, arguments))

    return run


def _is_float(x):
    return jnp.issubdtype(jnp.result_type(x), jnp.floating)


def assert_accurate(kernel, reference, inputs, *, cotangent=None, **options):
    """Checks the output and every gradient of `kernel(*inputs)`; returns them and their true values."""
    return accuracy_check(kernel, reference, **options)(inputs, cotangent)


def accuracy_check(kernel, reference, *, plain=None, tf32=False, bfloat16=False):
    """`assert_accurate` for many draws of the same shapes, which then compile once. Keywords get no gradient.

    `plain` is the jnp baseline if that is not the reference. `tf32` and `bfloat16` round its products' operands.
    """

    def differentiated(function):
        return lambda inputs, cotangent, keywords: with_gradients(functools.partial(function, **keywords))(
            inputs, cotangent
        )

    def sizes_of_terms(inputs, cotangent, keywords):
        return term_sizes(functools.partial(reference, **keywords), inputs, cotangent)

    kernel = jax.jit(kernel)  # so that finding the shapes and running share a trace
    run_ours = jax.jit(differentiated(kernel))
    run_plain = cpu_program(differentiated(plain or reference))
    run_exact = float64_program(differentiated(reference))
    run_terms = float64_program(sizes_of_terms)

    def check(inputs, cotangent=None, **keywords):
        shapes = kernel.eval_shape(*inputs, **keywords)
        cotangent = jax.tree.map(cotangent_like, shapes) if cotangent is None else cotangent
        arguments = (inputs, cotangent, keywords)
        ours = jax.device_get(run_ours(*arguments))
        with rounded_products(7 if bfloat16 else 10) if tf32 or bfloat16 else contextlib.nullcontext():
            baseline = run_plain(*arguments)
        exact = run_exact(*arguments)
        _apply_the_rule(ours, baseline, exact, functools.cache(lambda: run_terms(*arguments)), tf32)
        return ours, exact

    return check


def assert_output_accurate(kernel, reference, inputs, *, tf32=False):
    """The rule on the output alone, which it returns."""
    ours = jax.device_get(jax.jit(kernel)(*inputs))
    with rounded_products() if tf32 else contextlib.nullcontext():
        baseline = on_cpu(reference, *inputs)
    _apply_the_rule((ours,), (baseline,), (in_float64(reference, *inputs),), None, tf32)
    return ours


def _apply_the_rule(ours, baseline, exact, terms, tf32):
    outputs = jax.tree.leaves(baseline[0])
    leaves = zip(jax.tree.leaves_with_path(ours), jax.tree.leaves(baseline), jax.tree.leaves(exact), strict=True)
    step = max(float(jnp.finfo(x.dtype).eps) for x in outputs)
    product_step = max(step, 2**-10 if tf32 else 2**-21)  # Exact products are three in TF32.
    for index, ((path, got), plain_value, truth) in enumerate(leaves, -len(outputs)):
        is_gradient = index >= 0
        label = ("gradient" if is_gradient else "output") + jax.tree_util.keystr(path[1:])
        assert (got.shape, got.dtype) == (plain_value.shape, plain_value.dtype), label
        finite = np.isfinite(truth)
        np.testing.assert_array_equal(got.astype("f8")[~finite], truth[~finite], label)
        truth = np.where(finite, truth, 0)
        error, plain_error = (group_maxima(np.where(finite, x.astype("f8"), 0) - truth) for x in (got, plain_value))
        scale, least = group_maxima(truth), float(jnp.finfo(got.dtype).smallest_subnormal)
        allowed = (3 if is_gradient else 2) * np.nan_to_num(plain_error, posinf=0) + np.maximum(step * scale, least)
        if is_gradient and not (error <= allowed).all():
            sizes = group_maxima(np.nan_to_num(jax.tree.leaves(terms())[index]))
            jnp_says_nothing = (scale < 2**-23 * sizes) | (truth.size < GROUP * scale.size)
            allowed += np.maximum(product_step / np.where(jnp_says_nothing, 1, 256), 2**-23) * sizes
        worst = np.unravel_index(np.argmax(np.nan_to_num(error / allowed, nan=np.inf)), error.shape)
        assert error[worst] <= allowed[worst], (
            f"{label}, group {tuple(map(int, worst))}: error {error[worst]:.3g}, allowed {allowed[worst]:.3g}, "
            f"jnp's {plain_error[worst]:.3g}, scale {scale[worst]:.3g}"
        )


def group_maxima(x):
    """The largest magnitude in each group. Groups cut every axis but a row's own into runs of 64 to 127."""
    x = np.abs(x).max(-1, initial=0) if x.ndim > 1 else np.abs(np.atleast_1d(x))
    if x.size == 0:
        return np.zeros(1)
    for axis, size in enumerate(x.shape):
        x = np.maximum.reduceat(x, np.arange(max(size // GROUP, 1)) * GROUP, axis)
    return x


@contextlib.contextmanager
def rounded_products(mantissa=10):
    """Makes `jnp.einsum` round its operands, by default to TF32, in both passes. A CPU never would."""
    einsum = jnp.einsum

    def rounded(x):
        return jax.lax.reduce_precision(x, 8, mantissa)

    def rounded_einsum(subscripts, *operands, **options):
        factors = (_linear(x, rounded, transpose=lambda x: x) for x in operands)
        return _linear(einsum(subscripts, *factors, **options), lambda x: x, transpose=rounded)

    with mock.patch.object(jnp, "einsum", rounded_einsum):
        yield


def _linear(x, function, transpose):
    """`function(x)`, which JAX applies to tangents too. Cotangents get `transpose`."""
    return jax.lax.custom_linear_solve(lambda x: x, x, lambda _, x: function(x), lambda _, x: transpose(x))
