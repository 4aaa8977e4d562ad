"""Native functions that read values into a launch key, and into the numbers that a launcher takes.

Two calls share a key only if the full route treats them alike. For `(x, 48, BLOCK=64)` the key holds

    Tensor, its element type, device, alignment and width, and which earlier arrays it overlaps
    int, the traits of 48
    int, 64

and the numbers are x's address and 48. A key has no meaning of its own, and the rules in it are those of
`arguments.py`. Numbers, strings, tuples, descriptors, buffers, NumPy's arrays and PyTorch's tensors are read here. Any
other value is first split into those by a Python function.
"""

import os

import numpy as np

from tegula.driver.buffers import Buffer
from tegula.driver.native import (
    CONTENTS,
    ITEMS,
    LENGTH,
    TYPE,
    Record,
    Word,
    int32,
    new_reference,
    python,
    release,
    room,
)
from tegula.runtime.arguments import MULTIPLE_OF_16, Memory, is_symbol, is_wide, overlap, traits_of
from tegula.runtime.arrays import ArrayView, Exchange, adapter_for, numpy_storage
from tegula.runtime.descriptors import TensorDescriptor
from tegula.runtime.devices import ENVIRONMENT, INTERPRET
from tegula.runtime.observers import STATE
from tegula.runtime.options import DEBUG_VARIABLE, FUSION_VARIABLE

# A value's role says how much of it counts. The first two are also the values of `is_constexpr`.
ARGUMENT = 0  # what a kernel is specialised on
CONSTANT = 1  # all of it
TYPE_ONLY = 2  # its type, and an array's element type and device
OPERAND = 3  # an op's array: its shape and strides too, but not the storage around it

# Reading gives up at _MOST_WORDS. No value adds more items to any stack than it adds words, nor over 256 of those.
_MOST_WORDS = 4096
_MOST_AXES = 64
_STACK_WORDS = _MOST_WORDS + 256
_FIELDS = 8
WORDS = _FIELDS + 5 * _STACK_WORDS  # of a `Reading` with its stacks

_DEBUG = os.environ.encodekey(DEBUG_VARIABLE)
_FUSION = os.environ.encodekey(FUSION_VARIABLE)

_TO_SPLIT, _SYMBOL, _TUPLE, _NDARRAY, _MEMORY = range(5)
_WRITABLE_AND_ALIGNED = 0x500  # among NumPy's flags
_ELEMENT_SIZE = 5  # among the words of a NumPy dtype


class Reading(Record):
    """Five stacks, each a count and then its items. The first three own references."""

    objects: Word  # of the key
    numbers: Word
    arrays: Word
    words: Word  # of the key
    reached: Word  # the start and the end of each array's memory
    split: Word  # takes a value and its role. Gives an object for the key and a tuple of values to read, or None
    latest_class: Word  # a call's arrays tend to share one, which spares look-ups
    latest_family: Word


class _Array(Record):
    """The fields of a `Memory` after the first."""

    address: Word
    element_size: Word
    start: Word
    stop: Word
    storage_start: Word
    storage_stop: Word


class _DLTensor(Record):
    data: Word
    device: Word
    rank_and_type: Word  # in 32 bits each. The type's second byte is its width
    shape: Word
    strides: Word
    byte_offset: Word


class _NumPyArray(Record):
    """The start of NumPy's PyArrayObject."""

    references: Word
    type: Word
    data: Word
    rank: Word
    shape: Word
    strides: Word
    base: Word
    dtype: Word
    flags: Word


# How each class is read: as one of the families above, or by the `Exchange` at that address. A key holds the address
# of a class, which this table keeps alive.
_FAMILIES: dict[type, int] = {np.ndarray: _NDARRAY, Memory: _MEMORY, ArrayView: _TO_SPLIT}


def _classify(value: object) -> int:
    kind = type(value)
    adapter = adapter_for(kind)
    if exchange := adapter and adapter.exchange(value):
        return _FAMILIES.setdefault(kind, exchange.location)
    return _FAMILIES.setdefault(kind, _TUPLE if issubclass(kind, tuple) else _SYMBOL if is_symbol(kind) else _TO_SPLIT)


def push(stack: Word, item: Word) -> Word:
    stack[0] += 1
    stack[stack[0]] = item
    return item


def begin(reading: Reading, split: Word) -> None:
    """Starts with what a launch depends on besides its values. `end` must follow."""
    stacks: Word = reading
    for index in range(5):
        stacks[index] = stacks + 8 * (_FIELDS + index * _STACK_WORDS)
        stacks[index][0] = 0
    reading.split = split
    reading.latest_class = 0
    push(reading.objects, new_reference(python.PyList_GetItem(id(STATE.native_mode), 0)))
    _read_variable(reading, id(INTERPRET))
    _read_variable(reading, id(_DEBUG))
    _read_variable(reading, id(_FUSION))


def _read_variable(reading: Reading, name: Word) -> None:
    push(reading.objects, new_reference(python.PyDict_GetItemWithError(id(ENVIRONMENT), name) or id(None)))


def end(stacks: Word) -> None:
    for stack in range(3):
        for index in range(stacks[stack][0]):
            release(stacks[stack][1 + index])


def key_of(reading: Reading) -> Word:
    """A new tuple of the words as bytes, the mode, and the other objects."""
    objects = reading.objects
    words = python.PyBytes_FromStringAndSize(reading.words + 8, 8 * reading.words[0])
    key = words and python.PyTuple_New(1 + objects[0])
    if not key:
        release(words)
        return 0
    for index in range(1 + objects[0]):
        key[ITEMS + index] = objects[index] if index else words
    objects[0] = 0  # the tuple owns them now
    return key


def is_key_of(reading: Reading, key: Word) -> Word:
    """Whether `key_of` would give these words and these very objects."""
    words = key[ITEMS]
    if key[LENGTH] != 1 + reading.objects[0] or words[LENGTH] != 8 * reading.words[0]:
        return False
    differences = 0
    for index in range(reading.words[0]):
        differences |= reading.words[1 + index] - (words + CONTENTS)[index]
    for index in range(reading.objects[0]):
        differences |= reading.objects[1 + index] - key[ITEMS + 1 + index]
    return not differences


def read(reading: Reading, value: Word, role: Word) -> Word:
    """Whether it has added the value. If not, an error may be set."""
    if reading.words[0] > _MOST_WORDS:
        return False
    kind = push(reading.words, value[TYPE])
    if kind == id(int) or kind == id(bool) or kind == id(float):
        return role == TYPE_ONLY or _read_number(reading, value, role)
    if value == id(None):
        return True
    if kind == id(TensorDescriptor) and role == ARGUMENT:
        return _read_descriptor(reading, value)
    if kind == id(TensorDescriptor) and role == TYPE_ONLY:
        return _read_field(reading, value, id("base"), role)
    if kind == id(Buffer) and role == ARGUMENT and _read_buffer(reading, value):
        return True
    family: Word = _SYMBOL if kind == id(str) else _family(reading, value)
    if family == _SYMBOL:
        return push(reading.objects, new_reference(value))
    if family == _TUPLE:
        return _read_items(reading, value, role)
    array = room(6)
    if family == _MEMORY:
        for index in range(6):
            array[index] = python.PyLong_AsUnsignedLongMask(value[ITEMS + 1 + index])
        return _add_array(reading, value[ITEMS], role, array)
    if role != CONSTANT and family == _NDARRAY and _describe_ndarray(reading, value, role, array):
        return role == TYPE_ONLY or _add_array(reading, value, role, array)
    if role != CONSTANT and family > _MEMORY and _describe_tensor(reading, value, role, array, family):
        return role == TYPE_ONLY or _add_array(reading, value, role, array)
    return reading.split and not python.PyErr_Occurred() and _read_split(reading, value, role)


def _family(reading: Reading, value: Word) -> Word:
    if value[TYPE] == reading.latest_class:
        return reading.latest_family
    family = new_reference(python.PyDict_GetItemWithError(id(_FAMILIES), value[TYPE]))
    family = family or python.PyObject_CallOneArg(id(_classify), value)
    reading.latest_class = value[TYPE]
    reading.latest_family = family and python.PyLong_AsLong(family)
    release(family)
    return reading.latest_family


def _read_number(reading: Reading, value: Word, role: Word) -> Word:
    if value[TYPE] == id(float):
        push(reading.words, value[2] if role == CONSTANT else 0)  # its bits, which tell the zeros and match a NaN
    else:
        overflow = room(1)
        number = python.PyLong_AsLongAndOverflow(value, overflow)
        if push(reading.words, int32(overflow[0])):  # the launcher refuses an argument that its type cannot hold
            number = python.PyLong_AsUnsignedLongMask(value)
            push(reading.objects, new_reference(value if role == CONSTANT else id(None)))
        push(reading.words, number if role == CONSTANT else traits_of(number))
    return role == CONSTANT or push(reading.numbers, new_reference(value))


def _read_items(reading: Reading, items: Word, role: Word) -> Word:
    is_read = True
    for index in range(push(reading.words, items[LENGTH])):
        is_read = is_read and read(reading, items[ITEMS + index], role)
    return is_read


def _read_descriptor(reading: Reading, value: Word) -> Word:
    return (
        _read_field(reading, value, id("base"), ARGUMENT)
        and _read_field(reading, value, id("shape"), ARGUMENT)
        and _read_field(reading, value, id("strides"), ARGUMENT)
        and _read_field(reading, value, id("block_shape"), CONSTANT)
        and _read_field(reading, value, id("padding"), CONSTANT)
    )


def _read_field(reading: Reading, value: Word, name: Word, role: Word) -> Word:
    field = python.PyObject_GetAttr(value, name)
    if field and field[TYPE] == id(list):  # as a copy, since another thread may change it
        items = python.PyList_AsTuple(field)
        is_read = items and _read_items(reading, items, role)
        release(items)
    else:
        is_read = field and read(reading, field, role)
    release(field)
    return is_read


def _read_buffer(reading: Reading, value: Word) -> Word:
    """It leaves a wide allocation to the adapter, since only there it matters what part of it the view spans."""
    dtype = push(reading.objects, python.PyObject_GetAttr(value, id("dtype")))
    device = dtype and push(reading.objects, python.PyObject_GetAttr(value, id("device")))
    address = device and python.PyObject_GetAttr(value, id("address"))
    allocation = address and python.PyObject_GetAttr(value, id("allocation"))
    array: _Array = room(6)
    if allocation:
        array.address = python.PyLong_AsUnsignedLongMask(address)
        array.element_size = dtype[_ELEMENT_SIZE]
        array.start = python.PyLong_AsUnsignedLongMask(allocation[ITEMS])
        array.stop = python.PyLong_AsUnsignedLongMask(allocation[ITEMS + 1])
        array.storage_start = array.start
        array.storage_stop = array.stop
    release(address)
    if not release(allocation) or is_wide(array.stop - array.start, array.element_size):
        return False
    return _add_array(reading, value, ARGUMENT, array)


def _read_split(reading: Reading, value: Word, role: Word) -> Word:
    call = room(2)
    call[0] = value
    call[1] = python.PyLong_FromLong(role)
    pair = python.PyObject_Vectorcall(reading.split, call, 2, 0)
    release(call[1])
    push(reading.words, id(...))  # it sets what follows apart from an array that was read natively
    is_read = pair and pair != id(None) and push(reading.objects, new_reference(pair[ITEMS]))
    is_read = is_read and _read_items(reading, pair[ITEMS + 1], role)
    release(pair)
    return is_read


def _describe_tensor(reading: Reading, value: Word, role: Word, array: _Array, exchange: Exchange) -> Word:
    """Whether it has filled `array`. It leaves anything unusual to the adapter, which may refuse it."""
    tensor: _DLTensor = room(6)
    if int32(exchange.dltensor(value, tensor)):
        python.PyErr_Clear()
        return False
    push(reading.words, tensor.device)
    bits = push(reading.words, tensor.rank_and_type >> 32) >> 8 & 255
    # DLPack calls PyTorch's integers of under 8 bits bytes.
    if bits <= 8 and not push(reading.objects, python.PyObject_GetAttr(value, id("dtype"))):
        return False
    if role == TYPE_ONLY:
        return True
    array.address = tensor.data + tensor.byte_offset
    array.element_size = bits >> 3
    rank = int32(tensor.rank_and_type)
    if not (tensor.data and _find_span(array, rank, tensor.shape, tensor.strides, array.element_size)):
        return False
    return _find_storage(array, value, exchange) and _add_layout(reading, role, rank, tensor.shape, tensor.strides)


def _find_storage(array: _Array, value: Word, exchange: Exchange) -> Word:
    """Whether the tensor's storage holds all its elements, and holds them as they are."""
    handle = value + exchange.handle
    found = room(2)
    if int32(exchange.storage_offset(handle, found)) or int32(exchange.storage_bytes(handle, found + 8)):
        return False
    array.storage_start = array.address - found[0] * array.element_size
    array.storage_stop = array.storage_start + found[1]
    return array.stop <= array.storage_stop and not exchange.is_negated(handle) & 255


def _describe_ndarray(reading: Reading, value: _NumPyArray, role: Word, array: _Array) -> Word:
    push(reading.objects, new_reference(value.dtype))
    push(reading.words, value.flags & _WRITABLE_AND_ALIGNED)
    if not _find_ndarray_span(array, value):
        return False
    whole: _Array = array
    base: _NumPyArray = value.base
    if base and role == ARGUMENT:
        whole = room(6)
        if base.type != id(np.ndarray) or base.base or not _find_ndarray_span(whole, base):
            return _ask_for_storage(array, value)
    array.storage_start = whole.start
    array.storage_stop = whole.stop
    return _add_layout(reading, role, int32(value.rank), value.shape, value.strides)


def _find_ndarray_span(array: _Array, value: _NumPyArray) -> Word:
    array.address = value.data
    array.element_size = value.dtype[_ELEMENT_SIZE]
    return _find_span(array, int32(value.rank), value.shape, value.strides, 1)


def _ask_for_storage(array: _Array, value: Word) -> Word:
    storage = python.PyObject_CallOneArg(id(numpy_storage), value)
    if storage:
        array.storage_start = python.PyLong_AsLong(storage[ITEMS])
        array.storage_stop = python.PyLong_AsLong(storage[ITEMS + 1])
    release(storage)
    return storage != 0


def _find_span(array: _Array, rank: Word, shape: Word, strides: Word, unit: Word) -> Word:
    """Whether there are any elements, and so a span. Strides count `unit` bytes."""
    array.start = array.address
    array.stop = array.address + array.element_size
    for axis in range(rank):
        if not shape[axis]:
            return False
        reach = (shape[axis] - 1) * strides[axis] * unit
        if reach < 0:
            array.start += reach
        else:
            array.stop += reach
    return True


def _add_layout(reading: Reading, role: Word, rank: Word, shape: Word, strides: Word) -> Word:
    if rank > _MOST_AXES:
        return False
    for axis in range(push(reading.words, rank if role == OPERAND else 0)):
        push(reading.words, shape[axis])
        push(reading.words, strides[axis])
    return True


def _add_array(reading: Reading, value: Word, role: Word, array: _Array) -> Word:
    """A kernel may reach all of an array's storage, and an op only its span."""
    words = reading.words
    reached = reading.reached
    start = array.start if role == OPERAND else array.storage_start
    stop = array.stop if role == OPERAND else array.storage_stop
    push(words, array.address & 15 if role == OPERAND else traits_of(array.address) & MULTIPLE_OF_16)
    push(words, is_wide(array.stop - array.start, array.element_size) | is_wide(stop - start, array.element_size) << 1)
    for other in range(reached[0] >> 1):
        if not other & 63:
            push(words, 0)
        words[words[0]] |= overlap(start, stop, reached[1 + 2 * other], reached[2 + 2 * other]) << (other & 63)
    push(reached, start)
    push(reached, stop)
    push(reading.arrays, new_reference(value))
    return push(reading.numbers, python.PyLong_FromUnsignedLong(array.address))
