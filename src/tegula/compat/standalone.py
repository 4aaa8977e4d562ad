"""A kernel's source with all that it names, as text for another module. Inductor compiles that and hashes it."""

import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from tegula import language
from tegula.errors import CompilationError
from tegula.frontend.purity import PLAIN, chains, is_ours, meaning
from tegula.language.source import SourceFunction
from tegula.runtime.jit import JITFunction

_IMPORTABLE = frozenset({"tegula", "triton", *sys.stdlib_module_names})  # others might change without the text


def standalone_source(kernel: JITFunction) -> str:
    """It begins with the kernel's `def`, so that decorators may be put before it, and expects `triton` and `tl`."""
    return "\n".join([kernel.src, *_Copier(kernel).needs_of(kernel.fn)]) + "\n"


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
        yield f"\n{decorator}\n{function.src}"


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
