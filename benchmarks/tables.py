"""Plain tables, which read the same in a terminal and in a log, and the line that sums up a column of ratios."""

import statistics
from collections.abc import Iterable, Mapping, Sequence

from benchmarks.kernels import Kernel

_NAME_WIDTH = 44


def ratio(triton: float | None, tegula: float | None) -> float | None:
    """Above 1, Tegula is faster."""
    return triton / tegula if triton and tegula else None


def figure(value: float | None, digits: int) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def shortened(name: str) -> str:
    return name if len(name) <= _NAME_WIDTH else f"{name[: _NAME_WIDTH - 15]}~{name[-14:]}"


def table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The first column is a name and the last is a remark. Figures stand between them."""
    lines = [headers, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    text = []
    for name, *figures, remark in lines:
        aligned = [cell.rjust(width) for cell, width in zip(figures, widths[1:-1], strict=True)]
        text.append("  ".join([name.ljust(widths[0]), *aligned, remark]).rstrip())
    return "\n".join(text)


def summarised(title: str, ratios: Mapping[str, float | None]) -> str:
    known = {name: value for name, value in ratios.items() if value}
    if not known:
        return f"{title}: nothing was measured"
    worst = min(known, key=known.__getitem__)
    slower = sum(value < 0.95 for value in known.values())
    return (
        f"{title}: {statistics.geometric_mean(known.values()):.3f}x in geometric mean, over {len(known)} of "
        f"{len(ratios)}; {slower} under 0.95x; worst {known[worst]:.2f}x, {shortened(worst)}"
    )


def resources(title: str, kernels: Iterable[Kernel]) -> str:
    rows = [
        [
            shortened(kernel.name),
            figure(kernel.compile_seconds, 2),
            *map(str, (kernel.num_warps, kernel.registers, kernel.spills, kernel.shared_bytes)),
            kernel.error[:120],
        ]
        for kernel in kernels
    ]
    return table([title.ljust(_NAME_WIDTH), "seconds", "warps", "registers", "spills", "shared", ""], rows)
