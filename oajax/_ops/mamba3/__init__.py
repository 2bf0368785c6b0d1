"""Mamba-3 MIMO."""

from oajax._ops.mamba3.api import mamba3_mimo, mamba3_step

__all__ = ["mamba3_mimo", "mamba3_step"]
