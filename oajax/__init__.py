"""Fast, reproducible CUDA kernels for JAX."""

from oajax import reference
from oajax.reference import Mamba3State, Mamba3Weights

__all__ = [
    "Mamba3State",
    "Mamba3Weights",
    "reference",
]
