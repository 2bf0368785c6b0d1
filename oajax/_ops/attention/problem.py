"""Fills the `Problem` of kernels/attention/problem.cuh, which every attention kernel takes."""

import math
from collections.abc import Mapping
from typing import Any

from oajax._ops.attention.arguments import Inputs, Options
from oajax._ops.sizes import vector_width
from oajax._ops.tensor_cores import math_type
from oajax._runtime import Buffer, LaunchPlan, ceil_div
from oajax._runtime.expression import product
from oajax.reference.attention import has_garbage

_ID_GROUP, _ID_WARPS = 32, 8
_FAR = 2**40  # beyond any position plus offset
# An H100's L2 is two halves of 25 MB that copy each other, and the owned operands pass through it too.
_WAVE_BYTES = 16 << 20


class Problem:
    """Creating one plans the launches that summarise segment ids."""

    def __init__(self, plan: LaunchPlan, options: Options, inputs: Inputs, whole: Buffer, core_rank: int = 3) -> None:
        """`whole` is a buffer that shares none of the batch axes before its last `core_rank` axes."""
        self.plan, self.options, self.inputs = plan, options, inputs
        self.whole, self.batch_rank = whole, len(whole.shape) - core_rank
        self.queries, self.global_heads, self.dim = inputs.query.shape[-3:]
        self.keys, global_key_heads, self.value_dim = inputs.value.shape[-3:]
        self.heads, self.key_heads, self.group = (
            inputs.query.dims[-2],
            inputs.key.dims[-2],
            self.global_heads // global_key_heads,
        )
        self.rows = self.queries * self.group
        self.dtype = inputs.query.dtype
        self.math = math_type(self.dtype, options.precision)
        self.config = self._config()
        self.arguments = self._arguments()

    def batched(self, buffer: Buffer | None) -> dict[str, Any] | None:
        return self.plan.batched(buffer, self.whole, self.batch_rank)

    def all_batched(self, buffers: Mapping[str, Buffer | None], *names: str) -> dict[str, Any]:
        """Of the buffers with these names, or of all."""
        return {name: self.batched(buffers[name]) for name in names or buffers}

    def centring(self, buffers: Mapping[str, Buffer | None]) -> dict[str, Any]:
        return self.all_batched(buffers, "anchors", "centres", "dlse")

    def schedule(self, tiles: int, streamed_rows: int, sharers: int = 1) -> dict[str, Any]:
        """For `tiles` per head, where `sharers` heads stream over the same `streamed_rows` of a key head."""
        head_bytes = streamed_rows * (self.dim + self.value_dim) * self.dtype.itemsize
        wave = min(max(_WAVE_BYTES // head_bytes, 1) * sharers, tiles * tiles, 2**30 // tiles)
        # With few or equal tiles there is no tail to shorten, and neighbouring blocks should share their operands.
        if self.options.diagonals.count(None) != 1:
            wave = sharers
        return {"heads": self.plan.batch * (self.key_heads * sharers), "tiles": tiles, "wave": wave}

    @property
    def rate(self) -> float:
        return (self.options.logit_unit(self.inputs) or 1) * math.log2(math.e)

    def _config(self) -> dict[str, Any]:
        bias, ids = self.inputs.bias, self.inputs.query_ids
        return {
            "Math": self.math,
            "Bias": "float" if bias is None else bias.dtype,
            "Id": "int" if ids is None else ids.dtype,
            "kGroup": self.group,
            "kHeadDim": self.dim,
            "kValueDim": self.value_dim,
            "kHasBias": bias is not None,
            "kBiasRun": 1 if bias is None else vector_width(bias.shape[-1], bias.dtype.itemsize),
            "kRawLogits": self.options.logit_unit(self.inputs) is not None,
        }

    def _arguments(self) -> dict[str, Any]:
        inputs, options = self.inputs, self.options
        masking = {
            "queries": self.queries,
            "keys": self.keys,
            "query_length": self.batched(inputs.query_length),
            "key_length": self.batched(inputs.key_length),
            "lowest_offset": self.batched(inputs.lowest_offset),
            "highest_offset": self.batched(inputs.highest_offset),
            "has_garbage": has_garbage(self.queries, self.keys, inputs.lengths, options.band(inputs)),
            "query_segments": self._segments(inputs.query_ids),
            "key_segments": self._segments(inputs.key_ids),
            "mask": self._pair_array(inputs.mask),
        }
        for name, bound in zip(("lowest", "highest"), options.diagonals, strict=True):
            if bound is not None:
                masking |= {f"has_{name}": True, name: min(max(bound, -_FAR), _FAR)}
        return {
            "query": self.batched(inputs.query),
            "key": self.batched(inputs.key),
            "value": self.batched(inputs.value),
            "bias": self._pair_array(inputs.bias),
            "masking": masking,
            "traced_scale": self.batched(inputs.scale),
            "sinks": self.batched(inputs.sinks),
            "scale": options.scale,
            "softcap": options.softcap,
            "has_softcap": options.softcap is not None,
            "key_heads": self.key_heads,
        }

    def _pair_array(self, buffer: Buffer | None) -> dict[str, Any] | None:
        if buffer is None:
            return None
        heads, queries, keys = buffer.shape[-3:]
        return {
            "array": self.batched(buffer),
            "head_stride": queries * keys if heads > 1 else None,
            "query_stride": keys if queries > 1 else None,
            "varies_with_key": keys > 1,
        }

    def _segments(self, ids: Buffer | None) -> dict[str, Any] | None:
        if ids is None:
            return None
        length, batches = ids.shape[-1], product(self.whole.dims[: self.batch_rank])
        groups = ceil_div(length, _ID_GROUP)
        ranges = self.plan.scratch((*self.whole.dims[self.whole.nbatch : self.batch_rank], groups, 2), ids.dtype)
        self.plan.launch(
            "attention/id_ranges.cu:AttentionIdRanges",
            {"Id": ids.dtype, "kWarps": _ID_WARPS},
            {"ids": self.batched(ids), "ranges": ranges, "batches": batches, "length": length},
            blocks=ceil_div(batches * groups, _ID_WARPS),
        )
        return {"ids": self.batched(ids), "ranges": self.batched(ranges)}
