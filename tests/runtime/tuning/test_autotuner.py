import contextlib
import copy
import io
import pickle
import sys
import threading
import warnings
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tegula
import tegula.language as tl
from tegula import Config
from tegula.driver.cpu.device import cpu_device
from tegula.runtime.devices import host_arrays_on
from tegula.runtime.observers import recording
from tests.runtime.kernels import copy_block, increment, put_constant

pytestmark = [pytest.mark.usefixtures("empty_cache"), pytest.mark.filterwarnings("error")]


def blocks(*sizes):
    return [Config({"BLOCK": size}) for size in sizes]


def grid(meta):
    return (tegula.cdiv(meta["n"], meta["BLOCK"]),)


def tuned(*sizes, **settings):
    return tegula.autotune(blocks(*sizes), ["n", "unknown"], **settings)(tegula.jit(increment))


class Clock:
    """A benchmarker that reports the given times in turn."""

    def __init__(self, *times):
        self.times = list(times)

    def __call__(self, call, quantiles):
        call()
        return [self.times.pop(0)] * len(quantiles)


def test_tuning_restores_what_the_kernel_writes(backend):
    kernel, x = tuned(16, 32), np.zeros(100, np.float32)
    for calls in (1, 2):
        kernel[grid](x, 100)
        assert_array_equal(x, calls)
    assert kernel.cache == {(100, "float32"): kernel.best_config}


def test_the_fastest_wins_for_each_key_and_only_it_is_recorded():
    kernel = tuned(16, 32, do_bench=(clock := Clock(2, 1, 1, 2)))
    with recording() as record:
        for n in 64, 128, 64, 128:
            kernel[grid](np.zeros(n), n=n)
    assert [launch.grid[0] for launch in record.launches] == [2, 8, 2, 8]
    assert not clock.times


def test_only_a_new_configuration_is_timed_after_a_restart():
    for sizes, times, best in ((16, 32), (2, 1), 32), ((16, 32), (), 32), ((8, 16, 32), (3,), 32), ((16, 64), (1,), 64):
        kernel = tuned(*sizes, do_bench=(clock := Clock(*times)))
        kernel[grid](np.zeros(64), 64)
        assert (kernel.best_config.kwargs, clock.times) == ({"BLOCK": best}, [])


def test_a_stored_winner_that_does_not_fit_other_constexprs_is_passed_over():
    @tegula.jit
    def limited(out, LIMIT: tl.constexpr, BLOCK: tl.constexpr):
        tl.static_assert(BLOCK <= LIMIT)
        tl.store(out, BLOCK)

    for limit, clock in (32, Clock(2, 1)), (16, Clock()):
        tegula.autotune(blocks(16, 32), [], do_bench=clock)(limited)[(1,)](out := np.zeros(1), limit)
        assert out[0] == limit


def test_each_device_has_its_own_choice():
    kernel = tuned(16, 32, do_bench=Clock(2, 1))
    for interpret, best in [("1", 16), ("0", 32)] * 2:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TEGULA_INTERPRET", interpret)
            kernel[grid](np.zeros(64), 64)
        assert kernel.best_config.kwargs == {"BLOCK": best}


def test_a_choice_put_in_the_cache_by_hand_is_used():
    kernel = tuned(16, 32, do_bench=Clock())
    kernel.cache[64, "float64"] = Config({"BLOCK": 8})
    kernel[grid](np.zeros(64), 64)
    assert kernel.best_config.kwargs == {"BLOCK": 8}


def test_configurations_that_disagree_are_named_under_debug():
    configs = [Config({"VALUE": 1}), Config({"VALUE": 2})]
    kernel = tegula.autotune(configs, [], do_bench=Clock(1, 2))(tegula.jit(put_constant))
    with pytest.warns(RuntimeWarning, match=r"'out' differs between .*'VALUE': 1.* and .*'VALUE': 2") as caught:
        kernel[(1,)](out := np.zeros(1), debug=True)
    assert (out[0], caught[0].filename) == (1, __file__)


def test_partial_sums_that_differ_with_the_block_raise_no_alarm():
    @tegula.autotune(blocks(64, 128), [], do_bench=Clock(2, 1))
    @tegula.jit
    def partial_sums(x, parts, n, BLOCK: tl.constexpr):
        tl.store(parts + tl.program_id(0), tl.sum(tl.load(x + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))))

    partial_sums[grid](np.ones(256, np.float32), parts := np.zeros(4, np.float32), 256)
    assert parts.tolist() == [128, 128, 0, 0]


def test_rounding_is_no_disagreement_and_untouched_memory_hides_none():
    for other, warned in (1.0001, 0), (1.5, 1), (float("nan"), 1):
        kernel = tegula.autotune([Config({"VALUE": 1.0}), Config({"VALUE": other})], [])(tegula.jit(put_constant))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            kernel[(1,)](np.array([0, 1e30], np.float32), debug=True)
        assert len(caught) == warned
        tegula.cache.clear()


def test_eight_threads_share_one_tuning_run(work):
    kernel, rows, together = tuned(16, 32), np.zeros((8, 64)), threading.Barrier(8)

    def launch(row):
        together.wait()
        kernel[grid](row, 64)

    threads = [threading.Thread(target=launch, args=(row,)) for row in rows]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_array_equal(rows, 1)
    assert (work.count("tune"), work.count("compile")) == (1, 2)


def test_nothing_is_timed_or_remembered_during_a_capture():
    class Capturing:
        is_capturing = staticmethod(lambda stream: True)

        def __getattr__(self, name):
            return getattr(cpu_device(), name)

    kernel, x = tuned(16, 32, do_bench=Clock()), np.zeros(64)
    with host_arrays_on(Capturing()):
        kernel[grid](x, 64)
    assert_array_equal(x, 1)
    assert not kernel.cache


def test_an_empty_launch_settles_nothing():
    kernel = tegula.autotune(blocks(16, 32), [], do_bench=Clock(1, 2, 2, 1))(tegula.jit(increment))
    for n in 0, 64:
        kernel[grid](np.zeros(64), n)
    assert kernel.best_config.kwargs == {"BLOCK": 32}


def test_compiling_times_nothing_and_uses_what_is_known():
    kernel, x = tuned(16, 32, do_bench=Clock(2, 1)), np.zeros(64)
    assert "i32[16]" in kernel.compile(x, 64).asm["ir"]
    assert len(kernel.warmup(x, 64, grid=grid)) == 2
    assert not x.any()
    kernel[grid](x, 64)
    assert "i32[32]" in tuned(16, 32).compile(x, 64).asm["ir"]
    assert kernel.for_target("interpreter").compile(x, 64).target == "interpreter"


def test_candidates_that_fail_a_static_assertion_are_skipped(host_backend):
    @tegula.jit
    def picky(out, BLOCK: tl.constexpr):
        tl.static_assert(BLOCK == 32, "only 32")
        tl.store(out, BLOCK)

    tegula.autotune(blocks(16, 32), [])(picky)[(1,)](out := np.zeros(1))
    assert out[0] == 32
    with pytest.raises(tegula.CompilationError, match="only 32"):
        tegula.autotune(blocks(16, 64), [])(picky)[(1,)](out)


def test_an_error_in_a_trial_leaves_the_arrays_as_they_were():
    def failing(call, quantiles):
        call()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tuned(16, 32, do_bench=failing)[grid](x := np.zeros(64), 64)
    assert not x.any()


def test_reset_to_zero_and_hooks():
    tuned(16, 32, reset_to_zero=["x"])[grid](x := np.full(64, 5.0), 64)
    assert_array_equal(x, 1)
    calls = []
    hooks = {
        "pre_hook": lambda named, reset_only=False: calls.append((named["BLOCK"], reset_only)),
        "post_hook": lambda named, exception: calls.append(exception),
    }
    tuned(8, 64, do_bench=Clock(2, 1), **hooks)[grid](x, 64)
    assert calls == [(8, False), None] * 2 + [(64, False), None] * 2 + [(64, True)]


def test_a_configurations_hook_sets_descriptor_blocks():
    def setting(rows):
        def hook(named):
            named["source"].block_shape = named["target"].block_shape = [rows, 4]

        return hook

    source, target = np.ones((4, 4)), np.zeros((4, 4))
    configs = [Config({}, num_warps=rows, pre_hook=setting(rows)) for rows in (4, 8)]
    kernel = tegula.autotune(configs, [], do_bench=Clock(1, 2))(tegula.jit(copy_block))
    kernel[(1,)](*(tegula.TensorDescriptor.from_tensor(array, [1, 1]) for array in (source, target)))
    assert_array_equal(target, 1)


def test_pruning():
    pruning = {
        "early_config_prune": lambda configs, named, **_: [
            each for each in configs if each.kwargs["BLOCK"] <= named["n"]
        ],
        "perf_model": lambda BLOCK, **_: -BLOCK,
        "top_k": 2,
    }
    kernel = tuned(8, 16, 32, 64, prune_configs_by=pruning, do_bench=Clock(1, 2))
    kernel[grid](np.zeros(32), 32)
    assert kernel.configs_timings == {Config({"BLOCK": 32}): 1, Config({"BLOCK": 16}): 2}
    with pytest.raises(tegula.LaunchError, match="no configuration"):
        kernel[grid](np.zeros(4), 4)


def test_a_fraction_counts_what_early_pruning_left():
    pruning = {"early_config_prune": lambda configs, *_, **__: configs[:4], "perf_model": lambda BLOCK, **_: -BLOCK}
    kernel = tuned(*range(1, 9), prune_configs_by=pruning | {"top_k": 0.5}, do_bench=Clock(1, 2))
    kernel[grid](np.zeros(12), 12)
    assert list(kernel.configs_timings) == blocks(4, 3)


class Layer:
    def __init__(self, kernel):
        self.kernel = kernel


@tegula.autotune(blocks(16, 32), ["n"], reset_to_zero=[], post_hook=lambda named, exception: None, rep=1)
@tegula.jit
def decorated(x, n, BLOCK: tl.constexpr):
    plain(x, n, BLOCK)


@tegula.jit
def plain(x, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + offsets, tl.load(x + offsets, offsets < n) + 1, offsets < n)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
@pytest.mark.parametrize("is_named", [True, False])
def test_a_module_that_holds_a_tuner_can_be_copied_tuned_or_not(duplicate, is_named, work):
    layer = Layer(decorated if is_named else tegula.autotune(blocks(16, 32), ["n"], rep=1)(plain))
    layer.kernel.cache.clear()
    layer.kernel.cache[5, "float64"] = Config({"BLOCK": 8})
    x = np.zeros(64)
    duplicate(layer).kernel[grid](x, 64)
    layer.kernel[grid](x, 64)
    twin = duplicate(layer)
    twin.kernel[grid](x, 64)
    assert_array_equal(x, 3)
    assert (work.count("tune"), twin.kernel.best_config) == (1, layer.kernel.best_config)
    assert twin.kernel.cache[5, "float64"] == Config({"BLOCK": 8})


def test_tuning_keeps_no_argument_alive(without_collector):
    @tegula.jit
    def picky(x, BLOCK: tl.constexpr):
        tl.static_assert(BLOCK > 16)
        tl.store(x, tl.load(x) + 1)

    for sizes, settings in ((16, 32, 64), {}), ((32, 64), {"reset_to_zero": ["x"]}), ((8, 16), {}):
        alive = weakref.ref(x := np.zeros(1))
        tegula.cache.clear()
        with contextlib.suppress(tegula.CompilationError):
            tegula.autotune(blocks(*sizes), [], rep=1, **settings)(picky)[(1,)](x)
        del x
        assert alive() is None


def test_heuristics_stack_on_either_side_and_see_earlier_values():
    @tegula.heuristics({"n": lambda named: named["x"].size})
    @tegula.autotune([Config({"HALF": 8}), Config({"HALF": 16})], ["n"])
    @tegula.heuristics(
        {"BLOCK": lambda named: 2 * named["HALF"], "EVEN": lambda named: named["n"] % named["BLOCK"] == 0}
    )
    @tegula.jit
    def kernel(x, n, HALF: tl.constexpr, BLOCK: tl.constexpr, EVEN: tl.constexpr):
        tl.store(x + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), EVEN)

    kernel[grid](x := np.zeros(64))
    assert_array_equal(x, 1)
    with pytest.raises(tegula.LaunchError, match="reads the argument 'x'"):
        kernel[grid]()


def test_mistakes_are_named():
    with pytest.raises(tegula.LaunchError, match="'BLOCK' by position and also"):
        tuned(16, 32)[grid](np.zeros(16), 16, 16)
    with pytest.raises(tegula.LaunchError, match="reset_to_zero names 'n'"):
        tuned(16, 32, reset_to_zero=["n"])[grid](np.zeros(16), 16)
    with pytest.raises(TypeError, match="takes a list of Config"):
        tegula.autotune([{"BLOCK": 16}], ["n"])(tegula.jit(increment))
    with pytest.raises(TypeError, match="heuristic for BLOCK must be a function"):
        tegula.heuristics({"BLOCK": 16})(tegula.jit(increment))
    with pytest.raises(tegula.TegulaError, match="give a grid"):
        tegula.jit(increment)(np.zeros(16), 16, 16)
    with pytest.raises(ValueError, match="BLOCK both by the launch"):
        tuned(16)[grid](np.zeros(16), 16, BLOCK=16)
    with pytest.raises(tegula.LaunchError, match="missing its argument 'n'"):
        tuned(16, 32)[grid](np.zeros(16))
    with pytest.raises(TypeError, match="above @jit"):
        tegula.autotune(blocks(16), [])(increment)


@pytest.mark.parametrize("others", [(), (32,)])
def test_a_configuration_with_ir_override_is_refused(others):
    config, x = Config({"BLOCK": 16}, ir_override="absent.ptx"), np.zeros((4, 4), np.float32)
    with pytest.raises(tegula.LaunchError, match="ir_override"):
        tegula.autotune([*blocks(*others), config], [])(tegula.jit(increment))[grid](x, 16)
    with pytest.raises(tegula.LaunchError, match="ir_override"):
        tegula.ops.matmul(x + 1, x + 1, out=x, config=Config({}, ir_override="absent.ptx"))
    assert not x.any()


def test_progress_shows_only_on_a_terminal(monkeypatch):
    for terminal in False, True:
        monkeypatch.setattr(sys, "stderr", screen := io.StringIO())
        screen.isatty = lambda answer=terminal: answer
        tuned(16, 32)[grid](np.zeros(64), 32 + 32 * terminal)
        assert ("Tuning increment: timed 1 of 2" in screen.getvalue()) == terminal


def test_a_key_tells_objects_apart_and_keeps_none_alive(without_collector):
    class Settings:
        step = 1

    @tegula.autotune(blocks(1, 2), ["settings", "TYPE"], do_bench=Clock(1, 2, 2, 1))
    @tegula.jit
    def fill(x, settings: tl.constexpr, TYPE: tl.constexpr, BLOCK: tl.constexpr):
        tl.store(x, tl.full((), settings.step * BLOCK, TYPE))

    x, first, second = np.zeros(1), Settings(), Settings()
    for settings, block in (first, 1), (second, 2), (first, 1):
        fill[(1,)](x, settings, tl.float32)
        assert x[0] == block
    alive = [weakref.ref(first), weakref.ref(second)]
    del first, second, settings
    assert [each() for each in alive] == [None, None]
    assert all(tl.float32 in key for key in fill.cache)


def test_a_cpu_times_configurations_that_differ_only_in_hints_once():
    configs = [Config({"BLOCK": size}, warps, stages) for size in (16, 32) for warps in (2, 4) for stages in (2, 3)]
    clock = Clock(2, 1)
    kernel = tegula.autotune(configs, ["n"], do_bench=clock)(tegula.jit(increment))
    kernel[grid](np.zeros(100, np.float32), 100)
    assert kernel.best_config == configs[4] and not clock.times


@pytest.mark.parametrize("way", ["function", "heuristic"])
def test_hints_that_reach_the_kernel_are_told_apart(way):
    @tegula.jit
    def kernel(x, WARPS: tl.constexpr):
        tl.store(x, WARPS or tl.extra.cuda.num_warps())

    inner = tegula.heuristics({"WARPS": lambda named: named["num_warps"] * (way == "heuristic")})(kernel)
    x = np.zeros(1, np.int32)
    tegula.autotune([Config({}, 2), Config({}, 8)], [], do_bench=Clock(2, 1))(inner)[(1,)](x)
    assert x[0] == 8


def test_without_tuning_the_first_valid_configuration_runs(monkeypatch):
    @tegula.jit
    def kernel(x, BLOCK: tl.constexpr):
        tl.static_assert(BLOCK > 1)
        tl.store(x, tl.load(x) + BLOCK)

    monkeypatch.setenv("TEGULA_TUNE", "0")
    x = np.zeros(1, np.int32)
    tegula.autotune(blocks(1, 2, 4), [], do_bench=Clock())(kernel)[(1,)](x)
    assert x[0] == 2
