"""Products and the softmax of matrices that store only some of their square blocks."""
