"""Whatever goes wrong in a benchmark's worker is reported, and the next call works."""

import pytest

from benchmarks.workers import Failure, Timeout, Worker

SERVICE = "tests.benchmarks.service:Service"


def test_a_worker_outlasts_an_error_a_crash_and_a_hang(tmp_path):
    worker = Worker(SERVICE, ["hello"], {"WHOM": "world"}, tmp_path / "log")
    try:
        with pytest.raises(Failure, match="ValueError: not today"):
            worker.call("refuse", seconds=60)
        with pytest.raises(Failure, match="crashed with status 7") as crash:
            worker.call("crash", seconds=60)
        assert "last words" in crash.value.trace
        with pytest.raises(Timeout):
            worker.call("hang", seconds=0.2)
        assert worker.call("greet", seconds=60) == "hello world"
    finally:
        worker.stop()


def test_a_worker_that_cannot_start_says_why(tmp_path):
    with pytest.raises(Failure, match="AttributeError"):
        Worker(SERVICE, [None], {}, tmp_path / "log").call("greet", seconds=60)
