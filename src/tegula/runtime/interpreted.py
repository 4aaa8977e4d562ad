"""The interpreter as a device, and the copying that lets a kernel run on one side with arrays from the other."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from tegula.backends.artifact import Artifact
from tegula.driver.device import ALIGNMENT, Device, Launch
from tegula.ir.nodes import Kernel
from tegula.ir.parser import parse
from tegula.runtime.arguments import ArrayArgument


def merged(spans: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    """The same bytes as spans that do not overlap, in order."""
    result: list[tuple[int, int]] = []
    for start, stop in sorted(spans):
        if result and start < result[-1][1]:
            first, last = result.pop()
            result.append((first, max(last, stop)))
        elif start < stop:
            result.append((start, stop))
    return result


@contextmanager
def staged(
    arrays: Sequence[ArrayArgument],
    numbers: Sequence[Any],
    written: frozenset[int],
    allocate: Callable[[int], tuple[int, Any]],
    copy: Callable[[int, int, int], None],
) -> Iterator[list[Any]]:
    """The numbers, with pointers into copies that keep alignment and overlaps. What is written is copied back."""
    moved = list(numbers)
    owners = []
    for start, stop in merged([(array.start, array.stop) for array in arrays]):
        address, owner = allocate(stop - start + ALIGNMENT)
        owners.append(owner)
        shift = address + start % ALIGNMENT - start
        copy(start + shift, start, stop - start)
        for array in arrays:
            if start <= array.start < stop:
                moved[array.index] += shift
    yield moved
    for array in arrays:
        if array.index in written:
            copy(array.start, array.start + moved[array.index] - numbers[array.index], array.stop - array.start)


class Interpreter(Device):
    name = target = "interpreter"
    processors = 1
    needs_arrays = True

    def __init__(self, memory: Device | None) -> None:
        self.memory = memory

    def load(self, artifact: Artifact) -> Launch:
        return self.load_kernel(parse(artifact.asm["ir"]))

    def load_kernel(self, kernel: Kernel) -> Launch:
        from tegula.backends.interpreter import Extent, run
        from tegula.backends.ptx import expand_inline_ptx
        from tegula.passes.analysis.aliasing import written_parameters
        from tegula.passes.pipeline import prepare

        kernel = prepare(kernel)
        expand_inline_ptx(kernel)
        written = frozenset(written_parameters(kernel))

        def interpret(grid: tuple[int, int, int], arrays: Sequence[ArrayArgument], numbers: Sequence[Any]) -> None:
            extents = []
            for array in arrays:
                shift = numbers[array.index] - array.view.address
                extents.append(Extent(array.name, array.start + shift, array.stop + shift, array.view.writable))
            run(kernel, grid, list(numbers), extents)

        def launch(x: int, y: int, z: int, stream: int, *numbers: Any, arrays: Sequence[ArrayArgument]) -> bool:
            if self.memory is None:
                interpret((x, y, z), arrays, numbers)
                return True
            with staged(arrays, numbers, written, self.allocate, partial(self.memory.copy, stream=stream)) as moved:
                interpret((x, y, z), arrays, moved)
            return True

        return launch
