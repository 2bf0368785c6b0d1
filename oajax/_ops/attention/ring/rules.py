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
from oajax._ops.attention.ring.schedule import Block, Ring, Terms
from oajax._ops.residuals import Residual
from oajax._ops.sums import add_tangents, gradients_like
from oajax._runtime import Target, align, call, differentiable, push_through
from oajax._runtime.differentiable import or_else, tangent_types
from oajax._runtime.linear_map import inexact_only
from oajax._runtime.unstable import zeros_of
from oajax.reference._arrays import accumulator


class Shard(NamedTuple):
    inputs: Inputs
    closed: list[Any]  # the arrays that `mask_fn` and `score_fn` close over

    @property
    def keys(self) -> dict[str, Any]:
        """The fields that go round the ring."""
        return {name: getattr(self.inputs, name) for name in ("key", "value", "key_ids")}


@dataclasses.dataclass(frozen=True)
class RingAttention:
    options: Options
    target: Target
    ring: Ring
    capture: Callable[..., dict[str, Any]] | None
    """From `closed` and a block's runs of queries and of keys, the `Captured` of each function."""

    def forward(self, shard: Shard) -> tuple[Array, Any]:
        def attend(block: Block, keys: dict[str, Any]) -> Terms:
            inputs = self._inputs(shard, block, keys)
            own = self._attend(with_summaries(self.options, self.target, inputs))
            return Terms(Outputs(_precise(own), own.statistics, None, own.anchors, _keys_at(inputs.key, own.anchors)))

        rate = exp2_rate(self.options, self._inputs(shard, self.ring.own_blocks()[0], shard.keys))
        whole = self.ring.go_round(shard.keys, attend, functools.partial(_merge, rate)).staying._replace(anchors=None)
        if (dtype := shard.inputs.query.dtype).itemsize == 2:
            whole = whole._replace(out=whole.out.astype(dtype), remainders=remainders.encode(whole.out, dtype))
        whole = Residual.ATTENTION.tag(whole)
        return whole.out, (shard, whole)

    def backward(self, saved: tuple[Shard, Outputs], dout: Array) -> tuple[Shard]:
        shard, whole = saved
        # Otherwise XLA would keep the first keys that the forward pass received, to save sending them again.
        keys, dout = jax.lax.optimization_barrier((shard.keys, dout))

        def differentiate(block: Block, keys: dict[str, Any]) -> Terms:
            found, dclosed = self._gradients(shard, block, keys, whole, dout)
            staying = Shard(Inputs(found.query, None, None, scale=found.scale, sinks=found.sinks), dclosed)
            terms = Terms(staying, {"key": found.key, "value": found.value})
            return jax.tree.map(lambda x: x.astype(accumulator(x.dtype)), terms)

        (dinputs, dclosed), of_keys = self.ring.go_round(keys, differentiate, add_tangents)
        return (gradients_like(shard, Shard(dinputs._replace(**of_keys), dclosed)),)

    def tangent(self, saved: tuple[Shard, Outputs], tangents: Shard) -> Array:
        """It goes round the ring again, with the tangent of each block's forward pass."""
        return push_through(lambda shard: self.forward(shard)[0], saved[:1], (tangents,))

    def _inputs(self, shard: Shard, block: Block, keys: dict[str, Any]) -> Inputs:
        inputs, lengths = shard.inputs, {"query_length": block.query_length, "key_length": block.key_length}
        inputs = self.options.moved(inputs, block.query_offset)._replace(
            sinks=None if inputs.sinks is None else jnp.where(block.has_sinks, inputs.sinks, -jnp.inf),
            **keys,
            **jax.tree.map(lambda x: jax.lax.broadcast_to_rank(x, inputs.nbatch), lengths),
            **(self.capture(shard.closed, block.queries, block.keys) if self.capture else {}),
        )
        return align(inputs.nbatch, (inputs,), Forward(self.options))[0]

    def _attend(self, inputs: Inputs) -> Outputs:
        return call(Forward(self.options, with_anchors=True, with_remainders=True), self.target, inputs.nbatch, inputs)

    def _gradients(self, shard: Shard, block: Block, keys: Any, whole: Outputs, dout: Array) -> tuple[Inputs, Any]:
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


def _keys_at(key: Array, anchors: Array) -> Array:
    """`[..., T, N, H]` from anchors `[..., K, T, G]`, and 0 for a row that has none."""
    places = jnp.swapaxes(anchors, -3, -2)[..., None]
    found = jnp.take_along_axis(jax.lax.stop_gradient(key)[..., None, :], places, -4, "clip")
    return jax.lax.collapse(jnp.where(places < 0, 0, found), key.ndim - 2, key.ndim)


def _merge(rate: Array, first: Outputs, second: Outputs) -> Outputs:
    """Keeps each row's shift and log2 total apart, as the kernels do: their sum would lose the total's digits."""
    shifts, log_totals = jnp.unstack(jnp.stack([first.statistics, second.statistics]), axis=-1)
    has_keys = log_totals != EMPTY
    shift = jnp.where(has_keys.any(0), jnp.where(has_keys, shifts, -jnp.inf).max(0), 0)
    weights = jnp.exp2(
        jnp.where(
            has_keys, (shifts - shift[None]) * jax.lax.broadcast_to_rank(rate, shifts.ndim) + log_totals, -jnp.inf
        )
    )
    total = jnp.where(has_keys.any(0), weights.sum(0), 1)
    shares = unpack_rows(weights / total[None])[..., None]
    out = first.out * shares[0] + second.out * shares[1]
    statistics = jnp.stack([shift, jnp.where(has_keys.any(0), jnp.log2(total), EMPTY)], -1)
    # A block may owe all its weight to the sink, and then has no anchor.
    takes_second = (second.anchors >= 0) & ((weights[1] > weights[0]) | (first.anchors < 0))
    centres = jnp.where(unpack_rows(takes_second)[..., None], second.centres, first.centres)
    return Outputs(out, statistics, anchors=jnp.maximum(first.anchors, second.anchors), centres=centres)
