import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from tegula.driver import Buffer, Stream, devices, dlpack
from tegula.driver.streams import current_stream
from tegula.errors import DeviceError, DtypeError, ShapeError
from tests.driver.recorder import Recorder


@pytest.fixture(params=["cpu", "stand-in", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    return Recorder() if request.param == "stand-in" else devices()[-1 if request.param == "cpu" else 0]


@pytest.mark.parametrize("dtype", [bool, np.int64, np.float32, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2])
@pytest.mark.parametrize("shape", [(), (0, 3), (3, 2)])
def test_values_come_back_unchanged(device, dtype, shape):
    array = np.arange(np.prod(shape, dtype=int)).reshape(shape[::-1]).astype(dtype).T
    buffer = Buffer.from_numpy(array, device)
    assert (buffer.shape, buffer.dtype, buffer.nbytes, buffer.address % 256) == (shape, dtype, array.nbytes, 0)
    assert_array_equal(buffer.numpy(), array, strict=True)


def test_views_share_memory_and_leave_their_gaps_alone(device):
    array = np.arange(24, dtype=np.int32).reshape(4, 6)
    buffer = Buffer.from_numpy(array, device)
    assert_array_equal(np.asarray(buffer.transpose()), array.T)
    buffer.as_strided((2, 3), (12, 2), 1).write([-1, -2, -3])
    buffer.as_strided((4,), (6,), 4).zero()
    buffer.as_strided((6,), (1,), 18).zero()
    array[::2, 1::2], array[:, 4], array[3] = [-1, -2, -3], 0, 0
    assert_array_equal(buffer.numpy(), array)


@pytest.mark.parametrize("strides", [(60, 10, 2), (1, 40, 8), (24, 6, 1), (0, 3, 1), (2, 30, 3)])
def test_a_view_is_written_without_touching_its_gaps(device, strides, monkeypatch):
    """Reading the gaps and writing them back would undo what another thread wrote there meanwhile."""
    array = np.arange(200, dtype=np.int16)
    buffer = Buffer.from_numpy(array, device)
    view = buffer.as_strided((2, 3, 4), strides, 5)
    for change, value in (lambda: view.write(-7), -7), (view.zero, 0):
        with monkeypatch.context() as patch:
            patch.setattr(device, "copy", None)  # which is how a buffer is read
            change()
        np.lib.stride_tricks.as_strided(array[5:], view.shape, [2 * stride for stride in strides])[...] = value
        assert_array_equal(buffer.numpy(), array)


def test_a_deep_copy_has_memory_of_its_own(device):
    buffer = Buffer.from_numpy([1, 2], device)
    twin = copy.deepcopy(buffer)
    buffer.zero()
    assert twin.numpy().tolist() == [1, 2]
    with pytest.raises(TypeError, match="Pickle its numpy"):
        pickle.dumps(buffer)


def test_bad_requests_are_refused(device):
    buffer = Buffer((2, 3), "float32", device)
    for mistake, kind, text in [
        (lambda: Buffer((2, -1), "int8", device), ShapeError, "negative"),
        (lambda: Buffer(2.5, "int8", device), ShapeError, "integers"),
        (lambda: Buffer(2, object, device), DtypeError, "cannot hold"),
        (lambda: Buffer(2, "nonsense", device), DtypeError, "cannot hold"),
        (lambda: Buffer(2**60, "int8", device), DeviceError, "memory|MEMORY"),
        (lambda: Buffer((2**60, 2**60), "int8", device), DeviceError, "no device has memory"),
        (lambda: buffer.as_strided((6,), (1,), 1), ShapeError, "overruns"),
        (lambda: buffer.as_strided((6,), ()), ShapeError, "differ in length"),
        (lambda: buffer.transpose(0, 0), ShapeError, "not an order"),
        (lambda: buffer.write(np.zeros(4)), ShapeError, "cannot write"),
    ]:
        with pytest.raises(kind, match=text):
            mistake()


@pytest.mark.parametrize("name", ["float32", "bfloat16", "float8_e4m3fn"])
def test_pytorch_shares_a_buffer(name):
    buffer = Buffer.from_numpy(np.arange(6).reshape(2, 3).astype(getattr(ml_dtypes, name, name)), devices()[-1])
    tensor = torch.from_dlpack(buffer.transpose())
    assert (tensor.dtype, tensor.data_ptr()) == (getattr(torch, name), buffer.address)
    assert tensor.float().tolist() == [[0, 3], [1, 4], [2, 5]]


def test_a_capsule_keeps_gpu_memory_alive():
    gpu = Recorder(index=1)
    buffer = Buffer(4, "float16", gpu)
    alive, tensor = weakref.ref(gpu.driver.objects[buffer.address]), dlpack.read_array(buffer)
    assert (tensor.address, tensor.device_type, tensor.device_index) == (buffer.address, dlpack.CUDA, 1)
    del buffer
    gc.collect(0)
    assert alive() is not None
    del tensor
    assert alive() is None


def test_a_consumer_on_another_stream_waits_for_ours():
    gpu = Recorder()
    ours, theirs, buffer = Stream(gpu), Stream(gpu), Buffer(1, "int8", gpu)
    with ours:
        dlpack.read_array(buffer, ours.handle)
        assert "cuStreamWaitEvent" not in gpu.driver.latest
        dlpack.read_array(buffer, theirs.handle)
    assert gpu.driver.latest["cuEventRecord"][1] == ours.handle
    assert gpu.driver.latest["cuStreamWaitEvent"][0] == theirs.handle


def test_a_stream_is_selected_for_one_device_and_one_thread():
    gpu, other = Recorder(), Recorder(index=1)
    with Stream(gpu) as outer, ThreadPoolExecutor(1) as pool:
        with Stream(gpu) as inner, Stream(other):
            Buffer.from_numpy([1], gpu)
            assert gpu.driver.latest_stream == current_stream(gpu) == inner.handle != outer.handle
        assert (current_stream(gpu), current_stream(other)) == (outer.handle, None)
        assert pool.submit(current_stream, gpu).result() is None
    assert current_stream(gpu) is None


def test_a_stream_that_a_library_has_allocated_in_is_reused_and_never_destroyed():
    gpu = Recorder()
    lent, own = Stream(gpu), Stream(gpu)
    handles = lent.handle, own.handle
    gpu.lend_stream(lent.handle)
    del lent, own
    assert [handle in gpu.driver.objects for handle in handles] == [True, False]
    assert Stream(gpu).handle == handles[0]


def test_work_on_a_stream_is_visible_after_it(device):
    buffer = Buffer.from_numpy([1, 2], device)
    with Stream(device) as stream:
        buffer.zero()
    stream.synchronize()
    assert buffer.numpy().tolist() == [0, 0]
