"""The gradients of products with scales: those of the plain product, taken at the operands times their scales."""

from collections.abc import Callable, Sequence
from typing import Any

from tegula.library.matmul.gradients import product_gradient, sum_to
from tegula.library.operators import Backward, Framework
from tegula.library.rules import type_name, wide_type, working_type
from tegula.library.scales.blocks import blocks_of
from tegula.library.scales.shapes import APPLY_SCALES, ApplicationOptions


def application_gradient(given: Backward) -> Sequence[Any]:
    x, scales = given.inputs
    [gradient] = given.gradients
    found = [None, None]
    if given.wanted[0]:
        options = given.options._replace(shape=tuple(x.shape), dtype=type_name(x))
        [found[0]] = given.framework.call(APPLY_SCALES, (gradient, scales), options)
    if given.wanted[1]:
        found[1] = _block_sums(given.framework, x, gradient, scales, given.options)
    return found


def _block_sums(framework: Framework, x: Any, gradient: Any, scales: Any, options: ApplicationOptions) -> Any:
    """The sum of x times the gradient over each scale's block. Zeros first fill up the last blocks."""
    counts = tuple(scales.shape) or (1,) * len(x.shape)
    sides = [block or side for block, side in zip(options.blocks, x.shape, strict=True)]
    whole = tuple(count * side for count, side in zip(counts, sides, strict=True))
    by_element = ApplicationOptions((1,) * len(whole), whole, wide_type(x, gradient), options.factor)
    [products] = framework.call(APPLY_SCALES, (gradient, x), by_element)
    in_blocks = products.reshape(tuple(size for pair in zip(counts, sides, strict=True) for size in pair))
    sums = sum_to(framework, in_blocks, [size for count in counts for size in (count, 1)])
    return framework.convert(sums.reshape(tuple(scales.shape)), type_name(scales))


def through_scales(rule: Callable[[Backward], Sequence[Any]], plain_options: Any, given: Backward) -> list[Any]:
    """For an op with the inputs (a, b, one more, scale_a, scale_b), given the rule for the first three."""
    framework = given.framework
    # The scaled values need float32's range, which of the narrow types only bfloat16 has.
    dtype = "bfloat16" if working_type(given.gradients[0]) == "bfloat16" else wide_type(*given.inputs[:2])
    applications = []
    for at, factor in enumerate((given.options.factor, 1.0)):
        x = given.inputs[at]
        scales = given.inputs[3 + at]
        blocks = blocks_of(x.shape, () if scales is None else tuple(scales.shape))
        options = ApplicationOptions(blocks, tuple(x.shape), dtype, factor)
        applications.append(Backward(framework, (x, scales), options, (), (), given.wanted[at::3]))

    scaled = [framework.call(APPLY_SCALES, each.inputs, each.options)[0] for each in applications]
    wanted = [*(any(each.wanted) for each in applications), given.wanted[2]]
    plain = rule(given._replace(inputs=(*scaled, given.inputs[2]), options=plain_options, wanted=wanted, widens=False))
    found = [None, None, plain[2], None, None]
    for at, application in enumerate(applications):
        found[at::3] = application_gradient(application._replace(gradients=[plain[at]]))
    return found


def scaled_gradient(given: Backward) -> Sequence[Any]:
    return through_scales(product_gradient, given.options.product, given)
