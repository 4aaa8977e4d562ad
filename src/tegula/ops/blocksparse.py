"""Products and the softmax of matrices that store only some of their square blocks."""

from tegula.library.blocksparse.products import matmul
from tegula.library.blocksparse.softmaxes import softmax

__all__ = ["matmul", "softmax"]
