import struct

import pytest

from tegula.backends.cpu.machine import MACHINES
from tegula.backends.cpu.native import object_code
from tegula.driver.cpu import launcher as cpu_launcher
from tegula.driver.cuda import launcher as cuda_launcher
from tegula.driver.native import NativeModule, Record, Word, builtin, int32, python, room, single, state_of, words
from tegula.errors import InternalError
from tegula.runtime.launch import warm

BIAS = 1000


def mixture(a, b):
    total = a - b
    other = (a << 3 | b & 7) >> 1
    for step in range(b):
        if step == 5:
            return total * -1
        elif a > step and not step & 1:
            total += other
        else:
            other = total + BIAS
    return (a <= b) + (a >= 3 or b) + (total if a != b and a < 4 else int32(total))


def call_mixture(state, arguments, count):
    numbers = room(count)
    for index in range(count):
        numbers[index] = python.PyLong_AsLongLong(arguments[index])
    return python.PyLong_FromLongLong(mixture(numbers[0], numbers[1]))


class State(Record):
    real: Word
    steps: Word
    place: Word


def narrowed(self, arguments, count):
    state: State = state_of(self)
    return python.PyLong_FromLongLong(single(state.real[2]) + state.steps[state.place])


def endless(state, arguments, count):
    while count:
        pass


def test_a_native_function_computes_what_python_does():
    native = builtin(call_mixture, Record())
    pairs = [(a, b) for a in range(-8, 9) for b in range(-2, 8)]
    assert [native(*pair) for pair in pairs] == [mixture(*pair) for pair in pairs]


def test_a_builtin_holds_its_state():
    native = builtin(narrowed, State(place=1, real=float("0.1"), steps=words([5, 7])))
    assert (native() - 7).to_bytes(4, "little") == struct.pack("f", 0.1)


def test_python_beyond_the_subset_is_refused():
    with pytest.raises(InternalError, match="cannot hold while count"):
        NativeModule(endless)


@pytest.mark.parametrize("machine", [each for each in MACHINES if not each.flags], ids=lambda each: each.name)
@pytest.mark.parametrize(
    "function", [warm.launch, warm.look_up, warm.operands, cuda_launcher.launch, cpu_launcher.launch]
)
def test_the_warm_route_compiles_for_every_processor(function, machine):
    assert object_code(NativeModule(function).text, machine)
