"""The tuner on a GPU's streams and graphs: over the stand-in driver, and on hardware with PyTorch."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import tegula
from tegula import testing
from tegula.driver import Buffer, Stream
from tegula.driver.cuda import graphs
from tegula.driver.cuda.device import cuda_device
from tegula.errors import DeviceError, LaunchError
from tegula.runtime.tuning import timing
from tests.capturing import capturing
from tests.emulator.device import EmulatedDevice
from tests.runtime.kernels import increment

pytestmark = pytest.mark.usefixtures("empty_cache")


def tuned(hook=None, **settings):
    configs = [tegula.Config({"BLOCK": size}, pre_hook=hook) for size in (16, 32)]
    return tegula.autotune(configs, [], rep=1, **settings)(tegula.jit(increment))[(1,)]


def timings_of(launch):
    return getattr(launch.func.__self__, "configs_timings", {})


def briefly_in_a_graph(call, quantiles):
    return testing.do_bench_cudagraph(call, rep=0.1, quantiles=quantiles)


@pytest.fixture(params=["stand-in", pytest.param("gpu", marks=pytest.mark.gpu)])
def gpu(request, monkeypatch):
    if request.param == "gpu":
        return cuda_device(0)
    monkeypatch.setattr(timing, "_FLUSH_BYTES", 256)
    monkeypatch.setattr(testing, "_torch_on_gpu", lambda: None)
    device = EmulatedDevice("sm_90a")
    device.needs_arrays = False  # as on hardware, launches are timed by events
    return device


stand_in_only = pytest.mark.parametrize("gpu", ["stand-in"], indirect=True)


@stand_in_only
def test_trials_copies_and_hooks_all_join_the_stream_that_the_launch_names(gpu, monkeypatch):
    x, stream, used = Buffer.from_numpy(np.full(16, 5.0), gpu), Stream(gpu), set()
    submit = gpu.driver._submit
    monkeypatch.setattr(gpu.driver, "_submit", lambda handle, work: (used.add(handle), submit(handle, work)))
    launch = tuned(lambda named: named["x"].zero(), reset_to_zero=["x"])
    launch(x, 16, stream=stream)
    assert (used, len(timings_of(launch))) == ({stream.handle}, 2)
    assert_array_equal(x.numpy(), 1)


def test_nothing_is_timed_when_the_named_stream_is_being_captured(gpu):
    x, stream, launch = Buffer.from_numpy(np.zeros(16), gpu), Stream(gpu), tuned()
    with graphs.captured(gpu, stream.handle, lambda: launch(x, 16, stream=stream)) as replay:
        replay()
        replay()
        stream.synchronize()
    assert_array_equal(x.numpy(), 2)
    assert not timings_of(launch)


@pytest.mark.parametrize("named", [False, True])
def test_a_timer_may_capture_the_trials(gpu, named):
    x, stream = Buffer.from_numpy(np.full(16, 5.0), gpu), Stream(gpu)
    launch = tuned(do_bench=briefly_in_a_graph, reset_to_zero=["x"])
    launch(x, 16, stream=stream if named else None)
    stream.synchronize()
    assert_array_equal(x.numpy(), 1)
    assert len(timings_of(launch)) == 2


@stand_in_only
def test_the_captured_trials_hold_the_kernel(gpu):
    lengths = []

    def timer(call, quantiles):
        with Stream(gpu) as stream:
            gpu.driver.graphs[stream.handle] = []
            call()
            lengths.append(len(gpu.driver.graphs.pop(stream.handle)))
        return 1.0

    tuned(do_bench=timer)(Buffer.from_numpy(np.zeros(16), gpu), 16, binding_hints=True)
    assert lengths == [2, 2]  # the copy's refreshing, and the launch


@stand_in_only
def test_a_full_gpu_runs_the_first_configuration_untimed(gpu, monkeypatch):
    def refuse(size):
        raise DeviceError("out of memory")

    x, launch = Buffer.from_numpy(np.zeros(16), gpu), tuned()
    monkeypatch.setattr(gpu, "allocate", refuse)
    launch(x, 16)
    assert_array_equal(x.numpy(), 1)
    assert not timings_of(launch)


def test_a_benchmark_inside_a_capture_is_refused_and_leaves_it_whole(gpu):
    x, kernel = Buffer.from_numpy(np.zeros(16), gpu), tegula.jit(increment)

    def work():
        with pytest.raises(LaunchError, match="during a CUDA graph capture"):
            testing.do_bench(lambda: kernel[(1,)](x, 16, 16))

    with Stream(gpu) as stream, graphs.captured(gpu, stream.handle, work) as replay:
        replay()
        assert_array_equal(x.numpy(), 1)


@pytest.mark.gpu
@pytest.mark.parametrize("where", ["default", "pytorch's", "tegula's", "named"])
@pytest.mark.parametrize("timer", [None, testing.do_bench_cudagraph, testing.do_bench])
def test_tensors_are_tuned_in_any_stream_and_the_generator_still_works(where, timer):
    whole, side, ours = torch.full((64,), 5.0, device="cuda"), torch.cuda.Stream(), Stream(cuda_device(0))
    torch.cuda.synchronize()
    seen = []
    launch = tuned(lambda named: seen.append(named["x"].data_ptr()), do_bench=timer, reset_to_zero=["x"])
    with ours if where == "tegula's" else torch.cuda.stream(side if where == "pytorch's" else None):
        launch(whole[1:17], 16, stream=side if where == "named" else None)
    torch.cuda.synchronize()
    assert whole.tolist() == [5] + [1] * 16 + [5] * 47
    assert len(timings_of(launch)) == 2
    assert seen[0] != seen[-1] == whole[1:].data_ptr()
    assert torch.randn(4, device="cuda").isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize("named", [False, True])
def test_an_untuned_kernel_is_captured_by_pytorch(named):
    x, launch, graph = torch.zeros(16, device="cuda"), tuned(), torch.cuda.CUDAGraph()
    with capturing(graph):
        launch(x, 16, stream=torch.cuda.current_stream() if named else None)
    graph.replay()
    assert x.tolist() == [1] * 16
    assert not timings_of(launch)


def test_the_winners_neighbours_are_tried_and_remembered(gpu):
    def with_made_up_times(count):
        """The third trial, the first of a neighbour, is the fastest."""
        times = iter([2.0, 3.0, 1.0])
        return lambda call, quantiles: count.append(call()) or next(times, 5.0)

    for expected_trials in (4, 0):  # the second tuner finds them on disk
        x, trials = Buffer.from_numpy(np.zeros(16), gpu), []
        launch = tuned(do_bench=with_made_up_times(trials))
        compiled = launch(x, 16)
        assert_array_equal(x.numpy(), 1)
        assert (compiled.artifact.cuda.warps, len(trials)) == (2, expected_trials)
        assert launch.func.__self__.best_config == tegula.Config({"BLOCK": 16})
