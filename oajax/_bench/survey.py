"""Shapes that are drawn from a seed. They find the kinds of call where a peer is faster."""

import dataclasses
import math
import random
import statistics
from collections.abc import Callable, Iterator
from typing import Any

from oajax._bench.attention import MOST_LOGITS_FOR_JNP, Attention
from oajax._bench.case import Case
from oajax._bench.row import Row, row_named
from oajax._bench.softmax import softmax

_SEED = 2027  # Change it after tuning for any of its shapes, or the survey overstates what other shapes get.
_LONGEST, _MOST_VALUES, _MOST_LOGITS = 65536, 2**27, 2**34
_DTYPES = ["bfloat16", "bfloat16", "float16", "float32"]
_DIMS = [16, 32, 40, 64, 64, 64, 72, 80, 96, 128, 128, 128, 160, 256]


@row_named("survey {row.name}")
def surveyed(row: Any, judge: str | None = None) -> Case:
    """Its peers are cuDNN and `jax.nn` under XLA, whichever may be faster."""
    case = row.build()
    peers = {who: peer for who, peer in case.peers.items() if who not in ("xla", "FA3")}
    return dataclasses.replace(case, peers=peers, judge=case.peers[judge] if judge else None, peers_may_refuse=True)


def _size(draw: random.Random, lowest: int, highest: int) -> int:
    """Uniform in its logarithm, and a power of two half of the time."""
    exponent = draw.uniform(math.log2(lowest), math.log2(highest))
    return min(max(round(2 ** (round(exponent) if draw.random() < 0.5 else exponent)), lowest), highest)


def _attention(draw: random.Random) -> Attention | None:
    mask = draw.choice(["full", "full", "causal", "causal", "causal", "window", "documents", "filled", "mask", "bias"])
    is_causal = mask in ("causal", "window", "documents")
    length, keys = _size(draw, 16, _LONGEST), None
    if not is_causal and draw.random() < 0.6:
        length, keys = _size(draw, 1, _LONGEST), _size(draw, 2, _LONGEST)
    heads = draw.choice([1, 2, 4, 8, 8, 12, 16, 16, 32, 32, 64])
    group = draw.choice([size for size in (1, 1, 1, 2, 4, 8, heads) if heads % size == 0])
    row = Attention(
        _size(draw, 1, 256),
        length,
        heads,
        heads // group,
        draw.choice(_DIMS),
        draw.choice(_DTYPES),
        causal=is_causal,
        keys=keys,
        window=_size(draw, 8, length) if mask == "window" else None,
        documents=_size(draw, max(length // 64, 8), length) if mask == "documents" else None,
        filled=math.ceil((keys or length) * draw.uniform(0.55, 1)) if mask == "filled" else None,
        random_mask=mask == "mask",
        bias=mask == "bias",
    )
    values = row.batch * heads * max(length, keys or 0) * row.dim
    peers_hold_logits = row.dtype == "float32" or mask in ("documents", "mask", "bias")
    fits = values <= _MOST_VALUES and row.logits <= (MOST_LOGITS_FOR_JNP // 2 if peers_hold_logits else _MOST_LOGITS)
    return row if fits and (row.has_cudnn_gradient or row.may_be_fastest_in_xla) else None


def _softmax(draw: random.Random) -> Row | None:
    inner = [_size(draw, 2, 65536)] if draw.random() < 0.4 else []
    shape = (_size(draw, 1, 2**20), _size(draw, 2, 2**22), *inner)
    return softmax(shape, draw.choice(_DTYPES)) if 2**18 <= math.prod(shape) <= _MOST_VALUES else None


def _drawn(draw_row: Callable[[random.Random], Any], count: int) -> list[Any]:
    draw = random.Random(_SEED)
    rows: list[Any] = []
    while len(rows) < count:
        if row := draw_row(draw):
            rows.append(row)
    return rows


# The ends of the range of lengths, which a draw seldom meets.
_ENDS = [
    Attention(1, _LONGEST, 2, 1, 128),
    Attention(1, 1, 32, 8, 128, causal=False, keys=_LONGEST),
    Attention(1, _LONGEST, 8, 8, 40, "float16", causal=False, keys=77),
    Attention(256, 1, 16, 16, 64, causal=False, keys=197),
]
ATTENTION = [*_drawn(_attention, 90), *_ENDS]
# `jax.nn.softmax` sums 16-bit values in their own dtype, so it cannot judge a long line.
ROWS = [*map(surveyed, ATTENTION), *(surveyed(row, judge="xla") for row in _drawn(_softmax, 24))]


def summarize(results: list[dict[str, Any]]) -> Iterator[str]:
    """For each survey and pass, our ratios to each peer on the rows where it ran, and to each row's fastest."""
    ratios: dict[str, list[tuple[float, str]]] = {}
    for result in results:
        kind, family, *shape = result["row"].split()
        if kind == "survey":
            seconds = dict(result["seconds"])
            ours = seconds.pop("oajax")
            for peer, theirs in (seconds | {"the fastest": min(seconds.values())}).items():
                ratios.setdefault(f"{family} {result['pass']} beside {peer}", []).append(
                    (theirs / ours, " ".join(shape))
                )
    for name, rows in sorted(ratios.items()):
        (worst, where), median = min(rows), statistics.median(ratio for ratio, _ in rows)
        yield f"survey of {name}, {len(rows)} rows: median {median:.2f}x, worst {worst:.2f}x ({where})"
