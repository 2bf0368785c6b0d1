"""A whole layer of experts: its public function and its `custom_vjp`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import Precision, PrecisionLike
from jax.typing import ArrayLike

from oajax import reference
from oajax._ops import checks
from oajax._ops.linear import Factors, Linear
from oajax._ops.moe import activation as activations
from oajax._ops.moe.dense import dense_layer
from oajax._ops.moe.expert_passes import ActivationGradient, Down, Routes, Up, WeightGradient
from oajax._ops.moe.grouped import GroupedGemm, GroupedWeightGradient
from oajax._ops.moe.permute import Combine
from oajax._ops.moe.sharding import over_shards
from oajax._ops.moe.sort import Sort
from oajax._ops.quantized import astype, check_operand, for_rows
from oajax._ops.residuals import Residual
from oajax._ops.rounding import may_round, repays_rounding, rounded_if
from oajax._ops.scalar.program import UntranslatableError
from oajax._ops.tensor_cores import resolve_precision
from oajax._ops.unserved import Unserved
from oajax._runtime import Implementation, Target, call, differentiable
from oajax.reference._arrays import accumulator, clip_to_int32
from oajax.reference.experts import DEFAULT_ACTIVATIONS, activation_inputs, to_rows
from oajax.reference.moe import chosen_probabilities
from oajax.reference.quantization import Quantized, is_quantized

_COLUMN_COPIES = 8  # of a factor that is one column, so that its rows are the 16 bytes that TMA needs


class Experts(NamedTuple):
    up: Any
    down: Any
    up_bias: Any
    down_bias: Any

    def for_products_with(self, target: Target, like: Array, rows: Any) -> "Experts":
        up, down = (for_rows(target, astype(x, like.dtype), like, rows) for x in (self.up, self.down))
        return self._replace(up=up, down=down)


def moe_experts(
    x: ArrayLike,
    weights: ArrayLike,
    expert_indices: ArrayLike,
    up: ArrayLike | Quantized,
    down: ArrayLike | Quantized,
    *,
    activation: Callable[..., Array] | None = None,
    up_bias: ArrayLike | None = None,
    down_bias: ArrayLike | None = None,
    precision: PrecisionLike = None,
    implementation: Implementation = None,
) -> Array:
    """`Σ_k weights_k (activation(x @ up[e] + up_bias[e]) @ down[e] + down_bias[e])`, where e is slot k's expert.

    It is plan, dispatch, both products and combine as one operation. Beyond its inputs and the order of the routes, it
    saves only the pre-activations for the backward pass. Every float operand gets a gradient. With one expert it skips
    the routing, and is a dense MLP.

    Args:
        x: `[..., D]`.
        weights: `[..., K]`, of any float dtype.
        expert_indices: Integers `[..., K]`. A slot whose index is outside `[0, E)` adds nothing, and costs no product.
        up: `[E, D, 2 F]` with the gate's columns and then the linear ones, or `[E, D, F]`. It has the dtype of `x`,
            or is `Quantized`.
        down: `[E, F, D]`, likewise.
        activation: An elementwise jnp function that closes over no array, and runs in float32. For a gated `up` it
            takes `(gate, linear)`, and defaults to `silu(gate) * linear`. Otherwise it defaults to `jax.nn.gelu`.
        up_bias: `[E, 2 F]` or `[E, F]`, of any float dtype.
        down_bias: `[E, D]`, of any float dtype.
        precision: For float32, "highest" gives float32 accuracy; otherwise products use TF32.
            "BF16_BF16_F32" allows bfloat16, as docs/precision.md describes.
        implementation: As for `softmax`.

    Returns:
        `[..., D]`, in the dtype of `x`.
    """
    target = checks.target("moe_experts", implementation)
    x, weights = checks.array("x", x, "float"), checks.array("weights", weights, "float")
    checks.rank("x", x, "D")
    indices = checks.routes(expert_indices, x)
    checks.shape("weights", weights, "..., K", indices.shape)
    checks.indexable("the number of routes in expert_indices", indices.size)
    experts = _check_experts(x, up, down, up_bias, down_bias)
    rounds = may_round(precision, x) and repays_rounding(indices.size, experts.up.shape[0])
    inputs, precision = activation_inputs(experts.up, experts.down), resolve_precision(precision)
    function = DEFAULT_ACTIVATIONS[inputs] if activation is None else activation
    traced = activations.check(function, inputs, x.dtype)

    layer = Layer(function, inputs, precision, target)
    run: Callable[..., Array] = Layer.in_jnp
    if implementation != "xla":
        try:
            layer, run = dataclasses.replace(layer, activation=activations.Activation.translate(traced)), _in_kernels
            run = Layer.dense if experts.up.shape[0] == 1 else run
        except UntranslatableError as error:
            reason = f"the kernels cannot run activation, because it uses {error}"
            x = call(Unserved("moe_experts", reason), target, 0, x)

    tokens = (rounded_if(rounds, x), weights.astype(accumulator(x.dtype)), clip_to_int32(indices))
    return over_shards(functools.partial(run, layer), tokens, experts).astype(x.dtype)


def _check_experts(x: Array, up: Any, down: Any, up_bias: Any, down_bias: Any) -> Experts:
    up, down = check_operand("up", up, ("x", x), "float"), check_operand("down", down, ("x", x), "float")
    checks.exact_rank("up", up, "E, D, 2 F or F")
    checks.exact_rank("down", down, "E, F, D")
    count, hidden, width = up.shape[0], down.shape[1], x.shape[-1]
    checks.indexable("E", count)
    checks.shape("down", down, "E, F, D", (count, hidden, width))
    checks.shape("up", up, "E, D, 2 F or F", (count, width, 2 * hidden), (count, width, hidden))
    for name, matrices in {"up": up, "down": down}.items():
        if not is_quantized(matrices):
            checks.same_dtype(name, matrices, "x", x)

    def bias(name: str, value: Any, axes: str, matrices: Array) -> Array | None:
        if value is None:
            return None
        value = checks.array(name, value, "float")
        checks.shape(name, value, axes, (count, matrices.shape[2]))
        return value.astype(accumulator(x.dtype))

    return Experts(up, down, bias("up_bias", up_bias, "E, 2 F or F", up), bias("down_bias", down_bias, "E, D", down))


@dataclasses.dataclass(frozen=True)
class Layer:
    """Its methods take `x [T, D]`, weights and indices `[T, K]`, and the `Experts`.

    The matrices may be float32 beside a rounded x. Each pass then rounds them, and their gradients stay float32.
    """

    activation: Any
    inputs: int
    precision: Precision
    target: Target

    def in_jnp(self, x: Array, weights: Array, indices: Array, experts: Experts) -> Array:
        """Under ordinary autodiff, with the user's function as it is."""
        experts = experts.for_products_with(self.target, x, 0)
        routes = Routes(reference.moe_plan(indices, experts.up.shape[0]), None)
        hidden, _ = self._up(saves=False).fallback(routes, x, experts.up, experts.up_bias)
        y = Down(self.precision).fallback(routes, hidden, experts.down, experts.down_bias)
        return reference.moe_combine(y, weights, routes.plan)

    def dense(self, *operands: Any) -> Array:
        return dense_layer(self.activation, self.precision, self.target, *operands)

    def primal(self, *operands: Any) -> Array:
        return self._run(operands, saves=False)[0]

    def forward(self, *operands: Any) -> tuple[Array, Any]:
        out, *saved = Residual.MOE.tag(self._run(operands, saves=True))
        return out, (*operands, *saved)

    def backward(self, saved: Any, dout: Array) -> Any:
        x, weights, indices, experts, routes, pre = saved
        target, precision, dtype, wide = self.target, self.precision, x.dtype, weights.dtype
        sizes, given, experts = routes.plan.group_sizes, experts, experts.for_products_with(target, dout, indices.size)
        through_activation = ActivationGradient(precision, self.activation)
        dpre, weighted, dweights = call(through_activation, target, 0, routes, dout, experts.down, pre, weights)
        dpre = jax.lax.collapse(dpre, 1)
        drows = call(GroupedGemm(dtype, precision, transposed=True), target, 0, dpre, experts.up, sizes)

        def of_matrices(matrices: Any, tokens: str, *factors: Array) -> Array | None:
            if is_quantized(matrices):
                return None
            return call(WeightGradient(precision, tokens, matrices.dtype), target, 0, routes, *factors)

        dup, ddown = of_matrices(given.up, "a", x, dpre), of_matrices(given.down, "b", weighted, dout)

        # A bias is a matrix whose input is a column of ones, so a GEMM sums its gradient, in a fixed order.
        dup_bias = ddown_bias = None
        if experts.up_bias is not None:
            ones = jnp.ones_like(dpre, shape=(len(dpre), _COLUMN_COPIES))
            dup_bias = call(GroupedWeightGradient(wide, Precision.HIGHEST), target, 0, ones, dpre, sizes)[:, 0]
        if experts.down_bias is not None:
            column = to_rows(weights[..., None], routes.plan).astype(dtype).repeat(_COLUMN_COPIES, 1)
            ddown_bias = call(WeightGradient(Precision.HIGHEST, "b", wide), target, 0, routes, column, dout)[:, 0]
            factors = Factors(out=dout, weight=experts.down_bias.astype(dtype)[None])
            dweights += chosen_probabilities(call(Linear(wide, Precision.HIGHEST), target, 0, factors).x, indices)
        return self._combine(drows, routes, None), dweights, None, Experts(dup, ddown, dup_bias, ddown_bias)

    def _run(self, operands: Any, saves: bool) -> Any:
        (x, weights, indices, experts), target = operands, self.target
        experts = experts.for_products_with(target, x, indices.size)
        routes = Routes(*call(Sort(experts.up.shape[0], inverts=True), target, 0, indices))
        hidden, pre = call(self._up(saves), target, 0, routes, x, experts.up, experts.up_bias)
        y = call(Down(self.precision), target, 0, routes, hidden, experts.down, experts.down_bias)
        return self._combine(y, routes, weights), routes, pre

    def _up(self, saves: bool) -> Up:
        return Up(self.precision, self.activation, self.inputs, saves)

    def _combine(self, rows: Array, routes: Routes, weights: Array | None) -> Array:
        return call(Combine(), self.target, 0, rows, routes.without_sizes, weights)


_in_kernels = differentiable(Layer.forward, Layer.backward, static=1, primal=Layer.primal)
