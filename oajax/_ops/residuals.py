"""The names by which a policy of `jax.checkpoint` can save what the kernels computed."""

import enum
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name


class Residual(enum.Enum):
    ATTENTION = "oajax_attention"
    LAYER_NORM = "oajax_layer_norm"
    LINEAR = "oajax_linear"
    MAMBA3 = "oajax_mamba3"
    MOE = "oajax_moe"
    RMS_NORM = "oajax_rms_norm"
    SOFTMAX = "oajax_softmax"

    def tag(self, results: Any) -> Any:
        return jax.tree.map(lambda x: checkpoint_name(x, self.value), results)
