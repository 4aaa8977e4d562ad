"""Runs a function on copies of its examples, and describes its launches in terms of regions of memory.

Every array that a launch takes lies in one region:

    an example, or a returned array     a parameter of the C function
    an array that a kernel writes       a workspace, with the contents it had at first unless an op allocated it
    any other array                     a constant, such as the table of a block-sparse layout
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from tegula.driver.device import Device
from tegula.export.memory import ExportError, MemoryRegion, arrays_in, duplicate, read, write
from tegula.runtime import observers
from tegula.runtime.arrays import DTYPES, ArrayView
from tegula.runtime.interpreted import merged
from tegula.runtime.launch.plan import ReadyLaunch

Change = Callable[[np.ndarray], np.ndarray]
_CHANGES: tuple[Change, ...] = (lambda values: values ^ 1, lambda values: values >> 1, np.flip)


@dataclass
class RecordedLaunch:
    launch: ReadyLaunch
    places: dict[int, tuple[int, int]]  # for each pointer among the numbers, its region and its offset in bytes


@dataclass
class RecordedCall:
    device: Device
    regions: list[MemoryRegion]  # the examples, the results, then the rest in the order of their first use
    steps: list[RecordedLaunch]
    inputs: list[bytes]  # what the examples held before the call


def _inside(span: tuple[int, int], start: int, stop: int) -> bool:
    return start <= span[0] and span[1] <= stop


class _Watcher(observers.Recording):
    """Also keeps the contents of each array of unknown origin, as its first launch finds them."""

    def __init__(self, examples: list[ArrayView], runs: bool) -> None:
        super().__init__()
        self.examples = examples
        self.runs = runs
        self.snapshots: dict[tuple[int, int], bytes] = {}

    def knows(self, span: tuple[int, int]) -> bool:
        return any(_inside(span, *view.span) for view in (*self.examples, *self.allocations))

    @contextmanager
    def launching(self, launch: ReadyLaunch) -> Iterator[None]:
        self.launches.append(launch)
        grid = launch.grid
        if not self.runs:
            launch.grid = (0, 0, 0)
        for array in launch.arrays:
            if array.view.span not in self.snapshots and not self.knows(array.view.span):
                self.snapshots[array.view.span] = read(array.view, *array.view.span)
        yield
        launch.grid = grid
        launch.device.synchronize(launch.stream)

    def first_contents(self, region: MemoryRegion) -> bytes:
        contents = bytearray(region.read())
        for (start, stop), snapshot in reversed(self.snapshots.items()):
            if _inside((start, stop), region.start, region.stop):
                contents[start - region.start : stop - region.start] = snapshot
        return bytes(contents)


def _argument_names(function: Callable[..., Any], count: int) -> list[str]:
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return [f"argument_{index}" for index in range(count)]
    try:
        bound = signature.bind(*range(count)).arguments
    except TypeError as error:
        raise ExportError(f"the function cannot be called with {count} example arguments: {error}") from None
    spread = (
        [f"{name}_{i}" for i in range(len(at))] if isinstance(at, tuple) else [name] for name, at in bound.items()
    )
    return [name for names in spread for name in names]


def _scramble(view: ArrayView, random: np.random.Generator) -> None:
    """Integers stay as they are, since they may be indices."""
    if view.element.is_float:
        start, stop = view.span
        values = random.random((stop - start) // view.element.size, np.float32)
        write(view, start, values.astype(DTYPES[view.element]).tobytes())


def _change_integers(view: ArrayView, change: Change) -> None:
    if view.element.is_integer:
        values = np.frombuffer(read(view, *view.span), np.uint8 if view.element.bits == 1 else DTYPES[view.element])
        write(view, view.span[0], change(values).tobytes())


def dry_runs(function: Callable[..., Any], example_args: Sequence[Any]) -> Iterator[RecordedCall]:
    """Calls with other values in the arrays of integers. Those may be invalid indices, so no kernel runs."""
    if any(view.element.is_integer for _, view in arrays_in(example_args, "")):
        for change in _CHANGES:
            try:
                yield record(function, example_args, integers=change)
            except Exception:  # the function checks its arguments or its results
                continue


def record(
    function: Callable[..., Any],
    example_args: Sequence[Any],
    *,
    scrambled: bool = False,
    integers: Change | None = None,
) -> RecordedCall:
    """With `scrambled`, arrays of floats hold random values. With `integers`, it is one of the `dry_runs`."""
    names = _argument_names(function, len(example_args))
    arguments = list(map(duplicate, example_args, names))
    examples = [pair for value, name in zip(arguments, names, strict=True) for pair in arrays_in(value, name)]
    random = np.random.default_rng(0)
    for _, view in examples:
        if scrambled:
            _scramble(view, random)
        if integers:
            _change_integers(view, integers)
    regions = [MemoryRegion(name, view, *view.span, public=True) for name, view in examples]
    inputs = [region.read() for region in regions]
    with observers.observing(watcher := _Watcher([view for _, view in examples], runs=not integers)):
        returned = function(*arguments)
    device = _only_device(watcher.launches)

    for name, view in arrays_in(returned, "result"):
        if not any(region.size and _inside(view.span, region.start, region.stop) for region in regions):
            regions.append(MemoryRegion(name, view, *view.span, public=True))
    used = [array for launch in watcher.launches for array in launch.arrays]
    spans = merged([region.view.span for region in regions] + [array.view.span for array in used])

    def place(name: str, view: ArrayView) -> tuple[int, int]:
        start, stop = next((span for span in spans if _inside(view.span, *span)), view.span)
        for number, region in enumerate(regions):
            if _inside(view.span, region.start, region.stop) and (region.start, region.stop) == (start, stop):
                return number, view.address - start
        regions.append(MemoryRegion(name, view, start, stop))
        return len(regions) - 1, view.address - start

    for region in regions:
        if region.size and (region.start, region.stop) not in spans:
            raise ExportError(
                f"{region.name} is part of a larger array that kernels use. Return the whole array, or make the "
                "function write into an argument."
            )
    steps = []
    for launch in watcher.launches:
        places = {each.index: place(f"{each.name} of {launch.compiled.name}", each.view) for each in launch.arrays}
        for array in launch.written:
            regions[places[array.index][0]].written = True
        steps.append(RecordedLaunch(launch, places))
    for region in regions[len(examples) :]:
        if region.size and not watcher.knows((region.start, region.stop)):
            region.initial = watcher.first_contents(region)
    return RecordedCall(device, regions, steps, inputs)


def _only_device(launches: list[ReadyLaunch]) -> Device:
    devices = list(dict.fromkeys(launch.device for launch in launches))
    if not devices:
        raise ExportError("the function launched no kernel, so there is nothing to export")
    if len(devices) > 1:
        first, second = devices[:2]
        raise ExportError(f"a library runs on one device, and the function launches on {first} and on {second}")
    if devices[0].target == "interpreter":
        raise ExportError("the interpreter makes no machine code to export. Unset TEGULA_INTERPRET.")
    return devices[0]
