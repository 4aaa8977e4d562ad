"""The contests at a small size, so that their launches and their float64 references are known to agree."""

from functools import partial

import pytest

from tegula.bench.suites.attention import Attention
from tegula.bench.suites.experts import grouped_contest, scaled_contest
from tests.bench.test_suites import machine as machine
from tests.bench.test_suites import states


@pytest.mark.parametrize(
    "build",
    [
        Attention(2, 2, 20, 16, causal=True).contest,
        Attention(2, 2, 20, 16, backward=True).contest,
        Attention(2, 4, 1, 16, cache=(2, 30)).contest,
        partial(grouped_contest, 3, 40, 16, 24),
    ],
)
def test_every_entrant_is_right(machine, build):
    assert set(states(machine, build(machine)).values()) == {"timed"}


@pytest.mark.parametrize("in_blocks", [False, True])
def test_scales_are_applied_as_the_reference_applies_them(machine, in_blocks):
    contest = scaled_contest(8, 256, 256, in_blocks, machine)
    del contest.entrants["torch._scaled_mm"]  # which needs a GPU for such scales
    assert states(machine, contest) == {"Tegula": "timed"}
