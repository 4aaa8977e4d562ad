"""CuPy's arrays and streams on a real GPU, alone and beside PyTorch's."""

import pytest
import torch

import tegula
from tests.capturing import capturing
from tests.runtime.kernels import add, increment

pytestmark = pytest.mark.gpu


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


def delay(stream):
    with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
        torch.cuda._sleep(20_000_000)


@pytest.mark.parametrize("late", ["producer", "launch"])
def test_a_launch_on_another_stream_keeps_its_place_in_cupys(cupy, late):
    kernel, x = tegula.jit(increment), cupy.zeros(1024, cupy.float32)
    theirs, ours = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    for value in range(1, 6):
        torch.cuda.synchronize()
        with theirs:
            delay(theirs if late == "producer" else ours)
            x.fill(10 * value)
            kernel[(1,)](x, 1024, 1024, stream=ours)
            seen = x.copy()
        torch.cuda.synchronize()
        assert (seen.get() == 10 * value + 1).all()


def test_pytorchs_stream_waits_for_cupys(cupy):
    kernel, x, out = tegula.jit(add), cupy.zeros(16, cupy.float32), torch.zeros(16, device="cuda")
    theirs = cupy.cuda.Stream(non_blocking=True)
    for value in range(1, 6):
        torch.cuda.synchronize()
        with theirs, torch.cuda.stream(torch.cuda.Stream()):
            delay(theirs)
            x.fill(value)
            kernel[(1,)](x, x, out, 16)
        torch.cuda.synchronize()
        assert (out == 2 * value).all()


def test_cupy_captures_a_launch(cupy):
    kernel, x, stream = tegula.jit(increment), cupy.zeros(16, cupy.float32), cupy.cuda.Stream(non_blocking=True)
    torch.cuda.synchronize()
    with stream:
        stream.begin_capture()
        for _ in range(4):
            kernel[(1,)](x, 16, 16, stream=stream)
        graph = stream.end_capture()
        graph.launch()
        graph.launch()
    stream.synchronize()
    assert (x.get() == 8).all()


def test_pytorch_captures_a_launch_that_reads_cupys_array(cupy):
    kernel, x, out = tegula.jit(add), cupy.ones(16, cupy.float32), torch.zeros(16, device="cuda")
    with capturing(graph := torch.cuda.CUDAGraph()):
        for _ in range(4):
            kernel[(1,)](x, out, out, 16)
    graph.replay()
    assert (out == 4).all()
