# mypy: ignore-errors
"""`triton.tools.ragged_tma`: descriptors whose bounds are a slice of rows that the kernel chooses at run time.

A descriptor has one size for each axis, so the slice is made to end where the axis does. The ragged axis is declared
2^30 long, and row r of a slice of n rows is at 2^30 - n + r. Two axes in front take the address back. One moves it
forwards by the slice's end. The other moves it by 2^30 times (2^34 - stride), which is -2^30 rows in 64 bits.
Kernels compute these coordinates themselves with `to_ragged_indices`, so the layout has to be Triton's.
"""

import tegula.language as tl
from tegula.errors import ShapeError
from tegula.language.source import library_function
from tegula.runtime.arrays import view_of
from tegula.runtime.descriptors import TensorDescriptor

__all__ = ["atomic_add_ragged", "create_ragged_descriptor", "load_ragged", "store_ragged", "to_ragged_indices"]

_ROWS = 1 << 30
_UNBOUNDED = 0x7FFF0000


def create_ragged_descriptor(T, block_shape, ragged_dim=0):
    """A descriptor of an array of two or three axes, for `load_ragged`, `store_ragged` and `atomic_add_ragged`."""
    view = view_of(T, "T")
    shape = list(view.shape)
    rank = len(view.shape)
    axis = ragged_dim + rank if ragged_dim < 0 else ragged_dim
    if not 0 <= axis < rank - 1 <= 2 or len(block_shape) != rank or shape[axis] > _ROWS:
        raise ShapeError(
            f"cannot make axis {ragged_dim} of {view.shape} ragged, with blocks of {tuple(block_shape)}. Both need two "
            "or three axes, and the ragged one cannot be the last or have more than 2^30 rows."
        )
    shape[axis] = _ROWS
    strides = [(1 << 64) // _ROWS - view.strides[axis], view.strides[axis], *view.strides]
    return TensorDescriptor(T, [_UNBOUNDED, _UNBOUNDED, *shape], strides, [1, 1, *block_shape])


@library_function
def to_ragged_indices(slice_off, slice_size, row):
    """The coordinates of a slice's row on the two added axes and on the ragged one."""
    return _ROWS, slice_off + slice_size, _ROWS - slice_size + row


@library_function
def _offsets(descriptor, slice_off, slice_size, coords, axis):
    tl.static_assert(len(descriptor.shape) == len(coords) + 2, "this takes a descriptor from create_ragged_descriptor")
    back, forwards, row = to_ragged_indices(slice_off, slice_size, coords[axis])
    coords[axis] = row
    return (back, forwards, *coords)


@library_function
def load_ragged(TMA, slice_off, slice_size, coords, ragged_dim=0):
    """The block at `coords` of the `slice_size` rows from `slice_off`, with zeros past their end."""
    return TMA.load(_offsets(TMA, slice_off, slice_size, coords, ragged_dim))[0, 0]


@library_function
def store_ragged(TMA, slice_off, slice_size, coords, data, ragged_dim=0):
    """Writes the block at `coords` of the `slice_size` rows from `slice_off`, and nothing past their end."""
    TMA.store(_offsets(TMA, slice_off, slice_size, coords, ragged_dim), data[None, None])


@library_function
def atomic_add_ragged(TMA, slice_off, slice_size, coords, data, ragged_dim=0):
    """As `store_ragged`, but adds."""
    TMA.atomic_add(_offsets(TMA, slice_off, slice_size, coords, ragged_dim), data[None, None])
