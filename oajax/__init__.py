"""Fast, reproducible CUDA kernels for JAX."""

from oajax import reference
from oajax._runtime.compiler import CompileError
from oajax._runtime.launcher import export_checks
from oajax._runtime.lowering import FallbackWarning
from oajax._runtime.report import Status, status
from oajax._runtime.target import plan_for
from oajax.reference import Mamba3State, Mamba3Weights

__all__ = [
    "CompileError",
    "FallbackWarning",
    "Mamba3State",
    "Mamba3Weights",
    "Status",
    "export_checks",
    "plan_for",
    "reference",
    "status",
]
