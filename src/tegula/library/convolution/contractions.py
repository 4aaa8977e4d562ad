"""Plans a convolution on a CPU as one product over all its taps and channels, with the image read where it lies.

In the nests of loops.py, the address under a tap is a term for the pixel plus a term for the tap and the channel.
A CPU's dot reads such a matrix in place, whatever the order of its axes, so no side of it is ever short:

    pass        rows                 steps along K        columns
    features    pixels               taps and channels    features
    image       pixels of a phase    taps and features    channels
    filter      taps and channels    pixels               features
"""

import math
from typing import Any

from tegula.library.convolution import contraction_kernels as kernels
from tegula.library.convolution.geometry import Geometry
from tegula.library.convolution.loops import Contraction, contractions_of
from tegula.library.convolution.packing import with_channels_last
from tegula.library.convolution.views import Loop, View, axes_of, merged_axes_of, size_of
from tegula.library.costs import cpu
from tegula.library.costs.problems import Choice, Problem
from tegula.library.matmul.planner import add_slices
from tegula.library.planning.arithmetic import Arithmetic
from tegula.library.planning.operands import Operand
from tegula.library.planning.plans import Plan
from tegula.runtime.arithmetic import cdiv

_SCATTER_COST = 4  # of storing one element, in elements of the filter that could be packed meanwhile


def plan_pass(
    plan: Plan, arithmetic: Arithmetic, config: Any, geometry: Geometry, arrays: tuple[Operand, ...], is_image: bool
) -> None:
    """The features or the image. `arrays` are the other one, the filter and the result."""
    _, w, result = arrays
    bias = plan.inputs[2]
    source, products = contractions_of(plan, geometry, arrays, is_image)
    if not size_of(products[0].steps):
        fill = _by_images(products.pop(0))
        _launch(plan, arithmetic, fill, (source, w, result, bias), _ranked(plan, arithmetic, fill, 1)[0])
    if not products:
        return
    factors = source, w
    first = products[0]
    if not (bias or first.b_has_runs) and size_of(first.rows) < size_of(first.columns):
        # B is gathered an element at a time, so the smaller factor should be B.
        factors = w, source
        products = [each.transposed() for each in products]
    else:
        products = list(map(_by_images, products))
    choice = plan.pick(_ranked(plan, arithmetic, products[0], 1), config)
    for product in products:
        _launch(plan, arithmetic, product, (*factors, result, bias), choice, merges=len(products) == 1)


def plan_filter(
    plan: Plan, arithmetic: Arithmetic, config: Any, geometry: Geometry, arrays: tuple[Operand, ...]
) -> None:
    """The forward pass, with the filter and the features in each other's places."""
    x, w, y = arrays
    if y.strides[-1] != 1:
        y = with_channels_last(plan, y)
    x, [forward] = contractions_of(plan, geometry, (x, w, y), is_image=False)
    batches, steps, rows, columns = ([each._replace(b=each.c, c=each.b) for each in loops] for loops in forward[:4])
    product = Contraction(batches, rows, steps, columns, forward.starts)
    choice = plan.pick(_ranked(plan, arithmetic, product, None), config)
    choice = choice._replace(slices=min(choice.slices, cdiv(size_of(steps), choice.keywords["BLOCK_K"])))
    if choice.slices == 1:
        _launch(plan, arithmetic, product, (x, y, w, None), choice)
        return
    # A new filter is dense, so the slices' sums lie as it does, one after another.
    size = math.prod(w.shape)
    sums = plan.allocate("the partial sums", (choice.slices, 1, size), arithmetic.sum)
    _launch(plan, arithmetic, product, (x, y, sums, None), choice)
    add_slices(plan, sums, w.viewed((1, size), (size, 1)), None, None)


def _by_images(product: Contraction) -> Contraction:
    """Within one image the compiler sees that a result's pixels are consecutive, and stores them as vectors.

    But each image then packs the filter again.
    """
    images, *pixels = product.rows
    if pixels[-1].c == 1 and size_of(product.steps) < _SCATTER_COST * size_of(pixels):
        return product._replace(batches=[images, *product.batches], rows=pixels)
    return product


def _ranked(plan: Plan, arithmetic: Arithmetic, product: Contraction, slices: int | None) -> list[Choice]:
    batches, m, k, n = map(size_of, product[:4])
    problem = Problem([m], [n], k, batches, arithmetic.element, arithmetic.result, gathered=True)
    return cpu.ranked(problem, plan.device, slices)


def _launch(
    plan: Plan, arithmetic: Arithmetic, product: Contraction, arrays: tuple[Any, ...], choice: Choice,
    merges: bool = True,
) -> None:  # fmt: skip
    """Without `merges`, the products of all phases have as many axes, and share a kernel."""
    keywords, slices = choice
    batches, m, k, n = map(size_of, product[:4])

    def side(loops: list[Loop], array: str) -> Any:
        return merged_axes_of(loops, array) if merges or len(loops) == 1 else axes_of(loops, array)

    def view(array: str, outer: list[Loop], rows: list[Loop], columns: list[Loop]) -> View:
        start = product.starts["abc".index(array)]
        return View(start, axes_of(outer, array), side(rows, array), side(columns, array))

    views = (
        view("a", product.batches, product.rows, product.steps),
        view("b", product.batches, product.steps, product.columns),
        view("c", [Loop(slices, c=batches * m * n), *product.batches], product.rows, product.columns),
    )
    across = cdiv(n, keywords["BLOCK_N"])
    height = cpu.even_height(m, keywords["BLOCK_M"], across * batches * slices, plan.processors)
    grid = slices, cdiv(m, height), batches, across
    bias = arrays[3]
    sizes = bias and bias.layout, (m, n, k), height, cdiv(k, slices), grid, product.batches[-1].size
    plan.launch(kernels.contraction, (math.prod(grid),), arrays, *views, *sizes, **keywords, **arithmetic.keywords)
