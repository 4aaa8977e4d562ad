"""What Python's operators mean in a kernel, and which of the language's functions are also a tensor's methods."""

import ast
import operator
from collections.abc import Callable
from typing import Any

import tegula.language as tl
from tegula.language.context import mistake
from tegula.language.known import decided
from tegula.language.tensors import tensor, truth

_MOST_CONSTANT_SIZE = 1 << 16  # bits of an integer or items of a tuple


def _not(value: Any) -> Any:
    return ~truth(value) if isinstance(decided(value), tensor) else not value


OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.MatMult: tl.dot,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda element, collection: element in collection,
    ast.NotIn: lambda element, collection: element not in collection,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
    ast.Not: _not,
}
OVERFLOWING: dict[type, str] = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.USub: "sub"}

_METHODS = """abs advance argmax argmin associative_scan atomic_add atomic_and atomic_cas atomic_load atomic_max
atomic_min atomic_or atomic_poll atomic_store atomic_xchg atomic_xor broadcast_to cast cdiv ceil cos cumprod cumsum erf
exp exp2 expand_dims flip floor gather histogram log log2 max min permute ravel reduce reduce_or reshape rsqrt sigmoid
sin softmax sort split sqrt sqrt_rn squeeze store sum topk trans unsqueeze view xor_sum"""
METHODS = frozenset(_METHODS.split())


def _size_bound(operation: ast.AST, left: Any, right: Any) -> int:
    """About how many bits or items an operation on constants gives. Python would try to compute any number of them."""
    if not isinstance(left, int | tuple | str) or not isinstance(right, int | tuple | str):
        return 0
    sizes = [each.bit_length() if isinstance(each, int) else len(each) for each in (left, right)]
    if isinstance(operation, ast.Mult) and isinstance(left, int) != isinstance(right, int):
        return left * sizes[1] if isinstance(left, int) else sizes[0] * int(right)  # type: ignore[arg-type]
    if isinstance(right, int) and isinstance(operation, ast.Pow):
        return (sizes[0] - 1) * right
    if isinstance(right, int) and isinstance(operation, ast.LShift):
        return sizes[0] + right
    return sum(sizes)


def check_size(operation: ast.AST, left: Any, right: Any) -> None:
    if _size_bound(operation, left, right) > _MOST_CONSTANT_SIZE:
        raise mistake(f"this constant is too large: the limit is {_MOST_CONSTANT_SIZE:,} bits or items")
