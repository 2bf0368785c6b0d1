"""Inputs and checks that the attention tests share."""

import functools

import jax
import numpy as np
from accuracy import accuracy_check, normal

import oajax
from oajax import reference

attention = functools.partial(oajax.dot_product_attention, implementation="cuda")
attention_with_lse = functools.partial(oajax.attention_with_lse, implementation="cuda")


def random_qkv(queries, keys, heads=2, key_heads=None, dim=32, value_dim=None, batch=(2,), dtype="bfloat16"):
    key_heads = key_heads or heads
    shapes = [(queries, heads, dim), (keys, key_heads, dim), (keys, key_heads, value_dim or dim)]
    return tuple(normal(seed, (*batch, *shape), dtype) for seed, shape in enumerate(shapes))


def with_shared_parts(q, k, v, key_part=30):
    """As in a trained model, all keys of a head share a large offset, and so do its values."""

    def offset(x, seed, size):
        return (x.astype("f4") + normal(seed, (*x.shape[:-3], 1, *x.shape[-2:]), scale=size)).astype(x.dtype)

    return q, offset(k, 7, key_part), offset(v, 8, 10)


def ramp(queries, keys):
    """q = k = 0 and v[j] = j + 1, so that each output is the mean of the visible values."""
    values = np.broadcast_to(np.arange(1, keys + 1, dtype="f4")[None, :, None, None], (1, keys, 1, 8))
    return np.zeros((1, queries, 1, 8), "f4"), np.zeros((1, keys, 1, 8), "f4"), values.copy()


def check_attention(qkv, differentiable=None, *, cotangent=None, **options):
    """The accuracy rule on the output, and on the gradients of q, k, v and the `differentiable` keywords."""
    return attention_check(qkv[0].dtype, **options)((*qkv, differentiable or {}), cotangent)[0]


def check_functions(qkv, arrays, functions_of, cotangent=None, **options):
    """`functions_of(**arrays)` gives the keywords. Gradients are taken of q, k, v and the arrays."""

    def bind(function):
        return lambda q, k, v, arrays: function(q, k, v, **functions_of(**arrays), **options)

    tf32 = qkv[0].dtype == np.float32 and options.get("precision") != "highest"
    check = accuracy_check(bind(attention_with_lse), bind(reference.attention_with_lse), tf32=tf32)
    with jax.numpy_dtype_promotion("standard"):
        return check((*qkv, arrays), cotangent)


def attention_check(dtype, *, with_lse=False, **options):
    """An `accuracy_check` whose inputs are q, k, v and a dict of differentiable keywords."""

    def bind(function):
        return lambda q, k, v, differentiable, **others: function(q, k, v, **differentiable, **others, **options)

    ours = attention_with_lse if with_lse else attention
    theirs = reference.attention_with_lse if with_lse else reference.dot_product_attention
    tf32 = dtype == np.float32 and options.get("precision") != "highest"
    return accuracy_check(bind(ours), bind(theirs), tf32=tf32)


def tangents_like(qkv):
    return tuple(normal(30 + seed, x.shape, x.dtype) for seed, x in enumerate(qkv))


def push_attention(function, **options):
    """As a function of (q, k, v) and their tangents, of which None is zero."""

    def run(qkv, tangents):
        def of_varied(varied):
            return function(*(x if y is None else y for x, y in zip(qkv, varied, strict=True)), **options)

        varied = tuple(None if y is None else x for x, y in zip(qkv, tangents, strict=True))
        with jax.numpy_dtype_promotion("standard"):
            return jax.jvp(of_varied, (varied,), (tangents,))[1]

    return run


def derivative_check(dtype, *, with_lse=False, **options):
    """An `accuracy_check` of the tangent, and of its gradients in q, k, v and their tangents."""
    ours = attention_with_lse if with_lse else attention
    theirs = reference.attention_with_lse if with_lse else reference.dot_product_attention
    tf32 = dtype == np.float32 and options.get("precision") != "highest"
    return accuracy_check(push_attention(ours, **options), push_attention(theirs, **options), tf32=tf32)


def check_derivatives(qkv, tangents=None, *, cotangent=None, **options):
    derivative_check(qkv[0].dtype, **options)((qkv, tangents or tangents_like(qkv)), cotangent)
