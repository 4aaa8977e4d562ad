"""Plans a convolution on a CPU as one product over all its taps and channels, with the image read where it lies.

In the nests of loops.py, the address under a tap is a term for the pixel plus a term for the tap and the channel.
A CPU's dot reads such a matrix in place, whatever the order of its axes, so no side of it is ever short:

    pass        rows                 steps along K        columns
    features    pixels               taps and channels    features
    image       pixels of a phase    taps and features    channels
    filter      taps and channels    pixels               features
"""

import heapq
import math
from typing import Any

import numpy as np

from tegula.ir.types import I64
from tegula.library.convolution.cpu import contraction_kernels as kernels
from tegula.library.convolution.cpu.arrangements import arranged
from tegula.library.convolution.cpu.loops import Contraction, contraction
from tegula.library.convolution.cpu.phases import Phase
from tegula.library.convolution.cpu.views import Loop, View, size_of, strides_of
from tegula.library.convolution.geometry import Geometry
from tegula.library.costs import cpu
from tegula.library.costs.problems import Choice, Problem
from tegula.library.matmul.planner import add_slices
from tegula.library.planning.arithmetic import Arithmetic
from tegula.library.planning.operands import Operand
from tegula.library.planning.plans import Plan
from tegula.runtime.arithmetic import cdiv

_FEW_COLUMNS = 24
_FEW_WAVES = 8  # of programs, beyond which the last wave hardly matters
_HEIGHTS = 8  # that are compared
_MOST_SIMULATED = 1 << 15  # programs, for each height
_MOST_TASKS = 1024  # or about so many. The plan keeps their table
# Groups that share cache lines take turns on a slice that stays in the second cache.
_LINE_BYTES = 64
_SLICE_BYTES = 256 << 10


def plan_pass(
    plan: Plan, arithmetic: Arithmetic, config: Any, geometry: Geometry, arrays: tuple[Operand, ...], is_image: bool
) -> None:
    """The features or the image. `arrays` are the other one, the filter and the result."""
    source, w, result = arrays
    bias = plan.inputs[2]
    factors, products = arranged(plan, geometry, "image" if is_image else "features", arrays)
    reached = sum(math.prod(map(size_of, (each.batches, each.rows, each.columns))) for each in products)
    if reached < math.prod(result.shape):  # the pixels that no tap reaches get only the bias
        fill = contraction([Phase(range(side), range(side), range(0), 0) for side in result.shape[1:-1]], 0, *arrays)
        fills = [fill if result.strides[-1] == 1 else fill.by_images()]
        _launch(plan, arithmetic, fills, (source, w, result, bias), _ranked(plan, arithmetic, fills, 1)[0])
    if products:
        choice = plan.pick(_ranked(plan, arithmetic, products, 1), config)
        _launch(plan, arithmetic, products, (*factors, result, bias), choice)


def plan_filter(
    plan: Plan, arithmetic: Arithmetic, config: Any, geometry: Geometry, arrays: tuple[Operand, ...]
) -> None:
    w = arrays[1]
    factors, products = arranged(plan, geometry, "filter", arrays)
    choice = plan.pick(_ranked(plan, arithmetic, products, None), config)
    longest = max(products, key=lambda each: each.depth)
    wanted = choice.slices
    if config is None and geometry.groups > 1 and geometry.channels * w.element.size < _LINE_BYTES:
        image_bytes = math.prod(arrays[0].shape) * w.element.size
        wanted *= cdiv(image_bytes, wanted * max(_SLICE_BYTES, 16 * math.prod(w.shape) * w.element.size))
    slices = max(min(wanted, cdiv(longest.depth, choice.keywords["BLOCK_K"])), 1)
    pass_slices = max(min(slices, size_of(longest.passes)), 1)
    slicing = pass_slices, slices // pass_slices
    if math.prod(slicing) == 1:
        _launch(plan, arithmetic, products, (*factors, w, None), choice)
        return
    # A new filter is dense, so the slices' sums lie as it does, one after another.
    size = math.prod(w.shape)
    sums = plan.allocate("the partial sums", (math.prod(slicing), 1, size), arithmetic.sum)
    _launch(plan, arithmetic, products, (*factors, sums, None), choice, slicing)
    add_slices(plan, sums, w.viewed((1, size), (size, 1)), None, None)


def _ranked(plan: Plan, arithmetic: Arithmetic, products: list[Contraction], slices: int | None) -> list[Choice]:
    """As for the tallest product, with the others as further batches."""
    heights = [size_of(each.rows) for each in products]
    m = max(heights)
    batches = size_of(products[0].batches) * (sum(heights) // m)
    k = max(each.depth for each in products)
    n = size_of(products[0].columns)
    problem = Problem([m], [n], k, batches, arithmetic.element, arithmetic.result, gathered=True)
    return cpu.ranked(problem, plan.device, slices)


def _tiles(products: list[Contraction], height: int) -> list[tuple[int, Contraction, int, int]]:
    """Each with its work, its first row and its end. The longest come first."""
    tiles = []
    for product in products:
        m = size_of(product.rows)
        own = cpu.even_part(m, cdiv(m, height), height)
        for top in range(0, m, own):
            bottom = min(top + own, m)
            tiles.append(((bottom - top + cpu.PACKING_ROWS) * product.depth, product, top, bottom))
    return sorted(tiles, key=lambda tile: -tile[0])


def _height(products: list[Contraction], rows: int, others: int, threads: int) -> int:
    """At most so many rows, and such that the threads end together. `others` programs share a tile's rows."""
    m = max(size_of(each.rows) for each in products)
    fewest = cdiv(m, rows)
    most_programs = len(products) * (fewest + threads) * others
    if len(products) == 1 or fewest * others > _FEW_WAVES * threads or most_programs > _MOST_SIMULATED:
        return cpu.even_height(m, rows, others, threads)

    def longest_share(height: int) -> int:
        shares = [0] * threads
        for work, *_ in _tiles(products, height):
            for _ in range(others):
                heapq.heapreplace(shares, shares[0] + work)
        return max(shares)

    counts = sorted({fewest + threads * part // _HEIGHTS for part in range(_HEIGHTS + 1)})
    return min((cpu.even_part(m, count, rows) for count in counts), key=longest_share)


def _tasks(products: list[Contraction], height: int, threads: int) -> np.ndarray:
    """Each thread starts with a share of consecutive tasks, so those of several products are dealt out like cards."""
    tiles = _tiles(products, height)
    if len(products) > 1:
        tiles = [tile for thread in range(threads) for tile in tiles[thread::threads]]
    sizes = {id(product): [loop.size for loops in product[1:5] for loop in loops] for product in products}
    return np.array([[*product.starts, top, bottom, *sizes[id(product)]] for _, product, top, bottom in tiles])


def _run(nests: list[list[Loop]]) -> int:
    """What divides the length of every run of these loops in A."""
    lengths = []
    for loops in nests:
        length = 1
        for loop in reversed([each for each in loops if each.size != 1]):
            if loop.a != length:
                break
            length *= loop.size
        lengths.append(length)
    return math.gcd(*lengths)


def _views(products: list[Contraction], result: Operand) -> tuple[View, View, View]:
    first = products[0]

    def strides(side: str, array: str) -> tuple[Any, ...]:
        return strides_of([getattr(each, side) for each in products], array)

    def view(array: str, passes: tuple[Any, ...], rows: str, columns: str) -> View:
        batches = tuple(getattr(loop, array) for loop in first.batches)
        return View(batches, passes, strides(rows, array), strides(columns, array))

    a_view = view("a", tuple(loop.a for loop in first.passes), "rows", "steps")
    if (1,) not in (a_view.rows, a_view.columns):  # with one stride along K, the dot would expect runs and gather
        a_view = a_view._replace(columns=tuple(loop.a for loop in first.steps))
    b_view = view("b", tuple(loop.b for loop in first.passes), "steps", "columns")
    c_view = view("c", result.strides[:1], "rows", "columns")
    return a_view, b_view, c_view


def _launch(
    plan: Plan, arithmetic: Arithmetic, products: list[Contraction], arrays: tuple[Any, ...], choice: Choice,
    slicing: tuple[int, int] = (1, 1),
) -> None:  # fmt: skip
    """`arrays` are the two factors, the result and the bias. `slicing` counts slices of the passes and the steps."""
    *_, result, bias = arrays
    keywords = choice.keywords
    first = products[0]
    views = _views(products, result)
    width = size_of(first.columns)
    across = cdiv(width, keywords["BLOCK_N"])
    others = across * size_of(first.batches) * math.prod(slicing)
    height = _height(products, keywords["BLOCK_M"], others, plan.processors)
    tiles_in_task = cdiv(sum(cdiv(size_of(each.rows), height) for each in products), _MOST_TASKS)
    tasks = plan.table("the tasks", lambda: _tasks(products, tiles_in_task * height, plan.processors), {}, I64)
    grid = *slicing, tasks.shape[0], tiles_in_task, size_of(first.batches), across
    sizes = bias and bias.layout, tuple(loop.size for loop in first.batches), height, width, grid
    runs = {"ROW_RUN": 1, "STEP_RUN": 1}
    if keywords["BLOCK_N"] <= _FEW_COLUMNS:  # for which a dot loads neighbours together
        runs["ROW_RUN"] = math.gcd(_run([each.rows for each in products]), keywords["BLOCK_M"], 8)
        runs["STEP_RUN"] = math.gcd(_run([each.steps for each in products]), keywords["BLOCK_K"], 16)
    keywords = keywords | arithmetic.keywords | runs | {"RANKS": tuple(map(len, first[1:5]))}
    plan.launch(kernels.contraction, (math.prod(grid),), (*arrays, tasks), *views, *sizes, **keywords)
