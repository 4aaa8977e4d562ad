"""The two sums that nearly every grid needs. Kernels may call them on constexprs."""

from typing import Any


def cdiv(x: Any, y: Any) -> Any:
    """x / y, rounded up."""
    return (x + y - 1) // y


def next_power_of_2(n: Any) -> int:
    """The least power of two that is at least n, and 0 for 0."""
    return 1 << (int(n) - 1).bit_length() if n > 0 else 0
