"""A new kind of argument is one `Kind`, from which launches, the tuner and `export` learn all that they need."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pytest

import tegula
import tegula.language as tl
from tegula.export.memory import arrays_in, duplicate
from tegula.runtime import arguments
from tests.runtime.launch.test_warm import python_calls


@dataclass
class Counter:
    total: Any
    step: int


class Counters(arguments.Kind):
    classes = Counter

    def specialise(self, found, parameter, name, value):
        return found.add(parameter, name, (value.total, value.step))

    def split(self, value, held):
        return None, (value.total, value.step)

    def members(self, value):
        return {".total": value.total}

    def with_members(self, value, members):
        return replace(value, total=members[0])


@pytest.fixture(autouse=True)
def counters(monkeypatch):
    monkeypatch.setattr(arguments, "_KINDS", (*arguments._KINDS, Counters()))


def count(counter, TIMES: tl.constexpr):
    total, step = counter
    for _ in tl.static_range(TIMES):
        tl.store(total, tl.load(total) + step // TIMES)


def test_it_is_tuned_on_copies_for_each_type_and_then_launched_warm():
    hooked = []
    configs = [tegula.Config({"TIMES": times}) for times in (1, 2)]
    kernel = tegula.autotune(configs, [], pre_hook=lambda named, **_: hooked.append(named["counter"]), rep=1)(
        tegula.jit(count)
    )
    for dtype in np.int32, np.int64:
        hooked.clear()
        counter = Counter(np.zeros(1, dtype), 4)
        called = python_calls(lambda counter=counter: kernel[(1,)](counter), after=2)
        assert counter.total[0] == 12 and not {"_choose_and_run", "_launch_in_full"} & called
        assert hooked[0].step == 4 and not np.shares_memory(hooked[0].total, counter.total)


def test_export_finds_and_copies_its_arrays():
    given = {"first": (Counter(np.arange(3), 4),)}
    assert [name for name, _ in arrays_in(given, "x")] == ["x_first_0.total"]
    [copied] = duplicate(given, "x")["first"]
    assert copied.total.tolist() == [0, 1, 2] and not np.shares_memory(copied.total, given["first"][0].total)
