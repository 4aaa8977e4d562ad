# mypy: ignore-errors
"""Small functions of single elements and of shapes."""

import tegula.language as tl
from tegula.language.source import library_function


@library_function
def cdiv(x, div):
    """`x / div` rounded up, for positive integers."""
    return (x + (div - 1)) // div


@library_function
def sigmoid(x):
    """1 / (1 + exp(-x)), for float32 and float64."""
    return 1 / (1 + tl.exp(-x))


@library_function
def zeros_like(input):
    """Zeros in the shape and type of `input`."""
    return tl.full(input.shape, 0, input.dtype)


@library_function
def interleave(a, b):
    """a[0], b[0], a[1], b[1] and so on, along the last axis."""
    pairs = tl.join(a, b)
    if len(pairs.shape) > 1:
        pairs = tl.reshape(pairs, *pairs.shape[:-2], 2 * pairs.shape[-2])
    return pairs


@library_function
def swizzle2d(i, j, size_i, size_j, size_g):
    """Maps a row-major walk over a size_i x size_j grid to one that goes down groups of `size_g` rows.

    Programs that run together then share rows and columns, which keeps a product's operands in the cache.
    """
    position = i * size_j + j
    top = position // (size_g * size_j) * size_g
    height = tl.minimum(size_i - top, size_g)
    within = position % (size_g * size_j)
    return top + within % height, within // height
