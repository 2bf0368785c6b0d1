"""Routing for a mixture of experts."""

from oajax._ops.moe.route_weights import moe_route_weights

__all__ = ["moe_route_weights"]
