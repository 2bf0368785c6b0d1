"""A language model's output head: the product with the vocabulary, and its cross-entropy."""

from oajax._ops.head.api import linear_cross_entropy

__all__ = ["linear_cross_entropy"]
