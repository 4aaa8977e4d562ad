"""float64 and fp8 products by `mma.sync`. Small integers multiply exactly."""

import ml_dtypes
import numpy as np
import pytest

import tegula
import tegula.language as tl
from tegula.runtime.devices import host_arrays_on
from tests.emulator.device import emulated_device

GPUS = [pytest.param(name, marks=pytest.mark.gpu) for name in ("gpu", "gpu80")]
FP8 = ml_dtypes.float8_e4m3fn


@tegula.jit
def product(a, b, c, k, a_row, a_inner, b_inner, b_column, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    rows = tl.arange(0, M)[:, None]
    columns = tl.arange(0, N)[None, :]
    total = tl.zeros((M, N), c.dtype.element_ty)
    for done in range(0, k, K):
        inner = done + tl.arange(0, K)
        x = tl.load(a + rows * a_row + inner[None, :] * a_inner)
        y = tl.load(b + inner[:, None] * b_inner + columns * b_column)
        total = tl.dot(x, y, total, out_dtype=total.dtype)
    tl.store(c + rows * N + columns, total)


def arguments(tile, orders, a_type, b_type, sum_type):
    m, n, depth = tile
    chance = np.random.default_rng(0)
    a = chance.integers(-3, 4, (m, 3 * depth)).astype(a_type, order=orders[0])
    b = chance.integers(-3, 4, (3 * depth, n)).astype(b_type, order=orders[1])
    strides = [stride // a.itemsize for stride in (*a.strides, *b.strides)]
    return a, b, np.zeros((m, n), sum_type), 3 * depth, *strides, *tile


def assert_is_product(a, b, c, *_):
    np.testing.assert_array_equal(c, a.astype(np.float64) @ b.astype(np.float64))


@pytest.mark.parametrize("backend", ["emulator", "emulator80", *GPUS], indirect=True)
@pytest.mark.parametrize(("tile", "orders"), [((64, 64, 16), "CC"), ((64, 32, 16), "FF"), ((20, 12, 8), "CF")])
def test_float64_runs_on_the_tensor_cores(backend, tile, orders):
    given = arguments(tile, orders, np.float64, np.float64, np.float64)
    given[0][0, 0] += 2**-40  # which float32 would lose
    compiled = product[(1,)](*given)
    assert ("m8n8k4" if backend.target == "sm_80" else "m16n8k8") in compiled.asm["ptx"]
    assert_is_product(*given)


@pytest.mark.parametrize(("target", "depth", "reason"), [("sm_89", 16, "no faster"), ("sm_90a", 4, "multiple of 8")])
def test_float64_says_why_it_uses_fma(target, depth, reason):
    compiled = product.for_target(target).compile(*arguments((32, 32, depth), "CC", *[np.float64] * 3))
    assert reason in compiled.explain()
    assert "mma.sync" not in compiled.asm["ptx"]


@pytest.mark.parametrize(("orders", "instruction"), [("CF", "m16n8k32.row.col.f32.e4m3.e5m2"), ("CC", "m16n8k16")])
def test_fp8_is_not_widened_on_ada_where_k_is_contiguous(orders, instruction):
    given = arguments((64, 32, 64), orders, FP8, ml_dtypes.float8_e5m2, np.float32)
    with host_arrays_on(emulated_device("sm_89")):
        compiled = product[(1,)](*given)
    assert instruction in compiled.asm["ptx"]
    assert ("mma_then_add" in compiled.asm["cuda"]) == (orders == "CF")
    assert_is_product(*given)


@pytest.mark.parametrize("backend", GPUS[:1], indirect=True)
def test_adas_schedule_for_fp8_is_right_on_any_later_gpu(backend):
    if backend.target in ("sm_80", "sm_86", "sm_87"):
        pytest.skip("needs fp8")
    given = arguments((64, 32, 64), "CF", FP8, FP8, np.float32)
    scheduled = product.for_target("sm_89").compile(*given).asm["scheduled"]
    tegula.compile(scheduled, backend.target)[(1,)](*given[:-3])
    assert_is_product(*given)
