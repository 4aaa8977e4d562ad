"""Timing, comparing and charting, with the names and signatures of `triton.testing`, on CPUs and GPUs."""

import csv
import html
import statistics
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tegula.driver import Stream
from tegula.driver.cuda import graphs
from tegula.driver.cuda.device import CudaDevice, cuda_device
from tegula.driver.device import Device
from tegula.driver.streams import BorrowedStream
from tegula.errors import TegulaError
from tegula.runtime.launch.plan import ReadyLaunch
from tegula.runtime.observers import Observer, observing
from tegula.runtime.tuning.timing import Stopwatch

__all__ = ["Benchmark", "assert_close", "do_bench", "do_bench_cudagraph", "perf_report"]

_SUMMARIES: dict[str, Callable[[list[float]], Any]] = {
    "min": min,
    "max": max,
    "mean": statistics.fmean,
    "median": statistics.median,
    "all": list,
}
_REPLAYS = 10
_MOST_CAPTURED = 2000  # calls in a graph
_DEFAULT_STREAMS = 0, 1  # CUDA's two names for the one stream that cannot be captured


def _summary(quantiles: Sequence[float] | None, return_mode: str) -> Callable[[list[float]], Any]:
    if return_mode not in _SUMMARIES:
        raise ValueError(f"return_mode must be one of {', '.join(_SUMMARIES)}, not {return_mode!r}")
    if quantiles is None:
        return _SUMMARIES[return_mode]
    if not all(0 <= quantile <= 1 for quantile in quantiles):
        raise ValueError(f"quantiles must lie from 0 to 1, unlike {quantiles}")
    return lambda times: np.quantile(times, quantiles[0] if len(quantiles) == 1 else quantiles).tolist()


def _torch_on_gpu() -> Any:
    torch = sys.modules.get("torch")
    return torch if torch and torch.cuda.is_initialized() else None


class _LatestPlace(Observer):
    """The device and stream of the latest launch, or of a tuner's trial."""

    def __init__(self) -> None:
        self.place: tuple[Device, int] | None = None

    def trying(self, launch: ReadyLaunch) -> None:
        self.place = launch.device, launch.stream

    def launching(self, launch: ReadyLaunch) -> AbstractContextManager[Any]:
        self.trying(launch)
        return nullcontext()


def _run_once(fn: Callable[[], Any]) -> tuple[Device | None, int]:
    """The device and stream of the function's last kernel. If it launches none of ours, those that PyTorch is on."""
    with observing(latest := _LatestPlace()):
        fn()
    if latest.place:
        return latest.place
    if torch := _torch_on_gpu():
        return cuda_device(torch.cuda.current_device()), torch.cuda.current_stream().cuda_stream
    return None, 0


def _forgetting(tensors: Iterable[Any] | None) -> Callable[[], None]:
    def forget() -> None:
        for tensor in tensors or ():
            tensor.grad = None

    return forget


def do_bench(
    fn: Callable[[], Any],
    warmup: float = 25,
    rep: float = 100,
    grad_to_none: Iterable[Any] | None = None,
    quantiles: Sequence[float] | None = None,
    return_mode: str = "mean",
) -> Any:
    """The milliseconds that `fn` takes, over about `rep` ms of calls after `warmup` ms of them.

    On a GPU the times are the GPU's, and its L2 cache is evicted before each call.
    """
    summarise = _summary(quantiles, return_mode)
    forget = _forgetting(grad_to_none)
    stopwatch = Stopwatch(*_run_once(fn))
    stopwatch.during(fn, warmup, forget)
    return summarise(stopwatch.during(fn, rep, forget))


@contextmanager
def _captured(device: CudaDevice, stream: int, work: Callable[[], None]) -> Iterator[tuple[Callable[[], Any], int]]:
    """A function that replays the work as a CUDA graph, and the stream that it does so on.

    The work's own stream is captured if it can be, since a launch may name it with `stream=`.
    """
    if torch := _torch_on_gpu():  # its allocator must know of the capture
        device.lend_stream(stream)
        with torch.cuda.device(device.index):
            side = torch.cuda.Stream() if stream in _DEFAULT_STREAMS else torch.cuda.ExternalStream(stream)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=side), BorrowedStream(device, side.cuda_stream):
                work()
            with torch.cuda.stream(side):
                yield graph.replay, side.cuda_stream
        return
    selected = Stream(device) if stream in _DEFAULT_STREAMS else BorrowedStream(device, stream)
    with selected, graphs.captured(device, selected.handle, work) as replay:
        yield replay, selected.handle


def do_bench_cudagraph(
    fn: Callable[[], Any],
    rep: float = 20,
    grad_to_none: Iterable[Any] | None = None,
    quantiles: Sequence[float] | None = None,
    return_mode: str = "mean",
) -> Any:
    """Like `do_bench`, but replays `rep` ms of calls as one CUDA graph. A CPU makes the calls back to back."""
    summarise = _summary(quantiles, return_mode)
    forget = _forgetting(grad_to_none)
    device, stream = _run_once(fn)
    once = max(min(Stopwatch(device, stream).runs(fn, 3, forget)), 1e-3)
    count = min(max(int(rep / once), 1), _MOST_CAPTURED)

    def work() -> None:
        for _ in range(count):
            forget()
            fn()

    if isinstance(device, CudaDevice):
        with _captured(device, stream, work) as (replay, stream):
            times = Stopwatch(device, stream).runs(replay, _REPLAYS)
    else:
        times = Stopwatch(device, stream).runs(work, _REPLAYS)
    return summarise([each / count for each in times])


def _on_host(array: Any) -> np.ndarray:
    if hasattr(array, "detach"):
        array = array.detach().cpu()
        array = array.double() if array.is_floating_point() else array
    array = np.asarray(array)
    return array if array.dtype.kind in "biuc" else array.astype(np.float64)


def assert_close(x: Any, y: Any, atol: Any = None, rtol: Any = None, err_msg: str = "") -> None:
    """Raises AssertionError unless |x - y| <= atol + rtol |y|. NaNs are equal.

    The tolerances are 0.01 and 0 by default. Either may be a function of the type of x.
    """
    atol, rtol = (each(getattr(x, "dtype", None)) if callable(each) else each for each in (atol, rtol))
    np.testing.assert_allclose(_on_host(x), _on_host(y), rtol or 0.0, 1e-2 if atol is None else atol, err_msg=err_msg)


@dataclass
class Benchmark:
    """One chart: a line for each of `line_vals`, over `x_vals`. A lone x value goes to every one of `x_names`."""

    x_names: Sequence[str]
    x_vals: Sequence[Any]
    line_arg: str
    line_vals: Sequence[Any]
    line_names: Sequence[str]
    plot_name: str
    args: dict[str, Any]
    xlabel: str = ""
    ylabel: str = ""
    x_log: bool = False
    y_log: bool = False
    styles: Sequence[tuple[str, str]] | None = None


class _Table:
    def __init__(self, benchmark: Benchmark, fn: Callable[..., Any], keywords: dict[str, Any]) -> None:
        self.benchmark = benchmark
        names = benchmark.x_names
        unit = f" ({benchmark.ylabel})" if benchmark.ylabel else ""
        self.columns = [*names, *(f"{line}{unit}" for line in benchmark.line_names)]
        self.points = [list(x) if isinstance(x, list | tuple) else [x] * len(names) for x in benchmark.x_vals]
        if any(len(point) != len(names) for point in self.points):
            raise ValueError(f"each of x_vals must be one value, or one for each of {list(names)}")
        self.results = []  # for each point and line: the value, and perhaps its least and greatest
        for point in self.points:
            fixed = dict(zip(names, point, strict=True)) | benchmark.args | keywords
            results = (fn(**fixed, **{benchmark.line_arg: line}) for line in benchmark.line_vals)
            self.results.append([tuple(each) if np.ndim(each) else (each,) for each in results])
        pairs = zip(self.points, self.results, strict=True)
        self.rows = [[*point, *(each[0] for each in row)] for point, row in pairs]

    def cells(self, digits: int) -> list[list[str]]:
        rows = [self.columns, *self.rows]
        return [[f"{cell:.{digits}f}" if isinstance(cell, float) else str(cell) for cell in row] for row in rows]

    def text(self, digits: int) -> str:
        cells = self.cells(digits)
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        return "\n".join("  ".join(map(str.rjust, row, widths)) for row in cells)

    def plot(self, show: bool, path: Path | None) -> None:
        try:
            from matplotlib import pyplot
        except ImportError:
            raise TegulaError("charts need matplotlib. Install it with: pip install 'tegula[plot]'") from None
        benchmark = self.benchmark
        xs = [point[0] for point in self.points]
        figure, axes = pyplot.subplots()
        for index, name in enumerate(benchmark.line_names):
            colour, dashes = benchmark.styles[index] if benchmark.styles else (None, None)
            values, *bounds = zip(*(row[index] for row in self.results), strict=False)
            (line,) = axes.plot(xs, values, label=name, color=colour, linestyle=dashes)
            if len(bounds) == 2:
                axes.fill_between(xs, *(np.array(bound, float) for bound in bounds), alpha=0.15, color=line.get_color())
        axes.set(xlabel=benchmark.xlabel or benchmark.x_names[0], ylabel=benchmark.ylabel)
        axes.set(xscale="log" if benchmark.x_log else "linear", yscale="log" if benchmark.y_log else "linear")
        axes.legend()
        if path:
            figure.savefig(path)
        if show:
            pyplot.show()
        pyplot.close(figure)


class Mark:
    """A function with its benchmarks, as `perf_report` returns it."""

    def __init__(self, fn: Callable[..., Any], benchmarks: Benchmark | Sequence[Benchmark]) -> None:
        self.fn = fn
        self.benchmarks = benchmarks

    def run(
        self,
        show_plots: bool = False,
        print_data: bool = False,
        save_path: str | Path = "",
        return_df: bool = False,
        diff_col: bool = False,
        save_precision: int = 6,
        **kwargs: Any,
    ) -> Any:
        """Measures every point. `save_path` is a folder for tables and charts. `return_df` needs pandas."""
        single = isinstance(self.benchmarks, Benchmark)
        folder = Path(save_path)
        tables = []
        for benchmark in [self.benchmarks] if isinstance(self.benchmarks, Benchmark) else self.benchmarks:
            table = _Table(benchmark, self.fn, kwargs)
            tables.append(table)
            if diff_col and len(benchmark.line_vals) == 2:
                table.columns.append("Diff")
                table.rows = [[*row, row[-1] - row[-2]] for row in table.rows]
            if print_data:
                print(f"{benchmark.plot_name}:\n{table.text(save_precision)}")
            if save_path:
                folder.mkdir(parents=True, exist_ok=True)
                with open(folder / f"{benchmark.plot_name}.csv", "w", newline="") as file:
                    csv.writer(file).writerows(table.cells(save_precision))
            if benchmark.plot_name and table.rows and (show_plots or save_path):
                table.plot(show_plots, folder / f"{benchmark.plot_name}.png" if save_path else None)
        if save_path and tables:
            images = (f'<img src="{html.escape(table.benchmark.plot_name)}.png">\n' for table in tables)
            (folder / "results.html").write_text(f"<!doctype html>\n{''.join(images)}")
        if not return_df:
            return None
        import pandas

        frames = [pandas.DataFrame(table.rows, columns=table.columns) for table in tables]
        return frames[0] if single else frames


def perf_report(benchmarks: Benchmark | Sequence[Benchmark]) -> Callable[[Callable[..., Any]], Mark]:
    """Decorates a function that returns a figure, or a figure with its least and greatest, for one point."""
    return lambda fn: Mark(fn, benchmarks)
