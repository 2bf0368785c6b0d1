"""Flash attention."""

from oajax._ops.attention.api import attention_with_lse, dot_product_attention, merge_attention
from oajax._ops.attention.paged import paged_attention
from oajax._ops.attention.ring.api import ring_attention

__all__ = ["attention_with_lse", "dot_product_attention", "merge_attention", "paged_attention", "ring_attention"]
