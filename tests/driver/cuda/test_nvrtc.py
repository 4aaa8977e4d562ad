import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tegula.backends.cuda import nvrtc
from tegula.errors import DeviceError

AXPY = 'extern "C" __global__ void axpy(float* x, float a) { x[0] = x[1] * a + x[2]; }'


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_a_kernel_gives_a_cubin_and_ptx_with_lines(target):
    binary = nvrtc.compile_source(AXPY, "axpy", target)
    assert binary.cubin.startswith(b"\x7fELF")
    assert f".target {target}" in binary.ptx and ".loc" in binary.ptx and "\0" not in binary.ptx
    assert (binary.registers > 0, binary.spilled_bytes, binary.warnings) == (True, 0, ())
    assert re.fullmatch(r"\d+\.\d+", nvrtc.version())


def test_fusion_can_be_switched_off():
    assert "fma." in nvrtc.compile_source(AXPY, "axpy", "sm_80").ptx
    assert "fma." not in nvrtc.compile_source(AXPY, "axpy", "sm_80", fuse=False).ptx


def test_threads_with_the_same_source_share_one_compile():
    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(lambda _: nvrtc.compile_source(f"{AXPY} // shared", "axpy", "sm_80"), range(4))
    assert all(other is first for other in others)


def test_spills_are_counted():
    source = """extern "C" __global__ void __maxnreg__(32) crowd(volatile float* x) {
        float kept[48];
        _Pragma("unroll") for (int i = 0; i < 48; ++i) kept[i] = x[i];
        _Pragma("unroll") for (int i = 0; i < 48; ++i) x[i] = kept[47 - i];
    }"""
    binary = nvrtc.compile_source(source, "crowd", "sm_80")
    assert binary.registers <= 32 and binary.spilled_bytes > 0


def test_an_ignored_setmaxnreg_is_reported():
    source = 'extern "C" __global__ void give(int* x) { asm volatile("setmaxnreg.dec.sync.aligned.u32 40;"); *x = 1; }'
    (warning,) = nvrtc.compile_source(source, "give", "sm_90a").warnings
    assert "setmaxnreg" in warning


def test_a_serialised_wgmma_is_reported():
    source = r"""extern "C" __global__ void stall(float* x, unsigned long long a, int n) {
        float d[4] = {};
        for (int i = 0; i < n; ++i) {
            asm volatile("wgmma.fence.sync.aligned;");
            asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {%0,%1,%2,%3}, %4, %4, 1, 1, 1, 0, 0;"
                         : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "l"(a));
            printf("%d", i);
            asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;");
        }
        *x = d[0];
    }"""
    assert any("serialized" in warning for warning in nvrtc.compile_source(source, "stall", "sm_90a").warnings)


def test_a_failure_holds_the_log():
    with pytest.raises(nvrtc.NvrtcFailure, match="cannot compile broken for sm_80") as caught:
        nvrtc.compile_source("__global__ void broken() { missing(); }", "broken", "sm_80")
    assert '"missing" is undefined' in caught.value.log


def test_missing_bindings_name_the_way_out(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    nvrtc._library.cache_clear()
    with pytest.raises(DeviceError, match=r"cuda-bindings.*pip install 'tegula\[cuda\]'"):
        nvrtc.compile_source(f"{AXPY} // not compiled before", "axpy", "sm_80")
