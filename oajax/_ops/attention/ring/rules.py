"""The ring's `custom_vjp`. Each pass goes round the ring once, and runs the plain kernels on one block at a time."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from oajax._ops.attention import remainders
from oajax._ops.attention.fallbacks import EMPTY, cotangents_of_block, exp2_rate, unpack_rows
from oajax._ops.attention.gradients import input_gradients, with_summaries
from oajax._ops.attention.operands import Cotangents, Inputs, Options, Outputs
from oajax._ops.attention.passes import Forward
from oajax._ops.attention.ring.schedule import Block, Ring, Terms, add, take
from oajax._ops.residuals import Residual
from oajax._ops.sums import gradients_like
from oajax._runtime import Target, align, call, differentiable, push_through
from oajax._runtime.differentiable import or_else, tangent_types
from oajax._runtime.linear_map import inexact_only
from oajax._runtime.unstable import zeros_of
from oajax.reference._arrays import accumulator


class Shard(NamedTuple):
    """Each is an `Inputs` with only some of its fields. The first two have a leading axis of parts."""

    queries: Inputs
    keys: Inputs
    shared: Inputs
    closed: list[Any]  # the arrays that `mask_fn` and `score_fn` close over


@dataclasses.dataclass(frozen=True)
class RingAttention:
    options: Options
    target: Target
    ring: Ring
    capture: Callable[..., dict[str, Any]] | None
    """From `closed` and the positions of a block's first query and key, the `Captured` of each function."""

    def forward(self, shard: Shard) -> tuple[Array, Any]:
        def attend(block: Block, keys: Inputs) -> Terms:
            inputs = self._inputs(shard, block, keys)
            own = self._attend(with_summaries(self.options, self.target, inputs))
            return Terms(Outputs(_precise(own), own.statistics, centres=_anchor_keys(inputs.key, own.anchors)))

        merge = functools.partial(_merge, self._rate(shard))
        whole = self.ring.go_round(shard.keys, attend, merge).of_queries
        if (dtype := shard.queries.query.dtype).itemsize == 2:
            whole = whole._replace(out=whole.out.astype(dtype), remainders=remainders.encode(whole.out, dtype))
        whole = Residual.ATTENTION.tag(whole)
        return whole.out, (shard, whole)

    def backward(self, saved: tuple[Shard, Outputs], dout: Array) -> tuple[Shard]:
        shard, whole = saved
        # Otherwise XLA would keep the first keys that the forward pass received, to save sending them again.
        keys, dout = jax.lax.optimization_barrier((shard.keys, dout))

        def differentiate(block: Block, keys: Inputs) -> Terms:
            found, dclosed = self._gradients(shard, block, keys, *take((whole, dout), block.queries))
            shared = Inputs(None, None, None, scale=found.scale, sinks=found.sinks)
            terms = Terms(Inputs(found.query, None, None), Inputs(None, found.key, found.value), (shared, dclosed))
            return jax.tree.map(lambda x: x.astype(accumulator(x.dtype)), terms)

        of_queries, of_keys, shared = self.ring.go_round(keys, differentiate, add)
        return (gradients_like(shard, Shard(of_queries, of_keys, *shared)),)

    def tangent(self, saved: tuple[Shard, Outputs], tangents: Shard) -> Array:
        """It goes round the ring again, with the tangent of each block's forward pass."""
        return push_through(lambda shard: self.forward(shard)[0], saved[:1], (tangents,))

    def _inputs(self, shard: Shard, block: Block, keys: Inputs) -> Inputs:
        fields = zip(take(shard.queries, block.queries), keys, shard.shared, strict=True)
        inputs = Inputs(*(next((x for x in field if x is not None), None) for field in fields))
        lengths = self.ring.length_of(block.queries), self.ring.length_of(block.keys)
        query_length, key_length = jax.tree.map(lambda x: jax.lax.broadcast_to_rank(x, inputs.nbatch), lengths)
        inputs = self.options.moved(inputs, block.queries.start - block.keys.start)._replace(
            query_length=query_length,
            key_length=key_length,
            sinks=None if inputs.sinks is None else jnp.where(block.is_first, inputs.sinks, -jnp.inf),
            **(self.capture(shard.closed, block.queries.start, block.keys.start) if self.capture else {}),
        )
        return align(inputs.nbatch, (inputs,), Forward(self.options))[0]

    def _rate(self, shard: Shard) -> Array:
        block = self.ring.own_blocks()[0][0]
        return exp2_rate(self.options, self._inputs(shard, block, take(shard.keys, block.keys)))

    def _attend(self, inputs: Inputs) -> Outputs:
        return call(Forward(self.options, with_anchors=True, with_remainders=True), self.target, inputs.nbatch, inputs)

    def _gradients(self, shard: Shard, block: Block, keys: Inputs, whole: Outputs, dout: Array) -> tuple[Inputs, Any]:
        """Of a block's inputs, and of `closed`."""
        inputs = with_summaries(self.options, self.target, self._inputs(shard, block, keys), for_gradient=True)
        if not self.options.learns_in_score_fn:
            return input_gradients(self.options, self.target, inputs, whole, Cotangents(dout)), None
        # That kernel needs all of a row's weights, so the block becomes a call of its own, with its share of dout.
        own = self._attend(inputs)
        precise, precise_whole = (x._replace(out=_precise(x)) for x in (own, whole))
        cotangents = cotangents_of_block(self.options, inputs, precise, precise_whole, dout)
        found = input_gradients(self.options, self.target, inputs, own, cotangents)
        captured, pull = jax.vjp(lambda x: self._inputs(shard._replace(closed=x), block, keys).score_fn, shard.closed)
        of_captured = or_else(gradients_like(captured, found.score_fn), tangent_types(captured), zeros_of)
        return found, inexact_only(pull(of_captured)[0])


on_ring = differentiable(RingAttention.forward, RingAttention.backward, static=1, tangent=RingAttention.tangent)


def _precise(outputs: Outputs) -> Array:
    return outputs.out if outputs.remainders is None else remainders.restore(outputs.out, outputs.remainders)


def _anchor_keys(key: Array, anchors: Array) -> Array:
    """`[..., T, N, H]` from anchors `[..., K, T, G]`, and 0 for a row that has none."""
    places = jnp.swapaxes(anchors, -3, -2)[..., None]
    found = jnp.take_along_axis(jax.lax.stop_gradient(key)[..., None, :], places, -4, "clip")
    return jax.lax.collapse(jnp.where(places < 0, 0, found), key.ndim - 2, key.ndim)


def _merge(rate: Array, first: Outputs, second: Outputs) -> Outputs:
    """Keeps each row's shift and log2 total apart, as the kernels do: their sum would lose the total's digits."""
    outs, statistics = jnp.stack([first.out, second.out]), jnp.stack([first.statistics, second.statistics])
    shifts, log_totals = jnp.unstack(statistics, axis=-1)
    has_keys = log_totals != EMPTY
    shift = jnp.where(has_keys.any(0), jnp.where(has_keys, shifts, -jnp.inf).max(0), 0)
    weights = jnp.exp2(
        jnp.where(
            has_keys, (shifts - shift[None]) * jax.lax.broadcast_to_rank(rate, shifts.ndim) + log_totals, -jnp.inf
        )
    )
    total = jnp.where(has_keys.any(0), weights.sum(0), 1)
    out = (outs * unpack_rows(weights / total[None])[..., None]).sum(0)
    centres = jnp.where(unpack_rows(weights[1] > weights[0])[..., None], second.centres, first.centres)
    return Outputs(out, jnp.stack([shift, jnp.where(has_keys.any(0), jnp.log2(total), EMPTY)], -1), centres=centres)
