# mypy: ignore-errors
"""What Triton offers for NVIDIA GPUs alone. Here it works on every back end."""

from tegula.language.extra.cuda import libdevice
from tegula.language.source import library_function

__all__ = ["gdc_launch_dependents", "gdc_wait", "libdevice"]


@library_function
def gdc_wait():
    """Does nothing: with `launch_pdl`, a kernel waits for the previous one by itself, before its first access."""


@library_function
def gdc_launch_dependents():
    """Does nothing: the compiler decides when the next kernel may start."""
