"""The command: python -m benchmarks.packages --help"""

import os
import re
import tempfile
import time
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from benchmarks import options
from benchmarks.kernels import archive
from benchmarks.machine import describe_machine
from benchmarks.packages import report
from benchmarks.packages.loading import FOLDER
from benchmarks.packages.results import Baseline
from benchmarks.packages.running import Run, Settings, compile_only
from benchmarks.packages.workloads import HELD_OUT, WORKLOADS


def _selected(only: str, held_out: bool) -> list[str]:
    names = [name for name in WORKLOADS if (name in HELD_OUT) == held_out and re.search(only, name)]
    if not names:
        raise typer.BadParameter(f"no workload's name matches {only!r}")
    return names


def _baseline(path: Path | None, about: dict[str, str]) -> Baseline:
    if path is None:
        return Baseline(about)
    baseline = Baseline.load(path)
    for key in ("device", "triton", "candidates"):
        if baseline.about.get(key) != about.get(key):
            print(f"{path} is not used: its {key} is {baseline.about.get(key)}, and here it is {about.get(key)}")
            return Baseline(about)
    return baseline


def _measure(names: list[str], settings: Settings, baseline: Path | None, dump: bool) -> bool:
    about = describe_machine() | {"candidates": str(settings.candidates)}
    run = Run(names, settings, about, _baseline(baseline, about))
    reused = len(names) - len(run.wanted["triton"])
    about["reused"] = f"{reused} of Triton's results"
    run.run()
    summary = f"{report.workloads_table(run.rows)}\n\n{report.totals(run.rows)}"
    summary += "\n" + ", ".join(f"{key} {value}" for key, value in about.items())
    (settings.out / "packages.txt").write_text(f"{report.kernels_table(run.rows)}\n\n{summary}\n")
    print(summary, flush=True)
    if reused < len(names):
        run.baseline.save(settings.out / "triton.npz")
    if dump:
        archive(settings.code, settings.out / "packages-kernels.tar.xz")
    print(f"{time.monotonic() - run.began:.0f} s in all. Each kernel's time is in {settings.out / 'packages.txt'}")
    return all(row.agrees for row in run.rows.values())


def main(
    only: Annotated[str, Option(help="A regular expression for the workloads' names.")] = "",
    held_out: Annotated[bool, Option("--held-out", help="Run the workloads that no optimisation was led by.")] = False,
    out: options.Out = options.OUT,
    packages: Annotated[Path, Option(help="The folder that benchmarks.packages.fetch filled.")] = FOLDER,
    baseline: Annotated[Path | None, Option(exists=True, help="An earlier run's triton.npz, to reuse.")] = None,
    dump: options.Dump = False,
    only_compile: options.CompileOnly = False,
    compiler: options.Compiler = "tegula",
    candidates: Annotated[int, Option(min=1, help="Configurations that each autotuner tries.")] = 3,
    repeats: Annotated[int, Option(min=1, help="Calls in each median.")] = 7,
    jobs: Annotated[int, Option(min=1, help="Processes that fill the caches.")] = os.cpu_count() or 1,
    seconds: options.Seconds = 540,
) -> None:
    """Times other people's kernels under Triton and under Tegula on one GPU. A ratio above 1 means Tegula is faster."""
    if not (packages / "fla").is_dir():
        raise typer.BadParameter(f"{packages} lacks the packages. Run: python -m benchmarks.packages.fetch {packages}")
    names = _selected(only, held_out)
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="tegula-", ignore_cleanup_errors=True) as scratch:
        code = out if only_compile else Path(scratch, "code")
        settings = Settings(packages.resolve(), out, Path(scratch), code, candidates, repeats, jobs, seconds)
        passed = compile_only(names, compiler, settings) if only_compile else _measure(names, settings, baseline, dump)
    raise typer.Exit(0 if passed else 1)


if __name__ == "__main__":
    typer.run(main)
