import numpy as np
import pytest
import torch

import tegula
import tegula.language as tl
from tests.capturing import capturing
from tests.runtime.kernels import add, copy_block, increment, put_at

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
@pytest.mark.usefixtures("route")
def test_tensors_parameters_and_arrays_mix(host_backend, dtype):
    kernel, x = tegula.jit(add), torch.arange(16, dtype=dtype)
    for y in [x, torch.nn.Parameter(x, requires_grad=False), np.arange(16, dtype=np.int16)] * 3:
        kernel[(1,)](x, y, out := torch.zeros_like(x), 16)
        assert torch.equal(out, 2 * x)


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


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kept_bytes", [0, 2044])
@pytest.mark.parametrize("is_op", [False, True])
def test_a_view_past_the_end_of_its_storage_is_refused_cold_and_warm(route, is_op, kept_bytes, device):
    def call():
        if is_op:
            return tegula.ops.matmul(view, view) / 16
        kernel[(16,)](view, view, out := torch.empty_like(view), 256)
        return out / 2

    kernel, flat = tegula.jit(add), torch.ones(1024, device=device)
    view = flat[256:512].view(16, 16)
    for value in 1, 2, 3:
        flat.untyped_storage().resize_(kept_bytes)
        with pytest.raises(tegula.LaunchError, match="freed or shrunk"):
            call()
        flat.untyped_storage().resize_(4096)  # elsewhere, as when FSDP gathers a parameter again
        flat.fill_(value)
        for _ in range(4):
            assert (call() == (value**2 if is_op else value)).all()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.usefixtures("route")
def test_autograd_refuses_a_saved_tensor_that_a_kernel_overwrote(device):
    kernel, weight = tegula.jit(add), torch.ones(16, requires_grad=True, device=device)
    for _ in range(5):
        read, written = torch.full((16,), 3.0, device=device), torch.ones(32, device=device)
        kept, spoilt = (weight * read).sum(), (weight * written[16:]).sum()
        kernel[(0,)](read, read, read, 16)
        kernel[(1,)](read, read, written[16:], 16)
        assert (read._version, written._version) == (0, 1)
        assert (torch.autograd.grad(kept, weight)[0] == 3).all()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            spoilt.backward()


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_each_launch_counts_one_write_also_through_a_descriptor(mode):
    kernel, tensors = tegula.jit(copy_block), [torch.ones(4, 4), torch.nn.Parameter(torch.ones(4, 4))]
    with mode():
        for _ in range(5):
            kernel[(1,)](*(tegula.TensorDescriptor.from_tensor(each, [4, 4]) for each in tensors))
    assert [each._version for each in tensors] == [0, 5]


@pytest.mark.usefixtures("route")
def test_versions_are_left_alone_inside_an_autograd_function():
    kernel = tegula.jit(increment)

    class InPlace(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            kernel[(1,)](x, 16, 16)
            context.save_for_backward(x)
            return x.clone()

        @staticmethod
        def backward(context, gradient):
            kernel[(1,)](saved := context.saved_tensors[0], 16, 16)
            return gradient * saved

    for _ in range(5):
        kernel[(1,)](outside := torch.zeros(16), 16, 16)
        x = torch.zeros(16, requires_grad=True)
        InPlace.apply(x).sum().backward()
        assert (outside._version, x._version) == (1, 0) and (x.grad == 2).all()


@pytest.mark.usefixtures("route")
def test_tensors_without_a_version_can_be_written():
    kernel = tegula.jit(increment)
    with torch.inference_mode():
        inferred, refilled = torch.zeros(16), torch.zeros(16)
    refilled.data = torch.zeros(16)
    for mode in [torch.enable_grad, torch.inference_mode] * 4:
        with mode():
            for tensor in inferred, refilled:
                kernel[(1,)](tensor, 16, 16)
    assert (inferred == 8).all() and (refilled == 8).all()


@pytest.mark.gpu
def test_a_launch_that_is_given_only_an_address_joins_pytorchs_stream():
    kernel, x = tegula.jit(put_at), torch.zeros(1, dtype=torch.int32, device="cuda")
    for value in range(2, 6):
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(20_000_000)
            x.zero_()
            kernel[(1,)](x.data_ptr(), value)
            assert x.item() == value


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
    with capturing(graph := torch.cuda.CUDAGraph()):
        delay_fill_and_launch()
    x.zero_()
    graph.replay()
    assert (x == 42).all()


@pytest.mark.gpu
@pytest.mark.usefixtures("empty_cache")
def test_a_cold_tuned_kernel_can_be_captured():
    kernel = tegula.autotune([tegula.Config({"BLOCK": size}) for size in (128, 256)], ["n"])(tegula.jit(increment))
    x = torch.zeros(1024, device="cuda")
    with capturing(graph := torch.cuda.CUDAGraph()):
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
    with capturing(graph := torch.cuda.CUDAGraph()):
        chain()
    graph.replay()
    assert pair[0].unique().tolist() == [400]
