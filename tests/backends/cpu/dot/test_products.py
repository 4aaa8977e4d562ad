"""Every micro-kernel, with every way of bringing its operands, gives the exact product of whole numbers."""

import platform

import ml_dtypes  # noqa: F401  (names bfloat16 for NumPy)
import numpy as np
import pytest

import tegula
import tegula.language as tl
from tegula.runtime.devices import host_arrays_on
from tests.backends.cpu.running import TARGETS
from tests.backends.cpu.simulation import device_for

SUMS = {"i1": "i4", "f8": "f8"}
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="its code has x86 intrinsics")


@tegula.jit
def strided_product(a, b, c, k, a_strides, b_strides, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    rows = tl.arange(0, M)[:, None]
    columns = tl.arange(0, N)[None, :]
    total = tl.zeros((M, N), c.dtype.element_ty)
    for start in range(0, k, K):
        depth = start + tl.arange(0, K)
        left = tl.load(a + rows * a_strides[0] + depth[None, :] * a_strides[1], depth[None, :] < k)
        right = tl.load(b + depth[:, None] * b_strides[0] + columns * b_strides[1], depth[:, None] < k)
        total = tl.dot(left, right, total, out_dtype=total.dtype)
    tl.store(c + rows * N + columns, total)


def whole_numbers(shape, dtype, order="C", seed=0):
    """int8 takes its whole range, where an instruction that saturates or mistakes a sign would show."""
    low, high = (-128, 128) if dtype == "i1" else (-4, 5)
    values = np.random.default_rng([seed, *shape]).integers(low, high, shape)
    values[..., 0, :] = values[..., 0] = low
    return values.astype(dtype, order)


def check(target, shape, orders, dtype):
    """Two whole steps along K, and one at the edge. It gives the explanation."""
    m, n, depth = shape
    k = 3 * depth - 1
    a = whole_numbers((m, k), dtype, orders[0])
    b = whole_numbers((k, n), dtype, orders[1])
    strides = [tuple(stride // each.itemsize for stride in each.strides) for each in (a, b)]
    for used in (k, -1):  # the second must not see the sums that the first left in scratch memory
        c = np.ones((m, n), SUMS.get(dtype, "f4"))
        with host_arrays_on(device_for(target)):
            compiled = strided_product[(1,)](a, b, c, used, *strides, m, n, depth)
        np.testing.assert_array_equal(c, a.astype(int) @ b.astype(int) if used > 0 else 0)
    return compiled.explain()


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("shape", "orders", "dtype", "how"),
    [
        ((128, 80, 32), "FF", "f4", "A transposed in registers; B transposed in registers into panels"),
        ((20, 67, 5), "CC", "f4", "B packed into panels"),
        ((20, 76, 12), "FF", "f4", "A transposed in registers"),
        ((20, 12, 12), "FF", "f4", "A read in place"),
        ((128, 48, 32), "FC", "f8", "A read in place, except at an edge; B packed into panels"),
        ((40, 80, 32), "CC", "f4", "B read in place"),
        ((24, 24, 8), "FF", "f8", "in f64"),
        ((64, 16, 16), "CF", "i1", "B transposed in registers into panels"),
        ((20, 48, 6), "FC", "i1", "B packed into panels"),
        ((3, 64, 16), "CC", "f2", "16 rows of B at a time"),
        ((1, 1040, 20), "CC", "f4", "8 rows of B at a time; A copied in scratch memory; B read in place"),
        ((11, 272, 16), "FC", "bfloat16", "8 rows of B at a time"),
        ((2, 512, 8), "CC", "i1", "8 rows of B at a time"),
        ((1, 32, 64), "CF", "f4", "with vectors along K; A read in place, except at an edge; B read in place"),
        ((7, 6, 128), "FF", "bfloat16", "with vectors along K"),
        ((2, 5, 48), "CF", "f8", "with vectors along K"),
        ((3, 16, 96), "CF", "i1", "with vectors along K"),
    ],
)
def test_every_blocking_gives_the_exact_product(target, shape, orders, dtype, how):
    assert how in check(target, shape, orders, dtype)


@on_x86
@pytest.mark.parametrize(
    ("target", "dtype", "instruction"),
    [
        ("cpu:amx", "bfloat16", "AMX"),
        ("cpu:amx", "i1", "AMX"),
        ("cpu:avx512bf16", "bfloat16", "AVX-512 BF16"),
        ("cpu:avx512vnni", "i1", "VNNI"),
        ("cpu:avxvnni", "i1", "VNNI"),
    ],
)
@pytest.mark.parametrize(
    ("shape", "orders"), [((16, 16, 128), "CC"), ((48, 48, 16), "FF"), ((20, 144, 24), "CF"), ((24, 32, 20), "FC")]
)
def test_every_extension_gives_the_exact_product(target, dtype, instruction, shape, orders):
    assert f"by {instruction}," in check(target, shape, orders, dtype)


@on_x86
@pytest.mark.parametrize(
    ("shape", "dtype", "how"),
    [((17, 16, 8), "i1", "by VNNI"), ((32, 16, 6), "i1", "by pmaddwd"), ((32, 16, 4), "bfloat16", "in f32")],
)
def test_a_shape_that_does_not_fit_the_tile_registers_takes_the_next_instruction(shape, dtype, how):
    assert how in check("cpu:amx", shape, "CC", dtype)


@tegula.jit
def chained_products(a, b, c, M: tl.constexpr):
    """A batch of products whose factors are stored tiles, and whose accumulator is needed again."""
    batch = tl.arange(0, 2)[:, None, None]
    rows = tl.arange(0, M)[None, :, None]
    inner = tl.arange(0, 32)
    left = tl.load(a + (batch * M + rows) * 32 + inner)
    right = tl.load(b + (batch * 32 + inner[:, None]) * 32 + inner)
    first = tl.dot(left, right, out_dtype=c.dtype.element_ty)
    second = tl.dot(left, right.permute(0, 2, 1), first, out_dtype=first.dtype)
    tl.store(c + (batch * M + rows) * 32 + inner, first + second)


@pytest.mark.parametrize("target", ["cpu", pytest.param("cpu:amx", marks=on_x86)])
@pytest.mark.parametrize(("rows", "dtype"), [(128, "bfloat16"), (32, "i1"), (2, "bfloat16")])
def test_stored_factors_and_a_kept_accumulator(target, rows, dtype):
    a = whole_numbers((2, rows, 32), dtype)
    b = whole_numbers((2, 32, 32), dtype, seed=1)
    c = np.zeros((2, rows, 32), SUMS.get(dtype, "f4"))
    with host_arrays_on(device_for(target)):
        chained_products[(1,)](a, b, c, rows)
    np.testing.assert_array_equal(c, a.astype(int) @ (2 * b.astype(int) + b.astype(int).mT))


@pytest.mark.parametrize(
    "target", ["cpu", *(pytest.param(f"cpu:{name}", marks=on_x86) for name in ("amx", "avx512bf16"))]
)
@pytest.mark.parametrize("tiny", ["a", "b"])
def test_a_subnormal_bfloat16_times_a_large_one_counts(target, tiny):
    """Small multiples of the least number are subnormal, and the others of its matrix are the least normal one."""
    scales = {"a": 2.0**100, "b": 2.0**100, tiny: 2.0**-133}
    a = whole_numbers((16, 16), "f8")
    b = whole_numbers((16, 48), "f8")
    (a if tiny == "a" else b)[::2, 1::3] = 128
    c = np.zeros((16, 48), np.float32)
    factors = (a * scales["a"]).astype("bfloat16"), (b * scales["b"]).astype("bfloat16")
    with host_arrays_on(device_for(target)):
        strided_product[(1,)](*factors, c, 16, (16, 1), (48, 1), 16, 48, 8)
    np.testing.assert_array_equal(c, a @ b * 2.0**-33)


@pytest.mark.parametrize("target", [pytest.param(f"cpu:{name}", marks=on_x86) for name in ("amx", "avx512bf16")])
@pytest.mark.parametrize("tiny", ["a", "b"])
def test_a_subnormal_bfloat16_times_an_infinity_is_infinite(target, tiny):
    """The second step along K meets the infinities that the first has left, of either sign."""
    a = np.ones((16, 16))
    b = np.ones((16, 48))
    small, large = (a, b.T) if tiny == "a" else (b.T, a)
    small[1:4, 9] = 2.0**-130, -(2.0**-130), 0
    large[5:8, 9] = np.inf
    large[6:8, 2] = np.inf, -np.inf
    c = np.zeros((16, 48), np.float32)
    with host_arrays_on(device_for(target)), np.errstate(invalid="ignore"):
        strided_product[(1,)](a.astype("bfloat16"), b.astype("bfloat16"), c, 16, (16, 1), (48, 1), 16, 48, 8)
        np.testing.assert_array_equal(c, (a[:, :, None] * b).sum(1))
