"""The front end of `tegula run --strict`, which refuses the parts of the language that Triton does not have."""

import ast
import inspect
from functools import partial
from typing import Any

import tegula.language as tl
from tegula.errors import CompilationError
from tegula.frontend.statements import Translator
from tegula.frontend.structures import at_run_time, leaves
from tegula.language.builtins.printing import show
from tegula.language.constants import as_tuple
from tegula.language.context import mistake
from tegula.language.tensors import common_shape, is_pointer, sides, tensor

_BUILTINS = frozenset(
    {"float", "getattr", "hasattr", "int", "isinstance", "len", "list", "max", "min", "print", "range"}
)
_OPERATORS = {ast.In: "`in`", ast.NotIn: "`not in`", ast.MatMult: "`@`"}
_DESCRIPTOR_BYTES = 16  # the least in a row of a block
_DOT_BYTES = 32  # the least along K


def _refusal(feature: str) -> CompilationError:
    return mistake(f"Triton refuses {feature}", "Tegula takes it, unless it is strict.")


class StrictTranslator(Translator):
    _is_in_loop = False  # a run-time one

    def _loop_body(self, statements: list[ast.stmt]) -> None:
        outer = self._is_in_loop
        self._is_in_loop = True
        super()._loop_body(statements)
        self._is_in_loop = outer

    def _unroll(self, node: ast.For, values: Any) -> None:
        if not isinstance(values, tl.static_range):
            raise _refusal("a loop over anything but a range")
        super()._unroll(node, values)

    def _Break(self, node: ast.Break) -> None:
        raise _refusal("`break`")

    def _Continue(self, node: ast.Continue) -> None:
        raise _refusal("`continue`")

    def _Return(self, node: ast.Return) -> None:
        if self._is_in_loop:
            raise _refusal("`return` inside a loop")
        super()._Return(node)

    def bind(self, target: ast.expr, value: Any, convert: Any = None) -> None:
        if isinstance(target, ast.Subscript):
            raise _refusal("assignment to an item")
        if any(isinstance(each, ast.Starred) for each in getattr(target, "elts", ())):
            raise _refusal("`*` in the target of an assignment")
        super().bind(target, value, convert and at_run_time)  # unpacked integers are no constants there

    def _global(self, node: ast.Name) -> Any:
        value = super()._global(node)
        is_shadowed = node.id in self.function.fn.__globals__ or node.id in self.function.fn.__code__.co_freevars
        if not is_shadowed and node.id not in _BUILTINS:
            self.at(node)
            raise _refusal(f"Python's `{node.id}`")
        return value

    def operate(self, node: ast.expr | ast.stmt, operation: ast.AST, *values: Any) -> Any:
        self.at(node)
        if isinstance(node, ast.Compare) and len(node.ops) > 1:
            raise _refusal("a chain of comparisons")
        if name := _OPERATORS.get(type(operation)):
            raise _refusal(name)
        return super().operate(node, operation, *values)

    def _item(self, owner: Any, index: Any) -> Any:
        if isinstance(owner, tuple) and isinstance(index, tensor):
            raise _refusal("a run-time index into a tuple")
        if isinstance(owner, tensor) and any(each not in (None, slice(None)) for each in as_tuple(index)):
            raise _refusal("any index of a tile but `None` and `:`")
        return super()._item(owner, index)

    def _apply(self, callee: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        result = super()._apply(callee, arguments, keywords)
        if isinstance(callee, partial) and callee.func is self.compilation.call:  # a method
            arguments = [*callee.args[1:], *arguments]
            callee = callee.args[0]
        if feature := _refused_call(callee, arguments, keywords, result):
            raise _refusal(feature)
        return result


def _refused_call(callee: Any, arguments: list[Any], keywords: dict[str, Any], result: Any) -> str | None:
    """The call has succeeded, so its arguments are sound."""
    for shape in (*(value.shape for value in leaves(result)), getattr(result, "block_shape", ())):
        if any(side & (side - 1) for side in shape):
            return f"a {sides(shape)} tile, whose sides are not all powers of two"
    if not str(getattr(callee, "__module__", "")).startswith("tegula.language") or isinstance(callee, type):
        return None
    given = inspect.signature(callee).bind(*arguments, **keywords).arguments
    if callee is tl.make_window_descriptor:
        return "window descriptors"
    if callee in (show, tl.device_print):
        is_plain = all(isinstance(each, tensor | int | float) for each in arguments[1:])
        has_prefix = bool(arguments) and isinstance(arguments[0], str)
        return None if is_plain and has_prefix else "printing anything but a string and then numbers or tiles"
    if isinstance(getattr(callee, "__self__", None), tl.tensor_descriptor):
        return _refused_descriptor_atomic(callee.__name__, callee.__self__.dtype)
    first = next(iter(given.values()), None)
    return _refused_operands(callee, first, given, result) if isinstance(first, tensor) else None


def _refused_descriptor_atomic(name: str, dtype: tl.dtype) -> str | None:
    """Triton has only those that TMA has."""
    if name == "atomic_add" and dtype in (tl.int64, tl.float64):
        return f"a descriptor's atomic_add of {dtype}"
    if name in ("atomic_min", "atomic_max") and dtype in (tl.float32, tl.float64):
        return f"a descriptor's {name} of {dtype}"
    return None


def _refused_operands(callee: Any, first: tensor, given: dict[str, Any], result: Any) -> str | None:
    """For a function that Triton has, and whose first argument is a tensor."""
    if callee is tl.dot and first.shape[-1] * first.element.size < _DOT_BYTES:
        return f"a dot of {first.dtype} whose K is under {_DOT_BYTES // first.element.size}"
    if callee in (tl.sort, tl.topk, tl.bitonic_merge) and given.get("dim") not in (None, -1, len(first.shape) - 1):
        return f"{callee.__name__} along any axis but the last"
    if callee is tl.make_tensor_descriptor and result.block_shape[-1] * result.dtype.itemsize < _DESCRIPTOR_BYTES:
        return f"a descriptor whose block has rows of under {_DESCRIPTOR_BYTES} bytes"
    if callee.__module__.endswith("libdevice") and first.element.is_float and first.element.bits < 32:
        return f"libdevice on {first.dtype}"
    if callee.__name__.startswith("atomic_") and is_pointer(first):
        if callee in (tl.atomic_max, tl.atomic_min) and first.handle.scalar.bits == 16:
            return f"{callee.__name__} of 16-bit floats"
        if common_shape(*given.values()) != first.shape:
            return "an atomic with more values than pointers"
    return None
