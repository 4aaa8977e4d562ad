import gc
import os
import time
import weakref

import numpy as np
import pytest

import tegula
import tegula.language as tl
from tegula.driver import Buffer, Stream
from tegula.driver.cuda import context, graphs
from tegula.driver.cuda.device import cuda_device
from tegula.errors import DeviceError
from tests.capturing import capturing
from tests.driver.recorder import Recorder


@pytest.fixture(params=["stand-in", pytest.param("gpu", marks=pytest.mark.gpu)])
def gpu(request):
    return Recorder() if request.param == "stand-in" else cuda_device(0)


def test_what_a_capture_allocates_lives_as_long_as_the_graph(gpu):
    owners = []

    def work():
        buffer = Buffer(1024, "int8", gpu)
        buffer.zero()
        owners.append(weakref.ref(buffer._owner))

    with Stream(gpu) as stream:
        with graphs.captured(gpu, stream.handle, work) as replay:
            Buffer(1, "int8", gpu)
            assert owners[0]() is not None
            replay()
            stream.synchronize()
        deadline = time.monotonic() + 10  # the driver says so from a thread of its own
        while owners[0]() is not None and time.monotonic() < deadline:
            Buffer(1, "int8", gpu)
    assert owners[0]() is None


def test_a_consumer_that_is_being_captured_waits_for_nothing_outside():
    gpu = Recorder()
    buffer, consumer = Buffer(1, "int8", gpu), Stream(gpu)
    with graphs.captured(gpu, consumer.handle, lambda: buffer.__dlpack__(stream=consumer.handle)):
        assert "cuStreamWaitEvent" not in gpu.driver.latest


def test_what_would_wait_is_refused_and_leaves_the_capture_whole(gpu):
    buffer = Buffer.from_numpy([1, 2, 3, 4], gpu)

    def work():
        for waiting in buffer.numpy, lambda: buffer.write(5):
            with pytest.raises(DeviceError, match="outside the capture"):
                waiting()
        buffer.as_strided([2], [2]).zero()

    with Stream(gpu) as stream, graphs.captured(gpu, stream.handle, work) as replay:
        assert buffer.numpy().tolist() == [1, 2, 3, 4]
        replay()
        assert buffer.numpy().tolist() == [0, 2, 0, 4]


@pytest.mark.gpu
@pytest.mark.parametrize("make", [lambda gpu: Buffer(1 << 24, "int8", gpu), Stream, lambda gpu: gpu.event()])
def test_what_is_dropped_during_pytorchs_capture_leaves_it_whole(make):
    """The garbage collector may run a finaliser at any time."""
    torch = pytest.importorskip("torch")
    x, graph = torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph()
    held = [make(cuda_device(0))]
    with capturing(graph):
        held.clear()
        x += 1
    graph.replay()
    assert x.tolist() == [1] * 4


def collecting_kernel(garbage):
    """Drops the garbage while it is compiled, as the collector may."""

    @tegula.constexpr_function
    def collect():
        garbage.clear()
        gc.collect(0)
        return 1

    @tegula.jit
    def kernel(x):
        tl.store(x, collect())

    return kernel


def test_a_finaliser_that_runs_while_a_kernel_compiles_may_call_the_driver_beside_a_capture(monkeypatch):
    gpu, statuses = Recorder(), []
    monkeypatch.setattr(context, "_started", {os.getpid(): gpu.driver})
    with gpu.context.current():
        garbage = [Stream(gpu)]
        address = gpu.context.call("cuMemAlloc", 16)
        weakref.finalize(garbage[0], lambda: statuses.extend(gpu.driver.cuMemFree(address)))
        kernel = collecting_kernel(garbage).for_target("cpu")
        with Stream(gpu) as stream, graphs.captured(gpu, stream.handle, lambda: kernel.compile(np.zeros(1))):
            assert statuses == [0]


@pytest.mark.gpu
def test_an_old_graph_that_is_collected_while_a_kernel_compiles_leaves_pytorchs_capture_whole():
    torch = pytest.importorskip("torch")
    x, graph, garbage = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph(), [torch.cuda.CUDAGraph()]
    with capturing(garbage[0]):
        x += 2
    kernel = collecting_kernel(garbage)
    with capturing(graph):
        kernel[(1,)](x)
    graph.replay()
    assert not garbage
    assert x.item() == 1
