"""Fetches what a dot will need next while its micro-kernel runs, a few cache lines at a time."""

from collections.abc import Sequence
from typing import NamedTuple

from tegula.backends.cpu.code import Function, Term, Variable
from tegula.backends.cpu.machine import CACHE_LINE

_MOST_LINES = 32  # of one row at one step


class UpcomingRows(NamedTuple):
    """Rows of global memory that will be read soon."""

    first: Term
    stride: Term  # in bytes
    rows: int
    row_bytes: int

    @property
    def row_lines(self) -> int:
        return ceiling(self.row_bytes, CACHE_LINE) + 1  # a row need not start on a line


class Prefetcher:
    """Spreads the cache lines of some streams evenly over a known number of steps."""

    def __init__(self, code: Function, streams: Sequence[UpcomingRows], steps: int) -> None:
        self.code = code
        self.streams = streams
        self.steps = steps
        self.done = Variable(code.constant(0))

    def step(self) -> None:
        done = self.done.get()
        self.done.set(done + 1)
        for stream in self.streams:
            self._fetch(stream, done.hidden())

    def _fetch(self, stream: UpcomingRows, done: Term) -> None:
        code = self.code
        length = stream.row_lines
        rows = ceiling(stream.rows, self.steps)
        lines = ceiling(length, max(self.steps // stream.rows, 1))
        visits = ceiling(length, lines)  # to each row
        with code.when(done < ceiling(stream.rows, rows) * visits), code.loop(0, rows) as row:
            offset = (done // visits * rows + row) * stream.stride + done % visits * lines * CACHE_LINE
            first = stream.first.at(offset)
            for line in range(min(lines, _MOST_LINES)):
                code.prefetch(first.at(line * CACHE_LINE))


def ceiling(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
