"""Where a loop's products keep their factors and sums, and when they are issued."""

import ml_dtypes
import numpy as np
import pytest

import tegula
import tegula.language as tl
from tegula.bench.kernels import mxfp4_matmul
from tests.backends.cuda.schedule import test_loops
from tests.backends.cuda.schedule.test_loops import integers, remarks, square, times

pytestmark = test_loops.pytestmark


def test_independent_products_are_issued_together(backend):
    @tegula.jit
    def kernel(a, b, c, steps):
        total = tl.zeros((64, 64), tl.float32)
        for step in range(steps):
            x, y = tl.load(square(a + step * 4096, 64, 64)), tl.load(square(b + step * 4096, 64, 64))
            gate = tl.where(tl.dot(x, y) > 0, 1.0, 0.0)
            total = tl.dot((gate * tl.dot(y, x)).to(tl.float16), x, total)
        tl.store(square(c, 64, 64), total)

    a, b, c = integers(4, 64, 64), integers(5, 64, 64)[:4], np.zeros((64, 64), np.float32)
    compiled = kernel[(1,)](a, b, c, 4)
    remarks(compiled, "by a producer")
    assert "wgmma_wait<1>" in compiled.asm["cuda"]
    np.testing.assert_array_equal(c, times((times(a, b) > 0) * times(b, a), a).sum(0))


@pytest.mark.parametrize("turned", [False, True])
def test_a_factor_that_is_scaled_on_its_way_from_the_ring_stays_in_registers(backend, turned):
    @tegula.jit
    def kernel(a, b, c, scales, steps, TURNED: tl.constexpr):
        total = tl.zeros((64, 64), tl.float32)
        for step in range(steps):
            x = tl.load(square(a + step * 4096, 64, 64))
            x = (tl.trans(x) if TURNED else x) * tl.load(scales + step * 64 + tl.arange(0, 64))[None, :]
            total = tl.dot(x.to(tl.float16), tl.load(square(b + step * 4096, 64, 64)), total)
        tl.store(square(c, 64, 64), total)

    a, b, c = integers(4, 64, 64), integers(5, 64, 64)[:4], np.zeros((64, 64), np.float32)
    scales = integers(4, 1, 64, dtype=np.float32)
    compiled = kernel[(1,)](a, b, c, scales, 4, turned)
    remarks(compiled, "with A from registers")
    assert "= stage" not in compiled.asm["scheduled"]
    np.testing.assert_array_equal(c, times((a.transpose(0, 2, 1) if turned else a) * scales, b).sum(0))


@pytest.mark.parametrize("turned", [False, True])
def test_a_second_factor_that_is_widened_from_bytes_goes_first(backend, turned):
    @tegula.jit
    def kernel(a, b, c, steps, TURNED: tl.constexpr):
        total = tl.zeros((64, 64), tl.float32)
        for step in range(steps):
            y = tl.load(square(b + step * 4096, 64, 64)).to(tl.float16)
            total = tl.dot(tl.load(square(a + step * 4096, 64, 64)), tl.trans(y) if TURNED else y, total)
        tl.store(square(c, 64, 64), total)

    a, b, c = integers(5, 64, 64), integers(6, 64, 64, dtype=np.int8)[:5], np.zeros((64, 64), np.float32)
    compiled = kernel[(1,)](a, b, c, 5, turned)
    remarks(compiled, "the second then stays in registers")
    assert "= stage" not in compiled.asm["scheduled"]
    np.testing.assert_array_equal(c, times(a, b.transpose(0, 2, 1) if turned else b).sum(0))


@pytest.mark.parametrize(("rows", "warps", "depth"), [(16, 4, 512), (16, 4, 640), (48, 8, 512)])
def test_mxfp4_weights_are_decoded_in_the_registers_that_multiply_them(backend, rows, warps, depth):
    random = np.random.default_rng(0)
    codes = random.integers(16, size=(16 * warps, depth), dtype=np.uint8)
    exponents = random.integers(126, 129, (16 * warps, depth // 32), dtype=np.uint8)
    x = integers(rows, depth, dtype=ml_dtypes.bfloat16)
    out = np.zeros((rows, len(codes)), np.float32)
    config = {"BLOCK_M": rows, "BLOCK_N": len(codes), "BLOCK_K": 128, "num_warps": warps}
    compiled = mxfp4_matmul.mxfp4_matmul(x, codes[:, ::2] | codes[:, 1::2] << 4, exponents, out, config)
    remarks(compiled, "the second then stays in registers")
    assert "= stage" not in compiled.asm["scheduled"] and "upper_half(" in compiled.asm["cuda"]
    weights = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32) * 2.0 ** (exponents.repeat(32, 1) - 127.0)
    np.testing.assert_array_equal(out, times(x, weights.T))


def test_a_lasting_factor_keeps_its_stage_until_the_products_in_flight_are_done(backend):
    @tegula.jit
    def kernel(a, b, c, steps):
        x, total = tl.load(square(a + tl.program_id(0) * 4096, 64, 64)), tl.zeros((64, 64), tl.float32)
        for step in range(steps):
            total = tl.dot(x, tl.load(square(b + step * 4096, 64, 64)), total)
        tl.store(square(c + tl.program_id(0) * 4096, 64, 64), total)

    a, b, c = integers(20, 64, 64), integers(3, 64, 64), np.zeros((20, 64, 64), np.float32)
    compiled = kernel[(20,)](a, b, c, 3, persistent=True)
    remarks(compiled, "TMA into shared memory, by a producer")
    after_loop = compiled.asm["scheduled"].rpartition("in_flight")[2]
    assert after_loop.index("pending=0") < after_loop.index("release %ring ")
    np.testing.assert_array_equal(c, times(a, b.sum(0)))


def test_two_held_factors_that_pass_through_the_same_shared_memory_stay_apart(backend):
    @tegula.jit
    def kernel(q, k, c, steps):
        if tl.program_id(0) == 0:
            rows = tl.arange(0, 128)[:, None] * 3 % 128 * 64 + tl.arange(0, 64)[None, :]  # no box for TMA
            x, y = tl.load(q + rows), tl.load(q + 8192 + rows)
            total = tl.zeros((128, 64), tl.float32)
            for step in range(steps):
                keys = tl.load(square(k + step * 4096, 64, 64))
                gates = tl.where(tl.dot(x, tl.trans(keys)) > tl.dot(y, tl.trans(keys)), 1.0, 0.0)
                total = tl.dot(gates.to(tl.float16), keys, total)
            tl.store(square(c, 128, 64), total)

    q, k, c = integers(2, 128, 64), integers(3, 64, 64), np.zeros((128, 64), np.float32)
    remarks(kernel[(1,)](q, k, c, 3, num_warps=8), "held in registers")
    x, y = q[:, np.arange(128) * 3 % 128]
    np.testing.assert_array_equal(c, sum(times(times(x, keys.T) > times(y, keys.T), keys) for keys in k))


def test_a_sum_that_grows_in_place_changes_threads_anew(backend):
    @tegula.jit
    def kernel(a, c):
        x = tl.load(square(a, 64, 64))
        first = tl.dot(x, x)
        tl.store(square(c, 64, 64), tl.trans(first) + first)
        second = tl.dot(x, tl.trans(x), first)
        tl.store(square(c + 4096, 64, 64), tl.trans(second) + second)

    a, c = integers(64, 64), np.zeros((2, 64, 64), np.float32)
    kernel[(1,)](a, c)
    sums = np.array([times(a, a), times(a, a) + times(a, a.T)])
    np.testing.assert_array_equal(c, sums + sums.transpose(0, 2, 1))


def test_products_of_a_factor_from_before_the_loop_are_not_serialized(backend):
    @tegula.jit
    def kernel(a, b, c, steps):
        left = tl.make_tensor_descriptor(a, [128, 64], [64, 1], [128, 64]).load([tl.program_id(0) * 128, 0])
        right = tl.make_tensor_descriptor(b, [128, 128], [128, 1], [64, 128])
        total = tl.zeros((128, 128), tl.float32)
        for step in range(steps):
            total = tl.dot(left, right.load([step * 64, 0]), total)
        tl.store(square(c, 128, 128), total.to(tl.float16))

    a, b, c = integers(128, 64), integers(128, 128), np.zeros((128, 128), np.float16)
    remarks(kernel[(1,)](a, b, c, 2, num_warps=8), "dot: wgmma")
    np.testing.assert_array_equal(c, times(a, b[:64]) + times(a, b[64:]))


@pytest.mark.parametrize("width", [128, 256])
def test_a_scaled_product_has_the_registers_for_its_total(backend, width):
    @tegula.jit
    def kernel(a, b, c, scales, steps, WIDTH: tl.constexpr):
        total = tl.zeros((128, WIDTH), tl.float32)
        for step in range(steps):
            x = tl.load(square(a + step * 128 * 64, 128, 64))
            y = tl.load(square(b + step * WIDTH * 64, WIDTH, 64))
            total += tl.dot(x, y.T) * tl.load(scales + step * 128 + tl.arange(0, 128))[:, None] * tl.load(scales + step)
        tl.store(square(c, 128, WIDTH), total)

    a, b = (integers(3, rows, 64, dtype=ml_dtypes.float8_e4m3fn) for rows in (128, width))
    c, scales = np.zeros((128, width), np.float32), integers(3, 128, 1, dtype=np.float32)
    compiled = kernel[(1,)](a, b, c, scales, 3, width, num_warps=8)
    remarks(compiled, "by a producer", " 0 bytes spilled")
    assert "setmaxnreg" in compiled.asm["cuda"]
    assert ("scaled and added in pieces" in compiled.explain()) == (width == 256)
    np.testing.assert_array_equal(c, (times(a, b.transpose(0, 2, 1)) * scales * scales[0, :3, :, None]).sum(0))
