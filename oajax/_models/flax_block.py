"""The attention block of llama.py as Flax's own module, which can describe packed documents only by a dense mask."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

import oajax.flax
from oajax._models.llama import Mix, Operations, Sizes, rotate, split_heads


def packed_block(sizes: Sizes, operations: Operations) -> Mix:
    def attention_fn(query: Array, key: Array, value: Array, mask: Array, **options: Any) -> Array:
        query, key = rotate(query, None, sizes), rotate(key, None, sizes)
        if operations.attend is oajax.dot_product_attention:
            return oajax.flax.attention_fn(query, key, value, mask=mask, **options)
        return operations.attend(query, key, value, mask=mask)

    def create() -> nnx.MultiHeadAttention:
        features: Any = {"in_features": sizes.width, "qkv_features": sizes.heads * sizes.dim, "use_bias": False}
        heads: Any = {"num_heads": sizes.heads, "num_kv_heads": sizes.key_heads}
        return nnx.MultiHeadAttention(**features, **heads, decode=False, attention_fn=attention_fn, rngs=nnx.Rngs(0))

    def mix(_index: int, layer: dict[str, Array], x: Array) -> Array:
        block = nnx.eval_shape(create)
        block.query.kernel, block.key.kernel, block.value.kernel = map(nnx.Param, split_heads(layer["qkv"], sizes))
        block.out.kernel = nnx.Param(layer["out"].reshape(sizes.heads, sizes.dim, sizes.width))
        documents = jnp.broadcast_to(jnp.arange(x.shape[1]) // sizes.documents, x.shape[:2])
        masks = nnx.make_attention_mask(documents, documents, jnp.equal), nnx.make_causal_mask(documents)
        return block(x, mask=nnx.combine_masks(*masks, dtype=bool))

    return mix
