"""Inline PTX gives the same bits on a CPU as on a GPU."""

import numpy as np
import pytest

import tegula
import tegula.language as tl
from tests.language.tiles import assert_same, bf16, e4m3, positions

RANDOM = np.random.default_rng(0)
A, B, C = RANDOM.integers(0, 1 << 32, (3, 6, 8), np.uint32)
X, Y, Z = (RANDOM.integers(-999, 1000, (3, 6, 8)) / 8).astype(np.float32)
ODD = np.resize(np.array([np.nan, -np.inf, 1e-40, -2.5, 0.0, 7e4, 0.5], np.float32), (6, 8))
SIGNED = A.view(np.int32)


@tegula.jit
def apply(out, inputs, TEXT: tl.constexpr, CONSTRAINTS: tl.constexpr, PACK: tl.constexpr):
    tiles = [tl.load(each + positions((6, 8))) for each in inputs]
    result = tl.inline_asm_elementwise(TEXT, CONSTRAINTS, tiles, out.dtype.element_ty, True, PACK)
    tl.store(out + positions((6, 8)), result)


def run(text, inputs, dtype, constraints=None, pack=1):
    out = np.zeros((6, 8), dtype)
    apply[(1,)](out, inputs, text, constraints or "=r" + ",r" * len(inputs), pack)
    return out


def permuted_bytes():
    source = np.stack([A, B], -1).view(np.uint8)
    sign = np.where(source[..., 1] > 127, 255, 0)
    return np.stack([source[..., 7], source[..., 0], sign, source[..., 4]], -1).astype(np.uint8).view(np.uint32)[..., 0]


with np.errstate(all="ignore"):
    CASES = {
        "shf.l.wrap.b32 $0, $1, $2, 37;": ((A, B), B << 5 | A >> 27),
        "lop3.b32 $0, $1, $2, $3, 0xca;": ((A, B, C), A & B | ~A & C),
        "prmt.b32 $0, $1, $2, 0x4907;": ((A, B), permuted_bytes()),
        "bfe.s32 $0, $1, 4, 12;": ((SIGNED,), SIGNED << 16 >> 20),
        "shr.s32 $0, $1, 300;": ((SIGNED,), SIGNED >> 31),
        "mad.hi.u32 $0, $1, $2, $3;": ((A, B, C), (A.astype(np.uint64) * B >> 32).astype(np.uint32) + C),
        "{ .reg .b16 h<2>; mov.b32 {h0, h1}, $1; mov.b32 $0, {h1, h0}; }": ((A,), A << 16 | A >> 16),
        "fma.rn.f32 $0, $1, $2, 0f3F800000;": ((X, Y), X * Y + 1),
        "max.NaN.xorsign.abs.f32 $0, $1, $2;": ((ODD, Y), np.maximum(abs(ODD), abs(Y)) * np.copysign(1, ODD * Y)),
        "add.sat.f32 $0, $1, 0.25;": ((ODD,), np.nan_to_num(ODD + 0.25).clip(0, 1)),
        "{ .reg .pred p; setp.ne.f32 p, ${1}, 0.5; @p mov.f32 $0, 1.0; @!p neg.f32 $0, $2; }": (
            (ODD, Y),
            np.where(np.isnan(ODD) | (ODD == 0.5), -Y, np.float32(1)),
        ),
        "cvt.rni.s32.f32 $0, $1;": ((X,), np.rint(X).astype(np.int32)),
        "cvt.rna.tf32.f32 $0, $1;": ((X / 3,), ((X / 3).view(np.uint32) + 0x1000 & 0xFFFFE000).view(np.float32)),
    }  # fmt: skip


@pytest.mark.parametrize("text", CASES)
def test_an_instruction(backend, text):
    if "xorsign" in text and backend.name.startswith("emulator"):
        pytest.skip("the emulator has no model of .xorsign")
    inputs, expected = CASES[text]
    assert_same(run(text, inputs, expected.dtype), expected)


def test_packed_arithmetic_and_conversions(backend):
    x, y = X.astype(bf16), Y.astype(bf16)
    assert_same(run("mul.bf16x2 $0, $1, $2;", (x, y), bf16, pack=2), x * y)
    narrow = run("cvt.rn.satfinite.e4m3x2.f32 $0, $2, $1;", (X * 8,), e4m3, "=h,f,f", pack=2)
    assert_same(narrow, (X * 8).clip(-448, 448).astype(e4m3))
    text = "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.rn.f16x2.e4m3x2 $0, a; cvt.rn.f16x2.e4m3x2 $1, b; }"
    assert_same(run(text, (narrow,), np.float16, "=r,=r,r", pack=4), narrow)


def test_comments_blocks_and_a_last_group_that_is_not_full(host_backend):
    text = "{ .reg .b32 t; // a; b\n mov.b32 t, 1; { .reg .b32 t; mov.b32 t, 2; } /* } */ add.u32 $0, $5, t; }"
    text += "".join(f"mov.b32 ${place}, ${5 + place};" for place in range(1, 5))
    assert_same(run(text, (A,), np.uint32, "=r," * 5 + "r,r,r,r,r", pack=5), A + (np.arange(48) % 5 == 0).reshape(6, 8))


def test_approximate_functions(backend):
    text = """{
        .reg .f32 e;
        mul.f32 e, $1, 1.4426950408889634;
        ex2.approx.ftz.f32 e, e;
        add.f32 e, e, 1.;
        lg2.approx.ftz.f32 e, e;
        tanh.approx.f32 $0, e;
    }""".replace("\n", " ")
    np.testing.assert_allclose(run(text, (X / 32,), np.float32), np.tanh(np.log2(1 + np.exp(X / 32))), rtol=2e-3)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("shfl.sync.bfly.b32 $0, $1, 1, 31, -1;", "only arithmetic"),
        ("mov.u32 $0, %laneid;", "%laneid is not a declared register"),
        ("add.rz.f32 $0, $1, $1;", ".rz is not translated"),
        ("add.f64 $0, $1, $1;", "too narrow"),
        ("xor.f32 $0, $1, $1;", "must be integers"),
        ("add.u32 $0, $1;", "only with 3 operands"),
    ],
)
def test_what_a_cpu_cannot_run_is_named(host_backend, text, reason):
    with pytest.raises(tegula.CompilationError, match=r"test_inline_ptx\.py") as caught:
        run(text, (A,), np.uint32)
    assert text.rstrip(";") in str(caught.value) and reason in str(caught.value)
