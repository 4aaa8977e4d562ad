"""The warm route, as native functions. It decides nothing: it reads a call's key, and repeats what was done for that.

launch      a kernel's launch, as a wrapper hands it down
bind, call  the same, as `kernel[grid](...)`
look_up     what is remembered for a call
operands    the key and the addresses of an op's arrays
repeat      one of an op's launches, on other addresses
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tegula.driver import native
from tegula.driver.native import (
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
    state_of,
)
from tegula.driver.parameters import FIRST_ARGUMENT, STREAM
from tegula.driver.streams import ENTERED
from tegula.errors import DeviceError
from tegula.runtime.launch.keys import CONSTANT, OPERAND, WORDS, Reading, begin, end, is_key_of, key_of, push, read
from tegula.runtime.launch.plan import LONGEST_SIDE, ReadyLaunch, sides_of
from tegula.runtime.streams import default_stream

MOST_KEYS = 4096
_CALL_WORDS = 6


class Table(Record):
    """What is remembered of the calls to one function. Its parameters have these defaults and roles."""

    names: Word
    places: Word  # a dictionary of their indices
    defaults: Word  # a dictionary too
    default_values: Word
    roles: Word
    keyed: Word  # whether each one's value counts besides, as it does for a tuner
    split: Word  # see `Reading`
    entries: Word  # a dictionary of pairs of a key and what it stands for
    latest: Word  # a list of the one that was last found, since comparing a key costs less than making and hashing it
    miss: Word  # for `launch`, the full route. It takes the call, its key or None, and whether `split` was given

    def __init__(
        self, defaults: dict[str, Any], roles: Sequence[int], split: Any, miss: Any = None, keyed: Sequence[str] = ()
    ) -> None:
        super().__init__(
            names=tuple(defaults),
            places={name: place for place, name in enumerate(defaults)},
            defaults=defaults,
            default_values=tuple(defaults.values()),
            roles=native.words(roles),
            keyed=native.words(name in keyed for name in defaults),
            split=split,
            entries={},
            latest=[None],
            miss=miss,
        )

    def remember(self, key: Any, value: Any) -> None:
        if len(self.entries) >= MOST_KEYS:
            self.clear()
        self.latest[0] = self.entries[key] = key, value

    def clear(self) -> None:
        self.entries.clear()
        self.latest[0] = None


class Decision(Record):
    """What the full route did. Nothing in it may keep an array alive."""

    compiled: Word
    launch: Word
    launch_general: Word  # for when a guard fails
    stream: Word  # a function that gives it
    inherited_stream: Word  # the same while no thread is inside `with Stream():`, and quicker
    unchanged: Word  # None, or a function that tells whether all else that the kernel has read is as it was
    write_notices: Word  # see `ReadyLaunch`
    choice_holds: Word  # None, or for a tuner's call, a function that tells whether it would choose the same
    chosen: Word  # pairs of a parameter's index and the value that the tuner gives it


class _Reader(Record):
    latest: Word  # a list of the key that `operands` last gave, or of None


class _Repeated(Record):
    """One of an op's launches."""

    launch: Word
    launch_general: Word
    numbers: Word  # a tuple of all that the launcher took the first time
    slots: Word  # for each array among those, its index in a list of addresses. A negative one counts from the end
    slot_count: Word


class _Call(Record):
    """The arguments, and the keywords' names and values, each as the address of the first."""

    arguments: Word
    count: Word
    names: Word
    values: Word
    keyword_count: Word
    entry: Word  # where nothing was launched, what `_find` gave


class Front(Record):
    """What `bind` and `call` hand a launch to."""

    table: Word
    native_call: Word
    python_call: Word
    python_bind: Word


def bind(self: Word, given: Word, count: Word) -> Word:
    """Takes a grid, and gives what `kernel[grid]` does. `torch.compile` would warn of a builtin."""
    front: Front = state_of(self)
    if _is_traced():
        return python.PyObject_CallOneArg(front.python_bind, given[0])
    return python.PyMethod_New(front.native_call, given[0])


def call(self: Word, given: Word, count: Word, names: Word) -> Word:
    """Takes a grid and then the kernel's arguments, which Python need not pack. It leaves a miss to `launch`."""
    front: Front = state_of(self)
    table: Table = front.table
    unpacked: _Call = room(_CALL_WORDS)
    unpacked.arguments = given + 8
    unpacked.count = count - 1
    unpacked.names = names + 8 * ITEMS
    unpacked.values = given + 8 * count
    unpacked.keyword_count = names and names[LENGTH]
    if _is_traced():  # only a Python function can hide the grid function and the like from `torch.compile`
        return python.PyObject_Vectorcall(front.python_call, given, count, names)
    result = _launch(table, table.split, given[0], unpacked)
    if release(unpacked.entry):
        return python.PyObject_Vectorcall(front.python_call, given, count, names)
    return result


def launch(self: Word, given: Word, count: Word) -> Word:
    """Takes a grid, a tuple of arguments and a dictionary of keywords, and perhaps another `split`."""
    table: Table = state_of(self)
    unpacked: _Call = room(_CALL_WORDS + 2 * given[2][LENGTH])
    _unpack(unpacked, given[1], given[2])
    result = _launch(table, given[3] if count > 3 else table.split, given[0], unpacked)
    if unpacked.entry:
        missed = room(5)
        for index in range(3):
            missed[index] = given[index]
        missed[3] = unpacked.entry[ITEMS]
        missed[4] = id(True) if count > 3 else id(False)
        result = python.PyObject_Vectorcall(table.miss, missed, 5, 0)
        release(unpacked.entry)
    return result


def look_up(self: Word, given: Word, count: Word) -> Word:
    """Takes a tuple of arguments and a dictionary of keywords, and gives what `_find` does."""
    table: Table = state_of(self)
    unpacked = room(_CALL_WORDS + 2 * given[1][LENGTH])
    _unpack(unpacked, given[0], given[1])
    reading = room(WORDS)
    values = room(table.names[LENGTH])
    begin(reading, table.split)
    entry = _find(table, reading, _read_call(table, reading, values, unpacked))
    end(reading)
    return entry


def operands(self: Word, arrays: Word, count: Word) -> Word:
    """Gives a list of the arrays' addresses, with 0 for None, and then their key. Or None, if it cannot read them."""
    reading: Reading = room(WORDS)
    begin(reading, 0)
    is_read = True
    numbers = reading.numbers
    for index in range(count):
        is_read = is_read and read(reading, arrays[index], OPERAND)
        if is_read and arrays[index] == id(None):
            push(numbers, new_reference(id(0)))
    result = is_read and push(numbers, _operands_key(state_of(self), reading)) and python.PyList_New(numbers[0])
    for index in range(result and numbers[0]):
        python.PyList_SetItem(result, index, new_reference(numbers[1 + index]))
    end(reading)
    return result or (_forgive() and new_reference(id(None)))


def repeat(self: Word, given: Word, count: Word) -> Word:
    """Takes a stream and a list of addresses."""
    repeated: _Repeated = state_of(self)
    addresses = given[1]
    numbers = room(repeated.numbers[LENGTH])
    for index in range(repeated.numbers[LENGTH]):
        numbers[index] = repeated.numbers[ITEMS + index]
    numbers[STREAM] = given[0]
    for index in range(repeated.slot_count):
        slot = repeated.slots[index]
        address = python.PyList_GetItem(addresses, slot + addresses[LENGTH] if slot < 0 else slot)
        if not address:
            return 0
        numbers[FIRST_ARGUMENT + index] = address
    launched = _call_launcher(repeated.launch, repeated.launch_general, numbers, repeated.numbers[LENGTH])
    return launched and new_reference(id(None))


NATIVE_ENTRIES = bind, call, launch, look_up, operands, repeat


@functools.cache
def operand_reader() -> Callable[..., Any]:
    try:
        return native.builtin(operands, _Reader(latest=[None]))
    except DeviceError:  # a processor without a back end can still run ops in the interpreter
        return lambda *arrays: None


def repeater(ready: ReadyLaunch, slots: Sequence[int]) -> Callable[[int, list[int]], None]:
    """`repeat` for a launch whose first numbers are the addresses at these indices, and whose others never change."""
    repeated = _Repeated(
        launch=ready.compiled.launcher(ready.device),
        launch_general=ready.compiled.general_launcher(ready.device),
        numbers=(*ready.grid, 0, *ready.numbers),
        slots=native.words(slots),
        slot_count=len(slots),
    )
    return native.builtin(repeat, repeated)


def _operands_key(reader: _Reader, reading: Reading) -> Word:
    """A new reference to the key. The latest serves again if it is the same, since its words are hashed already."""
    latest = python.PyList_GetItem(reader.latest, 0)
    if latest != id(None) and is_key_of(reading, latest):
        return new_reference(latest)
    key = key_of(reading)
    if key:
        python.PyList_SetItem(reader.latest, 0, new_reference(key))
    return key


def _is_traced() -> Word:
    """Whether `torch.compile` is watching Python's frames."""
    evaluator = python._PyInterpreterState_GetEvalFrameFunc(python.PyInterpreterState_Get())
    return evaluator != python._PyEval_EvalFrameDefault


def _unpack(unpacked: _Call, arguments: Word, keywords: Word) -> None:
    """The record must be followed by two words for each keyword."""
    unpacked.arguments = arguments + 8 * ITEMS
    unpacked.count = arguments[LENGTH]
    unpacked.keyword_count = keywords[LENGTH]
    start: Word = unpacked
    unpacked.names = start + 8 * _CALL_WORDS
    unpacked.values = unpacked.names + 8 * unpacked.keyword_count
    position = room(1)
    position[0] = 0
    for index in range(unpacked.keyword_count):
        python.PyDict_Next(keywords, position, unpacked.names + 8 * index, unpacked.values + 8 * index)


def _launch(table: Table, split: Word, grid: Word, unpacked: _Call) -> Word:
    """A new reference to the compiled kernel. Otherwise either the call's `entry` or an error is set."""
    reading: Reading = room(WORDS)
    values = room(table.names[LENGTH])
    begin(reading, split)
    for _ in range(FIRST_ARGUMENT):
        push(reading.numbers, 0)  # for the grid's sides and the stream
    entry = _find(table, reading, _read_call(table, reading, values, unpacked))
    decision = entry and entry[ITEMS + 1] != id(None) and state_of(entry[ITEMS + 1])
    result = 0
    unpacked.entry = 0
    if decision and _is_current(decision, values, table.names[LENGTH]):
        result = _find_sides(table, values, grid, reading.numbers + 8) and _repeat(decision, reading)
    elif entry and _forgive():
        unpacked.entry = new_reference(entry)
    release(entry)
    end(reading)
    return result


def _forgive() -> Word:
    """Clears any error but an interrupt, since the full route says better what is wrong. Tells whether none is left."""
    if python.PyErr_Occurred() and not int32(python.PyErr_ExceptionMatches(id(Exception))):
        return False
    python.PyErr_Clear()
    return True


def _find(table: Table, reading: Reading, is_read: Word) -> Word:
    """A new pair of the call's key and what is remembered for it. Either may be None."""
    latest = python.PyList_GetItem(table.latest, 0)
    if is_read and latest != id(None) and is_key_of(reading, latest[ITEMS]):
        return new_reference(latest)
    key = is_read and key_of(reading)
    entry = key and new_reference(python.PyDict_GetItemWithError(table.entries, key))
    if entry:
        python.PyList_SetItem(table.latest, 0, new_reference(entry))
    elif key and not python.PyErr_Occurred():
        entry = python.PyTuple_New(2)
        for index in range(entry and 2):
            entry[ITEMS + index] = new_reference(id(None) if index else key)
    elif _forgive():
        entry = new_reference(id((None, None)))
    release(key)
    return entry


def _read_call(table: Table, reading: Reading, values: Word, unpacked: _Call) -> Word:
    """Whether it has found and read each parameter's value. The other keywords are read as constants."""
    parameters = table.names[LENGTH]
    count = push(reading.words, unpacked.count)
    if count > parameters:
        return False
    is_named = room(parameters)
    for index in range(parameters):
        is_named[index] = False
        values[index] = unpacked.arguments[index] if index < count else table.default_values[ITEMS + index]
    place = count - 1
    for index in range(unpacked.keyword_count):
        name = unpacked.names[index]
        value = unpacked.values[index]
        place = _place_of(table, name, place + 1)
        if place >= count:
            values[place] = value
            is_named[place] = True
        elif place >= 0 or not (read(reading, name, CONSTANT) and read(reading, value, CONSTANT)):
            return False
    is_read = True
    for index in range(parameters):
        if is_read:  # a default that is spelled out may conflict with a tuner's value
            push(reading.words, is_named[index])
        is_read = is_read and read(reading, values[index], table.roles[index])
        if table.keyed[index]:
            is_read = is_read and read(reading, values[index], CONSTANT)
    return is_read


def _place_of(table: Table, name: Word, guess: Word) -> Word:
    """The parameter's index, or -1. Keywords tend to come in the parameters' order, which spares a look-up."""
    if guess < table.names[LENGTH] and table.names[ITEMS + guess] == name:
        return guess
    place = python.PyDict_GetItemWithError(table.places, name)
    return python.PyLong_AsLong(place) if place else -1


def _is_current(decision: Decision, values: Word, count: Word) -> Word:
    """Whether the decision still holds. It also puts a tuner's values among the call's."""
    if decision.choice_holds != id(None) and release(python.PyObject_CallNoArgs(decision.choice_holds)) != id(True):
        return False
    for index in range(decision.chosen[LENGTH]):
        pair = decision.chosen[ITEMS + index]
        values[python.PyLong_AsLong(pair[ITEMS])] = pair[ITEMS + 1]
    if decision.unchanged == id(None):
        return True
    return release(python.PyObject_Vectorcall(decision.unchanged, values, count, 0)) == id(True)


def _find_sides(table: Table, values: Word, grid: Word, sides: Word) -> Word:
    """Whether it has stored new references to the grid's three sides. If not, an error is set."""
    grid = _call_grid(table, values, grid) if int32(python.PyCallable_Check(grid)) else new_reference(grid)
    if grid and not _is_plain(grid):
        checked = python.PyObject_CallOneArg(id(sides_of), grid)
        release(grid)
        grid = checked
    for axis in range(grid and 3):
        sides[axis] = new_reference(grid[ITEMS + axis] if axis < grid[LENGTH] else id(1))
    return release(grid)


def _call_grid(table: Table, values: Word, function: Word) -> Word:
    named = python.PyDict_Copy(table.defaults)  # which is quicker than growing a new one
    is_filled = named
    for index in range(table.names[LENGTH]):
        is_filled = is_filled and not int32(python.PyDict_SetItem(named, table.names[ITEMS + index], values[index]))
    grid = is_filled and python.PyObject_CallOneArg(function, named)
    release(named)
    return grid


def _is_plain(grid: Word) -> Word:
    """Whether `sides_of` would only add ones."""
    if grid[TYPE] != id(tuple) or grid[LENGTH] < 1 or grid[LENGTH] > 3:
        return False
    overflow = room(1)
    for axis in range(grid[LENGTH]):
        side = grid[ITEMS + axis][TYPE] == id(int) and python.PyLong_AsLongAndOverflow(grid[ITEMS + axis], overflow)
        if side < 1 or side > LONGEST_SIDE:
            return False
    return True


def _repeat(decision: Decision, reading: Reading) -> Word:
    """Launches unless the grid is empty, and gives a new reference to the compiled kernel."""
    numbers = reading.numbers + 8
    if numbers[0] == id(0):  # Python has only one zero
        return new_reference(decision.compiled)
    for index in range(decision.write_notices[LENGTH]):
        notice = decision.write_notices[ITEMS + index]
        place = python.PyLong_AsLong(notice[ITEMS + 1])
        if not release(python.PyObject_CallOneArg(notice[ITEMS], reading.arrays[1 + place])):
            return 0
    entered: Word = id(ENTERED)
    stream = decision.stream if entered[LENGTH] else decision.inherited_stream
    numbers[STREAM] = new_reference(id(0)) if stream == id(default_stream) else python.PyObject_CallNoArgs(stream)
    launched = numbers[STREAM] and _call_launcher(decision.launch, decision.launch_general, numbers, reading.numbers[0])
    return launched and new_reference(decision.compiled)


def _call_launcher(launcher: Word, general: Word, numbers: Word, count: Word) -> Word:
    """Whether it has launched. If not, an error is set. The general launcher runs what a guard turns away."""
    launched = release(python.PyObject_Vectorcall(launcher, numbers, count, 0))
    if launched == id(False):
        launched = release(python.PyObject_Vectorcall(general, numbers, count, 0))
    return launched
