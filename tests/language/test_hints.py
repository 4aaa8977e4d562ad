"""Promises that are false for a block, but true for every 16 bytes, do no harm, as in Triton."""

import numpy as np
import pytest

import tegula
import tegula.language as tl


@tegula.jit
def repeat(x, out, n, CLAMP: tl.constexpr):
    at = tl.program_id(0) * 64 + tl.arange(0, 64)
    inside = tl.where(at < n, at, at % 4) if CLAMP else at % n
    tl.store(out + at, tl.load(x + tl.max_contiguous(tl.multiple_of(inside, 64), 64)))


@pytest.mark.parametrize("clamp", [False, True])
@pytest.mark.parametrize("n", [20, 80])
def test_a_promise_about_wrapped_offsets_is_believed_for_16_bytes_at_most(quick_backend, n, clamp):
    x, out, at = np.arange(128, dtype=np.float32), np.zeros(128, np.float32), np.arange(128)
    repeat[(2,)](x, out, n, clamp)
    np.testing.assert_array_equal(out, np.where(at < n, at, at % 4) if clamp else at % n)


def test_a_start_that_is_less_aligned_than_promised_still_finds_its_pages(backend):
    @tegula.jit
    def paged(pages, x, out, start):
        j = tl.arange(0, 512)
        at = tl.multiple_of(start, 512) + j
        tl.store(out + j, tl.load(x + tl.load(pages + at // 512) * 512 + at % 512))

    x, out = np.arange(1024, dtype=np.float32), np.zeros(512, np.float32)
    paged[(1,)](np.array([1, 0], np.int32), x, out, 48, num_warps=1)
    np.testing.assert_array_equal(out, np.roll(x, 512)[48:560])
