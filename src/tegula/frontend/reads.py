"""What one translation read besides its source and its signature, as a test of whether it would read the same again.

The front end does everything to a user's Python object through this class, which notes how the value was reached
and what came of it. For `tl.store(out, helper(CONFIG.scale))`, with CONFIG as the second argument, the test is

    def unchanged(*arguments):
        v0 = unwrap(arguments[1])
        if not type(v0) is Config: return False
        v1 = globals.get("helper")
        if not v1 is helper: return False
        v2 = getattr(v0, "scale")
        if not same(v2, 2.0): return False
        return True

So the test keeps no argument alive, and accepts another object that gives the same answers. Python that ran at compile
time is run again, unless it is pure, and then the names that it reads are watched. No user's text enters the source.
"""

import builtins
import operator
import os
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextvars import Context
from enum import Enum
from functools import partial
from types import FunctionType, GeneratorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from tegula.frontend.purity import PLAIN, chains, has_side_effects, is_fixed, is_ours, is_pure
from tegula.frontend.signature import identity
from tegula.frontend.structures import leaves
from tegula.language.aggregates import Aggregate
from tegula.language.constants import as_tuple, constexpr, unwrap
from tegula.language.source import SourceFunction, cell_of, resolve

Test = Callable[..., bool]  # it takes a launch's value for each parameter

_DEFINITIONS = (SourceFunction, FunctionType, ModuleType, type, Enum)  # these are told apart by identity
_ITERATORS = (zip, enumerate, reversed, map, filter, GeneratorType)
_SCALARS = (int, float, complex, str, bytes)  # the front end uses their subclasses without asking
_DEEPEST_SNAPSHOT = 8
_DEEPEST_NESTING = 50

_SOURCE = """\
def unchanged(*arguments):
    try:
        {steps}
    except Exception:
        return False
    return True
"""


class _Absent:
    """What an attribute that does not exist reads as."""


ABSENT = _Absent()


def _same(value: Any, earlier: Any) -> bool:
    if type(value) is type(earlier) is list and len(value) == len(earlier) and all(map(operator.is_, value, earlier)):
        return True
    return bool(identity(value) == identity(earlier))


def _agree(first: Any, second: Any) -> bool:
    """Whether the tests that `_observe` writes for the first value would accept the second."""
    if type(first) is not type(second):
        return False
    if isinstance(first, tuple | list):
        return len(first) == len(second) and all(map(_agree, first, second))
    if isinstance(first, constexpr):
        return _agree(first.value, second.value)
    if is_fixed(first) or isinstance(first, _SCALARS):
        return _same(first, second)
    return first is second or not isinstance(first, _DEFINITIONS)


def _is_inert(value: Any) -> bool:
    """Whether Python's operators and the language's functions find nothing in the value that can change."""
    if type(value) is tuple:
        return all(map(_is_inert, value))
    return is_fixed(value) or isinstance(value, (SourceFunction, Enum, zip, enumerate, reversed))


def _drained(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> tuple[Any, ...]:
    return tuple(function(*arguments, **keywords))


def _index_of(value: Any) -> int | None:
    """The integer that a function of the language takes the value for."""
    try:
        return operator.index(value)
    except TypeError:
        return None


def _state_of(value: Any) -> tuple[Any, ...] | None:
    """What an object holds, where that can be seen."""
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, partial):
        return value.func, value.args, tuple(value.keywords.items())
    if isinstance(value, Mapping):
        return tuple(value.items())
    if isinstance(value, set | frozenset):
        return tuple(value)
    if isinstance(value, type):
        members = ((name, getattr(value, name, None)) for name in dir(value) if not name.startswith("_"))
        return tuple(pair for pair in members if not isinstance(pair[1], MethodType))
    if type(value).__new__ is not object.__new__ and type(value) is not SimpleNamespace:
        return None  # a compiled base class may hold more than its attributes
    state: Any = object.__getstate__(value)  # its dictionary, perhaps with one of its slots
    parts = filter(None, as_tuple(state))
    return (type(value), *(pair for part in parts for pair in part.items()))


class Reads:
    def __init__(self, target: str = "cpu") -> None:
        self._target = target
        self.only_target: str | None = None  # set if the kernel has asked which it is
        self.asks_for_warps = False
        self._namespace: dict[str, Any] = {"same": _same, "unwrap": unwrap, "constexpr": constexpr}
        self._held: dict[Any, str] = {}
        self._steps: list[str] = []
        self._variables: dict[str, str] = {}  # by the expression that each holds
        self._places: dict[int, tuple[str, Any]] = {}  # by id: an object's variable, and the object, to keep its id
        self._visited: set[int] = set()  # the objects and functions whose insides are watched
        self.references: list[weakref.ref[Any]] = []  # once one of them is dead, the test can never pass

    def test(self) -> Test | None:
        """None if nothing was read that can change."""
        if not self._steps:
            return None
        namespace = dict(self._namespace)
        exec(compile(_SOURCE.format(steps="\n        ".join(self._steps)), "<reads>", "exec"), namespace)
        unchanged: Test = namespace.pop("unchanged")
        return unchanged

    # What the front end does

    def argument(self, place: tuple[int, ...], value: Any) -> None:
        """Notes a constant that the launch passed, in a parameter and perhaps inside tuples."""
        if not is_fixed(value):  # those that are fixed select the translation
            indices = "".join(f"[{index}]" for index in place)
            self._observe(f"unwrap(arguments{indices})", value)
            if isinstance(value, SourceFunction):  # a client may give it another text
                self._observe(f"{self._expression(value)}._replacement", value._replacement)

    def name(self, function: Callable[..., Any], name: str) -> Any:
        """What a global or a closure variable means. Raises KeyError if it means nothing."""
        value = resolve(function, name)
        is_language = isinstance(value, ModuleType) and value.__name__ in ("tegula.language", "triton.language")
        if is_language or (is_ours(function) and is_fixed(value)) or value is vars(builtins).get(name, ABSENT):
            return value
        if (cell := cell_of(function, name)) is not None:
            self._observe(f"{self._hold(cell)}.cell_contents", value)
        else:
            self._observe(f"{self._hold(function.__globals__)}[{self._hold(name)}]", value)
        return value

    def default(self, function: Callable[..., Any], value: Any) -> None:
        """Notes the default that a call of a helper has taken for a parameter."""
        if not (is_ours(function) or is_fixed(value)):
            self._observe(self._hold(value), value)

    def variable(self, name: str) -> str | None:
        """An environment variable. The test reads the dictionary behind `os.environ`, which is ten times faster."""
        table = vars(os.environ)["_data"]
        key = os.environ.encodekey(name)
        self._observe(f"{self._hold(table)}.get({self._hold(key)})", table.get(key))
        return os.environ.get(name)

    def target(self) -> str:
        self.only_target = self._target
        return self._target

    def watch(self, values: tuple[Any, ...]) -> None:
        """Notes that Python which cannot be run again, one of the values, may read all that they hold."""
        self._snapshot(values, _DEEPEST_SNAPSHOT)

    def attribute(self, owner: Any, name: str) -> Any:
        """The attribute, or ABSENT."""
        is_field = isinstance(owner, tuple) and name in getattr(owner, "_fields", ())
        is_member = isinstance(owner, type) and issubclass(owner, Enum) and name in owner.__members__
        if is_field or is_member or is_fixed(owner) or (isinstance(owner, Enum) and name in ("name", "value")):
            return getattr(owner, name, ABSENT)
        return self._record(getattr, (owner, name, ABSENT), {})

    def items(self, value: Any) -> Iterable[Any]:
        """What iterating over the value gives."""
        return value if isinstance(value, tuple) or _is_inert(value) else self.call(tuple, value)

    def call(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """Runs Python at compile time: an operator, a builtin or a user's function."""
        operands = (*arguments, *keywords.values())
        if is_fixed(function) and _is_inert(operands):
            return function(*arguments, **keywords)
        if is_fixed(operands) and is_pure(function):
            result = function(*arguments, **keywords)
            self._watch_names(function)
            return result
        return self._record(function, arguments, keywords)

    # Python that is run again

    def _record(self, function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        result = function(*arguments, **keywords)
        operands = (*arguments, *keywords.values())
        if isinstance(result, _ITERATORS):  # it can be read only once, and reads its operands as it goes
            result = tuple(result)
            arguments = (function, *arguments)
            function = _drained
        if not self._repeats(function, arguments, keywords, result):
            self.watch((function, *arguments, *operands))
            return result
        given = list(map(self._expression, arguments))
        if keywords:
            pairs = (f"{self._hold(name)}: {self._expression(value)}" for name, value in keywords.items())
            given.append(f"**{{{', '.join(pairs)}}}")
        self._observe(f"{self._expression(function)}({', '.join(given)})", result)
        return result

    @staticmethod
    def _repeats(function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], result: Any) -> bool:
        """Whether a launch can make the same call: it emits no IR, and is no counter or random number."""
        is_builtin = str(getattr(function, "__module__", "")).startswith("tegula.language")
        if is_builtin or leaves((result, *arguments, *keywords.values())):
            return False
        try:
            return _agree(result, Context().run(function, *arguments, **keywords))  # outside the compilation
        except Exception:
            return False

    # Python that cannot be run again

    def _watch_names(self, function: Any) -> None:
        if id(function) in self._visited or has_side_effects(function):
            return
        self._visited.add(id(function))
        for name, *attributes in chains(function):
            try:
                value = self.name(function, name)
            except KeyError:  # on a path that was not taken
                continue
            for attribute in attributes:
                value = self.attribute(value, attribute)
            value = unwrap(value) if isinstance(value, constexpr) else value
            is_helper = isinstance(value, FunctionType) and not is_fixed(value)
            if is_helper and (value.__globals__ is function.__globals__ or is_pure(value)):
                self._watch_names(value)

    def _snapshot(self, value: Any, depth: int) -> None:
        """Watches all that the value holds, since it is not known which parts were read."""
        if isinstance(value, tuple | list):
            for item in value:
                self._snapshot(item, depth)
        elif isinstance(value, constexpr):
            self._snapshot(value.value, depth)
        elif isinstance(value, Aggregate):
            self._snapshot(tuple(vars(value).values()), depth)
        elif _is_inert(value) or isinstance(value, ModuleType) or id(value) in self._visited:
            pass
        elif isinstance(value, FunctionType):
            self._watch_names(value)
        elif hasattr(type(value), "__index__") and (number := _index_of(value)) is not None:
            self._observe(f"{self._hold(_index_of)}({self._expression(value)})", number)
        elif depth and (state := _state_of(value)) is not None:
            self._visited.add(id(value))
            self._observe(f"{self._hold(_state_of)}({self._expression(value)})", state)
            self._snapshot(state, depth - 1)
        elif id(value) in self._places and not isinstance(value, MethodType):
            self._require_identity(self._expression(value), value)

    # Writing the test

    def _hold(self, value: Any) -> str:
        """The test's name for a value that it keeps."""
        key = identity(value) if type(value) in PLAIN else id(value)
        if key not in self._held:
            self._held[key] = f"held{len(self._held)}"
            self._namespace[self._held[key]] = value
        return self._held[key]

    def _expression(self, value: Any) -> str:
        """How the test comes by the value."""
        if id(value) in self._places:
            return self._places[id(value)][0]
        if isinstance(value, constexpr):
            return f"constexpr({self._expression(value.value)})"
        if isinstance(value, tuple) and not is_fixed(value):
            items = f"({''.join(f'{self._expression(item)}, ' for item in value)})"
            return f"{self._expression(type(value))}._make({items})" if hasattr(value, "_make") else items
        return self._hold(value)

    def _require(self, condition: str) -> None:
        self._steps.append(f"if not ({condition}): return False")

    def _require_identity(self, expression: str, value: Any) -> None:
        try:
            self.references.append(weakref.ref(value))
        except TypeError:
            self._require(f"{expression} is {self._hold(value)}")
        else:
            self._require(f"{expression} is {self._hold(self.references[-1])}() is not None")

    def _observe(self, expression: str, value: Any, depth: int = 0) -> None:
        """Requires that the expression still gives such a value, and remembers it as the way there."""
        if expression in self._variables:
            if not is_fixed(value) and not isinstance(value, tuple | list):
                self._places.setdefault(id(value), (self._variables[expression], value))
            return
        variable = self._variables[expression] = f"v{len(self._variables)}"
        self._steps.append(f"{variable} = {expression}")
        if value is ABSENT or is_fixed(value):
            self._require(f"{variable} is {self._hold(value)} or same({variable}, {self._hold(value)})")
        elif type(value) is list and is_fixed(tuple(value)):
            self._require(f"same({variable}, {self._hold(list(value))})")
        elif id(value) in self._places:  # what is read from it is tested only by the first way there
            self._require(f"{variable} is {self._places[id(value)][0]}")
        elif isinstance(value, _DEFINITIONS):
            self._places[id(value)] = variable, value
            self._require_identity(variable, value)
        else:
            self._require_identity(f"type({variable})", type(value))
            self._observe_parts(variable, value, depth + 1)

    def _observe_parts(self, variable: str, value: Any, depth: int) -> None:
        """The front end opens wrappers, sequences and aggregates without asking."""
        if isinstance(value, constexpr):
            self._observe(f"{variable}.value", value.value, depth)
        elif isinstance(value, tuple | list) and depth < _DEEPEST_NESTING:
            self._require(f"len({variable}) == {len(value)}")
            for index, item in enumerate(value):
                self._observe(f"{variable}[{index}]", item, depth)
        else:
            self._places[id(value)] = variable, value
            if isinstance(value, Aggregate):
                self._observe(f"tuple(vars({variable}).values())", tuple(vars(value).values()), depth)
            elif isinstance(value, _SCALARS):
                self._require(f"same({variable}, {self._hold(value)})")
