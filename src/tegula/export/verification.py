"""Refuses a function that does more than its launches, since its library would be silently wrong.

Only launches are recorded, so `kernel[grid](x * 2, y)` would turn the example's `x * 2` into a constant. The function
is therefore recorded twice, on different values. Both recordings must agree, and the first one's launches, run on the
second one's inputs, must give the second one's results. Integers cannot be changed under running kernels, since they
may be indices. They are changed in dry runs, which must prepare the same launches and constants.
"""

from typing import Any, NoReturn

import numpy as np

from tegula.export.memory import ExportError, MemoryRegion, elements
from tegula.export.recording import RecordedCall
from tegula.ir.types import Pointer


def _skeleton(recording: RecordedCall) -> list[Any]:
    regions = [(region.name, region.size, region.written) for region in recording.regions]
    steps = [
        (
            step.launch.compiled.name,
            step.launch.grid,
            [step.places.get(i, repr(n)) for i, n in enumerate(step.launch.numbers)],
        )
        for step in recording.steps
    ]
    return [regions, steps]


def _refuse(region: MemoryRegion) -> NoReturn:
    raise ExportError(
        f"{region.name} is computed or changed outside Tegula's kernels, or is left partly uninitialised, and only "
        "launches can be exported. Do that work in a kernel or an op, or pass the array as an argument."
    )


def _agree(region: MemoryRegion, found: bytes, expected: bytes, *, exactly: bool) -> bool:
    if found == expected:
        return True
    ours = elements(region.view, found)
    theirs = elements(region.view, expected)
    if exactly:
        return ours.tobytes() == theirs.tobytes()
    # Atomics meet in any order. Sums of floats then differ a little, and integers may be tickets that differ wholly.
    if not region.view.element.is_float:
        return True
    return np.allclose(ours.astype(float), theirs.astype(float), 0.05, 1e-3, equal_nan=True)


def _replay(
    first: RecordedCall, second: RecordedCall, expected: dict[int, bytes], *, exactly: bool
) -> MemoryRegion | None:
    """Runs the first recording's launches on the second's inputs, and gives a result that is not as expected."""
    for region, contents in zip(first.regions, second.inputs, strict=False):
        region.write(contents)
    for region in first.regions:
        if region.written and region.initial is not None:
            region.write(region.initial)
    for step in first.steps:
        step.launch.run()
        first.device.synchronize(step.launch.stream)
    for number, contents in expected.items():
        region = first.regions[number]
        if not _agree(region, region.read(), contents, exactly=exactly):
            return region
    return None


def verified(first: RecordedCall, second: RecordedCall, dry_runs: list[RecordedCall]) -> RecordedCall:
    """The first recording, without those initial contents that were merely what the allocator left."""
    atomics = False
    for step in first.steps:
        for op in step.launch.compiled.program.kernel.body.walk():
            atomics |= op.name in ("atomic", "compare_exchange")
            if op.name == "bitcast" and isinstance(op.result.element, Pointer) and op.operands[0].element.is_integer:
                raise ExportError(
                    f"{step.launch.compiled.name} makes a pointer from an integer, which would be an address in this "
                    "process. Pass the arrays themselves; a tuple of them may be indexed at run time."
                )
    if any(_skeleton(first) != _skeleton(other) for other in (second, *dry_runs)):
        raise ExportError(
            "the function's launches, grids or numbers changed between two calls, and a library repeats one fixed "
            "sequence. They must follow from the arguments' shapes alone, not from values or a random generator."
        )
    written = [region for region in first.regions if region.written]
    if written and not any(region.public for region in written):
        raise ExportError(f"a C caller could not see what is written to {written[-1].name}. Return it, or pass it in.")
    pairs = list(zip(first.regions, second.regions, strict=True))
    for region, other in pairs[len(first.inputs) :]:
        if region.written or not region.size:
            continue
        if region.public or not region.initial == other.initial == region.read():
            _refuse(region)

    expected = {number: other.read() for number, (_, other) in enumerate(pairs) if other.public}
    if wrong := _replay(first, second, expected, exactly=not atomics):
        _refuse(wrong)

    for number, (region, other) in enumerate(pairs):
        others = {dry_run.regions[number].initial for dry_run in dry_runs} - {region.initial}
        if region.initial != other.initial:
            region.initial = None
        elif region.initial is not None and others:
            # It is computed from the integers, unless it is what the allocator left, which no kernel reads.
            region.initial = bytes(region.size) if any(region.initial) else others.pop()
            if not region.written or _replay(first, second, expected, exactly=not atomics):
                _refuse(region)
            region.initial = None
    return first
