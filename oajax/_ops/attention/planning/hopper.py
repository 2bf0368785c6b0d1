"""What the Hopper tier's forward and backward algorithms share."""

from jax.lax import Precision

from oajax._ops.attention.planning.problem import Problem


def unsupported_dtype(problem: Problem) -> str | None:
    if problem.dtype.itemsize == 2:
        return None
    if problem.options.precision == Precision.HIGHEST:
        return 'it takes no float32 at precision="highest"'
    if problem.plan.is_invariant:
        return "it takes no float32 inside batch_invariant"
    if problem.options.is_narrowed:
        return "this pass makes no float16 copies of float32"
    return "it takes float32 only in long calls whose head dims are multiples of 8, as docs/precision.md describes"


def unsupported(problem: Problem) -> str | None:
    if problem.dtype.itemsize != 2:
        return unsupported_dtype(problem)
    if any(dim % 8 for dim in (problem.dim, problem.value_dim)):  # TMA needs strides of 16 bytes.
        return f"it needs head dims that are multiples of 8, got H = {problem.dim} and Hv = {problem.value_dim}"
    return None


def can_stage_bias(problem: Problem) -> bool:
    """Copies move 16 aligned bytes. A bias that all queries share is cheap to load directly."""
    bias = problem.inputs.bias
    return bias is not None and bias.shape[-2] > 1 and bias.shape[-1] * bias.dtype.itemsize % 16 == 0
