"""The command: python -m benchmarks.training --help"""

import itertools
import json
import re
import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Option

from benchmarks import options
from benchmarks.machine import describe_machine
from benchmarks.training.results import kernels_table, steps_table
from benchmarks.training.running import Run, Settings
from tegula.bench.machine import versions

_MODELS = ("llama", "resnet", "flex")
_MODES = ("default", "dynamic", "max-autotune")


def main(
    only: Annotated[str, Option(help="A regular expression for rows, such as 'llama default' or 'dynamic'.")] = "",
    out: options.Out = options.OUT,
    device: Annotated[Literal["cuda", "cpu"], Option(help="A CPU trains tiny models, and has no Triton.")] = "cuda",
    compile_workers: Annotated[int, Option(min=1, help="Inductor's worker processes, for each entrant.")] = 4,
    candidates: Annotated[int | None, Option(min=1, help="The most that each search of max-autotune tries.")] = None,
    seconds: options.Seconds = 540,
) -> None:
    """Trains under torch.compile with Triton and with Tegula, on one GPU. A speed above 1 means Tegula is faster."""
    cases = [(model, mode) for mode, model in itertools.product(_MODES, _MODELS) if re.search(only, f"{model} {mode}")]
    if not cases:
        raise typer.BadParameter(f"no row's name matches {only!r}")
    began = time.monotonic()
    about = describe_machine() if device == "cuda" else versions()
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="tegula-", ignore_cleanup_errors=True) as scratch:
        run = Run(cases, Settings(device, compile_workers, candidates, seconds), Path(scratch))
        run.run()
        machine = ", ".join(f"{key} {value}" for key, value in about.items())
        text = f"{steps_table(run.rows)}\n\n{machine}"
        print(f"\n{text}\n{time.monotonic() - began:.0f} s in all", flush=True)
        (out / "training.json").write_text(json.dumps({"about": about, "rows": list(map(asdict, run.rows))}))
        (out / "training.txt").write_text("\n\n".join([text, *map(kernels_table, run.rows)]) + "\n")
    raise typer.Exit(0 if all(row.passes for row in run.rows) else 1)


if __name__ == "__main__":
    typer.run(main)
