"""The grouped products' gradients. Each is one of the same two ops, so they have derivatives in turn."""

from collections.abc import Sequence
from typing import Any

from tegula.library.grouped.shapes import GROUPED_MATMUL, OUTER_PRODUCTS, GroupedOptions
from tegula.library.operators import Backward
from tegula.library.rules import derived_config, type_name, working_type
from tegula.library.scales.gradients import through_scales


def _product(given: Backward, name: str, x: Any, y: Any, like: Any, transpose_b: bool = False) -> Any:
    """One of the two ops on x and y, as the gradient of `like`."""
    framework = given.framework
    factors = [framework.convert(each, working_type(given.inputs[0])) for each in (x, y)]
    options = GroupedOptions(
        transpose_b, precision=given.options.precision, config=derived_config(given.options.config)
    )
    [product] = framework.call(name, (*factors, given.inputs[2]), options)
    return framework.convert(product, type_name(like))


def _plain_gradient(given: Backward) -> Sequence[Any]:
    a, b = given.inputs[:2]
    [gradient] = given.gradients
    turned = given.options.transpose_b
    found = [None] * len(given.inputs)
    if given.wanted[0]:
        found[0] = _product(given, GROUPED_MATMUL, gradient, b, a, not turned)
    if given.wanted[1]:
        x, y = (gradient, a) if turned else (a, gradient)
        found[1] = _product(given, OUTER_PRODUCTS, x, y, b)
    return found


def grouped_gradient(given: Backward) -> Sequence[Any]:
    if given.options.factor is None:
        return _plain_gradient(given)
    return through_scales(_plain_gradient, given.options, given)


def outer_products_gradient(given: Backward) -> Sequence[Any]:
    a, b, _ = given.inputs
    [gradient] = given.gradients
    found = [None, None, None]
    if given.wanted[0]:
        found[0] = _product(given, GROUPED_MATMUL, b, gradient, a, transpose_b=True)
    if given.wanted[1]:
        found[1] = _product(given, GROUPED_MATMUL, a, gradient, b)
    return found
