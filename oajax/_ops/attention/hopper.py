"""Launch plans of the Hopper tier."""

import dataclasses
from typing import Any

import jax.numpy as jnp

from oajax._ops.attention.arguments import Outputs
from oajax._ops.attention.problem import Problem
from oajax._ops.sizes import round_up
from oajax._ops.sums import plan_sum
from oajax._ops.tensor_cores import PANEL, boxed
from oajax._runtime import Buffer, ceil_div
from oajax._runtime.expression import PROCESSORS, Integer, minimum
from oajax._runtime.plan import TensorMap

_GROUP_ROWS, _BACKWARD_KEYS = 64, 128
_ROW_TERM_THREADS = 256
# Key tiles in a wave of heads: about two for each processor under a causal mask, so that a tile starts well after
# its predecessor. Equal tiles fall into step by themselves, and half as many keep more of their rows in L2.
_WAVE_TILES = 256


@dataclasses.dataclass(frozen=True)
class ForwardTiles:
    keys: int
    stages: int
    query_stages: int


# By the padded H + max(H, Hv), which bounds the shared memory: the queries are as wide as the keys.
FORWARD = {128: ForwardTiles(128, 3, 2), 256: ForwardTiles(128, 2, 2), 512: ForwardTiles(64, 2, 1)}


def obstacle(problem: Problem) -> str | None:
    inputs = problem.inputs
    if problem.dtype.itemsize != 2:
        return f"it takes bfloat16 and float16, not {problem.dtype.name}"
    for name, operand in {"bias": inputs.bias, "mask": inputs.mask, "traced scale": inputs.scale}.items():
        if operand is not None:
            return f"it takes no {name}"
    if any(dim % 8 or dim <= PANEL // 2 for dim in (problem.dim, problem.value_dim)):  # TMA needs strides of 16 bytes.
        return (
            f"it needs head dims above {PANEL // 2} that are multiples of 8, "
            f"got H = {problem.dim} and Hv = {problem.value_dim}"
        )
    if min(problem.queries, problem.keys) <= _GROUP_ROWS:
        return f"it needs more than {_GROUP_ROWS} queries and keys, got T = {problem.queries} and S = {problem.keys}"
    return None


def plan_forward(problem: Problem, outputs: Outputs) -> None:
    dim, value_dim = round_up(problem.dim, PANEL), round_up(problem.value_dim, PANEL)
    tiles = next(tiles for limit, tiles in FORWARD.items() if dim + max(dim, value_dim) <= limit)
    rows = 2 * _GROUP_ROWS
    schedule = problem.schedule(ceil_div(problem.queries, rows), problem.keys, problem.group)
    tickets = problem.plan.scratch((1,), jnp.uint32)
    problem.plan.zero(tickets)
    _launch(
        problem,
        "forward.cu:AttentionHopperForward",
        {
            "kPaddedDim": dim,
            "kPaddedValueDim": value_dim,
            "kKeys": tiles.keys,
            "kStages": tiles.stages,
            "kQueryStages": tiles.query_stages,
            "kFindsAnchors": outputs.anchors is not None,
        },
        {
            **_boxed_qkv(problem, rows, tiles.keys),
            "schedule": schedule,
            **problem.all_batched(outputs._asdict()),
            "tickets": tickets,
        },
        minimum(PROCESSORS, schedule["heads"] * schedule["tiles"]),
    )


def plan_backward(problem: Problem, buffers: dict[str, Any]) -> None:
    # Wider heads leave no registers for scores beside the sums of dk and dv.
    (_plan_five_products if max(problem.dim, problem.value_dim) <= 128 else _plan_one_by_one)(problem, buffers)


def _plan_five_products(problem: Problem, buffers: dict[str, Any]) -> None:
    plan, dim = problem.plan, round_up(max(problem.dim, problem.value_dim), PANEL)
    rows = 2 * _GROUP_ROWS * PANEL // dim
    row_tiles, key_tiles = ceil_div(problem.queries, rows), ceil_div(problem.keys, _BACKWARD_KEYS)
    sums = {
        "query_sums": plan.scratch((problem.heads, row_tiles, 2, _GROUP_ROWS * (PANEL + 1)), jnp.float32),
        "flags": plan.scratch((problem.heads, row_tiles), jnp.int32),
        "tickets": plan.scratch((2,), jnp.uint32),
    }
    heads = plan.batch * problem.heads
    is_causal = problem.options.diagonals[1] is not None
    of_heads = {name: buffers[name] for name in ("dkey", "dvalue")}
    if problem.group > 1:
        of_heads = {
            name: plan.scratch((problem.keys, problem.heads, x.shape[-1]), x.dtype) for name, x in of_heads.items()
        }
    terms = plan.scratch((problem.heads, row_tiles, 3, rows), jnp.float32)
    tile_bytes = 12 * rows
    # The consumers of narrow heads need all that they can get, unless segment ids make the producer the slower side.
    producer_registers = 40 if dim == PANEL and problem.inputs.query_ids is None else 56
    _plan_row_terms(
        problem,
        buffers,
        rows,
        column_terms=problem.batched(terms),
        flags=sums["flags"],
        flag_count=heads * row_tiles,
        tickets=sums["tickets"],
    )
    _launch(
        problem,
        "backward.cu:AttentionHopperBackward",
        {"kPaddedDim": dim, "kRows": rows, "kProducerRegisters": producer_registers},
        {
            **_boxed_qkv(problem, rows, _BACKWARD_KEYS),
            **sums,
            "dout": boxed(problem.plan, buffers["dout"], rows),
            "column_terms": TensorMap(
                terms, (rows, 3, row_tiles, heads), (4 * rows, tile_bytes, tile_bytes * row_tiles), (rows, 3, 1, 1)
            ),
            "order": {
                "heads": heads,
                "tiles": key_tiles,
                "wave": ceil_div(_WAVE_TILES if is_causal else _WAVE_TILES // 2, key_tiles),
                "may_fall": is_causal,
            },
            **problem.all_batched(of_heads),
            "finisher": {
                **sums,
                **problem.all_batched(buffers, "dquery", "row_terms"),
                "centring": problem.centring(buffers),
            },
        },
        minimum(PROCESSORS, heads * key_tiles),
    )
    if problem.group > 1:
        for name, buffer in of_heads.items():
            plan_sum(plan, buffer, buffers[name], inner_axes=1)


def _plan_one_by_one(problem: Problem, buffers: dict[str, Any]) -> None:
    dim, value_dim, owned = (round_up(problem.dim, PANEL), round_up(problem.value_dim, PANEL), 2 * _GROUP_ROWS)
    _plan_row_terms(problem, buffers)
    for gradient, name in enumerate(("dquery", "dkey", "dvalue")):
        # Three stages where they fit. The gradient of the values keeps only the keys, which leaves room for more rows.
        streamed = 64 if name == "dvalue" or dim + value_dim <= 320 else 32
        stages = 3 if streamed * (dim + value_dim) <= 64 * 320 else 2
        if name == "dquery":
            rows, keys = owned, streamed
            schedule = problem.schedule(ceil_div(problem.queries, owned), problem.keys, problem.group)
            terms = {**problem.all_batched(buffers, "row_terms"), "centring": problem.centring(buffers)}
        else:
            rows, keys = streamed, owned
            schedule = problem.schedule(ceil_div(problem.keys, owned), problem.rows)
            terms = {"boxed_terms": _boxed_terms(problem, buffers["row_terms"], rows)}
        _launch(
            problem,
            "backward_wide.cu:AttentionHopperBackwardWide",
            {
                "kPaddedDim": dim,
                "kPaddedValueDim": value_dim,
                "kGradient": gradient,
                "kStreamed": streamed,
                "kStages": stages,
            },
            {
                **_boxed_qkv(problem, rows, keys),
                **terms,
                "dout": boxed(problem.plan, buffers["dout"], rows),
                "schedule": schedule,
                "gradient": problem.batched(buffers[name]),
            },
            schedule["heads"] * schedule["tiles"],
        )


def _plan_row_terms(problem: Problem, buffers: dict[str, Any], tile_rows: int = 16, **others: Any) -> None:
    config = {"kThreads": _ROW_TERM_THREADS, "kLanes": 4 if problem.value_dim <= PANEL else 8, "kRows": tile_rows}
    arguments = problem.all_batched(buffers, "out", "remainders", "dout", "statistics", "dlse", "row_terms")
    rows = ceil_div(problem.queries, tile_rows) * tile_rows * problem.heads
    blocks = problem.plan.batch * ceil_div(rows, _ROW_TERM_THREADS // config["kLanes"])
    _launch(problem, "row_terms.cu:AttentionRowTerms", config, arguments | others, blocks)


def _launch(
    problem: Problem, kernel: str, config: dict[str, Any], arguments: dict[str, Any], blocks: Integer, **options: int
) -> None:
    arguments = {"problem": problem.arguments, **arguments}
    problem.plan.launch(f"attention/hopper/{kernel}", problem.config | config, arguments, blocks=blocks, **options)


def _boxed_qkv(problem: Problem, rows: int, keys: int) -> dict[str, Any]:
    boxes = {"query": rows, "key": keys, "value": keys}
    return {name: boxed(problem.plan, getattr(problem.inputs, name), size) for name, size in boxes.items()}


def _boxed_terms(problem: Problem, terms: Buffer, rows: int) -> TensorMap:
    sizes = (4, problem.group, problem.queries, problem.plan.batch * problem.key_heads)
    return TensorMap(terms, sizes, (16, 16 * problem.group, 16 * problem.rows), (4, 1, rows, 1))
