"""The strongest kernels that JAX ships, where it takes some setting up to reach them."""

import functools
import importlib.metadata
import importlib.util
from typing import Any

import jax
from jax import Array

from oajax._runtime import HOPPER
from oajax._runtime.target import local_architectures

_CUDNN = "jax._src.cudnn.fused_attention_stablehlo"  # private, so a later JAX may not have it
_PEERS = ("nvidia-cudnn", "flash", "jax-linear-attention", "optax")

jax_nn_cudnn = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")


def peer_versions() -> dict[str, str]:
    """Of those that pip installed."""
    found = ((str(package.name), package.version) for package in importlib.metadata.distributions())
    return {name: version for name, version in found if name.startswith(_PEERS)}


def has_private_cudnn() -> bool:
    return importlib.util.find_spec(_CUDNN) is not None


def cudnn_packed_attention(q: Array, k: Array, v: Array, lengths: Array, offsets: Array) -> Array:
    """Causal, within documents: `lengths [B, documents]`, and `offsets [B, documents + 1]` that end in -1."""
    cudnn = importlib.import_module(_CUDNN)
    packing = {"q_seqlen": lengths, "kv_seqlen": lengths, "q_offsets": offsets, "kv_offsets": offsets}
    scale, causal = q.shape[-1] ** -0.5, cudnn.MaskType.PADDING_CAUSAL
    return cudnn.dot_product_attention(q, k, v, **packing, scale=scale, mask_type=causal)


def cudnn_paged_attention(q: Array, k: Array, v: Array, query_lengths: Array, lengths: Array, table: Array) -> Array:
    cudnn = importlib.import_module(_CUDNN)
    tables = [table[:, None, :, None]] * 2
    scale, padding = q.shape[-1] ** -0.5, cudnn.MaskType.PADDING
    return cudnn.paged_attention(q, k, v, query_lengths, lengths, *tables, scale=scale, mask_type=padding)


def cudnn_attention(q: Array, k: Array, v: Array, is_causal: bool, dropout_rate: float = 0) -> Array:
    cudnn = importlib.import_module(_CUDNN)
    mask_type = cudnn.MaskType.CAUSAL if is_causal else cudnn.MaskType.NO_MASK
    return cudnn.dot_product_attention(
        q, k, v, scale=q.shape[-1] ** -0.5, mask_type=mask_type, dropout_rate=dropout_rate
    )


def has_pallas_gemms() -> bool:
    """Like our Hopper tier, they use `wgmma`."""
    return any(card.obstacle_to(HOPPER) is None for card in local_architectures())


def _tiles(rows: int, columns: int, stages: int, grid_columns: int) -> dict[str, Any]:
    """The callers' values come from a sweep on an H100, over the benchmark's shapes."""
    return dict(block_m=rows, block_n=columns, block_k=64, max_concurrent_steps=stages, grid_block_n=grid_columns)


@jax.custom_vjp
def pallas_ragged_dot(lhs: Array, rhs: Array, sizes: Array) -> Array:
    """Pallas has a kernel for each of the three GEMMs, and no rule that joins them."""
    from jax.experimental.pallas.ops.gpu.ragged_dot_mgpu import ragged_dot

    return ragged_dot(lhs, rhs, group_sizes=sizes, **_tiles(128, 128, 5, 4))


def _pallas_backward(saved: Any, dout: Array) -> tuple[Array, Array, None]:
    from jax.experimental.pallas.ops.gpu.ragged_dot_mgpu import ragged_dot
    from jax.experimental.pallas.ops.gpu.transposed_ragged_dot_mgpu import transposed_ragged_dot

    lhs, rhs, sizes = saved
    transposed = (128, 192, 4, 12) if rhs.shape[1] % 192 == 0 else (128, 128, 5, 12)
    if len(lhs) >= 4096 * len(rhs):
        transposed = (192, 128, 4, 4)
    weight_gradient = (128, 192, 4, 4) if rhs.shape[2] % 192 == 0 else (128, 128, 5, 4)
    dlhs = ragged_dot(dout, rhs, group_sizes=sizes, transpose_rhs=True, **_tiles(*transposed))
    drhs = transposed_ragged_dot(lhs, dout, group_sizes=sizes, **_tiles(*weight_gradient))
    return dlhs, drhs, None


pallas_ragged_dot.defvjp(lambda *operands: (pallas_ragged_dot(*operands), operands), _pallas_backward)
