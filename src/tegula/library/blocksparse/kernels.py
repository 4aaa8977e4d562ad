# mypy: ignore-errors
# ruff: noqa: RUF005
"""The block-sparse kernels, for every device. sparsity.py describes their tables.

Dense arrays are [batch, heads, rows, columns], and sparse ones [batch, blocks, BLOCK, BLOCK]. A table's entry is only
ever a coordinate of a descriptor, so on Hopper a producer reads the table and TMA fetches the tiles.
"""

import tegula.language as tl
from tegula.library.planning.kernels import broadcast, read, tiles, write
from tegula.runtime.jit import jit


@jit
def product_with_sparse(
    sparse, dense, c, tasks, entries, sparse_layout, dense_layout, c_layout,
    BLOCK: tl.constexpr, STRIP: tl.constexpr, BLOCK_K: tl.constexpr,
    SUM: tl.constexpr, PRECISION: tl.constexpr, SPARSE_FIRST: tl.constexpr,
):  # fmt: skip
    """c = sparse dense, or dense sparse, on a grid of (tasks, batches). A task is a line times a strip of `dense`."""
    order: tl.constexpr = 1 if SPARSE_FIRST else -1  # of every pair below
    batch = tl.program_id(1)
    head, strip, line, first, last = record(tasks, tl.program_id(0), 5)
    sparse_tiles = tiles(sparse, sparse_layout, *(BLOCK, BLOCK_K)[::order])
    dense_tiles = tiles(dense, dense_layout, *(BLOCK_K, STRIP)[::order])
    total = tl.zeros((BLOCK, STRIP)[::order], SUM)
    steps: tl.constexpr = BLOCK // BLOCK_K
    for step in range((last - first) * steps):
        index, place = record(entries, first + step // steps, 2)
        depth = step % steps * BLOCK_K
        in_sparse = broadcast((batch, index), sparse_layout[0]) + (0, depth)[::order]
        in_dense = broadcast((batch, head), dense_layout[0])
        in_dense += (place * BLOCK + depth, strip * STRIP)[::order]
        a, b = (read(sparse_tiles, in_sparse), read(dense_tiles, in_dense))[::order]
        total = tl.dot(a, b, total, PRECISION, out_dtype=SUM)
    strip = tl.minimum(tl.maximum(strip, 0), c_layout[0][2:][::order][1] // STRIP)
    corner = (batch, tl.maximum(head, 0)) + (line * BLOCK, strip * STRIP)[::order]
    write(tiles(c, c_layout, *total.shape), corner, total)


@jit
def sampled_product(
    a, b, c, groups, a_layout, b_layout, c_layout,
    BLOCK: tl.constexpr, BLOCK_K: tl.constexpr, GROUP: tl.constexpr, SUM: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """c = the stored blocks of a b, on a grid of (groups, batches).

    A group's blocks lie in one row. They share their tiles of a, and those of b go side by side into one wide dot.
    """
    group = groups + tl.program_id(0) * (2 + 2 * GROUP)
    head, row, *columns = record(group, 0, 2 + GROUP)
    batch = tl.program_id(1)
    in_a = broadcast((batch, head), a_layout[0])
    in_b = broadcast((batch, head), b_layout[0])
    a_tiles = tiles(a, a_layout, BLOCK, BLOCK_K)
    b_tiles = tiles(b, b_layout, BLOCK_K, BLOCK)
    total = tl.zeros((BLOCK, GROUP * BLOCK), SUM)
    for step in range(tl.cdiv(a_layout[0][-1], BLOCK_K)):
        depth = step * BLOCK_K
        shared = read(a_tiles, in_a + (row * BLOCK, depth))
        wide = b_tiles.load(in_b + (depth, columns[0] * BLOCK))
        for each in tl.static_range(1, GROUP):
            wide = tl.cat(wide, b_tiles.load(in_b + (depth, columns[each] * BLOCK)), dim=-1)
        total = tl.dot(shared, wide.reshape(BLOCK_K, GROUP * BLOCK), total, PRECISION, out_dtype=SUM)
    if GROUP == 1:
        write(tiles(c, c_layout, BLOCK, BLOCK), (batch, tl.maximum(tl.load(group + 3), 0), 0, 0), total)
    else:
        strides = c_layout[1]
        indices = tl.load(group + 2 + GROUP + tl.arange(0, GROUP))[None, :, None]
        within = tl.arange(0, BLOCK)
        c += batch * strides[0] + within[:, None, None] * strides[2] + within[None, None, :] * strides[3]
        tl.store(c + indices * strides[1], total.to(c.dtype.element_ty).reshape(BLOCK, GROUP, BLOCK), indices >= 0)


@jit
def record(table, number, WIDTH: tl.constexpr):
    fields = ()
    for field in tl.static_range(WIDTH):
        fields += (tl.load(table + number * WIDTH + field),)
    return fields


# The softmax. A tile is [CHUNK, ROWS, BLOCK]: some rows of that many blocks of a line. A line's first chunk stays in
# registers, so only what a line has beyond one chunk is read twice.


@jit
def softmax(
    x, y, lines, entries, x_strides, y_strides, scale: tl.float64,
    BLOCK: tl.constexpr, ROWS: tl.constexpr, CHUNK: tl.constexpr, SUM: tl.constexpr, CAUSAL: tl.constexpr,
):  # fmt: skip
    """y = the softmax of scale x along each row, on a grid of (rows / ROWS, batches)."""
    line, first, last, rows = own_rows(lines, BLOCK, ROWS)
    scoring = x, x_strides, entries, line, last, rows, scale.to(SUM)
    held = scores(*scoring, first, BLOCK, CHUNK, CAUSAL)
    # A finite floor keeps a row of nothing but minus infinity from subtracting infinities.
    floor: tl.constexpr = -1.7976931348623157e308 if tl.float64 == SUM else -3.4028234663852886e38
    peak = held_peak = tl.maximum(row_max(held), tl.full((), floor, SUM))
    held = tl.exp(held - held_peak)
    total = row_sum(held)
    for start in range(first + CHUNK, last, CHUNK):
        further = scores(*scoring, start, BLOCK, CHUNK, CAUSAL)
        higher = tl.maximum(peak, row_max(further))
        total = total * tl.exp(peak - higher) + row_sum(tl.exp(further - higher))
        peak = higher
    share = tl.where(total == 0, 0, 1 / total)
    store_chunk(y, y_strides, first, last, rows, held * (tl.exp(held_peak - peak) * share))
    for start in range(first + CHUNK, last, CHUNK):
        further = scores(*scoring, start, BLOCK, CHUNK, CAUSAL)
        store_chunk(y, y_strides, start, last, rows, tl.exp(further - peak) * share)


@jit
def softmax_gradient(
    y, dy, dx, lines, y_strides, dy_strides, dx_strides, scale: tl.float64,
    BLOCK: tl.constexpr, ROWS: tl.constexpr, CHUNK: tl.constexpr, SUM: tl.constexpr,
):  # fmt: skip
    """dx = scale y (dy - the row's sum of y dy). What the softmax masked has y = 0, and needs no mask here."""
    _, first, last, rows = own_rows(lines, BLOCK, ROWS)
    weights = load_chunk(y, y_strides, first, last, rows, BLOCK, CHUNK).to(SUM)
    slopes = load_chunk(dy, dy_strides, first, last, rows, BLOCK, CHUNK).to(SUM)
    mean = row_sum(weights * slopes)
    for start in range(first + CHUNK, last, CHUNK):
        further = load_chunk(y, y_strides, start, last, rows, BLOCK, CHUNK).to(SUM)
        mean += row_sum(further * load_chunk(dy, dy_strides, start, last, rows, BLOCK, CHUNK).to(SUM))
    store_chunk(dx, dx_strides, first, last, rows, scale.to(SUM) * weights * (slopes - mean))
    for start in range(first + CHUNK, last, CHUNK):
        further = scale.to(SUM) * load_chunk(y, y_strides, start, last, rows, BLOCK, CHUNK).to(SUM)
        further *= load_chunk(dy, dy_strides, start, last, rows, BLOCK, CHUNK).to(SUM) - mean
        store_chunk(dx, dx_strides, start, last, rows, further)


@jit
def row_sums(
    x, sums, lines, x_strides, sums_strides, scale: tl.float64,
    BLOCK: tl.constexpr, ROWS: tl.constexpr, CHUNK: tl.constexpr, SUM: tl.constexpr,
):  # fmt: skip
    """Each element becomes scale times the sum of its row."""
    _, first, last, rows = own_rows(lines, BLOCK, ROWS)
    total = tl.zeros((CHUNK, ROWS, BLOCK), SUM)
    for start in range(first, last, CHUNK):
        total += load_chunk(x, x_strides, start, last, rows, BLOCK, CHUNK).to(SUM)
    total = tl.broadcast_to(scale.to(SUM) * row_sum(total), total.shape)
    for start in range(first, last, CHUNK):
        store_chunk(sums, sums_strides, start, last, rows, total)


@jit
def own_rows(lines, BLOCK: tl.constexpr, ROWS: tl.constexpr):
    parts: tl.constexpr = BLOCK // ROWS
    rows = tl.program_id(0) % parts * ROWS + tl.arange(0, ROWS)[None, :, None]
    return record(lines, tl.program_id(0) // parts, 3) + (rows,)


@jit
def scores(
    x, strides, entries, line, last, rows, scale, start, BLOCK: tl.constexpr, CHUNK: tl.constexpr, CAUSAL: tl.constexpr
):
    """A chunk, scaled, with minus infinity past the line's end and, if CAUSAL, above the diagonal."""
    blocks = start + tl.arange(0, CHUNK)[:, None, None]
    seen = blocks < last
    if CAUSAL:
        ahead = (tl.load(entries + 2 * blocks + 1, seen) - line) * BLOCK
        seen = seen & (ahead + tl.arange(0, BLOCK)[None, None, :] <= rows)
    return tl.where(
        seen, load_chunk(x, strides, start, last, rows, BLOCK, CHUNK).to(scale.dtype) * scale, -float("inf")
    )


@jit
def chunk_pointers(array, strides, start, last, rows, BLOCK: tl.constexpr, CHUNK: tl.constexpr):
    blocks = start + tl.arange(0, CHUNK)[:, None, None]
    columns = tl.arange(0, BLOCK)[None, None, :]
    array += tl.program_id(1) * strides[0]
    return array + blocks * strides[1] + rows * strides[2] + columns * strides[3], blocks < last


@jit
def load_chunk(array, strides, start, last, rows, BLOCK: tl.constexpr, CHUNK: tl.constexpr):
    return tl.load(*chunk_pointers(array, strides, start, last, rows, BLOCK, CHUNK))


@jit
def store_chunk(array, strides, start, last, rows, chunk):
    pointers, inside = chunk_pointers(array, strides, start, last, rows, chunk.shape[2], chunk.shape[0])
    tl.store(pointers, chunk, inside)


@jit
def row_max(chunk):
    return tl.max(tl.max(chunk, 0, keep_dims=True), 2, keep_dims=True)


@jit
def row_sum(chunk):
    return tl.sum(tl.sum(chunk, 0, keep_dims=True), 2, keep_dims=True)
