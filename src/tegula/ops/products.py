"""Dense products."""

import operator
from collections.abc import Sequence
from typing import Any

from tegula.errors import OptionError, ShapeError
from tegula.frameworks.dispatch import call, time_call
from tegula.library.grouped import GROUPED_MATMUL
from tegula.library.grouped.shapes import GroupedOptions
from tegula.library.matmul import DOT, MATMUL, TILED_MATMUL
from tegula.library.matmul.shapes import ProductOptions
from tegula.library.matmul.tiled import TiledOptions
from tegula.library.scales import SCALED_MATMUL
from tegula.library.scales.shapes import ScaledOptions, split_scales
from tegula.runtime.tracers import unconverted

_PLAIN = ProductOptions()  # making it again would add a twentieth to a small call


def matmul(
    a: Any,
    b: Any,
    *,
    bias: Any = None,
    activation: str | None = None,
    scale_a: Any = None,
    scale_b: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    precision: str | None = None,
    split_k: int | None = None,
    config: Any = None,
) -> Any:
    """activation(a b + bias), with `numpy.matmul`'s shapes and broadcasting, for arrays of any strides.

    The result is of the kind of `a` and on its device. `bias` broadcasts to it, and `activation` is "relu", "gelu",
    "gelu_tanh" or "silu". `scale_a` and `scale_b` multiply their operands: each is a scalar, or a float32 array of the
    operand's rank with a scale for each equal block of it. `precision` is "highest" or "tf32" for float32, and "fast"
    lets fp8 be summed in the tensor cores alone. `split_k` cuts K into that many slices at most, whose sums are added
    in a fixed order. `config` is None for the cost model's choice, "tune", or a `tegula.Config`.
    """
    outputs = () if out is None else (out,)
    if scale_a is None and scale_b is None:
        is_plain = activation is out_dtype is precision is split_k is config is None
        options = (
            _PLAIN if is_plain else ProductOptions(False, False, activation, out_dtype, precision, split_k, config)
        )
        return call(MATMUL, (a, b, bias), options, outputs)[0]
    *scales, factor = split_scales(scale_a, scale_b)
    scaled = ScaledOptions(factor, activation, out_dtype, precision, split_k, config)
    return call(SCALED_MATMUL, (a, b, bias, *scales), scaled, outputs)[0]


def grouped_matmul(
    a: Any,
    b: Any,
    ends: Any,
    *,
    scale_a: Any = None,
    scale_b: Any = None,
    out_dtype: Any = None,
    precision: str | None = None,
    config: Any = None,
) -> Any:
    """Multiplies the rows of a from `ends[g - 1]` to `ends[g]` by `b[g]`. Rows after the last group give zeros.

    a is [rows, K] and b is [groups, K, N]. `ends` is an int32 array on the device, which the host never reads. The
    keywords are those of `matmul`.
    """
    *scales, factor = split_scales(scale_a, scale_b)
    is_scaled = scale_a is not None or scale_b is not None
    options = GroupedOptions(False, factor if is_scaled else None, out_dtype, precision, config)
    return call(GROUPED_MATMUL, (a, b, ends, *scales), options)[0]


@unconverted
def dot(
    a: Any,
    b: Any,
    transpose_a: bool = False,
    transpose_b: bool = False,
    bench: int = 0,
    *,
    precision: str | None = None,
    config: Any = None,
) -> Any:
    """The product of a and b, each transposed if its flag says so.

    With `bench` above 0 it is also timed that many times, and `tegula.bench_registry[result]` is the median in
    nanoseconds.
    """
    if not hasattr(bench, "__index__") or bench < 0:
        raise OptionError(f"dot: bench must be a number of timed runs, or 0, not {bench!r}")
    options = ProductOptions(bool(transpose_a), bool(transpose_b), precision=precision, config=config)
    [result] = call(DOT, (a, b, None), options)
    if bench:
        time_call(DOT, (a, b, None), options, result, operator.index(bench))
    return result


def tiled_matmul(
    a: Sequence[Sequence[Any]], b: Sequence[Sequence[Any]], *, precision: str | None = None, config: Any = None
) -> list[list[Any]]:
    """result[i][j] = the sum over k of a[i][k] b[k][j]. Each result is a new row-major matrix."""
    options, tiles = _flattened(a, b, precision, config)
    results = list(call(TILED_MATMUL, tiles, options))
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
    rows, depth = _sides("a", a)
    b_rows, columns = _sides("b", b)
    if depth != b_rows:
        raise ShapeError(f"tiled_matmul: a has {depth} columns of tiles, but b has {b_rows} rows of them")
    return TiledOptions(rows, depth, columns, False, False, precision, config), [x for row in (*a, *b) for x in row]
