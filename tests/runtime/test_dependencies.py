"""A kernel follows its helpers, globals and closures, in this process and the next."""

import collections
import enum
import sys
import types

import numpy as np

import tegula
import tegula.language as tl
from tegula.runtime.dependencies import describe_constant

SCALE = tl.constexpr(2)
TABLE = tl.constexpr([1, 2])
settings = types.ModuleType("settings")
settings.SHIFT = tl.constexpr(100)
out = "a global that only shares its name with a parameter"


@tegula.jit
def scaled(x):
    return x * SCALE


@tegula.jit
def negated(x):
    return -x


@tl.constexpr_function
def entry(index):
    return TABLE.value[index]


def results(kernel, *arguments):
    found = set()
    for _ in range(3):
        kernel[(1,)](result := np.zeros(1, np.int32), *arguments)
        found.add(int(result[0]))
    return found


def test_changes_in_this_process_are_noticed(monkeypatch):
    @tegula.jit
    def kernel(out):
        tl.store(out, scaled(3) + settings.SHIFT + entry(0) * offset)

    module, offset = sys.modules[__name__], tl.constexpr(1000)
    assert results(kernel) == {1106}
    held = kernel[(1,)]
    monkeypatch.setattr(module, "SCALE", tl.constexpr(3))
    held(result := np.zeros(1, np.int32))
    assert results(kernel) == {1109} == set(result)
    monkeypatch.setattr(module, "scaled", negated)
    assert results(kernel) == {1097}
    monkeypatch.setattr(settings, "SHIFT", tl.constexpr(200))
    assert results(kernel) == {1197}
    offset = tl.constexpr(2000)
    assert results(kernel) == {2197}
    monkeypatch.setattr(module, "TABLE", tl.constexpr([2]))
    assert results(kernel) == {4197}
    TABLE.value[0] = 3
    assert results(kernel) == {6197}


def test_a_helper_that_is_an_argument_is_followed_too(monkeypatch):
    @tegula.jit
    def kernel(out, helper: tl.constexpr):
        tl.store(out, helper(3))

    assert (results(kernel, scaled), results(kernel, negated)) == ({6}, {-3})
    monkeypatch.setattr(sys.modules[__name__], "SCALE", tl.constexpr(5))
    assert results(kernel, scaled) == {15}


def test_what_does_not_change_the_code_compiles_nothing(monkeypatch):
    @tegula.jit
    def kernel(out):
        tl.store(out, scaled(3))

    first = kernel[(1,)](np.zeros(1))
    monkeypatch.setattr(sys.modules[__name__], "out", "another")
    monkeypatch.setattr(sys.modules[__name__], "SCALE", tl.constexpr(2))
    assert kernel[(1,)](np.zeros(1)) is first


def test_changes_between_processes_are_noticed_and_a_warm_cache_compiles_nothing(run_script):
    script = """
        import json
        import numpy as np
        import tegula, tegula.language as tl

        SCALE = tl.constexpr({scale})

        @tegula.jit
        def helper(x):
            return x {operator} SCALE

        @tegula.jit
        def kernel(out):
            tl.store(out, helper(5))

        with tegula.profile("trace.json"):
            kernel[(1,)](out := np.zeros(1, np.int32))
        print(out[0], *(event["cat"] for event in json.load(open("trace.json"))["traceEvents"] if "cat" in event))
    """
    assert run_script(script.format(scale=2, operator="*")) == "10 translate compile launch"
    assert run_script(script.format(scale=2, operator="*")) == "10 launch"
    assert run_script(script.format(scale=3, operator="*")).startswith("15 ")
    assert run_script(script.format(scale=3, operator="+")).startswith("8 ")


def test_classes_are_described_by_their_contents_so_that_their_kernels_stay_cached():
    def classes(number, field):
        return enum.Enum("Mode", {"FAST": number}), collections.namedtuple("Pair", [field, "second"])

    first, again, other = (list(map(describe_constant, classes(*each))) for each in [(1, "a"), (1, "a"), (2, "b")])
    assert first == again
    assert not set(first) & set(other)


def test_unlike_constants_have_unlike_descriptions():
    endless = []
    endless.append(endless)
    values = [1, "1", (1,), [1], {1: 1}, {1}, 10**5000, tl.int32, tl.pointer_type(tl.int32), tl.exp, tl.exp2, tl.sum]
    values += [min, max, int, object(), object(), lambda: 1, lambda: 2, types.SimpleNamespace(a=1), endless]
    descriptions = [describe_constant(value) for value in values]
    assert len(set(descriptions)) == len(values)
    assert descriptions == [describe_constant(value) for value in values]
