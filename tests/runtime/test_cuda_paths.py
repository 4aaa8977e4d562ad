"""What the runtime does only for a GPU, with the emulator behind Tegula's own CUDA device."""

import json
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tegula
import tegula.language as tl
from tegula import cache
from tegula.driver import Buffer, Stream
from tegula.runtime.tuning import timing
from tests.emulator.device import EmulatedDevice
from tests.runtime.kernels import increment, put


class Gpu(EmulatedDevice):
    needs_arrays = False  # as on hardware, launches are warm and are timed by events


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(timing, "_FLUSH_BYTES", 256)
    return Gpu("sm_90a")


@tegula.jit
def product(a, b, out):
    total = tl.zeros((64, 64), tl.float32)
    for k in range(0, a.shape[1], 64):
        total += tl.dot(a.load([0, k]), b.load([k, 0]))
    tl.store(out + tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64), total)


def operands(gpu, stride):
    """Descriptors of two matrices of ones, and room for their product."""
    ones = Buffer.from_numpy(np.ones(64 * stride, np.float16), gpu)
    matrix = tegula.TensorDescriptor(ones, [64, 64], [stride, 1], [64, 64])
    return matrix, matrix, Buffer((64, 64), np.float32, gpu)


@pytest.mark.usefixtures("route")
def test_warm_launches_join_the_selected_stream(gpu):
    kernel, x, streams = tegula.jit(increment), Buffer.from_numpy(np.zeros(16), gpu), [Stream(gpu), Stream(gpu)]
    for stream in streams * 2:
        with stream:
            compiled = kernel[(1,)](x, 16, 16)
        assert gpu.driver.latest_stream == stream.handle
    for stream in streams * 2:
        compiled[(1,)](x, 16, stream=stream)
        assert gpu.driver.latest_stream == stream.handle
    kernel[(1,)](x, 16, 16)
    assert gpu.driver.latest_stream == 0
    assert_array_equal(x.numpy(), 9)


@pytest.mark.usefixtures("empty_cache")
def test_tuning_waits_for_a_capture_to_end_and_then_restores_device_memory(gpu):
    kernel = tegula.autotune([tegula.Config({"BLOCK": size}) for size in (16, 32)], [], rep=1)(tegula.jit(increment))
    x = Buffer.from_numpy(np.zeros(16), gpu)
    with Stream(gpu) as stream:
        gpu.driver.graphs[stream.handle] = []
        kernel[(1,)](x, 16)
        (captured,) = gpu.driver.graphs.pop(stream.handle)
        captured()
        assert not kernel.cache
        kernel[(1,)](x, 16)
        assert_array_equal(x.numpy(), 2)
    assert len(kernel.configs_timings) == 2


def test_a_trace_has_a_track_for_the_gpu_and_benchmarks_use_its_events(gpu, tmp_path):
    launch = partial(tegula.jit(increment)[(1,)], Buffer.from_numpy(np.zeros(16), gpu), 16, 16)
    assert tegula.testing.do_bench(launch, warmup=0, rep=1) > 0
    assert "cuEventElapsedTime" in gpu.driver.latest
    with tegula.profile(tmp_path / "trace.json"):
        launch()
    track, kernel = json.loads((tmp_path / "trace.json").read_text())["traceEvents"][-2:]
    assert (track["args"]["name"], kernel["cat"], kernel["tid"]) == ("GPU 0, stream 0x0", "kernel", track["tid"])


def test_a_saved_kernel_serves_strides_that_tma_cannot(gpu, tmp_path, work, empty_cache):
    compiled = product.compile(*operands(gpu, 72))
    assert compiled.artifact.cuda.tensor_maps
    assert sorted(compiled.asm) == ["cubin", "cuda", "ir", "ptx", "scheduled"]
    compiled.save(tmp_path / "product")
    cache.clear()
    work.clear()
    loaded = tegula.load(tmp_path / "product")
    assert loaded.artifact == compiled.artifact
    for stride in 72, 72, 72, 67:
        loaded[(1,)](*(arguments := operands(gpu, stride)))
        assert_array_equal(arguments[-1].numpy(), 64)
    assert work == []


def test_scheduled_text_compiles_and_names_a_guard_that_it_cannot_do_without(gpu):
    compiled = tegula.compile(product.compile(*operands(gpu, 72)).asm["scheduled"], target="sm_90a")

    def launch(stride):
        a, b, out = operands(gpu, stride)
        compiled[(1,)](*(part for each in (a, b) for part in (each.base, *each.shape, *each.strides)), out)
        return out.numpy()

    assert_array_equal(launch(72), 64)
    with pytest.raises(tegula.LaunchError, match="condition that these arguments break"):
        launch(67)
    with pytest.raises(tegula.CompilationError, match="scheduled IR is for a GPU"):
        tegula.compile(compiled.asm["scheduled"], target="cpu")


def test_code_for_another_device_is_refused():
    compiled = tegula.jit(put).for_target("sm_90a").compile(np.zeros(1), 3)
    with pytest.raises(tegula.LaunchError, match="compiled for sm_90a, but its arguments run on cpu"):
        compiled[(1,)](np.zeros(1), 3)
    with pytest.raises(tegula.DeviceError, match="compiled for sm_90a, which the Emulated Ampere cannot run"):
        compiled[(1,)](Buffer(1, np.float64, Gpu("sm_80")), 3)


def test_scheduled_text_needs_no_guard_that_only_made_its_code_cheaper(gpu):
    @tegula.jit
    def quotients(out, divisor):
        at = tl.arange(0, 64)
        tl.store(out + at, at // divisor)

    out = Buffer(64, np.int32, gpu)
    compiled = tegula.compile(quotients.compile(out, 3).asm["scheduled"], target="sm_90a")
    assert compiled.artifact.guards
    for divisor in 3, -3, -5, -7, 5:
        compiled[(1,)](out, divisor)
        assert_array_equal(out.numpy(), np.trunc(np.arange(64) / divisor))
