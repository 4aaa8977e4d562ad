"""How results leave a block: in parts, from each warpgroup, during the next program, and coalesced if unaligned."""

import numpy as np
import pytest

import tegula
import tegula.language as tl
from tests.library.arrays import exact, small_integers

pytestmark = pytest.mark.parametrize("backend", ["emulator", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
WIDTH = 384


@tegula.jit(do_not_specialize=["k"])
def strips(a, b, outs, m, k, M: tl.constexpr, N: tl.constexpr):
    """Program i takes (k + i) % 7 steps, so that any number of parts is left when the next one's loop ends."""
    program, total = tl.program_id(0), tl.zeros((M, N), tl.float32)
    left = tl.make_tensor_descriptor(a, [m, 384], [384, 1], [M, 64])
    right = tl.make_tensor_descriptor(b, [384, N], [384, 1], [64, N])
    for step in range((k + program) % 7):
        total = tl.dot(left.load([program * M, step * 64]), right.load([step * 64, 0]), total)
    out = tl.make_tensor_descriptor(outs[program % 3 % 2], [m, N], [384, 1], [M, N])
    out.store([program * M, 0], total.to(out.dtype))


@pytest.mark.parametrize(
    ("tile", "options", "dtype", "remark"),
    [
        ((128, 256), {"num_warps": 8}, np.float16, "4 of the parts leave"),
        ((208, 384), {"num_warps": 8, "num_ctas": 2}, np.float16, "3 of the parts leave"),
        ((64, 64), {"num_warps": 4}, np.float32, "2 of the parts leave"),
    ],
)
def test_a_store_that_outlives_its_program_arrives_whole(backend, tile, options, dtype, remark):
    (rows, columns), programs, chance = tile, 2 * backend.device.processors + 1, np.random.default_rng(0)
    a, b = (chance.integers(-2, 3, (height, WIDTH)).astype(np.float16) for height in (programs * rows - 5, WIDTH))
    outs, expected = np.full((2, 2, len(a), WIDTH), 7, dtype)
    compiled = strips[(programs,)](a, b, tuple(outs), len(a), 3, *tile, num_stages=4, persistent=True, **options)
    for program in range(programs):
        own, depth = slice(program * rows, (program + 1) * rows), (3 + program) % 7 * 64
        expected[program % 3 % 2, own, :columns] = a[own, :depth].astype(np.float32) @ b[:depth, :columns]
    np.testing.assert_array_equal(outs, expected)
    assert remark in compiled.explain()


def test_a_store_that_cannot_take_vectors_is_coalesced(backend):
    @tegula.jit
    def unpad(source, out, n):
        rows, columns = tl.arange(0, 4)[:, None], tl.arange(0, 1024)
        tl.store(out + rows * n + columns, tl.load(source + rows * 1024 + columns), columns < n)

    source, out = np.arange(4096, dtype=np.int16).reshape(4, -1), np.zeros((4, 1001), np.int16)
    explanation = unpad[(1,)](source, out, 1001).explain()
    np.testing.assert_array_equal(out, source[:, :1001])
    assert "load: 16 bytes" in explanation and "changes threads through shared memory" in explanation


def test_a_product_is_not_exchanged_where_its_epilogue_would_not_fit(backend):
    @tegula.jit
    def halves(a, b, left, right):
        rows, inner = tl.arange(0, 256)[:, None], tl.arange(0, 16)
        x, y = tl.load(a + rows * 16 + inner), tl.load(b + inner[:, None] * 128 + tl.arange(0, 128))
        first, second = tl.split(tl.dot(x, y).to(tl.float64).reshape(256, 2, 64).permute(0, 2, 1))
        tl.store(left + rows * 64 + tl.arange(0, 64), first)
        tl.store(right + rows * 64 + tl.arange(0, 64), second)

    a, b = small_integers(256, 16, dtype=np.float16), small_integers(16, 128, dtype=np.float16)
    left, right = np.zeros((2, 256, 64))
    halves[(1,)](a, b, left, right, num_warps=8)
    np.testing.assert_array_equal(np.hstack([left, right]), exact(a, b))


@pytest.mark.parametrize("persistent", [False, True])
def test_tma_stores_rows_whose_ends_are_loaded_and_no_others(backend, persistent):
    @tegula.jit
    def kernel(a, b, c, spans, width, steps):
        begin = tl.load(spans + 2 * tl.program_id(0))
        end = tl.load(spans + 2 * tl.program_id(0) + 1)
        left = tl.make_tensor_descriptor(a, [1, 400, 64], [0, 64, 1], [1, 128, 64]).load([0, begin, 0])
        right = tl.make_tensor_descriptor(b, [128, 128], [128, 1], [64, 128])
        total = tl.zeros((128, 128), tl.float32)
        for step in range(steps):
            total = tl.dot(left.reshape(128, 64), right.load([step * 64, 0]), total)
        rows = tl.arange(0, 128)[:, None]
        columns = tl.arange(0, 128)[None, :]
        tl.store(c + (begin + rows) * 128 + columns, total.to(tl.float16), (rows < end - begin) & (columns < width))

    a = small_integers(400, 64, dtype=np.float16)
    b = small_integers(128, 128, dtype=np.float16)
    spans = np.array([(0, 1), (2, 2), (9, 3), (5, 70), (71, 199), (200, 263), (399, 400)], np.int32)
    c, expected = np.full((2, 400, 128), 7, np.float16)
    explanation = kernel[(len(spans),)](a, b, c, spans, 80, 2, num_warps=8, persistent=persistent).explain()
    assert "store: TMA" in explanation
    assert "load: TMA into shared memory" in explanation  # although its descriptor has a batch axis
    for begin, end in spans:
        expected[begin:end, :80] = exact(a[begin:end], b[:64] + b[64:])[:, :80]
    np.testing.assert_array_equal(c, expected)
