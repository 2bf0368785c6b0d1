"""Attention whose queries are sharded along their length, on an Explicit mesh. Only keys and values are gathered."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from oajax._ops.attention.blockwise import query_axes
from oajax._ops.attention.masking.functions import PairDomain
from oajax._ops.attention.operands import Inputs, Options
from oajax._ops.attention.passes import Forward
from oajax._runtime import align
from oajax._runtime.shards import shard_count, shard_starts, stack_shards, unstack_shards
from oajax.reference import dropout
from oajax.reference._arrays import clip_to_int32
from oajax.reference.attention import add_saturating


class _ByQueries(Forward):
    def split_axes(self, inputs: Inputs, *_: Any) -> list[Any]:
        return [("T",), *super().split_axes(inputs)]


def over_query_shards(
    attend: Callable[[Inputs, PairDomain], Any], options: Options, inputs: Inputs, pairs: PairDomain
) -> Any:
    """Maps `attend` over the shards, each of which is a call with a query offset of its own."""
    nbatch = inputs.nbatch
    if shard_count(inputs.query, nbatch) == 1:
        return attend(inputs, pairs)
    (inputs,) = align(nbatch, (inputs,), _ByQueries(options))
    queries, count = inputs.query.shape[nbatch], shard_count(inputs.query, nbatch)
    if count == 1 or (options.dropout_threshold and queries // count % dropout.SQUARE):
        return attend(align(nbatch, (inputs,), Forward(options))[0], pairs)

    leaves, structure = jax.tree.flatten(inputs)
    stacks = {i: stack_shards(leaves[i], axis) for i, axis in query_axes(inputs).items()}

    def on_a_shard(own: dict[int, Array], first: Array) -> Any:
        shard = options.moved(jax.tree.unflatten(structure, [own.get(i, x) for i, x in enumerate(leaves)]), first)
        if shard.query_length is not None:
            shard = shard._replace(query_length=jnp.clip(shard.query_length, 0, queries) - first)
        if shard.dropout_seeds is not None:
            shard = shard._replace(dropout_seeds=dropout.seeds_from(shard.dropout_seeds, first))
        offset = add_saturating(clip_to_int32(pairs.query_offset), first)
        return attend(shard, dataclasses.replace(pairs, query=shard.query, query_offset=offset))

    results = jax.vmap(on_a_shard)(stacks, shard_starts(inputs.query, nbatch))
    return jax.tree.map(lambda x: unstack_shards(x, nbatch), results)
