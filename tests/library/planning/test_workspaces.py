"""An op's memory follows its launches into their stream, and into a graph."""

import weakref

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import tegula
from tegula import ops
from tegula.driver import Buffer, Stream
from tegula.driver.cuda import graphs
from tegula.driver.cuda.device import cuda_device
from tegula.frameworks.torch import TorchAdapter
from tegula.library import calls
from tegula.library.planning import tuning
from tegula.ops import blocksparse
from tegula.runtime.tuning import timing
from tests.capturing import capturing
from tests.emulator.device import EmulatedDevice

SLICED = tegula.Config({"BLOCK_M": 16, "BLOCK_N": 16, "BLOCK_K": 16, "SPLIT_K": 2}, num_warps=1, num_stages=1)


def product(a, b, out=None):
    """It has a workspace for the partial sums."""
    return ops.matmul(a, b, out=out, config=SLICED)


@ops.define("tests.sliced_product", results=lambda a, b: ((a.shape[0], b.shape[1]), a.dtype))
def defined(a, b, out):
    product(a, b, out)


@pytest.fixture(scope="module")
def stand_in():
    device = EmulatedDevice("sm_90a")
    device.needs_arrays = False  # as on hardware, a warm call launches with bare addresses
    return device


@pytest.fixture(params=["stand-in", pytest.param("gpu", marks=pytest.mark.gpu)])
def gpu(request):
    return request.getfixturevalue("stand_in") if request.param == "stand-in" else cuda_device(0)


def operands(gpu):
    return [Buffer.from_numpy(np.ones(shape, np.float16), gpu) for shape in ((16, 32), (32, 16))]


def allocations(gpu):
    return {address for address in gpu.driver.sizes if address in gpu.driver.objects}


@pytest.mark.parametrize("op", [product, defined])
@pytest.mark.parametrize("warm_calls", [0, 3])
def test_a_graph_replays_into_memory_that_nothing_else_is_given(gpu, op, warm_calls):
    calls._plans.clear()
    (a, b), results = operands(gpu), []
    with Stream(gpu) as stream:
        for _ in range(warm_calls):
            op(a, b)
        with graphs.captured(gpu, stream.handle, lambda: results.append(op(a, b))) as replay:
            others = [Buffer.from_numpy(np.full((2, 16, 32), 7, np.float32), gpu) for _ in range(8)]
            a.write(2)
            replay()
            assert_array_equal(results[0].numpy(), 64)
            assert all((other.numpy() == 7).all() for other in others)


@pytest.mark.parametrize("op", [product, defined])
def test_a_workspace_and_a_dropped_result_live_exactly_as_long_as_the_graph(stand_in, op):
    a, b = operands(stand_in)
    with Stream(stand_in) as stream:
        op(a, b)
        before = allocations(stand_in)
        with graphs.captured(stand_in, stream.handle, lambda: op(a, b)):
            Buffer(1, "int8", stand_in)
            assert len(allocations(stand_in) - before) == 2
        op(a, b)
    assert allocations(stand_in) <= before


def test_outside_a_graph_a_workspace_is_freed_in_the_streams_order(stand_in):
    (a, b), out = operands(stand_in), Buffer((16, 16), np.float16, stand_in)
    with Stream(stand_in) as stream:
        product(a, b, out)
        stand_in.driver.latest.clear()
        product(a, b, out)
    latest = stand_in.driver.latest
    assert latest["cuMemAllocAsync"][1] == latest["cuMemFreeAsync"][1] == stream.handle
    assert not latest.keys() & {"cuMemFree", "cuStreamSynchronize"}


def test_a_graph_keeps_the_tables_of_an_op_that_is_gone(stand_in):
    a, b = (Buffer.from_numpy(np.ones((1, 1, 16, 16), np.float16), stand_in) for _ in range(2))
    held = [blocksparse.matmul(np.ones((1, 1, 1), int), 16, "sdd", config=tegula.Config({"BLOCK_K": 16, "GROUP": 1}))]
    with Stream(stand_in) as stream:
        held[0](a, b)
        with graphs.captured(stand_in, stream.handle, lambda: held[0](a, b)):
            before = allocations(stand_in)
            tables = {table.address for plan in calls._plans.values() for table in getattr(plan, "_tables", ())}
            held.clear()
            calls._plans.clear()
            assert tables & before and tables & before <= allocations(stand_in)


@pytest.fixture
def posing(stand_in, monkeypatch):
    """PyTorch's host tensors pose as the stand-in's. The list gets each stream that PyTorch is switched to."""
    switched, view, on_stream = [], TorchAdapter.view, TorchAdapter.on_stream
    monkeypatch.setattr(calls, "_plans", {})
    monkeypatch.setattr(TorchAdapter, "view", lambda self, array: view(self, array)._replace(device=stand_in))
    monkeypatch.setattr(TorchAdapter, "stream_reader", lambda self, device: int)
    monkeypatch.setattr(TorchAdapter, "on_stream", lambda *given: switched.append(given[-1]) or on_stream(*given))
    return switched


def test_pytorch_allocates_only_the_result_under_another_stream_and_in_that_stream(stand_in, posing):
    a, b = torch.ones(16, 32).half(), torch.ones(32, 16).half()
    for _ in range(3):
        stand_in.driver.latest.clear()
        product(a, b)
        assert not posing and "cuMemAllocAsync" not in stand_in.driver.latest
    for stream in Stream(stand_in), Stream(stand_in):
        with stream:
            assert (product(a, b) == 32).all()
        assert posing.pop() == stand_in.driver.latest["cuMemAllocAsync"][1] == stream.handle


def test_autocast_casts_in_the_launchs_stream(stand_in, posing):
    a, b = torch.ones(16, 32), torch.ones(32, 16)
    with Stream(stand_in) as stream, torch.autocast("cpu", torch.float16):
        assert (product(a, b) == 32).all()
    assert posing == [stream.handle] * 3  # for two casts and the result


def test_a_graph_that_pytorch_does_not_know_keeps_its_tensors(stand_in, posing):
    a, b = torch.ones(16, 32).half(), torch.ones(32, 16).half()
    results = []
    with Stream(stand_in) as stream:
        with graphs.captured(stand_in, stream.handle, lambda: results.append(weakref.ref(product(a, b)))) as replay:
            replay()
            assert (results[0]() == 32).all()
        Buffer(1, "int8", stand_in)
    assert results[0]() is None


def test_an_op_is_tuned_on_a_copy_of_its_output(tmp_path, monkeypatch):
    monkeypatch.setenv("TEGULA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "CANDIDATES", 2)
    out, seen = np.zeros((24, 24), np.float32), []
    monkeypatch.setattr(timing.Stopwatch, "runs", lambda *_: seen.append(out.any()) or [1.0, 1.0])
    ops.matmul(np.ones_like(out), np.ones_like(out), out=out, config="tune")
    assert set(seen) == {False}
    assert_array_equal(out, 24)


@pytest.mark.parametrize("config", [None, "tune"])
def test_a_first_call_keeps_no_array_alive(config, without_collector, monkeypatch):
    monkeypatch.setattr(tuning, "CANDIDATES", 2)
    a, image = np.ones((23, 23), np.float32), np.ones((1, 2, 5, 5), np.float32)
    arrays = [a, image, ops.matmul(a, a, config=config), ops.conv(image, image), defined(a, a)]
    arrays.append(ops.tiled_matmul([[a]], [[a]])[0][0])
    alive = [weakref.ref(array) for array in arrays]
    del a, image, arrays
    assert [each() is None for each in alive] == [True] * 6


def large_operands(value):
    return torch.full((512, 16384), value, dtype=torch.half, device="cuda"), torch.ones(
        16384, 512, device="cuda"
    ).half()


def sliced(a, b):
    return ops.matmul(a, b, split_k=8, out_dtype="float32")


@pytest.mark.gpu
def test_ops_in_two_streams_never_share_a_workspace():
    streams, pairs = [Stream(cuda_device(0)) for _ in range(2)], [large_operands(1), large_operands(2)]
    sliced(*pairs[0])
    results = []
    for _ in range(50):
        for stream, pair in zip(streams, pairs, strict=True):
            with stream:
                results.append(sliced(*pair))
    torch.cuda.synchronize()
    assert all((result == 16384 * (1 + index % 2)).all() for index, result in enumerate(results))


@pytest.mark.gpu
def test_memory_that_pytorchs_stream_has_just_freed_is_not_given_to_another():
    (a, b), side, ours = large_operands(1), torch.cuda.Stream(), Stream(cuda_device(0))
    sliced(a, b)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        late = [torch.empty(shape, device="cuda") for shape in ((512, 512), (8, 512, 512))]
        torch.cuda._sleep(200_000_000)
        for tensor in late:
            tensor.fill_(-1)
        del late, tensor
        with ours:
            result = sliced(a, b)
        assert torch.cuda.current_stream() == side
    torch.cuda.synchronize()
    assert (result == 16384).all()


@pytest.mark.gpu
def test_autocast_does_not_wait_in_pytorchs_stream_while_the_launch_goes_ahead():
    a, b = (array.float() for array in large_operands(1))
    with torch.autocast("cuda", torch.float16):
        sliced(a * 3, b)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(200_000_000)
            with Stream(cuda_device(0)):
                result = sliced(a, b)
    torch.cuda.synchronize()
    assert (result == 16384).all()


@pytest.mark.gpu
@pytest.mark.parametrize("op", [product, defined])
@pytest.mark.parametrize("capturer", ["pytorch", "driver"])
def test_a_graph_of_tensors_replays_into_memory_that_nothing_else_is_given(op, capturer):
    gpu, results = cuda_device(0), []
    a, b = torch.ones(16, 32, device="cuda").half(), torch.ones(32, 16, device="cuda").half()
    op(a, b)

    def check(replay):
        tensors = [torch.full((2, 16, 32), 7.0, device="cuda") for _ in range(64)]
        buffers = [Buffer.from_numpy(np.full((2, 16, 32), 7, np.float32), gpu) for _ in range(8)]
        a.fill_(2)
        torch.cuda.synchronize()
        replay()
        torch.cuda.synchronize()
        assert (results[0] == 64).all()
        assert all((each == 7).all() for each in (*tensors, *map(Buffer.numpy, buffers)))

    if capturer == "pytorch":
        with capturing(graph := torch.cuda.CUDAGraph()):
            results.append(op(a, b))
        check(graph.replay)
        return
    with Stream(gpu) as stream, graphs.captured(gpu, stream.handle, lambda: results.append(op(a, b))) as replay:
        check(replay)
