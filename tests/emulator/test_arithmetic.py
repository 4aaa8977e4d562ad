"""Scalar PTX and CUDA's math library give what NumPy, ml_dtypes and the PTX manual say."""

import math
import statistics

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2

from tests.emulator import build
from tests.emulator.reference import launch

CONSTRAINTS = {2: ("h", "unsigned short"), 4: ("r", "unsigned"), 8: ("l", "unsigned long long")}
random = np.random.default_rng(0)
EVERY_HALF = np.arange(1 << 16, dtype=np.uint16)
# Short mantissas make ties, in every format.
FLOATS = random.integers(0, 1 << 32, 20000, np.uint32) & random.choice(
    np.uint32([2**32 - 1, 0xFFFFF000, 0xFFF80000]), 20000
)
FLOATS = np.append(FLOATS.view(np.float32), np.float32([0, -0.0, np.inf, -np.inf, 65520, 464]))
DOUBLES = random.standard_normal(5000) * 2.0 ** random.integers(-160, 140, 5000)
LONGS = random.integers(-(2**63), 2**63, 5000) >> random.integers(0, 63, 5000)
f32, i32, u32, nan, inf = np.float32, np.int32, np.uint32, np.nan, np.inf

with np.errstate(all="ignore"):
    # PTX, its inputs, its result.
    CASES = [
        ("cvt.rn.f16.f32 %0, %1;", FLOATS, FLOATS.astype(np.float16)),
        ("cvt.rn.bf16.f32 %0, %1;", FLOATS, FLOATS.astype(bfloat16)),
        ("cvt.rn.f32.f64 %0, %1;", DOUBLES, DOUBLES.astype(f32)),
        ("cvt.rn.f16.f64 %0, %1;", DOUBLES, DOUBLES.astype(np.float16)),
        ("cvt.rn.f32.s64 %0, %1;", LONGS, LONGS.astype(f32)),
        ("cvt.rn.f64.u64 %0, %1;", LONGS, LONGS.view(np.uint64).astype(np.float64)),
        ("cvt.f32.f16 %0, %1;", EVERY_HALF, EVERY_HALF.view(np.float16).astype(f32)),
        ("cvt.rz.f16.f32 %0, %1;", f32([1e9, -1.0009, inf]), np.float16([65504, -1, inf])),
        ("cvt.rna.tf32.f32 %0, %1;", f32([1 + 2**-11, -1 - 2**-12]), f32([1 + 2**-10, -1])),
        ("cvt.rzi.s32.f32 %0, %1;", f32([-2.7, 3e9, -inf, nan]), i32([-2, 2**31 - 1, -(2**31), 0])),
        ("cvt.rni.f32.f32 %0, %1;", f32([2.5, -3.5]), f32([2, -4])),
        ("cvt.sat.u8.s32 %0, %1;", i32([-5, 300]), i32([0, 255])),
        ("cvt.rn.f16x2.f32 %0, %1, 1.0;", f32([2]), u32([0x40003C00])),
        (
            "cvt.rn.f16x2.e4m3x2 %0, %1;",
            EVERY_HALF[:127],
            u32(np.uint8(range(127)).view(float8_e4m3fn).astype("f2").view("u2")),
        ),
        ("fma.rn.f32 %0, %1, %1, 0fBF800000;", f32([1 + 2**-13]), f32([2**-12 + 2**-26])),
        ("add.rp.f32 %0, %1, %2;", f32([1]), f32([1e-30]), f32([1 + 2**-23])),
        ("mul.ftz.f32 %0, %1, %2;", f32([1e-30, 1e-40]), f32([1e-10, 1e30]), f32([0, 0])),
        ("div.rn.f32 %0, %1, %2;", FLOATS, FLOATS[::-1].copy(), FLOATS / FLOATS[::-1]),
        ("add.rn.f16x2 %0, %1, %1;", u32([0x40003C00]), u32([0x44004000])),
        ("ex2.approx.ftz.f32 %0, %1;", f32([3, -130, -inf]), f32([8, 0, 0])),
        ("min.f32 %0, %1, %2;", f32([nan, 0, 1]), f32([2, -0.0, nan]), f32([2, -0.0, 1])),
        ("max.NaN.f32 %0, %1, %2;", f32([nan, 1]), f32([2, 3]), f32([nan, 3])),
        ("shr.s32 %0, %1, %2;", i32([-8, -8, 8]), i32([1, 40, 40]), i32([-4, -1, 0])),
        ("shl.b64 %0, %1, %2;", np.int64([1, 1]), i32([63, 64]), np.int64([-(2**63), 0])),
        ("mul.hi.u32 %0, %1, %1;", u32([2**32 - 1]), u32([2**32 - 2])),
        ("mad.wide.s32 %0, %1, %1, -1;", i32([-(2**20)]), np.int64([2**40 - 1])),
        ("div.s32 %0, %1, %2;", i32([-7, -(2**31)]), i32([2, -1]), i32([-3, -(2**31)])),
        ("bfe.s32 %0, %1, 4, 4;", i32([0xF0, 0x70]), i32([-1, 7])),
        ("prmt.b32 %0, %1, 0x55, 0x8410;", u32([0x11223380]), u32([0xFF553380])),
        ("lop3.b32 %0, %1, 0xF0, 1, (0xf0 & 0xcc) | 0xaa;", u32([0x3C]), u32([0x31])),
        ("shf.l.wrap.b32 %0, %1, %1, 36;", u32([0xA0000001]), u32([0x1A])),
        ("{ .reg .b16 h<2>; mov.b32 {h0, h1}, %1; mov.b32 %0, {h1, h0}; }", u32([0x12345678]), u32([0x56781234])),
        ("{ .reg .pred p; setp.ltu.f32 p, %1, 0.5; selp.s32 %0, 7, -7, p; }", f32([0, 1, nan]), i32([7, -7, 7])),
        (
            "{ .reg .pred p; mov.u32 %0, 1; L: shl.b32 %0, %0, 1; setp.ge.u32 p, %0, %1; @!p bra L; }",
            u32([9]),
            u32([16]),
        ),
    ]
    for name, dtype, largest in [("e4m3", float8_e4m3fn, 448), ("e5m2", float8_e5m2, 57344)]:
        numbers = FLOATS[~np.isnan(FLOATS)]
        rounded = numbers.clip(-largest, largest).astype(dtype).view(np.uint8)
        CASES.append((f"cvt.rn.satfinite.{name}x2.f32 %0, 0f00000000, %1;", numbers, rounded.astype(np.uint16)))


def operand(array, name, direction=""):
    constraint, spelling = CONSTRAINTS[array.itemsize]
    return f'"{direction}{constraint}"((({spelling}*){name})[i])'


@pytest.fixture(scope="module")
def every_case():
    cases = []
    for number, (ptx, *inputs, expected) in enumerate(CASES):
        listed = ", ".join(operand(x, name) for x, name in zip(inputs, "ab", strict=False))
        cases.append(f'if (which == {number}) asm("{ptx}" : {operand(expected, "y", "=")} : {listed});')
    head = 'extern "C" __global__ void run(int which, int n, void* y, void* a, void* b)'
    return build(f"{head} {{ for (int i = 0; i < n; i++) {{ {' '.join(cases)} }} }}", "run")


@pytest.mark.parametrize("number", range(len(CASES)), ids=[case[0][:24] for case in CASES])
def test_instruction(every_case, number):
    _, *inputs, expected = CASES[number]
    result = np.zeros_like(expected)
    launch(every_case, (1,), 1, 0, number, len(result), result, inputs[0], inputs[-1])
    with np.errstate(invalid="ignore"):
        both_nan = np.isnan(result) & np.isnan(expected)
    bits = f"u{result.itemsize}"
    np.testing.assert_array_equal(result.view(bits)[~both_nan], expected.view(bits)[~both_nan])


def test_the_math_library_and_intrinsics():
    calls = {
        "erfinv(erf(0.3))": 0.3,
        "erfcinv(erfc(9.0))": 9,
        "normcdfinv(0.01)": statistics.NormalDist().inv_cdf(0.01),
        "normcdf(-1.5)": statistics.NormalDist().cdf(-1.5),
        "cyl_bessel_i0(7.0)": np.i0(7.0),
        "erfcx(2.0)": math.exp(4) * math.erfc(2),
        "sinpi(-2.5) + cospi(1.5) + rsqrtf(0.25f) + exp2(3.f)": 9,
        "__fdiv_rd(1, 3)": np.nextafter(f32(1 / 3), f32(0)),
        "__float2int_ru(2.1f) + __ull2float_rz(~0ull >> 39) + __fmaf_rn(2, 3, 4)": 3 + (2**25 - 2) + 10,
        "__clz(0) + __popcll(~0ull) + __ffs(8) + __brev(1u << 31) + __umul64hi(1ull << 63, 6)": 104,
    }
    body = " ".join(f"y[{i}] = (double){call};" for i, call in enumerate(calls))
    y = np.zeros(len(calls))
    launch(build(f'extern "C" __global__ void run(double* y) {{ {body} }}', "run"), (1,), 1, 0, y)
    np.testing.assert_allclose(y, list(calls.values()), rtol=1e-12)


@pytest.mark.parametrize(
    ("operation", "old", "operands", "new"),
    [
        ("min.s32", i32(3), [i32(-4)], -4),
        ("max.u64", np.uint64(3), [np.int64(-1)], 2**64 - 1),
        ("add.noftz.bf16", bfloat16(1.5), [bfloat16(2)], 3.5),
        ("cas.b16", np.uint16(5), [np.uint16(5), np.uint16(9)], 9),
    ],
)
def test_an_atomic_returns_the_old_value(operation, old, operands, new):
    x = np.concatenate([np.array([value]).view(old.dtype) for value in (old, *operands)])
    constraint, spelling = CONSTRAINTS[x.itemsize]
    names = ", ".join(f"%{i + 2}" for i in range(len(operands)))
    inputs = ", ".join(f'"{constraint}"(x[{i + 1}])' for i in range(len(operands)))
    ptx = f'asm("atom.relaxed.gpu.global.{operation} %0, [%1], {names};" : "={constraint}"(x[1]) : "l"(x), {inputs});'
    launch(build(f'extern "C" __global__ void run({spelling}* x) {{ {ptx} }}', "run"), (1,), 1, 0, x)
    assert (x[0], x[1]) == (new, old)
