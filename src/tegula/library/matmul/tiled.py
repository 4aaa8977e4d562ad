"""The product of two matrices that are each a grid of separate arrays, in one launch and with nothing joined."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tegula.errors import ShapeError
from tegula.library.costs.problems import Problem, storage_of
from tegula.library.matmul import kernels
from tegula.library.planning.arithmetic import arithmetic_of
from tegula.library.planning.calls import Op, call
from tegula.library.planning.copies import WORTH_REPACKING, padded, plan_copy, repacked, storable
from tegula.library.planning.operands import Operand
from tegula.library.planning.plans import Plan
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


def tiled_matmul(
    a: Sequence[Sequence[Any]], b: Sequence[Sequence[Any]], *, precision: str | None = None, config: Any = None
) -> list[list[Any]]:
    """result[i][j] = the sum over k of a[i][k] b[k][j]. Each result is a new row-major matrix."""
    options, tiles = _flattened(a, b, precision, config)
    results = call(TILED_MATMUL, tiles, options)
    return [results[first : first + options.columns] for first in range(0, len(results), options.columns)]


def tiled_matmul_out(
    a: Sequence[Sequence[Any]],
    b: Sequence[Sequence[Any]],
    out: Sequence[Sequence[Any]],
    *,
    precision: str | None = None,
    config: Any = None,
) -> None:
    """`tiled_matmul` into the matrices of `out`, which may be views of one array."""
    options, tiles = _flattened(a, b, precision, config)
    if (grid := _sides("out", out)) != (options.rows, options.columns):
        raise ShapeError(f"tiled_matmul: out has {grid[0]}x{grid[1]} tiles, not {options.rows}x{options.columns}")
    call(TILED_MATMUL, tiles, options, [tile for row in out for tile in row])


def _sides(name: str, grid: Any) -> tuple[int, int]:
    if not (isinstance(grid, (list, tuple)) and grid and all(isinstance(row, (list, tuple)) and row for row in grid)):
        raise ShapeError(f"tiled_matmul: {name} must be a list of lists of matrices, and none of the lists empty")
    for index, row in enumerate(grid):
        if len(row) != len(grid[0]):
            raise ShapeError(f"tiled_matmul: row {index} of {name} has {len(row)} tiles, but row 0 has {len(grid[0])}")
    return len(grid), len(grid[0])


def _flattened(a: Any, b: Any, precision: Any, config: Any) -> tuple[TiledOptions, list[Any]]:
    (rows, depth), (b_rows, columns) = _sides("a", a), _sides("b", b)
    if depth != b_rows:
        raise ShapeError(f"tiled_matmul: a has {depth} columns of tiles, but b has {b_rows} rows of them")
    return TiledOptions(rows, depth, columns, False, False, precision, config), [x for row in (*a, *b) for x in row]


def _names(options: TiledOptions) -> list[str]:
    rows, depth, columns, turn_a, turn_b = options[:5]
    grids = {"a": (rows, depth)[:: -1 if turn_a else 1], "b": (depth, columns)[:: -1 if turn_b else 1]}
    grids["out"] = rows, columns
    return [f"{name}[{i}][{j}]" for name, (down, across) in grids.items() for i in range(down) for j in range(across)]


def _grid(tiles: Sequence[Operand], rows: int, columns: int, transposed: bool) -> Grid:
    if transposed:
        return [[tiles[j * rows + i].transposed().tidied() for j in range(columns)] for i in range(rows)]
    return [[tiles[i * columns + j].tidied() for j in range(columns)] for i in range(rows)]


def _common_size(what: str, tiles: Sequence[tuple[Operand, int]]) -> int:
    (first, first_axis), *others = tiles
    for tile, axis in others:
        if tile.shape[axis] != first.shape[first_axis]:
            raise ShapeError(
                f"tiled_matmul: {tile} does not fit {first}. Their {what}, "
                f"{tile.shape[axis]} and {first.shape[first_axis]}, must match."
            )
    return first.shape[first_axis]


def _readable(plan: Plan, tiles: list[Operand], by_columns: bool | None) -> list[Operand]:
    """The kernel chooses among tiles as it runs, so TMA serves only if all lie the same way, in whole vectors."""
    if by_columns is None:
        by_columns = sum(math.prod(tile.shape) * (1 if tile.by_columns else -1) for tile in tiles) > 0
    return [x if x.whole_vectors and x.by_columns == by_columns else repacked(plan, x, by_columns) for x in tiles]


def _plan_tiled(plan: Plan, *given: Any) -> None:
    rows, depth, columns, turn_a, turn_b, precision, config = given
    for tile in plan.inputs:
        if len(tile.shape) != 2:
            raise ShapeError(f"tiled_matmul: {tile} is no matrix")
    arithmetic = arithmetic_of(plan, plan.inputs, None, precision)
    a, b = _grid(plan.inputs, rows, depth, turn_a), _grid(plan.inputs[rows * depth :], depth, columns, turn_b)
    ms = [_common_size("numbers of rows", [(tile, 0) for tile in row]) for row in a]
    ns = [_common_size("numbers of columns", [(row[j], 1) for row in b]) for j in range(columns)]
    ks = [_common_size("inner sizes", [(row[k], 1) for row in a] + [(tile, 0) for tile in b[k]]) for k in range(depth)]
    c = [[plan.result((m, n), arithmetic.result).tidied() for n in ns] for m in ms]

    # Empty tiles have no part in it, but one is kept along K if all are empty, to give zeros.
    down, inner, across = ([index for index, size in enumerate(sizes) if size] for sizes in (ms, ks, ns))
    inner = inner or [0]
    lefts, rights, results = (
        [grid[i][j] for i, j in itertools.product(*places)]
        for grid, places in ((a, (down, inner)), (b, (inner, across)), (c, (down, across)))
    )
    ms, ns, ks = [ms[i] for i in down], [ns[j] for j in across], [ks[k] for k in inner]
    written = results
    if plan.device.target.startswith("sm_") and sum(ms) * sum(ns) * sum(ks) >= WORTH_REPACKING:
        along_k = arithmetic.element.size == 1
        lefts, rights = _readable(plan, lefts, False if along_k else None), _readable(plan, rights, along_k or None)
        written = [x if storable(x) else padded(plan, f"the padded {x.name}", x.shape, x.element) for x in results]
    storages = storage_of(*lefts, is_first=True), storage_of(*rights, is_first=False)
    problem = Problem(ms, ns, sum(ks), 1, arithmetic.element, arithmetic.result, arithmetic.tf32, *storages)
    problem = problem._replace(narrow=arithmetic.narrow)
    keywords = plan.choose(problem, config, slices=1).keywords

    # Along M and along N: the number of blocks before each array, and then their total.
    firsts = [
        tuple(itertools.accumulate((cdiv(size, keywords[block]) for size in sizes), initial=0))
        for sizes, block in ((ms, "BLOCK_M"), (ns, "BLOCK_N"))
    ]
    arrays = tuple(map(tuple, (lefts, rights, written)))
    layouts = (tuple(tile.layout for tile in tiles) for tiles in arrays)
    grid = (firsts[0][-1] * firsts[1][-1],)
    plan.launch(kernels.tiled_product, grid, arrays, *layouts, *firsts, tuple(ks), **keywords, **arithmetic.keywords)
    for staged, result in zip(written, results, strict=True):
        if staged is not result:
            plan_copy(plan, staged, result)


TILED_MATMUL = Op("tiled_matmul", _plan_tiled, _names)
