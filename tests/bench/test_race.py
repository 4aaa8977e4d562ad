import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from tegula.bench import race as racing
from tegula.bench.contest import Absent, Contest
from tegula.bench.machine import BenchMachine
from tegula.bench.race import race, take_turns
from tegula.driver import devices
from tegula.driver.cuda.device import cuda_device
from tests.driver.recorder import Recorder


@pytest.fixture
def machine(monkeypatch):
    monkeypatch.setattr(racing, "_pause", lambda: None)
    monkeypatch.setattr(racing, "_SHORTEST_TURN", 1e-9)
    return BenchMachine(devices()[-1])


def filling(out, value):
    return lambda: out.fill(value)


def test_turns_rotate_and_the_median_counts():
    order, readings = [], {"a": iter([1, 9, 2]), "b": iter([5, 4, 90]), "c": iter([7, 7, 7])}

    def clock(run):
        order.append(run)
        seconds = next(readings[run])
        return lambda: seconds

    assert take_turns(clock, list("abc"), 3) == [2, 5, 7]
    assert "".join(order) == "abcbcacab"


def test_a_speed_up_is_the_median_of_the_ratios_within_turns(machine):
    # After the check, the card slows by half in the middle of the second turn, which the peer begins.
    own = iter([1, 1, 2, 2])
    peer = iter([1, 1.1, 1.1, 2.2])
    outcome = race(machine, "row", Contest({"subject": own.__next__, "peer": peer.__next__}, clock="own"), 3)
    assert [each.seconds for each in outcome.standings.values()] == [2, 1.1]
    assert outcome.speedups() == {"peer": 1.1}


@pytest.mark.gpu
def test_a_gpus_clock_is_recorded():
    pytest.importorskip("cuda.bindings.nvml")
    outcome = race(BenchMachine(cuda_device(0)), "row", Contest({"subject": int}), 3)
    assert 100 < outcome.megahertz < 5000


def test_the_clock_is_read_whatever_the_bindings_call_it(monkeypatch):
    nvml = SimpleNamespace(
        NvmlError=OSError,
        init_v2=int,
        device_get_handle_by_pci_bus_id_v2={"0000:1B:00.0": 7}.get,
        device_get_clock_info=lambda *asked: {(7, 1): 1980}[asked],
    )
    monkeypatch.setitem(sys.modules, "cuda.bindings.nvml", nvml)
    gpu = Recorder()
    monkeypatch.setattr(gpu.driver, "cuDeviceGetPCIBusId", lambda *_: (0, b"0000:1B:00.0\0  "), raising=False)
    assert BenchMachine(gpu).megahertz() == 1980


def test_only_right_entrants_are_timed(machine):
    out = np.zeros(1_000_000)

    def one_wrong_element():
        out.fill(1)
        out[7] = 1.1

    entrants = {
        "close": filling(out, 1.0001),
        "idle": lambda: None,
        "nearly": one_wrong_element,
        "broken": lambda: 1 / 0,
        "away": Absent("it is not installed"),
    }
    standings = race(machine, "row", Contest(entrants, [out], [np.ones_like(out)], 1e-3), 2).standings
    assert [each.state for each in standings.values()] == ["timed", "wrong", "wrong", "failed", "absent"]
    assert [each.seconds is not None for each in standings.values()] == [True, False, False, False, False]
    assert standings["close"].error == pytest.approx(1e-4)
    assert standings["broken"].note == "ZeroDivisionError: division by zero"


def test_the_fastest_form_that_works_takes_part(machine):
    forms = [lambda: 3.0, lambda: 1 / 0, lambda: 2.0]
    assert race(machine, "row", Contest({"subject": forms}, clock="own"), 1).subject.seconds == 2.0
    out = np.zeros(4)
    contest = Contest({"subject": [filling(out, 1), filling(out, 2)]}, [out], [np.ones(4)], 1e-3)
    assert race(machine, "row", contest, 1).subject.state == "wrong"


def test_extra_memory_is_reported(machine):
    out = np.zeros(4)
    contest = Contest({"subject": lambda: out.fill(np.ones(1 << 20).max())}, [out], [np.ones(4)], 1e-3)
    assert race(machine, "row", contest, 1).subject.extra_bytes >= 8 << 20
    assert race(machine, "row", replace(contest, clock="host"), 1).subject.extra_bytes is None


def race_on_a_logging_gpu(monkeypatch, turns, has_passed):
    log = []
    event = SimpleNamespace(record=lambda stream: log.append("event"), elapsed_ms=lambda end: log.append("read") or 4.0)
    event.has_passed = has_passed
    gpu = SimpleNamespace(target="sm_90a", processors=132, event=lambda: event)
    gpu.allocate, gpu.fill = lambda size: (256, None), lambda *arguments: log.append("flush")
    monkeypatch.setattr(BenchMachine, "torch", None)
    return race(BenchMachine(gpu), "row", Contest({"subject": lambda: log.append("run")}), turns), log


def test_a_gpu_is_flushed_before_each_turn_and_read_after_the_last(monkeypatch):
    outcome, log = race_on_a_logging_gpu(monkeypatch, 2, lambda: False)
    assert log == ["run", *["flush", "event", "run", "event"] * 2, "read", "read"]
    assert outcome.subject.seconds == 0.004


def test_a_turn_in_which_the_gpu_caught_up_with_the_host_is_taken_again(monkeypatch):
    _, log = race_on_a_logging_gpu(monkeypatch, 1, iter([True, False]).__next__)
    assert log == ["run", "flush", "event", "run", "event", *["flush"] * 4, "event", "run", "event", "read"]


def test_the_pause_lasts_while_workers_spin(monkeypatch):
    spent, naps = iter([0, 0.01, 0.01, 0.02, 0.02, 0.02]), []
    clocks = SimpleNamespace(perf_counter=lambda: 0, process_time=lambda: next(spent), sleep=naps.append)
    monkeypatch.setattr(racing, "time", clocks)
    racing._pause()
    assert len(naps) == 3
