"""One use of `tegula bench`: runs suites, reports them, stores them and judges them against a saved run."""

import datetime
import os
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from tegula.bench import report, results
from tegula.bench.contest import Row, Suite
from tegula.bench.machine import BenchMachine, versions
from tegula.bench.race import outcome_of
from tegula.errors import TegulaError

_STEERING = ("TEGULA_INTERPRET", "TEGULA_OPENMP", "TRITON_F32", "OPENBLAS_", "MKL_", "OMP_", "ATEN_CPU", "NVIDIA_TF32")


@dataclass(frozen=True)
class SessionSettings:
    quick: bool = False
    only: str = ""  # keeps the rows whose names contain it
    turns: int | None = None
    threads: int | None = None
    folder: Path = Path("bench-results")
    save: str | None = None
    compare: str | None = None
    fail_on_regression: bool = False
    tolerance: float = 0.05
    chart: Path | None = None


def _run(machine: BenchMachine, name: str, rows: list[Row], settings: SessionSettings) -> results.Results:
    usual_turns = 45 if machine.gpu else 15
    turns = settings.turns or (usual_turns // 3 if settings.quick else usual_turns)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    terminal = Console(stderr=True)
    outcomes = []
    # Redrawn only between rows: a thread that animates the bar would take time from the entrants.
    bar = Progress(*columns, console=terminal, auto_refresh=False, transient=True)
    with bar if terminal.is_terminal else nullcontext():  # older releases of rich print a line even if it is disabled
        task = bar.add_task(name, total=len(rows))
        for done, row in enumerate(rows):
            bar.update(task, description=f"{name}: {row.name}", completed=done, refresh=True)
            outcomes.append(outcome_of(machine, row, turns))
    date = datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%d %H:%M UTC")
    environment = {key: value for key, value in sorted(os.environ.items()) if key.startswith(_STEERING)}
    return results.Results(name, machine.hardware(), versions(), date, outcomes, environment, machine.seed)


def _chosen_rows(machine: BenchMachine, suites: dict[str, Suite], settings: SessionSettings) -> dict[str, list[Row]]:
    offered = {
        name: [row for row in suite.rows(machine) if row.quick or not settings.quick] for name, suite in suites.items()
    }
    matching = {name: [row for row in rows if settings.only in row.name] for name, rows in offered.items()}
    chosen = {name: rows for name, rows in matching.items() if rows}
    if not chosen:
        names = "; ".join(row.name for rows in offered.values() for row in rows)
        raise TegulaError(
            f"no row's name contains {settings.only!r}. The rows are: {names}"
            if names
            else f"the suite {', '.join(suites)} has no rows for {machine.hardware()}"
        )
    return chosen


def run_suites(
    console: Console, machine: BenchMachine, suites: dict[str, Suite], settings: SessionSettings
) -> list[str]:
    """Gives the reasons to fail: rows where Tegula was wrong or raised an error, and regressions if they count."""
    if settings.fail_on_regression and settings.compare is None:
        raise TegulaError("--fail-on-regression needs saved results to compare with: add --compare LABEL")
    if settings.chart:
        report.check_chart(settings.chart)
    faults = []
    runs = []
    with machine.selected(settings.threads):
        rows = _chosen_rows(machine, suites, settings)
        label = settings.compare
        saved = {name: results.load(settings.folder, label, name) for name in rows if label is not None}
        if settings.save is not None:  # a bad label or folder should not cost a whole run
            results.results_path(settings.folder, settings.save, "").parent.mkdir(parents=True, exist_ok=True)
        for name in rows:
            now = _run(machine, name, rows[name], settings)
            runs.append(now)
            report.show(console, suites[name].title, now)
            faults += [f"{name}, {each.row}: {each.subject.note}" for each in now.outcomes if not each.subject.seconds]
            if label is not None:
                faults += _judge(console, label, saved[name], now, settings)
            if settings.save is not None:
                console.print(Text(f"Saved as {results.save(now, settings.folder, settings.save)}"))
    if settings.chart:
        report.draw(runs, settings.chart)
    return faults


def _judge(
    console: Console, label: str, before: results.Results, now: results.Results, settings: SessionSettings
) -> list[str]:
    changes = results.compare(before, now)
    report.show_changes(console, label, before, changes, settings.tolerance)
    if before.hardware != now.hardware:
        console.print(Text(f"The hardware differs: {label} was measured on {before.hardware}.", "yellow"))
    if not settings.fail_on_regression:
        return []
    if not changes:
        return [f"{now.suite}: no row can be compared with {label}"]
    slower = [change for change in changes if 0 < change.factor < 1 - settings.tolerance]
    return [f"{now.suite}, {change.row}: {1 - change.factor:.1%} slower than {label}" for change in slower]
