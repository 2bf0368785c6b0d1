"""Fast, reproducible CUDA kernels for JAX."""

from oajax import reference
from oajax._ops.attention import (
    attention_with_lse,
    dot_product_attention,
    merge_attention,
    paged_attention,
    ring_attention,
)
from oajax._ops.check_invariant import check_invariant
from oajax._ops.head.api import linear_cross_entropy, linear_token_loss
from oajax._ops.linear import linear
from oajax._ops.mamba3 import mamba3_mimo, mamba3_step
from oajax._ops.moe.experts import moe_experts
from oajax._ops.moe.permute import moe_combine, moe_dispatch
from oajax._ops.moe.ragged_dot import ragged_dot
from oajax._ops.moe.route import moe_balance_loss, moe_route
from oajax._ops.moe.route_weights import moe_route_weights
from oajax._ops.moe.sort import moe_plan
from oajax._ops.softmax.cross_entropy import softmax_cross_entropy
from oajax._ops.softmax.masked import masked_softmax
from oajax._ops.softmax.norms import layer_norm, rms_norm
from oajax._ops.softmax.plain import log_softmax, softmax
from oajax._ops.softmax.sample import sample
from oajax._runtime.compiler import CompileError
from oajax._runtime.explain import ExplainedCall, Explanation, explain
from oajax._runtime.launcher import export_checks
from oajax._runtime.lowering import FallbackWarning
from oajax._runtime.report import Status, status
from oajax._runtime.target import batch_invariant, plan_for
from oajax.reference import Mamba3State, Mamba3Weights, Plan, Quantized, Routing, Sample, quantize

__all__ = [
    "CompileError",
    "ExplainedCall",
    "Explanation",
    "FallbackWarning",
    "Mamba3State",
    "Mamba3Weights",
    "Plan",
    "Quantized",
    "Routing",
    "Sample",
    "Status",
    "attention_with_lse",
    "batch_invariant",
    "check_invariant",
    "dot_product_attention",
    "explain",
    "export_checks",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "linear_token_loss",
    "log_softmax",
    "mamba3_mimo",
    "mamba3_step",
    "masked_softmax",
    "merge_attention",
    "moe_balance_loss",
    "moe_combine",
    "moe_dispatch",
    "moe_experts",
    "moe_plan",
    "moe_route",
    "moe_route_weights",
    "paged_attention",
    "plan_for",
    "quantize",
    "ragged_dot",
    "reference",
    "ring_attention",
    "rms_norm",
    "sample",
    "softmax",
    "softmax_cross_entropy",
    "status",
]
