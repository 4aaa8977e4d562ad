# mypy: ignore-errors
# ruff: noqa: RUF005
"""The copies that come before a convolution's product, and the parts in which tensor cores multiply float32."""

import tegula.language as tl
from tegula.library.planning.kernels import gather, own_corner, read, scatter, unravel
from tegula.runtime.jit import jit


@jit
def copy_each(sources, copies, has_nan, source_layouts, layouts, firsts, TILES: tl.constexpr):
    """Fills several copies in one launch. `firsts` has the first program of each, and then the number of programs.

    A copy with one more axis than its source gets the parts of float32 along that axis.
    """
    for each in tl.static_range(len(sources)):
        if (firsts[each] <= tl.program_id(0)) & (tl.program_id(0) < firsts[each + 1]):
            number = tl.program_id(0) - firsts[each]
            copy_tile(sources[each], copies[each], source_layouts[each], layouts[each], number, *TILES[each])
    clear(has_nan)


@jit
def copy_tile(source, copy, source_layout, layout, number, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    rows, columns = layout[0][-2:]
    place = unravel(number, source_layout[0][:-2] + (tl.cdiv(rows, ROWS), tl.cdiv(columns, COLUMNS)))
    corner = place[:-2] + (place[-2] * ROWS, place[-1] * COLUMNS)
    tile = gather(source, source_layout, corner, ROWS, COLUMNS)
    if len(layout[0]) == len(corner):
        scatter(copy, layout, corner, tile)
    else:
        parts = cut(tile)
        for index in tl.static_range(len(parts)):
            scatter(copy, layout, (index,) + corner, parts[index])


@jit
def join_groups(w, joined, has_nan, w_layout, layout, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Puts the matrices of neighbouring groups on the diagonal of a joined one."""
    (groups, _, height, width), strides = w_layout
    corner = own_corner(layout[0], ROWS, COLUMNS)
    together = groups // layout[0][0]
    rows = corner[2] + tl.arange(0, ROWS)[:, None]
    columns = corner[3] + tl.arange(0, COLUMNS)[None, :]
    member = rows // height
    w += (corner[0] * together + member) * strides[0] + corner[1] * strides[1]
    w += rows % height * strides[2] + columns % width * strides[3]
    scatter(joined, layout, corner, tl.load(w, (columns // width == member) & (member < together)))
    clear(has_nan)


@jit
def clear(has_nan):
    if has_nan is not None:
        tl.store(has_nan, 0, tl.program_id(0) + tl.program_id(1) == 0)


@jit
def note_nan(has_nan, total, PRECISION: tl.constexpr):
    """Row by row, since the blocks of a cluster may each hold some of the rows."""
    if has_nan is not None:
        checksums = tl.sum(total, 1)
        if PRECISION == "parts":
            checksums *= 0  # an infinity counts too, since a lesser part may overflow with the opposite sign
        tl.store(has_nan + tl.zeros(checksums.shape, tl.int32), 1, checksums != checksums)


@jit
def cut(tile):
    """Three bf16 whose sum is the float32. The last is NaN where bf16's exponent is too short for that."""
    high = tile.to(tl.bfloat16)
    rest = tile - high.to(tl.float32)
    middle = rest.to(tl.bfloat16)
    is_tiny = (tile != 0) & (tl.abs(tile) < 2.0**-102)
    return high, middle, tl.where(is_tiny, float("nan"), rest - middle.to(tl.float32)).to(tl.bfloat16)


@jit
def product_of_parts(tile, parts, corner):
    """A tile of float32 times one that is stored in parts: the six products that reach a float32's last bit.

    Tensor cores truncate as they add. So the small products come first, and each step's sum starts from zero.
    """
    a = cut(tile)
    b = read(parts, (0,) + corner), read(parts, (1,) + corner), read(parts, (2,) + corner)
    small = tl.dot(a[1], b[1], tl.dot(a[0], b[2], tl.dot(a[2], b[0])))
    return tl.dot(a[0], b[0], tl.dot(a[0], b[1], tl.dot(a[1], b[0], small)))
