"""The ops' kernels, planners and gradient rules. Nothing here knows a framework.

Each of these packages declares its `Operator`s as it is imported, so that a stored graph can find them by name.
"""

from tegula.library import blocksparse, convolution, matmul

__all__ = ["blocksparse", "convolution", "matmul"]
