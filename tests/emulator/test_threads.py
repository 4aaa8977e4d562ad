"""Plain kernels: threads, warps, atomics and launches, and the findings that they can earn."""

import numpy as np
import pytest

from tests.emulator import EmulatorError, build
from tests.emulator.reference import launch


def kernel(body, parameters="int* x", attributes=""):
    head = f'extern "C" __global__ void {attributes} run({parameters})'
    locals_ = "extern __shared__ __align__(1024) char shared[]; int* s = (int*)shared; const int t = threadIdx.x;"
    return build(f'{head} {{ {locals_}\n#line 10 "model.py"\n{body}\n}}', "run")


def test_a_sum_over_many_full_blocks():
    module = kernel(
        """int v = x[blockIdx.x * 1024 + t];
        for (int step = 16; step; step /= 2) v += __shfl_xor_sync(~0u, v, step);
        if (t % 32 == 0) s[t / 32] = v;
        __syncthreads();
        if (t < 32) asm volatile("red.relaxed.gpu.global.add.s32 [%0], %1;" :: "l"(total), "r"(s[t]) : "memory");""",
        "const int* x, int* total",
    )
    x, total = np.arange(40 * 1024, dtype=np.int32), np.zeros(1, np.int32)
    launch(module, (40,), 1024, 128, x, total)
    assert total[0] == x.sum()


def test_shuffles_keep_to_their_segments():
    module = kernel(
        """x[t] = __shfl_up_sync(~0u, t + 0.0, 2, 8); x[32 + t] = __shfl_down_sync(~0u, t + 0.f, 3, 16);
        x[64 + t] = __shfl_sync(~0u, (long long)t << 32, 9, 4) >> 32;
        x[96 + t] = t < 16 ? __ballot_sync(0xFFFF, t % 2) : __shfl_xor_sync(0xFFFF0000, t, 1);"""
    )
    x, t = np.zeros((4, 32), np.int32), np.arange(32)
    launch(module, (1,), 32, 0, x)
    expected = [t - 2 * (t % 8 >= 2), t + 3 * (t % 16 < 13), t // 4 * 4 + 1, np.where(t < 16, 0xAAAA, t ^ 1)]
    np.testing.assert_array_equal(x, expected)


def test_blocks_may_wait_for_blocks_that_have_yet_to_start():
    module = kernel(
        """int seen = 0;
        if (t == 0) asm volatile("atom.acq_rel.gpu.global.add.s32 %0, [%1], 1;" : "=r"(seen) : "l"(x));
        while (t == 0 && seen < 40) asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(seen) : "l"(x));
        __syncthreads();
        x[1 + blockIdx.y * gridDim.x + blockIdx.x] = x[0];"""
    )
    x = np.zeros(41, np.int32)
    launch(module, (8, 5), 64, 0, x)
    assert (x == 40).all()


def test_parameters_have_the_alignment_of_c():
    module = kernel("x[0] = a + c + map.x;", "char a, int* x, short c, const __grid_constant__ int4 map")
    assert module.parameters == [(0, 1), (8, 8), (16, 2), (32, 16)]
    x = np.zeros(1, np.int32)
    launch(module, (1,), 1, 0, 1, x, -20, np.full(4, 300, np.int32).tobytes())
    assert x[0] == 281


FAULTS = {
    "x[64] = 1;": "global store out of bounds: 4 bytes at offset 256",
    "x[0] = ((const int*)x)[64];": "global load out of bounds",
    "int4 v = *(const int4*)(x + 1); x[1] = v.y;": "misaligned global load",
    "*(int2*)(s + 1) = make_int2(1, 2);": "misaligned shared store",
    "s[t + 1] = t;": "shared store out of bounds",
    'asm("ld.global.v2.u32 {%0, %1}, [%2 + 4];" : "=r"(x[0]), "=r"(x[1]) : "l"(x));': "misaligned vector",
    "if (t == 0) s[0] = 1; x[t] = s[0]; if (t == 0) s[0] = 2;": "race",
    "s[t] = t; __syncthreads(); x[t] = s[63 - t]; s[t] = 0;": "race",
    "s[t] = t; x[t] = s[t ^ 1];": "race",
    "if (t == 37) __trap();": r"trap\n  in thread 37 of block \(0, 0, 0\) at model.py:21$",
    "x[t] = t / x[t];": "division by zero",
    "if (t % 2) __syncthreads(); else __syncthreads();": "divergent",
    "if (t < 16) x[t] = __shfl_sync(~0u, t, 0); __syncthreads();": "divergent",
    'asm volatile("bar.sync 1, 96;");': "threads 0-63: waits at barrier 1 at model.py:25",
    "while (t == 0 && !*(volatile int*)x);": "every resident block spins",
    "x[t] = (x[t] + 65536) * 65536;": "signed product overflows",
    "x[t] = (int)t + 2147483647;": "signed sum overflows",
}


@pytest.fixture(scope="module")
def faulty():
    cases = "".join(f"\ncase {i}: {{ {body} }} break;" for i, body in enumerate(["", *FAULTS]))
    return kernel(f"switch (fault) {{ {cases} case -1: while (true); case -2: *(int*)8 = 0; }}", "int* x, int fault")


@pytest.mark.parametrize(("fault", "finding"), list(enumerate(FAULTS.values(), 1)))
def test_a_fault_is_a_finding_and_leaves_the_emulator_usable(faulty, fault, finding):
    x = np.zeros(64, np.int32)
    with pytest.raises(EmulatorError, match=finding):
        launch(faulty, (1,), 64, 256, x, fault)
    launch(faulty, (1,), 64, 256, x, 0)


@pytest.mark.parametrize(("fault", "finding"), [(-1, "still running"), (-2, "illegal access to address 0x8")])
def test_the_process_survives_an_endless_loop_and_a_crash(faulty, fault, finding):
    with pytest.raises(EmulatorError, match=finding):
        launch(faulty, (1,), 1, 0, 0, fault, ranges=None, seconds=1)


def test_launches_that_the_driver_refuses():
    module = kernel("", attributes="__launch_bounds__(2 * 64) __cluster_dims__(2, 1, 1)")
    for *launched, problem in [((3,), 32, 0, "cluster"), ((2,), 160, 0, "threads"), ((2,), 32, 1 << 18, "shared")]:
        with pytest.raises(EmulatorError, match=f"cannot launch.*{problem}"):
            launch(module, *launched, 0)


@pytest.mark.parametrize(
    ("ptx", "problem"),
    [
        ("frob.b32 %0, %0;", "no model of this"),
        ("add.cc.s32 %0, %0, 1;", r"no model of \.cc"),
        ("not.b32 %0, y;", "y is"),
    ],
)
def test_ptx_without_a_model_is_refused(ptx, problem):
    with pytest.raises(EmulatorError, match=problem):
        kernel(f'asm("{ptx}" : "+r"(x[0]));')
