"""A dropless layer of SwiGLU experts."""

from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike

import oajax
from oajax.flax.invariant import layers_dot
from oajax.reference._arrays import accumulator


class MoE(nnx.Module):
    """Sends each token of `[..., d_model]` through its k best experts, and sums their weighted outputs.

    Expert e computes `(silu(x @ gate) * (x @ up)) @ down[e]`, where `gate_up[e]` holds `gate` and `up` side by side.

    Args:
        d_model: The width of the input and output.
        d_hidden: The inner width of each expert.
        num_experts: E.
        k: The number of experts for each token.
        score: As for `oajax.moe_route`.
        dtype: Of the computation; by default, that of the input promoted with the parameters'. The router's logits
            are at least float32.
        param_dtype: Of the parameters.
        implementation: As for `oajax.ragged_dot`.
        rngs: For the initial values.
    """

    def __init__(
        self,
        d_model: int,
        d_hidden: int,
        num_experts: int,
        k: int,
        *,
        score: Literal["softmax", "sigmoid"] = "softmax",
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
        self.k, self.score, self.dtype, self.implementation = k, score, dtype, implementation

        def matrices(*shape: int) -> nnx.Param:
            initialize = nnx.initializers.lecun_normal(batch_axis=tuple(range(len(shape) - 2)))
            return nnx.Param(initialize(rngs.params(), shape, param_dtype))

        self.router = matrices(d_model, num_experts)
        self.gate_up, self.down = matrices(num_experts, d_model, 2 * d_hidden), matrices(num_experts, d_hidden, d_model)

    def __call__(self, x: ArrayLike) -> tuple[Array, Array]:
        """Returns the output, shaped like `x`, and the scalar `oajax.moe_balance_loss`."""
        x, (d_model, experts) = jnp.asarray(x), self.router.shape
        if x.shape[-1:] != (d_model,):
            raise ValueError(f"x must have shape [..., d_model] with d_model = {d_model}, got {x.shape}")
        dtype = self.dtype or jnp.result_type(x, self.router.dtype)
        tokens = x.reshape(-1, d_model).astype(dtype)
        router, gate_up, down = (weight[...].astype(dtype) for weight in (self.router, self.gate_up, self.down))
        logits = layers_dot(self.implementation)(tokens, router, preferred_element_type=accumulator(dtype))

        weights, indices = oajax.moe_route(logits, self.k, score=self.score, implementation=self.implementation)
        plan = oajax.moe_plan(indices, experts, implementation=self.implementation)
        rows = oajax.moe_dispatch(tokens, plan, implementation=self.implementation)
        gate, up = jnp.split(
            oajax.ragged_dot(rows, gate_up, plan.group_sizes, implementation=self.implementation), 2, -1
        )
        rows = oajax.ragged_dot(jax.nn.silu(gate) * up, down, plan.group_sizes, implementation=self.implementation)
        y = oajax.moe_combine(rows, weights, plan, implementation=self.implementation)
        return y.reshape(x.shape), oajax.moe_balance_loss(logits, indices, score=self.score)
