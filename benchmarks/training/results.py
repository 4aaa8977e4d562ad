"""What a run finds, and its tables."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from benchmarks.tables import figure, ratio, shortened, table

_LOSS_TOLERANCE = 0.02  # of the first loss. bfloat16 rounds at other places in a fused kernel than in eager's
_GRADIENT_TOLERANCE = 0.05


@dataclass
class Training:
    """20 steps from empty caches, so nearly all of the time goes to compiling."""

    losses: list[float]
    gradient_norms: list[float]  # of each parameter, in the first step
    seconds: float
    cpu_seconds: float | None = None

    def loss_drift(self, eager: "Training") -> float:
        gaps = [abs(found - wanted) for found, wanted in zip(self.losses, eager.losses, strict=True)]
        return _worst(gaps) / eager.losses[0]

    def gradient_drift(self, eager: "Training") -> float:
        pairs = zip(self.gradient_norms, eager.gradient_norms, strict=True)
        return _worst([abs(found - wanted) / wanted for found, wanted in pairs])

    def follows(self, eager: "Training") -> bool:
        return self.loss_drift(eager) <= _LOSS_TOLERANCE and self.gradient_drift(eager) <= _GRADIENT_TOLERANCE


def _worst(gaps: Sequence[float]) -> float:
    return math.inf if any(map(math.isnan, gaps)) else max(gaps)


@dataclass
class Standing:
    """One compiler's, on one model in one mode."""

    training: Training | None = None
    step_ms: float | None = None
    host_ms: float | None = None
    kernel_us: dict[str, float] = field(default_factory=dict)
    error: str = ""

    @property
    def figures(self) -> list[float | None]:
        kernels_ms = sum(self.kernel_us.values()) / 1e3 or None
        cold = [self.training.seconds, self.training.cpu_seconds] if self.training else [None, None]
        return [self.step_ms, kernels_ms, self.host_ms, *cold]


@dataclass
class Row:
    model: str
    mode: str
    eager: Standing
    triton: Standing = field(default_factory=Standing)
    tegula: Standing = field(default_factory=Standing)

    @property
    def name(self) -> str:
        return f"{self.model} {self.mode}"

    @property
    def passes(self) -> bool:
        found = self.tegula.training
        wanted = self.eager.training
        return bool(found and wanted and found.follows(wanted)) and not self.tegula.error

    def verdict(self, standing: Standing) -> str:
        if standing.error:
            return f"FAILS: {standing.error.splitlines()[0][:100]}"
        found = standing.training
        wanted = self.eager.training
        if not found or not wanted:
            return ""
        word = "follows eager" if found.follows(wanted) else "DIFFERS"
        drifts = f"loss by {found.loss_drift(wanted):.0e}, gradients by {found.gradient_drift(wanted):.0e}"
        return f"{found.losses[0]:.3f} to {found.losses[-1]:.3f}, {word}: {drifts}"


def steps_table(rows: Sequence[Row]) -> str:
    lines = []
    for row in rows:
        for compiler, standing in (("Triton", row.triton), ("Tegula", row.tegula)):
            figures = [figure(each, 2) for each in standing.figures]
            lines.append([f"{row.name}, {compiler}", *figures, row.verdict(standing)])
        speeds = [figure(each, 3) for each in map(ratio, row.triton.figures, row.tegula.figures)]
        lines.append(["  Tegula's speed", *speeds, f"eager's step takes {figure(row.eager.step_ms, 2)} ms"])
    return table(["", "step, ms", "kernels", "host", "cold, s", "CPU", "loss"], lines)


def kernels_table(row: Row) -> str:
    """Those that cost Tegula the most time against Triton come first."""
    triton = row.triton.kernel_us
    tegula = row.tegula.kernel_us
    lines = []
    for name in sorted(triton | tegula, key=lambda name: triton.get(name, 0) - tegula.get(name, 0)):
        times = triton.get(name), tegula.get(name)
        lines.append([shortened(name), *(figure(each, 1) for each in times), figure(ratio(*times), 2), ""])
    return table([row.name, "Triton, µs", "Tegula", "speed", ""], lines)
