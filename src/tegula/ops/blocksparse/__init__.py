"""Products and the softmax of matrices that store only some of their square blocks."""

from tegula.ops.blocksparse.products import matmul
from tegula.ops.blocksparse.softmaxes import softmax

__all__ = ["matmul", "softmax"]
