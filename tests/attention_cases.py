"""Inputs and checks that the attention tests share."""

import functools

import numpy as np
from accuracy import assert_accurate, normal

import oajax
from oajax import reference

attention = functools.partial(oajax.dot_product_attention, implementation="cuda")
attention_with_lse = functools.partial(oajax.attention_with_lse, implementation="cuda")


def random_qkv(queries, keys, heads=2, key_heads=None, dim=32, value_dim=None, batch=(2,), dtype="bfloat16"):
    key_heads = key_heads or heads
    shapes = [(queries, heads, dim), (keys, key_heads, dim), (keys, key_heads, value_dim or dim)]
    return tuple(normal(seed, (*batch, *shape), dtype) for seed, shape in enumerate(shapes))


def ramp(queries, keys):
    """q = k = 0 and v[j] = j + 1, so that each output is the mean of the visible values."""
    values = np.broadcast_to(np.arange(1, keys + 1, dtype="f4")[None, :, None, None], (1, keys, 1, 8))
    return np.zeros((1, queries, 1, 8), "f4"), np.zeros((1, keys, 1, 8), "f4"), values.copy()


def check_attention(qkv, differentiable=None, *, with_lse=False, term_scales=None, **options):
    """The accuracy rule on the output, and on the gradients of q, k, v and the `differentiable` keywords."""

    def bind(function):
        return lambda q, k, v, extra: function(q, k, v, **extra, **options)

    ours = attention_with_lse if with_lse else attention
    theirs = reference.attention_with_lse if with_lse else reference.dot_product_attention
    tf32 = qkv[0].dtype == np.float32 and options.get("precision") != "highest"
    inputs = (*qkv, differentiable or {})
    # These two gradients sum a term of either sign from every row and channel.
    sums = {"scale": qkv[0].size ** 0.5, "sinks": (qkv[0][..., 0, :].size) ** 0.5}
    return assert_accurate(bind(ours), bind(theirs), inputs, tf32=tf32, term_scales=sums | (term_scales or {}))[0]
