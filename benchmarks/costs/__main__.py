"""The command: python -m benchmarks.costs --help"""

import os
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from benchmarks.costs import cases, fitting
from tegula.library.costs.model import Rates

app = typer.Typer(add_completion=False, help="Refits the ops' cost model: first `measure` on an H100, then `fit`.")


@app.command()
def measure(
    data: Annotated[Path, Option(help="The file to write.")] = fitting.DATA,
    seed: Annotated[int, Option(help="Draws the cases.")] = 1,
    seconds: Annotated[float, Option(help="To spend compiling. Timing takes up to a third as long.")] = 50,
    processes: Annotated[int, Option(min=1, help="Each takes about 4 GB of the GPU.")] = min(os.cpu_count() or 1, 16),
) -> None:
    """Times the model's best candidates for about 600 cases."""
    from benchmarks.costs import timing

    jobs = timing.jobs_for(dict.fromkeys([*cases.common(), *cases.suite_shapes(), *cases.drawn(seed)]))
    times: fitting.Times = defaultdict(dict)
    for (case, setting), microseconds in timing.measure(jobs, processes, seconds, seconds / 3).items():
        times[case][setting] = microseconds
    if not times:
        raise typer.BadParameter("nothing was timed. It takes an NVIDIA GPU, and PyTorch with CUDA.")
    fitting.save(times, data)
    print(f"{sum(map(len, times.values()))} times of {len(times)} cases are in {data}")


@app.command()
def fit(data: Annotated[Path, Option(exists=True, help="What `measure` wrote.")] = fitting.DATA) -> None:
    """Prints new defaults for `Rates`, and how much longer the choices take than the fastest. It needs SciPy."""
    samples = fitting.samples_of(fitting.load(data))
    rates = fitting.fit([sample for sample in samples if not cases.is_held_out(sample.case)], Rates())
    held_out = [sample for sample in samples if cases.is_held_out(sample.case)]
    before = fitting.regrets(held_out, Rates())
    print(f"{rates}\n\n{'Held out':20} cases    now  refitted  worst")
    for group, after in fitting.regrets(held_out, rates).items():
        now, refitted = (statistics.geometric_mean(regrets) - 1 for regrets in (before[group], after))
        print(f"{group:20} {len(after):5} {now:6.1%} {refitted:9.1%} {max(after) - 1:6.0%}")


if __name__ == "__main__":
    app()
