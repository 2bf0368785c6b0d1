"""The head's products on a sharded vocabulary. Each device multiplies by its own classes."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from oajax._ops.head.problem import Head, Inputs
from oajax._ops.head.products import XlaProducts
from oajax._ops.softmax.cross_entropy_passes import Measured
from oajax._ops.softmax.sharded_vocabulary import ShardedVocabulary, options_of_a_shard
from oajax._runtime.shards import shard_starts, stack_shards, unstack_shards


class ShardedProducts:
    """It has the methods of `XlaProducts`. The logits and the weight's gradient are stacks of shards."""

    def __init__(self, make: Callable[[Head, Array], XlaProducts], head: Head, inputs: Inputs) -> None:
        own_head = dataclasses.replace(head, options=options_of_a_shard(head.options, inputs.temperature))

        def matrix_of(shard: Array) -> Array:
            self.own = make(own_head, shard)
            return self.own.matrix

        self.matrices = jax.vmap(matrix_of)(stack_shards(inputs.weight, head.class_axis))
        self.head, self.skips_ignored = head, self.own.skips_ignored
        starts = shard_starts(inputs.weight, head.class_axis)
        self.vocabulary = ShardedVocabulary(head.options, self.own.target, starts, self.own.classes, self.own.padding)

    def measure(self, x: Array, labels: Array, temperature: Array | None) -> tuple[Array, Measured]:
        own_labels = self.vocabulary.own_labels(labels)
        logits, measured = self._map(lambda own, labels: own.measure(x, labels, temperature), own_labels)
        return logits, self.vocabulary.join(measured, logits, labels, temperature)

    def dlogits(self, logits: Array, labels: Array, *of_lines: Array | None) -> Array:
        in_place = dataclasses.replace(self.own.backward, options=self.head.options)
        return self.vocabulary.dlogits(in_place, logits, labels, *of_lines)

    def dx(self, dlogits: Array, labels: Array) -> Array:
        return self._map(lambda own, dlogits: own.dx(dlogits, labels), dlogits).sum(0)

    def add_dweight(self, total: Array | None, x: Array, dlogits: Array, labels: Array, scale: Array | None) -> Array:
        return self._map(lambda own, total, dlogits: own.add_dweight(total, x, dlogits, labels, scale), total, dlogits)

    def without_padding(self, dweight: Array) -> Array:
        return unstack_shards(jax.vmap(self.own.without_padding)(dweight), self.head.class_axis)

    def _map(self, function: Callable[..., Any], *stacks: Array | None) -> Any:
        def on_a_shard(matrix: Array, *arrays: Array | None) -> Any:
            own = copy.copy(self.own)
            own.matrix = matrix
            return function(own, *arrays)

        return jax.vmap(on_a_shard)(self.matrices, *stacks)
