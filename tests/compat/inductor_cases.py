"""`torch.compile` under the alias. test_inductor.py runs this in a child, on the device that INDUCTOR_DEVICE names."""

import copy
import gc
import logging
import os
import pickle
import threading
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor import config, select_algorithm
from torch._inductor.async_compile import AsyncCompile, shutdown_compile_workers
from torch._inductor.codecache import PyCodeCache
from torch._inductor.compile_worker.subproc_pool import SubprocPool
from torch._inductor.runtime import triton_heuristics
from torch._inductor.runtime.hints import DeviceProperties, HeuristicType
from torch._inductor.utils import run_and_get_code
from torch.nn import functional
from torch.nn.attention import flex_attention as flex
from torch.testing import assert_close
from triton.language.extra.libdevice import tanh
from triton.tools.tensor_descriptor import TensorDescriptor

from benchmarks.training.trainer import Trainer, use_flex_templates_on_cpu
from tegula.compat.inductor import compiles
from tegula.runtime.compile.compiled import CompiledKernel

DEVICE = os.environ.get("INDUCTOR_DEVICE", "cpu")
on_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")


def on_cpu(case):
    """A run on a GPU must skip nothing, so it does not collect the case."""
    return case if DEVICE == "cpu" else None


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


def small_integers(*shape, dtype=torch.float32):
    """Their sums and products are exact in any order."""
    return torch.randint(-2, 3, shape, device=DEVICE).to(dtype)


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


@on_gpu
def test_a_users_kernel_replays_in_a_cuda_graph():
    compiled = torch.compile(lambda x: accumulated(x) * 2, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        x = randn(50)
        assert_close(compiled(x), 2 + 12 * x.tanh())
    assert launched(compiled, x)[1] == []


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
def shift(x, by=0.5, unused=None, N: tl.constexpr = 4, TYPE: tl.constexpr = tl.float16, TEXT: tl.constexpr = ""):
    places = x + tl.program_id(0) * N + tl.arange(0, N)
    tl.store(places, tl.load(places).to(TYPE) + by)


@pytest.mark.parametrize("is_tuned", [False, True])
@pytest.mark.parametrize("is_op", [False, True])
def test_a_users_kernel_gets_its_defaults(is_tuned, is_op):
    kernel = triton.autotune([triton.Config({"N": 2}), triton.Config({"N": 8})], [])(shift) if is_tuned else shift

    def function(x: torch.Tensor) -> torch.Tensor:
        y = x.clone()
        launcher = torch.library.wrap_triton(kernel) if is_op else kernel
        launcher[lambda meta: (16 // meta["N"],)](y)
        return y

    if is_op:
        function = torch.library.triton_op(f"cases::shift_{is_tuned}", function, mutates_args=())
    x = randn(16)
    assert_close(torch.compile(lambda x: function(x), fullgraph=True)(x), (x.half().float() + 0.5))


def test_a_constant_may_be_made_in_the_compiled_function():
    def function(x):
        size = tl.constexpr(8)
        shift[(16 // size.value,)](y := x.clone(), TEXT="a\tb", N=size, TYPE=tl.constexpr(tl.float32))
        return y if isinstance(size, tl.constexpr) else x

    x = randn(16)
    is_one_graph = torch.__version__ >= "2.13"  # 2.11 ends the graph at any `constexpr` among a kernel's arguments
    assert_close(torch.compile(function, fullgraph=is_one_graph)(x), x + 0.5)


@pytest.mark.parametrize(
    ("configs", "keywords", "message"),
    [
        ([{"N": 2}, {}], {}, "of shift set N"),
        ([{}], {"TEXT": "it's"}, "cannot pass TEXT="),
        ([{}], {"TEXT": "a\nb"}, "cannot pass TEXT="),
        ([{}], {"unused": "a"}, "cannot pass unused="),
    ],
)
def test_what_inductor_cannot_pass_to_a_users_kernel_is_named(configs, keywords, message):
    kernel = triton.autotune(list(map(triton.Config, configs)), [])(shift)

    def function(x):
        kernel[(1,)](y := x.clone(), **keywords)
        return y

    with pytest.raises(Exception, match=message):
        torch.compile(function, fullgraph=True)(randn(16))


WIDTH = tl.constexpr(8)
Constant = tl.constexpr
Floats = tl.pointer_type(tl.float32)
Wide = tl.int64


@triton.jit
def half_of(x):
    return x / 2


@triton.jit
def applied(x, FUNCTION: Constant = half_of, *, BY: Constant = WIDTH * 2) -> Constant:
    return FUNCTION(x) + BY


@triton.jit
def annotated(x: Floats, source: torch.Tensor, count: Wide, N: Constant = WIDTH):
    places = tl.arange(0, N)
    tl.store(x + places, applied(tl.load(source + places)) + count)


def test_defaults_and_annotations_may_name_globals():
    def function(source):
        x = torch.empty_like(source)
        annotated[(1,)](x, source, 3)
        return x

    source = randn(8)
    assert_close(torch.compile(function, fullgraph=True)(source), source / 2 + 19)


@triton.jit
def raise_corner(x, row_stride, column_stride):
    places = x + tl.arange(0, 2)[:, None] * row_stride + tl.arange(0, 2)[None, :] * column_stride
    tl.store(places, tl.load(places) + 100)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_users_kernel_updates_views_of_an_intermediate(dynamic):
    def function(x):
        y = x * 2
        for view in y[2:], y[:, :3], y.T[1:, ::2]:
            raise_corner[(1,)](view, *view.stride())
        return y

    x = randn(5, 7)
    assert_close(torch.compile(function, fullgraph=True, dynamic=dynamic)(x), function(x))


@triton.jit
def reverse(source, destination):
    for place in range(8):
        tl.store(destination + place, tl.load(source + 7 - place))


@pytest.mark.parametrize("writes_clone", [False, True])
@pytest.mark.parametrize("is_input", [False, True])
def test_a_users_kernel_may_take_a_tensor_and_its_clone(is_input, writes_clone):
    def function(x):
        original = x if is_input else x * 2
        source, destination = (original, original.clone())[:: 1 if writes_clone else -1]
        reverse[(1,)](source, destination)
        return destination + 1

    x = randn(8)
    assert_close(torch.compile(function, fullgraph=True)(x.clone()), function(x))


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


def update_in_place(x, y):
    total = x.sum(1)
    y.copy_(y * 0.5 + total)
    return total


def join_statistics(x, y):
    return torch.cat([x.sum(1), x.amax(1)])


@pytest.mark.parametrize("function", [update_in_place, join_statistics])
def test_arguments_that_share_a_storage_need_no_second_compile(function, monkeypatch):
    monkeypatch.delattr(CompiledKernel, "variant")
    x = randn(4, 64)
    y = randn(4)
    expected_y = y.clone()
    result, (code,) = run_and_get_code(torch.compile(function), x, y)
    assert "tegula.shares_storage" in code
    assert_close(result, function(x, expected_y))
    assert_close(y, expected_y)


def tuners():
    values = (value for module in PyCodeCache.modules for value in vars(module).values())
    return {value for value in values if isinstance(value, triton_heuristics.CachingAutotuner)}


@on_cpu
def test_a_launcher_calls_the_dispatcher_itself():
    PyCodeCache.cache_clear()
    x = small_integers(100)
    compiled = torch.compile(lambda x: 3 * x + 2)
    for _ in range(3):
        assert torch.equal(compiled(x), 3 * x + 2)
    (tuner,) = tuners()
    (launcher,) = tuner.launchers
    assert set(launcher.__code__.co_names) == {"runner", "_dispatcher", "launch"}


@on_cpu
@pytest.mark.parametrize("axis", [0, 1])
def test_only_a_reduction_of_columns_is_offered_wide_blocks_and_each_is_right(monkeypatch, axis):
    x = small_integers(1100, 1100)
    widths = []

    def check(tuner, launcher, source, sums, *sizes, **keywords):
        sums.fill_(-1)
        launcher(source, sums, *sizes, stream=None)
        assert torch.equal(sums, x.sum(axis))
        widths.append(launcher.config.kwargs["XBLOCK"])
        return 1.0

    monkeypatch.setattr(triton_heuristics.CachingAutotuner, "bench", check)
    assert torch.equal(torch.compile(lambda x: x.sum(axis))(x), x.sum(axis))
    assert ({128, 1024} <= set(widths)) == (axis == 0)


def test_threads_compile_until_the_workers_have_started(monkeypatch):
    def function(x):
        return x.exp().sum(1), x.t().cumsum(1)

    compilers = set()
    compile_here = triton.compile

    def compile_and_note(*arguments, **keywords):
        compilers.add(threading.current_thread())
        return compile_here(*arguments, **keywords)

    monkeypatch.setattr(triton, "compile", compile_and_note)
    monkeypatch.setattr(AsyncCompile, "use_process_pool", classmethod(lambda _: False))
    x = randn(4, 8)
    with config.patch(compile_threads=2):
        assert_close(torch.compile(function)(x), function(x))
    assert compilers and threading.current_thread() not in compilers


def test_a_worker_leaves_the_heap_that_it_inherits_alone_and_compiles_native_functions():
    pool = SubprocPool(1)
    try:
        assert pool.submit(gc.get_freeze_count).result() > 100_000
        assert pool.submit(compiles._compile_native_functions).result() is None
    finally:
        pool.shutdown()
    assert gc.get_freeze_count() < 100_000


@triton.jit
def sum_rows(x, out, length, XBLOCK: tl.constexpr, R0_BLOCK: tl.constexpr):
    rows = tl.program_id(0) * XBLOCK + tl.arange(0, XBLOCK)
    total = tl.zeros((XBLOCK, R0_BLOCK), tl.float32)
    for start in range(0, length, R0_BLOCK):
        total += tl.load(x + rows[:, None] * length + start + tl.arange(0, R0_BLOCK))
    tl.store(out + rows, tl.sum(total, 1))


def tuner_of_sums(*blocks):
    # So few registers that no block is small enough.
    gpu = DeviceProperties("cuda", 0, 132, 90, 9, regs_per_multiprocessor=2048, max_threads_per_multi_processor=2048)
    signature = {"x": "*fp32", "out": "*fp32", "length": "i32", "XBLOCK": "constexpr", "R0_BLOCK": "constexpr"}
    return triton_heuristics.CachingAutotuner(
        sum_rows,
        {"signature": signature, "device": gpu._replace(warp_size=32), "constants": {}, "configs": [{}]},
        [triton.Config({"XBLOCK": 1, "R0_BLOCK": block}) for block in blocks],
        save_cache_hook=None,
        mutated_arg_names=[],
        optimize_mem=False,
        heuristic_type=HeuristicType.REDUCTION,
        size_hints={"x": 4096, "r0_": 4096},
    )


def test_a_kernels_candidates_compile_side_by_side(monkeypatch):
    both = threading.Barrier(2, timeout=60)
    compile_alone = triton.compile

    def compile_together(*arguments, **keywords):
        both.wait()
        return compile_alone(*arguments, **keywords)

    monkeypatch.setattr(triton, "compile", compile_together)
    tuner = tuner_of_sums(64, 32)
    with config.patch(compile_threads=2):
        tuner.precompile(warm_cache_only=True)
    assert [result.config.kwargs["R0_BLOCK"] for result in tuner.compile_results] == [64, 32]
    assert "_precompile_config" not in vars(tuner)


def test_a_worker_compiles_the_smaller_blocks_of_a_reduction(monkeypatch):
    tuner = tuner_of_sums(256)
    tuner.precompile(warm_cache_only=True)
    assert [result.config.kwargs["R0_BLOCK"] for result in tuner.compile_results] == [256, 128, 64]
    assert not tuner.launchers and "_make_launchers" not in vars(tuner)

    monkeypatch.setattr(tuner, "_make_launchers", lambda: None)
    tuner.precompile()  # as the parent does
    assert len(tuner.compile_results) == 3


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
