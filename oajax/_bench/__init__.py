"""The benchmark's rows. Each has a `name`, and all but the whole models `build` a `Case`."""

import dataclasses
from typing import Any

from oajax._bench import (
    attention,
    derivatives,
    eight_bits,
    invariance,
    layers,
    mamba3,
    moe,
    programmable,
    ring,
    sample,
    serving,
    softmax,
)
from oajax._models.llama import Sizes


@dataclasses.dataclass(frozen=True)
class ModelRow:
    """`prepare(sizes)` in its module compiles it. Only these modules need the demo extra, so they are imported late."""

    name: str
    module: str
    sizes: Sizes


DENSE, EXPERTS = Sizes(8, 8, 64, hidden=8192), Sizes(3, 4, 128, hidden=768, experts=128)
QWEN3 = Sizes(28, 8, 128, hidden=6144, heads=16, vocabulary=151936, batch=32, length=2048, like_qwen3=True)
LLAMA3 = Sizes(32, 8, 128, hidden=14336, width=4096, batch=32, length=2048)
ROWS: list[Any] = [
    *attention.ROWS,
    *programmable.ROWS,
    *derivatives.ROWS,
    *ring.ROWS,
    *serving.ROWS,
    *sample.ROWS,
    *mamba3.ROWS,
    *moe.ROWS,
    *layers.ROWS,
    *softmax.ROWS,
    ModelRow("transformer dense 4x4096 bfloat16", "transformer", DENSE),
    ModelRow("transformer experts 4x4096 bfloat16", "transformer", EXPERTS),
    ModelRow("transformer packed in Flax 4x4096 bfloat16", "transformer", dataclasses.replace(DENSE, documents=1000)),
    ModelRow("GRPO step Qwen3-1.7B 8x2048 bfloat16", "grpo", dataclasses.replace(QWEN3, batch=8)),
    ModelRow("decoding step Qwen3-1.7B 32x2048 bfloat16", "decoding", QWEN3),
    ModelRow("decoding step Llama-3-8B 32x2048 bfloat16", "decoding", LLAMA3),
    *eight_bits.ROWS,
    ModelRow("eight bits: decoding step Qwen3-1.7B 32x2048", "eight_bit_decoding", QWEN3),
    *invariance.ROWS,
    ModelRow("invariant transformer dense 4x4096 bfloat16", "invariant_model", DENSE),
    ModelRow("invariant transformer experts 4x4096 bfloat16", "invariant_model", EXPERTS),
]
ONLY_BY_NAME = softmax.SWEEP
