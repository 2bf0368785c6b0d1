"""Fills the `Problem` of kernels/attention/problem.cuh, which every attention kernel takes."""

import abc
import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from oajax._ops.attention.masking.generated import mask_struct, score_struct
from oajax._ops.attention.operands import EXTREME_SCALE, Cotangents, Gradients, Inputs, Options, Outputs
from oajax._ops.attention.planning.members import array_members
from oajax._ops.sizes import vector_width
from oajax._ops.tensor_cores import math_type
from oajax._runtime import Buffer, LaunchPlan
from oajax._runtime.algorithm import Algorithm
from oajax.reference.attention import has_padding
from oajax.reference.dropout import scale_of

WIDEST_ACCUMULATOR = 256
"""The columns of the output for which a warp has registers."""
WIDEST_PAIR = 320
"""The H + Hv up to which the registers hold both dk and dv."""
_NO_OUTPUTS = Outputs(None, None)
_FAR = 2**40  # beyond any position plus offset


class Narrowing(NamedTuple):
    """What a problem on float16 copies keeps of the float32 one."""

    inputs: Inputs
    dout: Buffer | None = None
    units: Buffer | None = None  # of the rows of `dout`
    row_terms: Buffer | None = None  # not in those units


@dataclasses.dataclass
class Problem:
    """One call's sizes, and what all of its launches are given."""

    plan: LaunchPlan
    options: Options
    inputs: Inputs
    whole: Buffer  # any buffer that is shared along none of the batch axes
    outputs: Outputs = _NO_OUTPUTS  # that the forward pass writes, or that the backward pass reads
    latent_value_dim: int | None = None  # if a value is only the first columns of what is stored
    fixed_step: int | None = None  # inside `batch_invariant`: one block takes a row's keys, this many at a time
    head_sizes: Buffer | None = None  # in a narrowed call
    narrowing: Narrowing | None = None  # if the query, key and value are copies
    cache_scales: Mapping[str, Buffer | None] = dataclasses.field(default_factory=dict)  # of an eight-bit cache

    def __post_init__(self) -> None:
        plan, inputs = self.plan, self.inputs
        self.tuning = plan.tuning
        self.queries, self.global_heads, self.dim = inputs.query.shape[-3:]
        self.keys, global_key_heads, self.stored_value_dim = inputs.value.shape[-3:]
        self.value_dim = self.latent_value_dim or self.stored_value_dim
        self.widest_dim = max(self.dim, self.value_dim)
        self.global_key_heads_in_batch = plan.global_batch * global_key_heads
        self.page_size = 0
        if inputs.page_table is not None:
            self.page_size = self.keys
            self.keys = self.page_size * inputs.page_table.shape[-1]
        self.heads = inputs.query.dims[-2]
        self.key_heads = inputs.key.dims[-2]
        self.group = self.global_heads // global_key_heads
        self.rows = self.queries * self.group
        self.dtype = inputs.query.dtype
        self.is_quantized = inputs.key.dtype.itemsize == 1
        self.given = self.narrowing.inputs if self.narrowing else inputs
        self.result_dtype = self.given.query.dtype
        self.bytes_per_key = (self.dim + self.value_dim) * self.dtype.itemsize  # with its value, in one head
        self.math = math_type(self.dtype, self.options.precision)

    def launch(self, kernel: str, config: Mapping[str, Any], arguments: Mapping[str, Any], **options: Any) -> None:
        """`LaunchPlan.launch` for a kernel that has a `problem`."""
        members = {"problem": self._members(), **arguments}
        self.plan.launch(f"attention/{kernel}", {**self._config(), **config}, members, **options)

    def batched(self, buffer: Buffer | None) -> dict[str, Any] | None:
        return self.plan.batched(buffer, self.whole, self.inputs.nbatch)

    def each_batched(self, **buffers: Buffer | None) -> dict[str, Any]:
        return {member: self.batched(buffer) for member, buffer in buffers.items()}

    def centring(self, cotangents: Cotangents, dscale: Buffer | None) -> dict[str, Any]:
        centres = self.each_batched(key=self.given.key, anchors=self.outputs.anchors, centres=self.outputs.centres)
        return centres | self.each_batched(dlse=cotangents.dlse, query=dscale and self.given.query, dscale=dscale)

    def delta_sources(self, cotangents: Cotangents) -> dict[str, Any]:
        """What the kernel that writes the row terms reads."""
        outputs = self.outputs
        return self.each_batched(
            out=outputs.out, remainders=outputs.remainders, statistics=outputs.statistics, **cotangents._asdict()
        )

    def raster(self, tiles: int, streamed_rows: int, packs: int = 1) -> dict[str, Any]:
        """A `Rasterization` of `tiles` per head, where `packs` heads stream the same `streamed_rows` of a key head."""
        head_bytes = streamed_rows * self.bytes_per_key
        wave = min(max(self.tuning.l2_wave_bytes // head_bytes, 1) * packs, tiles * tiles, 2**30 // tiles)
        # With few or equal tiles there is no tail to shorten, and neighbouring blocks should share their operands.
        if self.options.diagonals.count(None) != 1 and not self.has_tile_map:
            wave = packs
        return {"heads": self.plan.batch * (self.key_heads * packs), "tiles": tiles, "wave": wave}

    @property
    def has_tile_map(self) -> bool:
        """Tiles are then scheduled as if causal, which most masks resemble."""
        return self.inputs.mask_tiles is not None or self.inputs.mask_fn_tiles is not None

    @property
    def is_small(self) -> bool:
        """Many small blocks then end sooner than a few large."""
        is_short = 64 < self.queries <= 256 and self.keys <= 256 and self.widest_dim <= 64
        has_few_rows = self.plan.global_batch * self.global_heads * self.queries <= self.tuning.small_call_rows
        return is_short and has_few_rows and self.dtype.itemsize == 2 and not self.plan.is_invariant

    @property
    def has_uneven_keys(self) -> bool:
        """Whether only the device knows how many keys a sequence sees."""
        inputs = self.inputs
        return any(x is not None for x in (inputs.key_length, inputs.lowest_offset, inputs.highest_offset))

    @property
    def sequences_may_differ(self) -> bool:
        """In how many keys they see. An offset that all of them share leaves them alike, as a static one does."""
        offsets = (self.inputs.lowest_offset, self.inputs.highest_offset)
        return self.inputs.key_length is not None or any(x is not None and math.prod(x.shape) > 1 for x in offsets)

    @property
    def keys_in_reach(self) -> int:
        """Of all the queries of a sequence."""
        width = self.options.window_width
        return self.keys if width is None else min(self.keys, self.queries + width)

    def _config(self) -> dict[str, Any]:
        bias, ids = self.inputs.bias, self.inputs.query_ids
        matches_narrowed = self.options.is_narrowed and self.narrowing is None
        return {
            # The logits then have another arithmetic's errors too, which leaves less room for the other products'.
            "Math": "tf32x3_fine" if matches_narrowed and self.math == "tf32x3" else self.math,
            "Stored": self.inputs.key.dtype,
            "Result": self.result_dtype,
            "kIsNarrowed": self.narrowing is not None,
            "kMatchesNarrowed": matches_narrowed,
            "Bias": "float" if bias is None else bias.dtype,
            "Id": "int" if ids is None else ids.dtype,
            "MaskFn": mask_struct(self.options.mask_fn, self.inputs.mask_fn),
            "ScoreFn": score_struct(self.options.score_fn, self.inputs.score_fn),
            "kGroup": self.group,
            "kHeadDim": self.dim,
            "kValueDim": self.value_dim,
            "kStoredValueDim": self.stored_value_dim,
            "kPageSize": self.page_size,
            "kHasBias": bias is not None,
            "kBiasRun": 1 if bias is None else vector_width(bias.shape[-1], bias.dtype.itemsize),
            "kRawLogits": self.options.has_raw_logits(self.inputs),
        }

    def _members(self) -> dict[str, Any]:
        inputs, options = self.inputs, self.options
        members: dict[str, Any] = {
            # The kernels read the mask's packed bits instead.
            **array_members(inputs._replace(mask=None), self.batched),
            **self.each_batched(**self.cache_scales),
            "head_sizes": self.batched(self.head_sizes),
            "queries": self.queries,
            "keys": self.keys,
            "key_heads": self.key_heads,
            "pages": inputs.key.shape[-4] if self.page_size else None,
            "has_padding": has_padding(self.queries, self.keys, inputs.lengths, options.band(inputs)),
            "static_scale": options.scale,
            "has_usual_scale": options.scale is not None and 1 / EXTREME_SCALE < options.scale < EXTREME_SCALE,
            "softcap": options.softcap,
            "has_softcap": options.softcap is not None,
        }
        if threshold := options.dropout_threshold:
            members |= {"dropout_threshold": threshold, "dropout_scale": scale_of(threshold)}
        lowest, highest = options.diagonals
        if lowest is not None:
            members |= {"has_lowest": True, "lowest": min(max(lowest, -_FAR), _FAR)}
        if highest is not None:
            members |= {"has_highest": True, "highest": min(max(highest, -_FAR), _FAR)}
        return members


class ForwardAlgorithm(Algorithm):
    @abc.abstractmethod
    def emit(self, problem: Problem) -> None: ...


class BackwardAlgorithm(Algorithm):
    @abc.abstractmethod
    def emit(self, problem: Problem, gradients: Gradients, cotangents: Cotangents) -> None: ...
