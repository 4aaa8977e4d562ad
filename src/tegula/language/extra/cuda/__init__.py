# mypy: ignore-errors
"""What Triton offers for NVIDIA GPUs alone. Here it works on every back end."""

from tegula.language.extra.cuda import libdevice
from tegula.language.source import library_function

__all__ = ["gdc_launch_dependents", "gdc_wait", "libdevice"]


@library_function
def gdc_wait():
    """Waits for the previous kernel. That has always finished, because Tegula does not overlap a stream's launches."""


@library_function
def gdc_launch_dependents():
    """Permits the next kernel to start early. Tegula does not use the permission."""
