"""The gradients of the block-sparse product, and of the softmax's own gradient."""

from collections.abc import Sequence
from typing import Any

from tegula.library.blocksparse.products import SparseOptions
from tegula.library.operators import Backward
from tegula.library.rules import derived_config, type_name, wide_type

SLOPE = "blocksparse.softmax's gradient"  # of the softmax y and a gradient g: scale y (g - the row's sum of y g)
ROW_SUMS = "blocksparse.softmax's row sums"  # times the scale, in each element of the row


def product_gradient(given: Backward) -> Sequence[Any]:
    """An operand's gradient takes the operand's letter and flag, so that it is stored as the operand is."""
    a, b = given.inputs
    [gradient] = given.gradients
    sparsity, (in_c, in_a, in_b), turn_a, turn_b, turn_c, precision, config = given.options

    def product(factors: tuple[Any, Any], mode: str, turns: tuple[bool, bool, bool]) -> Any:
        options = SparseOptions(sparsity, mode, *turns, precision, derived_config(config))
        return given.framework.call("blocksparse.matmul", factors, options)[0]

    return (
        product((gradient, b), in_a + in_c + in_b, (turn_c, not turn_b, turn_a)) if given.wanted[0] else None,
        product((a, gradient), in_b + in_a + in_c, (not turn_a, turn_c, turn_b)) if given.wanted[1] else None,
    )


def slope_gradient(given: Backward) -> Sequence[Any]:
    """SLOPE is linear and symmetric in g."""
    framework, options = given.framework, given.options
    weights = given.inputs[0]
    g_gradient = framework.call(SLOPE, (weights, *given.gradients), options)[0] if given.wanted[1] else None
    if not given.wanted[0]:
        return None, g_gradient
    y, g, gradient = (framework.convert(each, wide_type(each)) for each in (*given.inputs, *given.gradients))
    [mean] = framework.call(ROW_SUMS, (y * g,), options)
    [mean_gradient] = framework.call(ROW_SUMS, (y * gradient,), options)
    y_gradient = gradient * (options.scale * g - mean) - g * mean_gradient
    return framework.convert(y_gradient, type_name(weights)), g_gradient
