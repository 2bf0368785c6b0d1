"""Softmax, its logarithm, masked softmax and cross-entropy."""

from oajax._ops.softmax.cross_entropy import softmax_cross_entropy
from oajax._ops.softmax.masked import masked_softmax
from oajax._ops.softmax.plain import log_softmax, softmax
from oajax._ops.softmax.rms_norm import rms_norm

__all__ = ["log_softmax", "masked_softmax", "rms_norm", "softmax", "softmax_cross_entropy"]
