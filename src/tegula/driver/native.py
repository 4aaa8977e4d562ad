"""Compiles a small part of Python with LLVM, for the few functions in which a warm launch spends its time.

Every value of such a *native function* is a signed 64-bit word: a number, an address, or the address of a Python
object, whose references the function must count itself.

    def length_or_zero(value: Word) -> Word:
        return python.PyObject_Size(value) if value[TYPE] == id(list) else 0

- `address[index]` is the word at `address + 8 * index`. `room(count)` reserves words until the function returns.
- `address.name` is a word too, where the variable is annotated with a `Record` class that has that name.
- `python.Name` is a function of Python's C API. Any word may be called as a C function that takes and returns words.
- A global is a whole number or another native function. `id(...)` is evaluated once, in the function's module.
- The statements are assignment, `if`, `for ... in range(count)` and `return`.

A function that only computes, indexes and names fields means the same to Python, so both can use one rule.
"""

import ast
import ctypes
import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from tegula import cache
from tegula.backends.artifact import Artifact
from tegula.driver.cuda.context import sparing_captures
from tegula.errors import InternalError
from tegula.locks import Once, parse_python

Word: TypeAlias = Any
Native: TypeAlias = Callable[..., Word]

# Where an object keeps its type, a tuple, a list or a dictionary its length, and a tuple its first item, in words.
TYPE = 1
LENGTH = 2
ITEMS = tuple.__basicsize__ // 8
CONTENTS = bytes.__basicsize__ - 1  # where those of a bytes object start, in bytes

_METH_KEYWORDS = 0x02
_METH_FASTCALL = 0x80
_MOST_INLINED_STATEMENTS = 5
_ARITHMETIC = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.BitAnd: "and", ast.BitOr: "or"}
_ARITHMETIC |= {ast.LShift: "shl", ast.RShift: "ashr"}
_COMPARISONS = {ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "slt", ast.LtE: "sle", ast.Gt: "sgt", ast.GtE: "sge"}

_addresses = Once()  # by the entries that are compiled together

python: Word = object()
room: Word = object()
single: Word = object()  # single(bits) gives the bits of the float32 nearest to the float64 with those bits


class Record:
    """Words that a subclass names in its annotations. An instance holds such words for native code to read.

    An integer stands for itself, a record or a ctypes object for its memory, and any other object for its address.
    """

    def __init__(self, **fields: Any) -> None:
        vars(self).update(fields)
        self.memory = words(_word_for(fields[name]) for name in inspect.get_annotations(type(self)))
        self.location = ctypes.addressof(self.memory)

    def packed(self) -> tuple[bytes, "Record"]:
        """An object that keeps the record alive, and from which `state_of` gets it back."""
        return bytes(self.memory), self


def words(numbers: Iterable[int]) -> "ctypes.Array[ctypes.c_int64]":
    listed = list(numbers)
    return (ctypes.c_int64 * len(listed))(*listed)


def _word_for(value: Any) -> int:
    if isinstance(value, Record):
        return value.location
    if isinstance(value, ctypes.Array | ctypes.Structure):
        return ctypes.addressof(value)
    return value if isinstance(value, int) else id(value)


def int32(word: Word) -> Word:
    """The C `int` in the lower half of a word."""
    return word << 32 >> 32


def new_reference(value: Word) -> Word:
    """`Py_XINCREF`. The lower half of an immortal object's count is negative, and stays as it is."""
    if value and int32(value[0]) >= 0:
        value[0] += 1
    return value


def release(value: Word) -> Word:
    """`Py_XDECREF`. It gives the address, which can still be compared."""
    if value and int32(value[0]) > 1:
        value[0] -= 1
    elif value and int32(value[0]) >= 0:
        python.Py_DecRef(value)
    return value


def state_of(packed: Word) -> Word:
    return packed[ITEMS] + CONTENTS


def builtin(function: Native, state: Record) -> Callable[..., Any]:
    """A builtin that runs `function(packed state, arguments, count)`, which gives a new reference or sets an error.

    A fourth parameter takes the names of the keywords, whose values follow the arguments.
    """
    make = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    return make(("PyCFunction_NewEx", ctypes.pythonapi))(_method(function), state.packed(), None)


def prepare(function: Native) -> None:
    """Does what the first `builtin` of the function would wait for. Other processes find the code in the disk cache."""
    _method(function)


@functools.cache
def _method(function: Native) -> Any:
    """The function's PyMethodDef."""
    name = ctypes.create_string_buffer(function.__name__.encode())
    flags = _METH_FASTCALL | (_METH_KEYWORDS if function.__code__.co_argcount > 3 else 0)
    # The functions that a module lists share their callees, which are then compiled only once.
    entries = function.__globals__.get("NATIVE_ENTRIES", (function,))
    addresses = _addresses.get(entries, functools.partial(_addresses_of, entries))
    return _immortal(words([_word_for(_immortal(name)), addresses[symbol_of(function)], flags, 0]))


@sparing_captures()
def _addresses_of(entries: tuple[Native, ...]) -> dict[str, int]:
    """Compiles and loads native functions, with all that they call."""

    def translate() -> tuple[str, Iterable[str]]:
        module = NativeModule(*entries)
        return module.text, module.objects

    symbols = list(map(symbol_of, entries))
    source = inspect.getsource(sys.modules[entries[0].__module__])  # which need not be Tegula's
    return load("launcher", f"{symbols} {source}", translate, symbols)


def load(
    name: str, key: str, translate: Callable[[], tuple[str, Iterable[str]]], exports: Iterable[str]
) -> dict[str, int]:
    """Loads code by way of the disk cache, and gives the address of each export.

    `translate` gives its LLVM IR and its objects, as a `NativeModule` has them. That takes longer than loading does.
    """
    from tegula.backends.cpu import host_identity
    from tegula.backends.cpu.machine import host_machine
    from tegula.backends.cpu.native import link, object_code

    path = cache.path_of("artifact", name, f"{cache.compiler_digest()} {host_identity()} {sys.version} {key}")
    artifact = cache.read(path, Artifact)
    if artifact is None:
        text, objects = translate()
        artifact = Artifact("cpu", name, object_code(text, host_machine()), (), messages=tuple(objects))
        cache.write(path, artifact)
    imports = {}
    for number, described in enumerate(artifact.messages):
        module, _, expression = described.partition(":")
        imports[f"object.{number}"] = id(_immortal(eval(expression, vars(sys.modules[module]))))
    return link(artifact.code, exports, imports)


def _immortal(value: Any) -> Any:
    """Machine code that refers to the value may outlive this module."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


class NativeModule:
    """The LLVM IR of native functions and their callees. It refers to each of `objects` as `object.<number>`."""

    def __init__(self, *entries: Native) -> None:
        self.objects: list[str] = []  # each as `module:expression`
        self._functions = list(entries)
        self._declarations: set[str] = set()
        self._lines: list[str] = []
        self._serial = itertools.count()
        for function in self._functions:  # which grows as calls are met
            self._define(function, linkage="" if function in entries else "internal")
        self.text = "\n".join([*self._lines, *sorted(self._declarations)])

    def _define(self, function: Native, linkage: str) -> None:
        definition = _definitions(inspect.getmodule(function))[function.__name__]
        self._globals = function.__globals__
        self._variables = function.__code__.co_varnames
        self._records = {each.arg: each.annotation for each in definition.args.args}
        parameters = ", ".join(f"i64 %given.{name}" for name in self._records)
        inline = "alwaysinline" if linkage and _is_tiny(definition) else ""
        self._lines.append(f'define {linkage} i64 @"{symbol_of(function)}"({parameters}) {inline} nounwind {{')
        self._lines += [f"%{name} = alloca i64" for name in self._variables]
        self._lines += [f"store i64 %given.{name}, ptr %{name}" for name in self._records]
        self._block(definition.body)
        self._lines += ["ret i64 0", "}"]

    def _block(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            match statement:
                case ast.Expr(ast.Constant()):
                    pass
                case ast.Expr(value):
                    self._word(value)
                case ast.Assign([target], value):
                    self._store(self._word(value), self._place(target))
                case ast.AnnAssign(ast.Name(name) as target, annotation, value) if value:
                    self._records[name] = annotation
                    self._store(self._word(value), self._place(target))
                case ast.AugAssign(target, operator, value):
                    self._store(self._word(ast.BinOp(target, operator, value)), self._place(target))
                case ast.Return(value) if value:
                    self._lines += [f"ret i64 {self._word(value)}", f"after.{next(self._serial)}:"]
                case ast.If(test, chosen, other):
                    otherwise, end = self._branch(self._word(test))
                    self._block(chosen)
                    self._jump(end, next_label=otherwise)
                    self._block(other)
                    self._jump(end, next_label=end)
                case ast.For(target, ast.Call(ast.Name("range"), [count]), body, []):
                    self._for(self._place(target), self._word(count), body)
                case _:
                    raise InternalError(f"a native function cannot hold {ast.unparse(statement)}")

    def _for(self, counter: str, count: str, body: list[ast.stmt]) -> None:
        head = f"head.{next(self._serial)}"
        self._store("0", counter)
        self._jump(head, next_label=head)
        index = self._emit(f"load i64, ptr {counter}")
        done, _ = self._branch(self._compare("slt", index, count))
        self._block(body)
        self._store(self._emit(f"add i64 {index}, 1"), counter)
        self._jump(head, next_label=done)

    def _branch(self, condition: str) -> tuple[str, str]:
        """Goes on where the condition holds. Gives the label for where it does not, and one for where the two meet."""
        holds = self._emit(f"icmp ne i64 {condition}, 0")
        number = next(self._serial)
        self._lines += [f"br i1 {holds}, label %then.{number}, label %else.{number}", f"then.{number}:"]
        return f"else.{number}", f"end.{number}"

    def _select(self, condition: str, chosen: ast.expr | str, other: ast.expr | str) -> str:
        otherwise, end = self._branch(condition)
        incoming = []
        for side, next_label in (chosen, otherwise), (other, end):
            word = side if isinstance(side, str) else self._word(side)
            last = f"last.{next(self._serial)}"  # a phi must name the block that each side ends in
            self._jump(last, next_label=last)
            self._jump(end, next_label=next_label)
            incoming.append(f"[{word}, %{last}]")
        return self._emit(f"phi i64 {', '.join(incoming)}")

    def _word(self, node: ast.expr) -> str:
        match node:
            case ast.Constant(int(number)):
                return f"{number:d}"
            case ast.Name(name) if name not in self._variables:
                return f"{self._globals[name]:d}"
            case ast.Attribute(ast.Name("python"), name):
                self._declarations.add(f"declare i64 @{name}()")
                return f"ptrtoint (ptr @{name} to i64)"
            case ast.Name() | ast.Subscript() | ast.Attribute():
                return self._emit(f"load i64, ptr {self._place(node)}")
            case ast.UnaryOp(ast.USub(), operand):
                return self._emit(f"sub i64 0, {self._word(operand)}")
            case ast.UnaryOp(ast.Not(), operand):
                return self._compare("eq", self._word(operand), "0")
            case ast.BinOp(left, operator, right):
                return self._emit(f"{_ARITHMETIC[type(operator)]} i64 {self._word(left)}, {self._word(right)}")
            case ast.Compare(left, [comparison], [right]):
                return self._compare(_COMPARISONS[type(comparison)], self._word(left), self._word(right))
            case ast.IfExp(test, chosen, other):
                return self._select(self._word(test), chosen, other)
            case ast.BoolOp(junction, [head, *tail]):
                first = self._word(head)
                rest = ast.BoolOp(junction, tail) if len(tail) > 1 else tail[0]
                if isinstance(junction, ast.Or):
                    return self._select(first, first, rest)
                return self._select(first, rest, first)
            case ast.Call(ast.Name("id"), [value]):
                symbol = f"@object.{len(self.objects)}"
                self.objects.append(f"{self._globals['__name__']}:{ast.unparse(value)}")
                self._declarations.add(f"{symbol} = external global i8")
                return f"ptrtoint (ptr {symbol} to i64)"
            case ast.Call(callee, arguments, []):
                return self._call(callee, ", ".join(f"i64 {self._word(each)}" for each in arguments))
        raise InternalError(f"a native function cannot hold {ast.unparse(node)}")

    def _call(self, callee: ast.expr, arguments: str) -> str:
        named = self._globals.get(callee.id) if isinstance(callee, ast.Name) else None
        if named is room:
            return self._chain(arguments, "alloca i64, {}", "ptrtoint ptr {} to i64")
        if named is single:
            steps = "fptrunc double {} to float", "bitcast float {} to i32", "zext i32 {} to i64"
            return self._chain(arguments, "bitcast {} to double", *steps)
        if inspect.isfunction(named):
            if named not in self._functions:
                self._functions.append(named)
            return self._emit(f'call i64 @"{symbol_of(named)}"({arguments})')
        return self._chain(self._word(callee), "inttoptr i64 {} to ptr", f"call i64 {{}}({arguments})")

    def _place(self, node: ast.expr) -> str:
        match node:
            case ast.Name(name):
                return f"%{name}"
            case ast.Attribute(ast.Name(variable) as record, name) if annotation := self._records.get(variable):
                names = list(self._globals[ast.unparse(annotation)].__annotations__)
                return self._place(ast.Subscript(record, ast.Constant(names.index(name))))
            case ast.Subscript(address, index):
                pointer = self._emit(f"inttoptr i64 {self._word(address)} to ptr")
                return self._emit(f"getelementptr i64, ptr {pointer}, i64 {self._word(index)}")
        raise InternalError(f"a native function cannot hold {ast.unparse(node)}")

    def _compare(self, comparison: str, left: str, right: str) -> str:
        return self._chain(right, f"icmp {comparison} i64 {left}, {{}}", "zext i1 {} to i64")

    def _store(self, word: str, place: str) -> None:
        self._lines.append(f"store i64 {word}, ptr {place}")

    def _jump(self, label: str, next_label: str) -> None:
        self._lines += [f"br label %{label}", f"{next_label}:"]

    def _chain(self, value: str, *instructions: str) -> str:
        for instruction in instructions:
            value = self._emit(instruction.format(value))
        return value

    def _emit(self, instruction: str) -> str:
        name = f"%.{next(self._serial)}"
        self._lines.append(f"{name} = {instruction}")
        return name


def _is_tiny(definition: ast.FunctionDef) -> bool:
    """Whether calling a function would cost about as much as its statements do."""
    reserves = any(isinstance(node, ast.Name) and node.id == "room" for node in ast.walk(definition))
    return len(definition.body) <= _MOST_INLINED_STATEMENTS and not reserves


def symbol_of(function: Native) -> str:
    return f"{function.__module__}.{function.__name__}"


@functools.cache
def _definitions(module: Any) -> dict[str, ast.FunctionDef]:
    statements = parse_python(inspect.getsource(module)).body
    return {each.name: each for each in statements if isinstance(each, ast.FunctionDef)}
