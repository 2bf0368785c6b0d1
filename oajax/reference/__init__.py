"""The definition of every operation, in pure jnp: any float dtype, any transformation, any platform."""

from oajax.reference.attention import attention_with_lse, dot_product_attention, merge_attention, ring_attention
from oajax.reference.experts import Plan, moe_combine, moe_dispatch, moe_experts, moe_plan, ragged_dot
from oajax.reference.layers import layer_norm, linear, linear_cross_entropy, linear_token_loss, rms_norm
from oajax.reference.mamba3 import Mamba3State, Mamba3Weights, mamba3_mimo, mamba3_step
from oajax.reference.moe import Routing, moe_balance_loss, moe_route, moe_route_weights
from oajax.reference.paged import paged_attention
from oajax.reference.quantization import Quantized, quantize
from oajax.reference.sampling import Sample, sample
from oajax.reference.softmaxes import log_softmax, masked_softmax, softmax, softmax_cross_entropy

__all__ = [
    "Mamba3State",
    "Mamba3Weights",
    "Plan",
    "Quantized",
    "Routing",
    "Sample",
    "attention_with_lse",
    "dot_product_attention",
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
    "quantize",
    "ragged_dot",
    "ring_attention",
    "rms_norm",
    "sample",
    "softmax",
    "softmax_cross_entropy",
]
