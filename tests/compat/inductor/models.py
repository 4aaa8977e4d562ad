"""The kernels that Inductor writes itself: training, templates, and what is refused."""

import copy
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor import config, select_algorithm
from torch._inductor.codecache import PyCodeCache
from torch._inductor.utils import run_and_get_code
from torch.nn import functional
from torch.nn.attention import flex_attention as flex
from torch.testing import assert_close

from benchmarks.training.trainer import Trainer, use_flex_templates_on_cpu
from tests.compat.inductor.common import DEVICE, clean_inductor, launched, on_cpu, on_gpu, randn, small_integers

__all__ = ["clean_inductor"]  # a fixture that every case uses


def assert_trains_as_eager(model, mode):
    """Takes 20 steps, and gives the names of one more step's kernels."""
    wanted = Trainer(model, mode, DEVICE, is_compiled=False, is_tiny=True).train()
    trainer = Trainer(model, mode, DEVICE, is_compiled=True, is_tiny=True)
    found = trainer.train()
    assert wanted.losses[-1] < 0.9 * wanted.losses[0]
    assert found.losses == pytest.approx(wanted.losses, rel=1e-4)
    assert found.gradient_norms == pytest.approx(wanted.gradient_norms, rel=1e-4)
    return launched(trainer.step)[1]


def test_a_llama_trains():
    names = assert_trains_as_eager("llama", "default")
    assert any("softmax" in name for name in names) and any("embedding" in name for name in names)


def test_a_resnet_trains():
    assert any("batch_norm" in name for name in assert_trains_as_eager("resnet", "default"))


@pytest.mark.parametrize("mode", ["default", "dynamic"])
def test_flex_attention_trains(monkeypatch, mode):
    if DEVICE == "cpu":
        use_flex_templates_on_cpu(monkeypatch.setattr)
    names = assert_trains_as_eager("flex", mode)
    assert sum(name.startswith("triton_tem") for name in names) == 2
    assert counters["stats"]["unique_graphs"] == 1


def assert_descends_as_eager(batches, **options):
    """Trains a perceptron, and gives the names of one more step's kernels."""
    model = nn.Sequential(nn.Linear(16, 16), nn.GELU()).to(DEVICE)
    twin = copy.deepcopy(model)

    def loss_of(model, batch):
        return (model(batch) - 1).square().mean()

    def step(loss_of, model, batch):
        loss = loss_of(model, batch)
        loss.backward()
        for parameter in model.parameters():
            parameter.data -= 0.2 * parameter.grad
            parameter.grad = None
        return loss.item()

    compiled = torch.compile(loss_of, fullgraph=True, **options)
    for batch in batches:
        assert step(compiled, twin, batch) == pytest.approx(step(loss_of, model, batch), rel=1e-4)
    assert_close(twin.state_dict(), model.state_dict(), atol=1e-4, rtol=1e-4)
    return launched(step, compiled, twin, batches[-1])[1]


def test_one_graph_trains_on_every_size():
    assert assert_descends_as_eager([randn(rows, 16) for rows in (20, 33, 7)], dynamic=True)
    assert counters["stats"]["unique_graphs"] == 1


def test_max_autotune_trains():
    with config.patch({"benchmark_epilogue_fusion": False, "test_configs.max_mm_configs": 1}):
        assert_descends_as_eager([randn(32, 16)] * 5, mode="max-autotune")
    assert counters["inductor"]["select_algorithm_autotune"] and counters["inductor"]["coordesc_tuning_bench"]


def test_a_template_is_tuned_and_takes_an_epilogue():
    def layer(a, b):
        return torch.relu(a @ b)

    options = {"max_autotune_gemm": True, "max_autotune_gemm_backends": "TRITON", "benchmark_epilogue_fusion": False}
    compiled = torch.compile(layer, options=options | {"test_configs.max_mm_configs": 2})
    a, b = randn(24, 40).round(), randn(40, 16).round()
    assert_close(compiled(a, b), layer(a, b), atol=0, rtol=0)
    (name,) = launched(compiled, a, b)[1]
    assert name.startswith("triton_tem_fused_mm_relu")


@on_cpu
def test_a_fusion_is_timed_on_a_cpu():
    def layer(a, b):
        return torch.relu(a @ b)

    options = {"max_autotune_gemm": True, "max_autotune_gemm_backends": "TRITON", "test_configs.max_mm_configs": 2}
    a, b = randn(24, 40).round(), randn(40, 16).round()
    assert_close(torch.compile(layer, options=options)(a, b), layer(a, b), atol=0, rtol=0)


@on_cpu
def test_a_template_in_cpp_is_no_candidate():
    from torch._inductor.codegen.cpp_template import CppTemplate
    from torch._inductor.ir import FixedLayout

    template = CppTemplate("packed_gemm", [], FixedLayout(torch.device("cpu"), torch.float32, [4, 4]), 1)
    candidates = []
    assert "cannot join" in str(template.maybe_append_choice(candidates))
    assert not candidates


@on_cpu
def test_flex_attention_in_cpp_is_refused():
    q = randn(1, 1, 16, 16)
    with pytest.raises(Exception, match="FlexAttention only in C"):
        torch.compile(flex.flex_attention)(q, q.clone(), q.clone())


def test_a_template_that_a_worker_has_compiled_is_not_compiled_again():
    options = {"max_autotune_gemm": True, "max_autotune_gemm_backends": "TRITON", "test_configs.max_mm_configs": 1}
    torch.compile(torch.mm, options=options)(randn(16, 32), randn(32, 16))
    sources = (Path(module.__file__).read_text() for module in reversed(PyCodeCache.modules))
    source = next(text for text in sources if "def triton_mm(" in text)
    hashes = set()
    for extra in ("", "what the parent adds to the file's name"):
        tuner = PyCodeCache.load(source, extra).triton_mm
        tuner.precompile()
        hashes.add(tuner.compile_results[0].kernel.hash)
    assert len(hashes) == 1


@on_gpu
def test_cuda_graphs_replay_the_kernels():
    assert assert_descends_as_eager([randn(32, 16)] * 5, mode="reduce-overhead") == []
    assert not counters["inductor"]["cudagraph_skips"]


def assert_exact(function, *arguments, marker, **options):
    """The marker is what the generated code has only if Inductor took the path under test."""
    compiled = torch.compile(function, fullgraph=True, options=options)
    first, sources = run_and_get_code(compiled, *arguments)
    assert marker in "".join(sources)
    for result in (first, compiled(*arguments), compiled(*arguments)):  # a repeated launch takes a shorter route
        assert_close(result, function(*arguments), atol=0, rtol=0)


@on_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_a_split_scan_looks_back_over_other_programs(dtype):
    assert_exact(lambda x: x.cumsum(-1), small_integers(3, 1_000_003, dtype=dtype), marker="decoupled_lookback")


@on_gpu
def test_a_cooperative_reduction_waits_for_its_grid():
    def function(x):
        return x.sum(1), x.argmax(1), x - x.amax(1, keepdim=True)

    options = {"triton.cooperative_reductions": True, "triton.force_cooperative_reductions": True}
    assert_exact(function, small_integers(3, 1_000_003), marker="x_grid_barrier", **options)


@on_gpu
@pytest.mark.parametrize(
    ("template", "marker"), [("triton_mm_[0-9]", "tl.dot"), ("persistent_tma", "make_tensor_descriptor")]
)
def test_every_candidate_of_a_matmul_template_is_right(monkeypatch, template, marker):
    monkeypatch.setattr(select_algorithm, "VERIFY", {"atol": 0.1, "rtol": 0.02})  # each against the first
    options = {
        "max_autotune_gemm": True,
        "max_autotune_gemm_backends": "TRITON",
        "triton.enable_persistent_tma_matmul": True,
        "test_configs.autotune_choice_name_regex": template,
        "test_configs.max_mm_configs": 4,
    }
    a = small_integers(2000, 328, dtype=torch.float16)
    b = small_integers(328, 1544, dtype=torch.float16)
    assert_exact(lambda a, b: torch.relu(a @ b), a, b, marker=marker, **options)


@on_gpu
def test_flex_decoding_splits_the_keys():
    q = randn(2, 8, 1, 64, dtype=torch.bfloat16)
    k, v = (randn(2, 2, 1000, 64, dtype=torch.bfloat16) for _ in range(2))
    out, sources = run_and_get_code(torch.compile(flex.flex_attention), q, k, v, enable_gqa=True)
    assert "SPLIT_KV" in "".join(sources)
    wanted = functional.scaled_dot_product_attention(q.float(), k.float(), v.float(), enable_gqa=True)
    assert_close(out.float(), wanted, atol=3e-3, rtol=1e-2)


def test_the_kernels_of_a_list_of_tensors_are_combined():
    tensors = [small_integers(size) for size in (5, 3000, 64)]
    assert_exact(lambda tensors: torch._foreach_mul(tensors, 3), tensors, marker="foreach")


def test_exporting_to_cpp_is_refused():
    with pytest.raises(Exception, match="AOTInductor and Inductor's cpp_wrapper"):
        torch.compile(torch.sin, options={"cpp_wrapper": True})(randn(8))


@triton.jit
def external(x):
    tl.store(x, tl.extern_elementwise("", "", [], {}, True))


def test_a_part_that_is_missing_is_named_and_logs_no_traceback():
    def step(x):
        external[(1,)](y := x + 1)
        return y

    with pytest.raises(Exception, match="extern_elementwise"):
        torch.compile(step)(torch.ones(4, device=DEVICE))
