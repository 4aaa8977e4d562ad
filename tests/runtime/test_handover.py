"""Arrays that come through DLPack are ordered with the stream that the launch really takes."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import tegula
from tegula.driver import Buffer, Stream
from tegula.driver.cuda import device as cuda
from tegula.runtime.arrays import BufferAdapter, register_adapter
from tegula.runtime.streams import stream_handle
from tests.emulator.device import EmulatedDevice
from tests.runtime.kernels import add, put_at


class Foreign:
    """A library's array, which notes the streams that it is told."""

    def __init__(self, gpu, stream=None, shape=16):
        self.buffer, self.told = Buffer.from_numpy(np.ones(shape, np.float32), gpu), []
        if stream is not None:
            self.__cuda_array_interface__ = {"stream": stream}

    def __dlpack_device__(self):
        return self.buffer.__dlpack_device__()

    def __dlpack__(self, stream=None, **options):
        self.told.append(stream)
        return self.buffer.__dlpack__(stream=-1, **options)


class Streamed(Buffer):
    """An array of a library that has a current stream, as PyTorch does."""

    current = 0


class StreamedAdapter(BufferAdapter):
    def stream_reader(self, device):
        return lambda: Streamed.current


register_adapter(Streamed, StreamedAdapter())


@pytest.fixture(scope="module")
def gpu():
    device = EmulatedDevice("sm_80")
    device.needs_arrays = False  # so that launches become warm
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cuda, "_devices", {0: device})
        yield device


@pytest.mark.parametrize("way", ["handle", "protocol", "block", "library"])
def test_a_producer_is_told_the_stream_of_each_launch(gpu, way, monkeypatch):
    kernel, x, out = tegula.jit(add), Foreign(gpu), Streamed(16, np.float32, gpu)
    for stream in [Stream(gpu), Stream(gpu)] * 4:
        x.told.clear()
        monkeypatch.setattr(Streamed, "current", stream.handle if way == "library" else 0)
        if way == "block":
            with stream:
                kernel[(1,)](x, x, out, 16)
        else:
            kernel[(1,)](x, x, out, 16, stream={"handle": stream.handle, "protocol": stream}.get(way))
        assert set(x.told) == {gpu.driver.latest_stream} == {stream.handle}
    assert (out.numpy() == 2).all()


def test_an_op_tells_a_producer_the_stream_that_it_inherits(gpu, monkeypatch):
    x, out = Foreign(gpu, shape=(16, 16)), Streamed((16, 16), np.float32, gpu)
    for stream in [Stream(gpu), Stream(gpu)] * 2:
        x.told.clear()
        monkeypatch.setattr(Streamed, "current", stream.handle)
        tegula.ops.matmul(x, x, out=out)
        assert set(x.told) == {gpu.driver.latest_stream} == {stream.handle}
    assert (out.numpy() == 16).all()


def test_a_producers_own_stream_waits_for_the_launch(gpu):
    kernel, theirs, ours = tegula.jit(add), Stream(gpu), Stream(gpu)
    x = Foreign(gpu, theirs.handle)
    for _ in range(4):
        gpu.driver.latest.clear()
        kernel[(1,)](x, x, x, 16, stream=theirs)
        assert "cuStreamWaitEvent" not in gpu.driver.latest
        kernel[(1,)](x, x, x, 16, stream=ours)
        event, recorded_on = gpu.driver.latest["cuEventRecord"]
        assert recorded_on == ours.handle and gpu.driver.latest["cuStreamWaitEvent"][:2] == (theirs.handle, event)


def test_a_capture_is_never_ordered_with_a_stream_outside_it(gpu, monkeypatch):
    kernel, stream = tegula.jit(add), Stream(gpu)
    inside, outside = Foreign(gpu, stream.handle), Foreign(gpu, 1)
    monkeypatch.setitem(gpu.driver.graphs, stream.handle, captured := [])
    gpu.driver.latest.clear()
    for _ in range(4):
        kernel[(1,)](outside, outside, inside, 16, stream=stream)
    assert (set(inside.told), set(outside.told), len(captured)) == ({stream.handle}, {-1}, 4)
    assert "cuStreamWaitEvent" not in gpu.driver.latest
    with pytest.raises(tegula.LaunchError, match=r"'out'.*capturing a graph.*would not join"):
        kernel[(1,)](outside, outside, inside, 16)


def test_a_stream_object_is_asked_on_every_launch(gpu):
    kernel, x, chosen = tegula.jit(add), Buffer(16, np.float32, gpu), Foreign(gpu)
    for stream in [Stream(gpu), Stream(gpu)] * 4:
        chosen.__cuda_stream__ = stream.__cuda_stream__
        kernel[(1,)](x, x, x, 16, stream=chosen)
        assert gpu.driver.latest_stream == stream.handle


def test_a_launch_without_arrays_runs_where_its_address_is(gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", bool)
    kernel, on_host, on_gpu = tegula.jit(put_at), np.zeros(1, np.int32), Buffer(1, np.int32, gpu)
    for value in range(2, 6):
        assert kernel[(1,)](on_host.ctypes.data, value).target == "cpu"
        assert kernel[(1,)](on_gpu.address, value).target == gpu.target
        assert on_host[0] == on_gpu.numpy()[0] == value


@pytest.mark.parametrize(
    "stream",
    [
        48,
        np.uint64(48),
        SimpleNamespace(__cuda_stream__=lambda: (0, 48), handle=None),
        SimpleNamespace(__cuda_stream__=(0, 48)),
        SimpleNamespace(cuda_stream=48),
        SimpleNamespace(ptr=48),
    ],
)
def test_any_librarys_stream_has_a_handle(stream):
    assert stream_handle(stream) == 48


@pytest.mark.parametrize("stream", [True, -1, "48", SimpleNamespace(__cuda_stream__=lambda: (1, 48))])
def test_what_is_no_stream_is_refused(stream):
    with pytest.raises(tegula.LaunchError, match="stream must be"):
        stream_handle(stream)
