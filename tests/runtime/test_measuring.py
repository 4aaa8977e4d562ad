"""`tegula.testing`, `tegula.profile` and the recording of launches."""

import itertools
import json
import threading
import types

import ml_dtypes
import numpy as np
import pytest

import tegula
from tegula import testing
from tegula.ir.types import F16
from tegula.runtime.arrays import empty, view_of
from tegula.runtime.observers import recording
from tegula.runtime.tuning import timing
from tests.runtime.kernels import increment, put


@pytest.fixture
def two_milliseconds(monkeypatch):
    """A function that takes exactly that long on the clock that timing reads."""
    ticks = []
    monkeypatch.setattr(testing, "_torch_on_gpu", lambda: None)  # or else the GPU's clock would be read
    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: len(ticks) * 0.002))
    return lambda: ticks.append(1)


def test_benchmarks_report_milliseconds(two_milliseconds):
    tensor = types.SimpleNamespace(grad=1)
    assert testing.do_bench(two_milliseconds, grad_to_none=[tensor]) == pytest.approx(2)
    assert tensor.grad is None
    assert testing.do_bench(two_milliseconds, quantiles=[0.5, 0.2, 0.8]) == pytest.approx([2, 2, 2])
    assert testing.do_bench(two_milliseconds, quantiles=[0.5]) == pytest.approx(2)
    assert len(testing.do_bench(two_milliseconds, rep=101, return_mode="all")) == 50
    assert testing.do_bench_cudagraph(two_milliseconds, return_mode="median") == pytest.approx(2)
    with pytest.raises(ValueError, match="return_mode"):
        testing.do_bench(two_milliseconds, return_mode="best")


def test_a_device_with_a_clock_is_flushed_and_timed_by_events():
    log, clock = [], itertools.count()

    class Event:
        def record(self, stream):
            self.time = next(clock)
            log.append(f"event on {stream}")

        def elapsed_ms(self, end):
            return end.time - self.time

    gpu = types.SimpleNamespace(event=Event, allocate=lambda size: (256, None), fill=lambda *_: log.append("flush"))
    gpu.needs_arrays = False
    gpu.is_capturing = lambda stream: False
    assert timing.Stopwatch(gpu, 9).runs(lambda: log.append("call"), 2, lambda: log.append("before")) == [1, 1]
    assert log == ["before", "flush", "event on 9", "call", "event on 9"] * 2


def test_assert_close():
    testing.assert_close(np.array([1, np.nan], ml_dtypes.bfloat16), [1.005, np.nan])
    testing.assert_close(np.float32(100), 101, atol=0, rtol=lambda dtype: 0.02 if dtype == np.float32 else 0)
    with pytest.raises(AssertionError, match="the sum"):
        testing.assert_close(1, 1.02, err_msg="the sum")


def test_a_report_prints_and_saves_its_table_and_chart(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "agg")
    benchmark = testing.Benchmark(
        ["m", "n"], [2, (3, 4)], "power", [1, 2], ["one", "two"], "sizes", {"k": 0.5}, ylabel="ms"
    )

    @testing.perf_report(benchmark)
    def measure(m, n, k, power):
        value = (m * n) ** power * k
        return (value, value - 1, value + 1) if power == 2 else value

    measure.run(print_data=True, save_path=tmp_path / "report", save_precision=1)
    rows = ["m,n,one (ms),two (ms)", "2,2,2.0,8.0", "3,4,6.0,72.0"]
    assert (tmp_path / "report" / "sizes.csv").read_text().splitlines() == rows
    assert capsys.readouterr().out.split()[-4:] == rows[-1].split(",")
    assert (tmp_path / "report" / "sizes.png").read_bytes()[1:4] == b"PNG"


@pytest.mark.usefixtures("empty_cache")
def test_a_trace_holds_compiles_tuning_and_every_launch(tmp_path):
    kernel = tegula.autotune([tegula.Config({"BLOCK": size}) for size in (16, 32)], [])(tegula.jit(increment))
    with tegula.profile(tmp_path / "trace.json"):
        for _ in range(4):
            kernel[(2,)](np.zeros(32), 32)
    events = [event for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if event["ph"] == "X"]
    assert sorted(event["cat"] for event in events) == [*["compile"] * 2, *["launch"] * 4, *["translate"] * 2, "tune"]
    assert (events[-1]["name"], events[-1]["args"]["grid"]) == ("increment", [2, 1, 1])
    assert all(event["dur"] > 0 for event in events)
    with pytest.raises(tegula.TegulaError, match="cannot write the trace"), tegula.profile(tmp_path):
        pass


def test_a_recording_holds_this_threads_launches_and_allocations():
    kernel, out = tegula.jit(put), np.zeros(1)
    for _ in range(3):
        compiled = kernel[(1,)](out, 3)
    with recording() as record:
        kernel[(1, 1)](out, 5)
        other = threading.Thread(target=kernel[(1,)], args=(out, 7))
        other.start()
        other.join()
        compiled[(1,)](out, 9)
        workspace = empty(view_of(out, "out"), (2, 3), F16)
    kernel[(1,)](out, 11)
    assert [launch.numbers for launch in record.launches] == [[out.ctypes.data, 5], [out.ctypes.data, 9]]
    assert [(view.address, view.shape) for view in record.allocations] == [(workspace.ctypes.data, (2, 3))]
    record.launches[0].run()
    assert out[0] == 5
