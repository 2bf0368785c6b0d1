"""A mixture of experts, from logits to output."""

from oajax._ops.moe.experts import moe_experts
from oajax._ops.moe.permute import moe_combine, moe_dispatch
from oajax._ops.moe.ragged_dot import ragged_dot
from oajax._ops.moe.route import moe_balance_loss, moe_route
from oajax._ops.moe.route_weights import moe_route_weights
from oajax._ops.moe.sort import moe_plan

__all__ = [
    "moe_balance_loss",
    "moe_combine",
    "moe_dispatch",
    "moe_experts",
    "moe_plan",
    "moe_route",
    "moe_route_weights",
    "ragged_dot",
]
