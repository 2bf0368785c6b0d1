"""Flax layers on oajax's kernels. They need the `flax` extra."""

import importlib.util

if importlib.util.find_spec("flax") is None:
    raise ModuleNotFoundError('oajax.flax needs the flax extra: pip install flax "jax<0.12.2"', name="flax")

from oajax.flax.attention import attention_fn, make_attention_fn
from oajax.flax.conversion import use_invariant_layers
from oajax.flax.invariant import Embed, LayerNorm, LoRA, RMSNorm, dot_general
from oajax.flax.mamba3 import Mamba3
from oajax.flax.moe import MoE, SelectionBias

__all__ = [
    "Embed",
    "LayerNorm",
    "LoRA",
    "Mamba3",
    "MoE",
    "RMSNorm",
    "SelectionBias",
    "attention_fn",
    "dot_general",
    "make_attention_fn",
    "use_invariant_layers",
]
