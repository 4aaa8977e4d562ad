"""Which configurations get compiled and timed."""

import itertools
import math
import random
from types import SimpleNamespace

import numpy as np
import pytest

import tegula
import tegula.language as tl
from tegula import Config
from tegula.backends.artifact import CudaLaunch
from tegula.runtime.tuning.search import best_neighbour, search

SIDES = (16, 32, 64, 128)
GRID = [
    Config({"M": m, "N": n}, warps, stages)
    for m, n, warps, stages in itertools.product(SIDES, SIDES, (2, 4, 8), (2, 3, 4))
]


class MadeUpTuner:
    def __init__(self, time):
        self.time = time
        self.times = {}

    def measure(self, configs):
        self.times |= {config: self.time(config.all_kwargs()) for config in configs}

    def time_of(self, config):
        return self.times.get(config, math.inf)

    def ranked(self, configs):
        return sorted(configs, key=self.time_of)


def searched(configs, time):
    search(configs, tuner := MadeUpTuner(time))
    return tuner.times


def bowl(bottom):
    return lambda keywords: 1 + sum(abs(math.log2(keywords[name] / value)) for name, value in bottom.items())


@pytest.mark.parametrize("seed", range(8))
def test_a_grid_is_searched_to_its_fastest_point_in_a_fraction_of_the_compiles(seed):
    fastest = random.Random(seed).choice(GRID)
    times = searched(GRID, bowl(fastest.all_kwargs()))
    assert min(times, key=times.get) == fastest
    assert set(times) <= set(GRID)
    assert len(times) <= len(GRID) // 5


def test_a_tile_that_gains_only_with_more_warps_is_found():
    def time(keywords):
        return 1 / keywords["M"] + abs(math.log2(keywords["M"] / keywords["num_warps"] / 16))

    best = min(times := searched(GRID, time), key=times.get)
    assert (best.kwargs["M"], best.num_warps) == (128, 8)


def test_all_are_tried_if_nothing_on_the_way_compiles():
    times = searched(GRID, lambda keywords: 1 if keywords == GRID[0].all_kwargs() else math.inf)
    assert times[GRID[0]] == 1


@pytest.mark.parametrize("configs", [GRID[:16], random.Random(0).sample(GRID, 40)], ids=["short", "scattered"])
def test_a_list_that_is_no_large_grid_is_timed_whole(configs):
    assert set(searched(configs, bowl({"M": 16}))) == set(configs)


def test_a_grid_can_be_timed_whole(monkeypatch):
    monkeypatch.setenv("TEGULA_TUNE_ALL", "1")
    assert len(searched(GRID, bowl({"M": 16}))) == len(GRID)


@pytest.mark.usefixtures("empty_cache")
def test_a_restart_follows_the_stored_times_to_the_same_configuration(work):
    def kernel(out, ROWS: tl.constexpr, WAY: tl.constexpr):
        tl.store(out, ROWS + len(WAY))

    configs = [Config({"ROWS": rows, "WAY": way}) for rows in range(6) for way in ("a", "bb", "ccc")]
    seen = []
    settings = {"pre_hook": lambda named, reset_only=False: seen.append(named["ROWS"] + len(named["WAY"]))}
    settings["do_bench"] = lambda call, quantiles: seen[-1]
    counts = []
    for _ in range(2):
        tegula.autotune(configs, [], **settings)(tegula.jit(kernel))[(1,)](out := np.zeros(1))
        assert out[0] == 1
        counts.append((work.count("tune"), work.count("compile")))
    assert counts[0] == counts[1]
    assert counts[0][1] < len(configs)


def with_neighbours(winner, time, *others, registers=40, programs=4096, ptx="wgmma", kilobytes_of_stage=8, spills=0):
    """The warps and stages that are chosen, and all that were timed."""

    def launch_of(config):
        shared_bytes = kilobytes_of_stage * config.num_stages << 10
        resources = CudaLaunch(
            32 * config.num_warps, shared_bytes, registers=registers, spilled_bytes=spills, warps=config.num_warps
        )
        return SimpleNamespace(artifact=SimpleNamespace(cuda=resources), asm={"ptx": ptx}, metadata=config), programs

    device = SimpleNamespace(target="sm_90a", processors=132)
    candidates = SimpleNamespace(device=device, launch_of=launch_of, binds_hints=lambda _: False, builds=bool)
    tuner = MadeUpTuner(time)
    tuner.measure([winner, *others])
    best = best_neighbour(winner, tuner, candidates)
    return (best.num_warps, best.num_stages), {(config.num_warps, config.num_stages) for config in tuner.times}


@pytest.mark.parametrize(
    ("milliseconds", "kernel", "warps"),
    [
        (1, {"registers": 168}, 8),
        (1, {"programs": 16, "ptx": ""}, 32),  # too few warps for the GPU, at every doubling
        (1, {"ptx": ""}, 2),
        (1, {"programs": 16}, 4),
        (0.01, {"registers": 168}, 2),  # too short to pay for a compile
    ],
)
def test_more_warps_are_compiled_only_where_they_promise_to_pay(milliseconds, kernel, warps):
    best, timed = with_neighbours(Config({}, 2), lambda keywords: milliseconds * 2 / keywords["num_warps"], **kernel)
    assert best == max(timed) == (warps, 3)


@pytest.mark.parametrize(("listed", "kilobytes", "fastest"), [(2, 8, 3), (4, 48, 2), (5, 48, 1)])
def test_a_long_product_is_tried_with_a_deeper_or_a_shallower_ring(listed, kilobytes, fastest):
    def time(keywords):
        return 1 + abs(keywords["num_stages"] - fastest)

    winner = Config({}, 4, listed)
    assert with_neighbours(winner, time, kilobytes_of_stage=kilobytes)[0] == (4, fastest)
    assert with_neighbours(winner, lambda _: 0.05, kilobytes_of_stage=kilobytes)[1] == {(4, listed)}


@pytest.mark.parametrize(("warps_gain", "timed"), [(True, {(4, 2), (8, 2)}), (False, {(4, 2), (8, 2), (4, 1)})])
def test_a_winner_that_spills_is_tried_with_other_stages_only_if_more_warps_fail(warps_gain, timed):
    def time(keywords):
        return 0.5 if warps_gain and keywords["num_warps"] == 8 else 1

    assert with_neighbours(Config({}, 4, 2), time, registers=255, kilobytes_of_stage=48, spills=200)[1] == timed


@pytest.mark.parametrize(("listed_time", "warps"), [(1.05, 4), (1.5, 8)])
def test_only_a_close_second_has_its_neighbours_tried_too(listed_time, warps):
    def time(keywords):
        return 1 if keywords["M"] == 128 else listed_time * 2 / keywords["num_warps"]

    assert with_neighbours(Config({"M": 128}, 8), time, Config({"M": 32}, 2))[0] == (warps, 3)
