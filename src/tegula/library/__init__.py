"""The ops' kernels, planners and gradient rules. Nothing here knows a framework.

Each of these packages declares its `Operator`s as it is imported, so that a stored graph can find them by name.
"""

from tegula.library import attention, blocksparse, convolution, grouped, matmul, scales

__all__ = ["attention", "blocksparse", "convolution", "grouped", "matmul", "scales"]
