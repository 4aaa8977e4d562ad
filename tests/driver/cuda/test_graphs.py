import time
import weakref

import pytest

from tegula.driver import Buffer, Stream
from tegula.driver.cuda import graphs
from tegula.driver.cuda.device import cuda_device
from tegula.errors import DeviceError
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
    with torch.cuda.graph(graph):
        held.clear()
        x += 1
    graph.replay()
    assert x.tolist() == [1] * 4
