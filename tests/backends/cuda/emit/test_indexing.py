"""Indices stay factored, are divided outside loops, and step from one address to the next."""

import re

import ml_dtypes
import numpy as np
import pytest

import tegula
import tegula.language as tl
from tests.language.tiles import assert_equal, assert_same, bf16, shuffled, small_integers


def compiled(kernel, *arguments, **keywords):
    return kernel.for_target("sm_90a").compile(*arguments, **keywords)


def loop_of(kernel):
    """The C++ of its last loop."""
    source = kernel.asm["cuda"]
    *_, (indent, start) = ((found[1], found.end()) for found in re.finditer(r"^( *)for \(int ", source, re.M))
    return source[start : source.index(f"\n{indent}}}", start)]


@tegula.jit
def gathered_product(a, b, c, tokens, m, k, M: tl.constexpr, N: tl.constexpr):
    rows = tl.load(tokens + tl.arange(0, M))[:, None]
    columns, inner = tl.arange(0, N)[None, :], tl.arange(0, 64)
    total = tl.zeros((M, N), tl.float32)
    for done in range(0, k, 64):
        x = tl.load(a + rows * k + done + inner[None, :], rows < m, 0.0)
        total += tl.dot(x, tl.load(b + columns * k + done + inner[:, None]))
    tl.store(c + rows * N + columns, total.to(tl.float16), rows < m)


def test_only_the_rows_of_a_gather_change_threads():
    a = np.zeros((512, 512), np.float16)
    kernel = compiled(gathered_product, a, a, a.copy(), shuffled(128), 100, 512, 128, 256, num_warps=8)
    assert kernel.n_spills == 0
    assert not re.search(r"(\*|i1)\w*\[128x", kernel.explain())
    assert "store_shared" not in loop_of(kernel)


def test_a_gathered_product_is_right(backend):
    a, b = small_integers(64, 128, dtype=np.float16), small_integers(32, 128, dtype=np.float16)
    c = np.zeros((64, 32), np.float16)
    gathered_product[(1,)](a, b, c, shuffled(64), 50, 128, 64, 32)
    assert_equal(c, (a.astype(np.float32) @ b.T) * (np.arange(64) < 50)[:, None])


@tegula.jit
def scaled_sums(x, scales, out, n, group, trips):
    rows, columns = tl.arange(0, 8)[:, None], tl.program_id(0) * 512 + tl.arange(0, 512)
    total = tl.zeros((8, 512), tl.float32)
    for trip in range(trips):
        scale = tl.load(scales + columns % n // group * trips + trip)
        total += tl.load(x + (trip * 8 + rows) * n + (columns % n)[None, :]) * scale[None, :]
    tl.store(out + rows * 1024 + columns[None, :], total)


def test_a_loop_does_not_divide_what_it_does_not_change():
    x = np.zeros(16, np.float32)
    loop = loop_of(compiled(scaled_sums, x, x, x.copy(), 800, 32, 3))
    assert not re.search(r"divide|remainder_of|greatest<u32>", loop)


@pytest.mark.parametrize(("n", "group"), [(800, 32), (801, 7)])
def test_hoisted_quotients_and_shared_scales_are_right(backend, n, group):
    x, scales = small_integers(3, 8, n), small_integers(n // group + 1, 3, seed=1)
    out = np.zeros((8, 1024), np.float32)
    scaled_sums[(2,)](x, scales, out, n, group, 3)
    columns = np.arange(1024) % n
    assert_equal(out, (x[:, :, columns] * scales[columns // group].T[:, None]).sum(0))


@tegula.jit
def in_place(x, n, d):
    x += tl.program_id(0).to(tl.int64) * n
    for first in range(0, n, 32768):
        at = first + tl.arange(0, 32768)
        row = tl.load(x + at, at < n, -float("inf")).to(tl.float32)
        tl.store(x + at, tl.exp(row - d) / d, at < n)


def test_unaligned_rows_share_one_address_and_do_not_spill():
    kernel = compiled(in_place, np.zeros((2, 50257), bf16), 50257, 3.0, num_warps=32)
    assert kernel.n_spills == 0
    assert ".nc" not in kernel.asm["ptx"]


@tegula.jit
def rotate(x, y, out):
    at = tl.arange(0, 1024)
    a, b = tl.load(x + at), tl.load(y + at)
    tl.store(out + at, a * b - (a + b))


@tegula.jit
def scaled_by_sum(x, y, out):
    at = tl.arange(0, 1024)
    total = tl.sum(tl.load(x + at))
    tl.store(out + at, tl.load(y + at) * total)


def test_a_kernel_starts_early_or_takes_the_read_only_path_but_never_both():
    x = np.zeros(1024, bf16)

    def choice(kernel, out, **options):
        ptx = compiled(kernel, x, x, out, **options).asm["ptx"]
        return [name for name in ("griddepcontrol.wait", "ld.global.nc") if name in ptx]

    assert choice(rotate, x.copy()) == ["griddepcontrol.wait"]
    assert choice(rotate, x.copy(), binding_hints=True) == ["ld.global.nc"]
    assert choice(rotate, x, binding_hints=True) == []
    assert choice(scaled_by_sum, x.copy()) == ["ld.global.nc"]
    assert choice(scaled_by_sum, x.copy(), launch_pdl=True) == ["griddepcontrol.wait"]
    assert "launch: not early" in compiled(scaled_by_sum, x, x, x.copy()).explain()


@pytest.mark.parametrize(("text", "early"), [("ld.global.nc.b32 $0, [$1];", False), ("cvt.u32.u64 $0, $1;", True)])
def test_a_kernel_that_loads_in_its_own_ptx_does_not_start_early(text, early):
    @tegula.jit
    def kernel(x, out, TEXT: tl.constexpr):
        tl.store(out, tl.inline_asm_elementwise(TEXT, "=r,l", [x], tl.int32, True, 1))

    x = np.zeros(1, np.int32)
    assert ("griddepcontrol.wait" in compiled(kernel, x, x.copy(), text).asm["ptx"]) == early


@tegula.jit
def guarded_exponential(x, out):
    at = tl.arange(0, 1024)
    values = tl.load(x + at)
    tl.store(out + at, tl.where(values < 0, 1.0, tl.extra.libdevice.exp(values)))


def test_a_choice_between_long_expressions_is_no_branch():
    x = np.zeros(1024, np.float32)
    ptx = compiled(guarded_exponential, x, x.copy()).asm["ptx"]
    assert "selp.f32" in ptx and " bra " not in ptx[ptx.index("ld.global") :]


@tegula.jit
def scale_channels(x, scales, out):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(out + at, tl.load(x + at) * tl.load(scales + at % 256) + tl.load(scales + 256 + at % 256))


def test_threads_hold_fewer_neighbours_where_wide_elements_would_use_half_of_each_line():
    x = np.zeros(1024, bf16)
    assert "store: 16 bytes" in compiled(scale_channels, x, x, x.copy()).explain()
    assert "store: 8 bytes" in compiled(scale_channels, x, np.zeros(512, np.float32), x.copy()).explain()


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_arithmetic_works_in_pairs_and_rounds_each_op(backend, dtype):
    bits = np.random.default_rng(0).integers(0, 1 << 16, (2, 1024), np.uint16)
    x, y = bits.view(dtype)
    out = np.zeros(1024, dtype)
    rotate[(1,)](x, y, out)
    with np.errstate(all="ignore"):
        assert_same(out, x * y - (x + y))
    assert re.search(r"mul\.rn\.b?f16x2", compiled(rotate, x, y, out).asm["ptx"])


def test_a_divisor_that_a_branch_has_tested_needs_no_guard():
    @tegula.jit
    def scales_of(scales, out, group):
        at = tl.arange(0, 256)
        if group > 0:
            at //= group
        tl.store(out + tl.arange(0, 256), tl.load(scales + at))

    kernel = compiled(scales_of, np.ones(256, np.float32), np.ones(256, np.float32), -1)
    assert not kernel.artifact.guards
    assert "greatest<u32>(" in kernel.asm["cuda"]
