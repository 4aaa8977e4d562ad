"""Literals, promotion and the queries on types."""

import numpy as np
import pytest

import tegula.language as tl
from tegula.ir.types import F16, Pointer
from tests.frontend.translating import kernel_of, ops_of


def outcome(function, *arguments):
    """What a function gives inside a kernel. An argument that is text stands for a run-time scalar of that type."""
    seen = []

    def kernel(values, function, note):
        note(function(*values))

    kernel_of(kernel, values=list(arguments), function=function, note=seen.append)
    return seen[0]


@pytest.fixture(autouse=True)
def _no_precision_override(monkeypatch):
    monkeypatch.delenv("TRITON_F32_DEFAULT", raising=False)


@pytest.mark.parametrize(
    ("number", "wanted"),
    [
        (True, "i1"), (-(2**31), "i32"), (2**31, "u32"), (2**32, "i64"), (-(2**31) - 1, "i64"), (2**63, "u64"),
        (0.0, "f32"), (float("inf"), "f32"), (1e39, "f64"), (1e-39, "f64"), (np.int64(3), "i32"),
    ],
)  # fmt: skip
def test_a_literal_has_the_first_type_that_holds_it(number, wanted):
    assert outcome(tl.to_tensor, number).element.name == wanted


@pytest.mark.parametrize(
    ("left", "right", "added", "divided"),
    [
        ("f16", "bf16", "f16", "f32"), ("bf16", "bf16", "bf16", "f32"), ("bf16", "i32", "f32", "f32"),
        ("f16", "i64", "f16", "f32"), ("f64", "f32", "f64", "f64"), ("f8e4", "f8e5", "f16", "f16"),
        ("i8", "i8", "i8", "f32"), ("i64", "i32", "i64", "f32"), ("u8", "u32", "u32", "f32"),
        ("i8", 3, "i8", "f32"), ("i1", True, "i1", "f32"), ("i32", 0.5, "f32", "f32"), ("bf16", 2, "bf16", "f32"),
        ("f16", 0.5, "f16", "f32"), (1e300, "f32", "f32", "f32"), ("u32", 3, "u32", "f32"),
    ],
)  # fmt: skip
def test_promotion_in_arithmetic(left, right, added, divided):
    results = outcome(lambda a, b: (a + b, a / b), left, right)
    assert [each.element.name for each in results] == [added, divided]


@pytest.mark.parametrize(
    ("function", "arguments", "wanted"),
    [
        (tl.add, ("i32", "u32"), "u32"), (tl.add, ("i64", "u32"), "i64"), (tl.add, ("i1", 1), "i32"),
        (tl.maximum, ("f16", 0.0), "f32"), (tl.maximum, ("f16", 0), "f16"), (tl.minimum, ("bf16", "bf16"), "f32"),
        (tl.clamp, ("f16", "f16", "f16"), "f16"), (tl.where, ("i1", "f16", 0.0), "f16"),
        (tl.where, ("i1", 1, 0.0), "f32"), (tl.where, ("i1", "*f16", "*f16"), "*f16"),
        (tl.fma, ("f16", "f16", "f16"), "f16"), (tl.umulhi, ("i32", "i32"), "i32"), (tl.exp, (1,), "f32"),
        (tl.fdiv, ("f16", "f16"), "f32"), (tl.abs, ("i8",), "i8"), (tl.cast, ("*f32", tl.int64), "i64"),
        (tl.cast, ("i32", tl.pointer_type(tl.int8)), "*i8"), (tl.cast, (1, tl.int64), "i64"),
        (lambda x: x < 300, ("i8",), "i1"), (lambda x: x >> tl.cast(1, tl.uint32), ("i32",), "u32"),
        (lambda x, n: tl.math.apply("ldexp", x, n), ("f64", "i64"), "f64"),
    ],
)  # fmt: skip
def test_result_types(function, arguments, wanted):
    assert outcome(function, *arguments).element.name == wanted


def test_arithmetic_keeps_a_literal_exact_and_a_comparison_rounds_it_to_float32():
    total, less = outcome(lambda x: (x + 0.1, x < 0.1), "f64")
    assert total.handle.op.operands[1].constant == 0.1
    assert less.handle.op.operands[1].constant == float(np.float32(0.1))


@pytest.mark.parametrize(
    ("number", "wanted"), [(float("-inf"), -(2**31)), (float("nan"), 0), (-2.7, -2), (2**32 + 1, 1)]
)
def test_a_constant_converts_as_a_cast_does(number, wanted):
    assert outcome(tl.cast, number, tl.int32).handle.constant == wanted


def test_an_unsigned_offset_is_widened_before_it_is_negated():
    assert outcome(lambda p, n: p - n, "*f32", "u32").handle.op.operands[1].element.name == "i64"


def test_constexprs_floor_and_assignment_makes_a_run_time_value():
    def kernel(q):
        floored: tl.constexpr = -7 // 2
        seven = -7
        tl.store(q, floored)
        tl.store(q, seven // 2)

    first, second = (op.operands[2] for op in ops_of(kernel_of(kernel), "store"))
    assert first.constant == -4
    assert second.op.name == "div"


@pytest.mark.parametrize(
    ("element", "keywords", "result", "precision"),
    [
        (tl.float32, {}, "f32", "tf32"), (tl.float32, {"allow_tf32": False}, "f32", "ieee"),
        (tl.float32, {"input_precision": "bf16x6", "out_dtype": tl.float64}, "f32", "bf16x6"),
        (tl.float16, {"out_dtype": tl.float16}, "f16", "ieee"), (tl.bfloat16, {"out_dtype": tl.float16}, "f32", "ieee"),
        (tl.int8, {}, "i32", "ieee"), (tl.float64, {}, "f64", "ieee"), (tl.float8e5, {}, "f32", "ieee"),
    ],
)  # fmt: skip
def test_dot_types(element, keywords, result, precision):
    product = outcome(lambda: tl.dot(tl.zeros((3, 5), element), tl.zeros((5, 7), element), **keywords))
    assert (str(product.handle.type), product.handle.op["precision"]) == (f"{result}[3x7]", precision)


def test_the_environment_sets_the_default_precision(monkeypatch):
    monkeypatch.setenv("TRITON_F32_DEFAULT", "tf32x3")
    product = outcome(lambda: tl.dot(tl.zeros((2, 2), tl.float32), tl.zeros((2, 2), tl.float32), allow_tf32=False))
    assert product.handle.op["precision"] == "tf32x3"


def tile(*shape):
    return tl.zeros(shape, tl.float32)


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda: tile(8)[4:], (4,)), (lambda: tile(8)[3], ()), (lambda: tile(8)[::-3], (3,)),
        (lambda: tile(2, 3)[None], (1, 2, 3)), (lambda: tile(2, 3)[:, None], (2, 1, 3)),
        (lambda: tile(2, 3, 4)[..., -1], (2, 3)), (lambda: tile()[:, None], (1,)), (lambda: tile(2, 3, 4).T, (2, 4, 3)),
        (lambda: tl.permute(tile(2, 3, 4), (2, 0, 1)), (4, 2, 3)),
        (lambda: tl.expand_dims(tile(5), (0, -1)), (1, 5, 1)),
        (lambda: tl.join(tile(3), tile()), (3, 2)), (lambda: tl.split(tile(2))[1], ()),
        (lambda: tl.cat(tile(3), tile(4)), (7,)), (lambda: tl.ravel(tile(3, 4)), (12,)),
        (lambda: tile(3, 1) + tile(5), (3, 5)), (lambda: tl.dot(tile(2, 3, 4, 5), tile(2, 3, 5, 6)), (2, 3, 4, 6)),
        (lambda: tl.reduce(tile(2, 3), None, tl.add, keep_dims=True), (1, 1)),
        (lambda: tl.gather(tile(2, 3), tl.zeros((2, 9), tl.int32), -1), (2, 9)),
    ],
)  # fmt: skip
def test_shapes(function, shape):
    assert outcome(function).shape == shape


def test_type_queries():
    pointer = tl.pointer_type(tl.float16)
    assert tl.dtype.of(Pointer(F16)) == pointer and pointer.element_ty is tl.float16 and pointer.is_ptr()
    assert tl.float16.is_fp16() and tl.float16.is_floating() and not tl.float16.is_bf16() and not pointer.is_int()
    assert (tl.int1.int_bitwidth, tl.bfloat16.primitive_bitwidth, tl.int64.itemsize) == (1, 16, 8)
    assert tl.int1.is_int_unsigned() and tl.int8.get_int_min_value() == -128
    assert tl.get_int_dtype(16, signed=False) is tl.uint16
    assert tl.block_type(tl.int8, [2, 3]).scalar == tl.constexpr(tl.int8) != tl.uint8


def test_a_constexpr_computes_on_the_host():
    four = tl.constexpr(4)
    assert (10 - four).value == 6 and four * four == 16 and list(range(four)) == [0, 1, 2, 3] and {4: "a"}[four] == "a"
