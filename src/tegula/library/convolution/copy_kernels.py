# mypy: ignore-errors
# ruff: noqa: RUF005
"""The copies that come before a convolution's product."""

import tegula.language as tl
from tegula.library.planning.kernels import gather, own_corner, scatter, unravel
from tegula.runtime.jit import jit


@jit
def copy_each(sources, copies, source_layouts, layouts, firsts, TILES: tl.constexpr):
    """Fills several copies in one launch. `firsts` has the first program of each, and then the number of programs."""
    for each in tl.static_range(len(sources)):
        if (firsts[each] <= tl.program_id(0)) & (tl.program_id(0) < firsts[each + 1]):
            number = tl.program_id(0) - firsts[each]
            copy_tile(sources[each], copies[each], source_layouts[each], layouts[each], number, *TILES[each])


@jit
def copy_tile(source, copy, source_layout, layout, number, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    rows, columns = layout[0][-2:]
    place = unravel(number, source_layout[0][:-2] + (tl.cdiv(rows, ROWS), tl.cdiv(columns, COLUMNS)))
    corner = place[:-2] + (place[-2] * ROWS, place[-1] * COLUMNS)
    scatter(copy, layout, corner, gather(source, source_layout, corner, ROWS, COLUMNS))


@jit
def join_groups(w, joined, has_nan, w_layout, layout, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Puts the matrices of neighbouring groups on the diagonal of a joined one, and clears `has_nan`."""
    (groups, _, height, width), strides = w_layout
    corner = own_corner(layout[0], ROWS, COLUMNS)
    together = groups // layout[0][0]
    rows = corner[2] + tl.arange(0, ROWS)[:, None]
    columns = corner[3] + tl.arange(0, COLUMNS)[None, :]
    member = rows // height
    w += (corner[0] * together + member) * strides[0] + corner[1] * strides[1]
    w += rows % height * strides[2] + columns % width * strides[3]
    scatter(joined, layout, corner, tl.load(w, (columns // width == member) & (member < together)))
    if has_nan is not None:
        tl.store(has_nan, 0, tl.program_id(0) + tl.program_id(1) == 0)
