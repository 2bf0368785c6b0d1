"""A whole router, and the loss that balances it."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from oajax import reference
from oajax._ops import checks
from oajax._ops.moe.route_gradient import SCORE_TYPES, RouteGradient
from oajax._ops.residuals import Residual
from oajax._ops.sizes import next_power_of_two, vector_width
from oajax._runtime import Buffer, Implementation, LaunchPlan, Pass, Target, align, call, ceil_div, differentiable
from oajax.reference._arrays import accumulator, with_rank
from oajax.reference.moe import GroupScore, Routing, Score, choose_experts, chosen_scores, renormalize

MAX_EXPERTS, MAX_SLOTS = 1024, 32
_THREADS = 128
_EXPERTS_PER_LANE = 16  # Fewer spend each round on shuffles; more leave too few warps.


def moe_route(
    logits: ArrayLike,
    k: int,
    *,
    score: Score = "softmax",
    selection_bias: ArrayLike | None = None,
    groups: int = 1,
    top_groups: int = 1,
    normalize: bool = True,
    scale: float = 1.0,
    group_score: GroupScore = "top2",
    implementation: Implementation = None,
) -> Routing:
    """Chooses each token's k best experts, and weighs them. The kernels serve E ≤ 1024 and k ≤ 32.

    The best comes first, the lower index on ties, and NaN last, so the indices are always distinct and in range.

    Args:
        logits: `[..., E]`.
        k: The number of experts for each token.
        score: "softmax" or "sigmoid" of the logits, computed in float32.
        selection_bias: `[E]`, added to the scores for the choice alone. Its gradient is 0.
        groups: Splits the experts into this many runs.
        top_groups: Only the experts of this many best groups compete.
        normalize: Whether the weights are divided by their sum. Unless that is positive, they are 0.
        scale: A number that multiplies the weights.
        group_score: A group ranks by the sum of its two best biased scores with "top2", or by its best with "max".
        implementation: As for `softmax`.

    Returns:
        A `Routing` of float32 `weights` and int32 `expert_indices`, both `[..., k]`.
    """
    target = checks.target("moe_route", implementation)
    logits = _check_logits(logits, score)
    experts = logits.shape[-1]
    groups = checks.count("groups", groups, least=1)
    if experts % groups:
        raise ValueError(f"groups must divide the {experts} experts, got {groups}")
    top_groups = checks.count("top_groups", top_groups, least=1, most=groups)
    k = checks.count("k", k, most=top_groups * experts // groups)
    checks.choice("group_score", group_score, "top2", "max")
    if top_groups == groups:
        groups, top_groups, group_score = 1, 1, "top2"
    normalize, scale = checks.flag("normalize", normalize), checks.number("scale", scale)
    options = Options(k, score, groups, top_groups, normalize, scale, group_score)
    bias = None
    if selection_bias is not None:
        bias = checks.array("selection_bias", selection_bias, "float")
        checks.shape("selection_bias", bias, "E", (experts,))
        bias = with_rank(jax.lax.stop_gradient(bias), logits.ndim).astype(accumulator(logits.dtype))
    if implementation == "xla":
        return reference.moe_route(logits, selection_bias=selection_bias, **vars(options))
    return _route(options, target, experts, logits.dtype, *align(logits.ndim - 1, (logits, bias)))


def moe_balance_loss(
    logits: ArrayLike, expert_indices: ArrayLike, *, score: Score = "softmax", where: ArrayLike | None = None
) -> Array:
    """`E Σ_e f_e P_e`, which is 1 for a uniform router and grows as it favours some experts. It is plain jnp.

    f is each expert's share of the valid routes, and P its mean score once each token's scores sum to 1.
    The loss of Hugging Face's transformers is K times this one.

    Args:
        logits: `[..., E]`.
        expert_indices: Integers `[..., K]`.
        score: As for `moe_route`.
        where: Bools `[...]`. Tokens outside it, such as padding, count in neither f nor P, even if they hold NaN.

    Returns:
        A float32 scalar.
    """
    logits = _check_logits(logits, score)
    if where is not None:
        where = checks.broadcastable("where", checks.array("where", where, "bool"), "...", logits.shape[:-1])
    return reference.moe_balance_loss(logits, checks.routes(expert_indices, logits), score=score, where=where)


def _check_logits(logits: ArrayLike, score: Score) -> Array:
    checks.choice("score", score, "softmax", "sigmoid")
    logits = checks.array("logits", logits, "float")
    checks.rank("logits", logits, "E")
    checks.indexable("E", logits.shape[-1])
    return logits


@dataclasses.dataclass(frozen=True)
class Options:
    k: int
    score: Score
    groups: int
    top_groups: int
    normalize: bool
    scale: float
    group_score: GroupScore

    @property
    def has_dense_gradient(self) -> bool:
        return self.score == "softmax" and not self.normalize


@dataclasses.dataclass(frozen=True)
class Route(Pass):
    """Gives the routing, and with `saves` the chosen scores and any normalizer that the gradient needs."""

    name = "moe_route"
    options: Options
    saves: bool

    def fallback(self, logits: Array, bias: Array | None) -> tuple[Routing, Array | None, Array | None]:
        options, logits = self.options, logits.astype(accumulator(logits.dtype))
        indices = choose_experts(
            logits, options.k, options.score, bias, options.groups, options.top_groups, options.group_score
        )
        chosen = chosen_scores(logits, indices, options.score)
        routing = Routing((renormalize(chosen) if options.normalize else chosen) * options.scale, indices)
        if not (self.saves and options.has_dense_gradient):
            return routing, chosen if self.saves else None, None
        largest = jax.lax.stop_gradient(logits).max(initial=-jnp.inf)
        return routing, chosen, jnp.stack([largest, 1 / jnp.exp(logits - largest).sum()])

    def extents(self, logits: Any, _bias: Any) -> tuple[int, ...]:
        return *logits.shape, self.options.k

    def obstacle(self, logits: Buffer, _bias: Any) -> str | None:
        if logits.core[0] > MAX_EXPERTS or self.options.k > MAX_SLOTS:
            return f"the kernels serve E ≤ {MAX_EXPERTS} and k ≤ {MAX_SLOTS}, got {logits.core[0]} and {self.options.k}"
        return None

    def plan(self, plan: LaunchPlan, results: tuple[Any, Any, Any], logits: Buffer, bias: Buffer | None) -> None:
        options, (experts,), (routing, chosen, normalizers) = self.options, logits.core, results
        lanes = min(next_power_of_two(max(options.k, ceil_div(experts, _EXPERTS_PER_LANE))), 32)
        vector = min(vector_width(experts, logits.dtype.itemsize), next_power_of_two(ceil_div(experts, lanes)))
        plan.launch(
            "moe/route.cu:Route",
            {
                "T": logits.dtype,
                "Score": SCORE_TYPES[options.score],
                "kThreads": _THREADS,
                "kLanes": lanes,
                "kExperts": experts,
                "kGroups": options.groups,
                "kSumsTwoBest": options.group_score == "top2",
                "kVector": vector,
            },
            {
                "logits": plan.batched(logits),
                "bias": plan.batched(bias),
                "weights": routing.weights,
                "indices": routing.expert_indices,
                "chosen": chosen,
                "normalizers": normalizers,
                "tokens": plan.batch,
                "slots": options.k,
                "top_groups": options.top_groups,
                "scale": options.scale,
                "normalize": options.normalize,
            },
            blocks=ceil_div(plan.batch, _THREADS // lanes),
        )


def _primal(options: Options, target: Target, experts: int, dtype: np.dtype, logits: Array, bias: Any) -> Routing:
    return call(Route(options, saves=False), target, logits.ndim - 1, logits, bias)[0]


def _forward(options: Options, target: Target, experts: int, dtype: np.dtype, logits: Array, bias: Any) -> Any:
    results = call(Route(options, saves=True), target, logits.ndim - 1, logits, bias)
    routing, chosen, normalizer = Residual.MOE.tag(results)
    return routing, (chosen, routing.expert_indices, None if normalizer is None else (logits, normalizer))


def _backward(options: Options, target: Target, experts: int, dtype: np.dtype, saved: Any, cotangent: Routing) -> Any:
    chosen, indices, dense = saved
    gradient = RouteGradient(experts, dtype, options.score, options.normalize, options.scale)
    return call(gradient, target, chosen.ndim - 1, chosen, indices, cotangent.weights, dense), None


_route = differentiable(_forward, _backward, static=4, primal=_primal)
