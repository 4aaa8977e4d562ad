"""What makes reductions and scans fast, and that those ways give the right results."""

import numpy as np
import pytest

import tegula
import tegula.language as tl
from tests.language.tiles import Record, assert_equal, bf16, named, positions, record, small_integers


def counts(kernel, *arguments, **options):
    """The shuffles, `redux` and barriers of a kernel with no loop."""
    ptx = kernel.for_target("sm_90a").compile(*arguments, **options).asm["ptx"]
    return tuple(ptx.count(instruction) for instruction in ("shfl.sync", "redux.sync", "bar.sync"))


def aligned(*shape, dtype=np.float32):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = np.zeros(size + 16, np.uint8)
    return memory[-memory.ctypes.data % 16 :][:size].view(dtype).reshape(shape)


@tegula.jit
def both(total, product, other_total, other_product):
    return total + other_total, product * other_product


@tegula.jit
def statistics(source, out):
    x = tl.load(source + tl.arange(0, 1024))
    mean = tl.sum(x) / 1024
    squares = tl.sum(x * x) / 1024
    total, product = tl.reduce((x, tl.where(x < 0, -1.0, 1.0)), 0, both)
    tl.store(out + tl.arange(0, 1024), (x - mean) * product + squares + total)


def test_independent_reductions_and_the_parts_of_a_tuple_share_one_barrier():
    assert counts(statistics, aligned(1024), aligned(1024))[2] == 1


def test_reductions_that_share_a_barrier_keep_their_own_results(backend):
    x, out = small_integers(1024), np.zeros(1024, np.float32)
    statistics[(1,)](x, out)
    assert_equal(out, (x - x.mean()) * (-1) ** (x < 0).sum() + (x * x).mean() + x.sum())


@tegula.jit
def row_sums(source, out, SHAPE: tl.constexpr, AGAIN: tl.constexpr):
    x = tl.load(source + positions(SHAPE))
    if AGAIN:
        tl.store(out + positions(SHAPE), x - tl.sum(x, 1, keep_dims=True))
    else:
        tl.store(out + tl.arange(0, SHAPE[0]), tl.sum(x, 1))


@pytest.mark.parametrize(("again", "shuffles"), [(False, 4 + 2 + 1 + 1 + 1), (True, 4 + 2 + 1 + 1 + 1 + 8)])
def test_a_thread_with_many_rows_halves_them_as_it_shuffles(again, shuffles):
    assert counts(row_sums, aligned(32, 128), aligned(32, 128), (32, 128), again) == (shuffles, 0, 0)


@tegula.jit
def of_floats(source, out, SHAPE: tl.constexpr):
    x = tl.load(source + positions(SHAPE))
    for axis in tl.static_range(2):
        total, product = tl.reduce((x, tl.where(x < 0, -1.0, 1.0)), axis, both)
        record(out, (tl.sum(x, axis), total, product, x - tl.sum(x, axis, keep_dims=True), tl.max(x - 9, axis)))
        out += 4 * total.numel + x.numel


@pytest.mark.parametrize("case", [((32, 128), 4), ((24, 512), 4), ((64, 16), 2), ((4, 2048), 16)], ids=named)
def test_halving_keeps_each_row_apart(backend, case):
    shape, warps = case
    x, expected = aligned(*shape), []
    x[...] = small_integers(*shape)
    for axis in range(2):
        signs = np.where(x < 0, -1, 1).prod(axis).astype(np.float32)
        expected += [x.sum(axis), x.sum(axis), signs, x - x.sum(axis, keepdims=True), x.max(axis) - 9]
    expected = Record(expected)
    of_floats[(1,)](x, expected.out, shape, num_warps=warps)
    expected.check()


@tegula.jit
def extremes(source, out, N: tl.constexpr):
    x = tl.load(source + tl.program_id(0) * N + tl.arange(0, N))
    tl.store(out + tl.program_id(0) * 2, tl.max(x))
    tl.store(out + tl.program_id(0) * 2 + 1, tl.min(x))


@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.uint32])
def test_extremes_across_a_warp_take_one_instruction(dtype):
    assert counts(extremes, aligned(512, dtype=dtype), aligned(2, dtype=dtype), 512)[:2] == (0, 2)


@pytest.mark.parametrize("side", [512, 500])
def test_extremes_of_floats_ignore_nan_and_order_negative_numbers(backend, side):
    x = np.random.default_rng(0).standard_normal((6, side)).astype(np.float32)
    x[1] = -np.abs(x[1])
    x[2, ::2], x[2, 1::4] = np.nan, -np.nan
    x[3] = np.nan
    x[4, :-1], x[4, -1] = np.nan, -np.inf
    x[5, :-1], x[5, -1] = np.nan, np.inf
    out = np.zeros((6, 2), np.float32)
    extremes[(6,)](x, out, side, num_warps=8)
    assert_equal(out, np.stack([np.fmax.reduce(x, 1), np.fmin.reduce(x, 1)], 1))


def test_a_sum_of_short_floats_is_rounded_once():
    ptx = row_sums.for_target("sm_90a").compile(aligned(4, 256, dtype=bf16), aligned(4, dtype=bf16), (4, 256), False)
    assert ptx.asm["ptx"].count("cvt.rn.bf16") == 1


@tegula.jit
def column_sums(source, out):
    tl.store(out + positions((64, 32)), tl.cumsum(tl.load(source + positions((64, 32))), 0))


def test_a_scan_down_columns_finds_its_rows_in_registers():
    # Each of a thread's 4 columns takes 2 steps across 4 lanes, and two to pass on its sums.
    shuffles, _, barriers = counts(column_sums, aligned(64, 32), aligned(64, 32))
    assert (shuffles, barriers) == (4 * 4, 1)


@tegula.jit
def product_then_maximum(a, b, out, depth, AXIS: tl.constexpr):
    m, n, k = tl.arange(0, 256), tl.arange(0, 128), tl.arange(0, 32)
    total = tl.zeros((256, 128), tl.float32)
    for done in range(0, depth, 32):
        x = tl.load(a + m[:, None] * depth + done + k[None, :])
        total = tl.dot(x, tl.load(b + n[None, :] * depth + done + k[:, None]), total)
    tl.store(out + tl.arange(0, total.shape[1 - AXIS]), tl.max(total, AXIS))


@pytest.mark.parametrize("axis", [0, 1])
def test_a_products_operands_are_exchanged_only_if_its_reduction_stays_within_warps(axis):
    arrays = aligned(256, 64, dtype=bf16), aligned(128, 64, dtype=bf16), aligned(256)
    explanation = product_then_maximum.for_target("sm_90a").compile(*arrays, 64, axis, num_warps=8).explain()
    assert ("exchanged" in explanation) == (axis == 0)
    assert "reduction: shuffles\n" in explanation


@tegula.jit
def sums_along(source, out, SHAPE: tl.constexpr, AXIS: tl.constexpr):
    tl.store(out + tl.arange(0, SHAPE[1 - AXIS]), tl.sum(tl.load(source + positions(SHAPE)), AXIS))


@pytest.mark.parametrize(("shape", "axis"), [((64, 64), 0), ((2, 256), 0), ((4, 1024), 1)])
def test_warps_divide_the_axis_that_is_not_reduced(shape, axis):
    compiled = sums_along.for_target("sm_90a").compile(aligned(*shape), aligned(1024), shape, axis)
    assert "shared memory\n" not in compiled.explain()
    assert "load: 16 bytes at a time" in compiled.explain()


@pytest.mark.parametrize(("shape", "axis"), [((64, 64), 0), ((2, 256), 0), ((4, 1024), 1)])
def test_sums_within_warps_are_right(backend, shape, axis):
    x, out = aligned(*shape), aligned(shape[1 - axis])
    x[...] = small_integers(*shape)
    sums_along[(1,)](x, out, shape, axis)
    assert_equal(out, x.sum(axis))


@tegula.jit
def recurrence(keys, values, out, steps):
    i, state = tl.arange(0, 64), tl.zeros((64, 64), tl.float32)
    for step in range(steps):
        key = tl.load(keys + step * 64 + i)
        state += key[:, None] * tl.load(values + step * 64 + i)[None, :]
        tl.store(out + step * 64 + i, tl.sum(state * key[:, None], 0))


def test_the_vectors_around_a_reduced_state_follow_its_layout(backend):
    keys, values, out = (aligned(3, 64) for _ in range(3))
    keys[...], values[...] = small_integers(2, 3, 64)
    recurrence[(1,)](keys, values, out, 3)
    states = np.cumsum(keys[:, :, None] * values[:, None, :], 0)
    assert_equal(out, (states * keys[:, :, None]).sum(1))
    assert counts(recurrence, keys, values, out, 3)[2] == 0


@tegula.jit
def place_of_largest(source, out):
    tl.store(out, tl.argmax(tl.load(source + tl.arange(0, 1024)), 0))


def test_an_argmax_needs_no_shuffle():
    assert counts(place_of_largest, aligned(1024), aligned(1, dtype=np.int32)) == (0, 2, 2)


@tegula.jit
def accumulated(source, out, steps, SHAPE: tl.constexpr, AXIS: tl.constexpr, WATCHED: tl.constexpr):
    total = tl.sum(tl.load(source + positions(SHAPE)), AXIS)
    largest = total
    for step in range(1, steps):
        x = tl.load(source + step * SHAPE[0] * SHAPE[-1] + positions(SHAPE))
        total += tl.sum(x, AXIS)
        largest = tl.maximum(tl.max(x - 99, AXIS), largest + total * 0 if WATCHED else largest)
    record(out, (total, largest))


@pytest.mark.parametrize("steps", [1, 4])
@pytest.mark.parametrize("case", [((2, 1024), 1), ((6, 100), 1), ((32, 128), 0), ((16, 16), None)], ids=named)
def test_a_reduction_that_a_loop_accumulates_is_whole_after_it(backend, case, steps):
    shape, axis = case
    x = aligned(4, *shape)
    x[...] = small_integers(4, *shape) - 3
    largest = np.max([x[0].sum(axis), *((each - 99).max(axis) for each in x[1:steps])], 0)
    expected = Record([x[:steps].sum(0).sum(axis), largest])
    accumulated[(1,)](x, expected.out, steps, shape, axis, False)
    expected.check()


@pytest.mark.parametrize("watched", [False, True])
def test_a_loop_finishes_only_the_reductions_that_it_reads(watched):
    compiled = accumulated.for_target("sm_90a").compile(aligned(4, 2048), aligned(4), 4, (2, 1024), 1, watched)
    assert compiled.explain().count("within each thread until the loop ends") == (0 if watched else 2)


@tegula.jit
def running_sums(source, out, SHAPE: tl.constexpr):
    tl.store(out + positions(SHAPE), tl.cumsum(tl.load(source + positions(SHAPE)), 1))


@pytest.mark.parametrize("case", [((1, 4096), 8), ((2, 2048), 16), ((3, 2000), 4)], ids=named)
def test_lanes_share_the_scan_of_many_warps_totals(backend, case):
    shape, warps = case
    x, out = aligned(*shape), aligned(*shape)
    x[...] = small_integers(*shape)
    options = {"num_warps": warps, "binding_hints": True}
    running_sums[(1,)](x, out, shape, **options)
    assert_equal(out, x.cumsum(1))
    ptx = running_sums.for_target("sm_90a").compile(x, out, shape, **options).asm["ptx"]
    assert ptx.count("ld.shared") <= shape[0]


@tegula.jit
def inner_product(a, b, out):
    i = tl.arange(0, 32)
    tl.store(out + i, tl.sum(tl.load(a + i) * tl.load(b + i)) + tl.zeros((32,), tl.float32))


def test_all_lanes_get_the_same_bits_of_a_sum_of_products(backend):
    a, b = np.random.default_rng(0).standard_normal((2, 64, 32)).astype(np.float32)
    out = np.zeros(32, np.float32)
    for row in range(64):
        inner_product[(1,)](a[row], b[row], out)
        assert_equal(out, np.full(32, out[0]))
    # ptxas may fuse an addition unless it names its rounding.
    assert inner_product.for_target("sm_90a").compile(a[0], b[0], out).asm["ptx"].count("add.rn.f32") == 5
