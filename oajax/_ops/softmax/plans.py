"""Launches a kernel of this family over the lines of an array."""

import copy
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from oajax._ops.softmax import size_classes
from oajax._runtime import CLUSTERED, Buffer, LaunchPlan, ceil_div
from oajax._runtime.expression import global_size, product

FORWARD, BACKWARD = "softmax/forward.cu:SoftmaxForward", "softmax/backward.cu:SoftmaxBackward"
WHOLE, MEASURE, FINISH = range(3)
_MERGE_WARPS = 8


class LinePlan:
    """`arrays` are the kernel's inputs of one shape, whose core is [lines, length] or with `inner` [length, lines]."""

    def __init__(
        self,
        plan: LaunchPlan,
        arrays: list[Buffer],
        length: int,
        *,
        inner: bool,
        can_stage: bool = True,
        can_pack: bool = False,
        can_fold: bool = False,
        whole: bool = True,
        is_invariant: bool = False,
    ) -> None:
        """With `is_invariant`, the order of a line's sum does not follow its address."""
        self.plan, self.dtype, self.length = plan, arrays[0].dtype, length
        self.lines = math.prod(arrays[0].core) // length if inner else product(arrays[0].core_dims[:-1])
        self.kind = size_classes.Lines(
            length,
            global_size(self.lines) if inner else 1,
            self.dtype.itemsize,
            len(arrays),
            can_stage,
            can_be_ragged=all(math.prod(x.shape[: x.nbatch]) == plan.global_batch for x in arrays),
            can_pack=can_pack,
            has_clusters=True,
            shared_bytes=plan.architecture.shared_bytes,
            count=plan.global_batch * math.prod(arrays[0].core) // length,
            is_invariant=is_invariant,
            can_fold=can_fold,
        )
        self.size_class = size_classes.size_class(self.kind) if whole else size_classes.split_class(self.kind)
        if self.size_class.cluster > 1 and not plan.try_tier(CLUSTERED):
            self.size_class = self.without_clusters().size_class
        if self.size_class.width:
            self.lines = self.size_class.across
        self.threads_per_sm = 0  # It caps the registers of lines that are not staged.
        self.fold = self.size_class.fold
        self.length, self.lines = length // self.fold, self.lines * self.fold

    @property
    def splits(self) -> int:
        return self.size_class.splits(self.length)

    def without_clusters(self) -> "LinePlan":
        other = copy.copy(self)
        other.size_class = size_classes.size_class(dataclasses.replace(self.kind, has_clusters=False))
        return other

    def run(
        self, kernel: str, config: dict[str, Any], arguments: dict[str, Any], sums: Sequence[str] = ("summaries",)
    ) -> None:
        """`sums` names the kernel's member for each of its reductions over a line, in their order."""
        if self.splits * self.fold == self.size_class.cluster:
            self.launch(kernel, WHOLE, config, arguments)
            if self.splits > size_classes.PORTABLE_CLUSTER:
                with self.plan.where_refused():
                    self.without_clusters().run(kernel, config, arguments, sums)
            return
        for index, name in enumerate(sums):
            summaries = self.plan.scratch((self.lines, 2), jnp.float32)
            self._measure(kernel, config | {"kSum": index}, arguments, name, summaries)
            arguments = arguments | {name: summaries}
        self.launch(kernel, FINISH, config, arguments)

    def _measure(
        self, kernel: str, config: dict[str, Any], arguments: dict[str, Any], name: str, summaries: Buffer
    ) -> None:
        """Fills an array with each line's `Summary`."""
        if self.splits * self.fold == 1:
            self.launch(kernel, MEASURE, config, arguments | {name: summaries})
            return
        partials = self.plan.scratch((self.lines, self.splits, 2), jnp.float32)
        self.launch(kernel, MEASURE, config, arguments | {name: partials})
        lines = self.plan.batch * (self.lines // self.fold)
        sizes = {"lines": lines, "splits": self.splits}
        if self.fold > 1:
            sizes |= {"fold": self.fold, "width": self.lines // self.fold}
        self.plan.launch(
            "softmax/merge.cu:SoftmaxMergeSplits",
            {"kWarps": _MERGE_WARPS},
            {"partials": partials, "of_lines": summaries, **sizes},
            blocks=ceil_div(lines, _MERGE_WARPS),
        )

    def launch(
        self, kernel: str, phase: int, config: dict[str, Any], arguments: dict[str, Any], blocks: Any = None
    ) -> None:
        """By default a block has one set of lines."""
        chosen, counts = self.size_class, {"lines": self.lines, "splits": self.splits}
        shape = {"batches": self.plan.batch, "length": self.length} | {name: n for name, n in counts.items() if n != 1}
        defaults = {"kLog": False, "kInPlace": False, "Mask": "bool"}
        of_all_lines = ceil_div(self.plan.batch * self.lines, chosen.lines_per_block) * self.splits
        threads = chosen.along * chosen.across
        self.plan.launch(
            kernel,
            {"T": self.dtype, "kPhase": phase, **defaults, **chosen.config, **config},
            arguments | {"shape": shape},
            blocks=of_all_lines if blocks is None else blocks,
            cluster=chosen.cluster,
            blocks_per_sm=(3 if threads <= 256 else 2) if chosen.staged else max(self.threads_per_sm // threads, 1),
        )
