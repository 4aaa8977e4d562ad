"""The cost model beside the times that were measured on an H100."""

import statistics
from unittest import mock

import pytest
import torch

from benchmarks.costs import cases, fitting, timing
from tegula.library.costs import configurations
from tegula.library.costs.model import GPU_RATES
from tegula.library.planning.plans import Plan
from tests.library.arrays import H100, planned_for


@pytest.fixture(scope="module")
def samples():
    return fitting.samples_of(fitting.load())


def test_the_choices_lose_little_on_cases_that_the_fit_never_saw(samples):
    held_out = [sample for sample in samples if cases.is_held_out(sample.case)]
    assert len(held_out) > 100
    for group, regrets in fitting.regrets(held_out, GPU_RATES).items():
        assert statistics.geometric_mean(regrets) < 1.06, group


def test_a_fit_repairs_a_rate_that_is_far_off(samples):
    pytest.importorskip("scipy")
    start = GPU_RATES._replace(latency=8 * GPU_RATES.latency)
    assert 0.5 < fitting.fit(samples[::25], start).latency / GPU_RATES.latency < 2


def test_times_are_stored_whole(tmp_path):
    times = fitting.load()
    fitting.save(times, tmp_path / "times.json.gz")
    assert fitting.load(tmp_path / "times.json.gz") == times


@pytest.mark.parametrize(
    "case",
    [
        cases.Product("bf16", "aT b", 3, (48,), (80,), (112,)),
        cases.Product("tf32", "a bT", 1, (256, 64), (128,), (64, 32)),
        *(cases.Convolution("bf16", which, 16, 256, 192, 14, 3, 2) for which in cases.PASSES),
    ],
    ids=str,
)
def test_a_case_is_the_problem_that_its_op_poses_and_takes_its_settings(case):
    call = case.call(lambda *shape: torch.empty(shape, dtype=getattr(torch, cases.KINDS[case.kind][0])))
    _, setting = timing.jobs_for([case])[0][0]
    with (
        planned_for(H100),
        mock.patch.object(Plan, "run", lambda *_: [None] * 2),
        mock.patch.object(configurations, "ranked", wraps=configurations.ranked) as ranked,
    ):
        call(config=setting.config())
    posed = ranked.call_args.args[0]
    own = case.problem()
    assert posed._replace(ms=list(posed.ms), ns=list(posed.ns)) == own._replace(ms=list(own.ms), ns=list(own.ns))
