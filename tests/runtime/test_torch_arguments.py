import numpy as np
import pytest
import torch

import tegula
import tegula.language as tl
from tests.runtime.kernels import add, increment, store_then_load


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
@pytest.mark.usefixtures("route")
def test_tensors_parameters_and_arrays_mix(host_backend, dtype):
    kernel, x = tegula.jit(add), torch.arange(16, dtype=dtype)
    for y in [x, torch.nn.Parameter(x, requires_grad=False), np.arange(16, dtype=np.int16)] * 3:
        kernel[(1,)](x, y, out := torch.zeros_like(x), 16)
        assert torch.equal(out, 2 * x)


@pytest.mark.usefixtures("route")
def test_a_strided_tensor_overlaps_what_lies_between_its_elements():
    kernel = tegula.jit(store_then_load)
    for _ in range(3):
        block, seen = torch.zeros(64), torch.zeros(1)
        assert kernel[(1,)](block[16:20], block[:8:4], seen).groups == (0, 1, 2)
        assert kernel[(1,)](block[16:20], block[::32], seen).groups == (0, 0, 2)


@pytest.mark.parametrize("kind", ["plain", "tuned", "compiled"])
def test_a_launch_under_torch_compile_runs_between_graphs(kind):
    kernel, ones = tegula.jit(add), torch.ones(16)
    if kind == "tuned":
        kernel = tegula.autotune([tegula.Config({"BLOCK": size}) for size in (16, 32)], ["n"])(kernel)
    elif kind == "compiled":
        kernel = kernel.compile(ones, ones, ones.clone(), 16)

    @torch.compile(backend="eager")
    def model(x):
        out = torch.empty_like(x)
        kernel[(1,)](x * 2, x, out, 16)
        return out + 1

    for value in range(4):
        assert torch.equal(model(value * ones), 3 * value * ones + 1)


def freed():
    tensor = torch.ones(16)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.ones(16, dtype=torch.complex64).conj().imag, "lazily negated"),
        (lambda: torch.ones(16, dtype=torch.complex64).conj(), "conjugated"),
        (lambda: torch.ones(16, device="meta"), "on meta"),
        (lambda: torch.ones(16).to_sparse(), "dense"),
        (freed, "no memory"),
    ],
)
@pytest.mark.usefixtures("route")
def test_tensors_without_plain_memory_are_refused_cold_and_warm(make, message):
    kernel, ones = tegula.jit(add), torch.ones(17)
    for _ in range(3):
        with pytest.raises(tegula.LaunchError, match=f"'y'.*{message}"):
            kernel[(1,)](ones, make(), torch.empty(16), 16)
        for y in ones, ones[1:]:
            kernel[(1,)](ones, y, torch.empty(16), 16)


@pytest.mark.parametrize("kept_bytes", [0, 124])
def test_a_view_past_the_end_of_its_storage_is_refused(kept_bytes):
    view = torch.ones(32)[16:]
    view.untyped_storage().resize_(kept_bytes)
    with pytest.raises(tegula.LaunchError, match=r"'y'.*freed or shrunk"):
        tegula.jit(add)[(1,)](torch.ones(16), view, torch.empty(16), 16)


@pytest.mark.gpu
def test_a_host_tensor_among_gpu_tensors_is_named():
    x = torch.ones(16, device="cuda")
    with pytest.raises(tegula.LaunchError, match="'y' is on the CPU, but 'x' is on GPU 0"):
        tegula.jit(add)[(1,)](x, x.cpu(), x, 16)


@pytest.mark.gpu
def test_a_launch_joins_the_current_stream_also_in_a_graph():
    kernel, x = tegula.jit(increment), torch.zeros(1024, device="cuda")

    def delay_fill_and_launch():
        torch.cuda._sleep(50_000_000)
        x.fill_(41)
        kernel[(1,)](x, 1024, 1024)

    torch.cuda.synchronize()
    for _ in range(3):
        with torch.cuda.stream(torch.cuda.Stream()):
            delay_fill_and_launch()
        torch.cuda.synchronize()
        assert (x == 42).all()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        delay_fill_and_launch()
    x.zero_()
    graph.replay()
    assert (x == 42).all()


@pytest.mark.gpu
@pytest.mark.usefixtures("empty_cache")
def test_a_cold_tuned_kernel_can_be_captured():
    kernel = tegula.autotune([tegula.Config({"BLOCK": size}) for size in (128, 256)], ["n"])(tegula.jit(increment))
    x = torch.zeros(1024, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        kernel[lambda meta: (1024 // meta["BLOCK"],)](x, 1024)
    graph.replay()
    graph.replay()
    assert (x == 2).all()
    assert not kernel.cache
    kernel[lambda meta: (1024 // meta["BLOCK"],)](x, 1024)
    assert (x == 3).all()


@pytest.mark.gpu
def test_both_benchmarkers_time_the_gpu():
    kernel, x = tegula.jit(increment), torch.zeros(1024, device="cuda")
    for bench in tegula.testing.do_bench, tegula.testing.do_bench_cudagraph:
        assert bench(lambda: kernel[(1,)](x, 1024, 1024), rep=2) > 0


@pytest.mark.gpu
@pytest.mark.parametrize("persistent", [False, True])
def test_a_kernel_that_starts_early_still_sees_all_that_the_last_one_stored(persistent):
    @tegula.jit
    def mirrored_plus_one(source, out):
        index = tl.program_id(0) * 256 + tl.arange(0, 256)
        tl.store(out + index, tl.load(source + tl.num_programs(0) * 256 - 1 - index) + 1)

    def chain():
        for turn in range(200):
            mirrored_plus_one[(512,)](pair[turn % 2], pair[1 - turn % 2], launch_pdl=True, persistent=persistent)

    pair = torch.zeros(2, 512 * 256, dtype=torch.int32, device="cuda")
    chain()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        chain()
    graph.replay()
    assert pair[0].unique().tolist() == [400]
