"""The command: python -m benchmarks.inductor --help"""

import re
import tempfile
import time
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from benchmarks import options
from benchmarks.inductor.results import kernels_table, totals
from benchmarks.inductor.running import Run, start_worker
from benchmarks.kernels import archive
from benchmarks.machine import describe_machine
from benchmarks.rehearsal.listing import list_kernels

_MODELS = ("llama", "resnet", "flex")


def _compile_only(model: str, compiler: str, out: Path, scratch: Path, seconds: float) -> bool:
    worker = start_worker("rehearsing:Rehearsal", [model], scratch / model)
    passed = list_kernels(
        lambda: worker.call("compile", compiler, seconds=seconds), compiler, out / f"inductor.{model}"
    )
    worker.stop()
    return passed


def _measure(models: list[str], out: Path, scratch: Path, seconds: float, dump: bool) -> bool:
    began = time.monotonic()
    about = describe_machine()
    run = Run(models, about, out, scratch, seconds)
    run.run()
    failures = [f"{model} FAILS: {reason}" for model, reason in run.failures.items()]
    machine = ", ".join(f"{key} {value}" for key, value in about.items())
    text = "\n\n".join([kernels_table(run.all_rows), *failures, totals(run.all_rows), machine])
    (out / "inductor.txt").write_text(text + "\n")
    print(text, flush=True)
    if dump:
        archive(run.code, out / "inductor-kernels.tar.xz")
    print(f"{time.monotonic() - began:.0f} s in all")
    return not failures and all(row.agrees for row in run.all_rows)


def main(
    only: Annotated[str, Option(help=f"A regular expression for the models: {', '.join(_MODELS)}.")] = "",
    out: options.Out = options.OUT,
    dump: options.Dump = False,
    only_compile: options.CompileOnly = False,
    compiler: options.Compiler = "tegula",
    seconds: options.Seconds = 540,
) -> None:
    """Times Inductor's kernels under Triton and under Tegula on one GPU. A speed above 1 means Tegula is faster."""
    models = [model for model in _MODELS if re.search(only, model)]
    if not models:
        raise typer.BadParameter(f"no model's name matches {only!r}")
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="tegula-", ignore_cleanup_errors=True) as scratch:
        if only_compile:
            passed = [_compile_only(model, compiler, out, Path(scratch), seconds) for model in models]
        else:
            passed = [_measure(models, out, Path(scratch), seconds, dump)]
    raise typer.Exit(0 if all(passed) else 1)


if __name__ == "__main__":
    typer.run(main)
