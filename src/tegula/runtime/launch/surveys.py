"""Native functions that read a call's values into a key, and into the numbers that a launcher takes.

Two calls share a key only if `arguments.py` would specialise or refuse them alike. For `(x, 48)`, the key holds

    Tensor, its element type, device and dispatch keys, whether it is aligned, whether it is wide, what it overlaps
    int, "a multiple of 16 that fits 32 bits"

and the numbers are x's address and 48. A survey only remembers: what a key means is learned from the full path. It
gives up on any value that it cannot read.
"""

import struct
from typing import Any

import numpy as np

from tegula import language
from tegula.driver.native import CONTENTS, ITEMS, LENGTH, TYPE, Word, int32, new_reference, python, room
from tegula.runtime.arguments import MISSING, WIDE
from tegula.runtime.arrays import NUMPY, adapter_for, numpy_storage
from tegula.runtime.descriptors import TensorDescriptor
from tegula.runtime.devices import ENVIRONMENT, INTERPRET
from tegula.runtime.observers import STATE

# What a value is for: an argument, a constant, an integer argument of under 32 bits, or an op's array, of which the
# whole layout counts.
ARGUMENT, CONSTANT, NARROW, OPERAND = range(4)

# A survey is five stacks, each a count and then its items: the key's words, the key's objects, the numbers, the start
# and the end of each array's storage, and the arrays. No value adds more to another stack than to the first, nor more
# than _SLACK.
_MOST_WORDS, _SLACK, _MOST_ARRAYS, _MOST_AXES = 448, 64, 63, 16
SURVEY_WORDS = 5 * (_MOST_WORDS + _SLACK)
_OBJECTS, NUMBERS, _SPANS, ARRAYS = (8 * (_MOST_WORDS + _SLACK) * place for place in (1, 2, 3, 4))  # in bytes

_OPAQUE, _SYMBOL, _SEQUENCE, _DESCRIPTOR, _CONSTEXPR, _NDARRAY, _TENSOR = range(7)
_READINGS: dict[type, bytes] = {}  # one of the above for each class, which thus stays alive while keys hold its address
_READ, _KEYS, _STORAGE_BYTES, _STORAGE_OFFSET = range(1, 5)  # a tensor's reading goes on with its Exchange
_NUMPY_FLAGS = 0x500  # writable and aligned


def _classify(value: Any) -> None:
    kind = type(value)
    adapter = adapter_for(kind)
    families: dict[int, Any] = {_SEQUENCE: tuple | list, _DESCRIPTOR: TensorDescriptor, _CONSTEXPR: language.constexpr}
    families[_SYMBOL] = str | language.dtype | type(MISSING)
    reading: tuple[int, ...]
    if adapter and (exchange := adapter.exchange(value)):
        reading = _TENSOR, *exchange
    elif adapter:
        reading = (_NDARRAY if adapter is NUMPY and kind is np.ndarray else _OPAQUE,)
    else:
        reading = (next((each for each, family in families.items() if issubclass(kind, family)), _OPAQUE),)
    _READINGS[kind] = struct.pack(f"{len(reading)}q", *reading)


def push(stack: Word, item: Word) -> Word:
    stack[0] += 1
    stack[stack[0]] = item
    return item


def begin(survey: Word) -> Word:
    """Starts with what a launch depends on besides its values. `end` must follow, whatever the result."""
    survey[0], (survey + _OBJECTS)[0], (survey + NUMBERS)[0], (survey + _SPANS)[0] = 0, 0, 0, 0
    (survey + ARRAYS)[0] = 0
    push(survey + _OBJECTS, new_reference(python.PyDict_GetItemWithError(id(ENVIRONMENT), id(INTERPRET)) or id(None)))
    return push(survey + _OBJECTS, python.PyObject_GetAttr(id(STATE), id("mode")))


def end(survey: Word) -> None:
    _drop(survey + _OBJECTS)
    _drop(survey + NUMBERS)
    _drop(survey + ARRAYS)


def _drop(stack: Word) -> None:
    for index in range(stack[0]):
        python.Py_DecRef(stack[1 + index])


def key_of(survey: Word) -> Word:
    """A new tuple of the words as bytes, the environment's TEGULA_INTERPRET, the mode, and the other objects."""
    objects, words = survey + _OBJECTS, python.PyBytes_FromStringAndSize(survey + 8, 8 * survey[0])
    key = words and python.PyTuple_New(1 + objects[0])
    if not key:
        python.Py_DecRef(words)
        return 0
    for index in range(1 + objects[0]):
        python.PyTuple_SetItem(key, index, objects[index] if index else words)
    objects[0] = 0
    return key


def is_key_of(survey: Word, key: Word) -> Word:
    """Whether `key_of` would give these words and these very objects."""
    objects, words = survey + _OBJECTS, key[ITEMS]
    if key[LENGTH] != 1 + objects[0] or words[LENGTH] != 8 * survey[0]:
        return False
    differences = 0
    for index in range(survey[0]):
        differences |= survey[1 + index] - (words + CONTENTS)[index]
    for index in range(objects[0]):
        differences |= objects[1 + index] - key[ITEMS + 1 + index]
    return not differences


def read(survey: Word, value: Word, role: Word) -> Word:
    """Whether it has added the value. If not, an error may be set."""
    kind = value[TYPE]
    if survey[0] > _MOST_WORDS or (role == NARROW and kind != id(bool)):
        return False
    push(survey, kind)
    if kind == id(int) or kind == id(bool) or kind == id(float):
        return _number(survey, value, role)
    if value == id(None):
        return True
    reading = python.PyDict_GetItemWithError(id(_READINGS), kind)
    if not reading:
        answer = python.PyObject_CallOneArg(id(_classify), value)
        python.Py_DecRef(answer)
        reading = answer and python.PyDict_GetItemWithError(id(_READINGS), kind)
    family = reading and (reading + CONTENTS)[0]
    if family == _TENSOR:
        return role != CONSTANT and _tensor(survey, value, role, reading + CONTENTS)
    if family == _NDARRAY:
        return role != CONSTANT and _ndarray(survey, value, role)
    if family == _SYMBOL:
        return push(survey + _OBJECTS, new_reference(value))
    if family == _SEQUENCE:
        return _sequence(survey, value, role)
    if family == _DESCRIPTOR:
        return (
            _part(survey, python.PyObject_GetAttr(value, id("base")), role)
            and _part(survey, python.PyObject_GetAttr(value, id("shape")), role)
            and _part(survey, python.PyObject_GetAttr(value, id("strides")), role)
            and _part(survey, python.PyObject_GetAttr(value, id("block_shape")), CONSTANT)
            and _part(survey, python.PyObject_GetAttr(value, id("padding")), CONSTANT)
        )
    if family == _CONSTEXPR:
        return role == CONSTANT and _part(survey, python.PyObject_GetAttr(value, id("value")), role)
    return False


def _part(survey: Word, part: Word, role: Word) -> Word:
    """Reads a new reference, and drops it."""
    done = part and read(survey, part, role)
    python.Py_DecRef(part)
    return done


def _sequence(survey: Word, value: Word, role: Word) -> Word:
    length = push(survey, python.PySequence_Size(value))
    for index in range(length):
        if not _part(survey, python.PySequence_GetItem(value, index), role):
            return False
    return length >= 0


def _number(survey: Word, value: Word, role: Word) -> Word:
    if value[TYPE] == id(float):
        push(survey, value[2] if role == CONSTANT else 0)
    else:
        overflow = room(1)
        number = python.PyLong_AsLongLongAndOverflow(value, overflow)
        if number == -1 and int32(overflow[0]):
            return False
        fits = (number < 0) | (int32(number) == number) << 1 | (number >> 32 == 0) << 2
        push(survey, number if role == CONSTANT else fits | (number == 1) << 3 | (number & 15 == 0) << 4)
    return role == CONSTANT or push(survey + NUMBERS, new_reference(value))


def _tensor(survey: Word, value: Word, role: Word, reading: Word) -> Word:
    tensor = room(6)  # a DLTensor: data, device, rank and element type, shape, strides, byte offset
    if int32(reading[_READ](value, tensor)) or not tensor[0]:
        return False
    push(survey, tensor[1])
    bits = push(survey, tensor[2] >> 32) >> 8 & 255
    push(survey, value[2][reading[_KEYS]])
    # DLPack calls PyTorch's integers of under 8 bits bytes.
    if bits <= 8 and not push(survey + _OBJECTS, python.PyObject_GetAttr(value, id("dtype"))):
        return False
    address = tensor[0] + tensor[5]
    rank = int32(tensor[2])
    size = bits >> 3
    span, storage = room(2), room(2)
    if not (
        _layout(survey, role, rank, tensor[3], tensor[4])
        and _span(span, address, rank, tensor[3], tensor[4], size, size)
    ):
        return False
    if int32(reading[_STORAGE_OFFSET](value + 16, storage)) or int32(reading[_STORAGE_BYTES](value + 16, storage + 8)):
        return False
    storage[0] = address - storage[0] * size
    storage[1] += storage[0]
    return span[1] <= storage[1] and _memory(survey, value, role, address, size, span, storage)


def _ndarray(survey: Word, value: Word, role: Word) -> Word:
    # After an object's two words come data, rank, shape, strides, base, dtype and flags. A dtype's sixth is its size.
    push(survey, value[8] & _NUMPY_FLAGS)
    push(survey + _OBJECTS, new_reference(value[7]))
    span, storage = room(2), room(2)
    if not (_layout(survey, role, int32(value[3]), value[4], value[5]) and _ndarray_span(span, value)):
        return False
    if role == OPERAND or not value[6]:
        storage = span
    elif not _ndarray_storage(storage, value):
        return False
    return _memory(survey, value, role, value[2], value[7][5], span, storage)


def _ndarray_span(span: Word, value: Word) -> Word:
    return _span(span, value[2], int32(value[3]), value[4], value[5], 1, value[7][5])


def _ndarray_storage(storage: Word, view: Word) -> Word:
    base = view[6]
    if base[TYPE] == id(np.ndarray) and not base[6]:
        return _ndarray_span(storage, base)
    found = python.PyObject_CallOneArg(id(numpy_storage), view)
    for index in range(found and 2):
        storage[index] = python.PyLong_AsLongLong(found[ITEMS + index])
    python.Py_DecRef(found)
    return found


def _layout(survey: Word, role: Word, rank: Word, shape: Word, strides: Word) -> Word:
    """Whether it has added the sides and the strides, if they count."""
    if rank > _MOST_AXES:
        return False
    for axis in range(push(survey, rank if role == OPERAND else 0)):
        push(survey, shape[axis])
        push(survey, strides[axis])
    return True


def _span(span: Word, address: Word, rank: Word, shape: Word, strides: Word, unit: Word, size: Word) -> Word:
    """Whether there are elements, of `size` bytes, and so a start and an end to store. Strides count `unit` bytes."""
    span[0] = address
    span[1] = address + size
    for axis in range(rank):
        if not shape[axis]:
            return False
        reach = (shape[axis] - 1) * strides[axis] * unit
        span[reach > 0] += reach
    return True


def _memory(survey: Word, value: Word, role: Word, address: Word, size: Word, span: Word, storage: Word) -> Word:
    """Adds an array whose elements have `size` bytes. A kernel may reach all its storage, and an op only its span."""
    spans, reach, overlaps = survey + _SPANS, span if role == OPERAND else storage, 0
    if spans[0] == 2 * _MOST_ARRAYS:
        return False
    for other in range(spans[0] >> 1):
        overlaps |= (spans[1 + 2 * other] < reach[1] and reach[0] < spans[2 + 2 * other]) << other
    push(spans, reach[0])
    push(spans, reach[1])
    push(survey, overlaps)
    wide = (span[1] - span[0] >= WIDE * size) | (reach[1] - reach[0] >= WIDE * size) << 1
    push(survey, (address & 15 if role == OPERAND else address & 15 == 0) | wide << 4)
    push(survey + ARRAYS, new_reference(value))
    return push(survey + NUMBERS, python.PyLong_FromUnsignedLongLong(address))


def operands(state: Word, arrays: Word, count: Word, names: Word) -> Word:
    """A builtin for ops. It gives a list of the arrays' addresses, with 0 for None, and then their key. Or None."""
    survey = room(SURVEY_WORDS)
    done, numbers = begin(survey), survey + NUMBERS
    for index in range(count):
        done = done and read(survey, arrays[index], OPERAND)
        if done and arrays[index] == id(None):
            push(numbers, new_reference(id(0)))
    result = done and push(numbers, key_of(survey)) and python.PyList_New(numbers[0])
    for index in range(result and numbers[0]):
        python.PyList_SetItem(result, index, new_reference(numbers[1 + index]))
    end(survey)
    python.PyErr_Clear()
    return result or new_reference(id(None))
