"""`torch.compile` under the alias. test_inductor.py runs this in a child, on the device that INDUCTOR_DEVICE names."""

import copy
import inspect
import logging
import os
import pickle

import pytest
import torch
import triton
import triton.language as tl
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.async_compile import AsyncCompile, shutdown_compile_workers
from torch._inductor.codecache import PyCodeCache
from torch.nn import functional
from torch.nn.attention import flex_attention as flex
from torch.testing import assert_close
from triton.language.extra.libdevice import tanh
from triton.tools.tensor_descriptor import TensorDescriptor

DEVICE = os.environ.get("INDUCTOR_DEVICE", "cpu")
on_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")


@pytest.fixture(autouse=True)
def _inductor(monkeypatch):
    """No case may log a traceback."""
    records = []
    handle = logging.Logger.handle
    monkeypatch.setattr(logging.Logger, "handle", lambda log, record: (records.append(record), handle(log, record)))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)
    torch.compiler.reset()
    counters.clear()
    with config.patch(cpu_backend="triton", compile_threads=1):
        yield
    assert not [record.getMessage() for record in records if record.exc_info]


def randn(*shape, **keywords):
    return torch.randn(shape, device=DEVICE, **keywords)


def launched(function, *arguments):
    """The function's result, and the names of the kernels that Tegula launched for it."""
    names = []

    def note(launch):
        names.append(launch.get()["name"])

    triton.knobs.runtime.launch_enter_hook.add(note)
    try:
        return function(*arguments), names
    finally:
        triton.knobs.runtime.launch_enter_hook.remove(note)


def train(model, compiled_model, batches):
    """The losses of plain gradient descent."""
    losses = []
    for batch in batches:
        loss = compiled_model(batch)
        loss.backward()
        losses.append(loss.item())
        for parameter in model.parameters():
            parameter.data -= 0.2 * parameter.grad
            parameter.grad = None
    return losses


def assert_trains_as_eager(model, batches, **options):
    """Gives the names of one step's kernels."""
    twin = copy.deepcopy(model.to(DEVICE))
    compiled = torch.compile(twin, fullgraph=True, **options)
    wanted = train(model, model, batches)
    found = train(twin, compiled, batches)
    assert found == pytest.approx(wanted, rel=1e-4) and wanted[-1] < wanted[0]
    assert_close(twin.state_dict(), model.state_dict(), atol=1e-4, rtol=1e-4)
    return launched(train, twin, compiled, batches[-1:])[1]


class Llama(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(24, 16)
        self.norm = nn.RMSNorm(16)
        self.attend = nn.Linear(16, 48, bias=False)
        self.up = nn.Linear(16, 32, bias=False)

    def forward(self, tokens):
        x = self.embedding(tokens)
        q, k, v = self.attend(self.norm(x)).chunk(3, -1)
        places = torch.arange(len(tokens), device=tokens.device)
        scores = torch.where(places[:, None] >= places, q @ k.T / 4, -torch.inf)
        x = x + scores.softmax(-1) @ v
        gate, up = self.up(x).chunk(2, -1)
        return functional.cross_entropy((x + functional.silu(gate) * up) @ self.embedding.weight.T, tokens.roll(1))


class ResNetBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4))

    def forward(self, images):
        return torch.relu(self.body(images) + images).square().mean()


class Perceptron(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(16, 16), nn.GELU())

    def forward(self, x):
        return (super().forward(x) - 1).square().mean()


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.Parameter(torch.randn(3, 16, 16) / 4)

    def forward(self, x):
        q, k, v = (x @ weight for weight in self.weights)
        if torch.compiler.is_compiling():
            out = flex.flex_attention(q, k, v, causal)
        else:
            out = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return (out - x).square().mean()


def causal(score, batch, head, query, key):
    return torch.where(query >= key, score, -torch.inf)


def test_a_llama_block_trains():
    names = assert_trains_as_eager(Llama(), [torch.randint(24, (12,), device=DEVICE)] * 3)
    assert any("softmax" in name for name in names) and any("embedding" in name for name in names)


def test_a_resnet_block_trains():
    names = assert_trains_as_eager(ResNetBlock(), [randn(2, 4, 6, 6)] * 3)
    assert any("batch_norm" in name for name in names)


def test_one_graph_trains_on_every_size():
    assert assert_trains_as_eager(Perceptron(), [randn(rows, 16) for rows in (20, 33, 7)], dynamic=True)
    assert counters["stats"]["unique_graphs"] == 1


def _use_flex_templates_on_cpu(monkeypatch):
    """PyTorch has C++ for FlexAttention on a CPU, and no backward pass. This takes it down the path for GPUs."""
    from torch._inductor.kernel.flex import flex_attention as lowering

    function = inspect.unwrap(lowering.flex_attention)
    source = inspect.getsource(function).replace('.type == "cpu"', '.type == "none"')
    (code,) = filter(inspect.iscode, compile(source, "<lowering>", "exec").co_consts)
    monkeypatch.setattr(function, "__code__", code)
    options = flex._apply_kernel_options
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)
    monkeypatch.setattr(flex, "_apply_kernel_options", lambda *given: {**options(*given), "OUTPUT_LOGSUMEXP": True})


def test_flex_attention_trains(monkeypatch):
    if DEVICE == "cpu":
        _use_flex_templates_on_cpu(monkeypatch)
    names = assert_trains_as_eager(Attention(), [randn(1, 1, 128, 16)] * 3)
    assert sum(name.startswith("triton_tem") for name in names) == 2


def test_a_template_is_tuned_and_takes_an_epilogue():
    def layer(a, b):
        return torch.relu(a @ b)

    options = {"max_autotune_gemm": True, "max_autotune_gemm_backends": "TRITON", "benchmark_epilogue_fusion": False}
    compiled = torch.compile(layer, options=options | {"test_configs.max_mm_configs": 2})
    a, b = randn(24, 40).round(), randn(40, 16).round()
    assert_close(compiled(a, b), layer(a, b), atol=0, rtol=0)
    (name,) = launched(compiled, a, b)[1]
    assert name.startswith("triton_tem_fused_mm_relu")


@on_gpu
def test_cuda_graphs_replay_the_kernels():
    assert assert_trains_as_eager(Perceptron(), [randn(32, 16)] * 5, mode="reduce-overhead") == []
    assert not counters["inductor"]["cudagraph_skips"]


SCALE: tl.constexpr = tl.constexpr(2.0)
WIDE = tl.float64


@triton.constexpr_function
def halved(size):
    return size // 2


@triton.jit
def _squash(x):
    return tanh(x.to(WIDE)) * SCALE


squash = _squash


@triton.autotune([triton.Config({"TWICE": 32}), triton.Config({"TWICE": 64})], key=[])
@triton.jit
def accumulate(x, total, unused, factor, n, TWICE: tl.constexpr):
    at = tl.program_id(0) * halved(TWICE) + tl.arange(0, halved(TWICE))
    tl.store(total + at, tl.load(total + at, at < n) + factor * squash(tl.load(x + at, at < n)), at < n)


@torch.library.triton_op("tests::accumulated", mutates_args=())
def accumulated(x: torch.Tensor) -> torch.Tensor:
    total = torch.ones_like(x)
    torch.library.wrap_triton(accumulate)[(4,)](x, total, None, 3, x.numel())
    return total


def test_a_users_kernel_joins_the_graph_and_its_trials_leave_no_trace():
    def function(x, total):
        accumulate[lambda meta: (triton.cdiv(2 * 50, meta["TWICE"]),)](x, total, None, 0.5, 50)
        return accumulated(x) + total

    x, total = randn(50), randn(50)
    wanted = total + x.tanh()
    assert_close(torch.compile(function, fullgraph=True)(x, total), 1 + 6 * x.tanh() + wanted)
    assert_close(total, wanted)


@triton.heuristics({"BLOCK": lambda named: triton.next_power_of_2(named["n"])})
@triton.jit
def increment(x, n, TYPE: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(x + at, tl.load(x + at, at < n).to(TYPE) + 1, at < n)


def test_heuristics_are_traced_and_floats_without_a_type_are_bytes():
    def function(x):
        increment[(1,)](x, x.numel(), tl.int32)
        return (x * 2).to(torch.uint8).view(torch.float8_e8m0fnu)

    x = torch.arange(5, device=DEVICE) + 0.5
    assert torch.compile(function, fullgraph=True)(x).view(torch.uint8).tolist() == [2, 4, 6, 8, 10]


def test_only_the_tensors_that_a_kernel_writes_count_as_written():
    from torch._higher_order_ops import triton_kernel_wrap as wrap

    arguments = {"x": randn(4), "total": randn(4), "unused": randn(4), "factor": 1.5, "n": 4}
    assert wrap.get_mutated_tensors(
        wrap.kernel_side_table.add_kernel(accumulate), wrap.kernel_side_table.add_constant_args({}), arguments, {}
    ) == ["total"]


@triton.jit
def negate(source, destination):
    destination.store([0, 0], -source.load([0, 0]))


@pytest.mark.parametrize("is_traced", [True, False])
def test_a_users_kernel_takes_descriptors(monkeypatch, is_traced):
    """PyTorch traces them only where it finds a GPU with TMA. Elsewhere they end the graph."""
    monkeypatch.setattr("torch.utils._triton.has_triton_tensor_descriptor_host_tma", lambda: is_traced)

    def function(x):
        out = torch.empty_like(x)
        negate[(1,)](TensorDescriptor.from_tensor(x, [8, 16]), TensorDescriptor.from_tensor(out, [8, 16]))
        return out

    x = randn(8, 16)
    assert_close(torch.compile(function, fullgraph=is_traced)(x), -x)


def test_workers_compile_and_a_cached_graph_runs_again():
    def function(x):
        return x.exp().sum(1)

    x = randn(4, 8)
    with config.patch(compile_threads=2, worker_start_method="subprocess" if DEVICE == "cuda" else "fork"):
        AsyncCompile.wait_pool_ready()
        assert AsyncCompile.use_process_pool()
        assert_close(torch.compile(function)(x), function(x))
        shutdown_compile_workers()
    (tuner,) = (each for each in vars(PyCodeCache.modules[-1]).values() if hasattr(each, "launchers"))
    assert tuner.fn.fn is None and "tl.sum" in pickle.loads(pickle.dumps(tuner.fn)).src
    torch.compiler.reset()
    PyCodeCache.cache_clear()
    assert_close(torch.compile(function)(x), function(x))
    assert counters["inductor"]["fxgraph_cache_hit"] == 1


def test_exporting_to_cpp_is_refused():
    with pytest.raises(Exception, match="AOTInductor and Inductor's cpp_wrapper"):
        torch.compile(torch.sin, options={"cpp_wrapper": True})(randn(8))
