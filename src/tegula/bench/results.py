"""A suite's results as plain data: how they are stored under a label, and how two runs compare."""

import json
import math
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tegula.errors import FormatError, TegulaError

FORMAT_VERSION = 2  # the first has no paired ratios, clocks or seed


def _require(holds: object, what: str) -> None:
    if not holds:
        raise ValueError(f"{what} is not valid")


def _is_amount(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < math.inf


@dataclass
class Standing:
    """How one entrant did in one row."""

    state: str  # "timed", "absent", "failed" or "wrong"
    seconds: float | None = None
    error: float | None = None
    extra_bytes: int | None = None
    note: str = ""
    ratio: float | None = None  # the median, over the turns, of a peer's time divided by the subject's


@dataclass
class Outcome:
    row: str
    standings: dict[str, Standing]  # the subject's first
    operations: int = 0
    traffic: int = 0
    megahertz: int | None = None  # a GPU's clock in the middle of the turns

    @property
    def subject(self) -> Standing:
        return next(iter(self.standings.values()))

    def speedups(self) -> dict[str, float]:
        """The subject's speed over that of each peer that was timed."""
        own = self.subject.seconds
        peers = list(self.standings.items())[1:]
        return {peer: each.ratio or each.seconds / own for peer, each in peers if own and each.seconds}


@dataclass
class Results:
    suite: str
    hardware: str
    versions: dict[str, str]
    date: str
    outcomes: list[Outcome]
    environment: dict[str, str] = field(default_factory=dict)  # the variables that steer Tegula or a peer
    seed: int = 0


def results_path(folder: Path, label: str, suite: str) -> Path:
    if not re.fullmatch(r"\w[\w.+-]{0,99}", label):
        raise TegulaError(f"{label!r} cannot be a label. Use up to 100 letters, digits, dots and dashes, as in 'v1.2'.")
    return folder / label / f"{suite}.json"


def save(results: Results, folder: Path, label: str) -> Path:
    path = results_path(folder, label, results.suite)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps({"format": FORMAT_VERSION, **asdict(results)}, indent=1) + "\n", encoding="utf-8")
    return draft.replace(path)


def _precedence(entrant: str) -> float:
    """The subject is Tegula, or Tegula with the most threads. JSON's keys have no order that could tell."""
    if threads := re.fullmatch(r"(\d+) threads?", entrant):
        return int(threads[1])
    return math.inf if entrant == "Tegula" else 0


def _read_outcome(fields: dict[str, Any]) -> Outcome:
    entrants = sorted(fields["standings"], key=_precedence, reverse=True)
    standings = {who: Standing(**fields["standings"][who]) for who in entrants}
    outcome = Outcome(**{**fields, "standings": standings})
    _require(isinstance(outcome.row, str) and standings, "a row")
    _require(all(each.seconds is None or _is_amount(each.seconds) for each in standings.values()), "a time")
    _require(all(each.ratio is None or _is_amount(each.ratio) for each in standings.values()), "a ratio")
    return outcome


def load(folder: Path, label: str, suite: str) -> Results:
    path = results_path(folder, label, suite)
    if not path.is_file():
        labels = ", ".join(sorted(other.parent.name for other in folder.glob(f"*/{suite}.json"))) or "none"
        raise TegulaError(
            f"{folder} holds no results of {suite} under the label {label!r} (its labels: {labels}). "
            f"Save them with: tegula bench {suite} --save {label}"
        )
    try:
        fields = json.loads(path.read_bytes())
        if (version := fields.pop("format")) not in range(1, FORMAT_VERSION + 1):
            raise FormatError(f"{path} is of format {version!r}, and this release reads 1 to {FORMAT_VERSION}.")
        return Results(**{**fields, "outcomes": [_read_outcome(outcome) for outcome in fields["outcomes"]]})
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise FormatError(f"{path} is damaged, or holds no benchmark results ({error}). Save them again.") from None


@dataclass(frozen=True)
class Change:
    row: str
    peer: str | None  # None where the runs share no peer, and raw times are compared
    before: float  # speed over the peer, or seconds
    after: float | None  # None where the subject no longer gives the right result

    @property
    def factor(self) -> float:
        """Above 1 is faster than before."""
        if self.after is None:
            return 0.0
        return self.after / self.before if self.peer else self.before / self.after


def compare(before: Results, after: Results) -> list[Change]:
    """The change in each row that both runs have. Clocks drift between runs, so a ratio is used where there is one."""
    earlier = {outcome.row: outcome for outcome in before.outcomes}
    changes = []
    for new in after.outcomes:
        old = earlier.get(new.row)
        if old is None or not old.subject.seconds:
            continue
        if peer := next((peer for peer in new.speedups() if peer in old.speedups()), None):
            changes.append(Change(new.row, peer, old.speedups()[peer], new.speedups()[peer]))
        else:
            changes.append(Change(new.row, None, old.subject.seconds, new.subject.seconds))
    return changes
