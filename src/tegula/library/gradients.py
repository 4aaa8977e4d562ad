"""The gradient rules, written once for every framework. They are made of ops, so they have gradients in turn.

A rule touches arrays only through `shape`, `dtype` and `reshape`, which all frameworks spell alike, and `Framework`.
One that does not need sizes gets the framework's own arrays, and may use Python's operators on them.
A transpose is a flag of the next product: nothing is transposed in memory.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

from tegula.library.blocksparse.products import SPARSE_MATMUL
from tegula.library.blocksparse.softmaxes import ROW_SUMS, SOFTMAX_GRADIENT, SPARSE_SOFTMAX
from tegula.library.convolution import CONV, CONV_BPROP, CONV_TRANSPOSE, CONV_WGRAD
from tegula.library.convolution.geometry import ConvolutionOptions
from tegula.library.matmul.activations import CURVATURE, SLOPE
from tegula.library.matmul.planner import DOT, MATMUL, ProductOptions
from tegula.library.matmul.tiled import TILED_MATMUL, TiledOptions
from tegula.library.planning.calls import call


class Framework(Protocol):
    def ones(self, shape: Sequence[int], like: Any) -> Any: ...

    def convert(self, array: Any, dtype: str) -> Any:
        """The array with elements of the type of that name, differentiably."""


class Backward(NamedTuple):
    """What a rule is given. It returns a gradient for each input that is wanted, and None for the others."""

    framework: Framework
    inputs: Sequence[Any]
    options: tuple[Any, ...]
    results: Sequence[Any]  # only if the rule asks for them
    gradients: Sequence[Any]  # one for each result
    wanted: Sequence[bool]


class Rule(NamedTuple):
    backward: Callable[[Backward], Sequence[Any]]
    needs_results: Callable[[tuple[Any, ...]], bool] = lambda options: False
    needs_sizes: bool = True  # whether it computes with them, so that a graph which lacks some must put it off
    # Whether each of the first two inputs is read only for the other's gradient, and any further one never.
    bilinear: Callable[[tuple[Any, ...]], bool] = lambda options: False


def type_name(array: Any) -> str:
    return str(getattr(array.dtype, "name", array.dtype)).removeprefix("torch.")


def _working_type(operand: Any) -> str:
    """The type in which gradients are multiplied. fp8 is too coarse for them, and bf16 holds all its values."""
    return "bfloat16" if "float8" in type_name(operand) else type_name(operand)


def wide_type(*arrays: Any) -> str:
    return "float64" if "float64" in map(type_name, arrays) else "float32"


def _sum_to(framework: Framework, array: Any, like: Any) -> Any:
    """Undoes a broadcast of `like`. A sum along some neighbouring axes is a product with a row of ones."""
    shape, kept = list(array.shape), [1] * (len(array.shape) - len(like.shape)) + list(like.shape)
    while shape != kept:
        start = stop = next(axis for axis, side in enumerate(shape) if side != kept[axis])
        while stop < len(shape) and kept[stop] == 1:
            stop += 1
        stack = array.reshape(math.prod(shape[:start]), math.prod(shape[start:stop]), math.prod(shape[stop:]))
        options = ProductOptions(out_dtype=wide_type(array), precision="highest")
        [array] = call(MATMUL, (framework.ones((1, stack.shape[1]), array), stack, None), options)
        shape[start:stop] = kept[start:stop]
    return framework.convert(array.reshape(tuple(like.shape)), type_name(like))


def activation_input(inputs: Sequence[Any], options: ProductOptions, results: Sequence[Any]) -> Any:
    """Computing it again costs a product, but no memory between the two passes. relu's result serves as well."""
    if options.activation == "relu":
        return results[0]
    return call(MATMUL, inputs, options._replace(activation=None, out_dtype=wide_type(inputs[0])))[0]


def _product_backward(given: Backward) -> Sequence[Any]:
    framework, (a, b, bias), [gradient] = given.framework, given.inputs, given.gradients
    options, working = ProductOptions(*given.options), _working_type(a)
    if "float8" in type_name(gradient):
        gradient = framework.convert(gradient, "bfloat16")
    if options.activation:
        at = activation_input(given.inputs, options, given.results)
        [gradient] = call(SLOPE, (gradient, at), (options.activation,))
    bias_gradient = _sum_to(framework, gradient, bias) if given.wanted[2] else None
    if not any(given.wanted[:2]):
        return None, None, bias_gradient

    x, y, gradient = (framework.convert(each, working) for each in (a, b, gradient))
    if len(b.shape) == 1:
        y, gradient = y.reshape(b.shape[0], 1), gradient.reshape(*gradient.shape, 1)
    if len(a.shape) == 1:
        x, gradient = x.reshape(1, a.shape[0]), gradient.reshape(*gradient.shape[:-1], 1, gradient.shape[-1])
    if len(y.shape) == 2 and not options.transpose_a:  # one tall product, which sums over the batch as it goes
        x, gradient = (each.reshape(math.prod(each.shape[:-1]), each.shape[-1]) for each in (x, gradient))

    def product(like: Any, original: Any, *factors: Any) -> Any:
        summed = math.prod(gradient.shape[:-2]) != math.prod(like.shape[:-2])
        result = wide_type(like) if summed else working
        config = "tune" if options.config == "tune" else None  # a given one was chosen for another shape
        flags = ProductOptions(factors[2], factors[3], None, result, options.precision, None, config)
        summands = call(MATMUL, (factors[0], factors[1], None), flags)[0]
        return framework.convert(_sum_to(framework, summands, like).reshape(tuple(original.shape)), type_name(original))

    turn_a, turn_b = options.transpose_a, options.transpose_b
    for_a = (y, gradient, turn_b, True) if turn_a else (gradient, y, False, not turn_b)
    for_b = (gradient, x, True, turn_a) if turn_b else (x, gradient, not turn_a, False)
    a_gradient = product(x, a, *for_a) if given.wanted[0] else None
    return a_gradient, product(y, b, *for_b) if given.wanted[1] else None, bias_gradient


def _slope_backward(given: Backward) -> Sequence[Any]:
    factor, at = given.inputs
    [gradient] = given.gradients
    factor_gradient = call(SLOPE, (gradient, at), given.options)[0] if given.wanted[0] else None
    if not given.wanted[1] or given.options[0] == "relu":
        return factor_gradient, None
    wide = given.framework.convert(gradient, wide_type(gradient, at))
    [at_gradient] = call(CURVATURE, (wide, factor, at), given.options)
    return factor_gradient, given.framework.convert(at_gradient, type_name(at))


def _tiled_backward(given: Backward) -> Sequence[Any]:
    options, working = TiledOptions(*given.options), _working_type(given.inputs[0])
    rows, depth, columns, turn_a, turn_b = options[:5]
    inputs, gradients = (
        [given.framework.convert(x, working) for x in each] for each in (given.inputs, given.gradients)
    )
    a, b = inputs[: rows * depth], inputs[rows * depth :]
    config = "tune" if options.config == "tune" else None
    for_a = (
        (b + gradients, (depth, columns, rows, turn_b, True))
        if turn_a
        else (gradients + b, (rows, columns, depth, False, not turn_b))
    )
    for_b = (
        (gradients + a, (columns, rows, depth, True, turn_a))
        if turn_b
        else (a + gradients, (depth, rows, columns, not turn_a, False))
    )
    found: list[Any] = []
    for (tiles, grid), count in (for_a, len(a)), (for_b, len(b)):
        needed = any(given.wanted[len(found) : len(found) + count])
        found += call(TILED_MATMUL, tiles, TiledOptions(*grid, options.precision, config)) if needed else [None] * count
    return [
        given.framework.convert(gradient, type_name(tile)) if wanted else None
        for gradient, tile, wanted in zip(found, given.inputs, given.wanted, strict=True)
    ]


def _sparse_product_backward(given: Backward) -> Sequence[Any]:
    """An operand's gradient takes the operand's letter and flag, so that it is stored as the operand is."""
    (a, b), [gradient] = given.inputs, given.gradients
    layout, (in_c, in_a, in_b), turn_a, turn_b, turn_c, precision, config = given.options

    def product(factors: tuple[Any, Any], mode: str, *flags: bool) -> Any:
        return call(SPARSE_MATMUL, factors, (layout, mode, *flags, precision, "tune" if config == "tune" else None))[0]

    return (
        product((gradient, b), in_a + in_c + in_b, turn_c, not turn_b, turn_a) if given.wanted[0] else None,
        product((a, gradient), in_b + in_a + in_c, not turn_a, turn_c, turn_b) if given.wanted[1] else None,
    )


def _sparse_softmax_backward(given: Backward) -> Sequence[Any]:
    return call(SOFTMAX_GRADIENT, (*given.results, *given.gradients), given.options)


def _softmax_gradient_backward(given: Backward) -> Sequence[Any]:
    """Of scale y (g - the row's sum of y g), which is linear and symmetric in g."""
    weights = given.inputs[0]
    g_gradient = call(SOFTMAX_GRADIENT, (weights, *given.gradients), given.options)[0] if given.wanted[1] else None
    if not given.wanted[0]:
        return None, g_gradient
    y, g, gradient = (given.framework.convert(each, wide_type(each)) for each in (*given.inputs, *given.gradients))
    [mean] = call(ROW_SUMS, (y * g,), given.options)
    [mean_gradient] = call(ROW_SUMS, (y * gradient,), given.options)
    y_gradient = gradient * (given.options[1] * g - mean) - g * mean_gradient
    return given.framework.convert(y_gradient, type_name(weights)), g_gradient


def _convolution_backward(roles: Sequence[str], given: Backward) -> Sequence[Any]:
    """`roles` are those of the two factors and of the result. An op gives each array from the other two."""
    framework, [gradient], working = given.framework, given.gradients, _working_type(given.inputs[0])
    arrays = {role: framework.convert(x, working) for role, x in zip(roles, (*given.inputs[:2], gradient), strict=True)}
    x, w, y, options = arrays["image"], arrays["filter"], arrays["features"], ConvolutionOptions(*given.options)
    options = options._replace(config="tune" if options.config == "tune" else None, output_padding=0, derived=True)
    makers = {"image": (CONV_BPROP, (y, w, None)), "filter": (CONV_WGRAD, (x, y)), "features": (CONV, (x, w, None))}

    def gradient_of(like: Any, role: str) -> Any:
        if role != "bias":
            [found] = call(*makers[role], options._replace(shape=tuple(like.shape)))
        else:  # the gradient of a filter of one tap over an image of ones, which sums in any layout without a copy
            (batch, channels, *sides), summed = gradient.shape, arrays[roles[2]]
            plain = ConvolutionOptions(precision="highest", shape=(channels, 1, *[1] * len(sides)))
            found = call(CONV_WGRAD, (framework.ones((batch, 1, *sides), summed), summed), plain)[0].reshape(channels)
        return framework.convert(found, type_name(like))

    inputs = zip(given.inputs, (*roles[:2], "bias"), given.wanted, strict=False)
    return [gradient_of(like, role) if wanted else None for like, role, wanted in inputs]


def _always(options: tuple[Any, ...]) -> bool:
    return True


def _convolution_rule(*roles: str) -> Rule:
    return Rule(partial(_convolution_backward, roles), bilinear=_always)


_PRODUCT = Rule(
    _product_backward,
    needs_results=lambda options: ProductOptions(*options).activation == "relu",
    bilinear=lambda options: ProductOptions(*options).activation in (None, "relu"),
)
RULES = {
    MATMUL: _PRODUCT,
    DOT: _PRODUCT,
    SLOPE: Rule(_slope_backward, needs_sizes=False),
    TILED_MATMUL: Rule(_tiled_backward, needs_sizes=False),
    SPARSE_MATMUL: Rule(_sparse_product_backward, needs_sizes=False, bilinear=_always),
    SPARSE_SOFTMAX: Rule(_sparse_softmax_backward, needs_results=_always, needs_sizes=False),
    SOFTMAX_GRADIENT: Rule(_softmax_gradient_backward, needs_sizes=False),
    ROW_SUMS: Rule(lambda given: call(ROW_SUMS, given.gradients, given.options), needs_sizes=False),
    CONV: _convolution_rule("image", "filter", "features"),
    CONV_BPROP: _convolution_rule("features", "filter", "image"),
    CONV_TRANSPOSE: _convolution_rule("features", "filter", "image"),
    CONV_WGRAD: _convolution_rule("image", "features", "filter"),
}
