"""A run's results as text. Every ratio is Triton's time over Tegula's, and only a row that agrees counts in a mean."""

from collections.abc import Mapping

from benchmarks.packages.results import Row
from benchmarks.tables import figure, ratio, shortened, summarised, table

_MEASURES = {
    "Device time": "device_us",
    "Wall time": "wall_us",
    "Host time": "host_us",
    "Cold CPU time": "cold_cpu_seconds",
}


def _ratio(row: Row, measure: str) -> float | None:
    return ratio(getattr(row.triton, measure), getattr(row.tegula, measure))


def status(row: Row) -> str:
    for compiler, measurement in (("Triton", row.triton), ("Tegula", row.tegula)):
        if measurement.error:
            return f"{compiler} FAILS: {measurement.error[:110]}"
    if row.difference is None:
        return "not run"
    return f"{'agrees' if row.agrees else 'DIFFERS'} {row.difference:.0e}"


def workloads_table(rows: Mapping[str, Row]) -> str:
    lines = []
    for name, row in rows.items():
        times = [figure(row.triton.device_us, 1), figure(row.tegula.device_us, 1)]
        ratios = [figure(_ratio(row, measure), 2) for measure in _MEASURES.values()]
        lines.append([name, *times, *ratios, status(row)])
    return table(["workload", "Triton µs", "Tegula µs", "device", "wall", "host", "cold", ""], lines)


def kernels_table(rows: Mapping[str, Row]) -> str:
    lines = []
    for workload, row in rows.items():
        for name in row.triton.kernel_us | row.tegula.kernel_us:
            times = row.triton.kernel_us.get(name), row.tegula.kernel_us.get(name)
            usage = [
                ",".join(f"{each.num_warps}/{each.registers}/{each.spills}" for each in kernels if each.name == name)
                for kernels in (row.triton.kernels, row.tegula.kernels)
            ]
            figures = [*(figure(time, 1) for time in times), figure(ratio(*times), 2)]
            lines.append([f"{workload} {shortened(name)}", *figures, " to ".join(usage)])
    return table(["kernel", "Triton µs", "Tegula µs", "device", "warps/registers/spills"], lines)


def totals(rows: Mapping[str, Row]) -> str:
    lines = [f"{sum(row.agrees for row in rows.values())} of {len(rows)} workloads agree with Triton"]
    for title, measure in _MEASURES.items():
        ratios = {name: _ratio(row, measure) if row.agrees else None for name, row in rows.items()}
        lines.append(summarised(title, ratios))
    both = [row for row in rows.values() if _ratio(row, "cold_cpu_seconds")]
    triton = sum(row.triton.cold_cpu_seconds or 0 for row in both)
    tegula = sum(row.tegula.cold_cpu_seconds or 0 for row in both)
    lines.append(f"Cold CPU time of {len(both)} first calls in all: Triton {triton:.0f} s, Tegula {tegula:.0f} s")
    return "\n".join(lines)
