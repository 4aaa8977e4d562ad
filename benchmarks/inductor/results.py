"""What a run finds of each kernel, and its report. Only a kernel that agrees with Triton counts in a mean."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from benchmarks.tables import figure, ratio, shortened, summarised, table

_LONG_US = 10  # a shorter kernel's time is mostly that of a launch


@dataclass
class Difference:
    argument: str
    error: float
    tolerance: float


@dataclass
class Timing:
    """Tegula in one configuration, beside Triton in the one that Inductor chose."""

    config: str
    difference: Difference
    triton_us: float
    tegula_us: float

    @property
    def agrees(self) -> bool:
        return self.difference.error <= self.difference.tolerance

    @property
    def speed(self) -> float | None:
        return ratio(self.triton_us, self.tegula_us) if self.agrees else None


@dataclass
class Row:
    model: str
    index: int  # in the order of first launches
    kernel: str
    is_template: bool  # as FlexAttention's kernels are
    launches: int
    candidates: int  # the configurations that Inductor tried. The first is the one that it chose
    triton_compile_seconds: float | None = None
    tegula_compile_seconds: float | None = None
    timing: Timing | None = None
    retuned: list[Timing] = field(default_factory=list)  # the other candidates, where Tegula was slower
    error: str = ""
    trace: str = ""

    @property
    def label(self) -> str:
        return f"{self.model} {self.index} {shortened(self.kernel.removeprefix('triton_').replace('fused_', ''))}"

    @property
    def agrees(self) -> bool:
        return self.timing is not None and all(timing.agrees for timing in (self.timing, *self.retuned))

    @property
    def speed(self) -> float | None:
        return self.timing.speed if self.timing and self.agrees else None

    @property
    def best_speed(self) -> float | None:
        return self.speed and max([self.speed, *(timing.speed or 0 for timing in self.retuned)])

    @property
    def status(self) -> str:
        if self.timing is None:
            return f"FAILS: {self.error[:110]}" if self.error else "not run"
        for timing in (self.timing, *self.retuned):
            if not timing.agrees:
                return f"DIFFERS {timing.difference.error:.0e} in {timing.difference.argument}, at {timing.config}"
        return f"{self.timing.config}, agrees {self.timing.difference.error:.0e} {self.error[:60]}"


def kernels_table(rows: Sequence[Row]) -> str:
    lines = []
    for row in rows:
        times = (row.timing.triton_us, row.timing.tegula_us) if row.timing else (None, None)
        figures = [*(figure(time, 1) for time in times), figure(row.speed, 2), figure(row.best_speed, 2)]
        lines.append([row.label, str(row.launches), *figures, row.status])
    return table(["kernel", "launches", "Triton µs", "Tegula µs", "speed", "best", ""], lines)


def totals(rows: Sequence[Row]) -> str:
    fused = [row for row in rows if not row.is_template]
    groups = {
        "Pointwise and reduction": fused,
        f"  of {_LONG_US} µs or more": [row for row in fused if row.timing and row.timing.triton_us >= _LONG_US],
        "FlexAttention": [row for row in rows if row.is_template],
    }
    lines = [f"{sum(row.agrees for row in rows)} of {len(rows)} kernels agree with Triton"]
    lines += [summarised(title, {row.label: row.speed for row in group}) for title, group in groups.items()]
    lines.append(summarised("All, in the best candidate", {row.label: row.best_speed for row in rows}))
    timed = [(row.launches, row.timing) for row in rows if row.timing and row.agrees]
    triton = sum(launches * timing.triton_us for launches, timing in timed)
    tegula = sum(launches * timing.tegula_us for launches, timing in timed)
    lines.append(f"Over all launches: Triton {triton:.0f} µs, Tegula {tegula:.0f} µs")
    both = [row for row in rows if row.triton_compile_seconds and row.tegula_compile_seconds]
    triton = sum(row.triton_compile_seconds or 0 for row in both)
    tegula = sum(row.tegula_compile_seconds or 0 for row in both)
    lines.append(f"CPU time to compile {len(both)} chosen configurations: Triton {triton:.1f} s, Tegula {tegula:.1f} s")
    return "\n".join(lines)
