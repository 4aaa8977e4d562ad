"""A kernel's source with all that it names, as text for another module. Inductor compiles that and hashes it."""

import ast
import copy
import sys
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any

from tegula import language
from tegula.errors import CompilationError
from tegula.frontend.purity import PLAIN, chains, is_ours, meaning
from tegula.ir.types import Pointer
from tegula.language.constants import unwrap
from tegula.language.source import Parameter, SourceFunction
from tegula.runtime.jit import JITFunction

_IMPORTABLE = frozenset({"tegula", "triton", *sys.stdlib_module_names})  # others might change without the text


def standalone_source(kernel: JITFunction) -> str:
    """It begins with the kernel's `def`, so that decorators may be put before it, and expects `triton` and `tl`."""
    # Nothing can be defined before the `def`. A default that needs that is never used, since a launch passes them all.
    definition = _definition(kernel, lambda default: _expression(default) or "None")
    return "\n".join([definition, *_Copier(kernel).needs_of(kernel.fn)]) + "\n"


class _Copier:
    def __init__(self, kernel: JITFunction) -> None:
        self._kernel_name = kernel.__name__
        self._bound: dict[str, Any] = {kernel.__name__: kernel}

    def needs_of(self, function: Any) -> Iterator[str]:
        """The statements that bind the function's globals. One that has none is reported when the text is compiled."""
        for name, *_ in chains(function):
            if name in function.__globals__ or name in function.__code__.co_freevars:
                yield from self._bind(name, meaning(function, [name]))

    def _bind(self, name: str, value: Any) -> Iterator[str]:
        if name in self._bound:
            earlier = self._bound[name]
            if earlier is not value and (_expression(earlier) or earlier) != (_expression(value) or value):
                raise CompilationError(
                    f"torch.compile copies {self._kernel_name} and its helpers into one module, but `{name}` means "
                    "two things in them. Rename one."
                )
            return
        self._bound[name] = value
        if isinstance(value, ModuleType):
            if value.__name__.partition(".")[0] in _IMPORTABLE:
                yield f"import {value.__name__} as {name}"
        elif expression := _expression(value):
            yield f"{name} = {expression}"
        elif isinstance(value, JITFunction):
            yield from self._define(name, value, "@triton.jit", value)
        elif isinstance(value, FunctionType) and hasattr(value, "is_constexpr_function"):
            yield from self._define(name, value, "@triton.constexpr_function", SourceFunction(value))

    def _define(self, name: str, value: Any, decorator: str, function: SourceFunction) -> Iterator[str]:
        own_name = function.tree.name
        if name != own_name:
            yield from self._bind(own_name, value)
            yield f"{name} = {own_name}"
            return
        yield from self.needs_of(function.fn)
        for parameter in function.parameters:
            if name_of_default := _function_name(parameter.default):
                yield from self._bind(name_of_default, unwrap(parameter.default))
        yield f"\n{decorator}\n{_definition(function, lambda default: _expression(default) or _function_name(default))}"


def _function_name(value: Any) -> str | None:
    value = unwrap(value)
    return value.__name__ if isinstance(value, JITFunction) or hasattr(value, "is_constexpr_function") else None


def _needs_globals(node: ast.AST | None) -> bool:
    names = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)} if node else set()
    return not names <= {"triton", "tl"}


def _annotation(parameter: Parameter) -> str:
    """A string that means to a kernel what the parameter's own annotation does."""
    if parameter.is_constexpr:
        return "constexpr"
    if isinstance(parameter.element, Pointer):
        return f"*{parameter.element.pointee}"
    return str(parameter.element or ("const" if parameter.is_const else "object"))


def _definition(function: SourceFunction, spell: Callable[[Any], str | None]) -> str:
    """Python evaluates defaults and annotations with the `def`, so they are written without the module's names."""
    if not _needs_globals(function.tree.args) and not _needs_globals(function.tree.returns):
        return function.src
    tree = copy.deepcopy(function.tree)
    tree.decorator_list = []
    tree.returns = None
    parameters = {parameter.name: parameter for parameter in function.parameters}
    for node in ast.walk(tree.args):
        if isinstance(node, ast.arg) and _needs_globals(node.annotation):
            node.annotation = ast.Constant(_annotation(parameters[node.arg]))

    def spelled(argument: ast.arg, default: ast.expr) -> ast.expr:
        text = _needs_globals(default) and spell(parameters[argument.arg].default)
        return ast.parse(text, mode="eval").body if text else default

    header = tree.args
    positional = [*header.posonlyargs, *header.args]
    header.defaults = list(map(spelled, positional[len(positional) - len(header.defaults) :], header.defaults))
    keywords = zip(header.kwonlyargs, header.kw_defaults, strict=True)
    header.kw_defaults = [default and spelled(argument, default) for argument, default in keywords]
    return ast.unparse(tree) + "\n"


def _expression(value: Any) -> str | None:
    """Python for a constant or for a member of the alias."""
    if isinstance(value, language.constexpr):
        inner = _expression(value.value)
        return inner and f"tl.constexpr({inner})"
    if type(value) is float:
        return f"float({str(value)!r})"  # `inf` and `nan` are no literals
    if type(value) in PLAIN:
        return repr(value)
    if type(value) in (tuple, list):
        items = list(map(_expression, value))
        return f"{type(value).__name__}([{', '.join(map(str, items))}])" if all(items) else None
    return next(_names_in_alias(value), None) if is_ours(value) else None


def _names_in_alias(value: Any) -> Iterator[str]:
    for path in sorted(path for path in sys.modules if path.partition(".")[0] == "triton"):
        yield from (f"{path}.{name}" for name, member in vars(sys.modules[path]).items() if member is value)
