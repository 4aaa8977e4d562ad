"""A kernel follows its helpers, globals, closures and constexpr objects, in this process and the next."""

import collections
import dataclasses
import enum
import gc
import itertools
import math
import os
import sys
import types
import weakref

import numpy as np
import pytest

import tegula
import tegula.language as tl
from tegula.driver.cpu.device import cpu_device
from tegula.errors import LaunchError
from tegula.runtime.launch.interface import plan_of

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


@pytest.mark.usefixtures("route")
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
    offset.value = 1
    assert results(kernel) == {200}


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
    assert run_script(script.format(scale=2, operator="*")) == "10 translate launch"
    assert run_script(script.format(scale=3, operator="*")).startswith("15 ")
    assert run_script(script.format(scale=3, operator="+")).startswith("8 ")


def test_whatever_python_computes_at_compile_time_is_fresh_in_the_next_process(run_script, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    script = """
        import dataclasses, os, pathlib
        import numpy as np
        import tegula, tegula.language as tl
        from settings import Derived, Frozen, scale

        @tl.constexpr_function
        def look_up(source):
            return int({"helper": scale(), "variable": os.getenv("SCALE"), "file": open("scale").read()}[source])

        @tegula.jit
        def kernel(out, C: tl.constexpr):
            if isinstance(C, str):
                tl.store(out, look_up(C))
            else:
                tl.store(out, C.scale * C.apply(1))

        for constant in "helper", "variable", "file", Derived, Frozen(1):
            kernel[(1,)](out := np.zeros(1, np.int32), constant)
            print(out[0])
    """
    settings = """import dataclasses, tegula
def scale(): return {0}
class Base:
    scale = {0}
    @staticmethod
    @tegula.jit
    def apply(x):
        return x * {0}
class Derived(Base): pass
@dataclasses.dataclass(frozen=True)
class Frozen(Base):
    n: int
    scale = property(lambda self: {0} * self.n)
"""
    for scale in 2, 3:
        (tmp_path / "settings.py").write_text(settings.format(scale))
        (tmp_path / "scale").write_text(str(scale))
        monkeypatch.setenv("SCALE", str(scale))
        assert run_script(script).split() == [str(scale)] * 3 + [str(scale**2)] * 2


class Box:
    """It gives its number in every way that a kernel can ask."""

    def __init__(self, number):
        self.inner = types.SimpleNamespace(table={"number": number}, numbers=[number])

    def set(self, number):
        self.inner.table["number"] = self.inner.numbers[0] = number

    def get(self):
        return self.inner.numbers[0]

    def times(self, x):
        return x * self.get()

    number = property(get)

    def __bool__(self):
        return self.get() == 2

    def __iter__(self):
        return iter(self.inner.numbers)

    def __add__(self, other):
        return self.get() + other

    def __format__(self, spec):
        return "x" * self.get()


@tl.constexpr_function
def number_in(box):
    return box.number


@tegula.jit
def second(first, number):
    return number


@tegula.jit
def read_box(out, BOX: tl.constexpr, HOW: tl.constexpr):
    if HOW == 0:
        number = BOX.inner.table["number"]
    elif HOW == 1:
        number = BOX.inner.numbers[0]
    elif HOW == 2:
        number = BOX.number
    elif HOW == 3:
        number = BOX.get()
    elif HOW == 4:
        number = BOX.times(tl.program_id(0) + 1)
    elif HOW == 5:
        number = 2 if BOX else 1
    elif HOW == 6:
        for each in BOX:
            number = each
    elif HOW == 7:
        number = BOX + 0
    elif HOW == 8:
        number = len(f"{BOX}")
    elif HOW == 9:
        number = number_in(BOX)
    elif HOW == 10:
        number = second(0, **BOX.inner.table)
    elif HOW == 11:
        number = sum([pair[1] for pair in enumerate(BOX)])
    elif HOW == 12:
        number = second(0, *BOX)
    else:
        number = max(BOX.inner.table.values())
    tl.store(out, number)


@pytest.mark.parametrize("how", range(14))
def test_a_constexpr_object_is_read_again_however_it_was_read(how):
    box = Box(1)
    assert results(read_box, box, how) == {1}
    box.set(2)
    assert results(read_box, box, how) == {2}
    assert results(read_box, Box(1), how) == {1}
    assert results(read_box, tl.constexpr(box), how) == {2}


def test_one_object_in_two_places_does_not_stand_for_two():
    @tegula.jit
    def kernel(out, PAIR: tl.constexpr):
        tl.store(out, PAIR[0].number * 10 + PAIR[1].number)

    box = Box(1)
    assert (results(kernel, [box, box]), results(kernel, [box, Box(2)])) == ({11}, {12})


@pytest.mark.usefixtures("route")
def test_what_a_constexpr_function_reads_is_followed(monkeypatch):
    table, offset = {"scale": 1}, 0

    def inner():
        return offset

    @tl.constexpr_function
    def pure(number):
        return int(math.sqrt(number)) + inner()

    @tl.constexpr_function
    def impure():
        return table["scale"] * int(os.environ["SCALE"])

    @tegula.jit
    def kernel(out):
        tl.store(out, pure(4) * 100 + impure())

    monkeypatch.setenv("SCALE", "3")
    assert results(kernel) == {203}
    monkeypatch.setenv("SCALE", "4")
    assert results(kernel) == {204}
    table["scale"] = 2
    assert results(kernel) == {208}
    offset = 1
    assert results(kernel) == {308}


def test_a_counter_at_compile_time_does_not_compile_for_ever():
    counter = itertools.count(5)
    label = tl.constexpr_function(lambda: next(counter))

    @tegula.jit
    def kernel(out):
        tl.store(out, label())

    assert results(kernel) == {5}


def test_a_class_that_is_defined_again_is_another():
    @tegula.jit
    def kernel(out, C: tl.constexpr):
        tl.store(out, C.scale)

    for scale in 1, 2:
        members = {"scale": property(lambda self, scale=scale: scale)}
        pair = type("Pair", (collections.namedtuple("Pair", "a b"),), members)
        mode = enum.Enum("Mode", {"FAST": 0}, type=type("Mixin", (), members))
        frozen = dataclasses.make_dataclass("Frozen", ["n"], namespace=members, frozen=True)
        assert results(kernel, pair(0, 0)) == results(kernel, mode.FAST) == results(kernel, frozen(0)) == {scale}


def test_a_kernel_that_reads_nothing_that_can_change_has_no_test():
    @tegula.jit
    def kernel(out, N: tl.constexpr, TYPE: tl.constexpr):
        for step, size in enumerate((N, len(TYPE.name))):
            tl.store(out, tl.sum(tl.arange(0, size).to(TYPE)) + min(step, N))

    plan = plan_of(kernel, (1,), [np.zeros(1), 4, tl.float32], {})
    assert plan.translate().unchanged is None


def test_objects_that_read_alike_share_a_translation_and_are_not_kept(work):
    @tegula.jit
    def kernel(out, BOX: tl.constexpr, helper):
        tl.store(out, helper(BOX.number))

    references = []
    for step in range(5):
        box = Box(2)
        box.step = step
        assert results(kernel, box, negated) == {-2}
        references.append(weakref.ref(box))
    assert work.count("translate") == 1
    helper = tegula.jit(negated.fn)
    assert results(kernel, box, helper) == {-2}
    references.append(weakref.ref(helper))
    del box, helper
    gc.collect()
    assert not any(reference() for reference in references)


def test_a_compiled_kernel_refuses_an_object_that_has_changed():
    box, out = Box(1), np.zeros(1, np.int32)
    compiled = read_box.compile(out, box, 2)
    for _ in range(3):
        compiled[(1,)](out, box, 2)
    box.set(2)
    with pytest.raises(LaunchError, match="argument 'BOX' of read_box was compiled as"):
        compiled[(1,)](out, box, 2)


def test_a_kernel_that_is_defined_again_is_loaded_once_and_is_not_kept():
    def define():
        @tegula.jit
        def kernel(out):
            for _ in range(2):
                tl.store(out, scaled(3))

        assert results(kernel) == {6}
        return weakref.ref(kernel), kernel.compile(np.zeros(1, np.int32)).launcher(cpu_device())

    (reference, launcher), (_, again) = define(), define()
    gc.collect()
    assert reference() is None
    assert launcher is again


def test_tritons_variable_turns_fusion_off_by_default(monkeypatch):
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")
    arguments = np.zeros(1), Box(1), 0
    assert not read_box.compile(*arguments).metadata.enable_fp_fusion
    assert read_box.compile(*arguments, enable_fp_fusion=True).metadata.enable_fp_fusion


def test_the_key_for_clients_follows_helpers_and_their_constants(monkeypatch):
    @tegula.jit
    def kernel(out):
        tl.store(out, scaled(3))

    before = kernel.cache_key
    assert tegula.jit(kernel.fn).cache_key == before
    monkeypatch.setattr(sys.modules[__name__], "SCALE", tl.constexpr(3))
    assert kernel.cache_key != before


def test_objects_that_stand_for_numbers_are_told_apart():
    class Size(int):
        pass

    @tegula.jit
    def kernel(out, C: tl.constexpr):
        number = C.number
        tl.store(out, tl.sum(tl.full((C.side,), 10, tl.int32)) + number + C.table[1])

    constant = types.SimpleNamespace(number=Size(1), side=np.array(1), table=np.zeros(2, int))
    assert results(kernel, constant) == {11}
    constant.number = Size(2)
    assert results(kernel, constant) == {12}
    constant.side[...] = 2
    assert results(kernel, constant) == {22}
    constant.table[1] = 100
    assert results(kernel, constant) == {122}


def test_objects_behind_globals_defaults_and_classes_are_followed():
    box = Box(1)
    wrapped = tl.constexpr(box)

    class Settings:
        scale = 1

    class Slotted:
        __slots__ = ("scale",)

        def times(self, x):
            return x * self.scale

    slotted = Slotted()
    slotted.scale = 1

    @tegula.jit
    def helper(x, BY: tl.constexpr = slotted):
        return BY.times(x)

    @tegula.jit
    def kernel(out):
        tl.store(out, helper(tl.program_id(0) + 100) + wrapped.number * 10 + Settings.scale)

    assert results(kernel) == {111}
    box.set(2)
    assert results(kernel) == {121}
    Settings.scale = 2
    assert results(kernel) == {122}
    slotted.scale = 2
    assert results(kernel) == {222}


@pytest.mark.usefixtures("empty_cache")
def test_stored_times_serve_only_the_ir_that_they_were_taken_for(work):
    box = Box(1)
    scale = tl.constexpr_function(lambda: box.number)

    def kernel(out, WIDE: tl.constexpr):
        tl.store(out, scale() if WIDE else 1)

    def tunings():
        configs = [tegula.Config({"WIDE": wide}) for wide in (False, True)]
        tegula.autotune(configs, [], rep=1)(tegula.jit(kernel))[(1,)](np.zeros(1))
        return work.count("tune")

    assert (tunings(), tunings()) == (1, 1)
    box.set(2)
    assert (tunings(), tunings()) == (2, 2)


def test_the_default_precision_may_change_between_launches(monkeypatch):
    @tegula.jit
    def kernel(out):
        ones = tl.full((16, 16), 1, tl.float32)
        tl.store(out, tl.sum(tl.dot(ones, ones)))

    for precision in "tf32x3", "bf16x3":
        monkeypatch.setenv("TRITON_F32_DEFAULT", precision)
        for _ in range(3):
            assert precision in kernel[(1,)](np.zeros(1)).asm["ir"]


def test_a_helpers_default_is_read_again():
    scale, sides = tl.constexpr(1), [1]

    @tegula.jit
    def helper(SCALE: tl.constexpr = scale, SIDES: tl.constexpr = sides):
        return SCALE * 10 + SIDES[0]

    @tegula.jit
    def kernel(out):
        tl.store(out, helper())

    assert results(kernel) == {11}
    scale.value = 2
    assert results(kernel) == {21}
    sides[0] = 2
    assert results(kernel) == {22}
