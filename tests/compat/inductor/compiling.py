"""How Inductor's kernels are compiled, tuned and launched: workers, threads, caches and candidates."""

import gc
import pickle
import threading

import pytest
import torch
import triton
import triton.language as tl
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.async_compile import AsyncCompile, shutdown_compile_workers
from torch._inductor.codecache import PyCodeCache
from torch._inductor.compile_worker.subproc_pool import SubprocPool
from torch._inductor.runtime import triton_heuristics
from torch._inductor.runtime.hints import DeviceProperties, HeuristicType
from torch._inductor.utils import run_and_get_code
from torch.testing import assert_close

from tegula.compat.inductor import compiles
from tegula.runtime.compile.compiled import CompiledKernel
from tests.compat.inductor.common import DEVICE, clean_inductor, on_cpu, randn, small_integers

__all__ = ["clean_inductor"]  # a fixture that every case uses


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
