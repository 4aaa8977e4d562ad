"""How the axes of attention's arrays fit together: for its results, for sharding and for vmap."""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

from tegula.errors import DtypeError, OptionError, ShapeError
from tegula.ir.types import BF16, F16, F32, F64, I32
from tegula.library.operators import Axes, MappingFramework
from tegula.library.planning.operands import Operand, Result
from tegula.library.planning.plans import check_config

LARGEST_DIM = 256
_LARGEST_SCALE = 2.0**127  # which float32 still holds in base 2


class AttentionOptions(NamedTuple):
    is_causal: bool = False
    scale: float | None = None
    window: tuple[int | None, int | None] | None = None
    config: Any = None
    deterministic: bool = True  # if not, the gradients may add their terms in an order that depends on timing


def _check_types(q: Operand, k: Operand, v: Operand) -> None:
    if q.element not in (F16, BF16, F32, F64):
        raise DtypeError(f"{q} is {q.element.numpy}, not float16, bfloat16, float32 or float64")
    for other in k, v:
        if other.element != q.element:
            told = f"{q} is {q.element.numpy}, but {other} is {other.element.numpy}"
            raise DtypeError(f"{told}. Convert one of them.")


def _check_shapes(q: Operand, k: Operand, v: Operand) -> None:
    for operand in q, k, v:
        if len(operand.shape) != 4:
            raise ShapeError(f"{operand} needs four axes: batch, heads, length and dim")
        if operand.shape[3] < 1 or operand.shape[3] > LARGEST_DIM:
            raise ShapeError(f"{operand} has a dim of {operand.shape[3]}, outside 1 to {LARGEST_DIM}")
    pairs = (q, k, 0, "batches"), (q, k, 3, "dims"), (k, v, 0, "batches"), (k, v, 1, "heads"), (k, v, 2, "lengths")
    for one, other, axis, what in pairs:
        if one.shape[axis] != other.shape[axis]:
            sizes = f"{one.shape[axis]} and {other.shape[axis]}"
            raise ShapeError(f"{one} does not fit {other}. Their {what}, {sizes}, must match.")
    if q.shape[1] if k.shape[1] == 0 else q.shape[1] % k.shape[1]:
        told = f"The {q.shape[1]} heads of q must be a multiple of the {k.shape[1]} of k."
        raise ShapeError(f"{q} does not fit {k}. {told}")


def _check_lengths(lengths: Operand, q: Operand) -> None:
    if lengths.element != I32:
        raise DtypeError(f"{lengths} is {lengths.element.numpy}, not int32")
    if len(lengths.shape) != 1 or lengths.shape[0] != q.shape[0]:
        raise ShapeError(f"{lengths} needs one value for each of the {q.shape[0]} batches of {q}")


def _check_options(options: AttentionOptions) -> None:
    scale, window = options.scale, options.window
    if scale is not None and not (isinstance(scale, numbers.Real) and abs(scale) <= _LARGEST_SCALE):
        raise OptionError(f"scale must be None or a finite number of at most 2^127, not {scale!r}")
    if window is not None and not (isinstance(window, tuple) and len(window) == 2 and all(map(_is_limit, window))):
        told = "None or (left, right), each a count of keys from 0 up, or None for no limit"
        raise OptionError(f"window must be {told}, not {window!r}")
    check_config(options.config, ("BLOCK", "STEP", "SPLIT_K"))


def _is_limit(side: Any) -> bool:
    return side is None or (hasattr(side, "__index__") and side >= 0)


def _result_like(like: Operand, dim: int) -> Result:
    """A model's q is a view of [batch, length, heads, dim]. A result stored like it joins its heads without a copy."""
    heads_inside = like.shape[1] > 1 and like.shape[2] > 1 and 0 < like.strides[1] < like.strides[2]
    return Result((*like.shape[:3], dim), like.element, (0, 2, 1, 3) if heads_inside else None)


def infer_attention(inputs: Sequence[Any], outputs: Sequence[Operand], options: AttentionOptions) -> list[Result]:
    q, k, v, lengths = inputs
    _check_types(q, k, v)
    _check_shapes(q, k, v)
    if lengths:
        _check_lengths(lengths, q)
    _check_options(options)
    return [_result_like(q, v.shape[3]), Result(q.shape[:3], F64 if q.element == F64 else F32)]


def infer_gradients(inputs: Sequence[Any], outputs: Sequence[Operand], options: AttentionOptions) -> list[Result]:
    return [_result_like(like, like.shape[3]) for like in inputs[:3]]


def infer_tangent(inputs: Sequence[Any], outputs: Sequence[Operand], options: AttentionOptions) -> list[Result]:
    out = inputs[4]
    return [_result_like(out, out.shape[3])]


def attention_axes(options: AttentionOptions, shapes: Sequence[Any], result: Any) -> Axes:
    keys = "b" if shapes[1][1] == 1 else "bh"  # a lone head of keys serves every slice of the queries' heads
    return Axes(["bh", keys, keys, "b"], "bh")


def batched_by_sequences(
    name: str, framework: MappingFramework, stacks: Sequence[Any], options: Any, shapes: Sequence[Any]
) -> list[Any]:
    """vmap's axis joins the batch, which is the first axis of every array."""
    count = next((stack.shape[0] for stack in stacks if stack is not None and stack.shape[0] != 1), 1)

    def joined(stack: Any) -> Any:
        _, batches, *rest = stack.shape
        return framework.broadcast(stack, (count, batches, *rest)).reshape(count * batches, *rest)

    results = framework.call(name, [None if stack is None else joined(stack) for stack in stacks], options)
    return [result.reshape(count, *shape) for result, shape in zip(results, shapes, strict=True)]
