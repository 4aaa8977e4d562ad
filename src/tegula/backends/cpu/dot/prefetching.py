"""Fetches what a dot will need next while its micro-kernel runs, a few cache lines at a time."""

from collections.abc import Sequence
from typing import NamedTuple

from tegula.backends.cpu.code import Term, Variable
from tegula.backends.cpu.machine import CACHE_LINE


class UpcomingRows(NamedTuple):
    """Rows of global memory that will be read soon."""

    first: Term
    stride: Term  # in bytes
    rows: Term
    row_bytes: Term
    most_rows: int  # those of a whole tile
    most_bytes: int

    @property
    def terms(self) -> Sequence[Term]:
        return self.first, self.stride, self.rows, self.row_bytes

    def replaced(self, terms: Sequence[Term]) -> "UpcomingRows":
        first, stride, rows, row_bytes = terms
        return self._replace(first=first, stride=stride, rows=rows, row_bytes=row_bytes)

    @property
    def most_lines(self) -> int:
        return self.most_rows * (ceiling(self.most_bytes, CACHE_LINE) + 1)  # a row need not start on a line

    def part(self, start: Term, stop: Term, whole: Term) -> "UpcomingRows":
        """The rows from `start / whole` of them to `stop / whole`."""
        first = self.rows * start // whole
        return self._replace(first=self.first.at(first * self.stride), rows=self.rows * stop // whole - first)


class _Cursor:
    """Goes through the cache lines of a stream, row by row."""

    def __init__(self, stream: UpcomingRows, steps: Term) -> None:
        is_aligned = ((stream.first.bits | stream.stride) % CACHE_LINE).equals(0)
        self.stride = stream.stride
        self.width = stream.row_bytes + is_aligned.select(0, CACHE_LINE - 1)
        lines = stream.rows * steps_over(self.width, CACHE_LINE)
        self.pace = (lines + steps - 1) // steps
        self.left = Variable(lines)
        self.row = Variable(stream.first)
        self.offset = Variable(lines.like(0))

    def advance(self) -> None:
        code = self.pace.code
        left = self.left.get()
        count = left.at_most(self.pace)
        self.left.set(left - count)
        with code.loop(0, count):
            row = self.row.get()
            offset = self.offset.get()
            code.prefetch(row.at(offset))
            goes_on = offset + CACHE_LINE < self.width
            self.row.set(goes_on.select(row, row.at(self.stride)))
            self.offset.set(goes_on.select(offset + CACHE_LINE, 0))


class Prefetcher:
    """Spreads the cache lines of some streams evenly over a number of steps."""

    def __init__(self, streams: Sequence[UpcomingRows], steps: Term) -> None:
        self._cursors = [_Cursor(stream, steps.at_least(1)) for stream in streams]

    def step(self) -> None:
        for cursor in self._cursors:
            cursor.advance()


def ceiling(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def steps_over(length: Term, step: int) -> Term:
    return (length + (step - 1)) // step
