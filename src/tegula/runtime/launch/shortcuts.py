"""The native function that stands in front of a kernel's generated launchers, once it is launched again.

It binds the arguments, surveys them, looks the key up and launches, and so serves every kernel. A new key goes to
`learn`, and a call that it cannot read goes to the generated launcher, which also says what is wrong with it.
"""

import struct
from collections.abc import Callable, Sequence
from typing import Any

from tegula.driver.native import CONTENTS, ITEMS, LENGTH, TYPE, Word, int32, new_reference, python, room
from tegula.driver.streams import ENTERED
from tegula.ir.types import Scalar
from tegula.runtime.arguments import KernelParameter
from tegula.runtime.launch.machine_code import builtin
from tegula.runtime.launch.plan import LONGEST_SIDE, sides_of
from tegula.runtime.launch.surveys import (
    ARGUMENT,
    ARRAYS,
    CONSTANT,
    NARROW,
    NUMBERS,
    SURVEY_WORDS,
    begin,
    end,
    is_key_of,
    key_of,
    push,
    read,
)

_DISPATCHER, _TABLE, _LATEST, _LEARN, _NAMES, _PLACES, _DEFAULTS, _ROLES = range(8)  # the state
_LAUNCH, _STREAM, _COMPILED, _PAST_GUARDS, _INHERITED, _UNCHANGED, _NOTICES = range(ITEMS, ITEMS + 7)  # a table's entry


def generate_shortcut(
    dispatcher: Any,
    parameters: Sequence[KernelParameter],
    table: dict[Any, tuple[Any, ...]],
    learn: Callable[..., Any],
) -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """The builtins `launch` and `on_grid`, where this system can run them.

    `learn` takes a key and then the call's arguments. The generated launcher is `dispatcher.launcher`.
    """
    names, defaults = tuple(each.name for each in parameters), tuple(each.default for each in parameters)
    places = {name: index for index, name in enumerate(names)}
    roles = struct.pack(f"{len(names)}q", *map(_role, parameters))
    shortcut = builtin(launch, dispatcher, table, [None, None], learn, names, places, defaults, roles)
    binder = shortcut and builtin(on_grid, dispatcher, shortcut)
    return (shortcut, binder) if shortcut and binder else None


def _role(parameter: KernelParameter) -> int:
    element = parameter.element
    narrow = isinstance(element, Scalar) and element.is_integer and element.bits < 32
    return CONSTANT if parameter.is_constexpr else NARROW if narrow else ARGUMENT


def on_grid(state: Word, arguments: Word, count: Word, keywords: Word) -> Word:
    """Binds a grid to the shortcut. `torch.compile` warns of any builtin, so it gets the generated launcher."""
    function = python.PyObject_GetAttr(state[0], id("launcher")) if _is_traced() else new_reference(state[1])
    bound = function and python.PyMethod_New(function, arguments[0])
    python.Py_DecRef(function)
    return bound


def launch(state: Word, arguments: Word, count: Word, keywords: Word) -> Word:
    """The first argument is the grid."""
    survey, values = room(SURVEY_WORDS), room(state[_NAMES][LENGTH])
    usual = begin(survey) and count and not _is_traced()
    for _ in range(4):
        push(survey + NUMBERS, 0)  # for the sides and the stream
    usual = usual and _bind(state, survey, values, arguments + 8, count - 1, keywords)
    key, entry = 0, usual and _if_unchanged(state, values, _latest(state[_LATEST], survey))
    if usual and not entry and not python.PyErr_Occurred():
        key = key_of(survey)
        entry = key and _if_unchanged(state, values, _look_up(state, key))
    if entry:
        done = _sides(state, values, arguments[0], survey + NUMBERS + 8) and _run(
            entry, survey + NUMBERS, survey + ARRAYS
        )
        result = done and new_reference(entry[_COMPILED])
    elif key and not python.PyErr_Occurred():
        result = _call_with(state[_LEARN], key, arguments, count, keywords)
    else:
        result = _hand_over(state[_DISPATCHER], arguments, count, keywords)
    python.Py_DecRef(entry)
    python.Py_DecRef(key)
    end(survey)
    return result


def _if_unchanged(state: Word, values: Word, entry: Word) -> Word:
    """Passes a new reference to an entry on, or drops it if something that its kernel read has changed."""
    if not entry or entry[_UNCHANGED] == id(None):
        return entry
    if _answer(python.PyObject_Vectorcall(entry[_UNCHANGED], values, state[_NAMES][LENGTH], 0)) == id(True):
        return entry
    python.Py_DecRef(entry)
    return 0


def _latest(latest: Word, survey: Word) -> Word:
    """A new reference to the entry that was last looked up, if the survey is of its key. Hashing would cost more."""
    key = python.PyList_GetItem(latest, 0)
    return key != id(None) and is_key_of(survey, key) and new_reference(python.PyList_GetItem(latest, 1))


def _look_up(state: Word, key: Word) -> Word:
    entry = new_reference(python.PyDict_GetItemWithError(state[_TABLE], key))
    if entry:
        # Dropping the earlier key may run any code, which must not meet the new key beside the earlier entry.
        earlier = new_reference(python.PyList_GetItem(state[_LATEST], 0))
        python.PyList_SetItem(state[_LATEST], 0, new_reference(key))
        python.PyList_SetItem(state[_LATEST], 1, new_reference(entry))
        python.Py_DecRef(earlier)
    return entry


def _is_traced() -> Word:
    """Whether `torch.compile` is watching frames. A generated launcher hides those that it calls, and this cannot."""
    evaluator = python._PyInterpreterState_GetEvalFrameFunc(python.PyInterpreterState_Get())
    return evaluator != python._PyEval_EvalFrameDefault


def _answer(result: Word) -> Word:
    """Drops a new reference, whose address can still be compared."""
    python.Py_DecRef(result)
    return result


def _bind(state: Word, survey: Word, values: Word, arguments: Word, count: Word, keywords: Word) -> Word:
    """Whether it has found and read each parameter's value, and read the options."""
    parameters = state[_NAMES][LENGTH]
    if count > parameters:
        return False
    for index in range(parameters):
        values[index] = arguments[index] if index < count else state[_DEFAULTS][ITEMS + index]
    for index in range(keywords and keywords[LENGTH]):
        name, value = keywords[ITEMS + index], arguments[count + index]
        place = python.PyDict_GetItemWithError(state[_PLACES], name)
        if place:
            place = python.PyLong_AsLongLong(place)
            if place < count:
                return False
            values[place] = value
        elif not (read(survey, name, CONSTANT) and read(survey, value, CONSTANT)):
            return False
    done = True
    for index in range(parameters):
        done = done and read(survey, values[index], (state[_ROLES] + CONTENTS)[index])
    return done


def _sides(state: Word, values: Word, grid: Word, sides: Word) -> Word:
    """Whether it has stored new references to the grid's three sides. If not, an error is set."""
    grid = _grid_from(grid, state[_NAMES], values) if int32(python.PyCallable_Check(grid)) else new_reference(grid)
    if grid and not _is_plain(grid):
        checked = python.PyObject_CallOneArg(id(sides_of), grid)
        python.Py_DecRef(grid)
        grid = checked
    for axis in range(grid and 3):
        sides[axis] = new_reference(grid[ITEMS + axis] if axis < grid[LENGTH] else id(1))
    return _answer(grid)


def _grid_from(function: Word, names: Word, values: Word) -> Word:
    named = python.PyDict_New()
    done = named
    for index in range(names[LENGTH]):
        done = done and not int32(python.PyDict_SetItem(named, names[ITEMS + index], values[index]))
    grid = done and python.PyObject_CallOneArg(function, named)
    python.Py_DecRef(named)
    return grid


def _is_plain(grid: Word) -> Word:
    if grid[TYPE] != id(tuple) or grid[LENGTH] < 1 or grid[LENGTH] > 3:
        return False
    overflow = room(1)
    for axis in range(grid[LENGTH]):
        side = grid[ITEMS + axis][TYPE] == id(int) and python.PyLong_AsLongLongAndOverflow(grid[ITEMS + axis], overflow)
        if side < 1 or side > LONGEST_SIDE:
            return False
    return True


def _run(entry: Word, numbers: Word, arrays: Word) -> Word:
    """Whether it has launched, or the grid is empty. If not, an error is set."""
    if not python.PyLong_AsLongLong(numbers[1]):
        return True
    for index in range(entry[_NOTICES][LENGTH]):
        notice = entry[_NOTICES][ITEMS + index]
        place = python.PyLong_AsLongLong(notice[ITEMS + 1])
        if not _answer(python.PyObject_Vectorcall(notice[ITEMS], arrays + 8 * (1 + place), 1, 0)):
            return False
    numbers[4] = python.PyObject_CallNoArgs(entry[_STREAM if python.PyList_Size(id(ENTERED)) else _INHERITED])
    launched = numbers[4] and _answer(python.PyObject_Vectorcall(entry[_LAUNCH], numbers + 8, numbers[0], 0))
    if launched == id(False):
        return _answer(python.PyObject_Vectorcall(entry[_PAST_GUARDS], numbers + 8, numbers[0], 0))
    return launched


def _call_with(function: Word, first: Word, arguments: Word, count: Word, keywords: Word) -> Word:
    bound = python.PyMethod_New(function, first)
    result = bound and python.PyObject_Vectorcall(bound, arguments, count, keywords)
    python.Py_DecRef(bound)
    return result


def _hand_over(dispatcher: Word, arguments: Word, count: Word, keywords: Word) -> Word:
    if python.PyErr_Occurred() and not int32(python.PyErr_ExceptionMatches(id(Exception))):
        return 0  # an interrupt
    python.PyErr_Clear()
    launcher = python.PyObject_GetAttr(dispatcher, id("launcher"))
    result = launcher and python.PyObject_Vectorcall(launcher, arguments, count, keywords)
    python.Py_DecRef(launcher)
    return result
