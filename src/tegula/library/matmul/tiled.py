"""The product of two matrices that are each a grid of separate arrays, in one launch and with nothing joined."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from tegula.errors import ShapeError
from tegula.library.costs.problems import Problem, storage_of
from tegula.library.matmul import kernels
from tegula.library.matmul.planner import gains_from_parts, plan_stacks
from tegula.library.matmul.shapes import CONFIG_NAMES, ProductOptions
from tegula.library.operators import Axes
from tegula.library.planning.arithmetic import Arithmetic, arithmetic_of, result_type
from tegula.library.planning.copies import is_worth_repacking, plan_copy, repacked, staged
from tegula.library.planning.operands import Operand, Result
from tegula.library.planning.plans import Plan, check_config
from tegula.runtime.arithmetic import cdiv

Grid = list[list[Operand]]


class TiledOptions(NamedTuple):
    """The numbers of tiles along M, K and N. Tiles come row by row, in the order before any transpose."""

    rows: int
    depth: int
    columns: int
    transpose_a: bool = False
    transpose_b: bool = False
    precision: str | None = None
    config: Any = None


def _names(name: str, rows: int, columns: int, transposed: bool = False) -> list[str]:
    if transposed:
        rows, columns = columns, rows
    return [f"{name}[{i}][{j}]" for i in range(rows) for j in range(columns)]


def input_names(options: TiledOptions) -> list[str]:
    a = _names("a", options.rows, options.depth, options.transpose_a)
    return a + _names("b", options.depth, options.columns, options.transpose_b)


def output_names(options: TiledOptions) -> list[str]:
    return _names("out", options.rows, options.columns)


def tiled_axes(options: TiledOptions, shapes: Sequence[Any], result: Any) -> Axes:
    a = ["km" if options.transpose_a else "mk"] * (options.rows * options.depth)
    b = ["nk" if options.transpose_b else "kn"] * (options.depth * options.columns)
    return Axes(a + b, "mn")


def _grid(tiles: Sequence[Operand], rows: int, columns: int, transposed: bool = False) -> Grid:
    if transposed:
        return [[tiles[j * rows + i].transposed() for j in range(columns)] for i in range(rows)]
    return [[tiles[i * columns + j] for j in range(columns)] for i in range(rows)]


def _factors(tiles: Sequence[Operand], options: TiledOptions) -> tuple[Grid, Grid]:
    a = _grid(tiles, options.rows, options.depth, options.transpose_a)
    return a, _grid(tiles[options.rows * options.depth :], options.depth, options.columns, options.transpose_b)


def _common_size(what: str, tiles: Sequence[tuple[Operand, int]]) -> int:
    """The size that each tile has along its axis."""
    first, first_axis = tiles[0]
    size = first.shape[first_axis]
    for tile, axis in tiles[1:]:
        if tile.shape[axis] != size:
            raise ShapeError(f"{tile} does not fit {first}. Their {what}, {tile.shape[axis]} and {size}, must match.")
    return size


def infer_tiled(inputs: Sequence[Operand], outputs: Sequence[Operand], options: TiledOptions) -> list[Result]:
    for tile in inputs:
        if len(tile.shape) != 2:
            raise ShapeError(f"{tile} is no matrix")
    element = result_type(inputs, options.precision, outputs[0].element if outputs else None)
    check_config(options.config, CONFIG_NAMES)
    a, b = _factors(inputs, options)
    ms = [_common_size("numbers of rows", [(tile, 0) for tile in row]) for row in a]
    ns = [_common_size("numbers of columns", [(row[j], 1) for row in b]) for j in range(options.columns)]
    for k in range(options.depth):
        _common_size("inner sizes", [(row[k], 1) for row in a] + [(tile, 0) for tile in b[k]])
    return [Result((m, n), element) for m in ms for n in ns]


def _readable(plan: Plan, tiles: list[Operand], by_columns: bool | None) -> list[Operand]:
    """The kernel chooses among tiles as it runs, so TMA serves only if all lie the same way, in whole vectors."""
    if by_columns is None:  # the way in which most elements lie already
        by_columns = sum(math.prod(tile.shape) * (1 if tile.by_columns else -1) for tile in tiles) > 0
    return [x if x.whole_vectors and x.by_columns == by_columns else repacked(plan, x, by_columns) for x in tiles]


def _first_blocks(sizes: Sequence[int], block: int) -> tuple[int, ...]:
    """The number of blocks before each array along an axis, and then their total."""
    return tuple(itertools.accumulate((cdiv(size, block) for size in sizes), initial=0))


def _joined(plan: Plan, name: str, grid: Grid) -> Operand:
    """A workspace as large as all the tiles, or else the only one."""
    if len(grid) == len(grid[0]) == 1:
        return grid[0][0]
    shape = sum(row[0].shape[0] for row in grid), sum(tile.shape[1] for tile in grid[0])
    return plan.allocate(f"the joined {name}", shape, grid[0][0].element)


def _places(grid: Grid, whole: Operand) -> Iterator[tuple[Operand, Operand, int]]:
    """Each tile that has to be copied, with its part of the joined matrix and the offset of that part."""
    tops = itertools.accumulate((row[0].shape[0] for row in grid), initial=0)
    for top, row in zip(tops, grid, strict=False):
        lefts = itertools.accumulate((tile.shape[1] for tile in row), initial=0)
        for left, tile in zip(lefts, row, strict=False):
            if tile is not whole:
                yield tile, whole.viewed(tile.shape, whole.strides), top * whole.shape[1] + left


def _plan_joined(plan: Plan, arithmetic: Arithmetic, a: Grid, b: Grid, c: Grid, config: Any) -> None:
    """For float32 in parts, whose scales span whole rows and columns. Copies cost little beside what parts save."""
    left = _joined(plan, "a", a)
    right = _joined(plan, "b", b)
    result = _joined(plan, "result", c)
    for tile, part, offset in (*_places(a, left), *_places(b, right)):
        plan_copy(plan, tile, part, (0, offset))
    plan_stacks(plan, arithmetic, (left, right, result, None), ProductOptions(config=config))
    for tile, part, offset in _places(c, result):
        plan_copy(plan, part, tile, (offset, 0))


def plan_tiled(plan: Plan, options: TiledOptions) -> None:
    arithmetic = arithmetic_of(plan, options.precision)
    a, b = _factors(plan.inputs, options)
    c = _grid(plan.results, options.rows, options.columns)

    # Empty tiles have no part in it, but one is kept along K if all are empty, to give zeros.
    down = [i for i in range(options.rows) if c[i][0].shape[0]]
    across = [j for j in range(options.columns) if c[0][j].shape[1]]
    inner = [k for k in range(options.depth) if a[0][k].shape[1]] or [0]
    ms = [c[i][0].shape[0] for i in down]
    ns = [c[0][j].shape[1] for j in across]
    ks = [a[0][k].shape[1] for k in inner]
    lefts = [a[i][k].tidied() for i in down for k in inner]
    rights = [b[k][j].tidied() for k in inner for j in across]
    problem = Problem(ms, ns, sum(ks), 1, arithmetic.element, arithmetic.result, arithmetic.tf32)
    if gains_from_parts(plan, problem, options.config, copies=len(lefts) + len(rights) + len(ms) * len(ns)):
        _plan_joined(plan, arithmetic, a, b, c, options.config)
        return

    if repacks := is_worth_repacking(plan, problem.work):
        along_k = arithmetic.element.size == 1  # as wgmma reads 8-bit operands
        lefts = _readable(plan, lefts, False if along_k else None)
        rights = _readable(plan, rights, True if along_k else None)
    problem = problem._replace(a=storage_of(*lefts, is_first=True), b=storage_of(*rights, is_first=False))
    problem = problem._replace(narrow=arithmetic.narrow)
    keywords = plan.choose(problem, options.config, slices=1).keywords | arithmetic.keywords
    firsts_m = _first_blocks(ms, keywords["BLOCK_M"])
    firsts_n = _first_blocks(ns, keywords["BLOCK_N"])
    grid = (firsts_m[-1] * firsts_n[-1],)
    with ExitStack() as stack:
        written = [stack.enter_context(staged(plan, c[i][j].tidied(), repacks)) for i in down for j in across]
        arrays = tuple(lefts), tuple(rights), tuple(written)
        layouts = [tuple(tile.layout for tile in tiles) for tiles in arrays]
        plan.launch(kernels.tiled_product, grid, arrays, *layouts, firsts_m, firsts_n, tuple(ks), **keywords)
