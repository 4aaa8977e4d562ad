"""Turns the numbers of a launch into the words that machine code takes, for every device and for an export.

A word starts with its parameter's bytes. The CPU's kernels take every float as a float64.
"""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tegula.backends.artifact import Argument, Artifact
from tegula.driver.native import TYPE, Record, Word, int32, python, room, single, words
from tegula.errors import LaunchError
from tegula.ir.dtypes import dtype_named
from tegula.ir.types import F64, U64, Scalar, element_named

# What a launch takes before the artifact's arguments.
_LEADING = (Argument("x", "i32"), Argument("y", "i32"), Argument("z", "i32"), Argument("stream", "u64"))
STREAM = 3
FIRST_ARGUMENT = len(_LEADING)


class Parameters(Record):
    count: Word
    float_bits: Word  # for each parameter; 0 for an integer
    lowest: Word  # for each integer
    highest: Word
    convert: Word  # takes an index and any value, and gives the word or raises
    miscounted: Word


def parameters_of(artifact: Artifact) -> Parameters:
    arguments = (*_LEADING, *artifact.arguments)
    scalars = [_passed_as(artifact, argument) for argument in arguments]
    limits = [(0, 0) if scalar.is_float else scalar.limits for scalar in scalars]
    return Parameters(
        count=len(arguments),
        float_bits=words(scalar.bits if scalar.is_float else 0 for scalar in scalars),
        lowest=words(low for low, _ in limits),
        highest=words(min(high, 2**63 - 1) for _, high in limits),
        convert=partial(_convert, arguments, scalars),
        miscounted=partial(_miscounted, len(artifact.arguments)),
    )


def _passed_as(artifact: Artifact, argument: Argument) -> Scalar:
    element = element_named(argument.type)
    if not isinstance(element, Scalar):
        return U64
    return F64 if element.is_float and not artifact.cuda else element


def _convert(arguments: tuple[Argument, ...], scalars: list[Scalar], index: int, value: Any) -> int:
    """A float too large for its type becomes infinite, and such an integer is refused."""
    scalar = scalars[index]
    try:
        if scalar.is_float:
            with np.errstate(over="ignore"):
                return int(dtype_named(scalar.numpy).type(float(value)).view(f"u{scalar.size}"))
        if scalar.bits == 1:
            return int(bool(value))
        if scalar.wrap(operator.index(value)) == value:
            return int(value)
    except (OverflowError, TypeError, ValueError):
        pass
    argument = arguments[index]
    raise LaunchError(f"argument {argument.name!r} was compiled as {argument.type}, which cannot hold {value!r}")


def _miscounted(count: int) -> None:
    raise LaunchError(f"this kernel takes a grid, a stream and {count} arguments")


def unbox_in_python(parameters: Parameters, numbers: Sequence[Any]) -> Word:
    if len(numbers) != parameters.count:
        parameters.miscounted()
    return words(map(parameters.convert, range(len(numbers)), numbers))


def unbox(parameters: Parameters, numbers: Word, count: Word, unboxed: Word) -> Word:
    """A native function. Whether it has stored each number's word; if not, an error is set."""
    if count != parameters.count:
        return python.PyObject_CallNoArgs(parameters.miscounted)
    overflow = room(1)
    call = room(2)
    for index in range(count):
        number = numbers[index]
        bits = parameters.float_bits[index]
        is_done = False
        if number[TYPE] == id(float):
            unboxed[index] = single(number[2]) if bits == 32 else number[2]
            is_done = bits >= 32
        elif not bits and (number[TYPE] == id(int) or number[TYPE] == id(bool)):
            word = python.PyLong_AsLongAndOverflow(number, overflow)
            unboxed[index] = word
            is_done = not int32(overflow[0]) and word >= parameters.lowest[index] and word <= parameters.highest[index]
        if not is_done:
            call[0] = python.PyLong_FromLong(index)
            call[1] = number
            converted = call[0] and python.PyObject_Vectorcall(parameters.convert, call, 2, 0)
            python.Py_DecRef(call[0])
            if not converted:
                return False
            unboxed[index] = python.PyLong_AsUnsignedLongMask(converted)
            python.Py_DecRef(converted)
    return True
