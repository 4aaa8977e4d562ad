"""How the axes of `matmul`'s arrays fit together: for its result, for sharding and for vmap."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from tegula.errors import DtypeError, OptionError, ShapeError
from tegula.library.operators import Axes, MappingFramework
from tegula.library.planning.arithmetic import element_named, result_type
from tegula.library.planning.operands import Operand, Result, broadcast_shape
from tegula.library.planning.plans import check_config

ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu")
CONFIG_NAMES = ("BLOCK_M", "BLOCK_N", "BLOCK_K", "GROUP_M", "SPLIT_K")


class ProductOptions(NamedTuple):
    transpose_a: bool = False
    transpose_b: bool = False
    activation: str | None = None
    out_dtype: Any = None
    precision: str | None = None
    split_k: Any = None
    config: Any = None


def as_stacks(a: Operand, b: Operand, options: ProductOptions) -> tuple[Operand, Operand]:
    """The factors as they are multiplied. A vector is a matrix of one row, or of one column."""
    a = a.with_axis(-2) if len(a.shape) == 1 else a
    b = b.with_axis(-1) if len(b.shape) == 1 else b
    return a.transposed() if options.transpose_a else a, b.transposed() if options.transpose_b else b


def cannot_multiply(a: Operand, b: Operand, transpose_a: bool, transpose_b: bool) -> str:
    first = f"{a}, transposed," if transpose_a else a
    second = f"{b}, transposed" if transpose_b else b
    return f"cannot multiply {first} by {second}"


def infer_product(inputs: Sequence[Any], outputs: Sequence[Operand], options: ProductOptions) -> list[Result]:
    a, b, bias = inputs
    wanted = outputs[0].element if outputs else None
    if options.out_dtype is not None:
        wanted = element_named(options.out_dtype)
    element = result_type((a, b), options.precision, wanted, bias)
    _check_options(options)
    if element.is_integer and bias and bias.element.is_float:
        raise DtypeError(f"a {bias.element.numpy} bias needs a floating out_dtype, not {element.numpy}")
    if element.is_integer and options.activation not in (None, "relu"):
        raise DtypeError(f"{options.activation} needs a floating out_dtype, not {element.numpy}")

    for operand, transposed in (a, options.transpose_a), (b, options.transpose_b):
        if len(operand.shape) < (2 if transposed else 1):
            raise ShapeError(f"{operand} needs {'two axes to be transposed' if transposed else 'an axis'}")
    left, right = as_stacks(a, b, options)
    m, k = left.shape[-2:]
    depth, n = right.shape[-2:]
    if k != depth:
        raise ShapeError(f"{cannot_multiply(a, b, *options[:2])}. The inner sizes, {k} and {depth}, must match.")
    shape = broadcast_shape(left.shape[:-2], right.shape[:-2])
    if shape is None:
        raise ShapeError(f"{cannot_multiply(a, b, *options[:2])}. Their batch axes do not broadcast.")
    if len(a.shape) > 1:
        shape += (m,)
    if len(b.shape) > 1:
        shape += (n,)
    if bias and broadcast_shape(bias.shape, shape) != shape:
        raise ShapeError(f"{bias} does not broadcast to the result's shape {shape}")
    return [Result(shape, element)]


def _check_options(options: ProductOptions) -> None:
    activation, split_k = options.activation, options.split_k
    if activation is not None and not (isinstance(activation, str) and activation in ACTIVATIONS):
        raise OptionError(f"activation must be None, 'relu', 'gelu', 'gelu_tanh' or 'silu', not {activation!r}")
    if split_k is not None and not (hasattr(split_k, "__index__") and operator.index(split_k) >= 1):
        raise OptionError(f"split_k must be None or a positive integer, not {split_k!r}")
    check_config(options.config, CONFIG_NAMES)


def product_axes(options: ProductOptions, shapes: Sequence[Any], result: Any) -> Axes:
    a, b, bias = shapes
    k = None if options.activation else "k"  # an activation needs the whole sum
    rows = ["m"] if len(a) > 1 else []
    columns = ["n"] if len(b) > 1 else []
    batch = range(len(result) - len(rows + columns))
    names = [*batch, *rows, *columns]

    def unless_broadcast(shape: Any, names: Sequence[Any]) -> list[Any]:
        axes = enumerate(shape, len(names) - len(shape))
        return [names[axis] if side == result[axis] else None for axis, side in axes]

    left = unless_broadcast(a[:-2], batch) + ([k, *rows] if options.transpose_a else [*rows, k])
    right = unless_broadcast(b[:-2], batch) + ([*columns, k] if options.transpose_b else [k, *columns])
    return Axes([left, right, unless_broadcast(bias or (), names)], names)


def batched_product(
    framework: MappingFramework, stacks: Sequence[Any], options: Any, shapes: Sequence[Any]
) -> list[Any]:
    """vmap's axis becomes a batch axis of the product, which broadcasts its operands."""
    a, b, bias = stacks
    if bias is not None and a.shape[0] == b.shape[0] == 1:  # a bias alone cannot add an axis to the result
        a = framework.broadcast(a, (bias.shape[0], *a.shape[1:]))
    # A vector becomes a matrix of one column or one row, and the bias gets that axis too.
    if b.ndim == 2:
        b = b[..., None]
        bias = None if bias is None else bias[..., None]
    if a.ndim == 2:
        a = a[:, None]
        bias = bias if bias is None or bias.ndim == 1 else bias[..., None, :]
    rank = max(a.ndim, b.ndim)

    def aligned(stack: Any) -> Any:
        return None if stack is None else stack.reshape(stack.shape[0], *[1] * (rank - stack.ndim), *stack.shape[1:])

    [whole] = framework.call("matmul", (aligned(a), aligned(b), aligned(bias)), options)
    return [whole.reshape(whole.shape[0], *shapes[0])]
