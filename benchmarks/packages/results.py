"""What a run finds, how two compilers' outputs are compared, and the files that keep both."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

from benchmarks.kernels import Kernel

TOLERANCE = 2e-2
_THINNING = 7  # a baseline keeps every seventh element of a sample, to stay a few megabytes

Samples = Sequence[np.ndarray]  # evenly spaced elements of each output


@dataclass
class Measurement:
    """One workload under one compiler."""

    cold_seconds: float | None = None  # the first call with empty caches
    cold_cpu_seconds: float | None = None
    host_us: float | None = None  # a warm call, without waiting for the GPU
    wall_us: float | None = None
    kernel_us: dict[str, float] = field(default_factory=dict)  # on the device, in one call
    kernels: list[Kernel] = field(default_factory=list)
    error: str = ""
    trace: str = ""

    @property
    def device_us(self) -> float | None:
        return sum(self.kernel_us.values()) or None


@dataclass
class Row:
    triton: Measurement = field(default_factory=Measurement)
    tegula: Measurement = field(default_factory=Measurement)
    difference: float | None = None

    @property
    def agrees(self) -> bool:
        return self.difference is not None and self.difference <= TOLERANCE


def difference(expected: Samples, found: Samples) -> float:
    """The relative error of the worst output, in the 2-norm, over the elements that are expected to be finite."""
    if [each.shape for each in expected] != [each.shape for each in found]:
        return math.inf
    worst = 0.0
    for theirs, ours in zip(expected, found, strict=True):
        finite = np.isfinite(theirs)
        reference = theirs[finite].astype(np.float64)
        error = float(np.linalg.norm(ours[finite] - reference) / (np.linalg.norm(reference) or 1))
        worst = max(worst, error if math.isfinite(error) else math.inf)
    return worst


def thinned(samples: Samples) -> Samples:
    return [sample[::_THINNING] for sample in samples]


def write_results(path: Path, about: dict[str, str], rows: dict[str, Row]) -> None:
    partial = path.with_suffix(".partial")  # so that a run that is killed leaves a whole file
    partial.write_text(json.dumps({"about": about, "rows": {name: asdict(row) for name, row in rows.items()}}))
    partial.replace(path)


@dataclass
class Baseline:
    """Triton's side of a run, which a later run can take in place of measuring it again."""

    about: dict[str, str]
    measurements: dict[str, Measurement] = field(default_factory=dict)
    samples: dict[str, Samples] = field(default_factory=dict)  # thinned

    def save(self, path: Path) -> None:
        index = {
            "about": self.about,
            "measurements": {name: asdict(each) for name, each in self.measurements.items()},
            "outputs": {name: len(samples) for name, samples in self.samples.items()},
        }
        arrays = {f"{name}:{at}": each for name, samples in self.samples.items() for at, each in enumerate(samples)}
        np.savez_compressed(path, allow_pickle=False, index=json.dumps(index), **arrays)

    @staticmethod
    def load(path: Path) -> "Baseline":
        with np.load(path) as file:
            index = json.loads(file["index"].item())
            baseline = Baseline(index["about"])
            for name, fields in index["measurements"].items():
                kernels = [Kernel(**kernel) for kernel in fields.pop("kernels")]
                baseline.measurements[name] = Measurement(kernels=kernels, **fields)
                baseline.samples[name] = [file[f"{name}:{at}"] for at in range(index["outputs"][name])]
        return baseline
