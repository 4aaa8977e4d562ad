"""The warm route through `@heuristics` and `@autotune`: it is taken, and it notices what clients change."""

import copy

import numpy as np
import pytest
import torch

import tegula
import tegula.language as tl
from tegula import Config
from tegula.runtime.tuning.autotuner import Autotuner
from tests.runtime.launch.test_warm import DEVICES, WARM_UP, python_calls

SCALE = tl.constexpr(10)


def fill(out, n, ODD: tl.constexpr, VALUE: tl.constexpr):
    tl.store(out + tl.program_id(0), VALUE + 100 * ODD)


def grid(meta):
    return (meta["n"] * (meta["VALUE"] > 0),)


def odd(kernel):
    return tegula.heuristics({"ODD": lambda named: named["n"] % 2})(kernel)


def tuned(kernel, **settings):
    return tegula.autotune([Config({"VALUE": value}, **settings) for value in (1, 2)], ["n"])(kernel)


@pytest.fixture(autouse=True)
def first_configuration(monkeypatch):
    monkeypatch.setenv("TEGULA_TUNE", "0")


def stored(kernel, n=2):
    """What a launch stores, which must be the same cold and warm."""
    values = set()
    for _ in range(WARM_UP + 1):
        kernel[grid](out=(out := np.zeros(4, np.int32)), n=n)
        values.add(int(out[0]))
    [value] = values
    return value


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("outer, inner", [(odd, tuned), (tuned, odd)])
def test_the_third_launch_decides_nothing_again(outer, inner, device):
    kernel, out = outer(inner(tegula.jit(fill))), torch.zeros(4, device=device)
    for n in [3, 2] * 2:
        out.zero_()
        called = python_calls(lambda n=n: kernel[grid](out, n=n), after=2)
        assert called - {"_run", "pass_down", "_holds", "grid"} == (set() if inner is tuned else {"_choose_and_run"})
        assert out.tolist() == [1 + n % 2 * 100] * n + [0] * (4 - n)


def test_the_tuner_notices_what_a_client_changes():
    tuner = tuned(tegula.jit(fill))
    kernel = odd(tuner)
    assert stored(kernel) == 1
    [key] = tuner.cache
    tuner.cache[key] = by_hand = Config({"VALUE": 3})
    assert stored(kernel) == 3 and tuner.best_config is by_hand
    by_hand.kwargs["VALUE"] = 4
    assert stored(kernel) == 4
    by_hand.num_warps = 2
    assert kernel[grid](out=np.zeros(4, np.int32), n=2).metadata.num_warps == 2
    tuner.cache.clear()
    assert stored(kernel) == 1
    tuner.keys.append("ODD")
    assert stored(kernel) == 1 and len(tuner.cache) == 2
    del tuner.configs[0]
    assert stored(kernel) == 2


def test_each_key_and_type_keeps_its_own_choice():
    tuner = tuned(tegula.jit(fill))
    calls = [(n, make) for n in (2, 4) for make in (np.zeros(4, np.int32).copy, torch.zeros(4).clone)]
    for n, make in calls:
        tuner[grid](make(), n, 0)
    for value, key in enumerate(tuner.cache, 5):
        tuner.cache[key] = Config({"VALUE": value})
    for _ in range(WARM_UP + 1):
        for value, (n, make) in enumerate(calls, 5):
            tuner[grid](out := make(), n, 0)
            assert out[0] == value and tuner.best_config.kwargs == {"VALUE": value}


def test_a_hook_sees_every_launch_once():
    seen = []
    kernel = odd(tuned(tegula.jit(fill), pre_hook=lambda named: seen.append((named["ODD"], named["VALUE"]))))
    assert stored(kernel, n=3) == 101 and seen == [(1, 1)] * (WARM_UP + 1)


def test_a_replaced_run_is_called_and_the_layers_below_it_stay_warm(monkeypatch):
    calls = []

    class Subclass(Autotuner):
        def run(self, *args, **kwargs):
            calls.append("tuner")
            return super().run(*args, **kwargs)

    inner = tegula.jit(fill)
    kernel = odd(Subclass(inner, inner.arg_names, [Config({"VALUE": 1}), Config({"VALUE": 2})], ["n"]))
    out = np.zeros(4)
    assert not {"_key", "_launch_in_full"} & python_calls(lambda: kernel[grid](out, 2))
    run = inner.run
    monkeypatch.setattr(inner, "run", lambda *args, **kwargs: calls.append("kernel") or run(*args, **kwargs))
    kernel[grid](out, 2)
    assert calls == ["tuner"] * (WARM_UP + 2) + ["kernel"]


def test_a_conflict_is_refused_also_when_warm():
    tuner, out = tuned(tegula.jit(fill)), np.zeros(4)
    for _ in range(WARM_UP + 1):
        tuner[grid](out, 2, 0)
        with pytest.raises(tegula.LaunchError, match="'VALUE' by position"):
            tuner[grid](out, 2, 0, 7)
        with pytest.raises(tegula.LaunchError, match="both by the launch and by its configurations"):
            tuner[grid](out, 2, 0, VALUE=7)


def test_a_default_that_is_spelled_out_is_a_conflict_too():
    @tuned
    @tegula.jit
    def with_default(out, n, VALUE: tl.constexpr = 7):
        tl.store(out, VALUE)

    assert stored(with_default) == 1
    with pytest.raises(tegula.LaunchError, match="both by the launch and by its configurations"):
        with_default[grid](out=np.zeros(4, np.int32), n=2, VALUE=7)


def test_the_tuner_notices_what_changes_in_its_kernel(monkeypatch):
    def scaled(out, n, VALUE: tl.constexpr):
        tl.store(out, VALUE * SCALE)

    inner = tegula.jit(scaled)
    tuner = tuned(inner)
    assert stored(tuner) == 10
    monkeypatch.setitem(globals(), "SCALE", tl.constexpr(20))
    assert stored(tuner) == 20
    inner._unsafe_update_src(inner.src.replace("* SCALE", "+ SCALE"))
    assert stored(tuner) == 21
    copied = copy.copy(tuner)
    copied.configs = tuner.configs[1:]
    assert (stored(copied), stored(tuner)) == (22, 21)


def test_a_configuration_may_give_a_run_time_argument():
    def given(out, n, VALUE):
        tl.store(out, VALUE + 4)

    assert stored(tuned(tegula.jit(given))) == 5


def test_an_array_in_the_key_counts_by_its_shape():
    tuner = tegula.autotune([Config({"VALUE": value}) for value in (1, 2)], ["out"])(tegula.jit(fill))
    out = torch.zeros(4)
    for side in 4, 3:
        for _ in range(WARM_UP + 1):
            tuner[grid](out.resize_(side), 2, 0)
    assert [key[0] for key in tuner.cache] == [(4,), (3,)]
