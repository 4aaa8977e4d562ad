"""A Python function that is compiled from its source text instead of being run.

The text is kept when the function is decorated. It is parsed only when it is needed, because importing a package
decorates many functions that are never compiled.
"""

import ast
import builtins
import inspect
import re
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache, update_wrapper
from types import CellType
from typing import Any, Self, SupportsIndex, cast

from tegula.errors import CompilationError, TegulaError
from tegula.ir.location import Location
from tegula.ir.types import F8E4, F8E5, F32, I1, I32, SCALARS, Element, Pointer, Scalar
from tegula.language import files
from tegula.language.constants import Function
from tegula.language.pickling import reference_to
from tegula.locks import parse_python

_ANNOTATIONS = {
    **SCALARS,
    **{each.numpy: each for each in SCALARS.values()},
    **{f"fp{bits}": SCALARS[f"f{bits}"] for bits in (16, 32, 64)},
    **{"int": I32, "float": F32, "int1": I1, "float8e4nv": F8E4, "float8e5": F8E5, "fp8e4nv": F8E4, "fp8e5": F8E5},
}


@dataclass(frozen=True)
class Parameter:
    name: str
    default: Any  # inspect.Parameter.empty if there is none
    is_constexpr: bool
    element: Element | None  # the type that an annotation fixes
    is_const: bool = False  # whether it is a pointer that must not be written through

    @staticmethod
    def of(parameter: inspect.Parameter) -> "Parameter":
        annotation = parameter.annotation
        text = annotation.__name__ if type(annotation) is type else str(annotation)
        element = getattr(annotation, "element", None)
        if not isinstance(element, Scalar | Pointer):
            words = re.findall(r"\w+", text)
            element = _ANNOTATIONS.get(words[-1]) if words and not re.search(r"[|\[]", text) else None
            if element and (text.startswith("*") or "pointer_type" in words):
                element = Pointer(element)
        is_const = text.rpartition(".")[2] == "const" or getattr(annotation, "const", False) is True
        return Parameter(parameter.name, parameter.default, "constexpr" in text, element, is_const)


@lru_cache(256)  # a kernel inside a function is defined again by every call
def _first_statement(text: str) -> ast.stmt | None:
    indented = text[:1].isspace()
    try:
        node = parse_python(("if True:\n" if indented else "\n") + text).body[0]
    except (IndexError, SyntaxError):
        return None
    return node.body[0] if isinstance(node, ast.If) else node


def cell_of(function: Callable[..., Any], name: str) -> CellType | None:
    """Where a closure variable is kept."""
    free = function.__code__.co_freevars
    return function.__closure__[free.index(name)] if name in free and function.__closure__ else None


def resolve(function: Callable[..., Any], name: str) -> Any:
    """What a name that the function does not assign means now. Raises KeyError if it means nothing."""
    if (cell := cell_of(function, name)) is not None:
        try:
            return cell.cell_contents
        except ValueError:
            raise KeyError(name) from None
    return function.__globals__[name] if name in function.__globals__ else vars(builtins)[name]


class SourceFunction:
    __name__: str
    _replacement: str | None = None

    def __init__(self, fn: Callable[..., Any], *, library: bool = False) -> None:
        if not inspect.isfunction(fn):
            raise CompilationError(f"only a function written with `def` can be compiled, not {fn!r}")
        update_wrapper(self, fn, updated=())
        self.fn = fn
        self.library = library
        self._defined = inspect.unwrap(fn, stop=lambda each: not inspect.isfunction(vars(each)["__wrapped__"]))
        self._versions = files.capture(self._defined)

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.fn)

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        return tuple(map(Parameter.of, self.signature.parameters.values()))

    @cached_property
    def file(self) -> str:
        """The one that errors and the IR name."""
        return self._defined.__code__.co_filename

    @cached_property
    def _source(self) -> tuple[list[str], int]:
        """The function's lines with its decorators, and the number of the first."""
        if self._replacement is not None:
            return self._replacement.splitlines(keepends=True), 1
        return files.definition(self._defined, self._versions)

    def replace_source(self, text: str) -> None:
        """Makes `text` the definition, and drops all that was worked out from the old one."""
        state = self.__getstate__()
        vars(self).clear()
        vars(self).update(state, _replacement=text)

    @cached_property
    def tree(self) -> ast.FunctionDef:
        """The definition, with its columns as they are in the file. Line 2 is the first of the source."""
        lines, _ = self._source
        node = _first_statement("".join(lines))
        if not isinstance(node, ast.FunctionDef):
            raise CompilationError(f"cannot find the `def` of {self.__name__} in {self.fn.__code__.co_filename}")
        return node

    @property
    def src(self) -> str:
        """The text from `def` on."""
        return textwrap.dedent("".join(self._source[0][self.tree.lineno - 2 :]))

    def locate(self, node: ast.stmt | ast.expr, caller: Location | None = None) -> Location:
        """Where a node of `tree` stands."""
        lines, first = self._source
        text = lines[node.lineno - 2].rstrip()
        start = node.col_offset
        end = node.end_col_offset if node.end_lineno == node.lineno else None
        if not text.isascii():  # the parser counts bytes
            start = len(text.encode()[:start].decode())
            end = len(text.encode()[:end].decode())
        line = first + node.lineno - 2
        return Location(self.file, line, start, end or len(text), self.__name__, text, caller, self.library)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        advice = f" To launch it, give a grid: {self.__name__}[grid](...)." if hasattr(self, "run") else ""
        raise TegulaError(f"{self.__name__} can only be called from inside a kernel.{advice}")

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return reference_to(self) or super().__reduce_ex__(protocol)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out all that is worked out on demand."""
        derived = {name for name in vars(self) if isinstance(getattr(type(self), name, None), cached_property)}
        return {name: value for name, value in vars(self).items() if name not in derived}

    def __copy__(self) -> Self:
        copy = object.__new__(type(self))
        vars(copy).update(self.__getstate__())
        return copy

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # as for a plain function

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.fn.__module__}:{self.__name__})"


def library_function(fn: Function) -> Function:
    """Marks a function of Tegula's own, written in the language. Errors inside it point at the user's call.

    It gives a `SourceFunction`, but is declared to give the function so that editors show its signature.
    """
    return cast(Function, SourceFunction(fn, library=True))
