"""Results as tables and bar charts. Names and messages pass as plain text, never as markup."""

import importlib
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tegula.bench.results import Change, Outcome, Results, Standing
from tegula.errors import TegulaError

_BAR_WIDTH = 24
_CHART_FORMATS = (".png", ".svg", ".pdf")


def duration(seconds: float) -> str:
    # What would round to 1000 takes the next unit.
    units = (("s", 1), ("ms", 1e3), ("µs", 1e6))
    unit, scale = next(((unit, scale) for unit, scale in units if seconds * scale >= 0.9995), units[-1])
    return f"{seconds * scale:#.3g}".rstrip(".") + f" {unit}"


def _rate(outcome: Outcome, seconds: float) -> str:
    amount = outcome.operations or outcome.traffic
    if not amount:
        return ""
    unit = "FLOP/s" if outcome.operations else "B/s"
    giga = amount / seconds / 1e9
    return f"{giga / 1000:.1f} T{unit}" if giga >= 10_000 else f"{giga:,.1f} G{unit}"


def _table(*headers: str, left: int) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
    for index, header in enumerate(headers):
        table.add_column(header, justify="left" if index < left else "right", no_wrap=index > 0, overflow="fold")
    return table


def _cells(outcome: Outcome, standing: Standing) -> list[Text | str]:
    if standing.seconds is None:
        return [Text(standing.state, "dim" if standing.state == "absent" else "bold red"), "", "", "", ""]
    return [
        duration(standing.seconds),
        _rate(outcome, standing.seconds),
        "" if standing.error is None else f"{standing.error:.1e}",
        "" if standing.extra_bytes is None else f"{standing.extra_bytes / 2**20:.1f}",
        str(outcome.megahertz) if outcome.megahertz and standing is outcome.subject else "",
    ]


def _figures(results: Results) -> Table:
    lines = [
        [Text("" if place else outcome.row), Text(who), *_cells(outcome, standing)]
        for outcome in results.outcomes
        for place, (who, standing) in enumerate(outcome.standings.items())
    ]
    headers = "", "", "Time", "Rate", "Error", "Extra MiB", "MHz"
    shown = [column for column in range(len(headers)) if any(line[column] for line in lines)]
    table = _table(*(headers[column] for column in shown), left=2)
    for line in lines:
        table.add_row(*(line[column] for column in shown), style="bold" if line[0] else "")
    return table


def speedups(results: Results) -> list[tuple[str, str, float]]:
    """(row, peer, the subject's speed over the peer's), then the geometric mean for each peer of several rows."""
    bars = [(each.row, peer, ratio) for each in results.outcomes for peer, ratio in each.speedups().items()]
    for peer in dict.fromkeys(peer for _, peer, _ in bars):
        ratios = [ratio for _, other, ratio in bars if other == peer]
        if len(ratios) > 1:
            bars.append(("geometric mean", peer, statistics.geometric_mean(ratios)))
    return bars


def _bars(results: Results, plain: bool) -> Table:
    table = _table("Speed-up", "over", "", "", left=3)
    bars = speedups(results)
    last = None
    longest = max(1.0, *(ratio for _, _, ratio in bars))
    for row, peer, ratio in bars:
        bar = ("#" if plain else "█") * max(1, round(_BAR_WIDTH * ratio / longest))
        colour = "green" if ratio >= 1 else "yellow"
        table.add_row(Text("" if row == last else row), Text(peer), Text(bar, colour), f"{ratio:.2f}x")
        last = row
    return table


def show(console: Console, title: str, results: Results) -> None:
    console.print(Text(f"{title} on {results.hardware}", "bold"))
    setting = [*map(" ".join, results.versions.items()), *map("=".join, results.environment.items())]
    if results.seed:
        setting.append(f"seed {results.seed}")
    console.print(Text(", ".join(setting) + "\n", "dim"))
    console.print(_figures(results), "")
    if speedups(results):
        console.print(_bars(results, console.options.ascii_only), "")
    notes = [
        f"{who} is absent: {standing.note}." if standing.state == "absent" else f"{who}, {each.row}: {standing.note}"
        for each in results.outcomes
        for who, standing in each.standings.items()
        if standing.note
    ]
    if notes:
        console.print(Text("\n".join(dict.fromkeys(notes))), "")


def show_changes(console: Console, label: str, before: Results, changes: Sequence[Change], tolerance: float) -> None:
    console.print(Text(f"Compared with {label} ({before.date}, {before.hardware})", "bold"))
    table = _table("", "over", "Before", "Now", "Change", "", left=2)
    for change in changes:
        spell = (lambda ratio: f"{ratio:.2f}x") if change.peer else duration
        now = ("failed", "") if change.after is None else (spell(change.after), f"{change.factor - 1:+.1%}")
        verdict = Text("regression", "bold red") if change.factor < 1 - tolerance else ""
        table.add_row(Text(change.row), Text(change.peer or ""), spell(change.before), *now, verdict)
    console.print(table if changes else "The two runs have no row in common.", "")


def check_chart(path: Path) -> None:
    """Raises now what would otherwise be raised after the run."""
    if path.suffix not in _CHART_FORMATS:
        raise TegulaError(f"cannot draw {path}: a chart's name ends in {', '.join(_CHART_FORMATS)}")
    if not path.parent.is_dir():
        raise TegulaError(f"cannot draw {path}: there is no folder {path.parent}")
    try:
        importlib.import_module("matplotlib")
    except ImportError:
        raise TegulaError("a chart in a file needs matplotlib: pip install 'tegula[plot]'") from None


def draw(runs: Sequence[Results], path: Path) -> None:
    """One panel for each suite, one bar for each row and peer."""
    from matplotlib.figure import Figure

    panels = [(results, bars) for results in runs if (bars := speedups(results))]
    if not panels:
        raise TegulaError(f"cannot draw {path}: no peer was timed, so there are no speed-ups")
    heights = [1.2 + 0.26 * len(bars) for _, bars in panels]
    figure = Figure(figsize=(9, sum(heights)), layout="constrained")
    axes: Any
    for axes, (results, bars) in zip(
        figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0], panels, strict=True
    ):
        for peer in dict.fromkeys(peer for _, peer, _ in bars):
            places = [place for place, bar in enumerate(bars) if bar[1] == peer]
            drawn = axes.barh(places, [bars[place][2] for place in places], label=f"over {peer}")
            axes.bar_label(drawn, fmt="%.2fx", padding=3, fontsize=8)
        rows = [row for row, _, _ in bars]
        axes.set_yticks([rows.index(row) for row in dict.fromkeys(rows)], dict.fromkeys(rows), parse_math=False)
        axes.axvline(1, color="black", linewidth=0.8, zorder=0)
        axes.invert_yaxis()
        axes.margins(x=0.1, y=0.02)
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_title(f"{results.suite}: speed-up on {results.hardware}", fontsize=10, parse_math=False)
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    figure.savefig(path, dpi=150)
