"""Tests as they are written for a machine with a GPU. They are run by `tegula run --device cpu -m pytest`."""

import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@triton.jit
def double(x, N: tl.constexpr):
    tl.store(x + tl.arange(0, N), 2 * tl.load(x + tl.arange(0, N)))


class Double(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda")
    def forward(context, x):
        assert x.is_cuda and torch.is_autocast_enabled()
        with torch.cuda.device(x.device):
            double[(1,)](y := x.clone(), x.numel())
        return y

    @staticmethod
    @torch.amp.custom_bwd(device_type="cuda")
    def backward(context, gradient):
        assert torch.get_autocast_dtype("cuda") == torch.float16
        return gradient * torch.full((), 2, device="cuda:0")


class Wrapper:
    def __init__(self, tensor):
        self.tensor, self.dtype, self.shape, self.device = tensor, tensor.dtype, tensor.shape, tensor.device
        self.stride = tensor.stride

    def data_ptr(self):
        return self.tensor.data_ptr()


def test_factories_and_moves():
    generator = torch.Generator(device="cuda").manual_seed(0)
    assert isinstance(generator, torch.Generator)
    x = torch.randn(8, device="cuda", generator=generator).to("cuda", torch.float16).cuda(0)
    before = x.cpu()
    for _ in range(3):
        double[(1,)](x, 8)
    assert torch.equal(x, 8 * before.to(device=torch.device("cuda")))
    assert x.device == triton.runtime.driver.active.get_active_torch_device() and x.device.type == "cuda"
    assert before.device.type == "cpu" and before.cpu() is before and before.cuda().is_cuda and not before.is_cuda
    assert x.to(device=x.device) is x and x.to("cpu").data_ptr() != x.data_ptr() and torch.ones(1, device="cpu").is_cpu
    assert torch.hann_window(4, device=x.device).is_cuda and torch.fft.fftfreq(4, device=x.device).is_cuda
    with torch.device("cuda"):
        assert torch.zeros_like(torch.ones(2), device=0).new_ones(1, device="cuda").is_cuda
    with torch.device("meta"):
        assert torch.ones(2).is_meta


def test_a_kernel_leaves_the_hosts_original_alone():
    array = torch.ones(4).numpy()
    for original in torch.ones(4), torch.tensor([1.0] * 4), torch.from_numpy(array):
        for x in original.cuda(), original.to("cuda"), torch.as_tensor(original, device="cuda"):
            double[(1,)](x, 4)
            assert x.tolist() == [2] * 4 and original.tolist() == [1] * 4
    with torch.device("cuda"):
        there = torch.ones(4)
    alike = torch.ones_like(there)
    assert there.cuda() is there and alike.cuda() is alike


def test_buffers_move_with_their_module():
    model = torch.nn.Sequential(torch.nn.Identity())
    model[0].register_buffer("named", torch.ones(1, device="cpu"))
    model[0].register_buffer("unnamed", torch.ones(1))
    assert all(buffer.is_cuda and buffer.cuda() is buffer for buffer in model.to("cuda").buffers())


def test_training_under_autocast():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4, device="cuda"), torch.nn.Linear(4, 4).cuda()).to("cuda")
    optimizer, bias = torch.optim.AdamW(model.parameters(), 0.5, weight_decay=0), model[1].bias.detach().clone()
    with torch.autocast("cuda"):
        y = Double.apply(model(torch.ones(2, 4, pin_memory=True).cuda(non_blocking=True)))
    assert y.dtype == torch.float16
    y.sum().backward()
    optimizer.step()
    torch.testing.assert_close(model[1].bias, bias - 0.5)


@pytest.mark.filterwarnings("ignore:.*is deprecated")
def test_a_scaler_keeps_small_gradients():
    for scaler in torch.amp.GradScaler(), torch.amp.GradScaler(device="cuda"), torch.cuda.amp.GradScaler(2.0**16):
        weight = torch.zeros(1, 1, device="cuda", requires_grad=True)
        with torch.autocast("cuda"):
            loss = (torch.ones(1, 1, device="cuda") @ weight).float() * 2**-30
        scaler.scale(loss).backward()
        scaler.step(torch.optim.SGD([weight], 1.0))
        scaler.update()
        assert weight.item() == -(2**-30)


def test_the_device_is_an_h100():
    assert torch.cuda.get_device_capability() == (9, 0) and "H100" in torch.cuda.get_device_name(0)
    assert torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count == 132
    assert triton.runtime.driver.active.get_current_target().arch == 90 and tl.target_info.is_cuda()
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    with torch.cuda.stream(torch.cuda.Stream()):
        start.record()
        end.record()
    torch.cuda.synchronize()
    assert start.elapsed_time(end) >= 0


def test_older_spellings_and_bookkeeping():
    x = torch.cuda.FloatTensor([1, 2])
    assert x.is_cuda and x.type(torch.cuda.HalfTensor).dtype == torch.float16
    assert torch.nn.Linear(1, 1).to(0).weight.is_cuda
    torch.cuda.reset_max_memory_allocated()
    assert torch.cuda.memory_stats()["allocated_bytes.all.peak"] == 0
    assert torch.cuda.default_generators[0].initial_seed() == torch.cuda.initial_seed()
    states = torch.cuda.get_rng_state_all()
    with torch.cuda.nvtx.range("draw"), torch.random.fork_rng(devices=[x.device]):
        first = torch.rand(4, device="cuda")
    assert torch.equal(torch.rand(4, device="cuda"), first)
    torch.cuda.set_rng_state_all(states)
    assert torch.equal(torch.rand(4, device="cuda"), first)


def test_what_needs_a_real_gpu_is_named():
    for name in "CUDAGraph", "ExternalStream", "cudart":
        with pytest.raises(triton.TritonError, match=f"{name} needs a real GPU"):
            getattr(torch.cuda, name)()
    with pytest.raises(triton.TritonError, match="uuid"):
        str(torch.cuda.get_device_properties(0).uuid)


def test_a_compiled_function_sees_the_same_gpu():
    def step(x, weight):
        assert x.is_cuda and x.device.type == "cuda" and torch.cuda.get_device_capability(x.device) == (9, 0)
        y = x.cuda() + torch.arange(4, device=x.device) + torch.zeros(()) + torch.zeros((), device="cpu")
        with torch.cuda.device(x.device):
            double[(1,)](y, 4)
        with torch.autocast("cuda"):
            return weight @ y[:, None]

    x, weight = torch.ones(4, device="cuda"), torch.ones(1, 4, device="cuda")
    result = torch.compile(step, backend="aot_eager", fullgraph=True)(x, weight)
    assert result.dtype == torch.float16 and result.item() == 20


def test_a_wrapper_may_keep_its_tensors_device():
    x = torch.ones(4, device="cuda")
    double[(1,)](Wrapper(x), 4)
    assert x.tolist() == [2] * 4


@pytest.mark.parametrize(("debug", "all", "timed"), [(False, "0", 1), (False, "1", 2), (True, "0", 2)])
def test_a_brief_kernel_keeps_its_first_configuration_unless_all_are_wanted(monkeypatch, debug, all, timed):
    monkeypatch.setenv("TEGULA_TUNE_ALL", all)

    @triton.autotune([triton.Config({"N": 4}), triton.Config({"N": 8})], [], do_bench=lambda *_, **__: 0.1)
    @triton.jit
    def clear(x, N: tl.constexpr):
        tl.store(x + tl.arange(0, N), 0, tl.arange(0, N) < 4)

    clear[(1,)](x := torch.ones(4, device="cuda"), debug=debug)
    assert not x.any() and len(clear.configs_timings) == timed


def test_a_child_process_gets_the_same():
    subprocess.run([sys.executable, "-c", "import torch, triton; torch.ones(1).cuda()"], check=True)
