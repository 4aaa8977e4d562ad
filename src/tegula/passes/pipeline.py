"""The passes that every back end starts from, in order."""

from collections.abc import Callable

from tegula.ir.nodes import Kernel
from tegula.ir.verifier import verify

PASSES: list[Callable[[Kernel], None]] = []


def optimize(kernel: Kernel) -> Kernel:
    """An optimised copy of the kernel."""
    kernel = kernel.copy()
    for rewrite in PASSES:
        rewrite(kernel)
    verify(kernel)
    return kernel
