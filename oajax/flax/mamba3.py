"""The Mamba-3 layer, as its authors define it."""

import contextlib
import functools
import itertools
import math
import operator
import statistics
from collections.abc import Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike

import oajax
from oajax._ops.mamba3.arguments import check_lengths
from oajax._runtime import is_batch_invariant
from oajax._values import with_numbers
from oajax.flax.invariant import layers_dot
from oajax.reference._arrays import accumulator, allows_bfloat16
from oajax.reference.mamba3 import real_tokens, without_padding

# The authors' names, and where each lies in this layer. Their linear weights are [out, in].
_PATHS = {
    "in_proj.weight": "in_proj.kernel",
    "out_proj.weight": "out_proj.kernel",
    "dt_bias": "dt_bias",
    "B_bias": "k_bias",
    "C_bias": "q_bias",
    "B_norm.weight": "k_norm",
    "C_norm.weight": "q_norm",
    "mimo_x": "mimo_v",
    "mimo_z": "mimo_z",
    "mimo_o": "mimo_o",
    "D": "skip",
    "norm.weight": "norm",
}
_MIMO_ONLY = ("mimo_x", "mimo_z", "mimo_o")
_EPS, _LOWEST_DECAY_RATE = 1e-5, 1e-4


class Mamba3(nnx.Module):
    """A Mamba-3 MIMO mixer from `[..., L, d_model]` to the same shape.

    Args:
        d_model: The width of the input and output.
        d_state: N.
        head_dim: P. There are `expand * d_model / head_dim` heads.
        expand: The inner width, as a multiple of `d_model`.
        groups: G, the number of distinct q and k. It divides the number of heads.
        rank: R.
        rope_fraction: The share of the state's channels that rotate.
        norm: Whether the output stage has an RMS norm.
        rotary: Which channels an angle turns, as for `oajax.mamba3_mimo`.
        dtype: Of the computation; by default, that of the input promoted with the parameters'.
        param_dtype: Of the parameters.
        implementation: As for `oajax.mamba3_mimo`.
        rngs: For the initial values.
    """

    @with_numbers
    def __init__(
        self,
        d_model: int,
        *,
        d_state: int = 128,
        head_dim: int = 64,
        expand: float = 2,
        groups: int = 1,
        rank: int = 4,
        rope_fraction: float = 0.5,
        norm: bool = False,
        rotary: Literal["half", "interleaved"] = "half",
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        implementation: Literal["cuda", "xla"] | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        inner = round(expand * d_model)
        sizes = {"d_model": d_model, "d_state": d_state, "head_dim": head_dim, "groups": groups, "rank": rank}
        for name, size in {**sizes, "expand * d_model": inner}.items():
            if size < 1:
                raise ValueError(f"{name} must be positive, got {size}")
        if inner % (head_dim * groups):
            raise ValueError(f"head_dim * groups = {head_dim * groups} must divide expand * d_model = {inner}")
        if d_state % 2 or not 0 <= rope_fraction <= 1:
            raise ValueError(f"d_state must be even and rope_fraction in [0, 1], got {d_state} and {rope_fraction}")

        heads, angles = inner // head_dim, round(d_state * rope_fraction) // 2
        self.d_model, self.groups, self.rotary, self.implementation = d_model, groups, rotary, implementation
        self.split_sizes = (inner,) * 2 + (rank * groups * d_state,) * 2 + (heads,) * 3 + (angles,)

        def full(value: float, *shape: int) -> nnx.Param:
            return nnx.Param(jnp.full(shape, value, param_dtype))

        linear = functools.partial(nnx.Linear, use_bias=False, dtype=dtype, param_dtype=param_dtype, rngs=rngs)
        self.in_proj, self.out_proj = linear(d_model, sum(self.split_sizes)), linear(inner, d_model)
        dt = jnp.exp(jax.random.uniform(rngs.params(), (heads,), minval=math.log(0.001), maxval=math.log(0.1)))
        self.dt_bias = nnx.Param(jnp.log(jnp.expm1(dt)).astype(param_dtype))  # the inverse of softplus
        self.q_bias, self.k_bias = full(1, heads, rank, d_state), full(1, heads, rank, d_state)
        self.q_norm, self.k_norm = full(1, d_state), full(1, d_state)
        self.mimo_v, self.mimo_o = full(1 / rank, heads, rank, head_dim), full(1 / rank, heads, rank, head_dim)
        self.mimo_z, self.skip = full(1, heads, rank, head_dim), full(1, heads)
        self.norm = full(1, heads, head_dim) if norm else None

    def __call__(
        self,
        u: ArrayLike,
        segment_ids: ArrayLike | None = None,
        initial_state: oajax.Mamba3State | None = None,
        return_state: bool = False,
        lengths: ArrayLike | None = None,
    ) -> Any:
        """Runs `u [..., L, d_model]`. The other arguments and the result are as for `oajax.mamba3_mimo`."""
        u = self._checked(u, "L, d_model")
        if lengths is not None:  # A NaN in the padding would reach the gradient of the projection.
            u = without_padding(u, real_tokens(check_lengths(lengths, u.shape[:-2], u.shape[-2]), u.shape[-2]))
        result = oajax.mamba3_mimo(
            **self._arguments(u),
            segment_ids=segment_ids,
            initial_state=initial_state,
            return_state=return_state,
            lengths=lengths,
        )
        return (self._project(result[0]), result[1]) if return_state else self._project(result)

    def step(self, state: oajax.Mamba3State | None, u: ArrayLike) -> tuple[Array, oajax.Mamba3State]:
        """Runs one token `u [..., d_model]`, from `state=None` at first. Returns its output and the new state."""
        y, state = oajax.mamba3_step(state, **self._arguments(self._checked(u, "d_model")))
        return self._project(y), state

    @classmethod
    def from_state_dict(cls, arrays: Mapping[str, ArrayLike], **options: Any) -> "Mamba3":
        """Builds the layer from parameters under the authors' names, and infers its sizes from them.

        A SISO checkpoint has no `mimo_x`, `mimo_z` and `mimo_o`. It gives a layer of rank 1 in which those are ones,
        with `rotary="interleaved"`. `options` are `rotary`, `dtype`, `param_dtype` and `implementation`.
        """
        if unknown := sorted(arrays.keys() - _PATHS.keys()):
            raise ValueError(f"unknown parameters: {', '.join(unknown)}")
        given = {name: jnp.asarray(array) for name, array in arrays.items()}
        is_siso = given.keys().isdisjoint(_MIMO_ONLY) and "B_bias" in given and given["B_bias"].shape[1:2] == (1,)
        if missing := sorted(_PATHS.keys() - given.keys() - {"norm.weight", *_MIMO_ONLY * is_siso}):
            raise ValueError(f"missing parameters: {', '.join(missing)}")
        if is_siso:
            heads = len(given["B_bias"])
            inner = math.prod(given["out_proj.weight"].shape[1:])
            given |= dict.fromkeys(_MIMO_ONLY, jnp.ones((heads, 1, max(inner // max(heads, 1), 1))))
            options = {"rotary": "interleaved"} | options
        layer = cls(**_infer_sizes(given), norm="norm.weight" in given, rngs=nnx.Rngs(0), **options)
        for name, array in given.items():
            parameter = operator.attrgetter(_PATHS[name])(layer)
            is_linear = name.endswith("proj.weight")
            expected = (
                parameter.shape[::-1] if is_linear else (parameter.size,) if name == "norm.weight" else parameter.shape
            )
            if array.shape != expected:
                raise ValueError(f"parameter {name} must have shape {expected}, got {array.shape}")
            parameter[...] = (array.T if is_linear else array.reshape(parameter.shape)).astype(parameter.dtype)
        return layer

    def _checked(self, u: ArrayLike, axes: str) -> Array:
        u = jnp.asarray(u)
        if u.ndim < len(axes.split()) or u.shape[-1] != self.d_model:
            raise ValueError(f"u must have shape [..., {axes}] with d_model = {self.d_model}, got {u.shape}")
        return u

    def _arguments(self, u: Array) -> dict[str, Any]:
        (heads, rank, size), tokens = self.k_bias.shape, u.shape[:-1]
        dtype, inner = self.in_proj.dtype or jnp.result_type(u, self.in_proj.kernel.dtype), self.split_sizes[0]
        # The kernels need z and v as whole arrays, and slicing the weights copies less than slicing their product.
        # The barrier keeps XLA from merging the three products again.
        parts = jnp.split(self.in_proj.kernel[...].astype(dtype), [inner, 2 * inner], -1)
        copies = jax.lax.optimization_barrier((u.astype(dtype),) * 3)
        with _rounding_only_float32(dtype):
            z, v, rest = map(layers_dot(self.implementation), copies, parts)
        k, q, *scalars = jnp.split(rest, list(itertools.accumulate(self.split_sizes[2:-1])), -1)
        wide = accumulator(v.dtype)
        dt, a, trap_logit, angles = (part.astype(wide) for part in scalars)

        def normalized(x: Array, weight: nnx.Param) -> Array:
            x = x.reshape(*tokens, rank, self.groups, size)
            if is_batch_invariant():
                return oajax.rms_norm(x, weight[...], eps=_EPS, implementation=self.implementation)
            return oajax.reference.rms_norm(x, weight[...], eps=_EPS)

        dt = jax.nn.softplus(dt + jnp.broadcast_to(self.dt_bias[...].astype(wide), dt.shape))
        decay_rate = jnp.where(a >= 0, 1 + a, 1 / (1 - jnp.minimum(a, 0)))
        weights = (getattr(self, name) for name in oajax.Mamba3Weights._fields)
        return {
            "q": normalized(q, self.q_norm),
            "k": normalized(k, self.k_norm),
            "v": v.reshape(*tokens, heads, self.mimo_v.shape[-1]),
            "z": z.reshape(*tokens, heads, self.mimo_v.shape[-1]),
            "log_decay": -jnp.maximum(decay_rate, _LOWEST_DECAY_RATE) * dt,
            "dt": dt,
            "trap_logit": trap_logit,
            "angle_rate": jnp.pi * jnp.tanh(angles[..., None, :]),
            "weights": oajax.Mamba3Weights._make(None if weight is None else weight[...] for weight in weights),
            "rotary": self.rotary,
            "eps": _EPS,
            "implementation": self.implementation,
        }

    def _project(self, y: Array) -> Array:
        y = jax.lax.collapse(y, y.ndim - 2)
        if not is_batch_invariant():
            with _rounding_only_float32(y.dtype):
                return self.out_proj(y)
        return oajax.linear(y, self.out_proj.kernel[...].astype(y.dtype), implementation=self.implementation)


def _rounding_only_float32(dtype: DTypeLike) -> contextlib.AbstractContextManager[Any]:
    """Under the preset BF16_BF16_F32, XLA's products would round float16 and float64 to bfloat16 too."""
    spares = dtype != jnp.float32 and allows_bfloat16(None)
    return jax.default_matmul_precision("default") if spares else contextlib.nullcontext()


def _infer_sizes(given: Mapping[str, Array]) -> dict[str, Any]:
    """Each size is what most parameters say, so that an error names the odd one out."""
    ranks = {"in_proj.weight": 2, "out_proj.weight": 2} | dict.fromkeys(("B_bias", "C_bias", *_MIMO_ONLY), 3)
    for name, rank in ranks.items():
        if given[name].ndim != rank or given[name].size == 0:
            raise ValueError(f"parameter {name} must have {rank} nonempty axes, got shape {given[name].shape}")
    heads, rank, head_dim = statistics.mode(given[name].shape for name in _MIMO_ONLY)
    size = statistics.mode([given["B_bias"].shape[-1], given["C_bias"].shape[-1], given["B_norm.weight"].size])
    rows, d_model = given["in_proj.weight"].shape
    groups, angles = divmod(rows - 2 * heads * head_dim - 3 * heads, 2 * rank * size)
    if groups < 1 or heads % groups or 2 * angles > size:
        raise ValueError(
            f"parameter in_proj.weight must have 2 H P + 2 R G N + 3 H + A rows, with H = {heads}, P = {head_dim}, "
            f"R = {rank}, N = {size} and A ≤ N / 2; got {rows}"
        )
    return {
        "d_model": d_model,
        "d_state": size,
        "head_dim": head_dim,
        "expand": heads * head_dim / d_model,
        "groups": groups,
        "rank": rank,
        "rope_fraction": 2 * angles / size,
    }
