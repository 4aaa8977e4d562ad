"""The products' gradients and tangents. They are made of ops, so they have derivatives in turn.

A transpose is a flag of the next product: nothing is transposed in memory.
"""

import math
from collections.abc import Sequence
from typing import Any

from tegula.library.matmul.activations import CURVATURE, SLOPE, ActivationOptions
from tegula.library.matmul.shapes import ProductOptions
from tegula.library.matmul.tiled import TiledOptions
from tegula.library.operators import Backward, Forward, Framework
from tegula.library.rules import derived_config, product_rule, total, type_name, wide_type, working_type


def _reshaped(array: Any, shape: Sequence[int]) -> Any:
    """A reshape that changes nothing would still cost the host about as much as a launch."""
    return array if tuple(array.shape) == tuple(shape) else array.reshape(tuple(shape))


def sum_to(framework: Framework, array: Any, shape: Sequence[int]) -> Any:
    """Undoes a broadcast from `shape`. A sum along some neighbouring axes is a product with a row of ones."""
    sides = list(array.shape)
    kept = [1] * (len(sides) - len(shape)) + list(shape)
    while sides != kept:
        start = stop = next(axis for axis, side in enumerate(sides) if side != kept[axis])
        while stop < len(sides) and kept[stop] == 1:
            stop += 1
        stack = array.reshape(math.prod(sides[:start]), math.prod(sides[start:stop]), math.prod(sides[stop:]))
        ones = framework.full((1, stack.shape[1]), 1, array)
        options = ProductOptions(out_dtype=wide_type(array), precision="highest")
        [array] = framework.call("matmul", (ones, stack), options)
        sides[start:stop] = kept[start:stop]
    return array


def _like(framework: Framework, array: Any, like: Any) -> Any:
    return framework.convert(_reshaped(array, like.shape), type_name(like))


def _times_slope(given: Backward | Forward, factor: Any) -> Any:
    """Computing the activation's input again costs a product, but no memory. relu's result serves as well."""
    activation = given.options.activation
    if activation is None:
        return factor
    if activation == "relu":
        [at] = given.results
    else:
        options = given.options._replace(activation=None, out_dtype=wide_type(given.inputs[0]))
        [at] = given.framework.call("matmul", given.inputs, options)
    return given.framework.call(SLOPE, (factor, at), ActivationOptions(activation))[0]


def product_gradient(given: Backward) -> Sequence[Any]:
    framework, options = given.framework, given.options
    a, b, bias = given.inputs
    [gradient] = given.gradients
    gradient = _times_slope(given, framework.convert(gradient, working_type(gradient)))
    found = [None, None, None]
    if given.wanted[2]:
        found[2] = _like(framework, sum_to(framework, gradient, bias.shape), bias)
    if not any(given.wanted[:2]):
        return found

    working = working_type(a)
    x, y, gradient = (framework.convert(each, working) for each in (a, b, gradient))
    if len(b.shape) == 1:
        y = y.reshape(b.shape[0], 1)
        gradient = gradient.reshape(*gradient.shape, 1)
    if len(a.shape) == 1:
        x = x.reshape(1, a.shape[0])
        gradient = gradient.reshape(*gradient.shape[:-1], 1, gradient.shape[-1])
    turn_a, turn_b = options.transpose_a, options.transpose_b

    def product(factor: Any, left: Any, right: Any, turn_left: bool, turn_right: bool, widens: bool = False) -> Any:
        """The gradient of `factor`."""
        is_broadcast = math.prod(gradient.shape[:-2]) != math.prod(factor.shape[:-2])
        result = wide_type(factor) if is_broadcast or widens else working
        own = ProductOptions(
            turn_left, turn_right, None, result, options.precision, None, derived_config(options.config)
        )
        [summands] = framework.call("matmul", (left, right), own)
        return sum_to(framework, summands, factor.shape)

    if given.wanted[0]:
        factors = (y, gradient, turn_b, True) if turn_a else (gradient, y, False, not turn_b)
        found[0] = _like(framework, product(x, *factors), a)
    if given.wanted[1]:
        if len(x.shape) > len(y.shape) == 2 and not turn_a:  # one tall product, which sums over the batch as it goes
            x, gradient = (each.reshape(math.prod(each.shape[:-1]), each.shape[-1]) for each in (x, gradient))
        factors = (gradient, x, True, turn_a) if turn_b else (x, gradient, not turn_a, False)
        sums = product(y, *factors, given.widens)
        found[1] = _reshaped(sums, b.shape) if given.widens else _like(framework, sums, b)
    return found


def product_tangent(given: Forward) -> Sequence[Any]:
    wide = wide_type(given.inputs[0], *given.results)  # so that the sum of the terms is rounded once
    linear = given.options._replace(activation=None, out_dtype=wide, config=derived_config(given.options.config))
    [tangent] = product_rule(given._replace(options=linear))
    return [_times_slope(given, tangent)]


def slope_gradient(given: Backward) -> Sequence[Any]:
    framework = given.framework
    factor, at = given.inputs
    [gradient] = given.gradients
    factor_gradient = framework.call(SLOPE, (gradient, at), given.options)[0] if given.wanted[0] else None
    if not given.wanted[1] or given.options.activation == "relu":
        return factor_gradient, None
    wide = framework.convert(gradient, wide_type(gradient, at))
    [at_gradient] = framework.call(CURVATURE, (wide, factor, at), given.options)
    return factor_gradient, framework.convert(at_gradient, type_name(at))


def slope_tangent(given: Forward) -> Sequence[Any]:
    factor, at = given.inputs
    factor_tangent, at_tangent = given.tangents
    terms = [] if factor_tangent is None else given.framework.call(SLOPE, (factor_tangent, at), given.options)
    if at_tangent is not None and given.options.activation != "relu":
        terms += given.framework.call(CURVATURE, (factor, at_tangent, at), given.options)
    return [total(terms)]


def tiled_gradient(given: Backward) -> Sequence[Any]:
    framework = given.framework
    rows, depth, columns, turn_a, turn_b, precision, config = given.options
    working = working_type(given.inputs[0])
    inputs = [framework.convert(tile, working) for tile in given.inputs]
    gradients = [framework.convert(tile, working) for tile in given.gradients]
    a, b = inputs[: rows * depth], inputs[rows * depth :]

    def product(tiles: list[Any], *grid: Any) -> list[Any]:
        options = TiledOptions(*grid)._replace(precision=precision, config=derived_config(config))
        return framework.call("tiled_matmul", tiles, options)

    if not any(given.wanted[: len(a)]):
        found = [None] * len(a)
    elif turn_a:
        found = product(b + gradients, depth, columns, rows, turn_b, True)
    else:
        found = product(gradients + b, rows, columns, depth, False, not turn_b)
    if not any(given.wanted[len(a) :]):
        found += [None] * len(b)
    elif turn_b:
        found += product(gradients + a, columns, rows, depth, True, turn_a)
    else:
        found += product(a + gradients, depth, rows, columns, not turn_a, False)
    return [
        framework.convert(gradient, type_name(tile)) if wanted else None
        for gradient, tile, wanted in zip(found, given.inputs, given.wanted, strict=True)
    ]


def tiled_tangent(given: Forward) -> Sequence[Any]:
    first_of_b = given.options.rows * given.options.depth
    terms = []
    for operand in range(first_of_b), range(first_of_b, len(given.inputs)):
        if all(given.tangents[place] is None for place in operand):
            continue
        tiles = list(given.inputs)
        for place in operand:
            tangent = given.tangents[place]
            tiles[place] = given.framework.full(tiles[place].shape, 0, tiles[place]) if tangent is None else tangent
        terms.append(given.framework.call(given.name, tiles, given.options))
    return [total(each) for each in zip(*terms, strict=True)]
