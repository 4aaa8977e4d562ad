"""Translates a small part of Python into LLVM IR, for the few functions that a warm launch runs.

Such a *native function* is never run by Python. Its every value is a signed 64-bit word: a number, an address or the
address of a Python object, whose references it must count itself.

    def length_or_zero(value: Word) -> Word:
        return python.PyObject_Size(value) if value[TYPE] == id(list) else 0

- `address[index]` is the word at `address + 8 * index`. `room(count)` reserves words until the function returns.
- `python.Name` is a function of Python's C API. Any word may be called as a C function that takes and returns words.
- A global is a whole number or another native function. `id(...)` is evaluated once, in the function's module.
- The statements are assignment, `if`, `for ... in range(count)` and `return`.

Globals and the C API are reached through a table of words, so the code holds no address and needs no linker.
"""

import ast
import ctypes
import inspect
import itertools
from collections.abc import Callable
from functools import cache
from typing import Any, TypeAlias

from tegula.errors import InternalError
from tegula.locks import parse_python

Word: TypeAlias = Any
Native: TypeAlias = Callable[..., Word]

# Where an object keeps its type, and a tuple its length and its first item, in words.
TYPE, LENGTH, ITEMS = 1, 2, tuple.__basicsize__ // 8
CONTENTS = bytes.__basicsize__ - 1  # where those of a bytes object start, in bytes

_MOST_INLINED_STATEMENTS = 5
_ARITHMETIC = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.BitAnd: "and", ast.BitOr: "or"}
_ARITHMETIC |= {ast.LShift: "shl", ast.RShift: "ashr"}
_COMPARISONS = {ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "slt", ast.LtE: "sle", ast.Gt: "sgt", ast.GtE: "sge"}

# A builtin with METH_FASTCALL | METH_KEYWORDS, whose `self` is a tuple: the table as bytes, then the function's state.
_ENTRY = """\
define i64 @entry(ptr %self, i64 %arguments, i64 %count, i64 %names) nounwind {{
  %items = getelementptr i64, ptr %self, i64 {items}
  %bytes = load ptr, ptr %items
  %table = getelementptr i8, ptr %bytes, i64 {contents}
  %second = getelementptr i64, ptr %items, i64 1
  %state = ptrtoint ptr %second to i64
  %result = call i64 @"{name}"(ptr %table, i64 %state, i64 %arguments, i64 %count, i64 %names)
  ret i64 %result
}}
attributes #0 = {{ nounwind "no-jump-tables"="true" }}
"""


class _CApi:
    def __getattr__(self, name: str) -> Word:
        return ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value


python = _CApi()
room: Word = object()
single: Word = object()  # single(bits) gives the bits of the float32 nearest to the float64 with those bits


def int32(word: Word) -> Word:
    """The C `int` in the lower half of a word."""
    return word << 32 >> 32


def new_reference(value: Word) -> Word:
    python.Py_IncRef(value)
    return value


class Translation:
    """The module whose first function is the builtin `entry(state, arguments, count, names)`, and its table."""

    def __init__(self, entry: Native) -> None:
        self.table: list[int] = []
        self._held: list[Any] = []  # the objects whose addresses are in the table
        self._functions, self._serial = [entry], itertools.count()
        self._lines = [_ENTRY.format(items=ITEMS, contents=CONTENTS, name=_symbol(entry))]
        for function in self._functions:  # which grows as calls are met
            self._define(function)
        self.text = "\n".join(self._lines)

    def _define(self, function: Native) -> None:
        code = function.__code__
        self._globals, self._variables = function.__globals__, code.co_varnames
        parameters = self._variables[: code.co_argcount]
        listed = "".join(f", i64 %given.{name}" for name in parameters)
        body = _definitions(inspect.getmodule(function))[function.__name__].body
        inline = "alwaysinline " if _is_tiny(body) else ""
        self._lines.append(f'define internal i64 @"{_symbol(function)}"(ptr %.table{listed}) {inline}#0 {{')
        self._lines += [f"%{name} = alloca i64" for name in self._variables]
        self._lines += [f"store i64 %given.{name}, ptr %{name}" for name in parameters]
        self._block(body)
        self._lines += ["ret i64 0", "}"]

    def _block(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            match statement:
                case ast.Expr(ast.Constant()):
                    pass
                case ast.Expr(value):
                    self._word(value)
                case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                    for target, word in zip(targets, list(map(self._word, values)), strict=True):
                        self._store(word, self._place(target))
                case ast.Assign([target], value):
                    self._store(self._word(value), self._place(target))
                case ast.AugAssign(target, operator, value):
                    self._store(self._word(ast.BinOp(target, operator, value)), self._place(target))
                case ast.Return(value) if value:
                    self._lines += [f"ret i64 {self._word(value)}", f"after.{next(self._serial)}:"]
                case ast.If():
                    self._if(statement)
                case ast.For(target, ast.Call(ast.Name("range"), [count]), body, []):
                    self._for(self._place(target), self._word(count), body)
                case _:
                    raise InternalError(f"a native function cannot hold {ast.unparse(statement)}")

    def _if(self, statement: ast.If) -> None:
        otherwise, end = self._branch(self._word(statement.test))
        self._block(statement.body)
        self._lines += [f"br label %{end}", f"{otherwise}:"]
        self._block(statement.orelse)
        self._lines += [f"br label %{end}", f"{end}:"]

    def _for(self, counter: str, count: str, body: list[ast.stmt]) -> None:
        head = f"head.{next(self._serial)}"
        self._store("0", counter)
        self._lines += [f"br label %{head}", f"{head}:"]
        index = self._emit(f"load i64, ptr {counter}")
        done, _ = self._branch(self._compare("slt", index, count))
        self._block(body)
        self._store(self._emit(f"add i64 {index}, 1"), counter)
        self._lines += [f"br label %{head}", f"{done}:"]

    def _branch(self, condition: str) -> tuple[str, str]:
        """Goes on where the condition holds. Gives the label for where it does not, and one for where the two meet."""
        holds, number = self._emit(f"icmp ne i64 {condition}, 0"), next(self._serial)
        self._lines += [f"br i1 {holds}, label %then.{number}, label %else.{number}", f"then.{number}:"]
        return f"else.{number}", f"end.{number}"

    def _select(self, condition: str, chosen: Callable[[], str], other: Callable[[], str]) -> str:
        otherwise, end = self._branch(condition)
        first = chosen()
        self._lines += [f"br label %{end}.first", f"{end}.first:", f"br label %{end}", f"{otherwise}:"]
        second = other()
        self._lines += [f"br label %{end}.second", f"{end}.second:", f"br label %{end}", f"{end}:"]
        return self._emit(f"phi i64 [{first}, %{end}.first], [{second}, %{end}.second]")

    def _word(self, node: ast.expr) -> str:
        match node:
            case ast.Constant(int(number)):
                return f"{number:d}"
            case ast.UnaryOp(ast.USub(), ast.Constant(int(number))):
                return f"{-number:d}"
            case ast.Name(name) if name not in self._variables:
                return self._constant(self._globals[name])
            case ast.Name() | ast.Subscript():
                return self._emit(f"load i64, ptr {self._place(node)}")
            case ast.Attribute(ast.Name("python"), name):
                return self._constant(getattr(python, name))
            case ast.BinOp(left, operator, right):
                return self._emit(f"{_ARITHMETIC[type(operator)]} i64 {self._word(left)}, {self._word(right)}")
            case ast.Compare(left, [comparison], [right]):
                return self._compare(_COMPARISONS[type(comparison)], self._word(left), self._word(right))
            case ast.UnaryOp(ast.Not(), operand):
                return self._compare("eq", self._word(operand), "0")
            case ast.IfExp(test, chosen, other):
                return self._select(self._word(test), lambda: self._word(chosen), lambda: self._word(other))
            case ast.BoolOp(junction, [head, *tail]):
                first, rest = self._word(head), ast.BoolOp(junction, tail) if tail[1:] else tail[0]
                ways = [lambda: first, lambda: self._word(rest)]
                return self._select(first, *(ways if isinstance(junction, ast.Or) else reversed(ways)))
            case ast.Call(ast.Name("id"), [value]):
                self._held.append(eval(ast.unparse(value), self._globals))
                return self._constant(id(self._held[-1]))
            case ast.Call(callee, arguments, []):
                return self._call(callee, [f"i64 {self._word(each)}" for each in arguments])
        raise InternalError(f"a native function cannot hold {ast.unparse(node)}")

    def _call(self, callee: ast.expr, words: list[str]) -> str:
        named = isinstance(callee, ast.Name) and callee.id not in self._variables and self._globals[callee.id]
        if named is room:
            return self._chain(words[0], "alloca i64, {}", "ptrtoint ptr {} to i64")
        if named is single:
            steps = "fptrunc double {} to float", "bitcast float {} to i32", "zext i32 {} to i64"
            return self._chain(words[0], "bitcast {} to double", *steps)
        if inspect.isfunction(named):
            self._functions += [named] * (named not in self._functions)
            return self._emit(f'call i64 @"{_symbol(named)}"({", ".join(["ptr %.table", *words])})')
        return self._chain(self._word(callee), "inttoptr i64 {} to ptr", f"call i64 {{}}({', '.join(words)})")

    def _place(self, node: ast.expr) -> str:
        if isinstance(node, ast.Subscript):
            address, index = self._word(node.value), self._word(node.slice)
            return self._chain(address, "inttoptr i64 {} to ptr", f"getelementptr i64, ptr {{}}, i64 {index}")
        assert isinstance(node, ast.Name)
        return f"%{node.id}"

    def _constant(self, number: int) -> str:
        self.table.append(number)
        return self._chain(str(len(self.table) - 1), "getelementptr i64, ptr %.table, i64 {}", "load i64, ptr {}")

    def _compare(self, comparison: str, left: str, right: str) -> str:
        return self._chain(right, f"icmp {comparison} i64 {left}, {{}}", "zext i1 {} to i64")

    def _store(self, word: str, place: str) -> None:
        self._lines.append(f"store i64 {word}, ptr {place}")

    def _chain(self, value: str, *instructions: str) -> str:
        for instruction in instructions:
            value = self._emit(instruction.format(value))
        return value

    def _emit(self, instruction: str) -> str:
        name = f"%.{next(self._serial)}"
        self._lines.append(f"{name} = {instruction}")
        return name


def _is_tiny(body: list[ast.stmt]) -> bool:
    """Whether calling a function would cost about as much as its statements do."""
    reserves = any(isinstance(node, ast.Name) and node.id == "room" for each in body for node in ast.walk(each))
    return len(body) <= _MOST_INLINED_STATEMENTS and not reserves


def _symbol(function: Native) -> str:
    return f"{function.__module__}.{function.__name__}"


@cache
def _definitions(module: Any) -> dict[str, ast.FunctionDef]:
    statements = parse_python(inspect.getsource(module)).body
    return {each.name: each for each in statements if isinstance(each, ast.FunctionDef)}
