"""Where a tuner's trials run, so that the caller's arrays end as they began.

As a rule they run on private copies, which hooks are given too. A kernel that writes through addresses that it loads
would miss the copies. It runs in place, and only if the user has named the arrays at those addresses. A hook is no
substitute, since nothing shows whether it undoes the writes or only looks at them.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tegula.runtime.arguments import map_arrays
from tegula.runtime.arrays import ArrayView
from tegula.runtime.launch.plan import ReadyLaunch
from tegula.runtime.tuning.comparison import sample
from tegula.runtime.tuning.copies import Copy, PrivateCopies, storage_of
from tegula.runtime.tuning.footprints import Footprint, addresses_written
from tegula.runtime.tuning.tuner import Untimeable


class Entrant(NamedTuple):
    launch: ReadyLaunch
    footprint: Footprint


def _written(entrants: Sequence[Entrant]) -> list[ArrayView]:
    return [each.view for launch, footprint in entrants for each in launch.arrays if each.index in footprint.written]


def _read(entrants: Sequence[Entrant]) -> list[ArrayView]:
    return [each.view for launch, footprint in entrants for each in launch.arrays if footprint.may_read(each.index)]


class OnCopies:
    """`hooked` are the arrays that a hook may write. They are copied at once, as hooks also run before compiling."""

    def __init__(self, hooked: Sequence[ArrayView], views: Sequence[ArrayView], stream: int) -> None:
        self._hooked = [view for view in hooked if view.writable]
        self._private = PrivateCopies()
        self._private.add(self._hooked, views)
        self._fed_back: set[Copy] = set()  # those in which one trial reads what the last wrote
        self.reset_all(stream)

    def argument(self, value: Any) -> Any:
        """What a hook or a heuristic is given in the argument's place."""
        return map_arrays(self._private.twin, value)

    def launches(self, entrants: Sequence[Entrant]) -> list[ReadyLaunch]:
        written = _written(entrants)
        self._private.add(written, [array.view for launch, _ in entrants for array in launch.arrays])
        changed = {self._private.find(view.address) for view in written}
        read = {self._private.find(view.address) for view in _read(entrants)}
        self._fed_back = {each for each in changed & read if each}
        return [self._private.moved(launch) for launch, _ in entrants]

    def reset(self, stream: int) -> None:
        """Runs before every trial: a counter that kept growing could lead a kernel out of bounds."""
        for each in self._fed_back:
            each.refresh(stream)

    def reset_all(self, stream: int) -> None:
        for each in self._private.copies:
            each.refresh(stream)

    def prepare_first(self, prepare: Callable[[], None], stream: int) -> None:
        """Before a configuration's first trial. A hook that holds on to the caller's arrays writes past the copies."""
        if not self._hooked:
            prepare()
            return
        self.reset_all(stream)
        before = [sample(view, stream).view(np.uint8) for view in self._hooked]
        prepare()
        after = (sample(view, stream).view(np.uint8) for view in self._hooked)
        if not all(map(np.array_equal, before, after)):
            self.reset_all(stream)
            prepare()

    def close(self, stream: int) -> None:
        """Nothing of the caller's has changed."""


class InPlace:
    """`listed` are the arrays that the user has named to be restored."""

    def __init__(self, listed: Sequence[ArrayView]) -> None:
        self._listed = [view for view in listed if view.writable]
        self._saved: list[Copy] = []

    def launches(self, entrants: Sequence[Entrant]) -> list[ReadyLaunch]:
        if not entrants:
            return []
        if not all(self._covers(*entrant) for entrant in entrants):
            raise Untimeable("it writes through addresses that it loads, to arrays that restore_value does not name")
        named = {view.span for view in self._listed}
        unlisted = [view for view in _written(entrants) if view.span not in named]
        # Restoring gaps would undo others' writes to them, and a write beyond a view would not be restored.
        if not all(map(_is_dense, self._listed)) or not all(_is_dense(x) and x.span == storage_of(x) for x in unlisted):
            raise Untimeable("it writes through addresses that it loads, and to a part of a larger array")
        saved = PrivateCopies(reach=lambda view: view.span)
        saved.add([*self._listed, *unlisted])
        for each in saved.copies:
            each.refresh(entrants[0].launch.stream)
        self._saved = saved.copies
        return [launch for launch, _ in entrants]

    def _covers(self, launch: ReadyLaunch, footprint: Footprint) -> bool:
        addresses = addresses_written(launch, footprint)
        spans = [view.span for view in self._listed]
        return addresses is not None and all(any(start <= at < stop for start, stop in spans) for at in addresses)

    def reset(self, stream: int) -> None:
        for each in self._saved:
            each.write_back(stream)

    reset_all = close = reset

    def prepare_first(self, prepare: Callable[[], None], stream: int) -> None:
        prepare()


Place = OnCopies | InPlace


def _is_dense(view: ArrayView) -> bool:
    start, stop = view.span
    return stop - start == math.prod(view.shape) * view.element.size
