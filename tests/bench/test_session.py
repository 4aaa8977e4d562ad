import io
import json

import pytest
from rich.console import Console

from tegula.bench import results
from tegula.bench.contest import Absent, Contest, Row, Suite
from tegula.bench.machine import BenchMachine
from tegula.bench.session import SessionSettings, run_suites
from tegula.driver import devices
from tegula.errors import FormatError, TegulaError


@pytest.fixture
def bench(tmp_path):
    """Runs rows whose entrants report the given seconds, and gives the faults and the text."""

    def run(rows, **settings):
        def row(name, own, peer):
            entrants = {"Tegula": lambda: 1 / (1 / own), "peer": (lambda: peer) if peer else Absent("it is away")}
            return Row(name, lambda machine: Contest(entrants, operations=10**9, clock="own"), quick=name == "first")

        suite = Suite("Title", lambda machine: [row(name, *times) for name, times in rows.items()])
        console = Console(file=io.StringIO(), width=160)
        faults = run_suites(
            console, BenchMachine(devices()[-1]), {"suite": suite}, SessionSettings(folder=tmp_path, **settings)
        )
        return faults, " ".join(console.file.getvalue().split())

    return run


def test_the_report_has_times_rates_ratios_and_absences(bench):
    faults, text = bench({"first": (0.002, 0.004), "[bold]second[/x]": (1.0, 8.0), "third": (2e-6, None)})
    assert not faults
    for part in "first Tegula 2.00 ms 500.0 GFLOP/s", "[bold]second[/x]", "2.00 µs", "peer is absent: it is away":
        assert part in text
    assert f"first peer {'█' * 6} 2.00x" in text
    assert f"geometric mean peer {'█' * 12} 4.00x" in text


def test_a_row_that_cannot_be_built_fails_alone():
    def too_large(machine):
        raise MemoryError("no room")

    rows = [Row("first", too_large), Row("second", lambda machine: Contest({"Tegula": lambda: 2.0}, clock="own"))]
    console = Console(file=io.StringIO(), width=160)
    suites = {"suite": Suite("Title", lambda machine: rows)}
    faults = run_suites(console, BenchMachine(devices()[-1]), suites, SessionSettings())
    assert faults == ["suite, first: MemoryError: no room"]
    assert "2.00 s" in console.file.getvalue()


def test_quick_and_only_choose_rows(bench):
    rows = {"first": (1, 1), "second": (1, 1)}
    assert "second" not in bench(rows, quick=True)[1]
    assert "first" not in bench(rows, only="eco")[1]
    with pytest.raises(TegulaError, match="The rows are: first; second"):
        bench(rows, only="third")


def test_results_are_saved_with_their_hardware_and_versions(bench, tmp_path):
    bench({"first": (1, 2)}, save="v1.0", threads=3)
    stored = json.loads((tmp_path / "v1.0" / "suite.json").read_text())
    assert stored["format"] == 2
    assert stored["hardware"].endswith(", 3 threads")
    assert {"tegula", "python", "numpy", "llvmlite"} <= stored["versions"].keys()
    assert results.load(tmp_path, "v1.0", "suite").outcomes[0].speedups() == {"peer": 2}


def test_a_single_regression_fails_and_ratios_decide(bench):
    bench({"first": (1, 2), "second": (1, 2), "third": (1, None)}, save="base")
    slower_machine = {"first": (2, 4), "second": (2, 8), "third": (1.04, None), "new": (1, 1)}
    assert bench(slower_machine, compare="base", fail_on_regression=True)[0] == []
    regressed = {"first": (1, 1.6), "second": (1, 200), "third": (1, None)}
    faults, text = bench(regressed, compare="base", fail_on_regression=True)
    assert faults == ["suite, first: 20.0% slower than base"]
    assert "first peer 2.00x 1.60x -20.0% regression" in text
    assert bench(regressed, compare="base")[0] == []
    assert bench(regressed, compare="base", fail_on_regression=True, tolerance=0.25)[0] == []
    assert bench({"third": (2, None)}, compare="base", fail_on_regression=True)[0]
    assert bench({"new": (1, 1)}, compare="base", fail_on_regression=True)[0]


@pytest.mark.parametrize("entrants", [("Tegula", "torch.mm", "NumPy"), ("16 threads", "8 threads", "1 thread")])
@pytest.mark.parametrize(
    "rewrite",
    [
        lambda text: json.dumps(json.loads(text), sort_keys=True),
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
    ],
    ids=["sorted keys", "byte-order mark", "CRLF"],
)
def test_reformatted_results_compare_alike(tmp_path, entrants, rewrite):
    standings = {who: results.Standing("timed", seconds) for who, seconds in zip(entrants, (1, 2, 8), strict=True)}
    run = results.Results("suite", "a CPU", {}, "today", [results.Outcome("first", standings)])
    path = results.save(run, tmp_path, "base")
    path.write_bytes(rewrite(path.read_text()).encode())
    assert results.compare(results.load(tmp_path, "base", "suite"), run) == [results.Change("first", entrants[1], 2, 2)]


def test_a_subject_that_fails_is_always_a_fault(bench):
    assert bench({"first": (0, 1)})[0] == ["suite, first: ZeroDivisionError: division by zero"]


def test_a_chart_is_drawn(bench, tmp_path):
    pytest.importorskip("matplotlib")
    bench({"first $x": (1, 2), "second": (1, 3)}, chart=tmp_path / "chart.svg")
    assert "3.00x" in (tmp_path / "chart.svg").read_text()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"save": "../elsewhere"}, "cannot be a label"),
        ({"compare": "missing"}, "no results of suite under the label 'missing'"),
        ({"fail_on_regression": True}, "add --compare"),
    ],
)
def test_bad_settings_are_refused(bench, settings, message):
    with pytest.raises(TegulaError, match=message):
        bench({"first": (1, 1)}, **settings)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"format": 2', '"format": 3'),
        ('"ratio": 2', '"ratio": -2'),
        ('"seconds": 2', '"seconds": "2"'),
        ('"row"', '"line"'),
        ("{", "["),
        ("first", "\0"),
    ],
)
def test_damaged_results_are_refused(bench, tmp_path, old, new):
    bench({"first": (1, 2)}, save="base")
    path = tmp_path / "base" / "suite.json"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(FormatError, match=r"suite\.json"):
        bench({"first": (1, 2)}, compare="base")
