"""A dropless layer of gated experts."""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike

import oajax
from oajax._ops import checks
from oajax._values import with_numbers
from oajax.flax.invariant import layers_dot
from oajax.reference._arrays import accumulator, with_rank, without_bfloat16


class SelectionBias(nnx.Variable):
    """What `MoE` adds to the scores when it chooses experts. It has no gradient, so it is no `nnx.Param`."""


class MoE(nnx.Module):
    """Sends each token of `[..., d_model]` through its k best experts, and sums their weighted outputs.

    Expert e computes `activation(x @ gate, x @ up) @ down[e]`, where `gate_up[e]` holds `gate` and `up` side by side.

    Args:
        d_model: The width of the input and output.
        d_hidden: The inner width of each expert.
        num_experts: E.
        k: The number of experts for each token.
        score: As for `oajax.moe_route`.
        groups: As for `oajax.moe_route`.
        top_groups: As for `oajax.moe_route`.
        group_score: As for `oajax.moe_route`.
        normalize: As for `oajax.moe_route`.
        scale: As for `oajax.moe_route`.
        use_selection_bias: Whether the layer has a float32 `selection_bias [E]`, which starts at 0.
        activation: As for `oajax.moe_experts`, of `(gate, linear)`. The default is SwiGLU.
        use_bias: Whether the layer has `router_bias`, `gate_up_bias` and `down_bias`, which start at 0.
        kernel_init: Of the router, and of each expert's matrices one by one. The default is LeCun's normal.
        dtype: Of the computation; by default, that of the input promoted with the parameters'. The router's logits
            are at least float32.
        param_dtype: Of the parameters.
        implementation: As for `oajax.moe_experts`.
        rngs: For the initial values.
    """

    @with_numbers
    def __init__(
        self,
        d_model: int,
        d_hidden: int,
        num_experts: int,
        k: int,
        *,
        score: Literal["softmax", "sigmoid"] = "softmax",
        groups: int = 1,
        top_groups: int = 1,
        group_score: Literal["top2", "max"] = "top2",
        normalize: bool = True,
        scale: float = 1.0,
        use_selection_bias: bool = False,
        activation: Callable[[Array, Array], Array] | None = None,
        use_bias: bool = False,
        kernel_init: nnx.Initializer | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        implementation: Literal["cuda", "xla"] | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        for name, size in {"d_model": d_model, "d_hidden": d_hidden, "num_experts": num_experts, "k": k}.items():
            if size < 1:
                raise ValueError(f"{name} must be positive, got {size}")
        if k > num_experts:
            raise ValueError(f"k must be at most num_experts = {num_experts}, got {k}")
        self.k, self.score, self.normalize, self.scale = k, score, normalize, scale
        self.groups, self.top_groups, self.group_score = groups, top_groups, group_score
        self.activation, self.dtype, self.implementation = activation, dtype, implementation

        def matrices(*shape: int) -> nnx.Param:
            key, experts = rngs.params(), shape[:-2]
            if kernel_init is None:
                return nnx.Param(nnx.initializers.lecun_normal(batch_axis=(0,) * len(experts))(key, shape, param_dtype))

            def one(key: Array) -> Array:
                return kernel_init(key, shape[-2:], param_dtype)

            return nnx.Param(jax.vmap(one)(jax.random.split(key, experts)) if experts else one(key))

        def bias(*shape: int) -> nnx.Param | None:
            return nnx.Param(jnp.zeros(shape, param_dtype)) if use_bias else None

        self.router = matrices(d_model, num_experts)
        self.gate_up, self.down = matrices(num_experts, d_model, 2 * d_hidden), matrices(num_experts, d_hidden, d_model)
        self.router_bias = bias(num_experts)
        self.gate_up_bias, self.down_bias = bias(num_experts, 2 * d_hidden), bias(num_experts, d_model)
        self.selection_bias = SelectionBias(jnp.zeros(num_experts, jnp.float32)) if use_selection_bias else None

    def __call__(self, x: ArrayLike, where: ArrayLike | None = None) -> tuple[Array, Array]:
        """Returns the output, shaped like `x`, and the scalar `oajax.moe_balance_loss`.

        Tokens outside the bool `where [...]` reach no expert, give 0, and do not count in the loss.
        """
        x = self._tokens(x)
        if where is not None:
            where = checks.broadcastable("where", checks.array("where", where, "bool"), "...", x.shape[:-1])
            x = jnp.where(where[..., None], x, 0)
        logits, (weights, indices) = self.route(x)
        y = oajax.moe_experts(
            x,
            weights,
            indices if where is None else jnp.where(where[..., None], indices, -1),
            self.gate_up[...].astype(x.dtype),
            self.down[...].astype(x.dtype),
            activation=self.activation,
            up_bias=_value(self.gate_up_bias),
            down_bias=_value(self.down_bias),
            implementation=self.implementation,
        )
        return y, oajax.moe_balance_loss(logits, indices, score=self.score, where=where)

    def route(self, x: ArrayLike) -> tuple[Array, oajax.Routing]:
        """The router's logits `[..., E]` and its choice, for other losses or for moving the selection bias."""
        x = self._tokens(x)
        dot, wide = layers_dot(self.implementation), accumulator(x.dtype)
        precision = without_bfloat16(None)  # Rounding would send some tokens to other experts.
        logits = dot(x, self.router[...].astype(x.dtype), precision=precision, preferred_element_type=wide)
        if self.router_bias is not None:
            logits += with_rank(self.router_bias[...].astype(wide), logits.ndim)
        return logits, oajax.moe_route(
            logits,
            self.k,
            score=self.score,
            selection_bias=_value(self.selection_bias),
            groups=self.groups,
            top_groups=self.top_groups,
            normalize=self.normalize,
            scale=self.scale,
            group_score=self.group_score,
            implementation=self.implementation,
        )

    def _tokens(self, x: ArrayLike) -> Array:
        x, d_model = jnp.asarray(x), self.router.shape[0]
        if x.shape[-1:] != (d_model,):
            raise ValueError(f"x must have shape [..., d_model] with d_model = {d_model}, got {x.shape}")
        return x.astype(self.dtype or jnp.result_type(x, self.router.dtype))


def _value(variable: Any) -> Array | None:
    return None if variable is None else variable[...]
