"""A launch, worked out in full by reflection. The warm route only remembers what this one decided."""

import operator
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tegula.driver.device import Device
from tegula.errors import LaunchError
from tegula.runtime import observers
from tegula.runtime.arguments import Arguments, ArrayArgument
from tegula.runtime.streams import stream_for

if TYPE_CHECKING:
    from tegula.runtime.compile.compiled import CompiledKernel
    from tegula.runtime.compile.translations import Translation

Sides = tuple[int, int, int]
LONGEST_SIDE = (1 << 31) - 1


def sides_of(grid: Any) -> Sides:
    """The grid's three sides, which are all zero if any is."""
    try:
        sides = [operator.index(side) for side in grid]
    except TypeError:
        sides = []
    if not sides:
        raise LaunchError(f"a grid is a tuple of one to three integers, or a function that returns one, not {grid!r}")
    if any(side != 1 for side in sides[3:]):
        raise LaunchError(f"a grid has three axes, so any further sides must be 1, unlike those of {tuple(sides)}")
    if min(sides) < 0 or max(sides) > LONGEST_SIDE:
        raise LaunchError(f"each side of a grid must be from 0 to {LONGEST_SIDE}, unlike those of {tuple(sides)}")
    x, y, z, *_ = *sides, 1, 1
    return (x, y, z) if x and y and z else (0, 0, 0)


@dataclass
class ReadyLaunch:
    """Compiled code with all that it takes. It keeps its arrays alive, and may be run again."""

    compiled: "CompiledKernel"
    device: Device
    grid: Sides
    stream: int
    numbers: list[Any]
    arrays: list[ArrayArgument]

    @property
    def written(self) -> list[ArrayArgument]:
        return [array for array in self.arrays if array.index in self.compiled.program.written]

    def write_notices(self, *, in_python: bool = False) -> tuple[tuple[Callable[[Any], None], int], ...]:
        """For each written array whose library must hear of that, the function to call and its place in `arrays`."""
        written = frozenset() if self.compiled.is_declared else self.compiled.program.written
        views = [(array.view, place) for place, array in enumerate(self.arrays) if array.index in written]
        notices = [(view.adapter.write_notice(view, in_python=in_python), place) for view, place in views]
        return tuple((notice, place) for notice, place in notices if notice)

    def run(self, *, in_python: bool = False) -> None:
        """Launches, unseen by observers."""
        if not self.grid[0]:
            return
        bounds = {"arrays": self.arrays} if self.device.needs_arrays else {}
        if self.compiled.checks_bounds_on(self.device):
            checker = self.compiled.bounds_checker.launcher(self.device)
            checker(*self.grid, self.stream, *self.numbers, *self._limits(), **bounds)
            return
        launch = self.compiled.launcher(self.device, in_python=in_python)
        if not launch(*self.grid, self.stream, *self.numbers, **bounds):
            general = self.compiled.past_guards(self.numbers, self.grid)
            general.launcher(self.device, in_python=in_python)(*self.grid, self.stream, *self.numbers, **bounds)

    def _limits(self) -> Iterator[int]:
        """The start and the end of each array's storage."""
        return (limit for array in self.arrays for limit in array.storage)

    def run_observed(self) -> None:
        with ExitStack() as stack:
            for observer in observers.active() if self.grid[0] else ():
                stack.enter_context(observer.launching(self))
            self.run()


@dataclass
class LaunchPlan:
    """A launch whose arguments have been read, and whose code may not exist yet."""

    arguments: Arguments
    device: Device
    compile: Callable[[], "CompiledKernel"]  # any thread may call it
    translate: Callable[[], "Translation"] | None = None  # the first step of `compile`, for a kernel with a source
    repeatable: bool = True  # whether every launch with the same key may do the same
    # The dispatcher adds the rest of the call.
    grid: Any = None
    named: dict[str, Any] = field(default_factory=dict)  # what a grid function is given
    stream: int | None = None  # if the caller chose one

    def ready(self) -> ReadyLaunch:
        with self.device.beside_capture():  # which also starts the driver, for `sparing_captures`
            compiled = self.compile()
        arrays = self.arguments.arrays
        sides = sides_of(self.grid(self.named) if callable(self.grid) else self.grid)
        stream = stream_for(self.arguments.views.values(), self.stream)
        launch = ReadyLaunch(compiled, self.device, sides, stream, self.arguments.numbers, arrays)
        for array in launch.written:
            if not array.view.writable:
                raise LaunchError(
                    f"argument {array.name!r} is read-only, and {compiled.name} writes to it. Pass a writable copy."
                )
        return launch
