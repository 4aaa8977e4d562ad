# mypy: ignore-errors
# ruff: noqa: RUF005
"""The pieces that the ops' kernels share, and the kernel that copies.

An array comes as a pointer and a layout, which is its (shape, strides). The last two axes are a matrix, and any before
them count batches. Descriptors read zeros past an edge and drop what is written there, so nothing is masked.
"""

import tegula.language as tl
from tegula.runtime.jit import jit


@jit
def multiply(a, b, total, PRECISION: tl.constexpr):
    """total + a b. Unless it may be "fast", fp8 reaches the float32 total after every 128 of K, as in cuBLAS."""
    if PRECISION == "fast":
        return tl.dot(a, b, total)
    return tl.dot(a, b, total, PRECISION, max_num_imprecise_acc=128, out_dtype=total.dtype)


@jit
def grouped(index, down, across, GROUP_M: tl.constexpr):
    """Neighbouring programs go down a few rows of tiles before they go across, and so share operands in the cache."""
    return tl.swizzle2d(index // across, index % across, down, across, GROUP_M)


@jit
def unravel(index, sizes):
    position = ()
    for axis in tl.static_range(len(sizes) - 1, -1, -1):
        position = (index % sizes[axis],) + position
        index //= sizes[axis]
    return position


@jit
def broadcast(position, shape):
    """An axis of size 1 serves every position along it. A stride of 0 would say the same, but TMA takes none."""
    own = ()
    for axis in tl.static_range(-len(position), 0):
        own += (position[axis] % shape[axis - 2],)
    return own


@jit
def tiles(array, layout, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """A descriptor whose blocks are tiles of one matrix. The base does not move with the batch, so TMA can serve."""
    return tl.make_tensor_descriptor(array, layout[0], layout[1], (1,) * (len(layout[0]) - 2) + (ROWS, COLUMNS))


@jit
def read(descriptor, corner, EVICTION: tl.constexpr = ""):
    return descriptor.load(corner, eviction_policy=EVICTION).reshape(descriptor.block_shape[-2:])


@jit
def write(descriptor, corner, tile):
    """TMA may not store at a negative coordinate, and `maximum` shows the compiler that there is none."""
    corner = corner[:-2] + (tl.maximum(corner[-2], 0), tl.maximum(corner[-1], 0))
    descriptor.store(corner, tile.to(descriptor.dtype).reshape(descriptor.block_shape))


@jit
def own_corner(shape, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Where this program's tile starts, on a grid of (tiles, batches)."""
    across = tl.cdiv(shape[-1], COLUMNS)
    top = tl.program_id(0) // across * ROWS
    left = tl.program_id(0) % across * COLUMNS
    return unravel(tl.program_id(1), shape[:-2]) + (top, left)


@jit
def pointers_to(array, layout, corner, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """A tile's pointers and mask, for arrays that TMA is known not to reach."""
    shape, strides = layout
    for axis in tl.static_range(len(shape) - 2):
        array += corner[axis] * strides[axis]
    rows = corner[-2] + tl.arange(0, ROWS)[:, None]
    columns = corner[-1] + tl.arange(0, COLUMNS)[None, :]
    return array + rows * strides[-2] + columns * strides[-1], (rows < shape[-2]) & (columns < shape[-1])


@jit
def gather(array, layout, corner, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    pointers, inside = pointers_to(array, layout, corner, ROWS, COLUMNS)
    return tl.load(pointers, inside)


@jit
def scatter(array, layout, corner, tile):
    pointers, inside = pointers_to(array, layout, corner, tile.shape[0], tile.shape[1])
    tl.store(pointers, tile, inside)


@jit
def copy(source, destination, source_layout, layout, offsets, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Fills the destination, with zeros where it is larger than the source. Each may start some elements on."""
    if offsets is not None:
        source += offsets[0]
        destination += offsets[1]
    corner = own_corner(layout[0], ROWS, COLUMNS)
    scatter(destination, layout, corner, gather(source, source_layout, corner, ROWS, COLUMNS))
