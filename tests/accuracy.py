"""The accuracy rule: a kernel errs at most twice as much as plain jnp (gradients: three times), plus one
rounding step of the dtype. Errors are the largest over all elements, against the float64 reference."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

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
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.device_get(jax.jit(function, compiler_options=QUICK_TO_COMPILE)(*jax.device_get(arguments)))


def in_float64(function, *arguments):
    with jax.enable_x64():
        return on_cpu(function, *jax.tree.map(lambda x: np.asarray(x, "f8"), arguments))


def assert_accurate(kernel, reference, inputs, *, plain=None, tf32=False, term_scales=None):
    """Checks the output and every gradient of `kernel(*inputs)`; returns them and their true values.

    `plain` is the jnp baseline if that is not the reference. `tf32` rounds its products' operands.
    `term_scales` gives the size of the terms in gradients that cancel, by a part of their label.
    """
    shapes = jax.eval_shape(reference, *inputs)
    cotangent = jax.tree.map(cotangent_like, shapes)
    ours = jax.device_get(jax.jit(with_gradients(kernel))(inputs, cotangent))
    with rounded_products() if tf32 else contextlib.nullcontext():
        baseline = on_cpu(with_gradients(plain or reference), inputs, cotangent)
    exact = in_float64(with_gradients(reference), inputs, cotangent)

    leaves = zip(jax.tree.leaves_with_path(ours), jax.tree.leaves(baseline), jax.tree.leaves(exact), strict=True)
    coarsest = max(float(jnp.finfo(x.dtype).eps) for x in jax.tree.leaves(shapes))
    for (path, got), plain_value, truth in leaves:
        is_gradient = path[0].idx == 1
        label = ("gradient" if is_gradient else "output") + jax.tree_util.keystr(path[1:])
        assert (got.shape, got.dtype) == (plain_value.shape, plain_value.dtype), label
        finite = np.isfinite(truth)
        np.testing.assert_array_equal(got.astype("f8")[~finite], truth[~finite], label)
        error, plain_error = (np.abs(x.astype("f8")[finite] - truth[finite]).max(initial=0) for x in (got, plain_value))
        terms = [size for name, size in (term_scales or {}).items() if is_gradient and name in label]
        scale = np.abs(truth[finite]).max(initial=0)
        # Terms that cancel were rounded as the products were.
        term_step = max(terms, default=0) * max(coarsest, 2**-10 * tf32)
        step = max(coarsest * scale, term_step, float(jnp.finfo(got.dtype).smallest_subnormal))
        allowed = (3 if is_gradient else 2) * plain_error + step
        assert error <= allowed, f"{label}: error {error:.3g}, jnp's {plain_error:.3g}, scale {scale:.3g}"
    return ours, exact


@contextlib.contextmanager
def rounded_products():
    """Makes `jnp.einsum` round its operands to TF32, forward and backward, as a GPU would and a CPU never does."""
    einsum = jnp.einsum

    def round_to_tf32(x):
        return jax.lax.reduce_precision(x, 8, 10)

    def rounded_einsum(subscripts, *operands, **options):
        def forward(*operands):
            return jax.vjp(lambda *xs: einsum(subscripts, *xs, **options), *map(round_to_tf32, operands))

        product = jax.custom_vjp(lambda *operands: forward(*operands)[0])
        product.defvjp(forward, lambda pull, cotangent: pull(round_to_tf32(cotangent)))
        return product(*operands)

    with mock.patch.object(jnp, "einsum", rounded_einsum):
        yield
