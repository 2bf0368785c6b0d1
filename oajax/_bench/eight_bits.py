"""Other rows with their weights or their cache in eight bits, beside themselves in bfloat16."""

import dataclasses
from typing import Any

from oajax import quantize
from oajax._bench import invariance, layers
from oajax._bench.case import Case
from oajax._bench.row import row_named
from oajax._bench.serving import Decoding
from oajax.reference.quantization import dequantized

WEIGHT_BLOCK = (128, 128)


@row_named("eight bits: {row.name}")
def eight_bits(row: Any, count: int, block: tuple[int, ...]) -> Case:
    """It quantizes the row's last `count` inputs."""
    case = row.build()
    inputs = (*case.inputs[:-count], *(quantize(x, block) for x in case.inputs[-count:]))

    def dequantize_first(*arguments: Any) -> Any:
        return case.ours(*(dequantized(x, "bfloat16") for x in arguments))

    others = {"bfloat16": case}
    if "jnp.dot" in case.peers:
        others["jnp.dot in bfloat16"] = dataclasses.replace(case, ours=case.peers["jnp.dot"])
    rates: Any = {"flops": case.flops, "bytes": case.bytes and tuple(size / 2 for size in case.bytes)}
    peers: Any = {"dequantize first": dequantize_first}
    return Case(case.ours, peers, inputs, case.constants, others=others, backward=False, **rates)


ROWS = [
    eight_bits(Decoding(64, 8192, page=16), 2, (128,)),
    eight_bits(Decoding(1, 4096, queries=4096, page=16), 2, (128,)),
    eight_bits(invariance.linear(8, 4096, 28672), 1, WEIGHT_BLOCK),
    eight_bits(invariance.linear(16384, 4096, 4096, backward=True), 1, WEIGHT_BLOCK),
    *(eight_bits(layers.expert_layer(tokens, 2048, 768), 2, WEIGHT_BLOCK) for tokens in (8, 16384)),
]
