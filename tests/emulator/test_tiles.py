"""The forms of TMA and the tensor cores that the reference kernels do not use, laid out as in the PTX manual."""

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn, float8_e5m2

from tests.emulator import EmulatorError, build, encode_tiled
from tests.emulator.reference import FLOAT32, KERNELS, launch

TYPES = {"f16": np.float16, "tf32": np.float32, "s8": np.int8, "e4m3": float8_e4m3fn, "e5m2": float8_e5m2}
LANE = np.arange(32)


def kernel(parameters, body):
    head = f'extern "C" __global__ void run({parameters})'
    shared = "extern __shared__ char shared[]; const u32 s = smem_addr(shared), t = threadIdx.x;"
    return build(f"{(KERNELS / 'primitives.cuh').read_text()}{head} {{ {shared} {body} }}", "run")


def matrix(rows, kind):
    """Small integers, 32 bytes to a row."""
    dtype = np.dtype(TYPES[kind])
    return np.random.default_rng(rows).integers(-4, 5, (rows, 32 // dtype.itemsize)).astype(dtype)


def a_fragments(a):
    words = a.view(np.uint32).reshape(-1, 16, 8)
    return np.stack([words[:, LANE // 4 + down, LANE % 4 + right] for right in (0, 4) for down in (0, 8)], -1).copy()


def product_fragments(a, b):
    c = (a.astype(np.float64) @ b.astype(np.float64).T).reshape(-1, 16, 8)
    return np.stack([c[:, LANE // 4 + down, LANE % 4 * 2 + right] for down in (0, 8) for right in (0, 1)], -1)


def assert_fragments(d, a, b):
    np.testing.assert_array_equal(d, product_fragments(a, b))


def accumulator(kind, warps):
    dtype, name, constraint = (np.int32, "s32", "r") if kind == "s8" else (np.float32, "f32", "f")
    return np.zeros((warps, 32, 4), dtype), name, ", ".join(f'"+{constraint}"(d[{i}])' for i in range(4))


@pytest.mark.parametrize(("a_type", "b_type"), [("f16", "f16"), ("tf32", "tf32"), ("s8", "s8"), ("e4m3", "e5m2")])
def test_mma_sync(a_type, b_type):
    a, b = matrix(16, a_type), matrix(8, b_type)
    d, result, outputs = accumulator(a_type, 1)
    ptx = f"mma.sync.aligned.m16n8k{a.shape[1]}.row.col.{result}.{a_type}.{b_type}.{result}"
    module = kernel(
        f"uint4* a, u32* b, {'int' if a_type == 's8' else 'float'}* d",
        f"""d += 4 * t; b += t / 4 * 8 + t % 4;
        asm("{ptx} {{%0, %1, %2, %3}}, {{%4, %5, %6, %7}}, {{%8, %9}}, {{%0, %1, %2, %3}};" : {outputs}
            : "r"(a[t].x), "r"(a[t].y), "r"(a[t].z), "r"(a[t].w), "r"(b[0]), "r"(b[4]));""",
    )
    launch(module, (1,), 32, 0, a_fragments(a), b, d)
    assert_fragments(d, a, b)


@pytest.mark.parametrize(
    ("a_type", "b_type", "options"), [("f16", "f16", ", 1, 1, 1"), ("s8", "s8", ""), ("e5m2", "e4m3", ", 1, 1")]
)
def test_wgmma_from_registers_and_unswizzled_memory(a_type, b_type, options):
    a, b = matrix(64, a_type), matrix(8, b_type)
    # Core matrices of eight 16-byte rows, one after the other along K. The float16 B has N contiguous.
    stored = b.T.copy() if b_type == "f16" else b.reshape(8, 2, -1).transpose(1, 0, 2).copy()
    d, result, outputs = accumulator(a_type, 4)
    ptx = f"wgmma.mma_async.sync.aligned.m64n8k{a.shape[1]}.{result}.{a_type}.{b_type}"
    module = kernel(
        f"uint4* a, u32* b, {'int' if a_type == 's8' else 'float'}* d",
        f"""d += 4 * t; ((u32*)shared)[t % 64] = b[t % 64];
        fence_async_proxy(); __syncthreads(); wgmma_fence();
        asm("{ptx} {{%0, %1, %2, %3}}, {{%4, %5, %6, %7}}, %8, 0{options};" : {outputs}
            : "r"(a[t].x), "r"(a[t].y), "r"(a[t].z), "r"(a[t].w), "l"(s >> 4 | 128ull >> 4 << 16));
        wgmma_commit(); wgmma_wait<0>();""",
    )
    launch(module, (1,), 128, 256, a_fragments(a), stored, d)
    assert_fragments(d, a, b)


@pytest.fixture(scope="module")
def fp8_product():
    """Multiplies 64 rows by 8, and adds the accumulator into float32 after every `run` of K."""
    outputs = ", ".join(f'"+f"(part[{i}])' for i in range(4))
    module = kernel(
        "uint4* a, u32* b, float* d, int steps, int run",
        f"""float part[4] = {{}};
        for (int step = 0; step < steps; step++, a += 128, b += 64) {{
            if (t < 64) ((u32*)shared)[t] = b[t];
            fence_async_proxy(); __syncthreads(); wgmma_fence();
            asm("wgmma.mma_async.sync.aligned.m64n8k32.f32.e4m3.e4m3"
                " {{%0, %1, %2, %3}}, {{%4, %5, %6, %7}}, %8, 1, 1, 1;" : {outputs}
                : "r"(a[t].x), "r"(a[t].y), "r"(a[t].z), "r"(a[t].w), "l"(s >> 4 | 128ull >> 4 << 16));
            wgmma_commit(); wgmma_wait<0>(); __syncthreads();
            if ((step + 1) % run == 0)
                for (int i = 0; i < 4; i++) d[4 * t + i] += part[i], part[i] = 0;
        }}""",
    )

    def multiply(a, b, run):
        steps = a.shape[1] // 32
        fragments = np.stack([a_fragments(part.copy()) for part in np.split(a, steps, 1)])
        stored = b.reshape(8, steps, 2, 16).transpose(1, 2, 0, 3).copy()
        d = np.zeros((4, 32, 4), np.float32)
        launch(module, (1,), 128, 256, fragments, stored, d, steps, run // 32)
        return d

    return multiply


@pytest.mark.parametrize(
    ("depth", "run", "on_an_h100"), [(4096, 4096, 0.066), (8192, 8192, 0.13), (32768, 32768, 0.41), (8192, 128, 0.0005)]
)
def test_fp8_sums_lose_what_they_lose_on_an_h100(fp8_product, depth, run, on_an_h100):
    rng = np.random.default_rng(0)
    a, b = (rng.random((rows, depth)).astype(float8_e4m3fn) for rows in (64, 8))
    lost = 1 - fp8_product(a, b, run) / product_fragments(a, b)
    assert lost.mean() == pytest.approx(on_an_h100, rel=0.05)


@pytest.mark.parametrize(("large", "total"), [(64, 2**13 + 31), (128, 2**14)])
def test_fp8_sums_are_exact_below_2_to_the_14(fp8_product, large, total):
    a, b = (np.ones((rows, 32), float8_e4m3fn) for rows in (64, 8))
    a[:, 0] = large
    b[:, 0] = 128
    assert (fp8_product(a, b, 32) == total).all()


@pytest.fixture(scope="module")
def round_trip():
    """Loads a 3-d box to shared offset `at`, copies its bytes to `raw`, and stores it through another map."""
    return kernel(
        "const __grid_constant__ TensorMap from, const __grid_constant__ TensorMap to, int x, int at, int n, char* raw",
        """mbar_init(s + 4096, 1); mbar_expect(s + 4096, n);
        asm("cp.async.bulk.tensor.3d.shared::cluster.global.tile.mbarrier::complete_tx::bytes"
            " [%0], [%1, {%3, -1, 1}], [%2];" :: "r"(s + at), "l"(&from), "r"(s + 4096), "r"(x));
        mbar_wait(s + 4096, 0);
        for (int i = 0; i < n; i++) raw[i] = shared[at + i];
        asm("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {0, 0, 0}], [%1];"
            "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;" :: "l"(&to), "r"(s + at));""",
    )


def move_box(module, swizzle, fill_nan=False, x=4, at=0):
    tensor = np.arange(2 * 6 * 12, dtype=np.float32).reshape(2, 6, 12)
    box, raw = np.zeros((2, 2, 8, max(swizzle, 16) // 4), np.float32)
    maps = (
        encode_tiled(
            FLOAT32, t.ctypes.data, t.shape[::-1], t.strides[1::-1], box.shape[::-1], [1] * 3, swizzle, fill_nan
        )
        for t in (tensor, box)
    )
    launch(module, (1,), 1, 4104, *maps, x, at, box.nbytes, raw, arrays=(tensor, box))
    padded = np.pad(tensor, [(0, 1), (1, 1), (0, 32)], constant_values=np.nan if fill_nan else 0)
    np.testing.assert_array_equal(box, padded[1:, :, x : x + box.shape[2]])
    return box.reshape(16, -1, 4), raw.reshape(16, -1, 4)


@pytest.mark.parametrize(("swizzle", "fill_nan"), [(0, False), (32, True), (64, False), (128, True)])
def test_tma_fills_and_swizzles(round_trip, swizzle, fill_nan):
    box, raw = move_box(round_trip, swizzle, fill_nan)
    row, chunk = np.indices(box.shape[:2])
    np.testing.assert_array_equal(raw[row, chunk ^ row * swizzle // 128 % box.shape[1]], box)


@pytest.mark.parametrize(("change", "finding"), [({"x": 2}, "misaligned TMA coordinate"), ({"at": 64}, "of 128")])
def test_tma_needs_alignment(round_trip, change, finding):
    with pytest.raises(EmulatorError, match=finding):
        move_box(round_trip, 0, **change)


@pytest.mark.parametrize(
    "change",
    [{"address": 8}, {"shape": (0, 4)}, {"strides_bytes": (40,)}, {"box": (3, 4)}, {"box": (4, 257)}, {"box": (16, 4)}],
)
def test_maps_that_the_driver_refuses(change):
    valid = {"address": 64, "shape": (8, 4), "strides_bytes": (32,), "box": (8, 4), "element_strides": (1, 1)}
    assert len(encode_tiled(FLOAT32, **valid, swizzle_bytes=32, fill_nan=False)) == 128
    with pytest.raises(EmulatorError, match="invalid tensor map"):
        encode_tiled(FLOAT32, **valid | change, swizzle_bytes=32, fill_nan=False)
