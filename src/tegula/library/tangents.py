"""The forward-mode rules, written once for PyTorch and JAX. They are made of ops, so they have derivatives in turn.

An op that is linear in each of two factors has the tangent op(dx, y) + op(x, dy). An op with no rule here, such as a
user's, gets the transpose of its gradient rule, which is linear in the results' gradients.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from tegula.library.blocksparse.products import SPARSE_MATMUL
from tegula.library.blocksparse.softmaxes import ROW_SUMS, SOFTMAX_GRADIENT, SPARSE_SOFTMAX
from tegula.library.convolution import CONV, CONV_BPROP, CONV_TRANSPOSE, CONV_WGRAD
from tegula.library.gradients import Framework, activation_input, type_name, wide_type
from tegula.library.matmul.activations import CURVATURE, SLOPE
from tegula.library.matmul.planner import DOT, MATMUL, ProductOptions
from tegula.library.matmul.tiled import TILED_MATMUL, TiledOptions
from tegula.library.planning.calls import Op, call


class ForwardFramework(Framework, Protocol):
    def zeros(self, shape: Sequence[int], like: Any) -> Any: ...

    def transpose(self, linear: Callable[..., Sequence[Any]], at: Sequence[Any], arrays: Sequence[Any]) -> list[Any]:
        """Applies the transpose of `linear` to arrays like those that it gives. It takes arrays like `at`.

        None stands for zero, in what `linear` gives, in `arrays` and in the answer.
        """


class Forward(NamedTuple):
    """What a rule is given. It returns each result's tangent in any type, or None where that is zero."""

    framework: ForwardFramework
    op: Op
    inputs: Sequence[Any]
    options: tuple[Any, ...]
    results: Sequence[Any]  # they have only `shape` and `dtype`, unless the gradient rule asks for them
    tangents: Sequence[Any]  # one for each input, in its type, or None for zero. Some tangent is not None


def _total(terms: Sequence[Any]) -> Any:
    return sum(terms[1:], terms[0]) if terms else None


def _pairs(given: Forward) -> list[tuple[Any, Any]]:
    """The factors of each term of the product rule that is not zero."""
    x, y = given.inputs[:2]
    dx, dy = given.tangents[:2]
    return [pair for pair in [(dx, y), (x, dy)] if pair[0] is not None and pair[1] is not None]


def _spread(given: Forward, bias: Any) -> Any:
    """A bias's tangent, broadcast to the result."""
    wide = given.framework.convert(bias, wide_type(bias))
    return given.framework.zeros(given.results[0].shape, wide) + wide


def _product(given: Forward) -> Sequence[Any]:
    options = ProductOptions(*given.options)
    config = "tune" if options.config == "tune" else None  # a given one was chosen for another type of result
    plain = options._replace(activation=None, out_dtype=wide_type(given.inputs[0], *given.results), config=config)
    pairs = _pairs(given)
    total = given.tangents[2] if pairs else _spread(given, given.tangents[2])
    for pair in pairs:  # each term is the next one's bias, so the sum is rounded once
        [total] = call(MATMUL, (*pair, total), plain)
    if not options.activation:
        return [total]
    return call(SLOPE, (total, activation_input(given.inputs, options, given.results)), (options.activation,))


def _bilinear(given: Forward) -> Sequence[Any]:
    no_bias = [None] * len(given.inputs[2:])
    return [_total([call(given.op, (*pair, *no_bias), given.options)[0] for pair in _pairs(given)])]


def _convolution(given: Forward) -> Sequence[Any]:
    [total] = _bilinear(given)
    if (bias := given.tangents[2]) is None:
        return [total]
    spatial_axes = len(given.results[0].shape) - 2
    bias = bias.reshape(bias.shape[0], *[1] * spatial_axes)
    return [_spread(given, bias) if total is None else total + given.framework.convert(bias, type_name(total))]


def _tiled(given: Forward) -> Sequence[Any]:
    options = TiledOptions(*given.options)
    first_of_b = options.rows * options.depth
    terms = []
    for operand in range(first_of_b), range(first_of_b, len(given.inputs)):
        if all(given.tangents[place] is None for place in operand):
            continue
        tiles = list(given.inputs)
        for place in operand:
            tangent = given.tangents[place]
            tiles[place] = given.framework.zeros(tiles[place].shape, tiles[place]) if tangent is None else tangent
        terms.append(call(TILED_MATMUL, tiles, options))
    return [_total(each) for each in zip(*terms, strict=True)]


def _slope(given: Forward) -> Sequence[Any]:
    factor, at = given.inputs
    factor_tangent, at_tangent = given.tangents
    terms = [] if factor_tangent is None else call(SLOPE, (factor_tangent, at), given.options)
    if at_tangent is not None and given.options[0] != "relu":
        terms += call(CURVATURE, (factor, at_tangent, at), given.options)
    return [_total(terms)]


def _softmax(given: Forward) -> Sequence[Any]:
    """Its Jacobian is symmetric."""
    return call(SOFTMAX_GRADIENT, (*given.results, *given.tangents), given.options)


def _softmax_gradient(given: Forward) -> Sequence[Any]:
    """Of scale y (g - the row's sum of y g)."""
    y_tangent, g_tangent = given.tangents
    terms = [] if g_tangent is None else call(SOFTMAX_GRADIENT, (given.inputs[0], g_tangent), given.options)
    if y_tangent is not None:
        y, g, dy = (given.framework.convert(each, wide_type(each)) for each in (*given.inputs, y_tangent))
        [mean] = call(ROW_SUMS, (y * g,), given.options)
        [mean_tangent] = call(ROW_SUMS, (dy * g,), given.options)
        terms.append(dy * (given.options[1] * g - mean) - y * mean_tangent)
    return [_total(terms)]


TANGENTS: dict[Op, Callable[[Forward], Sequence[Any]]] = {
    MATMUL: _product,
    DOT: _product,
    SLOPE: _slope,
    TILED_MATMUL: _tiled,
    CONV: _convolution,
    CONV_TRANSPOSE: _convolution,
    CONV_BPROP: _convolution,
    CONV_WGRAD: _bilinear,
    SPARSE_MATMUL: _bilinear,
    SPARSE_SOFTMAX: _softmax,
    SOFTMAX_GRADIENT: _softmax_gradient,
    ROW_SUMS: lambda given: call(ROW_SUMS, given.tangents, given.options),
}
