"""What makes the ordinary kernels fast, and what must hold for any tile on any target."""

import dataclasses
import re
import threading

import numpy as np
import pytest

import tegula
import tegula.language as tl
from tegula.backends.cpu import assembly
from tegula.backends.cpu.machine import MACHINES, runs_here
from tegula.bench.kernels.matmul import matmul_kernel
from tegula.bench.kernels.softmax import softmax_kernel
from tegula.bench.kernels.vector_add import add_kernel
from tegula.driver.cpu.device import cpu_device
from tegula.errors import CompilationError, DeviceError

X = np.zeros(64, np.float32)


def compiled_matmul(target):
    tiles = {"BLOCK_M": 128, "BLOCK_N": 128, "BLOCK_K": 64, "GROUP_M": 8}
    return matmul_kernel.for_target(target).compile(X, X, X.copy(), 99, 99, 99, 99, 1, 99, 1, 99, 1, **tiles).artifact


def compiled_softmax(block, target="cpu"):
    return softmax_kernel.for_target(target).compile(X, X.copy(), 1000, 1000, 1000, BLOCK=block).artifact


def test_an_elementwise_kernel_stores_no_tile():
    artifact = add_kernel.for_target("cpu").compile(X, X, X.copy(), 64, BLOCK=1024).artifact
    assert artifact.resources["scratch"] == 0
    assert artifact.explanation.count("masked only at the edge") == 3


def test_a_softmax_keeps_one_row_and_its_code_does_not_grow_with_it():
    small, large = compiled_softmax(1024), compiled_softmax(16384)
    assert large.resources["scratch"] - small.resources["scratch"] == 4 * (16384 - 1024)
    assert large.asm["llvm"].count("\n") == small.asm["llvm"].count("\n")
    assert "prefetch" in small.asm["llvm"]


@pytest.mark.parametrize(
    ("target", "multiply", "sums", "steps"),
    [
        ("cpu:avx512", r"vfmadd\w+ps\s.*zmm", 24, 1),
        ("cpu:avx2", r"vfmadd\w+ps\s.*ymm", 12, 4),
        ("cpu:neon", r"fmla.*4s", 24, 1),
    ],
)
def test_the_micro_kernel_fills_the_registers_and_spills_none(target, multiply, sums, steps):
    artifact = compiled_matmul(target)
    loop = max(
        re.split(r"^\.?LBB\w+:", assembly(artifact), flags=re.M), key=lambda block: len(re.findall(multiply, block))
    )
    assert len(re.findall(multiply, loop)) == sums * steps
    assert not re.search(r"[yz]mm\d+, -?\d*\(%rsp\)|st[rp]\s+q.*\[sp", loop)
    assert "A read in place, except at an edge; B packed into panels" in artifact.explanation


def test_a_softmax_compiles_to_neon_vectors():
    assert re.search(r"fmla.*4s", assembly(compiled_softmax(1024, "cpu:neon")))


def test_code_for_another_processor_is_refused():
    foreign = next(machine.name for machine in MACHINES if not runs_here(machine))
    with pytest.raises(DeviceError, match=f"compiled for cpu:{foreign}, which this processor cannot run"):
        cpu_device().load(compiled_softmax(1024, f"cpu:{foreign}"))


def test_damaged_code_is_refused():
    artifact = compiled_softmax(1024)
    with pytest.raises(tegula.TegulaError, match="cannot be loaded"):
        cpu_device().load(dataclasses.replace(artifact, code=artifact.code[:200]))


def test_inline_assembly_that_needs_a_gpu_is_refused_at_its_line():
    @tegula.jit
    def kernel(x):
        y = tl.inline_asm_elementwise("activemask.b32 $0;", "=r,r", [tl.load(x)], tl.float32, True, 1)
        tl.store(x, y)

    with pytest.raises(CompilationError, match=r"(?s)test_lowering.py:\d+.*a CPU cannot run.*inline_asm_elementwise"):
        kernel[(1,)](X)


@tegula.jit
def centre(x, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    pointers = x + tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    tile = tl.load(pointers)
    tl.store(pointers, tile - tl.max(tile, 1)[:, None] + tl.cumsum(tile, 0))


def test_the_largest_tile_runs_on_a_small_stack():
    x = np.random.default_rng(0).integers(0, 100, (4, 1 << 18))
    expected = x - x.max(1, keepdims=True) + x.cumsum(0)
    compiled = centre.compile(x, *x.shape)
    before = threading.stack_size(1 << 18)
    try:
        thread = threading.Thread(target=compiled[(1,)], args=(x,))
        thread.start()
    finally:
        threading.stack_size(before)
    thread.join()
    np.testing.assert_array_equal(x, expected)
