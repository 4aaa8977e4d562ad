"""The compiler's own choice of warps, and tiny programs that share a block."""

import numpy as np
import pytest

import tegula
import tegula.language as tl
from tests.language.tiles import assert_equal, small_integers


@tegula.jit
def centre(x, out, N: tl.constexpr):
    at = (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)) * N + tl.arange(0, N)
    row = tl.load(x + at)
    tl.store(out + at, row - tl.sum(row))


@tegula.jit
def turn(x, out):
    rows, columns = tl.arange(0, 16)[:, None], tl.arange(0, 16)[None, :]
    at = tl.program_id(0) * 256 + rows * 16 + columns
    tl.store(out + at, tl.load(x + at).T)


@tegula.jit
def square(x, out, N: tl.constexpr):
    at = tl.arange(0, N)[:, None] * N + tl.arange(0, N)[None, :]
    tile = tl.load(x + at)
    tl.store(out + at, tl.dot(tile, tile))


def launch_of(kernel, *constants, **options):
    x = np.zeros(16, np.float16)
    return kernel.for_target("sm_90a").compile(x, x.copy(), *constants, **options)


@pytest.mark.parametrize(
    ("kernel", "side", "hint", "chosen"),
    [(centre, 128, 4, 1), (centre, 2048, 8, 2), (centre, 8192, 8, 8), (square, 64, 1, 4), (square, 16, 8, 2)],
)
def test_a_hint_stands_only_where_it_is_close(kernel, side, hint, chosen):
    compiled = launch_of(kernel, side, num_warps=hint)
    assert compiled.artifact.cuda.warps == chosen
    assert ("warps:" in compiled.explain()) == (chosen != hint)
    assert launch_of(kernel, side, num_warps=hint, binding_hints=True).artifact.cuda.threads == 32 * hint


def test_tiny_programs_share_a_persistent_block():
    launch = launch_of(centre, 128).artifact.cuda
    assert (launch.threads, launch.persistent) == (128, True)


def test_a_kernel_with_inline_ptx_keeps_its_warps():
    @tegula.jit
    def lanes(x, out):
        at = tl.arange(0, 256)
        lane = tl.inline_asm_elementwise("mov.u32 $0, %tid.x;", "=r,r", [at], tl.int32, is_pure=True, pack=1)
        tl.store(out + at, lane)

    assert launch_of(lanes, num_warps=8).artifact.cuda.threads == 256


@pytest.mark.parametrize("grid", [(1, 1), (7, 3), (50, 41)])
def test_each_packed_program_runs_once(backend, grid):
    x = small_integers(grid[0] * grid[1], 64)
    out = np.zeros_like(x)
    centre[grid](x, out, 64)
    assert_equal(out, x - x.sum(1, keepdims=True))


def test_packed_programs_have_shared_memory_of_their_own(backend):
    x = small_integers(300, 16, 16)
    out = np.zeros_like(x)
    turn[(300,)](x, out)
    assert_equal(out, x.swapaxes(1, 2))


def test_a_kernel_that_asks_for_its_threads_keeps_them():
    @tegula.jit
    def counted(x, out):
        tl.store(out, tl.extra.cuda.num_threads())

    assert launch_of(counted, num_warps=8).artifact.cuda.threads == 256
