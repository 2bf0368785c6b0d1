"""Draws a token from each row of logits. kernels/softmax/sample.cu has the method."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from oajax._ops import checks
from oajax._ops.softmax.cross_entropy import softmax_cross_entropy
from oajax._ops.softmax.plans import FINISH, MEASURE, WHOLE, LinePlan
from oajax._ops.softmax.sharded_vocabulary import align_but_for_classes
from oajax._runtime import Buffer, Implementation, LaunchPlan, Pass, call, ceil_div
from oajax._runtime.explicit import mesh_axes
from oajax._runtime.shards import shard_count
from oajax._values import as_number, brief
from oajax.reference._arrays import accumulator, clip_to_int32
from oajax.reference.sampling import RowOptions, Sample, draw, row_seeds, with_log_prob

_WARP, _BINS, _WINNER_WARPS = 32, 256, 4


def sample(
    key: Array,
    logits: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    softcap: float | None = None,
    implementation: Implementation = None,
) -> Sample:
    """Draws one token from the softmax of each row, after top-k, top-p and min-p.

    All options but `softcap` broadcast to `[...]`, and may be traced. Each filter keeps the largest logit, and any tie
    with one that it keeps. A logit of -inf is never drawn. A key draws the same token on every platform, but for
    rounding in a near tie.

    Args:
        key: One JAX key, or one for each row. A row's draw then depends on its own key, logits and options alone.
        logits: `[..., V]`.
        temperature: It divides the logits. 0 gives the largest logit, and the lowest index on ties.
        top_k: Keeps this many of the largest. It is off at 0 or below.
        top_p: Of those, keeps the fewest whose renormalised probabilities reach it. It is off at 1 or above.
        min_p: Keeps those with at least this share of the largest probability. It is off at 0 or below.
        softcap: A positive number. Before the temperature, the logits become `softcap * tanh(logits / softcap)`.
        implementation: As for `softmax`.

    Returns:
        The int32 `token` and its float32 `log_prob`, both `[...]`. The latter is `-softmax_cross_entropy` of the token:
        it ignores the filters, and reads a temperature of 0 as 1. Its gradient is zero. It is NaN for a row that has a
        NaN, an uncapped +inf or no finite logit, or whose temperature in an array is negative. The token is always in
        `[0, V)`.
    """
    target = checks.target("sample", implementation)
    logits = checks.array("logits", logits, "float")
    checks.rank("logits", logits, "V")
    checks.indexable("the number of tokens V", logits.shape[-1])
    if logits.shape[-1] == 0:
        raise ValueError(f"logits must have at least one token to draw, got shape {logits.shape}")
    rows, softcap = logits.shape[:-1], checks.softcap(softcap)
    seeds = row_seeds(checks.key("key", key, rows), rows)
    options = _check_options(RowOptions(temperature, top_k, top_p, min_p), rows, accumulator(logits.dtype))
    logits, options = jax.lax.stop_gradient((logits, options))

    def on_whole_rows(logits: Array, seeds: Array, options: RowOptions) -> Array:
        if implementation == "xla":
            return draw(logits, seeds, options, softcap)
        return call(Draw(softcap), target, logits.ndim - 1, logits, seeds, options)

    token = _over_shards(on_whole_rows, *align_but_for_classes(logits, seeds, options))
    cross_entropy = functools.partial(softmax_cross_entropy, implementation=implementation)
    return with_log_prob(cross_entropy, token, logits, options.temperature, softcap)


def _over_shards(on_whole_rows: Callable[..., Array], logits: Array, *of_rows: Any) -> Array:
    """Each device gets some of the rows whole, from the devices that share their vocabulary.

    That one exchange draws the tokens of an unsharded call. Finding a filter's threshold would take several.
    """
    if (shards := shard_count(logits, -1)) == 1 or 0 in logits.shape:  # A collective takes no empty array.
        return on_whole_rows(logits, *of_rows)
    sharding, rank = jax.typeof(logits).sharding, logits.ndim - 1
    names = mesh_axes(sharding.spec[-1])

    def on_a_device(logits: Array, of_rows: Any) -> Array:
        rows, count = logits.shape[:-1], math.prod(logits.shape[:-1])
        share = ceil_div(count, shards)

        def dealt(x: Array) -> Array:
            flat = jnp.broadcast_to(x, rows + x.shape[rank:]).reshape(count, *x.shape[rank:])
            padding = [(0, shards * share - count), *[(0, 0)] * (flat.ndim - 1)]
            return jnp.pad(flat, padding).reshape(shards, share, *flat.shape[1:])

        whole = jax.lax.all_to_all(dealt(logits), names, 0, 2, tiled=True)[0]
        tokens = on_whole_rows(whole, *jax.tree.map(lambda x: dealt(x)[jax.lax.axis_index(names)], of_rows))
        return jax.lax.all_gather(tokens, names, tiled=True, to="invarying")[:count].reshape(rows)

    specs = jax.tree.map(lambda x: jax.typeof(x).sharding.spec, (logits, of_rows))
    layout: dict[str, Any] = {"in_specs": specs, "out_specs": jax.P(*sharding.spec[:-1]), "mesh": sharding.mesh}
    return jax.shard_map(on_a_device, axis_names=frozenset(mesh_axes(*sharding.spec)), **layout)(logits, of_rows)


def _check_options(given: RowOptions, rows: tuple[int, ...], dtype: Any) -> RowOptions:
    """A number that turns its option off gives None, which saves that option's launches."""
    temperature, top_k, top_p, min_p = map(as_number, given)

    def per_row(name: str, value: Any, *kinds: str) -> Array:
        return checks.broadcastable(name, checks.array(name, value, *kinds), "...", rows)

    def share(name: str, value: Any, is_off: Any) -> Array | None:
        if value is None or (isinstance(value, numbers.Real) and is_off(checks.number(name, value))):
            return None
        return per_row(name, value, "float", "integer").astype(dtype)

    if isinstance(temperature, numbers.Real) and checks.non_negative("temperature", temperature) == 0:
        temperature = jnp.zeros((1,) * len(rows), dtype)
    else:
        temperature = checks.temperature(temperature, rows, dtype)
    if isinstance(top_k, bool | float):
        raise TypeError(f"top_k must be an int or an array of integers, got {brief(top_k)}")
    if isinstance(top_k, int):
        top_k = top_k if 0 < top_k < 2**31 else None
    return RowOptions(
        temperature,
        top_k=None if top_k is None else clip_to_int32(per_row("top_k", top_k, "integer")),
        top_p=share("top_p", top_p, lambda p: p >= 1),
        min_p=share("min_p", min_p, lambda p: p <= 0),
    )


@dataclasses.dataclass(frozen=True)
class Draw(Pass):
    name = "sample"
    softcap: float | None

    def fallback(self, logits: Array, seeds: Array, options: RowOptions) -> Array:
        return draw(logits, seeds, options, self.softcap)

    def plan(self, plan: LaunchPlan, tokens: Buffer, logits: Buffer, seeds: Buffer, options: RowOptions) -> None:
        lines = LinePlan(plan, [logits], logits.core[0], inner=False, whole=False)
        # The threads of a line share a histogram, which a whole warp searches.
        lines.size_class = dataclasses.replace(lines.size_class, along=max(lines.size_class.along, _WARP), across=1)
        warps = lines.splits * lines.size_class.along // _WARP
        arguments = plan.each_batched(x=logits, seeds=seeds, **options._asdict())
        arguments["options"] = self.softcap and {"has_softcap": True, "softcap": self.softcap}
        arguments["entrants"] = plan.scratch((warps,), jnp.uint64)
        if lines.splits == 1:
            lines.launch("softmax/sample.cu:SampleRace", WHOLE, {}, arguments)
        else:
            _plan_stages(plan, lines, options, arguments)
        plan.launch(
            "softmax/sample.cu:SampleWinner",
            {"kWarps": _WINNER_WARPS},
            {"entrants": arguments["entrants"], "tokens": tokens, "lines": plan.batch, "count": warps},
            blocks=ceil_div(plan.batch, _WINNER_WARPS),
        )


def _plan_stages(plan: LaunchPlan, lines: LinePlan, options: RowOptions, arguments: dict[str, Any]) -> None:
    """Each byte of a logit takes one histogram for each filter. The race comes after them."""
    filters, rounds = (options.top_k, options.top_p), lines.dtype.itemsize
    race = len(filters) * rounds
    arguments = arguments | {"peaks": plan.scratch((lines.splits,), jnp.float32)}
    for_peaks = {name: arguments[name] for name in ("x", "peaks")}
    if any(filters):
        arguments["histograms"] = plan.scratch((race, _BINS), jnp.uint64)
        for_peaks |= {"histograms": arguments["histograms"], "bins_of_line": race * _BINS}
    lines.launch("softmax/sample.cu:SamplePeaks", MEASURE, {}, for_peaks)
    for stage in [*(stage for stage in range(race) if filters[stage // rounds]), race]:
        lines.launch("softmax/sample.cu:SampleRace", FINISH, {}, arguments | {"stage": stage})
