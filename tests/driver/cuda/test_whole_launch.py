"""One kernel that needs all of a launcher: narrow scalars, a tensor map, clusters, persistence, much shared memory."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tegula.backends.artifact import Argument, Artifact, CudaLaunch, Guard, TensorMap
from tegula.backends.cuda.nvrtc import compile_source
from tegula.driver import Buffer, Stream
from tegula.driver.cuda.device import cuda_device
from tests.capturing import capturing
from tests.emulator.device import emulated_device


@pytest.fixture(scope="module")
def artifact():
    source = Path(__file__).with_name("twice.cu").read_text()
    types = {"negate": "i1", "source": "*f32", "result": "*f32", "scale": "bf16", "rows": "i32"}
    rows = TensorMap("f32", ("argument", 1), (64, ("argument", 4)), (256,), (32, 1), 0)
    return Artifact(
        "sm_90a",
        "twice",
        compile_source(source, "twice", "sm_90a").cubin,
        tuple(Argument(*pair) for pair in types.items()),
        {"cuda": source},
        guards=(Guard(("eq", ("and", ("argument", 1), 15), 0), "source is aligned"),),
        cuda=CudaLaunch(32, 65536 + 128, cluster=2, persistent=True, tensor_maps=(rows,)),
    )


@pytest.fixture(params=["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def hopper(request):
    device = emulated_device() if request.param == "emulator" else cuda_device(0)
    if device.target != "sm_90a":
        pytest.skip("needs a Hopper GPU")
    return device


def test_every_row_is_scaled_from_any_thread(hopper, artifact):
    values = np.arange(600 * 64, dtype=np.float32).reshape(600, 64)
    source, result = Buffer.from_numpy(values, hopper), Buffer(values.shape, np.float32, hopper)
    launch, stream = hopper.load(artifact), Stream(hopper)
    assert not launch(20, 10, 3, 0, True, source.address + 4, result.address, 2.0, 600)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(launch, 20, 10, 3, stream.handle, True, source.address, result.address, 2.0, 600).result()
    stream.synchronize()
    assert_array_equal(result.numpy(), -2 * values)


def test_a_tensor_map_follows_its_array(hopper, artifact):
    launch = hopper.load(artifact)
    result = Buffer((8, 64), np.float32, hopper)
    sources = [Buffer.from_numpy(np.full((8, 64), number, np.float32), hopper) for number in range(3)]
    for number, source in enumerate(sources):
        assert launch(4, 2, 1, 0, False, source.address, result.address, 2.0, 8)
        assert_array_equal(result.numpy(), 2 * number)


def test_a_narrow_float_is_converted_for_each_launch(hopper, artifact):
    values = np.arange(8 * 64, dtype=np.float32).reshape(8, 64)
    source, result = Buffer.from_numpy(values, hopper), Buffer(values.shape, np.float32, hopper)
    launch = hopper.load(artifact)
    for scale in 2, 4.0, 8:
        assert launch(4, 2, 1, 0, True, source.address, result.address, scale, 8)
        assert_array_equal(result.numpy(), -scale * values)


@pytest.mark.gpu
def test_a_launch_is_captured_in_a_pytorch_graph(artifact):
    torch, device = pytest.importorskip("torch"), cuda_device(0)
    if device.target != "sm_90a" or not torch.cuda.is_available():
        pytest.skip("needs a Hopper GPU that PyTorch can use")
    source, result = torch.zeros(2, 8, 64, device="cuda")
    with capturing(graph := torch.cuda.CUDAGraph()):
        stream = torch.cuda.current_stream().cuda_stream
        assert device.is_capturing(stream)
        device.load(artifact)(8, 1, 1, stream, False, source.data_ptr(), result.data_ptr(), 2.0, 8)
    source.fill_(3)
    graph.replay()
    assert (result == 6).all()
