"""Arrays that touch unmapped pages. A stray access would kill the process, so these run in a child."""

import ctypes
import mmap
import os
import subprocess
import sys

import numpy as np
import pytest

import tegula
import tegula.language as tl
from tegula.driver.cpu.device import cpu_device
from tegula.runtime.devices import host_arrays_on
from tests.backends.cpu.running import TARGETS


def fenced(values, at_end):
    """A copy that starts right after an unmapped page, or ends right before one."""
    pages = -(-values.nbytes // mmap.PAGESIZE) + 2
    memory = np.frombuffer(mmap.mmap(-1, pages * mmap.PAGESIZE), np.uint8)
    for page in (0, pages - 1):
        assert not ctypes.CDLL(None).mprotect(
            ctypes.c_void_p(memory.ctypes.data + page * mmap.PAGESIZE), mmap.PAGESIZE, 0
        )
    start = (pages - 1) * mmap.PAGESIZE - values.nbytes if at_end else mmap.PAGESIZE
    array = memory[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    array[...] = values
    return array


@tegula.jit
def accesses(x, y, n, stride):
    i = tl.arange(0, 128) - 5
    inside = (i >= 0) & (i < n)
    j = tl.arange(0, 100)
    edge = tl.load(x + j, j < n)
    strided = tl.load(x + j * stride, j * stride < n)
    scattered = tl.load(x + (j ^ 1), (j ^ 1) < n)
    tl.store(y + i, tl.load(x + i, inside), inside)
    tl.store(y + j, tl.load(y + j, j < n) + edge + strided + scattered, j < n)
    tl.store(y + j * stride, 0, (j * stride < n) & (j > 10))


@tegula.jit
def product(a, b, c, m, n, k, a_strides, b_strides, ROWS: tl.constexpr):
    lefts = tl.make_tensor_descriptor(a, (m, k), a_strides, (ROWS, 16))
    rights = tl.make_tensor_descriptor(b, (k, n), b_strides, (16, 32))
    top, left = tl.program_id(0) * ROWS, tl.program_id(1) * 32
    total = tl.zeros((ROWS, 32), tl.float32)
    for start in range(0, k, 16):
        total = tl.dot(lefts.load((top, start)), rights.load((start, left)), total)
    tl.make_tensor_descriptor(c, (m, n), (n, 1), (ROWS, 32)).store((top, left), total)


def check(at_end):
    for dtype in (np.int8, np.float16, np.float32, np.int64):
        values = (np.arange(75) % 11).astype(dtype)
        y = fenced(np.zeros_like(values), at_end)
        accesses[(1,)](fenced(values, at_end), y, 75, 3)
        padded = np.concatenate([values, np.zeros(225, dtype)])
        expected = 2 * values + padded[::3][:75] + padded[np.arange(75) ^ 1]
        expected[33::3] = 0
        np.testing.assert_array_equal(y, expected)
    a, b = (np.arange(rows * columns, dtype=np.float32).reshape(rows, -1) % 5 for rows, columns in [(37, 35), (35, 41)])
    for rows, turned in [(16, False), (16, True), (4, False)]:
        operands = [fenced(each.T, at_end).T if turned else fenced(each, at_end) for each in (a, b)]
        strides = [tuple(stride // 4 for stride in each.strides) for each in operands]
        c = fenced(np.zeros((37, 41), np.float32), at_end)
        product[(tegula.cdiv(37, rows), 2)](*operands, c, 37, 41, 35, *strides, rows)
        np.testing.assert_array_equal(c, a @ b)


@pytest.mark.parametrize("target", TARGETS[:2])
def test_a_masked_lane_touches_nothing(target):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, __file__, target], check=True, timeout=120, env=environment)


if __name__ == "__main__":
    with host_arrays_on(cpu_device(sys.argv[1])):
        check(at_end=False)
        check(at_end=True)
