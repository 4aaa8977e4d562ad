"""A dot prefetches what it will read, and little else."""

import ctypes
import dataclasses

import numpy as np
import pytest

import tegula
import tegula.language as tl
from tegula.backends.cpu.machine import CACHE_LINE, host_machine
from tegula.backends.cpu.native import object_code
from tegula.driver.cpu.device import CpuDevice
from tegula.runtime.devices import host_arrays_on
from tests.backends.cpu.elements.test_memory import fenced

FETCHED = set()
NOTE = ctypes.CFUNCTYPE(None, ctypes.c_size_t)(lambda address: FETCHED.add(address // CACHE_LINE))


class WatchedCpu(CpuDevice):
    def load(self, artifact):
        note = f"inttoptr (i64 {ctypes.cast(NOTE, ctypes.c_void_p).value} to ptr)"
        text = artifact.asm["llvm"].replace("call void @llvm.prefetch.p0", f"call void {note}")
        return super().load(dataclasses.replace(artifact, code=object_code(text, host_machine())))


@tegula.jit
def stacked_products(a, b, c, count, m, n, k, pitch, a_strides):
    rows = tl.arange(0, 256)[:, None]
    columns = tl.arange(0, 128)[None, :]
    for matrix in range(count):
        first = matrix * pitch * pitch
        total = tl.zeros((256, 128), tl.float32)
        for start in range(0, k, 64):
            depth = start + tl.arange(0, 64)
            offsets = rows * a_strides[0] + depth[None, :] * a_strides[1]
            left = tl.load(a + first + offsets, (rows < m) & (depth[None, :] < k), 0)
            right = tl.load(b + first + depth[:, None] * pitch + columns, (depth[:, None] < k) & (columns < n), 0)
            total = tl.dot(left, right, total)
        tl.store(c + first + rows * pitch + columns, total, (rows < m) & (columns < n))


def lines_of(view):
    rows = view.ctypes.data + np.arange(view.shape[0])[:, None] * view.strides[0]
    return set(((rows + np.arange(view.shape[1]) * view.itemsize) // CACHE_LINE).ravel().tolist())


@pytest.mark.parametrize("by_columns", [False, True])
@pytest.mark.parametrize(("m", "n"), [(256, 128), (100, 80), (40, 48)])
def test_every_tile_is_fetched_ahead_once_the_pace_is_known(m, n, by_columns):
    a, b, c = fenced(np.zeros((3, 3, 256, 256), np.float32), at_end=True)
    FETCHED.clear()
    with host_arrays_on(WatchedCpu("cpu")):
        stacked_products[(1,)](a, b, c, 3, m, n, 192, 256, (1, 256) if by_columns else (256, 1))
    assert FETCHED & lines_of(a[2]) == lines_of(a[2, :192, :m] if by_columns else a[2, :m, :192])
    assert FETCHED & lines_of(b[2]) == lines_of(b[2, :192, :n])
