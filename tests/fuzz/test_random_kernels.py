import os
import signal
import time
from dataclasses import replace

import pytest

from tests.fuzz import comparison
from tests.fuzz.comparison import Failure, check, failure
from tests.fuzz.generator import THEMES, generate
from tests.fuzz.shrinking import shrink
from tests.fuzz.workers import Worker, check_all


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("theme", THEMES)
def test_a_random_kernel_gives_the_interpreters_result(backend, theme, seed):
    check(generate(seed, theme), backend.name)


@pytest.mark.parametrize("seed", range(5, 130))
def test_more_random_kernels(host_backend, seed):
    check(generate(seed), host_backend.name)


@pytest.mark.parametrize("seed", [1609, 1961, 2542, 3862])
def test_kernels_whose_integers_nvrtc_would_widen_too_early(quick_backend, seed):
    check(generate(seed), quick_backend.name)


def test_a_seed_always_gives_the_same_kernel():
    assert generate(5) == generate(5) != generate(6)


def test_the_reference_does_not_go_through_the_passes(monkeypatch, tmp_path):
    monkeypatch.setenv("TEGULA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("tegula.passes.pipeline.PASSES", [lose_stores])
    cases = (generate(seed, "tiles") for seed in range(100))
    found = failure(next(case for case in cases if "\n    tl.store(out" in case.source), "cpu")
    assert found.kind == "wrong"
    assert "is 1" in found.message  # what the outputs start as


def lose_stores(kernel):
    kernel.body.ops = [op for op in kernel.body.ops if op.name != "store"]


def test_a_wrong_pass_is_caught_and_its_kernel_shrinks(monkeypatch):
    def is_wrong(case):
        found = failure(case, "interpreter")
        return found is not None and "pass 0, lose_stores" in found.message

    monkeypatch.setattr(comparison, "PASSES", [lose_stores])
    cases = [generate(seed, "tiles") for seed in range(100)]
    case = min((case for case in cases if case.source.count("\n    tl.store") > 1), key=lambda case: len(case.source))
    smaller = shrink(case, is_wrong)
    assert is_wrong(smaller)
    assert smaller.source.count("tl.store") == 1 < case.source.count("tl.store")


def misbehave(case):
    if case.source == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if case.source == "hang":
        time.sleep(60)
    return Failure("wrong", "") if case.source == "wrong" else None


def test_a_run_goes_on_after_a_crash_and_a_hang():
    cases = [replace(generate(0), source=source) for source in ("right", "crash", "hang", "wrong", "right")]
    worker = Worker(misbehave, patience=60)
    kinds = []
    try:
        for seed, found in check_all(enumerate(cases), [worker]):
            kinds.append(found and found.kind)
            worker.patience = 0.2 if seed == 1 else 60
    finally:
        worker.stop()
    assert kinds == [None, "crash", "hang", "wrong", None]
