"""Attention on a paged cache. It runs the forward kernels, which find each key through the page table."""

import dataclasses
import functools
import math
from typing import Annotated, Any, NamedTuple, NoReturn

import jax
from jax import Array

from oajax._ops import checks
from oajax._ops.attention import fallbacks
from oajax._ops.attention.arguments import Arguments, check_heads, check_options, check_per_sequence, per_sequence
from oajax._ops.attention.dispatch import dispatch, with_users_functions
from oajax._ops.attention.masking.tile_maps import find_tile_maps
from oajax._ops.attention.operands import Inputs, Options, Outputs
from oajax._ops.attention.passes import MAX_HEAD_DIM, MAX_LENGTH, Forward
from oajax._ops.attention.planning.preferences import plan_forward
from oajax._ops.attention.planning.problem import Problem
from oajax._ops.quantized import check_operand, fits_a_copy
from oajax._runtime import Implementation, LaunchPlan, Pass, Target, call
from oajax.reference._arrays import clip_to_int32
from oajax.reference._signatures import with_signature_of
from oajax.reference.paged import PagedArguments, attention_options, gather_cache, on_query_tiles
from oajax.reference.quantization import is_quantized, values_of

MAX_KEY_DIM, MAX_VALUE_DIM = 576, 512


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class _Call(PagedArguments):
    implementation: Implementation = None


@with_signature_of(_Call)
def paged_attention(paged: _Call) -> Any:
    """Attention of each sequence's last tokens on a paged cache, which is never copied. It has no gradient.

    Key j of a sequence is `key_pages[page_table[j // page], j % page]`. Entries and slots past a length, or outside
    every query's window, never matter, even NaN. Any lengths and any table are safe.

    Args:
        query: `[..., T, N, H]`, or with `query_starts` the flat `[Q, N, H]`.
        key_pages: `[P, page, K, H]`, shared by the batch. The kernels serve any page size, and H up to 576. Both pools
            may be `Quantized` in blocks of one token and head.
        value_pages: `[P, page, K, Hv]` with Hv up to 512, or None for a latent cache.
        page_table: Integers `[..., M]`, clamped to `[0, P)`. Sequences may share pages.
        lengths: Integers `[...]`, clamped to `[0, M * page]`: the number of keys, with those of the new tokens.
        query_lengths: Integers `[...]`, clamped to `[0, T]`: the number of new tokens, by default T. Query i has
            position `lengths - query_lengths + i`. Later rows, and rows at negative positions, are 0.
        value_dim: With `value_pages=None`, a value is the first `value_dim` channels of its key.
        scale: As for `dot_product_attention`, like `local_window_size`, `softcap`, `sinks`, `mask_fn`, `score_fn` and
            `precision`. The functions get positions in the sequence, not slots of the pool. "BF16_BF16_F32" leaves
            a float32 cache as it is, because rounding would copy it.
        query_starts: Integers `[B + 1]`, in place of `query_lengths`. The rows from `query_starts[b]` to
            `query_starts[b + 1]` are the last tokens of sequence b. Rows of no sequence are 0, and may hold NaN.
            The starts are clamped to `[0, Q]`, and one below its predecessor counts as equal to it.
        is_causal: If false, every real query sees all the keys. A window or a function is then an error.
        return_lse: Also return the float32 log-sum-exp, as `attention_with_lse` does. For a row that sees no key, it
            is the sink, or -inf without one.
        implementation: As for `softmax`.

    Returns:
        `[..., T, N, Hv]` or `[Q, N, Hv]`. With `return_lse`, a pair of that and `[..., T, N]` or `[Q, N]`.
    """
    checks.flag("is_causal", paged.is_causal)
    return_lse = checks.flag("return_lse", paged.return_lse)
    out, lse = _without_gradient(_padded(paged) if paged.query_starts is None else _flat(paged))
    return (out, lse) if return_lse else out


def _flat(paged: _Call) -> tuple[Array, Array | None]:
    if paged.query_lengths is not None:
        raise ValueError("query_lengths must be None with query_starts, which says how many queries each sequence has")
    query = checks.array("query", paged.query, "float")
    starts = checks.array("query_starts", paged.query_starts, "integer")
    if query.ndim != 3:
        raise ValueError(f"query must have shape [Q, N, H] with query_starts, got {query.shape}")
    if starts.ndim != 1 or starts.size == 0:
        raise ValueError(f"query_starts must have shape [B + 1], got {starts.shape}")
    _check_pool(query, paged.key_pages, paged.value_pages, paged.value_dim)
    if checks.array("lengths", paged.lengths, "integer").shape == starts.shape and starts.size > 1:
        raise ValueError(f"query_starts must have one more entry than lengths, for the end, got {starts.size} of each")
    batch = (starts.size - 1,)
    table, lengths = _check_table(paged.page_table, batch), per_sequence("lengths", paged.lengths, batch)
    checked = dataclasses.replace(paged, query=query, page_table=table, lengths=lengths, query_starts=starts)
    return on_query_tiles(_padded, checked)


def _padded(paged: _Call) -> tuple[Array, Array | None]:
    query = checks.array("query", paged.query, "float")
    checks.rank("query", query, "T, N, H")
    batch = query.shape[:-3]
    pool, value_dim = _check_pool(query, paged.key_pages, paged.value_pages, paged.value_dim)
    table = _check_table(paged.page_table, batch)
    capacity = table.shape[-1] * pool.key.shape[1]
    checks.indexable("T + M * page", query.shape[-3] + capacity)
    lengths = per_sequence("lengths", paged.lengths, batch)
    query_lengths = check_per_sequence("query_lengths", paged.query_lengths, batch)
    keywords = attention_options(paged, lengths, query_lengths, query.shape[-3], capacity)
    given = Arguments(query, pool.key, pool.value, **keywords, implementation=paged.implementation)
    checked = _, options, pairs = check_options(given, query, capacity, pool.key.shape[2])

    def in_kernels(options: Options, target: Target, inputs: Inputs) -> tuple[Array, Array | None]:
        return _attend(options, target, value_dim, bool(paged.return_lse), pool, inputs._replace(page_table=table))

    def in_jnp(inputs: Inputs) -> tuple[Array, Array | None]:
        key, value = gather_cache(*pool, table, value_dim, query)
        return with_users_functions(given, options, pairs, inputs._replace(key=key, value=value))

    return dispatch("paged_attention", given, checked, in_kernels, in_jnp)


class Pool(NamedTuple):
    key: Annotated[Any, "P, page, K, H"]
    value: Annotated[Any, "P, page, K, Hv"]  # None in a latent cache


@dataclasses.dataclass(frozen=True)
class Paged(Pass):
    """Its `Inputs` have a page table, and no key or value."""

    name = "paged_attention"
    first_stays_in_place = True
    options: Options
    value_dim: int

    def fallback(self, pool: Pool, inputs: Inputs) -> Outputs:
        key, value = gather_cache(*pool, inputs.page_table, self.value_dim, inputs.query)
        return fallbacks.forward(self.options, inputs._replace(key=key, value=value))

    def extents(self, pool: Pool, inputs: Inputs) -> tuple[int, ...]:
        return *inputs.query.shape, *inputs.page_table.shape, self.value_dim

    def obstacle(self, pool: Pool, inputs: Inputs) -> str | None:
        (queries, heads, dim), (pages, page_size, key_heads) = inputs.query.shape[-3:], pool.key.shape[-4:-1]
        if cause := _unserved_quantization(pool):
            return cause
        if dim > MAX_KEY_DIM or self.value_dim > MAX_VALUE_DIM:
            return (
                f"the kernels serve H up to {MAX_KEY_DIM} and Hv up to {MAX_VALUE_DIM}, "
                f"got H = {dim} and Hv = {self.value_dim}"
            )
        slots = max(pages, inputs.page_table.shape[-1]) * page_size
        if max(queries * heads // key_heads, slots, heads * MAX_KEY_DIM) > MAX_LENGTH:
            return (
                f"the kernels serve T N / K, 576 N and slots below 2^30, got T = {queries}, N = {heads}, {slots} slots"
            )
        return None

    def split_axes(self, pool: Pool, _inputs: Inputs) -> list[Any]:
        return [("N", "K")] if pool.key.shape[-2] != 1 else []

    def plan(self, plan: LaunchPlan, outputs: Outputs, pool: Pool, inputs: Inputs) -> None:
        key = values_of(pool.key)
        inputs = inputs._replace(key=key, value=values_of(pool.value) or key)
        scales = {f"{name}_scales": x.scales for name, x in pool._asdict().items() if is_quantized(x)}
        plan_forward(Problem(plan, self.options, inputs, outputs.out, outputs, self.value_dim, cache_scales=scales))


class OnGatheredCache(Forward):
    name = Paged.name


def _unserved_quantization(pool: Pool) -> str | None:
    if is_quantized(pool.key) and pool.value is None:
        return "the kernels serve no latent cache in eight bits"
    for pages in filter(is_quantized, pool):
        if pages.scales is not None and (pages.scales.shape[-4:] != (*pages.shape[-4:-1], 1)):
            return f"the kernels serve eight-bit pools in blocks of ({pages.shape[-1]},), got a block of {pages.block}"
    return None


def _repays_a_copy(target: Target, pool: Pool, query: Array, capacity: int) -> bool:
    """The kernels widen an eight-bit key once for each tile of rows that sees it. A copy widens every slot once."""
    if not is_quantized(pool.key) or _unserved_quantization(pool):
        return False
    *batch, queries, heads, dim = query.shape
    key_heads, value_dim = pool.value.shape[-2:]
    if not fits_a_copy(target, math.prod(batch) * capacity * key_heads * (dim + value_dim), query):
        return False
    # On average, a query sees at least half of the new tokens.
    is_long = queries * heads // key_heads * queries // 2 >= capacity * target.tuning.dequantizing_rows
    return is_long and max(dim, value_dim) <= MAX_HEAD_DIM


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3), inline=True)
def _attend(
    options: Options, target: Target, value_dim: int, with_lse: bool, pool: Pool, inputs: Inputs
) -> tuple[Array, Array | None]:
    capacity = inputs.page_table.shape[-1] * pool.key.shape[1]
    inputs = inputs._replace(mask_fn_tiles=find_tile_maps(options, target, inputs, capacity)[1])
    if isinstance(inputs.query.size, int) and _repays_a_copy(target, pool, inputs.query, capacity):
        key, value = gather_cache(*pool, inputs.page_table, value_dim, inputs.query)
        gathered = inputs._replace(key=key, value=value, page_table=None)
        outputs = call(OnGatheredCache(options), target, inputs.nbatch, gathered)
    else:
        shared = jax.tree.map(lambda pages: jax.lax.broadcast_to_rank(pages, inputs.nbatch + 4), pool)
        outputs = call(Paged(options, value_dim), target, inputs.nbatch, shared, inputs)
    return outputs.out, fallbacks.log_sum_exp(options, inputs, outputs.statistics) if with_lse else None


@jax.custom_jvp
def _without_gradient(results: Any) -> Any:
    return results


@_without_gradient.defjvp
def _refuse(*_: Any) -> NoReturn:
    raise TypeError(
        "paged_attention has no derivative. For a gradient or a tangent, use dot_product_attention with "
        "is_causal=True; to sample inside a differentiated function, pass the inputs through jax.lax.stop_gradient."
    )


def _check_pool(query: Array, key_pages: Any, value_pages: Any, value_dim: Any) -> tuple[Pool, int]:
    def check(name: str, pages: Any, width: str) -> Any:
        pages = check_operand(name, pages, ("query", query), "float")
        checks.exact_rank(name, pages, f"P, page, K, {width}")
        if not is_quantized(pages):
            checks.same_dtype(name, pages, "query", query)
        if any((spec := jax.typeof(values_of(pages)).sharding.spec)[axis] for axis in (0, 1, 3)):
            raise ValueError(
                f"{name} may be sharded only over its key heads, or it would be copied, got {spec}. "
                "Use jax.shard_map to give each shard a pool of its own."
            )
        return pages

    key = check("key_pages", key_pages, "H")
    checks.shape("key_pages", key, "P, page, K, H", (*key.shape[:3], query.shape[-1]))
    check_heads(query.shape[-2], key.shape[2])
    if 0 in key.shape[:2]:
        raise ValueError(f"key_pages must have at least one page of at least one key, got {key.shape}")
    if value_pages is None:
        if value_dim is None:
            raise ValueError("value_dim is needed with value_pages=None: a value is that many channels of its key")
        return Pool(key, None), checks.count("value_dim", value_dim, most=key.shape[-1])
    value = check("value_pages", value_pages, "Hv")
    if is_quantized(key) != is_quantized(value):
        raise TypeError("key_pages and value_pages must both have eight bits, or neither")
    checks.shape("value_pages", value, "P, page, K, Hv", (*key.shape[:3], value.shape[-1]))
    if value_dim is not None and checks.count("value_dim", value_dim) != value.shape[-1]:
        raise ValueError(f"value_dim must be None or the Hv of value_pages, {value.shape[-1]}, got {value_dim}")
    return Pool(key, value), value.shape[-1]


def _check_table(page_table: Any, batch: tuple[int, ...]) -> Array:
    table = checks.array("page_table", page_table, "integer")
    checks.rank("page_table", table, "M")
    if not batch and table.ndim == 2:
        raise ValueError(
            f"page_table lists {len(table)} sequences, but query has shape [T, N, H], which is one. "
            "Pass query as [B, T, N, H], or pass query_starts with flat queries"
        )
    return checks.broadcastable("page_table", clip_to_int32(table), "..., M", (*batch, table.shape[-1]))
