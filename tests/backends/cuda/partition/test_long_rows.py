"""Tiles that one block's registers cannot hold are split over a cluster, or else lie in local memory."""

import numpy as np
import pytest

import tegula
import tegula.language as tl
from tegula.bench.kernels.softmax import softmax_kernel
from tegula.runtime.devices import host_arrays_on, interpreter

on_cuda = pytest.mark.parametrize("backend", ["emulator", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
LONG = 65536


def small_integers(*shape, dtype=np.float32):
    return np.random.default_rng(0).integers(-3, 4, shape).astype(dtype)


def softmax_for(target, columns, dtype=np.float32, **options):
    x = np.zeros(16, dtype)
    return softmax_kernel.for_target(target).compile(x, x.copy(), columns, columns, columns, BLOCK=columns, **options)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_softmax_over_a_long_row_stays_in_registers(dtype):
    compiled = softmax_for("sm_90a", 131072, dtype)
    assert "8 blocks share the tiles" in compiled.explain()
    assert "warps: 8" in compiled.explain()
    assert "load: 16 bytes at a time" in compiled.explain()
    assert compiled.n_spills == 0
    assert "order_cluster" not in compiled.asm["cuda"]


def test_a_row_that_would_have_a_multiprocessor_to_itself_is_split():
    assert "2 blocks share the tiles" in softmax_for("sm_90a", 32768, num_warps=16).explain()


def test_a_loop_over_rows_that_nearly_fill_a_block_keeps_one_block():
    @tegula.jit
    def centre(x, rows):
        columns = tl.arange(0, 16384)
        weights = tl.load(x + columns)
        total = tl.zeros((16384,), tl.float32)
        for row in range(1, rows):
            values = tl.load(x + row * 16384 + columns)
            total += (values - tl.sum(values)) * weights
        tl.store(x + columns, total)

    compiled = centre.for_target("sm_90a").compile(np.zeros(16, np.float32), 8, num_warps=8)
    assert "cluster" not in compiled.asm["cuda"]


def test_a_row_that_one_block_holds_gets_more_warps_and_no_cluster():
    compiled = softmax_for("sm_90a", 16384, num_warps=1)
    assert "warps: 8" in compiled.explain()
    assert "cluster" not in compiled.asm["cuda"]
    assert compiled.n_spills == 0


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_the_code_does_not_grow_with_a_tile_that_must_spill(target):
    compiled = softmax_for(target, 1 << 20)
    assert len(compiled.asm["ptx"].splitlines()) < 8000
    assert target != "sm_80" or "because sm_80 has no clusters" in compiled.explain()


def test_binding_hints_keep_the_warps():
    assert "\n128 threads" in softmax_for("sm_90a", LONG, binding_hints=True).explain()


def test_the_schedule_of_a_long_row_compiles_from_its_text():
    compiled = softmax_for("sm_90a", LONG)
    assert tegula.compile(compiled.asm["scheduled"], "sm_90a").asm["cuda"] == compiled.asm["cuda"]


@pytest.mark.parametrize(
    "backend", ["emulator", "emulator80", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)
@pytest.mark.parametrize("persistent", [False, True])
def test_a_softmax_in_place_over_a_ragged_long_row(backend, persistent):
    x = small_integers(2, 100_000)
    expected = np.exp(x) / np.exp(x).sum(1, keepdims=True, dtype=np.float64)
    softmax_kernel[(2,)](x, x, 100_000, 100_000, 100_000, BLOCK=131072, persistent=persistent)
    np.testing.assert_allclose(x, expected, rtol=1e-5)


@tegula.jit
def statistics(x, sums, places, count, chunks, BLOCK: tl.constexpr):
    total = tl.zeros((), tl.int64)
    for chunk in range(chunks):
        row = tl.load(x + chunk * BLOCK + tl.arange(0, BLOCK))
        total += tl.sum(row.to(tl.int64) << 32)
        if tl.max(row.to(tl.int8)) > 5:
            tl.store(places + chunk, tl.argmax(row, 0))
    tl.store(sums, total)
    tl.store(count, tl.load(count) + 1)


@on_cuda
def test_reductions_of_any_type_in_loops_and_branches_and_scalars_stored_once(backend):
    x = small_integers(3, LONG, dtype=np.int32)
    x[0, [40_000, 60_000]] = 9
    x[2, LONG - 1] = 7
    sums = np.zeros(1, np.int64)
    places = np.full(3, -1, np.int32)
    count = np.zeros(1, np.int32)
    compiled = statistics[(1,)](x, sums, places, count, 3, LONG)
    assert "blocks share the tiles" in compiled.explain()
    assert sums[0] == int(x.sum()) << 32
    assert places.tolist() == [40_000, -1, LONG - 1]
    assert count[0] == 1


@tegula.jit
def centre(x, y, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    places = tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    tile = tl.load(x + places)
    tl.store(y + places, tl.cumsum(tile, 1) - tl.sum(tile, 1)[:, None] - tl.sum(tile, 0)[None, :])


@on_cuda
@pytest.mark.parametrize("shape", [(3, 24576), (512, 128)])
def test_a_tile_is_split_along_its_longest_axis(backend, shape):
    x = small_integers(*shape)
    y = np.zeros_like(x)
    assert "blocks share the tiles" in centre[(1,)](x, y, *shape).explain()
    np.testing.assert_array_equal(y, x.cumsum(1) - x.sum(1, keepdims=True) - x.sum(0))


@tegula.jit
def latest_nonzero(earlier, later):
    return tl.where(later != 0, later, earlier)


@tegula.jit
def through_memory(x, y, BLOCK: tl.constexpr, TWIST: tl.constexpr):
    at = tl.arange(0, BLOCK)
    row = tl.load(x + at)
    if TWIST == "reversed":
        tl.store(x + BLOCK - 1 - at, row)
        row = tl.load(x + at)
    elif TWIST == "sliding":
        for start in range(0, BLOCK // 2, BLOCK // 4):
            tl.store(x + start + at, row + start)
        row = tl.load(x + at)
    elif TWIST == "scan":
        row = tl.cumsum(row, 0)
    elif TWIST == "fill":
        row = tl.associative_scan(row, 0, latest_nonzero)
    elif TWIST == "reverse scan":
        row = tl.cumsum(row, 0, reverse=True)
    elif TWIST == "interleaved":
        even, odd = tl.split(tl.reshape(row, (BLOCK // 2, 2)))
        row = tl.interleave(odd, even) + tl.cat(odd, even)
    elif TWIST == "transposed":
        row = tl.ravel(tl.trans(tl.reshape(row, (2, BLOCK // 2))))
    elif TWIST == "atomics":
        tl.atomic_add(x + BLOCK, tl.sum(row))
        tl.atomic_add(x + at % 1024, row)
    elif TWIST == "ticket":
        row += tl.atomic_add(x + BLOCK, 1.0)
    tl.store(y + at, row)


@on_cuda
@pytest.mark.parametrize(
    ("twist", "remark"),
    [
        ("reversed", "4 blocks share"),
        ("sliding", "blocks share"),
        ("scan", "blocks share"),
        ("fill", "moves values from one block to another"),
        ("reverse scan", "gather: in several rounds"),
        ("interleaved", "moves values from one block to another"),
        ("transposed", "moves values from one block to another"),
        ("atomics", "blocks share"),
        ("ticket", "every block would repeat the atomic"),
    ],
)
def test_a_program_sees_its_own_accesses_in_order_whichever_block_makes_them(backend, twist, remark):
    x = small_integers(2 * LONG)
    y = np.zeros(LONG, np.float32)
    expected = [x.copy(), y.copy()]
    with host_arrays_on(interpreter(None)):
        through_memory[(1,)](*expected, LONG, twist)
    assert remark in through_memory[(1,)](x, y, LONG, twist).explain()
    np.testing.assert_array_equal(x, expected[0])
    np.testing.assert_array_equal(y, expected[1])


@tegula.jit
def product_by_sums(a, b, c):
    m, k = tl.arange(0, 128), tl.arange(0, 32)
    x = tl.load(a + m[:, None] * 32 + k[None, :])
    y = tl.load(b + k[:, None] * 32 + k[None, :])
    tl.store(c + m[:, None] * 32 + k[None, :], tl.sum(x[:, :, None] * y[None, :, :], 1))


@pytest.mark.parametrize(
    "backend", ["emulator", "emulator80", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)
def test_a_large_outer_product_compiles_with_the_default_warps(backend):
    a, b = small_integers(128, 32), small_integers(32, 32)
    c = np.zeros_like(a)
    product_by_sums[(1,)](a, b, c)
    np.testing.assert_array_equal(c, a @ b)


@on_cuda
def test_tiles_in_local_memory_give_the_same_results(backend):
    x = small_integers(LONG)
    y = np.zeros_like(x)
    compiled = through_memory[(1,)](x, y, LONG, "reverse scan", binding_hints=True)
    assert "tiles: in local memory" in compiled.explain()
    np.testing.assert_array_equal(y, x[::-1].cumsum()[::-1])


@tegula.jit
def wide_product(a, b, c, M: tl.constexpr, N: tl.constexpr):
    rows = tl.arange(0, M)[:, None]
    columns = tl.arange(0, N)[None, :]
    inner = tl.arange(0, 16)
    product = tl.dot(tl.load(a + rows * 16 + inner[None, :]), tl.load(b + inner[:, None] * N + columns))
    tl.store(c + rows * N + columns, product)


@on_cuda
@pytest.mark.parametrize(
    ("m", "n", "remark"), [(128, 256, "8 in place of 4, because the sum would not fit"), (512, 640, "in local memory")]
)
def test_a_sum_that_the_hinted_warps_cannot_hold(backend, m, n, remark):
    a = small_integers(m, 16, dtype=np.float16)
    b = small_integers(16, n, dtype=np.float16)
    c = np.zeros((m, n), np.float32)
    assert remark in wide_product[(1,)](a, b, c, m, n).explain()
    np.testing.assert_array_equal(c, a.astype(np.float32) @ b.astype(np.float32))
