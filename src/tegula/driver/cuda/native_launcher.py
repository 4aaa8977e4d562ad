"""The usual case of a CUDA launcher, as a native function. It hands every other case to the generated one.

The usual case: each number is of its parameter's Python type and fits it, the guards and tensor maps are in the
generated launcher's cache, and the GPU's context is current.
"""

import struct
from collections.abc import Sequence

from tegula.backends.artifact import Artifact
from tegula.driver.cuda.parameters import TENSOR_MAP_BYTES
from tegula.driver.native import CONTENTS, TYPE, Word, int32, new_reference, python, room, single
from tegula.ir.types import U64, Scalar, element_named

_GENERATED, _FAIL, _CACHE, _KERNEL, _FIELDS, _KEYED = range(6)  # the state
# The words of _KERNEL. The last seven are a CUlaunchConfig with no blocks and no stream.
_LAUNCH, _GET_CURRENT, _CONTEXT, _FUNCTION, _LIMIT, _RESIDENT, _CLUSTER, _COUNT, _MAPS, _CONFIG = range(10)
_CONFIG_WORDS, _STREAM = 7, 4
_LEADING = 4  # the sides and the stream come before the arguments


def describe(
    artifact: Artifact, driver: Sequence[int], config: bytes, leaves: Sequence[tuple[str, int]]
) -> tuple[bytes, bytes, bytes]:
    """The state from _KERNEL on. `driver` is the words before _CLUSTER, and `leaves` make a key of the cache."""
    assert artifact.cuda is not None
    fields = [_words(0, 1, 2**31 - 1)] * 3 + [_field("u64")] + [_field(each.type) for each in artifact.arguments]
    kernel = _words(*driver, artifact.cuda.cluster, len(fields), len(artifact.cuda.tensor_maps)) + config
    keyed = [index if kind == "grid" else _LEADING + index for kind, index in leaves]
    return kernel, b"".join(fields), _words(len(keyed), *keyed)


def _field(type_name: str) -> bytes:
    """A float's bits, or else 0 and an integer's limits."""
    scalar = element if isinstance(element := element_named(type_name), Scalar) else U64
    return (
        _words(scalar.bits, 0, 0) if scalar.is_float else _words(0, *(min(each, 2**63 - 1) for each in scalar.limits))
    )


def _words(*numbers: int) -> bytes:
    return struct.pack(f"{len(numbers)}q", *numbers)


def launch(state: Word, numbers: Word, count: Word, names: Word) -> Word:
    kernel, words, current = state[_KERNEL] + CONTENTS, room(count), room(1)
    usual = not names and count == kernel[_COUNT] and _unbox(state[_FIELDS] + CONTENTS, numbers, count, words)
    usual = usual and words[0] * words[1] <= kernel[_LIMIT] and words[0] * words[1] * words[2] <= kernel[_LIMIT]
    usual = usual and not int32(kernel[_GET_CURRENT](current)) and current[0] == kernel[_CONTEXT]
    maps = usual and _cached(state[_CACHE], state[_KEYED] + CONTENTS, numbers)
    if not maps or maps == id(False):
        return python.PyObject_Vectorcall(state[_GENERATED], numbers, count, names)
    python.Py_IncRef(maps)  # another thread may empty the cache meanwhile
    status = _submit(kernel, words, maps + CONTENTS)
    python.Py_DecRef(maps)
    if not status:
        return new_reference(id(True))
    number = python.PyLong_FromLongLong(status)
    raised = number and python.PyObject_CallOneArg(state[_FAIL], number)
    python.Py_DecRef(number)
    return raised


def _unbox(fields: Word, numbers: Word, count: Word, words: Word) -> Word:
    """Whether every number is usual. Each word then starts with the bytes of its parameter."""
    overflow = room(1)
    for index in range(count):
        number, field = numbers[index], fields + 24 * index
        if field[0]:
            if number[TYPE] != id(float):
                return False
            words[index] = single(number[2]) if field[0] == 32 else number[2]
        else:
            if number[TYPE] != id(int) and number[TYPE] != id(bool):
                return False
            words[index] = python.PyLong_AsLongLongAndOverflow(number, overflow)
            if (words[index] == -1 and int32(overflow[0])) or words[index] < field[1] or words[index] > field[2]:
                return False
    return True


def _cached(cache: Word, keyed: Word, numbers: Word) -> Word:
    """The cache's entry, borrowed, or 0. A kernel with no guards and no tensor maps has no cache."""
    if cache == id(None):
        return id(True)
    key = python.PyTuple_New(keyed[0])
    if not key:
        python.PyErr_Clear()
        return 0
    for index in range(keyed[0]):
        python.PyTuple_SetItem(key, index, new_reference(numbers[keyed[1 + index]]))
    entry = python.PyDict_GetItemWithError(cache, key)
    python.Py_DecRef(key)
    return entry


def _submit(kernel: Word, words: Word, maps: Word) -> Word:
    arguments, programs = kernel[_COUNT] - _LEADING, words[0] * words[1] * words[2]
    config, pointers = room(_CONFIG_WORDS), room(arguments + kernel[_MAPS] + 3)
    for index in range(_CONFIG_WORDS):
        config[index] = kernel[_CONFIG + index]
    config[0] |= (programs if programs < kernel[_RESIDENT] else kernel[_RESIDENT]) * kernel[_CLUSTER]
    config[_STREAM] = words[3]
    for index in range(arguments):
        pointers[index] = words + 8 * (_LEADING + index)
    for index in range(kernel[_MAPS]):
        pointers[arguments + index] = maps + TENSOR_MAP_BYTES * index
    for index in range(3):
        pointers[arguments + kernel[_MAPS] + index] = words + 8 * index
    thread = python.PyEval_SaveThread()
    status = int32(kernel[_LAUNCH](config, kernel[_FUNCTION], pointers, 0))
    python.PyEval_RestoreThread(thread)
    return status
