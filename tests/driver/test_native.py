import struct
import sys

import pytest

from tegula.backends.cpu.machine import MACHINES
from tegula.backends.cpu.native import object_code
from tegula.driver.cuda import native_launcher
from tegula.driver.native import Translation, int32, python, room, single
from tegula.errors import InternalError
from tegula.runtime.launch import machine_code, shortcuts, surveys

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="native functions need Linux")
BIAS = 1000


def mixture(a, b):
    total, other = a - b, (a << 3 | b & 7) >> 1
    for step in range(b):
        if step == 5:
            return total * -1
        elif a > step and not step & 1:
            total += other
        else:
            total, other = other, total + BIAS
    return (a <= b) + (a >= 3 or b) + (total if a != b and a < 4 else int32(total))


def call_mixture(state, arguments, count, names):
    numbers = room(count)
    for index in range(count):
        numbers[index] = python.PyLong_AsLongLong(arguments[index])
    return python.PyLong_FromLongLong(mixture(numbers[0], numbers[1]))


def narrowed(state, arguments, count, names):
    return python.PyLong_FromLongLong(single(state[0][2]))


def endless(state, arguments, count, names):
    while count:
        pass


def test_a_native_function_computes_what_python_does():
    native = machine_code.builtin(call_mixture)
    pairs = [(a, b) for a in range(-8, 9) for b in range(-2, 8)]
    assert [native(*pair) for pair in pairs] == [mixture(*pair) for pair in pairs]


def test_a_builtin_holds_its_state():
    assert machine_code.builtin(narrowed, float("0.1"))().to_bytes(4, "little") == struct.pack("f", 0.1)


def test_python_beyond_the_subset_is_refused():
    with pytest.raises(InternalError, match="cannot hold while count"):
        Translation(endless)


@pytest.mark.parametrize("machine", [each for each in MACHINES if not each.flags], ids=lambda each: each.name)
@pytest.mark.parametrize("function", [shortcuts.launch, shortcuts.on_grid, surveys.operands, native_launcher.launch])
def test_the_launch_path_needs_no_linker(function, machine):
    assert machine_code._instructions(object_code(Translation(function).text, machine))
